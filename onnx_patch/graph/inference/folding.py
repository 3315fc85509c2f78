"""Values of tensors: numbers where the inputs are constant, dims where they come from shapes.

Only exact operators are folded, so a folded model computes the same bits. Quantisation nodes
are left for TensorRT to see.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx

from onnx_patch.graph import dims
from onnx_patch.graph.dims import Dim
from onnx_patch.graph.editing import Graph
from onnx_patch.graph.inference.shapes import slice_arguments
from onnx_patch.graph.ir import (
    BFLOAT16,
    FLOAT16,
    FLOAT_TYPES,
    INT32,
    INT64,
    RESHAPES,
    Array,
    Node,
    Tensor,
    make_constant,
    stored_values,
)
from onnx_patch.limits import MAX_FOLDED_BYTES, MAX_FOLDED_ELEMENTS, MAX_SYMBOLIC_ELEMENTS

_Evaluator = Callable[[Graph, Node, Sequence[Array]], Any]
FAILURES = (ArithmeticError, IndexError, KeyError, TypeError, ValueError)


def evaluate(graph: Graph, node: Node, *, fold: bool) -> None:
    """Record what is known of the node's value. With `fold`, a constant replaces the node."""
    inputs = [tensor for tensor in node.inputs if tensor.name]
    if not inputs or not (node.op in ("Shape", "Size") or all(map(graph.is_shape_derived, inputs))):
        if node.op == "Concat":
            _join_known_parts(graph, node)
        return
    if node.op.startswith(("Random", "Bernoulli", "Multinomial", "Dropout")):
        return
    graph.facts.shape_derived.update(tensor.name for tensor in node.outputs)
    if all(map(graph.is_fixed, inputs)):
        graph.facts.fixed.update(tensor.name for tensor in node.outputs)
    if node.op in ("Div", "Mod") and _overflows(graph, inputs):
        raise node.error("it divides the least integer by -1, and the result has no such type")
    if len(node.outputs) != 1:
        return
    output = node.outputs[0]
    replaceable = bool(output.name) and not graph.is_output(output)
    fold = fold and replaceable
    if replaceable and node.op == "Identity" and graph.is_constant(inputs[0]):
        _alias(graph, node)
        return
    if output.dtype is None or not dims.is_static(output.shape):
        return
    values = _numbers(graph, node, inputs) if fold else None
    if values is None and (symbolic := _symbols(graph, node, inputs)) is not None:
        graph.facts.symbolic[output.name] = symbolic
        if fold and all(isinstance(v, int) and abs(v) < 2**63 for v in symbolic.flat):
            values = symbolic.astype(INT64).astype(output.dtype)
    if values is not None:
        graph.facts.folded_bytes += values.nbytes
        graph.remove(node)
        output.to_constant(values)


def _overflows(graph: Graph, operands: Sequence[Tensor]) -> bool:
    """The processor traps on such a division, so ONNX Runtime would end the process."""
    if len(operands) != 2 or not all(
        graph.is_constant(t) and t.dtype.kind == "i" for t in operands
    ):
        return False
    a, b = (np.asarray(graph.constant(tensor)) for tensor in operands)
    try:
        return bool(((a == np.iinfo(a.dtype).min) & (b == -1)).any())
    except ValueError:
        return False


def _join_known_parts(graph: Graph, node: Node) -> None:
    """Sizes that come from a tensor's values are often joined to extents that are known."""
    values: list[Dim] = []
    for tensor in node.inputs:
        if tensor.dtype != INT64 or not dims.is_static(tensor.shape) or len(tensor.shape) != 1:
            return
        if len(values) + tensor.shape[0] > MAX_SYMBOLIC_ELEMENTS:
            return
        values += graph.integers(tensor) or _unknown_values(tensor, tensor.shape[0])
    for output in node.outputs:
        graph.facts.symbolic[output.name] = np.array(values, object)


def _unknown_values(tensor: Tensor, count: int) -> list[Dim]:
    return [dims.opaque(tensor.name, "value", index, signed=True) for index in range(count)]


