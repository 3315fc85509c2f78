"""Finds the nodes at which 16 bits would change a value's meaning, and not only round it.

Each search keeps just the way from such a value to where it matters. A way into one of the
network's layers is left alone, since TensorRT must stay free to fuse those.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from enum import IntEnum

import numpy as np

from onnx_patch.graph.editing import Graph
from onnx_patch.graph.ir import FLOAT32, INT32, INT64, RESHAPES, Array, DType, Node, Tensor
from onnx_patch.passes.positions import COMPARISONS, geometry_inputs

# Their results are among their inputs' values.
_MOVES = (
    *RESHAPES,
    *("Cast", "Clip", "Compress", "Concat", "Expand", "Gather", "GatherElements", "GatherND"),
    *("Max", "Min", "Pad", "ReduceMax", "ReduceMin", "ScatterElements", "ScatterND", "Slice"),
    *("Split", "Tile", "TopK", "Transpose", "Where"),
)
_SUMS = ("CumSum", "ReduceSum")
_ARITHMETIC = ("Abs", "Add", "Ceil", "Div", "Floor", "Mod", "Mul", "Neg", "Round", "Sub", "Sum")
_INDEXING = ("ArgMax", "ArgMin", "NonMaxSuppression", "NonZero", "TopK")
_BOUNDS = ("Clip", "Max", "Min")
_SHIFTS = ("Add", "Div", "Mul", "Sub", "Where")
# These jump, or have no value, at 0, at 1 or at every whole number.
_SINGULAR = (
    *("Acos", "Acosh", "Asin", "Atanh", "Ceil", "Floor", "Log", "Reciprocal", "Sqrt"),
    *COMPARISONS,
)
_AFTER_GUARD = (*_MOVES, *_SHIFTS, "Abs", "Neg", "Pow", "Reciprocal", "Sqrt")
_LARGEST_INDEX = 1 << 24
_FARTHEST_GUARDED = 6
_MOST_GUARDS = 4
_WIDEST_MARGIN = 0.01


class _Holds(IntEnum):
    ANYTHING = 0
    FLAGS = 1
    INTEGERS = 2
    """They may be a mask, so they are not followed through arithmetic."""
    INDICES = 3
    """Or counts, or what is computed from either."""


def whole_number_nodes(graph: Graph, half: DType) -> set[Node]:
    """What carries indices, classes and counts, as floats, to an output, a comparison or a box."""
    nodes, held = graph.nodes(), dict[str, _Holds]()
    wanted = _wanted_tensors(graph, nodes)

    def holds(tensor: Tensor) -> _Holds:
        if tensor.name in held:
            return held[tensor.name]
        if tensor.dtype in (INT32, INT64) or (tensor.name in wanted and is_table(tensor)):
            return _Holds.INTEGERS
        return _Holds.FLAGS if tensor.dtype == bool else _Holds.ANYTHING

    def is_table(tensor: Tensor) -> bool:
        values = graph.constant(tensor) if tensor.dtype == FLOAT32 else None
        if values is None or (values != np.rint(values)).any():
            return False
        return bool(((_rounded(values, half) != values) & (abs(values) <= _LARGEST_INDEX)).any())

    for node in nodes:
        if node.is_op(*_INDEXING) or node.is_plugin:
            held.update((t.name, _Holds.INDICES) for t in node.outputs if t.dtype in (INT32, INT64))
        most = max(map(holds, _carried(node)), default=_Holds.ANYTHING)
        if node.is_op(*_SUMS) and most:
            most = _Holds.INDICES
        if most == _Holds.INDICES or (most and not node.is_op(*_ARITHMETIC)):
            held.update((t.name, most) for t in node.outputs if t.name not in held)
    return {
        node
        for node in nodes
        for tensor in node.outputs
        if tensor.name in wanted and tensor.dtype == FLOAT32 and not node.bodies
        if holds(tensor) >= _Holds.INTEGERS
    }


def _carried(node: Node) -> list[Tensor]:
    """The tensors whose values pass through the node, as they are or by plain arithmetic."""
    if node.bodies:
        return [tensor for body in node.bodies for tensor in body.outputs]
    if not node.is_op(*_MOVES, *_ARITHMETIC, *_SUMS):
        return []
    return [t for t in node.inputs if node.op == "Cast" or t.dtype == node.outputs[0].dtype]


def _wanted_tensors(graph: Graph, nodes: Sequence[Node]) -> set[str]:
    wanted = set(graph.output_names)
    for node in reversed(nodes):
        if node.is_op(*COMPARISONS, "NonMaxSuppression"):
            wanted.update(tensor.name for tensor in node.inputs)
        elif any(t.name in wanted or t.dtype in (INT32, INT64) for t in node.outputs[:1]):
            wanted.update(tensor.name for tensor in _carried(node))
        wanted.update(tensor.name for tensor in geometry_inputs(graph, node))
    return wanted


def guard_nodes(graph: Graph, half: DType) -> set[Node]:
    """Each node with a constant such as 1 - 1e-4, which keeps a value off a whole number and
    would be rounded to it, and the way from there to what that number would break."""
    found: set[Node] = set()
    for node in graph.nodes():
        if not node.is_op(*_BOUNDS, *_SHIFTS, *COMPARISONS):
            continue
        points = [point for values in _constants(graph, node) for point in _reached(values, half)]
        if not points:
            continue
        guarded = _guarded(graph, node, _FARTHEST_GUARDED, is_bound=node.is_op(*_BOUNDS))
        if guarded or node.is_op(*COMPARISONS):
            found.update(guarded, [node])
            # In 16 bits these have few values near 1.
            sources = filter(None, map(graph.producer, node.inputs if any(points) else ()))
            found.update(n for n in sources if n.is_op("Sigmoid", "Softmax", "Tanh"))
    return found


def _constants(graph: Graph, node: Node) -> Iterator[Array]:
    for tensor in node.inputs:
        is_small = graph.is_constant(tensor) and math.prod(tensor.shape) <= _MOST_GUARDS
        if is_small and tensor.dtype == FLOAT32:
            yield np.asarray(graph.constant(tensor)).ravel()
    # Before opset 11 a Clip's bounds are attributes.
    yield np.array([v for v in node.attrs.values() if isinstance(v, float)], FLOAT32)


def _reached(values: Array, half: DType) -> Array:
    """The whole numbers that values just beside them are rounded to."""
    values = values[np.isfinite(values)]
    points = np.rint(values)
    is_beside = (values != points) & (abs(values - points) <= _WIDEST_MARGIN)
    return np.asarray(points[is_beside & (_rounded(values, half) == points)])


def _guarded(graph: Graph, node: Node, steps: int, *, is_bound: bool) -> set[Node]:
    """A bound also holds for whoever reads an output that it reaches unchanged."""
    found = {node} if is_bound and any(map(graph.is_output, node.outputs)) else set()
    for tensor in node.outputs if steps else ():
        for reader in graph.consumers(tensor) if tensor.dtype == FLOAT32 else ():
            if _is_singular(graph, reader, tensor):
                found.add(reader)
            if reader.is_op(*_AFTER_GUARD):
                stays = is_bound and reader.is_op(*_MOVES)
                found |= _guarded(graph, reader, steps - 1, is_bound=stays)
    return found and found | {node}


def _is_singular(graph: Graph, node: Node, operand: Tensor) -> bool:
    if node.is_op("Pow"):
        exponent = graph.constant(node.input(1))
        return exponent is None or bool((exponent < 1).any())
    return node.is_op(*_SINGULAR) or (node.is_op("Div") and node.input(1) is operand)


def _rounded(values: Array, half: DType) -> Array:
    with np.errstate(over="ignore"):
        return values.astype(half).astype(FLOAT32)
