"""Finds a detector's boxes, scores and further channels in its outputs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from onnx_patch.errors import ModelError
from onnx_patch.graph.editing import Graph
from onnx_patch.graph.expressions import Expression, concat
from onnx_patch.graph.ir import FLOAT_TYPES, RESHAPES, Node, Tensor
from onnx_patch.matching.walking import permutation, written_by
from onnx_patch.passes.ends.metadata import DETECTION_TASKS, Metadata

LAYOUTS = {
    "yolov8": "one output of centre, size and class scores",
    "yolov8-obb": "the same, and then an angle",
    "yolov5": "one output of centre, size, objectness and class scores",
    "corners": "boxes [N, B, 4] as x1, y1, x2, y2, and scores apart",
    "centers": "boxes [N, B, 4] as cx, cy, w, h, and scores apart",
    "final": "rows of x1, y1, x2, y2, score and class, which need no NMS",
    "final-obb": "rows of cx, cy, w, h, score, class and angle, which need no NMS",
    "final-detr": "rows of cx, cy, w, h from 0 to 1, score and class, which need no NMS",
    "detr": "boxes from 0 to 1, and logits for a softmax whose last class is nothing",
    "detr-sigmoid": "boxes from 0 to 1, and logits for a sigmoid, as in RT-DETR and D-FINE",
}
_APART, _DETR = ("corners", "centers"), ("detr", "detr-sigmoid")
_FINAL = ("final", "final-obb", "final-detr")
# These round values at most, so what comes before them still shows what each channel is.
_ROUNDINGS = ("Cast", "DequantizeLinear", "Identity", "QuantizeLinear")
_PICKS = (*RESHAPES, "Gather", "GatherElements", "GatherND")


@dataclass(frozen=True)
class Channels:
    """Values for each box, with three axes, of which `axis` is not the batch's or the boxes'."""

    values: Expression
    axis: int = 2

    @property
    def count(self) -> Any:
        return self.values.tensor.shape[self.axis]

    def at(self, axis: int) -> Expression:
        return self.values if axis == self.axis else self.values.transpose(0, 2, 1)

    def part(self, start: int, count: int) -> Channels:
        margins = {self.axis: (start, self.count - start - count)}
        return Channels(self.values.crop(margins), self.axis)


@dataclass(frozen=True)
class Head:
    replaced: Sequence[Tensor]
    boxes: Channels
    scores: Channels
    box_format: str
    extras: Channels | None = None
    attributes: dict[str, Any] = field(default_factory=dict)
    labels: Channels | None = None
    """Each box's class, if it has only that class's score."""
    needs_nms: bool = True
    is_relative: bool = False
    """Whether the picture goes from 0 to 1."""
    most: int | None = None
    """How many detections the model itself gives."""


def read_head(graph: Graph, layout: str, classes: int, metadata: Metadata) -> tuple[str, Head]:
    """With the layout, which may have been "auto". `classes` is 0 unless the user gave it."""
    lists = [t for t in graph.main.outputs if len(t.shape or ()) == 3 and t.dtype in FLOAT_TYPES]
    if len(lists) == 1 and (is_final := _is_final(graph, lists[0], metadata)):
        if layout not in ("auto", *_FINAL):
            raise _refusal(graph, f"{is_final}, so it needs no NMS", _FINAL)
        if layout == "auto":
            layout = _final_layout(graph, metadata)
    nms = next((n for n in graph.nodes() if "NMS" in n.op.upper() or "NonMax" in n.op), None)
    if nms and layout not in _FINAL:
        raise nms.error("the model has NMS already: leave out --nms")
    if layout == "auto":
        layout = _raw_layout(graph, lists, classes, metadata)
    if len(lists) != (wanted := 2 if layout in (*_APART, *_DETR) else 1):
        raise _refusal(graph, f"{layout} takes {wanted} real output(s) with three axes")
    if wanted == 2:
        return layout, _apart(graph, lists, layout)
    if layout in _FINAL:
        return layout, _final(graph, lists[0], layout)
    return layout, _joined(graph, lists[0], layout, classes, metadata)


def _refusal(graph: Graph, problem: str, choices: Sequence[str] = tuple(LAYOUTS)) -> ModelError:
    outputs = ", ".join(f"'{t.name}' {list(t.shape or ())}" for t in graph.main.outputs)
    listed = "".join(f"\n  --nms {name}: {LAYOUTS[name]}" for name in choices)
    return ModelError(f"--nms: {problem}. The model gives {outputs}. The choices are:{listed}")


def _is_final(graph: Graph, output: Tensor, metadata: Metadata) -> str:
    """Why the output's rows are detections already, if they are."""
    parts = _joined_parts(graph, _unrounded(graph, output), 2)
    if [part.shape[2] for part in parts[:3]] == [4, 1, 1] and _class_maker(graph, parts[2]):
        return f"the sixth column of '{output.name}' is the number of a class"
    width = output.shape[2]
    fits = width == 6 or (isinstance(width, int) and width > 6 and metadata.task != "detect")
    # A model that was cut before its last nodes still has its metadata.
    if metadata.is_final and fits and not _shown_parts(graph, output, 1):
        return f"the metadata says that the rows of '{output.name}' are final"
    return ""