def _alias(graph: Graph, node: Node) -> None:
    """Fold an Identity of any size, without reading or repeating the weight."""
    source, output = node.inputs[0], node.outputs[0]
    if graph.sole_consumer(source) is node:
        graph.remove(node)
        make_constant(output, stored_values(source) or source.values)
        return
    for reader in graph.consumers(output):
        for index, tensor in enumerate(reader.inputs):
            if tensor is output:
                list.__setitem__(reader.inputs, index, source)
                list.append(source.outputs, reader)
    graph.remove(node)


def _numbers(graph: Graph, node: Node, inputs: Sequence[Tensor]) -> Array | None:
    output = node.outputs[0]
    evaluator = EVALUATORS.get(node.op)
    if evaluator is None or not all(map(graph.is_constant, inputs)):
        return None
    for tensor in (*inputs, output):
        plain = tensor.dtype.kind in "iub" or tensor.dtype in FLOAT_TYPES
        if not plain or math.prod(tensor.shape) > MAX_FOLDED_ELEMENTS:
            return None
    # Half-precision arithmetic may make sampling positions, which are widened later.
    if output.dtype in (FLOAT16, BFLOAT16) and node.op not in MOVES:
        return None
    size = math.prod(output.shape) * output.dtype.itemsize
    is_carrier = size == 0 and len(output.shape) > 1
    if is_carrier or graph.facts.folded_bytes + size > MAX_FOLDED_BYTES:
        return None
    arrays = [np.asarray(graph.constant(tensor)) for tensor in inputs]
    try:
        with np.errstate(all="ignore"):
            result = np.asarray(evaluator(graph, node, arrays)).astype(output.dtype, order="C")
    except FAILURES:
        return None
    return result if result.shape == output.shape else None


def _symbols(graph: Graph, node: Node, inputs: Sequence[Tensor]) -> Array | None:
    output = node.outputs[0]
    size = math.prod(output.shape)
    if output.dtype not in (INT32, INT64, np.dtype(bool)) or size > MAX_SYMBOLIC_ELEMENTS:
        return None
    try:
        result = _symbolic_result(graph, node, inputs)
    except FAILURES:
        result = None
    if result is None or np.shape(result) != output.shape:
        return np.array(_unknown_values(output, size), object).reshape(output.shape)
    return np.asarray(result, object)


def _symbolic_result(graph: Graph, node: Node, inputs: Sequence[Tensor]) -> Any:
    if node.op in ("Shape", "Size"):
        shape = inputs[0].shape
        if shape is None or node.op == "Size":
            return None if shape is None else dims.product(shape)
        return np.array(shape[node.attrs.get("start", 0) : node.attrs.get("end")], object)
    arrays = [array for tensor in inputs if (array := graph.symbolic(tensor)) is not None]
    if len(arrays) < len(inputs):
        return None
    if node.op in MOVES:
        return MOVES[node.op](graph, node, arrays)
    if node.op == "Cast":
        return arrays[0] if node.outputs[0].dtype.kind == "i" else None
    if node.op == "ReduceProd" and math.prod(node.outputs[0].shape) == 1:
        return np.full(node.outputs[0].shape, dims.product(arrays[0].flat), object)
    if node.op in ("ReduceMax", "ReduceMin"):
        total = functools.reduce(_SYMBOLIC[node.op.removeprefix("Reduce")], arrays[0].flat)
        return np.array(total, object).reshape(node.outputs[0].shape)
    if node.op not in _SYMBOLIC or node.attrs.get("fmod"):
        return None
    return np.frompyfunc(_SYMBOLIC[node.op], len(arrays), 1)(*arrays)


def _equal(a: Dim, b: Dim) -> Dim:
    if a == b:
        return 1
    if dims.is_nonnegative(a - b - 1) or dims.is_nonnegative(b - a - 1):
        return 0
    return dims.opaque("equal", a, b)


def _where(condition: Dim, a: Dim, b: Dim) -> Dim:
    if isinstance(condition, int):
        return a if condition else b
    return dims.opaque("where", condition, a, b, signed=True)


def _slice(graph: Graph, node: Node, arrays: Sequence[Array]) -> Array:
    cuts = slice_arguments(graph, node)
    if cuts is None:
        raise ValueError("the bounds are unknown")
    index = [slice(None)] * arrays[0].ndim
    for axis, start, end, step in cuts:
        # Going backwards, ONNX clamps a start before the first element to it. Python does not.
        first = dims.maximum(start, -arrays[0].shape[axis])
        index[axis] = slice(first, end, step)
    return arrays[0][tuple(index)]


