"""ONNX's NonMaxSuppression: rows of (image, class, box), as many as were kept.

Each class of each image is one image to the plugin, with the same boxes. The results are then
packed together and cut to their total, so the node keeps its order and its shape.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from onnx_patch.errors import ModelError, Refusal
from onnx_patch.fault import Fault
from onnx_patch.graph.dims import opaque
from onnx_patch.graph.editing import Graph
from onnx_patch.graph.expressions import Expression, concat
from onnx_patch.graph.ir import INT32, INT64, Node, Tensor
from onnx_patch.ops.nms.spec import LOWEST, NMS
from onnx_patch.plugin import checks
from onnx_patch.plugin.checks import Output
from onnx_patch.plugin.form import Plugin, derived
from onnx_patch.plugin.spellings import Spelling
from onnx_patch.releases import ONLY_RTX, Releases

_OPSET = 11
# Exporters write "no limit" as the largest int32 or int64.
_NO_LIMIT = 1 << 30
_BLOCK = 256


def _setting(graph: Graph, node: Node, index: int, name: str, default: float) -> float:
    if (tensor := node.input(index)) is None:
        return default
    if (value := graph.constant(tensor)) is None:
        raise Refusal(f"its {name} is known only at run time: make '{tensor.name}' a constant")
    return checks.numbers(value.ravel(), name, 1)[0]


def _read(graph: Graph, node: Node) -> Plugin | None:
    if node.domain:
        return None
    boxes, scores = checks.required_inputs(node, ["boxes", "scores"], optional=3)
    limit = _setting(graph, node, 2, "max_output_boxes_per_class", 0)
    iou = _setting(graph, node, 3, "iou_threshold", 0)
    threshold = _setting(graph, node, 4, "score_threshold", -np.inf)
    if not 0 <= iou <= 1 or np.isnan(threshold):
        raise ModelError(f"its thresholds, {iou} for the IoU and {threshold}, are out of range")
    if not limit >= 1:
        raise Refusal("it may keep no box")
    if graph.opset < _OPSET:
        raise Refusal(f"packing its results needs opset {_OPSET}: export the model at a newer one")
    images, classes, count = checks.shape_of(scores, 3, "the scores")
    checks.expect_shape(boxes, (images, count, 4), "the boxes")
    graph.assume_rank(scores, 3)
    graph.assume_rank(boxes, 3)

    def flat_scores(value: Expression) -> Expression:
        # With no threshold, even a score of minus infinity takes part.
        value = value if node.input(4) else value.op("Max", LOWEST / 2)
        return value.op("Flatten", axis=2).unsqueeze(2)

    flat = derived(graph, scores, scores.dtype, (images * classes, count, 1), flat_scores)
    unlimited = limit >= (count if isinstance(count, int) else _NO_LIMIT)
    attributes = {
        "box_format": "center" if node.attrs.get("center_point_box") else "any_corners",
        "score_threshold": threshold,
        "iou_threshold": iou,
        "max_detections": 0 if unlimited else int(limit),
    }
    return Plugin(NMS, (flat, boxes), attributes)


def _outputs(node: Node, plugin: Plugin) -> list[Output]:
    return [(INT64, (opaque(node.outputs[0].name, 0), 3))]


def _masked_sums(values: Expression) -> Expression:
    """In each row, the sum of the values before each. TensorRT 8.6 runs CumSum as a loop."""
    places = values.ints(0).op("Range", values.extent(1), 1).cast(INT32)
    earlier = places.reshape(1, 1, -1) < places.reshape(1, -1, 1)
    return values.unsqueeze(1).only_where(earlier).sum(2)


def _sums_before(counts: Expression) -> Expression:
    """Within blocks and then between them, since one mask for all would be quadratic."""
    zero, length = counts.ints(0), counts.extent(0)
    if length.known is not None and length.known <= _BLOCK:
        return _masked_sums(counts.unsqueeze(0)).reshape(-1)
    # What fills the last block comes after every count, so it may be anything.
    places = zero.op("Range", (length + (_BLOCK - 1)) / _BLOCK * _BLOCK, 1)
    blocks = counts.op("Gather", places.only_where(places < length), axis=0).reshape(-1, _BLOCK)
    sums = _masked_sums(blocks) + _masked_sums(blocks.sum(1).unsqueeze(0)).transpose(1, 0)
    return sums.reshape(-1).op("Gather", zero.op("Range", length, 1), axis=0)


def _finish(graph: Graph, node: Node, results: Sequence[Tensor]) -> list[Tensor]:
    counts, *_, indices = (Expression(graph, each) for each in results)
    zero = indices.ints(0)
    groups = zero.op("Range", indices.extent(0), 1).cast(INT32).unsqueeze(1)
    places = zero.op("Range", indices.extent(1), 1).cast(INT32)
    classes = Expression(graph, node.inputs[1]).extent(1).cast(INT32)
    columns = (groups / classes, groups - groups / classes * classes, indices)
    rows = concat([c.op("Expand", indices.op("Shape")).unsqueeze(2) for c in columns], 2)
    rows = rows.op("Flatten", axis=2)
    if indices.tensor.shape[0] != 1:
        starts = _sums_before(counts.reshape(-1)).unsqueeze(1)
        # Empty places all go to the last row, which is in use only if none is empty.
        last = (rows.extent(0) - 1).cast(INT32)
        targets = (starts + places).only_where(places < counts, last)
        rows = rows.op("ScatterND", targets.reshape(-1, 1).cast(INT64), rows)
    total = counts.sum(0).cast(INT64)
    return [rows.op("Slice", indices.ints([0]), total, indices.ints([0])).cast(INT64).tensor]


_FAULTS = (
    Fault(["NonMaxSuppression"], ONLY_RTX, "this operator", evidence="seen on RTX"),
    Fault(
        ["NonMaxSuppression"],
        Releases(),
        "NonMaxSuppression, for which it looks at only 5,000 scores of an image",
        is_doubt=True,
        evidence="read in the API reference of RTX",
    ),
)

SPELLING = Spelling(
    "nms", {"NonMaxSuppression": _read}, faults=_FAULTS, outputs=_outputs, finish=_finish
)
