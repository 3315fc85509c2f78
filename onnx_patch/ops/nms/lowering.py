"""NMS as masks on the scores, a NonMaxSuppression, and a TopK of what that keeps."""

from __future__ import annotations

import math

from onnx_patch.errors import ModelError
from onnx_patch.graph.expressions import Expression, concat
from onnx_patch.graph.ir import FLOAT32, INT32, INT64
from onnx_patch.ops.nms.spec import LOWEST, NMS, ROTATED_FORMATS
from onnx_patch.plugin.lowering import Lowering, PluginCall

# The score of whatever is no candidate.
_OUT = -math.inf


def _threshold(call: PluginCall) -> float:
    """What tells candidates from `_OUT`, which TensorRT 8.6 may make a finite number."""
    return max(float(call.get("score_threshold")), LOWEST)


def _top(scores: Expression, count: Expression, axis: int) -> list[Expression]:
    """Values and indices. Equal values come in the order of their indices."""
    outputs = scores.graph.add_several(
        "TopK", [scores.tensor, scores.vector([count]).tensor], 2, axis=axis
    )
    return [Expression(scores.graph, each) for each in outputs]


def _only_best(scores: Expression, limit: int, axis: int) -> Expression:
    extent = scores.extent(axis)
    if extent.known is not None and extent.known <= limit:
        return scores
    values, indices = _top(scores, extent.only_where(extent < limit, limit), axis)
    nothing = scores.constant(_OUT).op("Expand", scores.op("Shape"))
    return nothing.op("ScatterElements", indices, values, axis=axis)


def _candidates(call: PluginCall, scores: Expression) -> Expression:
    classes = scores.ints(0).op("Range", scores.extent(2), 1)
    scores = scores.only_where(scores > _threshold(call), _OUT)
    if (background := call.get("background_class")) >= 0:
        scores = scores.only_where(classes.op("Equal", background).op("Not"), _OUT)
    if call.get("best_class"):
        scores = scores.only_where(scores.op("ArgMax", axis=2).op("Equal", classes), _OUT)
    if limit := call.get("max_candidates"):
        scores = _only_best(scores.op("Flatten"), limit, 1).op("Reshape", scores.op("Shape"))
    if limit := call.get("max_class_candidates"):
        scores = _only_best(scores, limit, 1)
    return scores


def _corners(call: PluginCall, boxes: Expression) -> tuple[Expression, Expression]:
    """The boxes as the results give them, and as their overlaps are measured."""
    first, last = boxes.pick([0, 1], -1), boxes.pick([2, 3], -1)
    if call.get("box_format") == "center":
        first, last = first - last / 2, first + last / 2
        boxes = concat([first, last], -1)
    if call.get("box_format") == "any_corners":
        first, last = first.op("Min", last), first.op("Max", last)
    return boxes, concat([first, (last + call.get("inclusive_corners")).op("Max", first)], -1)


def _survivors(
    call: PluginCall, scores: Expression, boxes: Expression, most: Expression
) -> Expression:
    """`scores`, [N, B, C], less those that are suppressed. `boxes` is [N, B, 1 or C, 4]."""
    batch, count, classes = (scores.extent(axis) for axis in range(3))
    each_class = boxes.op("Expand", boxes.vector([1, 1, classes, 1]))
    ordered = scores if call.get("class_agnostic") else scores.transpose(0, 2, 1)
    if call.get("class_agnostic"):
        rivals, boxes = (
            ordered.op("Flatten").unsqueeze(1),
            each_class.reshape(batch, count * classes, 4),
        )
    elif boxes.tensor.shape[2] == 1:
        rivals, boxes = ordered, boxes.pick(0, axis=2)
    else:
        rivals = ordered.op("Flatten", axis=2).unsqueeze(1)
        boxes = each_class.transpose(0, 2, 1, 3).reshape(batch * classes, count, 4)
    thresholds = (call.get("iou_threshold"), _threshold(call))
    rows = boxes.op("NonMaxSuppression", rivals, most, *(boxes.constant([t]) for t in thresholds))
    nothing = scores.constant(_OUT).op("Expand", rivals.op("Shape"))
    kept = nothing.op("ScatterND", rows, rivals.op("GatherND", rows)).op(
        "Reshape", ordered.op("Shape")
    )
    return kept if call.get("class_agnostic") else kept.transpose(0, 2, 1)


def nms(call: PluginCall) -> list[Expression]:
    suppresses = call.get("iou_threshold") <= 1
    if suppresses and call.get("box_format") in ROTATED_FORMATS:
        raise ModelError("no standard operator measures the overlap of rotated boxes")
    if call.get("iou_threshold") < 0:
        raise ModelError("NonMaxSuppression cannot suppress boxes that do not overlap")
    given, boxes = call.inputs(3)
    boxes = boxes if boxes.rank == 4 else boxes.unsqueeze(2)
    if boxes.tensor.shape[0] != given.tensor.shape[0]:
        images = given.ints(0).op("Range", given.extent(0), 1)
        boxes = boxes.op("Gather", images * boxes.extent(0) / given.extent(0), axis=0)
    scores = given.transpose(0, 2, 1) if call.get("score_layout") == "NCB" else given
    scores = _candidates(call, scores.cast(FLOAT32))
    boxes, measured = _corners(call, boxes.cast(FLOAT32))
    batch, count, classes = (scores.extent(axis) for axis in range(3))
    most = scores.lift(call.get("max_detections") or count * classes, INT64)
    kept = _survivors(call, scores, measured, most.reshape(1)) if suppresses else scores

    spare = scores.constant(_OUT).op("Expand", scores.vector([batch, most]))
    best, numbers = _top(concat([kept.op("Flatten"), spare], 1), most, 1)
    found = best > _threshold(call)
    numbers = numbers.only_where(found)
    indices = numbers / classes
    labels = numbers - indices * classes
    columns, width = boxes.extent(2), boxes.extent(3)
    places = (indices * columns + labels.only_where(columns > 1)).unsqueeze(2)
    places = places.op("Expand", places.vector([1, 1, width]))
    chosen = boxes.reshape(batch, count * columns, width).op("GatherElements", places, axis=1)
    return [
        found.cast(INT32).sum(1, keep=True),
        chosen.only_where(found.unsqueeze(2)),
        best.only_where(found).cast(given.dtype),
        *(each.only_where(found, -1).cast(INT32) for each in (labels, indices)),
    ]


def kept_rows(rows: Expression, indices: Expression, empty: int = 0) -> Expression:
    """Of `rows`, [N, B, C], those that NMS's `indices` name."""
    found = indices > -1
    places = indices.only_where(found).cast(INT64).unsqueeze(2)
    places = places.op("Expand", places.vector([1, 1, rows.extent(2)]))
    return rows.op("GatherElements", places, axis=1).only_where(found.unsqueeze(2), empty)


LOWERINGS = {NMS: Lowering(nms, left_to_tensorrt=("NonMaxSuppression", "EfficientNMS_TRT"))}
