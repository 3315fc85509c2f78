"""Lists of tensors, as scripted models have them. A list of a known length is its elements."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TypeAlias

from onnx_patch.errors import ModelError, Refusal
from onnx_patch.fault import READ_AND_SEEN, Fault, Workaround
from onnx_patch.graph.dims import opaque
from onnx_patch.graph.editing import Graph
from onnx_patch.graph.expressions import Expression, concat
from onnx_patch.graph.ir import INT64, Node, Tensor
from onnx_patch.matching.validity import is_well_formed
from onnx_patch.releases import EVERY
from onnx_patch.tensorrt.rewrites.loops import CUT_BEFORE, MOST_TRIPS, runs_every_trip, source_of
from onnx_patch.tensorrt.rewrites.writing import known_integer, replace, require_opset

_Element: TypeAlias = Callable[[], Expression]
"""It adds no node until it is called."""
_UNKNOWN_LENGTH = "the length of this one is not known"


def _elements(graph: Graph, sequence: Tensor) -> list[_Element]:
    require_opset(graph)
    edits = []
    while (node := _maker(graph, sequence)).is_op("SequenceErase", "SequenceInsert"):
        edits.append(node)
        sequence = node.inputs[0]
    if node.is_op("SplitToSequence"):
        elements = [functools.partial(_piece, graph, node, i) for i in range(_count(graph, node))]
    elif node.is_op("SequenceConstruct", "SequenceEmpty"):
        elements = [functools.partial(Expression, graph, tensor) for tensor in node.inputs]
    else:
        raise Refusal(_UNKNOWN_LENGTH)
    for edit in reversed(edits):
        if edit.op == "SequenceErase":
            del elements[_place(graph, edit.input(1), len(elements), len(elements) - 1)]
        else:
            place = _place(graph, edit.input(2), len(elements), len(elements))
            elements.insert(place, functools.partial(Expression, graph, edit.inputs[1]))
    return list(elements)


def _maker(graph: Graph, tensor: Tensor) -> Node:
    node = graph.producer(source_of(graph, tensor))
    if node is None or not is_well_formed(graph, node):
        raise Refusal(_UNKNOWN_LENGTH)
    return node


def _place(graph: Graph, given: Tensor | None, length: int, last: int) -> int:
    if (place := last if given is None else known_integer(graph, given)) is None:
        raise Refusal("a place in this one is computed")
    if last < 0 or not -length <= place <= last:
        raise ModelError(f"a sequence of {length} has no place {place}")
    return place


def _count(graph: Graph, split: Node) -> int:
    sizes, shape, axis = split.input(1), split.inputs[0].shape or (), split.attrs.get("axis", 0)
    if sizes is not None and sizes.shape:
        count = sizes.shape[0]
    else:
        step = 1 if sizes is None else known_integer(graph, sizes) or 0
        extent = shape[axis] if -len(shape) <= axis < len(shape) else None
        count = -(-extent // step) if isinstance(extent, int) and step > 0 else None
    if not isinstance(count, int) or count > MOST_TRIPS:
        raise Refusal(_UNKNOWN_LENGTH)
    return count


def _piece(graph: Graph, split: Node, place: int) -> Expression:
    """PyTorch exports `split`, `chunk` and `unbind` as a sequence that is then indexed."""
    x, axis = Expression(graph, split.inputs[0]), split.attrs.get("axis", 0)
    # ONNX ignores `keepdims` beside a size, but PyTorch and ONNX Runtime mean it for a size of 1.
    if (given := split.input(1)) is None or (
        given.shape == () and known_integer(graph, given) == 1
    ):
        return x.pick([place] if split.attrs.get("keepdims", 1) else place, axis)
    if given.shape is None:
        raise Refusal("the shape of the pieces' sizes is unknown")
    sizes = Expression(graph, given).cast(INT64)
    length = sizes.pick(place) if given.shape else sizes
    start = sum(map(sizes.pick, range(place)), x.ints(0)) if given.shape else sizes * place
    return x.op("Slice", x.vector([start]), x.vector([start + length]), x.ints([axis]))


def _at(graph: Graph, node: Node) -> None:
    require_opset(graph)
    maker, place = _maker(graph, node.inputs[0]), known_integer(graph, node.inputs[1])
    if maker.is_op("SplitToSequence") and place is not None and 0 <= place < MOST_TRIPS:
        replace(node, _piece(graph, maker, place))
        return
    elements = _elements(graph, node.inputs[0])
    replace(node, elements[_place(graph, node.inputs[1], len(elements), len(elements) - 1)]())


def _length(graph: Graph, node: Node) -> None:
    length = len(_elements(graph, node.inputs[0]))
    replace(node, Expression(graph, graph.add_constant(length, INT64)))


def _join(graph: Graph, node: Node) -> None:
    axis, is_stack = node.attrs.get("axis", 0), node.attrs.get("new_axis", 0)
    if is_stack and (loop := _maker(graph, node.inputs[0])).is_op("Loop"):
        _scan(graph, node, loop, axis)
        return
    if not (parts := [element() for element in _elements(graph, node.inputs[0])]):
        raise Refusal("this one is empty")
    replace(node, concat([part.unsqueeze(axis) for part in parts] if is_stack else parts, axis))


def _scan(graph: Graph, stack: Node, loop: Node, axis: int) -> None:
    """A list to which each trip appends one tensor, and that is then stacked, is a scan output."""
    full = stack.inputs[0]
    index = next((i for i, tensor in enumerate(loop.outputs) if tensor is full), len(loop.inputs))
    if not (runs_every_trip(graph, loop) and index + 2 < len(loop.inputs)):
        raise Refusal(_UNKNOWN_LENGTH)
    (body,) = loop.bodies
    append = graph.sole_consumer(body.inputs[index + 2])
    if not (
        append
        and append.is_op("SequenceInsert")
        and len(append.inputs) == 2
        and append.outputs[0] is body.outputs[index + 1]
        and not graph.consumers(append.outputs[0])
        and graph.sole_consumer(full) is stack
        and not _elements(graph, loop.inputs[index + 2])
    ):
        raise Refusal("its Loop does more with this one than to append to it")
    element = append.inputs[1]
    rank = Expression(graph, element).rank + 1 if axis else 1
    graph.work_at(append)
    result = graph.add_variable("element")
    result.dtype = element.dtype
    graph.add_node("Identity", [element], [result], {})
    graph.output_names.discard(body.outputs.pop(index + 1).name)
    graph.output_names.add(result.name)
    body.outputs.append(result)
    graph.remove(append)
    del body.inputs[index + 2]
    loop.inputs.pop(index + 2)
    loop.outputs.pop(index)
    graph.work_at(stack)
    rows = graph.add_variable("rows")
    rows.dtype = element.dtype
    rows.shape = None if element.shape is None else (opaque(rows.name, 0), *element.shape)
    loop.outputs.append(rows)
    order = list(range(1, rank))
    order.insert(axis % rank, 0)
    replace(stack, Expression(graph, rows).transpose(*order) if axis else Expression(graph, rows))


def _row(op: str, how: str, write: Callable[[Graph, Node], None]) -> Fault:
    return Fault(
        [op],
        EVERY,
        "sequences of tensors",
        workaround=Workaround(how, write, reveals_shapes=True),
        advice=CUT_BEFORE,
        evidence=READ_AND_SEEN,
    )


FAULTS = (
    _row("SequenceAt", "that element, or a Slice", _at),
    _row("SequenceLength", "a constant", _length),
    _row("ConcatFromSequence", "a Concat, or a Loop's scan output", _join),
)
