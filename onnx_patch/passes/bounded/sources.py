"""The nodes at which a length starts to depend on values."""

from __future__ import annotations

import math

import numpy as np

from onnx_patch.errors import Refusal
from onnx_patch.graph import dims
from onnx_patch.graph.editing import Graph
from onnx_patch.graph.expressions import BOOL, Expression, concat
from onnx_patch.graph.inference.shapes import slice_arguments
from onnx_patch.graph.ir import INT32, INT64, RESHAPES, Node, Tensor
from onnx_patch.limits import MAX_SYMBOLIC_ELEMENTS
from onnx_patch.ops.nms.spec import LOWEST
from onnx_patch.ops.non_zero.spec import NON_ZERO
from onnx_patch.passes.bounded.carrier import ACROSS, Carrier, Rule, axis_of
from onnx_patch.plugin.form import materialise
from onnx_patch.plugin.spellings import as_plugin

_DEPTH_COMPARED = 4


def _formula(graph: Graph, tensor: Tensor, depth: int = _DEPTH_COMPARED) -> object:
    """Equal for a mask that the model computes twice, so that both uses have one length."""
    while (node := graph.producer(tensor)) and node.is_op("Cast", "Expand", *RESHAPES):
        source = node.inputs[0]
        if source.shape is None or (source.dtype, source.shape) != (tensor.dtype, tensor.shape):
            break
        tensor = source
    if graph.is_constant(tensor) and math.prod(tensor.shape) <= MAX_SYMBOLIC_ELEMENTS:
        return str(tensor.dtype), tuple(tensor.shape), np.asarray(graph.constant(tensor)).tobytes()
    if not depth or node is None or node.domain or node.bodies or len(node.outputs) > 1:
        return tensor.name
    if node.op.startswith(("Random", "Bernoulli", "Multinomial", "Dropout")):
        return tensor.name
    return node.op, repr(node.attrs), *(_formula(graph, each, depth - 1) for each in node.inputs)


def _found(carrier: Carrier, node: Node, x: Tensor) -> tuple[Expression, dims.Dim]:
    """The flat places in the twin of what is not zero, and how many there are."""
    sizes, key = carrier.sizes, _formula(carrier.graph, x)
    bound = dims.product(map(sizes.bound, x.shape))
    if not x.shape or bound == 0:
        raise Refusal("its input is a scalar, or empty")

    def flags() -> Expression:
        chosen = carrier.filled(x, 0).cast(BOOL).cast(INT32)
        return chosen if chosen.rank == 1 else chosen.reshape(-1)

    places, count = carrier.order(key, flags)
    length = dims.opaque("found", repr(key))
    sizes.declare(length, count, bound)
    carrier.plugins[node] = NON_ZERO, "its result is carried at its upper bound"
    return places, length


def _non_zero(carrier: Carrier, node: Node) -> list[Expression]:
    (x,) = node.inputs
    rest, length = _found(carrier, node, x)
    rows: list[Expression] = []
    for dim in x.shape[:0:-1]:
        extent = carrier.sizes.bounds([dim]).cast(INT32)
        quotient = rest / extent
        rows, rest = [rest - quotient * extent, *rows], quotient
    node.outputs[0].shape = len(x.shape), length
    return [concat([row.unsqueeze(0) for row in (rest, *rows)], 0).cast(INT64)]


def _compress(carrier: Carrier, node: Node) -> list[Expression]:
    x, condition = node.inputs
    twin, shape, axis = carrier.twin(x), list(x.shape), axis_of(node, 0)
    if "axis" not in node.attrs:
        carrier.only_vary(node, {0: [0], 1: [0]})
        twin, shape = twin.reshape(-1), [dims.product(shape)]
    (given,) = condition.shape
    # A shorter condition drops the rows past its end.
    if not dims.is_nonnegative(shape[axis] - given):
        raise Refusal("its condition may be longer than its axis")
    places, shape[axis] = _found(carrier, node, condition)
    node.outputs[0].shape = tuple(shape)
    return [carrier.pack(twin, axis, places, shape[axis])]


