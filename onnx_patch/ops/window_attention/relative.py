"""A bias that is made from the queries along each axis of the window, as in SAM and ViTDet.

bias[(i, j), (k, l)] = query[i, j] @ down[i - k] + query[i, j] @ across[j - l]
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from onnx_patch.errors import Refusal
from onnx_patch.graph.editing import Graph
from onnx_patch.graph.ir import Array, Tensor
from onnx_patch.matching.constants import constant_value
from onnx_patch.matching.walking import written_by
from onnx_patch.ops.window_attention.numbering import Numbering
from onnx_patch.ops.window_attention.scores import NOT_SCORES, Term
from onnx_patch.ops.window_attention.tracing import Tracer, fixed_shape

# By the axis, with letters in the order of their first use.
_EQUATIONS = ("abcd,bed->abce", "abcd,ced->abce")


@dataclass(frozen=True)
class AxisTerm:
    axis: int
    queries: Tensor
    """[heads of all windows, rows, columns, depth]"""
    vectors: Array
    """[2 side - 1, depth]: one for each distance, from the least."""


def read_axis_term(graph: Graph, tracer: Tracer, term: Term) -> AxisTerm:
    traced = tracer.trace(term.tensor)
    node = written_by(graph, traced.source, "Einsum")
    if not node or (equation := _renamed(node.attrs["equation"])) not in _EQUATIONS:
        raise Refusal(NOT_SCORES)
    axis, (queries, table) = _EQUATIONS.index(equation), node.inputs
    count, *window, depth = fixed_shape(queries)
    side, values = window[axis], constant_value(graph, table)
    if values is None or values.shape != (side, side, depth) or np.ptp(term.scales):
        raise Refusal(NOT_SCORES)
    shape, sides = (count, *window, *window), (side, 1) if axis == 0 else (1, side)
    wanted = Numbering.of((count, *window, *sides)).broadcast(shape)
    if not traced.numbers.broadcast(term.shape).reshaped(*shape).equals(wanted):
        raise Refusal(NOT_SCORES)
    vectors = np.concatenate([values[0, :0:-1], values[:, 0]])
    if not np.array_equal(vectors[np.subtract.outer(range(side), range(side)) + side - 1], values):
        raise Refusal("its relative positions depend on more than the distance")
    return AxisTerm(axis, queries, vectors.astype(np.float64) * traced.factor * term.scales[0])


def _renamed(equation: str) -> str:
    letters = list(dict.fromkeys(filter(str.isalpha, equation)))
    names = {ord(letter): ord("a") + index for index, letter in enumerate(letters)}
    return equation.replace(" ", "").translate(names)