def _final_layout(graph: Graph, metadata: Metadata) -> str:
    if not metadata.is_final:
        problem = "the model's rows need no NMS, but the form of their boxes cannot be told"
        raise _refusal(graph, problem, _FINAL)
    return "final-detr" if metadata.is_detr else "final-obb" if metadata.task == "obb" else "final"


def _raw_layout(graph: Graph, lists: list[Tensor], classes: int, metadata: Metadata) -> str:
    problem = "the layout of the outputs cannot be told from the model"
    if len(lists) != 1:
        raise _refusal(graph, problem, (*_APART, *_DETR) if len(lists) == 2 else tuple(LAYOUTS))
    (output,) = lists
    if _channel_axis(graph, output) == 2:
        raise _refusal(graph, problem, ("yolov5", "yolov8", *_FINAL))
    known = classes or _known_classes(graph, output, 1, metadata)
    if not known:
        raise _unknown_classes(output, "auto")
    # Ultralytics' end-to-end heads have corners where its others have centres.
    if metadata.is_final:
        raise _refusal(graph, problem)
    if output.shape[1] - 4 - known != 1 or metadata.task == "segment":
        return "yolov8"
    if metadata.task != "obb":
        raise _refusal(graph, problem, ("yolov8-obb", "yolov8"))
    return "yolov8-obb"


def _unknown_classes(output: Tensor, layout: str) -> ModelError:
    return ModelError(
        f"--nms: nothing shows which channels of '{output.name}' are classes, and which are key "
        f"points or a mask's weights. Say how many are classes, as in --nms {layout},classes=80"
    )


def _known_classes(graph: Graph, output: Tensor, axis: int, metadata: Metadata) -> int:
    """By the graph, or else by the metadata. 0 if neither tells."""
    if parts := _shown_parts(graph, output, axis):
        return int(parts[1].shape[axis])
    extras = output.shape[axis] - 4 - len(metadata.names)
    fits = extras == 0 if metadata.task == "detect" else extras > 0
    return len(metadata.names) if fits and metadata.task in DETECTION_TASKS else 0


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


def _unrounded(graph: Graph, tensor: Tensor) -> Tensor:
    while node := written_by(graph, tensor, *_ROUNDINGS):
        tensor = node.inputs[0]
    return tensor


