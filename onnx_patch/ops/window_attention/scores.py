"""Takes apart what a softmax reads.

scores = scales * query @ key^T + constants + terms that are repeated along some axis
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from onnx_patch.errors import Refusal
from onnx_patch.graph.editing import Graph
from onnx_patch.graph.ir import FLOAT32, FLOAT_TYPES, RESHAPES, Array, Node, Tensor
from onnx_patch.matching.constants import constant_value
from onnx_patch.matching.walking import either_order, scaling, written_by
from onnx_patch.ops.window_attention.stacks import Stack, combined, constant_stack, require_small
from onnx_patch.ops.window_attention.tracing import fixed_shape

NOT_SCORES = "its scores are not a product, scaled for each head, plus a bias"
_MAX_NODES = 40


@dataclass(frozen=True)
class Term:
    tensor: Tensor
    shape: tuple[int, ...]
    """Broadcast to this, its elements are in the order of the scores."""
    scales: Array
    """A factor for each head of each window."""


@dataclass(frozen=True)
class Scores:
    product: Node
    scales: Array
    constants: list[Term]
    repeated: list[Term]

    def bias(self, graph: Graph) -> Stack:
        """The sum of the constants, for each head of each window."""
        total = Stack(np.zeros((1, 1, 1), FLOAT32), np.zeros(len(self.scales), np.int64))
        for term in self.constants:
            stack = constant_stack(graph, term.tensor)
            index = np.broadcast_to(stack.index, term.shape[:-2]).ravel()
            values = Stack(stack.matrices.astype(FLOAT32), index)
            scales, which = np.unique(term.scales, return_inverse=True)
            factors = Stack(scales[:, None, None], which)
            total = combined(lambda a, b, factor: a + b * factor, total, values, factors)
        return total


def read_scores(graph: Graph, scores: Tensor) -> Scores:
    shape = fixed_shape(scores)
    require_small(*shape[:-2])
    pending = [Term(scores, shape, np.ones(math.prod(shape[:-2]), FLOAT32))]
    products, constants, repeated = [], [], []
    for term in pending:
        if len(pending) > _MAX_NODES:
            raise Refusal(NOT_SCORES)
        is_whole = fixed_shape(term.tensor) == term.shape
        in_matrices = term.shape[-2:] == shape[-2:]
        # It raises for shapes that do not broadcast, which inference lets pass.
        np.broadcast_shapes(term.tensor.shape, term.shape)
        if graph.is_shape_derived(term.tensor) and in_matrices:
            constants.append(term)
        elif add := written_by(graph, term.tensor, "Add"):
            pending += [Term(operand, term.shape, term.scales) for operand in add.inputs]
        elif is_whole and in_matrices and (node := written_by(graph, term.tensor, "MatMul")):
            products.append((node, term.scales))
        elif not is_whole:
            repeated.append(term)
        elif earlier := _before(graph, term, in_matrices):
            pending.append(earlier)
        else:
            raise Refusal(NOT_SCORES)
    if len(products) != 1:
        raise Refusal(NOT_SCORES)
    return Scores(*products[0], constants, repeated)


def _before(graph: Graph, term: Term, in_matrices: bool) -> Term | None:
    """The term before it was reshaped, cast or scaled."""
    if not (node := written_by(graph, term.tensor, *RESHAPES, "Cast", "Div", "Mul")):
        return None
    if not node.is_op("Div", "Mul"):
        operand, shape = node.inputs[0], fixed_shape(node.inputs[0])
        fits = operand.dtype in FLOAT_TYPES and math.prod(shape) == math.prod(term.shape)
        return Term(operand, shape, term.scales) if fits else None
    if scaled := scaling(graph, node):
        return Term(scaled[0], term.shape, term.scales * scaled[1])
    for operand, factor in either_order(node) if node.op == "Mul" and in_matrices else ():
        is_per_head = set(fixed_shape(factor)[-2:]) == {1}
        if is_per_head and (values := constant_value(graph, factor)) is not None:
            each = np.broadcast_to(values.astype(FLOAT32), (*term.shape[:-2], 1, 1))
            return Term(operand, term.shape, term.scales * each.ravel())
    return None
