"""A convolution of an image, with constant parameters."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from onnx_patch.graph.editing import Graph
from onnx_patch.graph.ir import DATA_TYPES, Array, Node
from onnx_patch.matching.constants import constant_value
from onnx_patch.matching.validity import is_well_formed


@dataclass(frozen=True)
class Convolution:
    weight: Array
    bias: Array


def is_plain_3x3(conv: Node) -> bool:
    """Whether it is dense and undilated, and pads so that the map keeps its size."""
    usual = {"strides": [1, 1], "dilations": [1, 1], "group": 1, "auto_pad": "NOTSET"}
    return (
        tuple(conv.inputs[1].shape or ())[2:] == (3, 3)
        and conv.attrs.get("pads") == [1, 1, 1, 1]
        and all(conv.attrs.get(name, value) == value for name, value in usual.items())
    )


def read_convolution(graph: Graph, node: Node) -> Convolution | None:
    """None for a quantised one too, whose weights are computed."""
    if not node.is_op("Conv") or not is_well_formed(graph, node):
        return None
    x, y, given = node.inputs[0], node.outputs[0], node.input(2)
    if x.dtype not in DATA_TYPES or any(len(tensor.shape or ()) != 4 for tensor in (x, y)):
        return None
    weight = constant_value(graph, node.inputs[1])
    if weight is None or weight.ndim != 4 or weight.dtype != x.dtype:
        return None
    bias = np.zeros(len(weight), weight.dtype) if given is None else constant_value(graph, given)
    kernel = list(weight.shape[2:])
    fits = weight.shape[1] * node.attrs.get("group", 1) == x.shape[1]
    if bias is None or bias.shape != weight.shape[:1] or not fits:
        return None
    return (
        Convolution(weight, bias)
        if list(node.attrs.get("kernel_shape", kernel)) == kernel
        else None
    )
