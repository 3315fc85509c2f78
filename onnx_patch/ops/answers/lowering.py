"""The answers in standard nodes, which never hold all masks or all classes at the frame's size."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from onnx_patch.errors import ModelError
from onnx_patch.graph.expressions import Expression
from onnx_patch.graph.ir import FLOAT32, INT32, INT64
from onnx_patch.ops.answers.spec import LABELS, MAP, MASKS, POINTS, WORD_BITS
from onnx_patch.ops.frame.spec import LEAD, RESIZED, SIZE, SOURCE
from onnx_patch.ops.nms.lowering import kept_rows
from onnx_patch.plugin.lowering import Lowering, PluginCall

_X, _Y = range(2)


def points(call: PluginCall) -> list[Expression]:
    given, indices, placement = call.inputs(3, 2, 2)
    values, kind = given.cast(FLOAT32), call.get("kind")
    # The axis of each column, if it has one.
    axes = [_X, _Y, _X, _Y, None][: 5 if kind == "rotated" else 4]
    if kind == "keypoints":
        axes = [_X, _Y, None][: call.get("point_width")]
        values = kept_rows(values.transpose(0, 2, 1), indices)
        values = values.reshape(0, 0, given.extent(1) / len(axes), len(axes))
    lead, resized, source = (
        placement.pick(row).pick([axis or 0 for axis in axes]) for row in (LEAD, RESIZED, SOURCE)
    )
    if kind == "rotated":
        mapped = (values - lead * lead.constant([1, 1, 0, 0, 0])) / (resized / source)
    else:
        mapped = ((values - lead) / (resized / source)).clamp(0, source)
    if None in axes:
        is_coordinate = values.constant([axis is not None for axis in axes], np.dtype(bool))
        mapped = mapped.only_where(is_coordinate, values)
    return [mapped.only_where((indices > -1).unsqueeze(*range(2, values.rank)))]


@dataclass(frozen=True)
class _Taps:
    """For each of some pixels on one axis of the frame, the two cells that it lies between."""

    low: Expression
    high: Expression
    weight: Expression

    @classmethod
    def of(cls, placement: Expression, axis: int, count: Expression, pixels: Expression) -> _Taps:
        lead, resized, source, size = (
            placement.pick(axis, 1).pick(row) for row in (LEAD, RESIZED, SOURCE, SIZE)
        )
        cells = count.cast(FLOAT32)
        # Divided first, these stay within float16's range where TensorRT chooses it.
        start, span = lead / size * cells, resized / size * cells
        count, size = count.cast(INT32), size.cast(INT32)
        first = (lead.cast(INT32).op("Max", 0) * count / size).cast(FLOAT32)
        last = (
            (((lead + resized).cast(INT32) * count - 1) / size).op("Min", count - 1).cast(FLOAT32)
        )
        position = ((pixels + 0.5) * (span / source) + (start - 0.5)).clamp(first, last)
        low = position.floor()
        return cls(low.cast(INT64), (low + 1).op("Min", last).cast(INT64), position - low)

    def blend(self, values: Expression, axis: int) -> Expression:
        """Along one of the last two of four axes."""
        low, high = (values.op("Gather", index, axis=axis) for index in (self.low, self.high))
        return low + (high - low) * self.weight.reshape(1, 1, *((-1, 1) if axis == 2 else (1, -1)))


def _frame_taps(call: PluginCall) -> tuple[Expression, _Taps, _Taps]:
    values, placement, size = call.inputs(4, 2, 3)
    height, width = call.extents_in(size, 2)
    down = _Taps.of(placement, _Y, values.extent(2), height.count_up())
    return values.cast(FLOAT32), down, _Taps.of(placement, _X, values.extent(3), width.count_up())


def enlarged_map(call: PluginCall) -> list[Expression]:
    values, down, across = _frame_taps(call)
    return [down.blend(across.blend(values, 3), 2)]


def labels(call: PluginCall) -> list[Expression]:
    scores, down, across = _frame_taps(call)
    if not isinstance(classes := scores.tensor.shape[1], int):
        raise ModelError("the number of its classes must be fixed")

    def plane(label: int) -> Expression:
        return down.blend(across.blend(scores.pick([label], 1), 3), 2)

    highest = plane(0)
    best = highest.constant(0, INT32).op("Expand", highest.op("Shape"))
    for label in range(1, classes):
        rival = plane(label)
        best = best.constant(label).only_where(rival > highest, best)
        highest = highest.op("Max", rival)
    return [best.pick(0, 1)]


def masks(call: PluginCall) -> list[Expression]:
    """One bit of every word at a time. For ONNX Runtime, only as far as places are filled."""
    prototypes, coefficients, boxes, indices, placement, size = call.inputs(4, 3, 3, 2, 2, 3)
    height, width = call.extents_in(size, 2)
    places = indices.extent(1)
    if not call.for_tensorrt:
        numbers = (places.count_up() + 1).only_where(indices > -1)
        filled = places.vector([numbers.op("ReduceMax", keepdims=0).op("Max", 1).cast(INT64)])
        boxes, indices = (
            each.op("Slice", places.ints([0]), filled, places.ints([1]))
            for each in (boxes, indices)
        )
    weights = kept_rows(coefficients.transpose(0, 2, 1), indices).cast(FLOAT32)
    h, w = prototypes.extent(2), prototypes.extent(3)
    sums = (weights @ prototypes.cast(FLOAT32).reshape(0, 0, h * w)).reshape(0, 0, h, w)
    left, top, right, bottom = (boxes.pick([side], 2).unsqueeze(3) for side in range(4))

    def between(pixels: Expression, start: Expression, end: Expression) -> Expression:
        return (pixels < start).op("Not") & (pixels < end)

    # With x before y, each Gather below copies whole rows.
    ys = height.count_up()
    columns = _Taps.of(placement, _Y, h, ys).blend(sums.transpose(0, 1, 3, 2), 3)
    starts = ((width + (WORD_BITS - 1)) / WORD_BITS).count_up() * WORD_BITS
    words = starts.constant(0, INT32)
    for bit in range(WORD_BITS):
        xs = starts + bit
        inside = between(xs.reshape(1, 1, -1, 1), left, right.op("Min", width.cast(FLOAT32)))
        value = words.constant(np.uint32(1 << bit).view(np.int32)).only_where(inside)
        words += value.only_where(_Taps.of(placement, _X, w, xs).blend(columns, 2) > 0)
    words = words.only_where(between(ys.reshape(1, 1, 1, -1), top, bottom)).transpose(0, 1, 3, 2)
    if call.for_tensorrt:
        return [words]
    return [words.op("Pad", places.vector([0, 0, 0, 0, 0, places - words.extent(1), 0, 0]))]


LOWERINGS = {
    POINTS: Lowering(points),
    MASKS: Lowering(masks, opset=12),
    MAP: Lowering(enlarged_map, opset=12),
    LABELS: Lowering(labels, opset=12),
}
