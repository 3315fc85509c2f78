"""pick(f(x)) = f(pick(x)), where f acts on each row alone.

A two-stage DETR predicts a box for every pixel, and then keeps those of its best few hundred.
RT-DETR R18 takes 30% more memory without this, in about the same time.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator

from onnx_patch.graph.dims import Dim
from onnx_patch.graph.editing import Graph
from onnx_patch.graph.expressions import Expression
from onnx_patch.graph.ir import ELEMENTWISE, Node, Tensor
from onnx_patch.matching.constants import constant_value
from onnx_patch.matching.walking import written_by
from onnx_patch.passes.optimise.choosing import roots
from onnx_patch.report import Entry, changed
from onnx_patch.target import Target


def pick_first(graph: Graph, target: Target) -> Iterator[Entry]:
    gathers, allowed = roots(graph, target, "GatherElements")
    for gather in gathers:
        rows = None if gather.removed else _picked_rows(graph, gather, allowed)
        layers = _layers(graph, gather, allowed) if rows else []
        # Less than a linear layer would not pay for picking from each of its operands.
        if rows and any(node.op == "MatMul" for node in layers):
            yield changed(
                gather,
                f"the {len(layers)} nodes before it run only on the picked rows",
                for_speed=True,
            )
            _rewrite(graph, gather, rows, layers)


def _rewrite(graph: Graph, gather: Node, rows: Tensor, layers: list[Node]) -> None:
    picked: dict[str, Expression] = {}

    def pick(tensor: Tensor) -> Expression:
        if tensor.name not in picked:
            picked[tensor.name] = _pick(Expression(graph, tensor), Expression(graph, rows))
        return picked[tensor.name]

    for node in layers:
        graph.work_at(gather, node)
        count = len(_operands(node))
        parameters = [Expression(graph, tensor) for tensor in node.inputs[count:] if tensor.name]
        first, *others = *map(pick, node.inputs[:count]), *parameters
        picked[node.outputs[0].name] = first.op(node.op, *others, **node.attrs)
    graph.redefine(gather.outputs[0], picked[gather.inputs[0].name].tensor)


def _picked_rows(graph: Graph, gather: Node, allowed: Collection[Node]) -> Tensor | None:
    """The indices [batch, picks, 1], if the node takes a few whole rows of [batch, rows, width]."""
    data, indices = gather.inputs
    if not (_is_table(data) and _is_table(indices)) or gather.attrs.get("axis", 0) not in (1, -2):
        return None
    batch, picks, width = indices.shape
    few, many = graph.usual(picks), graph.usual(data.shape[1])
    if (batch, width) != (data.shape[0], data.shape[2]) or not few or not many or 2 * few > many:
        return None
    while indices.shape[2] != 1 and (repeat := written_by(graph, indices, "Expand", "Tile")):
        indices = repeat.inputs[0]
        if (
            repeat not in allowed
            or not _is_table(indices)
            or tuple(indices.shape[:2]) != (batch, picks)
        ):
            return None
    return indices if indices.shape[2] == 1 else None


def _layers(graph: Graph, gather: Node, allowed: Collection[Node]) -> list[Node]:
    """In order, the nodes that act on single rows and whose results serve only the gather."""
    extents = tuple(gather.inputs[0].shape[:2])
    found, pending = {gather: None}, [gather.inputs[0]]
    while pending:
        tensor = pending.pop()
        node = written_by(graph, tensor, "MatMul", "LayerNormalization", *ELEMENTWISE)
        if not node or node in found or node not in allowed or graph.is_output(tensor):
            continue
        if found.keys() >= set(graph.consumers(tensor)) and _acts_on_rows(graph, node, extents):
            found[node] = None
            pending += _operands(node)
    return list(reversed(found))[:-1]


def _acts_on_rows(graph: Graph, node: Node, extents: tuple[Dim, ...]) -> bool:
    result, operands = node.outputs[0], _operands(node)
    if len(node.outputs) > 1 or not _is_table(result) or tuple(result.shape[:2]) != extents:
        return False
    if node.op == "LayerNormalization" and node.attrs.get("axis", -1) not in (-1, 2):
        return False
    parameters = [constant_value(graph, t) for t in node.inputs[len(operands) :] if t.name]
    rank = 2 if node.op == "MatMul" else 1
    return all(values is not None and values.ndim == rank for values in parameters) and all(
        _is_same_in_each_row(t) or (t.shape and t.shape[-2] == extents[1] and _has_width(t))
        for t in operands
    )


def _operands(node: Node) -> list[Tensor]:
    """The inputs that may have rows, as against parameters."""
    return list(node.inputs if node.op in ELEMENTWISE else node.inputs[:1])


def _pick(table: Expression, rows: Expression) -> Expression:
    shape = table.tensor.shape
    if _is_same_in_each_row(table.tensor):
        return table
    if len(shape) < 3 or shape[0] != rows.tensor.shape[0]:
        table = table.op("Expand", rows.vector([rows.extent(0), 1, 1]))
    return table.op("GatherElements", rows.op("Tile", rows.ints([1, 1, shape[-1]])), axis=1)


def _is_same_in_each_row(tensor: Tensor) -> bool:
    return tensor.shape is not None and (len(tensor.shape) < 2 or tensor.shape[-2] == 1)


def _is_table(tensor: Tensor) -> bool:
    return len(tensor.shape or ()) == 3 and _has_width(tensor)


def _has_width(tensor: Tensor) -> bool:
    return isinstance(tensor.shape[-1], int)
