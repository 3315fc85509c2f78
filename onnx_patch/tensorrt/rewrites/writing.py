"""What every rewrite starts and ends with."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable, Sequence
from typing import Any

from onnx_patch.errors import Refusal
from onnx_patch.graph.editing import Graph
from onnx_patch.graph.expressions import Expression, Extent
from onnx_patch.graph.ir import Node, Tensor
from onnx_patch.plugin import checks

AUTO_PADS = ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
_EXPRESSION_OPSET = 11


def require_opset(graph: Graph) -> None:
    if graph.opset < _EXPRESSION_OPSET:
        raise Refusal(f"rewriting it needs opset {_EXPRESSION_OPSET} or newer")


def ranked(graph: Graph, tensor: Tensor) -> Expression:
    """An input whose rank and type the rewrite needs."""
    require_opset(graph)
    if tensor.shape is None or tensor.dtype is None:
        raise Refusal(f"the rank or type of '{tensor.name}' is unknown")
    if tensor.dtype.kind in "cO":
        raise Refusal(f"'{tensor.name}' does not hold real numbers")
    return Expression(graph, tensor)


def operands(graph: Graph, node: Node, names: Sequence[str], optional: int = 0) -> list[Any]:
    """An `Expression` for each input of a third-party node, and None for each that is left out."""
    checks.required_inputs(node, names, optional)
    tensors = map(node.input, range(len(names) + optional))
    return [None if tensor is None else ranked(graph, tensor) for tensor in tensors]


def known_integer(graph: Graph, tensor: Tensor | None) -> int | None:
    value, *others = graph.integers(tensor) or (None,)
    return value if isinstance(value, int) and not others else None


def plus(x: Expression, other: Expression | None) -> Expression:
    return x + other if other else x


def refuse_reading(graph: Graph, outputs: Iterable[Tensor], what: str) -> None:
    if any(tensor.name and graph.is_read(tensor) for tensor in outputs):
        raise Refusal(f"the model reads {what}")


def extents(x: Expression) -> list[Expression]:
    shape = x.op("Shape")
    return [shape.pick(axis) for axis in range(x.rank)]


def product(factors: Sequence[Expression]) -> Extent:
    return functools.reduce(operator.mul, factors) if factors else 1


def replace(node: Node, *results: Expression | None) -> None:
    """Make the results the node's outputs."""
    for tensor, result in zip(list(node.outputs), results, strict=False):
        if tensor.name and result:
            result.graph.redefine(tensor, result.tensor)