def _fill(graph: Graph, node: Node, arrays: Sequence[Array]) -> Array:
    value = onnx.numpy_helper.to_array(node.attrs["value"]).item() if "value" in node.attrs else 0
    return np.full(node.outputs[0].shape, value)


def _divide(a: Array, b: Array) -> Any:
    if a.dtype.kind not in "iu":
        return a / b
    if not b.all():
        raise ZeroDivisionError
    return (a - np.fmod(a, b)) // b


def _range(graph: Graph, node: Node, arrays: Sequence[Array]) -> Any:
    start, _, step = arrays
    if start.dtype.kind not in "iu" and (start % 1 or step % 1):
        raise ValueError("runtimes differ in how they round fractional steps")
    return start + np.arange(node.outputs[0].shape[0]) * step


def _reshape(graph: Graph, node: Node, arrays: Sequence[Array]) -> Array:
    return arrays[0].reshape(node.outputs[0].shape)


def _elementwise(function: Callable[..., Any]) -> _Evaluator:
    return lambda graph, node, arrays: function(*arrays)


# These only move elements, so they serve numbers and dims alike.
MOVES: dict[str, _Evaluator] = {
    "Concat": lambda graph, node, arrays: np.concatenate(arrays, node.attrs["axis"]),
    "ConstantOfShape": _fill,
    "Expand": lambda graph, node, arrays: np.broadcast_to(arrays[0], node.outputs[0].shape),
    "Gather": lambda graph, node, arrays: np.take(
        arrays[0], arrays[1].astype(INT64), node.attrs.get("axis", 0)
    ),
    "Slice": _slice,
    "Tile": lambda graph, node, arrays: np.tile(arrays[0], arrays[1].astype(INT64)),
    "Transpose": lambda graph, node, arrays: arrays[0].transpose(node.attrs.get("perm")),
    **dict.fromkeys(RESHAPES, _reshape),
}

ARITHMETIC: dict[str, _Evaluator] = {
    "Cast": lambda graph, node, arrays: arrays[0],
    "CastLike": lambda graph, node, arrays: arrays[0],
    "Max": lambda graph, node, arrays: functools.reduce(np.maximum, arrays),
    "Min": lambda graph, node, arrays: functools.reduce(np.minimum, arrays),
    "Mod": lambda graph, node, arrays: (np.fmod if node.attrs.get("fmod") else np.mod)(*arrays),
    "Range": _range,
    "ReduceMax": lambda graph, node, arrays: arrays[0].max().reshape(node.outputs[0].shape),
    "ReduceMin": lambda graph, node, arrays: arrays[0].min().reshape(node.outputs[0].shape),
    "Abs": _elementwise(np.abs),
    "Add": _elementwise(np.add),
    "And": _elementwise(np.logical_and),
    "Ceil": _elementwise(np.ceil),
    "Div": _elementwise(_divide),
    "Equal": _elementwise(np.equal),
    "Floor": _elementwise(np.floor),
    "Greater": _elementwise(np.greater),
    "GreaterOrEqual": _elementwise(np.greater_equal),
    "Less": _elementwise(np.less),
    "LessOrEqual": _elementwise(np.less_equal),
    "Mul": _elementwise(np.multiply),
    "Neg": _elementwise(np.negative),
    "Not": _elementwise(np.logical_not),
    "Or": _elementwise(np.logical_or),
    "Reciprocal": _elementwise(np.reciprocal),
    "Round": _elementwise(np.rint),
    "Sqrt": _elementwise(np.sqrt),
    "Sub": _elementwise(np.subtract),
    "Where": _elementwise(np.where),
}

EVALUATORS = MOVES | ARITHMETIC

_SYMBOLIC: dict[str, Callable[..., Dim]] = {
    "Add": lambda a, b: a + b,
    "Div": dims.truncating_divide,
    "Equal": _equal,
    "Max": dims.maximum,
    "Min": dims.minimum,
    "Mod": lambda a, b: a % b,
    "Mul": lambda a, b: a * b,
    "Neg": lambda a: -a,
    "Sub": lambda a, b: a - b,
    "Where": _where,
}
