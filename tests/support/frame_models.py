"""Networks of one layer on a picture of 48x32, which end as real ones do."""

import numpy as np
import onnx
from onnx.helper import make_node
from PIL import Image

from tests.support.onnx_models import make_model

PICTURE = (1, 3, 32, 48)


def scene(width, height, seed=0):
    """Smooth, so that it survives being made small."""
    small = np.random.default_rng(seed).integers(0, 256, (7, 9, 3), np.uint8)
    return np.array(Image.fromarray(small).resize((width, height), Image.Resampling.BICUBIC))


def described(model, **metadata):
    onnx.helper.set_model_props(model, {key: str(value) for key, value in metadata.items()})
    return model


def passing(shape=PICTURE, dtype=np.float32):
    """Its output is its picture."""
    example = np.zeros(shape, dtype) if all(isinstance(d, int) for d in shape) else shape
    return make_model([make_node("Identity", ["image"], ["y"])], {"image": example}, {"y": dtype})


def _layer(name, channels, gain, bias):
    weights = np.random.default_rng(list(name.encode())).normal(0, gain / 7, (channels, 3, 4, 4))
    biases = bias - weights.sum((1, 2, 3)) / 2
    node = make_node("Conv", ["image", f"{name}_w", f"{name}_b"], [name], strides=[4, 4])
    return node, {f"{name}_w": weights.astype(np.float32), f"{name}_b": biases.astype(np.float32)}


def segmenter(classes=5):
    node, constants = _layer("y", classes, 8, 0)
    return make_model([node], {"image": PICTURE}, constants=constants, opset=17)


def detector(task="detect", batch=1):
    """With 96 boxes of three classes."""
    parts = {"box": (4, 30, np.array([24, 16, 14, 14])), "logits": (3, 8, -3)}
    parts |= {"more": {"segment": (5, 8, 0), "pose": (6, 30, 20), "obb": (1, 3, 0)}.get(task)}
    nodes, constants = [], {"flat": np.array([0, 0, -1])}
    for name, part in parts.items():
        if part:
            node, weights = _layer(f"{name}_map", *part)
            nodes += [node, make_node("Reshape", [f"{name}_map", "flat"], [name])]
            constants |= weights
    joined = ["box", "scores", "more"][: 2 if task == "detect" else 3]
    nodes += [
        make_node("Sigmoid", ["logits"], ["scores"]),
        make_node("Concat", joined, ["y"], axis=1),
    ]
    outputs = ["y"]
    if task == "segment":
        node, weights = _layer("prototypes", 5, 8, 0)
        nodes, constants, outputs = [*nodes, node], constants | weights, ["y", "prototypes"]
    model = make_model(nodes, {"image": (batch, *PICTURE[1:])}, outputs, constants, opset=17)
    names = dict(enumerate(["cat", "dog", "ñandú"]))
    return described(
        model, task=task, names=names, **{"kpt_shape": [2, 3]} if task == "pose" else {}
    )


# For each, the model and its options.
JOBS = {
    **{task: (detector(task), {"nms": "auto"}) for task in ("detect", "segment", "pose", "obb")},
    "labels": (described(segmenter(), task="semantic"), {}),
    "depth": (described(segmenter(1), task="depth"), {}),
    "classify": (described(segmenter(), task="classify"), {"mean": 0.5, "std": 0.25}),
}