def _joined_parts(graph: Graph, tensor: Tensor, axis: int) -> list[Tensor]:
    """What Concats join along the axis, the first four channels being one part."""
    node = written_by(graph, tensor, "Concat")
    if not node or node.attrs["axis"] % 3 != axis or not tensor.shape or tensor.shape[axis] == 4:
        return [tensor] if tensor.shape else []
    if not all(t.shape and isinstance(t.shape[axis], int) for t in node.inputs):
        return [tensor]
    first = _joined_parts(graph, _unrounded(graph, node.inputs[0]), axis)
    return [*(first if len(first) > 1 else node.inputs[:1]), *node.inputs[1:]]


def _shown_parts(graph: Graph, output: Tensor, axis: int) -> list[Tensor]:
    """The output's parts, if they are four channels, a Sigmoid's and any more."""
    found = _joined_parts(graph, _unrounded(graph, output), axis)
    if len(found) < 2 or found[0].shape[axis] != 4:
        return []
    return found if written_by(graph, _unrounded(graph, found[1]), "Sigmoid") else []


def _channels(graph: Graph, joined: Tensor, axis: int, start: int, count: int) -> Channels:
    """From before the Concat if it can be, so that the scores need not be float32 too."""
    node = written_by(graph, joined, "Concat", "Identity")
    offset = 0
    for part in node.inputs if node and node.attrs.get("axis", axis) % 3 == axis else ():
        if not part.shape or not isinstance(extent := part.shape[axis], int):
            break
        if offset <= start and start + count <= offset + extent:
            return _channels(graph, part, axis, start - offset, count)
        offset += extent
    return Channels(Expression(graph, joined), axis).part(start, count)


def _joined(graph: Graph, output: Tensor, layout: str, classes: int, metadata: Metadata) -> Head:
    axis = _channel_axis(graph, output)
    objectness, angle = int(layout == "yolov5"), int(layout == "yolov8-obb")
    spare = output.shape[axis] - 4 - objectness - angle
    classes = classes or (0 if objectness else _known_classes(graph, output, axis, metadata))
    if not classes and len(graph.main.outputs) > 1:
        raise _unknown_classes(output, layout)
    if not 0 < (classes := classes or spare) <= spare:
        raise _refusal(graph, f"'{output.name}' has too few channels for {layout}")

    def channels(start: int, count: int) -> Channels:
        return _channels(graph, output, axis, start, count)

    boxes, scores = channels(0, 4), channels(4 + objectness, classes)
    if objectness:
        scores = Channels(scores.values * channels(4, 1).values, axis)
    if angle:
        boxes = _with_angle(boxes, channels(4 + spare, 1))
    extras = channels(4 + objectness + classes, spare - classes) if spare > classes else None
    box_format = "rotated" if angle else "center"
    return Head([output], boxes, scores, box_format, extras, {"best_class": 1})


def _with_angle(boxes: Channels, angle: Channels) -> Channels:
    return Channels(concat([boxes.values, angle.at(boxes.axis)], boxes.axis), boxes.axis)


def _apart(graph: Graph, lists: list[Tensor], layout: str) -> Head:
    fitting = [tensor for tensor in lists if tensor.shape[2] == 4]
    if len(fitting) == 2:
        fitting = [tensor for tensor in fitting if "box" in tensor.name.lower()]
    if len(fitting) != 1:
        raise _refusal(
            graph, "one output must be [N, B, 4], or of two one must have 'box' in its name"
        )
    boxes, scores = Channels(Expression(graph, fitting[0])), lists[lists[0] is fitting[0]]
    values = Expression(graph, scores)
    if layout in _APART:
        transposed = scores.shape[1] != fitting[0].shape[1] == scores.shape[2]
        box_format = "corners" if layout == "corners" else "center"
        return Head(lists, boxes, Channels(values, 1 if transposed else 2), box_format)
    is_softmax = layout == "detr"
    values = values.op("Softmax", axis=2).crop({2: (0, 1)}) if is_softmax else values.op("Sigmoid")
    attributes = {"best_class": int(is_softmax)}
    return Head(
        lists, boxes, Channels(values), "center", None, attributes, None, False, is_relative=True
    )


