"""Align two images by gradient descent, with the gradient computed inside the engine.

The graph is spelt as tf2onnx leaves it: a resampler and its gradient under their TensorFlow
Addons names. trtgraft turns both into plugins.
"""

import argparse

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

import trtgraft

SIDE, MARGIN = 96, 8
TRUE_SHIFT = (2.6, -1.3)
STEPS = 40


def scene(x: NDArray[np.float32], y: NDArray[np.float32]) -> NDArray[np.float32]:
    """A smooth NHWC picture that can be evaluated between pixels."""
    waves = [np.sin(x / 5 + y / 17), np.cos(y / 6 - x / 13), np.sin(x / 9) * np.cos(y / 7)]
    return np.stack(waves, -1)[None].astype(np.float32)


def alignment_model(positions: NDArray[np.float32]) -> onnx.ModelProto:
    """The mean of `(moving(positions + shift) - fixed)^2`, and the gradient of half its sum."""
    addons = "ai.onnx.converters.tensorflow"
    nodes = [
        helper.make_node("Add", ["positions", "shift"], ["warp"]),
        helper.make_node("Addons>Resampler", ["moving", "warp"], ["moved"], domain=addons),
        helper.make_node("Sub", ["moved", "fixed"], ["residual"]),
        helper.make_node("Mul", ["residual", "residual"], ["squares"]),
        helper.make_node("ReduceMean", ["squares"], ["loss"], keepdims=0),
        helper.make_node(
            "Addons>ResamplerGrad",
            ["moving", "warp", "residual"],
            ["moving_gradient", "warp_gradient"],
            domain=addons,
        ),
        helper.make_node("ReduceSum", ["warp_gradient", "pixel_axes"], ["gradient"], keepdims=0),
    ]

    def floats(**shapes: list[int]) -> list[onnx.ValueInfoProto]:
        return [helper.make_tensor_value_info(n, TensorProto.FLOAT, s) for n, s in shapes.items()]

    inputs = floats(moving=[1, SIDE, SIDE, 3], fixed=[*positions.shape[:3], 3], shift=[2])
    constants = [
        numpy_helper.from_array(positions, "positions"),
        numpy_helper.from_array(np.arange(3, dtype=np.int64), "pixel_axes"),
    ]
    graph = helper.make_graph(nodes, "align", inputs, floats(loss=[], gradient=[2]), constants)
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid(addons, 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=8)


def align(device: str) -> NDArray[np.float32]:
    x, y = np.meshgrid(*[np.arange(SIDE, dtype=np.float32)] * 2)
    inner = np.s_[:, MARGIN:-MARGIN, MARGIN:-MARGIN]
    positions = np.stack([x, y], -1)[None][inner]
    images = {"moving": scene(x, y), "fixed": scene(x + TRUE_SHIFT[0], y + TRUE_SHIFT[1])[inner]}
    rate = np.float32(20 / positions[..., 0].size)

    shift = np.zeros(2, np.float32)
    with trtgraft.Session(alignment_model(positions), device=device) as session:
        for step in range(STEPS):
            outputs = session.run({**images, "shift": shift})
            if step % 10 == 0:
                print(f"step {step:2}: loss {outputs['loss']:.6f} at {shift.round(3)}")
            shift = shift - rate * outputs["gradient"]
    print(f"Found the shift {shift.round(3)}; the true one is {TRUE_SHIFT}.")
    return shift


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    try:
        align(parser.parse_args().device)
    except trtgraft.TrtgraftError as error:
        parser.exit(2, f"error: {error}\n")
