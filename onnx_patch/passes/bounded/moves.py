"""Nodes that arrange rows by their shapes. Padding that ends up between rows is packed away."""

from __future__ import annotations

import functools

from onnx_patch.errors import Refusal
from onnx_patch.graph import dims
from onnx_patch.graph.dims import Dim, Shape
from onnx_patch.graph.expressions import BOOL, Expression, concat
from onnx_patch.graph.inference.shapes import slice_arguments
from onnx_patch.graph.ir import INT32, RESHAPES, Node, Tensor
from onnx_patch.passes.bounded.carrier import ACROSS, Carrier, Rule, axis_of, choose
from onnx_patch.passes.bounded.layers import check_broadcast

_COMPUTED = "its amounts come from a tensor's values"


def _flags(carrier: Carrier, shape: Shape) -> Expression:
    """A flat int32 twin of a tensor of ones."""
    sizes = carrier.sizes
    axes = [axis for axis, dim in enumerate(shape) if sizes.varies(dim)]
    mask = sizes.mask(shape, axes) if axes else sizes.count(1).constant(True, BOOL)
    flags = mask.cast(INT32)
    if len(shape) == len(axes) == 1:
        return flags
    return flags.op("Expand", sizes.bounds(shape)).reshape(-1)


def _reshape(carrier: Carrier, node: Node) -> list[Expression]:
    sizes, x, y = carrier.sizes, node.inputs[0], node.outputs[0]
    twin = carrier.twin(x)
    if x.shape == y.shape:
        return [twin]
    before, after = ([dims.product(t.shape[:a]) for a in sizes.varying(t)] for t in (x, y))
    if not before and not after:
        return carrier.copy(node)
    totals = [dims.product(map(sizes.bound, tensor.shape)) for tensor in (x, y)]
    if dims.product(x.shape) != dims.product(y.shape) or totals[0] != totals[1] or 0 in totals:
        raise Refusal(ACROSS)
    if before != after:
        if after != [1]:
            raise Refusal(ACROSS)
        places, _ = carrier.order(tuple(x.shape), functools.partial(_flags, carrier, x.shape))
        twin = carrier.pack(twin.reshape(-1), 0, places, totals[0])
    return [twin.op("Reshape", sizes.bounds(y.shape))]


def _concat(carrier: Carrier, node: Node) -> list[Expression]:
    sizes, axis, result = carrier.sizes, axis_of(node, 0), node.outputs[0].shape
    parts = [tensor for tensor in node.inputs if tensor.shape[axis] != 0] or node.inputs[:1]
    for part in parts:
        carrier.match(*([d for a, d in enumerate(s) if a != axis] for s in (part.shape, result)))
    joined = concat([carrier.twin(part) for part in parts], axis)
    lengths = [part.shape[axis] for part in parts]
    if not sizes.knows([result[axis]]):
        # The sum has more terms than a dim can hold.
        total = dims.opaque("joined", *lengths)
        sizes.declare(
            total, sizes.counts(lengths).sum(0, keep=True), sum(map(sizes.bound, lengths))
        )
        node.outputs[0].shape = result = (*result[:axis], total, *result[axis + 1 :])
    if not any(map(sizes.varies, lengths[:-1])):
        return [joined]
    places, _ = carrier.order(
        ("joined", *lengths), lambda: concat([_flags(carrier, (each,)) for each in lengths], 0)
    )
    return [carrier.pack(joined, axis, places, result[axis])]


def _slice(carrier: Carrier, node: Node) -> list[Expression]:
    sizes, x, result = carrier.sizes, node.inputs[0], node.outputs[0].shape
    if (cuts := slice_arguments(carrier.graph, node)) is None:
        raise Refusal(_COMPUTED)
    twin = carrier.twin(x)
    for axis, start, end, step in cuts:
        axis %= len(x.shape)
        if not any(map(sizes.varies, (x.shape[axis], start, end))):
            twin = twin.op("Slice", *(sizes.count(each) for each in (start, end, axis, step)))
        elif isinstance(start, int) and start < 0:
            first = dims.maximum(x.shape[axis] + start, 0)
            twin = carrier.window(twin, axis, first, step, result[axis])
        elif dims.is_nonnegative(start) and step > 0:
            twin = carrier.window(twin, axis, dims.minimum(start, 1 << 30), step, result[axis])
        else:
            raise Refusal(ACROSS)
    return [twin]


def _pad(carrier: Carrier, node: Node) -> list[Expression]:
    graph, sizes, x = carrier.graph, carrier.sizes, node.inputs[0]
    pads, shape = graph.integers(node.input(1)), list(x.shape)
    axes = graph.integers(node.input(3)) if node.input(3) else range(len(shape))
    if pads is None or axes is None or not dims.is_static(axes):
        raise Refusal(_COMPUTED)
    sides: dict[int, tuple[Dim, Dim]] = {
        a % len(shape): (pads[i], pads[len(axes) + i])
        for i, a in enumerate(axes)
        if isinstance(a, int) and (pads[i], pads[len(axes) + i]) != (0, 0)
    }
    for axis, (before, after) in sides.items():
        shape[axis] += before + after
    node.outputs[0].shape = tuple(shape)
    if not any(map(sizes.varies, (*pads, *(x.shape[axis] for axis in sides)))):
        return carrier.copy(node)
    if node.attrs.get("mode", "constant") != "constant":
        raise Refusal(ACROSS)
    twin, value = carrier.twin(x), node.input(2)
    fill = twin.constant(0) if value is None else carrier.twin(value)
    for axis, (before, _) in sides.items():
        places = sizes.places(shape[axis]) - sizes.count(before).cast(INT32)
        inside = (places > -1) & (places < sizes.count(x.shape[axis]).cast(INT32))
        inside = inside.reshape(*(-1 if other == axis else 1 for other in range(len(shape))))
        twin = choose(inside, carrier.window(twin, axis, -before, 1, shape[axis]), fill)
    return [twin]


def _result(carrier: Carrier, node: Node) -> Tensor:
    carrier.sizes.varying(node.outputs[0])
    return node.outputs[0]


def _expand(carrier: Carrier, node: Node) -> list[Expression]:
    check_broadcast(carrier, node)
    return carrier.copy(
        node, {len(node.inputs) - 1: carrier.sizes.bounds(_result(carrier, node).shape)}
    )


def _tile(carrier: Carrier, node: Node) -> list[Expression]:
    if (repeats := carrier.graph.integers(node.inputs[1])) is None:
        raise Refusal(_COMPUTED)
    carrier.only_vary(node, {0: [axis for axis, count in enumerate(repeats) if count == 1]})
    return carrier.copy(node, {1: carrier.sizes.bounds(repeats)})


def _range(carrier: Carrier, node: Node) -> list[Expression]:
    start, _, step = map(carrier.twin, node.inputs)
    return [carrier.sizes.places(_result(carrier, node).shape[0]).cast(start.dtype) * step + start]


RULES: dict[str, Rule] = {
    **dict.fromkeys(RESHAPES, _reshape),
    **dict.fromkeys(("ConstantOfShape", "Expand"), _expand),
    "Concat": _concat,
    "Pad": _pad,
    "Range": _range,
    "Slice": _slice,
    "Tile": _tile,
}
