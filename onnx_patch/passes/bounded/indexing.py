"""Gathers and scatters. An index in the padding reads row 0, and writes a row that is dropped."""

from __future__ import annotations

from onnx_patch.errors import Refusal
from onnx_patch.graph.dims import Shape
from onnx_patch.graph.expressions import Expression, concat
from onnx_patch.graph.ir import Node
from onnx_patch.passes.bounded.carrier import ACROSS, Carrier, Rule, axis_of
from onnx_patch.passes.bounded.pyramid import pool_pyramid


def _indexed(carrier: Carrier, node: Node) -> tuple[int, Shape]:
    """The first axis of the data that the indices address, and the extents of all those."""
    data, indices = (tuple(tensor.shape) for tensor in node.inputs[:2])
    if node.op.endswith("ND"):
        first, depth = node.attrs.get("batch_dims", 0), indices[-1]
        if not isinstance(depth, int):
            raise Refusal(ACROSS)
        carrier.match(data[:first], indices[:first])
        return first, data[first : first + depth]
    axis = axis_of(node, 0)
    if node.op.endswith("Elements"):
        carrier.match(*(shape[:axis] + shape[axis + 1 :] for shape in (data, indices)))
    return axis, data[axis : axis + 1]


def _gather(carrier: Carrier, node: Node) -> list[Expression]:
    sizes, indices = carrier.sizes, node.inputs[1]
    _, extents = _indexed(carrier, node)
    is_doubtful = carrier.speculative and not carrier.graph.is_constant(indices)
    if not (is_doubtful or sizes.varying(indices) or any(map(sizes.varies, extents))):
        return carrier.copy(node)
    if 0 in extents:
        raise Refusal("its data is empty")
    return carrier.copy(node, {1: carrier.indices(indices, extents)})


def _scatter(carrier: Carrier, node: Node) -> list[Expression]:
    if pooled := pool_pyramid(carrier, node):
        return [pooled]
    sizes, (data, indices, updates) = carrier.sizes, node.inputs
    axis, extents = _indexed(carrier, node)
    rows = (*indices.shape[:-1], *data.shape[len(extents) :])
    carrier.match(rows if node.op == "ScatterND" else indices.shape, updates.shape)
    places = carrier.indices(indices, extents)
    if not (axes := sizes.varying(indices)):
        return carrier.copy(node, {1: places})
    twin, spare = carrier.twin(data), sizes.bounds([extents[0], *[0] * (len(extents) - 1)])
    places = places.only_where(sizes.mask(indices.shape, axes), spare)
    first = twin.op("Slice", *map(twin.ints, ([0], [1], [axis])))
    (result,) = carrier.copy(node, {0: concat([twin, first], axis), 1: places})
    return [carrier.window(result, axis, 0, 1, extents[0])]


RULES: dict[str, Rule] = {
    **dict.fromkeys(("Gather", "GatherElements", "GatherND"), _gather),
    **dict.fromkeys(("ScatterElements", "ScatterND"), _scatter),
}
