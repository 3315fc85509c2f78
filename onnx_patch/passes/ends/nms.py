"""Ends a detector in NMS: its raw boxes and scores give way to a fixed number of detections."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

from onnx_patch.errors import ModelError
from onnx_patch.graph.editing import Graph
from onnx_patch.graph.expressions import Expression
from onnx_patch.graph.ir import DATA_TYPES, FLOAT32, INT32, Tensor
from onnx_patch.ops.nms.lowering import kept_rows
from onnx_patch.ops.nms.spec import NMS
from onnx_patch.passes.ends.answers import Frame, replace_outputs, require_opset
from onnx_patch.passes.ends.heads import LAYOUTS, Channels, Head, read_head
from onnx_patch.passes.ends.metadata import DETECTION_TASKS, Metadata, record
from onnx_patch.passes.ends.settings import Setting, read_setting
from onnx_patch.plugin.checks import INT32_MAX
from onnx_patch.plugin.form import Plugin
from onnx_patch.plugin.nodes import add_results
from onnx_patch.report import Entry
from onnx_patch.target import Target

_SETTINGS: dict[str, Setting] = {
    "score": (float, -math.inf, math.inf),
    "iou": (float, 0, 1),
    "max": (int, 1, INT32_MAX),
    "classes": (int, 1, INT32_MAX),
    "keypoints": (int, 1, INT32_MAX),
    "agnostic": (int, 0, 1),
    "gaussian": (int, 0, 1),
}
_DEFAULTS = {"score": 0.25, "iou": 0.45, "max": 100}
_ULTRALYTICS = {"score": 0.25, "iou": 0.7, "max": 300}
_OUTPUTS = ("num_dets", "det_boxes", "det_scores", "det_classes", "det_indices")
# No overlap exceeds it.
_KEEP_ALL = 2.0


def append(graph: Graph, target: Target) -> Iterator[Entry]:
    """Outputs that the detections do not use stay."""
    if target.options.nms is None:
        return
    layout, given = _parse(target.options.nms)
    require_opset(graph, "--nms")
    metadata, frame = Metadata.read(graph.metadata), next(iter(Frame.all_of(graph)), None)
    graph.work_in_main("graft")
    layout, head = read_head(graph, layout, given.get("classes", 0), metadata)
    imitates = frame is not None and metadata.task in DETECTION_TASKS
    settings = _settings(head, given, imitates)
    outputs = _detections(graph, head, settings, frame)
    replaced, name = list(head.replaced), head.replaced[0].name
    classes = "" if head.labels else f" with {head.scores.count} class(es)"
    listed = ", ".join(f"{key}={value}" for key, value in settings.items())
    reasons = [
        f"read as {layout}{classes}, it gives detections "
        + ("by NMS" if head.needs_nms else "with no NMS")
        + f": {listed}"
    ]
    if imitates and (assumed := [key for key in settings if key not in given]):
        reasons.append(f"assumed {', '.join(assumed)} as in Ultralytics, whose metadata it has")
    if frame:
        kind = "rotated" if head.box_format == "rotated" else "corners"
        if kind == "rotated" and frame.node.attrs.get("fit", "stretch") == "stretch":
            raise ModelError("a stretched rotated box is no rectangle: give --frame fit=letterbox")
        outputs["det_boxes"] = frame.points(outputs["det_boxes"], outputs["det_indices"], kind=kind)
        reasons.append(f"'det_boxes' are in the pixels of '{frame.input.name}'")
    elif head.is_relative:
        reasons.append("'det_boxes' go from 0 to 1, since there is no --frame")
    if head.extras:
        reasons.append(_add_extras(head.extras, outputs, replaced, given, metadata, frame))
    elif "keypoints" in given:
        raise ModelError(f"--nms: '{name}' has no channels left for key points")
    replace_outputs(graph, replaced, outputs)
    tasks = {"det_masks": "segment", "det_keypoints": "pose"}
    task = "obb" if head.box_format == "rotated" else "detect"
    task = next((tasks[key] for key in tasks if key in outputs), task)
    record(graph, task=task, names=metadata.names, nms={"layout": layout, **settings})
    yield from (Entry(name, "output", "", True, reason, NMS, ()) for reason in reasons)


def _parse(text: str) -> tuple[str, dict[str, Any]]:
    """From such as "yolov8,score=0.3,max=300"."""
    layout, given = None, {}
    for part in str(text).split(","):
        name, _, value = part.strip().partition("=")
        if name in ("auto", *LAYOUTS) and not value and layout is None:
            layout = name
        elif name in _SETTINGS:
            given[name] = read_setting("--nms", name, value, _SETTINGS[name])
        else:
            raise ModelError(
                f"--nms takes one layout (auto, {', '.join(LAYOUTS)}) and the settings "
                f"{', '.join(_SETTINGS)}, as in yolov8,score=0.3; not {part!r}"
            )
    return layout or "auto", given


def _settings(head: Head, given: dict[str, Any], imitates: bool) -> dict[str, Any]:
    """Those of the plugin that apply to this head."""
    settings: dict[str, Any] = dict(_ULTRALYTICS if imitates else _DEFAULTS)
    if not head.needs_nms:
        del settings["iou"]
    elif head.box_format == "rotated":
        settings["gaussian"] = int(imitates)
    for name in given.keys() - {"classes", "keypoints"}:
        if name not in settings and not (name == "agnostic" and head.needs_nms):
            why = "its boxes are upright" if head.needs_nms else "it needs no NMS"
            raise ModelError(f"--nms: {name} does not apply to this model, since {why}")
        settings[name] = given[name]
    settings["max"] = min(settings["max"], head.most or INT32_MAX)
    return settings


def _detections(
    graph: Graph, head: Head, settings: dict[str, Any], frame: Frame | None
) -> dict[str, Expression]:
    boxes = head.boxes.at(2).cast(FLOAT32)
    if head.is_relative and frame:
        boxes = boxes * boxes.constant(frame.node.attrs["size"][::-1] * 2)
    attributes = head.attributes | {
        "box_format": "gaussian" if settings.get("gaussian") else head.box_format,
        "score_layout": "NCB" if head.scores.axis == 1 else "NBC",
        "score_threshold": settings["score"],
        "iou_threshold": settings.get("iou", _KEEP_ALL),
        "max_detections": settings["max"],
        "class_agnostic": settings.get("agnostic", 0),
    }
    results = add_results(graph, Plugin(NMS, (head.scores.values.tensor, boxes.tensor), attributes))
    outputs = {name: Expression(graph, t) for name, t in zip(_OUTPUTS, results, strict=True)}
    if head.labels:
        labels = kept_rows(head.labels.at(2).cast(INT32), outputs["det_indices"], -1)
        outputs["det_classes"] = labels.pick(0, 2)
    return outputs


def _add_extras(
    extras: Channels,
    outputs: dict[str, Expression],
    replaced: list[Tensor],
    given: dict[str, Any],
    metadata: Metadata,
    frame: Frame | None,
) -> str:
    """Adds an output for the channels after the classes, and says what they were taken for."""
    graph, count, indices = extras.values.graph, extras.count, outputs["det_indices"]
    told = f"its {count} further channels"
    if "keypoints" in given and (not frame or count / given["keypoints"] not in (2, 3)):
        raise ModelError(f"--nms: keypoints needs --frame, and 2 or 3 of {told} for each point")
    points = given.get("keypoints") or next(iter(metadata.keypoints), 0)
    if frame and points and count / points in (2, 3):
        form = {"kind": "keypoints", "point_width": count // points}
        outputs["det_keypoints"] = frame.points(extras.at(1), indices, **form)
        return f"{told} are {points} key points, in 'det_keypoints'"
    prototypes = [
        tensor
        for tensor in graph.main.outputs
        if len(tensor.shape or ()) == 4 and tensor.shape[1] == count and tensor.dtype in DATA_TYPES
    ]
    if frame and len(prototypes) == 1 and outputs["det_boxes"].tensor.shape[2] == 4:
        planes = Expression(graph, prototypes[0])
        outputs["det_masks"] = frame.masks(planes, extras.at(1), outputs["det_boxes"], indices)
        replaced += prototypes
        return f"{told} weigh the prototypes '{prototypes[0].name}', for 'det_masks'"
    outputs["det_extras"] = kept_rows(extras.at(2), indices)
    return f"{told} are in 'det_extras', as the network gives them"
