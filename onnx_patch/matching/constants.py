"""Values of constants that folding left as nodes, being large or inexact, like Swin's masks."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import numpy as np

from onnx_patch.graph.dims import is_static
from onnx_patch.graph.editing import Graph
from onnx_patch.graph.inference.folding import EVALUATORS
from onnx_patch.graph.ir import Array, Node, Tensor

MAX_ELEMENTS = 1 << 25
_MAX_NODES = 400


def _scatter(graph: Graph, node: Node, arrays: Sequence[Array]) -> Array:
    data, indices, updates = arrays
    if node.attrs.get("reduction", "none") != "none":
        raise ValueError("only assignment is evaluated")
    result = data.copy()
    result[tuple(np.moveaxis(indices, -1, 0))] = updates
    return result


def _gather(graph: Graph, node: Node, arrays: Sequence[Array]) -> Array:
    data, indices = arrays
    if node.attrs.get("batch_dims"):
        raise ValueError("batches are not evaluated")
    return np.asarray(data[tuple(np.moveaxis(indices, -1, 0))])


def _clip(graph: Graph, node: Node, arrays: Sequence[Array]) -> Array:
    x, *given = arrays
    low = given[0] if node.input(1) else node.attrs.get("min", -np.inf)
    high = given[-1] if node.input(2) else node.attrs.get("max", np.inf)
    return np.asarray(np.minimum(np.maximum(x, low), high))


def _gemm(graph: Graph, node: Node, arrays: Sequence[Array]) -> Array:
    a, b, *term = arrays
    product = (a.T if node.attrs.get("transA") else a) @ (b.T if node.attrs.get("transB") else b)
    return np.asarray(node.attrs.get("alpha", 1) * product + node.attrs.get("beta", 1) * sum(term))


def _resize(graph: Graph, node: Node, arrays: Sequence[Array]) -> Array:
    """As a table of relative positions is stretched to its window."""
    x, shape = arrays[0], node.outputs[0].shape
    usual = {"mode": "linear", "antialias": 0, "keep_aspect_ratio_policy": "stretch"}
    given = {"mode": "nearest", **node.attrs}
    centres = given.get("coordinate_transformation_mode", "half_pixel")
    is_usual = x.dtype.kind == "f" and all(
        given.get(key, usual[key]) == usual[key] for key in usual
    )
    if not is_usual or not node.input(3) or centres not in ("half_pixel", "pytorch_half_pixel"):
        raise ValueError("only linear interpolation to given sizes is evaluated")
    for axis, (old, new) in enumerate(zip(x.shape, shape, strict=True)):
        if old != new:
            is_first = new == 1 and centres != "half_pixel"
            places = np.zeros(1) if is_first else (np.arange(new) + 0.5) * old / new - 0.5
            x = np.apply_along_axis(functools.partial(np.interp, places, range(old)), axis, x)
    return x


_EVALUATORS = EVALUATORS | {
    "Clip": _clip,
    "Exp": lambda graph, node, arrays: np.exp(*arrays),
    "GatherND": _gather,
    "Gemm": _gemm,
    "MatMul": lambda graph, node, arrays: np.matmul(*arrays),
    "Pow": lambda graph, node, arrays: np.power(*arrays),
    "Relu": lambda graph, node, arrays: np.maximum(arrays[0], 0),
    "Resize": _resize,
    "ScatterND": _scatter,
    "Sigmoid": lambda graph, node, arrays: 1 / (1 + np.exp(-arrays[0])),
}


def constant_value(graph: Graph, tensor: Tensor) -> Array | None:
    known: dict[str, Array] = {}
    budget = iter(range(_MAX_NODES))

    def evaluate(tensor: Tensor) -> Array:
        if tensor.name not in known:
            known[tensor.name] = compute(tensor)
        return known[tensor.name]

    def compute(tensor: Tensor) -> Array:
        node, values = graph.producer(tensor), graph.constant(tensor)
        if values is not None:
            return values
        if is_static(integers := graph.integers(tensor)):
            return np.array(integers, tensor.dtype).reshape(tensor.shape)
        small = is_static(tensor.shape) and math.prod(tensor.shape) <= MAX_ELEMENTS
        if not node or node.domain or not small or next(budget, None) is None:
            raise ValueError("it is not a constant of a practical size")
        evaluator = _EVALUATORS[node.op]
        arrays = [evaluate(operand) for operand in node.inputs if operand.name]
        return np.asarray(evaluator(graph, node, arrays), tensor.dtype)

    try:
        with np.errstate(all="ignore"):
            return evaluate(tensor) if graph.is_shape_derived(tensor) else None
    except (ArithmeticError, LookupError, RecursionError, TypeError, ValueError):
        return None
