"""A constant that holds a matrix for each window, as its distinct matrices.

A mask of a thousand windows has four, and the arithmetic that makes it runs on those alone.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from onnx_patch.errors import Refusal
from onnx_patch.graph.editing import Graph
from onnx_patch.graph.inference.folding import EVALUATORS
from onnx_patch.graph.ir import RESHAPES, Array, Tensor
from onnx_patch.matching.constants import MAX_ELEMENTS, constant_value
from onnx_patch.ops.window_attention.tracing import fixed_shape

_EACH_ELEMENT = (
    "Add",
    "And",
    "Cast",
    "Equal",
    "Greater",
    "Less",
    "Mul",
    "Not",
    "Or",
    "Sub",
    "Where",
)
# Anything smaller is quicker to compute whole.
_LEAST_ELEMENTS = 1 << 18


@dataclass(frozen=True)
class Stack:
    """The array `matrices[index]`. A side of 1 broadcasts."""

    matrices: Array
    index: Array

    @staticmethod
    def of(values: Array) -> Stack:
        values = np.atleast_2d(values)
        matrices = values.reshape(-1, *values.shape[-2:])
        seen: dict[bytes, int] = {}
        firsts = [seen.setdefault(matrix.tobytes(), i) for i, matrix in enumerate(matrices)]
        distinct, index = np.unique(firsts, return_inverse=True)
        return Stack(matrices[distinct], index.reshape(values.shape[:-2]))


def combined(function: Callable[..., Array], *stacks: Stack) -> Stack:
    """`function` acts on each element."""
    indices = np.broadcast_arrays(*(stack.index for stack in stacks))
    counts = [len(stack.matrices) for stack in stacks]
    codes, index = np.unique(np.ravel_multi_index(indices, counts), return_inverse=True)
    sides = np.broadcast_shapes(*(stack.matrices.shape[1:] for stack in stacks))
    require_small(len(codes), *sides)
    picks = zip(stacks, np.unravel_index(codes, counts), strict=True)
    with np.errstate(all="ignore"):
        result = Stack.of(function(*(stack.matrices[picked] for stack, picked in picks)))
    return Stack(result.matrices, result.index[index].reshape(indices[0].shape))


def require_small(*shape: int) -> None:
    if math.prod(shape) > MAX_ELEMENTS:
        raise Refusal(f"its bias has more than {MAX_ELEMENTS} distinct elements")


def constant_stack(graph: Graph, tensor: Tensor) -> Stack:
    known: dict[str, Stack] = {}

    def evaluate(tensor: Tensor) -> Stack:
        if tensor.name not in known:
            known[tensor.name] = compute(tensor, fixed_shape(tensor))
        return known[tensor.name]

    def compute(tensor: Tensor, shape: tuple[int, ...]) -> Stack:
        node = graph.producer(tensor)
        if node and len(shape) > 2 and math.prod(shape) >= _LEAST_ELEMENTS:
            require_small(*shape[:-2])
            if node.is_op(*_EACH_ELEMENT):
                function = functools.partial(EVALUATORS[node.op], graph, node)
                operands = map(evaluate, node.inputs)
                return combined(lambda *arrays: function(arrays).astype(tensor.dtype), *operands)
            given = fixed_shape(node.inputs[0])
            if node.is_op("Expand") or (node.is_op(*RESHAPES, "Tile") and given[-2:] == shape[-2:]):
                inner = evaluate(node.inputs[0])
                if node.op == "Expand":
                    return Stack(inner.matrices, np.broadcast_to(inner.index, shape[:-2]))
                index = np.broadcast_to(inner.index, given[:-2])
                if node.op == "Tile":
                    index = np.tile(index, np.floor_divide(shape, given)[:-2])
                return Stack(inner.matrices, index.reshape(shape[:-2]))
        if (values := constant_value(graph, tensor)) is None:
            raise Refusal(f"the values of '{tensor.name}' cannot be computed beforehand")
        return Stack.of(values)

    return evaluate(tensor)
