"""From the best (box, class) down, each is kept unless it overlaps one that was kept before."""

from __future__ import annotations

import numpy as np

from onnx_patch.errors import ModelError
from onnx_patch.graph.dims import differ, is_static
from onnx_patch.graph.ir import INT32
from onnx_patch.plugin import checks
from onnx_patch.plugin.checks import Output
from onnx_patch.plugin.form import Plugin
from onnx_patch.plugin.spec import FLAG, Choice, Integer, Number, Port, Role, Spec

NMS = "GraftNms"
ROTATED_FORMATS = ("rotated", "gaussian")
LOWEST = float(np.finfo(np.float32).min)
_MAX_DETECTIONS = Integer(100)


def _outputs(plugin: Plugin) -> list[Output]:
    scores, boxes = plugin.inputs
    batch, count, classes = checks.shape_of(scores, 3, "the scores")
    if plugin.attributes.get("score_layout") == "NCB":
        count, classes = classes, count
    width = 5 if plugin.attributes.get("box_format") in ROTATED_FORMATS else 4
    each = () if boxes.shape is None else boxes.shape[2:-1][:1]
    if each and differ(each[0], 1) and differ(each[0], classes):
        raise ModelError(f"it has {each[0]} boxes to a place, for {classes} classes")
    if boxes.shape is not None:
        images = checks.shape_of(boxes, 3 + len(each), "the boxes")[0]
        shared = not is_static([batch, images]) or (images != 0 and batch % images == 0)
        checks.expect_shape(boxes, (images if shared else batch, count, *each, width), "the boxes")
    places = (
        batch,
        plugin.attributes.get("max_detections", _MAX_DETECTIONS.default) or count * classes,
    )
    return [
        (INT32, (batch, 1)),
        (boxes.dtype, (*places, width)),
        (scores.dtype, places),
        (INT32, places),
        (INT32, places),
    ]


SPECS = (
    Spec(
        NMS,
        [Port("scores"), Port("boxes", Role.POSITION)],
        [
            Port("count", Role.INT32),
            Port("kept_boxes", Role.POSITION),
            Port("kept_scores"),
            Port("classes", Role.INT32),
            Port("indices", Role.INT32),
        ],
        _outputs,
        {
            "box_format": Choice(("corners", "any_corners", "center", *ROTATED_FORMATS)),
            "score_threshold": Number(0.0),
            "iou_threshold": Number(0.5),
            "inclusive_corners": FLAG,
            "max_detections": _MAX_DETECTIONS,
            "max_candidates": Integer(0),
            "max_class_candidates": Integer(0),
            "background_class": Integer(-1, least=-1),
            "class_agnostic": FLAG,
            "best_class": FLAG,
            "score_layout": Choice(("NBC", "NCB")),
        },
    ),
)
