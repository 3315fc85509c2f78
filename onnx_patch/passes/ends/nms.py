"""Ends a detector in NMS: its raw boxes and scores give way to a fixed number of detections."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import onnx

from onnx_patch.errors import ModelError
from onnx_patch.graph.editing import Graph
from onnx_patch.graph.expressions import Expression, concat
from onnx_patch.graph.ir import FLOAT32, FLOAT_TYPES, INT64, Tensor
from onnx_patch.graph.messages import tensor_type
from onnx_patch.matching.walking import written_by
from onnx_patch.ops.nms.spec import NMS
from onnx_patch.plugin.checks import INT32_MAX
from onnx_patch.plugin.form import Plugin
from onnx_patch.plugin.nodes import add_results
from onnx_patch.report import Entry
from onnx_patch.target import Target

_LAYOUTS = {
    "yolov8": "one output of centre, size and class scores",
    "yolov8-obb": "the same, and then an angle",
    "yolov5": "one output of centre, size, objectness and class scores",
    "corners": "boxes [N, B, 4] as x1, y1, x2, y2, and scores apart",
    "centers": "boxes [N, B, 4] as cx, cy, w, h, and scores apart",
}
_APART = ("corners", "centers")
# Each setting's type and bounds.
_SETTINGS: dict[str, tuple[type, float, float]] = {
    "score": (float, -float("inf"), float("inf")),
    "iou": (float, 0, 1),
    "max": (int, 1, INT32_MAX),
    "classes": (int, 1, INT32_MAX),
    "agnostic": (int, 0, 1),
}
_OUTPUTS = ("num_dets", "det_boxes", "det_scores", "det_classes", "det_indices", "det_extras")
_OPSET = 11


@dataclass(frozen=True)
class NmsRequest:
    layout: str = "auto"
    score: float = 0.25
    iou: float = 0.45
    max: int = 100
    classes: int = 0
    """0 if every channel after the box is a class, or the graph shows which are."""
    agnostic: int = 0

    @classmethod
    def parse(cls, text: str) -> NmsRequest:
        """From such as "yolov8,score=0.3,max=300"."""
        values: dict[str, Any] = {}
        for part in str(text).split(","):
            name, _, value = part.strip().partition("=")
            if name in ("auto", *_LAYOUTS) and not value and "layout" not in values:
                values["layout"] = name
            elif name in _SETTINGS:
                values[name] = _setting(name, value or "1" * (name == "agnostic"))
            else:
                raise ModelError(
                    f"--nms takes one layout (auto, {', '.join(_LAYOUTS)}) and the settings "
                    f"{', '.join(_SETTINGS)}, as in yolov8,score=0.3; not {part!r}"
                )
        return cls(**values)


def _setting(name: str, text: str) -> Any:
    kind, least, most = _SETTINGS[name]
    try:
        if least <= (value := kind(text)) <= most:
            return value
    except ValueError:
        pass
    noun = "a whole number" if kind is int else "a number"
    raise ModelError(f"--nms: {name} must be {noun} from {least} to {most}, not {text!r}")


@dataclass(frozen=True)
class _Head:
    """`boxes` and `extras` have their channels last."""

    replaced: list[Tensor]
    boxes: Expression
    scores: Expression
    attributes: dict[str, Any]
    extras: Expression | None = None


def append(graph: Graph, target: Target) -> Iterator[Entry]:
    """Outputs that hold neither boxes nor scores, such as a mask's prototypes, stay."""
    if target.options.nms is None:
        return
    request = NmsRequest.parse(target.options.nms)
    if graph.opset < _OPSET:
        raise ModelError(f"--nms needs opset {_OPSET} or newer, and the model has {graph.opset}")
    if node := next((n for n in graph.nodes() if "NMS" in n.op.upper() or "NonMax" in n.op), None):
        raise node.error("the model has NMS already: leave out --nms")
    lists = [t for t in graph.main.outputs if len(t.shape or ()) == 3 and t.dtype in FLOAT_TYPES]
    if request.layout == "auto":
        request = replace(request, layout=_only_layout(graph, lists))
    if len(lists) != (wanted := 2 if request.layout in _APART else 1):
        raise _refusal(graph, f"{request.layout} takes {wanted} real output(s) with three axes")
    head = (_apart if request.layout in _APART else _joined)(graph, lists, request)
    attributes = {
        "score_threshold": request.score,
        "iou_threshold": request.iou,
        "max_detections": request.max,
        "class_agnostic": request.agnostic,
    }
    inputs = (head.scores.tensor, head.boxes.cast(FLOAT32).tensor)
    results = add_results(graph, Plugin(NMS, inputs, attributes | head.attributes))
    if head.extras is not None:
        results.append(_kept_rows(head.extras, Expression(graph, results[-1])).tensor)
    for tensor, name in zip(results, _OUTPUTS, strict=False):
        tensor.name = graph.tensor_names.fresh(name)
        declared = tensor_type(tensor, lambda symbol: symbol.name)
        graph.facts.declared[tensor.name] = onnx.helper.make_value_info(tensor.name, declared)
    others = [t for t in graph.main.outputs if all(t is not old for old in head.replaced)]
    graph.main.outputs = [*results, *others]
    graph.output_names.difference_update(tensor.name for tensor in head.replaced)
    graph.output_names.update(tensor.name for tensor in results)
    graph.remove_unused(graph.nodes())
    reason = f"read as {request.layout}, it gives up to {request.max} detections"
    yield Entry(head.replaced[0].name, "output", "", True, reason, NMS, ())