def _final(graph: Graph, output: Tensor, layout: str) -> Head:
    angle = int(layout == "final-obb")
    rows, width = output.shape[1:]
    if not isinstance(width, int) or width < 6 + angle:
        raise _refusal(graph, f"'{output.name}' has too few columns for {layout}")
    spans = [(0, 4), (4, 1), (5, 1), *[(6, width - 6)] * (width > 6)]
    boxes, scores, label, *more = (_channels(graph, output, 2, *span) for span in spans)
    labels: Channels | None = label
    maker = _class_maker(graph, label.values.tensor)
    if maker and (sources := _candidates(graph, boxes, scores, more)):
        (boxes, scores, *more), labels = sources, None
    extras = more[0] if more else None
    if extras and angle:
        boxes = _with_angle(boxes, extras.part(0, 1))
        extras = extras.part(1, extras.count - 1) if extras.count > 1 else None
    return Head(
        [output],
        boxes,
        scores,
        "rotated" if angle else "corners" if layout == "final" else "center",
        extras,
        {"best_class": int(maker is not None and maker.op == "ArgMax")},
        labels,
        needs_nms=False,
        is_relative=layout == "final-detr",
        most=rows if isinstance(rows, int) else None,
    )


def _picked_from(graph: Graph, tensor: Tensor, *op_types: str) -> list[Tensor]:
    """The tensor, and then each earlier one from which its values are picked."""
    chain = [tensor]
    while (node := written_by(graph, chain[-1], *_PICKS, *op_types)) and (
        node.outputs[0] is chain[-1] and node.attrs.get("largest", 1)
    ):
        chain.append(node.inputs[0])
    return chain


def _class_maker(graph: Graph, column: Tensor) -> Node | None:
    """An ArgMax, or the remainder of a place among all pairs of a box and a class."""
    source = _picked_from(graph, column, "Cast")[-1]
    node = written_by(graph, source, "ArgMax", "Mod", "Sub")
    if node and node.op == "Sub" and not written_by(graph, node.inputs[1], "Mul"):
        return None
    return node if source.dtype not in FLOAT_TYPES else None


def _candidates(
    graph: Graph, boxes: Channels, scores: Channels, more: Sequence[Channels]
) -> list[Channels]:
    """All boxes, scores and extras, if the rows are the best that a TopK found among them.

    The plugin then does that TopK's work, and tells which box each detection is.
    """
    chain = _picked_from(graph, scores.values.tensor, "ReduceMax", "TopK")
    sorts = [place for place, tensor in enumerate(chain[:-1]) if written_by(graph, tensor, "TopK")]
    lists = [t for t in chain[sorts[-1] + 1 :] if len(t.shape or ()) == 3] if sorts else []
    if not lists:
        return []
    found = []
    for each in (boxes, *more):
        shape = (*lists[-1].shape[:2], each.count)
        earlier = _picked_from(graph, each.values.tensor)[1:]
        found += [t for t in earlier if tuple(t.shape or ()) == shape][-1:]
    if len(found) != 1 + len(more):
        return []
    return [_before_split(graph, tensor) for tensor in (found[0], lists[-1], *found[1:])]


def _before_split(graph: Graph, tensor: Tensor) -> Channels:
    """Heads join their parts, transpose the whole and split it again."""
    split = written_by(graph, tensor, "Split")
    turn = written_by(graph, split.inputs[0], "Transpose") if split else None
    if split and turn and split.attrs.get("axis", 0) % 3 == 2 and permutation(turn) == (0, 2, 1):
        widths = [part.shape[2] if part.shape else None for part in split.outputs]
        if all(isinstance(width, int) for width in widths):
            place = next(i for i, part in enumerate(split.outputs) if part is tensor)
            start = sum(width or 0 for width in widths[:place])
            return _channels(graph, turn.inputs[0], 1, start, tensor.shape[2])
    return Channels(Expression(graph, tensor))