def _suppress(carrier: Carrier, node: Node) -> list[Expression]:
    graph, sizes, (boxes, scores) = carrier.graph, carrier.sizes, node.inputs[:2]
    carrier.only_vary(node, {0: [1], 1: [2]})
    carrier.match(boxes.shape[1:2], scores.shape[2:])
    images, classes, count = map(sizes.bound, scores.shape)
    rivals, is_padded = carrier.twin(scores), bool(sizes.varying(scores))
    settings = [node.input(index) for index in range(2, 5)]
    if is_padded and settings[2] is None:
        # Every score takes part, and only the padding is below the threshold.
        rivals, settings[2] = rivals.op("Max", LOWEST / 2), rivals.constant([LOWEST]).tensor
    rivals = carrier.filled(scores, -np.inf, twin=rivals)
    if (given := graph.constant(settings[0])) is not None and given.size == 1:
        most = min(given.item(), _rows_read(carrier, node.outputs[0]))
        settings[0] = rivals.ints([int(most)]).tensor
    padded = graph.add(
        node.op, [carrier.twin(boxes).tensor, rivals.tensor, *settings], **node.attrs
    )
    if (plugin := as_plugin(graph, padded.inputs[0])) is None:
        raise Refusal(ACROSS)
    kept, *_, indices = carrier.plugin(plugin.updated(inputs=list(map(materialise, plugin.inputs))))

    groups, places = images * classes, dims.minimum(indices.tensor.shape[1], count)
    indices = carrier.window(indices, 1, 0, 1, places).reshape(-1)
    length = dims.opaque("kept", node.name)
    # Padding comes last and suppresses nothing, even if 16 bits lift it above the threshold.
    real = (indices > -1) & (indices < sizes.count(scores.shape[2]).cast(INT32))
    if groups == 1:
        total = real.cast(INT32).sum(0, keep=True) if is_padded else kept.reshape(1)
        sizes.declare(length, total, places)
        columns = [indices.constant([0]).op("Expand", sizes.counts([places]))] * 2 + [indices]
    else:
        order, total = carrier.order(node, lambda: real)
        sizes.declare(length, total, groups * places)
        group, each = order / sizes.count(places).cast(INT32), sizes.count(classes).cast(INT32)
        columns = [
            group / each,
            group - group / each * each,
            carrier.pack(indices, 0, order, length),
        ]
    node.outputs[0].shape = length, 3
    carrier.plugins[node] = plugin.op, "its result is carried at its upper bound"
    return [concat([column.unsqueeze(1) for column in columns], 1).cast(INT64)]


def _rows_read(carrier: Carrier, tensor: Tensor, depth: int = 32) -> float:
    """How many of the first rows can matter, as when a detector keeps only its best."""
    graph, results = carrier.graph, list(carrier.exits.get(tensor.name, ()))
    if not depth or (graph.is_output(tensor) and not results):
        return math.inf
    most = 1.0
    for node in graph.consumers(tensor):
        cuts = slice_arguments(graph, node) if node.is_op("Slice") else None
        if ends := [
            end for axis, start, end, step in cuts or () if (axis, start, step) == (0, 0, 1)
        ]:
            most = max(most, ends[0] if isinstance(ends[0], int) and ends[0] >= 0 else math.inf)
        elif _keeps_rows(graph, node, tensor):
            results += node.outputs
        else:
            return math.inf
    return max([most, *(_rows_read(carrier, result, depth - 1) for result in results)])


def _keeps_rows(graph: Graph, node: Node, tensor: Tensor) -> bool:
    """Whether each row of the result comes from the same row of `tensor`, and from no other."""
    if not tensor.shape or sum(each is tensor for each in node.inputs) != 1:
        return False
    if not all(output.shape and output.shape[0] == tensor.shape[0] for output in node.outputs):
        return False
    if node.inputs[0] is not tensor:
        return node.is_op("Gather") and not node.attrs.get("axis")
    rank = len(tensor.shape)
    if node.is_op("Slice"):
        return all(cut[0] % rank for cut in slice_arguments(graph, node) or [(0, 0, 0, 1)])
    across = node.is_op("Gather", "Split") and node.attrs.get("axis", 0) % rank
    return bool(across) or node.is_op("Cast", *RESHAPES)


RULES: dict[str, Rule] = {
    "Compress": _compress,
    "NonMaxSuppression": _suppress,
    "NonZero": _non_zero,
}
