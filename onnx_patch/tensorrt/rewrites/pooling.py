"""MaxPool with indices or dilations, and MaxUnpool.

A window's maximum is taken one axis at a time, last axis first, as a chain of strided slices.
A later slice wins only if it is greater, so the index is the first in row-major order.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from onnx_patch.errors import Refusal
from onnx_patch.fault import Fault, Workaround
from onnx_patch.graph.editing import Graph
from onnx_patch.graph.expressions import Expression
from onnx_patch.graph.ir import INT32, INT64, Node
from onnx_patch.limits import MAX_LOWERED_TERMS
from onnx_patch.plugin import checks
from onnx_patch.releases import EVERY
from onnx_patch.tensorrt.rewrites.writing import AUTO_PADS, extents, product, ranked, replace


@dataclass(frozen=True)
class _Window:
    """Along one axis."""

    axis: int
    kernel: int
    stride: int
    dilation: int
    before: int
    after: int

    @property
    def reach(self) -> int:
        return (self.kernel - 1) * self.dilation + 1


def _windows(node: Node, rank: int) -> list[_Window]:
    count = rank - 2
    kernel, strides, dilations = (
        checks.integers(node.attrs, name, [1] * count, 1)
        for name in ("kernel_shape", "strides", "dilations")
    )
    if count < 1 or sum(kernel) > MAX_LOWERED_TERMS:
        raise Refusal(f"its window is {kernel}")
    pads = checks.integers(node.attrs, "pads", [0] * 2 * count, 0)
    settings = zip(range(2, rank), kernel, strides, dilations, pads, pads[count:], strict=False)
    return [_Window(*each) for each in settings]


def _placed(node: Node, window: _Window, extent: Expression) -> tuple[Expression, Expression, int]:
    """How many windows there are, the padding before the first, and the most after the last."""
    auto_pad, stride = checks.choice(node.attrs, "auto_pad", AUTO_PADS), window.stride
    if auto_pad.startswith("SAME"):
        count = (extent + (stride - 1)) / stride
        total = (count - 1) * stride + window.reach - extent
        before = (total + int(auto_pad == "SAME_LOWER")) / 2
        return count, before.only_where(total > 0), window.reach // 2
    spare = stride - 1 if node.attrs.get("ceil_mode") else 0
    count = (extent + (window.before + window.after + spare - window.reach)) / stride + 1
    if spare:
        # No window starts past the input.
        count = count.only_where((count - 1) * stride < extent + window.before, count - 1)
    return count, extent.ints(window.before), window.after + spare


def _max_pool(graph: Graph, node: Node) -> None:
    x = ranked(graph, node.inputs[0])
    if x.dtype.kind in "iu":
        raise Refusal(f"its input is {x.dtype}")
    windows, sizes = _windows(node, x.rank), extents(x)
    column_major = node.attrs.get("storage_order")
    planes = _count_up(sizes[0] * sizes[1]) * x.lift(product(sizes[2:]), INT64).cast(INT32)
    index = planes.reshape(*sizes[:2], *[1] * len(windows))
    placed = {window: _placed(node, window, sizes[window.axis]) for window in windows}
    # One Pad for all axes, since TensorRT 8.6 writes the result of each to memory.
    _, befores, afters = zip(*placed.values(), strict=True)
    pads = x.vector([0, 0, *befores, 0, 0, *afters])
    if pads.known is None or pads.known.any():
        x = x.op("Pad", pads, -np.inf)
    # Within the window, from the place where it starts.
    offset: Expression | None = None
    for window in reversed(windows):
        axis, (count, before, _) = window.axis, placed[window]
        step = index.lift(product(sizes[2:axis] if column_major else sizes[axis + 1 :])).cast(INT32)
        starts = _count_up(count) * window.stride - before.cast(INT32)
        starts = starts.reshape(-1, *[1] * (x.rank - 1 - axis))
        inside = None
        if window.kernel > 1 and (before.known is None or before.known):
            # Where all values are -inf none wins, and the index must still lie in the input.
            outside = (0 - starts).only_where(starts < 0)
            inside = (outside + (window.dilation - 1)) / window.dilation * window.dilation * step
        x, offset = _reduce(x, offset, window, count, step, inside)
        index = index + starts * step
    replace(node, x, (index if offset is None else index + offset).cast(INT64))


def _count_up(count: Expression) -> Expression:
    return count.ints(0).op("Range", count, 1).cast(INT32)


def _reduce(
    x: Expression,
    offset: Expression | None,
    window: _Window,
    count: Expression,
    step: Expression,
    first_inside: Expression | None,
) -> tuple[Expression, Expression | None]:
    """The maxima of `count` windows on one axis, and their offsets. Neighbours are `step` apart."""
    axis = window.axis

    def tap(values: Expression, first: int) -> Expression:
        end = x.vector([(count - 1) * window.stride + (first + 1)])
        return values.op("Slice", x.ints([first]), end, x.ints([axis]), x.ints([window.stride]))

    best, best_offset = tap(x, 0), offset and tap(offset, 0)
    if first_inside:
        best_offset = best_offset + first_inside if best_offset else first_inside
    for first in range(window.dilation, window.reach, window.dilation):
        value, moved = tap(x, first), step * first
        wins = value > best
        best = value.only_where(wins, best)
        moved = tap(offset, first) + moved if offset else moved
        best_offset = moved.only_where(wins, best_offset or 0)
    return best, best_offset


def _drop_indices(graph: Graph, node: Node) -> None:
    node.outputs.pop()


def _needs_slices(graph: Graph, node: Node) -> bool:
    dilations = node.attrs.get("dilations", ())
    is_dilated = isinstance(dilations, list) and any(each != 1 for each in dilations)
    return is_dilated or any(map(graph.is_read, node.outputs[1:]))


def _max_unpool(graph: Graph, node: Node) -> None:
    x, indices = ranked(graph, node.inputs[0]), Expression(graph, node.inputs[1])
    if node.input(2) is None:
        windows, sizes = _windows(node, x.rank), extents(x)
        grown = [(sizes[w.axis] - 1) * w.stride + (w.kernel - w.before - w.after) for w in windows]
        shape = x.vector([*sizes[:2], *grown])
    else:
        shape = Expression(graph, node.inputs[2])
    size = x.vector([product([shape.pick(axis) for axis in range(x.rank)])])
    zeros = x.constant([0]).op("Expand", size)
    replace(node, zeros.op("ScatterND", indices.reshape(-1, 1), x.reshape(-1)).op("Reshape", shape))


FAULTS = (
    Fault(
        ["MaxPool"],
        EVERY,
        "MaxPool with indices or dilations",
        meets=_needs_slices,
        workaround=Workaround("the greatest of strided slices", _max_pool),
        evidence="read in 8.6 to 10.1; seen on RTX",
    ),
    Fault(
        ["MaxPool"],
        EVERY,
        "MaxPool with indices that nothing reads",
        meets=lambda graph, node: len(node.outputs) == 2 and not _needs_slices(graph, node),
        workaround=Workaround("without them", _drop_indices),
        evidence="read in 8.6 to 10.1; seen on RTX",
    ),
    Fault(
        ["MaxUnpool"],
        EVERY,
        "MaxUnpool",
        workaround=Workaround("a ScatterND into zeros", _max_unpool),
        evidence="read in 8.6 to 10.1; seen on RTX",
    ),
)
