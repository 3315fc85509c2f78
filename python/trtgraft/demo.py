"""The demo's model: a small segmentation network that needs no download and no PyTorch."""

from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

_PHOTO, _SIDE, _WIDTH, _CLASSES = 720, 512, 32, 32


def demo_model() -> onnx.ModelProto:
    """Shrinks a photograph, runs a two-level feature pyramid, and labels every pixel."""
    random = np.random.default_rng(0)
    nodes: list[onnx.NodeProto] = []
    constants: list[onnx.TensorProto] = []

    def node(name: str, op_type: str, *inputs: Any, **attributes: Any) -> str:
        """Inputs that are not names become constants."""
        names = []
        for index, value in enumerate(inputs):
            if not isinstance(value, str):
                constants.append(numpy_helper.from_array(np.asarray(value), f"{name}.{index}"))
            names.append(value if isinstance(value, str) else constants[-1].name)
        nodes.append(helper.make_node(op_type, names, [name], name, **attributes))
        return name

    def conv(name: str, x: str, shape: tuple[int, int, int, int], stride: int = 1) -> str:
        weight = random.standard_normal(shape) * np.sqrt(2 / np.prod(shape[1:]))
        return node(name, "Conv", x, weight.astype(np.float32), strides=[stride] * 2)

    def resize(name: str, x: str, channels: int, side: int, **attributes: Any) -> str:
        return node(
            name, "Resize", x, "", "", [1, channels, side, side], mode="linear", **attributes
        )

    small = resize("shrink", "photo", 3, _SIDE, antialias=1)
    fine = node("stem_relu", "Relu", conv("stem", small, (_WIDTH, 3, 4, 4), stride=4))
    padded = node("mirror", "Pad", fine, [0, 0, 1, 1] * 2, mode="reflect")
    coarse = node("down_relu", "Relu", conv("down", padded, (_WIDTH, _WIDTH, 3, 3), stride=2))
    merged = node("merge", "Add", resize("up", coarse, _WIDTH, _SIDE // 4), fine)
    scores = conv("scores", merged, (_CLASSES, _WIDTH, 1, 1))
    node("labels", "ArgMax", resize("enlarge", scores, _CLASSES, _SIDE), axis=1, keepdims=0)

    info = helper.make_tensor_value_info
    inputs = [info("photo", TensorProto.FLOAT, [1, 3, _PHOTO, _PHOTO])]
    outputs = [
        info("scores", TensorProto.FLOAT, [1, _CLASSES, _SIDE // 4, _SIDE // 4]),
        info("labels", TensorProto.INT64, [1, _SIDE, _SIDE]),
    ]
    graph = helper.make_graph(nodes, "demo", inputs, outputs, constants)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=8)
