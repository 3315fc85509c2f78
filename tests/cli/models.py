"""Small models, and a way to run the command line in a process of its own."""

import subprocess
import sys

import numpy as np
import onnx
from onnx.helper import make_node

from tests.support.onnx_models import make_model, noise

COMMAND = (sys.executable, "-m", "trtgraft")
PROFILE = ("--min-shapes=x:1x4x8x9", "--opt-shapes=x:1x4x12x16", "--max-shapes=x:2x4x20x21")
DYNAMIC = ("batch", 4, "height", "width")


def pyramid(shape=(1, 4, 12, 16), *, coordinates="half_pixel", name="up", labels=False):
    """Reflect, convolve, enlarge, then Tanh into `y`, or ArgMax into labels."""
    last = (
        make_node("ArgMax", ["big"], ["y"], axis=1) if labels else make_node("Tanh", ["big"], ["y"])
    )
    nodes = [
        make_node("Pad", ["x", "pads"], ["padded"], "mirror", mode="reflect"),
        make_node("Conv", ["padded", "weight"], ["features"], "conv"),
        make_node(
            "Resize",
            ["features", "", "scales"],
            ["big"],
            name,
            mode="linear",
            coordinate_transformation_mode=coordinates,
        ),
        last,
    ]
    constants = {
        "pads": [0, 0, 1, 1, 0, 0, 1, 1],
        "weight": noise(8, 4, 3, 3) / 6,
        "scales": np.float32([1, 1, 2, 2]),
    }
    outputs = {"y": np.int64 if labels else np.float32}
    return make_model(nodes, {"x": shape}, outputs, constants, opset=17)


def saved(model, folder, name="model.onnx"):
    onnx.save(model, folder / name)
    return folder / name


def run_process(*arguments, **settings):
    command = [*COMMAND, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=600, **settings)
