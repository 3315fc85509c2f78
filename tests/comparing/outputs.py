"""A small model for each kind of output. Its inputs stand for what the layers before compute."""

from dataclasses import dataclass, field

import numpy as np
import onnx
from onnx import TensorProto
from onnx.helper import make_node

import onnx_patch
from benchmarks.scenes import centered, crowds
from tests.support.onnx_models import make_model, noise

BOXES, SCORES = crowds(1, 1200, 8)
HEAD = np.concatenate([centered(BOXES), SCORES], 2)
# Hundreds of these are equal in float16.
CLOSE = np.where(SCORES > 0.1, 0.5 + SCORES / 20, SCORES)
FEATURES = noise(2, 6, 24, 24)


@dataclass(frozen=True)
class Subject:
    """Outputs have their rows along `axis`. `width` numbers make a row of an interleaved one."""

    model: onnx.ModelProto
    feeds: dict
    axis: int = 1
    columns: dict = field(default_factory=dict)
    """For an output with several meanings, the slices of a row."""
    width: int = 0


def subject(nodes, feeds, outputs=("y",), constants=None, **settings):
    return Subject(make_model(nodes, feeds, outputs, constants), feeds, **settings)


ROW = {"y": {"boxes": slice(4), "scores": slice(4, 5), "classes": slice(5, 6)}}


def table(count, shape, **settings):
    """Rows of box, score and class, of which the graph shows nothing."""
    best = np.argsort(-SCORES[0].max(1))[: 4 * count : 4]
    feeds = {"x": np.concatenate([BOXES[:, best], SCORES[:, best].max(2, keepdims=True)], 2)}
    constants = {"classes": np.float32(best * 7 % 80)[None, :, None], "shape": shape}
    nodes = [
        make_node("Concat", ["x", "classes"], ["rows"], axis=2),
        make_node("Reshape", ["rows", "shape"], ["y"]),
    ]
    return subject(nodes, feeds, constants=constants, columns=ROW, **settings)


def head(order, axis):
    columns = {"y": {"boxes": slice(4), "scores": slice(4, None), "one class": slice(6, 7)}}
    node = make_node("Transpose", ["x"], ["y"], perm=order)
    return subject([node], {"x": HEAD}, axis=axis, columns=columns)


def decided(op_type, *operands, dtype=np.int64, x=FEATURES, constants=None, **attributes):
    node = make_node(op_type, ["x", *operands], ["y"], **attributes)
    return subject([node], {"x": x}, {"y": dtype}, constants, axis=2)


def ranks(**attributes):
    node = make_node("TopK", ["x", "k"], ["top", "y"], **attributes)
    return subject([node], {"x": noise(2, 600)}, {"top": np.float32, "y": np.int64}, {"k": [60]})


def joined(scores, classes, boxes, axis):
    return [
        make_node("Unsqueeze", [scores, "last"], ["score_column"]),
        make_node("Cast", [classes], ["real_classes"], to=TensorProto.FLOAT),
        make_node("Unsqueeze", ["real_classes", "last"], ["class_column"]),
        make_node("Concat", [boxes, "score_column", "class_column"], ["y"], axis=axis),
    ]


APART = {"kept_boxes": np.float32, "kept_scores": np.float32, "classes": np.int64}


def best_pairs(scores, is_joined):
    nodes = [
        make_node("Flatten", ["scores"], ["pairs"]),
        make_node("TopK", ["pairs", "k"], ["kept_scores", "best"]),
        make_node("Div", ["best", "eight"], ["places"]),
        make_node("Mod", ["best", "eight"], ["classes"]),
        make_node("Gather", ["boxes", "places"], ["kept_boxes"]),
        *joined("kept_scores", "classes", "kept_boxes", 2),
    ]
    feeds, constants = {"scores": scores, "boxes": BOXES[0]}, {"k": [50], "eight": 8, "last": [-1]}
    return subject(nodes, feeds, ["y"] if is_joined else APART, constants, columns=ROW)


def over_a_threshold():
    nodes = [
        make_node("ReduceMax", ["scores", "last"], ["best"], keepdims=0),
        make_node("ArgMax", ["scores"], ["labels"], axis=1, keepdims=0),
        make_node("Greater", ["best", "level"], ["is_kept"]),
        make_node("Compress", ["best", "is_kept"], ["kept_scores"], axis=0),
        make_node("Compress", ["labels", "is_kept"], ["classes"], axis=0),
        make_node("Compress", ["boxes", "is_kept"], ["kept_boxes"], axis=0),
    ]
    # The threshold is one of the scores, so that rounding changes the number of rows.
    constants = {"last": [-1], "level": np.sort(SCORES[0].max(1))[-40]}
    return subject(nodes, {"scores": SCORES[0], "boxes": BOXES[0]}, APART, constants, axis=0)


def standard_nms(scores, is_joined):
    nodes = [
        make_node("NonMaxSuppression", ["boxes", "scores", "most", "iou", "level"], ["kept"]),
        make_node("GatherND", ["scores", "kept"], ["kept_scores"]),
        make_node("Gather", ["kept", "one"], ["classes"], axis=1),
        make_node("Gather", ["kept", "outer"], ["places"], axis=1),
        make_node("GatherND", ["boxes", "places"], ["kept_boxes"]),
        *joined("kept_scores", "classes", "kept_boxes", 1),
    ]
    constants = {"most": [50], "iou": np.float32([0.6]), "level": np.float32([0.25])}
    constants |= {"one": 1, "outer": [0, 2], "last": [-1]}
    feeds = {"boxes": BOXES, "scores": scores.transpose(0, 2, 1).copy()}
    return subject(nodes, feeds, ["y"] if is_joined else APART, constants, axis=0, columns=ROW)


def appended_nms(scores):
    feeds = {"x": np.concatenate([centered(BOXES), scores], 2)}
    model = make_model([make_node("Transpose", ["x"], ["y"], perm=[0, 2, 1])], feeds)
    return Subject(onnx_patch.append_nms(model, "yolov8,classes=8"), feeds)


SUBJECTS = {
    "features": lambda: decided("Relu", dtype=np.float32),
    "a head by rows": lambda: head([0, 1, 2], 1),
    "a head by columns": lambda: head([0, 2, 1], 2),
    "many rows": lambda: table(200, [1, -1, 6]),
    "few rows": lambda: table(5, [1, -1, 6]),
    "interleaved": lambda: table(20, [1, -1], width=6),
    "labels": lambda: decided("ArgMax", axis=1),
    "a mask": lambda: decided("Greater", "level", dtype=bool, constants={"level": np.float32(1)}),
    "bytes": lambda: decided("Cast", dtype=np.uint8, x=abs(FEATURES) * 50, to=TensorProto.UINT8),
    "ranks": ranks,
    "unsorted ranks": lambda: ranks(sorted=0),
    "best pairs": lambda: best_pairs(SCORES, False),
    "best pairs that tie": lambda: best_pairs(CLOSE, True),
    "over a threshold": over_a_threshold,
    "standard NMS": lambda: standard_nms(SCORES, True),
    "standard NMS with ties": lambda: standard_nms(CLOSE, False),
    "appended NMS": lambda: appended_nms(SCORES),
    "appended NMS with ties": lambda: appended_nms(CLOSE),
}