def _refusal(graph: Graph, problem: str, choices: tuple[str, ...] = tuple(_LAYOUTS)) -> ModelError:
    outputs = ", ".join(f"'{t.name}' {list(t.shape or ())}" for t in graph.main.outputs)
    listed = "".join(f"\n  --nms {name}: {_LAYOUTS[name]}" for name in choices)
    return ModelError(f"--nms: {problem}. The model gives {outputs}. The choices are:{listed}")


def _only_layout(graph: Graph, lists: list[Tensor]) -> str:
    problem = "the layout of the outputs cannot be told from the model"
    if len(lists) != 1:
        raise _refusal(graph, problem, _APART if len(lists) == 2 else tuple(_LAYOUTS))
    axis = _channel_axis(graph, lists[0])
    if axis == 2:
        raise _refusal(graph, problem, ("yolov5", "yolov8"))
    if sum(part.shape[axis] for part in _shown_parts(graph, lists[0], axis)[2:]) == 1:
        raise _refusal(graph, problem, ("yolov8-obb", "yolov8"))
    return "yolov8"


def _channel_axis(graph: Graph, output: Tensor) -> int:
    """A detector has more boxes than channels, and only the boxes vary with the image."""
    if shown := [axis for axis in (1, 2) if _shown_parts(graph, output, axis)]:
        return shown[0]
    fixed = {output.shape[axis]: axis for axis in (2, 1) if isinstance(output.shape[axis], int)}
    if not fixed:
        raise _refusal(
            graph, f"no axis of '{output.name}' has a fixed extent: give the shape flags"
        )
    return fixed[min(fixed)]


def _shown_parts(graph: Graph, output: Tensor, axis: int) -> list[Tensor]:
    """What a Concat joins into the output, if that is four channels, a Sigmoid's and any more."""

    def parts(tensor: Tensor) -> list[Tensor]:
        node = written_by(graph, tensor, "Concat")
        joins = node and node.attrs["axis"] % 3 == axis and tensor.shape[axis] != 4
        return [*parts(node.inputs[0]), *node.inputs[1:]] if node and joins else [tensor]

    found = parts(output)
    if len(found) < 2 or not all(t.shape and isinstance(t.shape[axis], int) for t in found):
        return []
    return found if found[0].shape[axis] == 4 and written_by(graph, found[1], "Sigmoid") else []


def _joined(graph: Graph, lists: list[Tensor], request: NmsRequest) -> _Head:
    (output,) = lists
    axis = _channel_axis(graph, output)
    objectness, angle = int(request.layout == "yolov5"), int(request.layout == "yolov8-obb")
    parts = [] if objectness else _shown_parts(graph, output, axis)
    spare = output.shape[axis] - 4 - objectness - angle
    classes = request.classes or (parts[1].shape[axis] if parts else spare)
    if not 0 < classes <= spare:
        raise _refusal(graph, f"'{output.name}' has too few channels for {request.layout}")
    if not (request.classes or parts) and len(graph.main.outputs) > 1:
        raise ModelError(
            f"--nms: beside other outputs, some channels of '{output.name}' may be no classes, as "
            f"a mask's weights are not. Say how many are, as in --nms {request.layout},classes=80"
        )

    def channels(start: int, count: int) -> Expression:
        """From before the Concat if it can be, so that the scores need not be float32 too."""
        offset = 0
        for part in parts:
            if (offset, part.shape[axis]) == (start, count):
                return Expression(graph, part)
            offset += part.shape[axis]
        return Expression(graph, output).crop({axis: (start, output.shape[axis] - start - count)})

    def last(value: Expression) -> Expression:
        return value.transpose(0, 2, 1) if axis == 1 else value

    boxes, scores = channels(0, 4), channels(4 + objectness, classes)
    if objectness:
        scores = scores * channels(4, 1)
    if angle:
        boxes = concat([boxes, channels(4 + spare, 1)], axis)
    extras = last(channels(4 + objectness + classes, spare - classes)) if spare > classes else None
    attributes = {
        "box_format": "rotated" if angle else "center",
        "score_layout": "NCB" if axis == 1 else "NBC",
        "best_class": 1,
    }
    return _Head(lists, last(boxes), scores, attributes, extras)


def _apart(graph: Graph, lists: list[Tensor], request: NmsRequest) -> _Head:
    fitting = [tensor for tensor in lists if tensor.shape[2] == 4]
    if len(fitting) == 2:
        fitting = [tensor for tensor in fitting if "box" in tensor.name.lower()]
    if len(fitting) != 1:
        raise _refusal(
            graph, "one output must be [N, B, 4], or of two one must have 'box' in its name"
        )
    (boxes,) = fitting
    scores = lists[lists[0] is boxes]
    transposed = scores.shape[1] != boxes.shape[1] == scores.shape[2]
    attributes = {
        "box_format": "corners" if request.layout == "corners" else "center",
        "score_layout": "NCB" if transposed else "NBC",
    }
    return _Head(lists, Expression(graph, boxes), Expression(graph, scores), attributes)


def _kept_rows(rows: Expression, indices: Expression) -> Expression:
    found = indices > -1
    places = indices.only_where(found).cast(INT64).unsqueeze(2)
    places = places.op("Expand", places.vector([1, 1, rows.extent(2)]))
    return rows.op("GatherElements", places, axis=1).only_where(found.unsqueeze(2))
