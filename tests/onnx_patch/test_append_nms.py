"""`--nms`, on heads as YOLO's exporters and others write them, against torchvision."""

from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from onnx.helper import make_node

import onnx_patch
import trtgraft
from benchmarks.scenes import centered, crowds
from tests.engines.models import on_cpu
from tests.support import detection_models
from tests.support.cli import run_cli
from tests.support.onnx_models import make_model, noise, op_types, run_onnxruntime

BOXES, SCORES = crowds(2, 600, 3)
CENTERS, LOGITS, EXTRAS = centered(BOXES), np.log(SCORES / (1 - SCORES)), noise(2, 600, 2)


def joined(*more):
    """Ultralytics' heads end in this Concat."""
    parts = {"boxes": CENTERS, "logits": LOGITS, **{f"more{i}": x for i, x in enumerate(more)}}
    feeds = {name: x.transpose(0, 2, 1).copy() for name, x in parts.items()}
    nodes = [
        make_node("Sigmoid", ["logits"], ["scores"]),
        make_node("Concat", ["boxes", "scores", *list(feeds)[2:]], ["y"], axis=1),
    ]
    return make_model(nodes, feeds), feeds


def through(*op_types):
    """The head's Concat is not the last node."""
    model, feeds = joined(EXTRAS)
    for op in op_types:
        model.graph.node[-1].output[0] = name = f"before_{op}"
        model.graph.node.append(make_node(op, [name], ["y"], **{"to": 1} if op == "Cast" else {}))
    return model, feeds


def giving(**outputs):
    nodes = [make_node("Identity", [f"{name}_in"], [name]) for name in outputs]
    feeds = {f"{name}_in": np.ascontiguousarray(x) for name, x in outputs.items()}
    return make_model(nodes, feeds, list(outputs)), feeds


V8 = np.concatenate([CENTERS, SCORES], 2)
V5 = np.concatenate([CENTERS, np.full((2, 600, 1), 0.5, np.float32), 2 * SCORES], 2)
SEGMENTER = giving(y=np.concatenate([V8, EXTRAS], 2).transpose(0, 2, 1), masks=noise(2, 2, 4, 4))
HEADS = {
    "auto": joined(),
    "auto,score=0.25": joined(EXTRAS),
    "auto,max=100": through("Identity", "Cast"),
    "yolov8,max=100": giving(y=V8.transpose(0, 2, 1)),
    "auto,classes=3": SEGMENTER,
    "yolov8": giving(y=V8),
    "yolov5": giving(y=V5),
    "yolov8-obb": joined(np.zeros((2, 600, 1), np.float32)),
    "corners": giving(scores=SCORES, boxes=BOXES),
    "centers": giving(boxes=CENTERS, scores=SCORES.transpose(0, 2, 1)),
}


def by_torchvision(image, least=0.25, iou=0.45, agnostic=False):
    torch, torchvision = map(pytest.importorskip, ("torch", "torchvision"))
    best, labels = torch.from_numpy(SCORES[image]).max(1)
    boxes = torch.from_numpy(BOXES[image])
    kept = torchvision.ops.batched_nms(boxes, best, labels * (not agnostic), iou)
    return kept[best[kept] > least].numpy()


@pytest.mark.parametrize("nms", HEADS)
def test_layouts(nms):
    found = on_cpu(*HEADS[nms], nms=nms)
    boxes = CENTERS if nms == "yolov8-obb" else BOXES
    for image, (count,) in enumerate(found["num_dets"]):
        kept = by_torchvision(image)
        assert found["det_indices"][image, :count].tolist() == kept.tolist()
        assert (
            found["det_classes"][image, :count].tolist() == SCORES[image, kept].argmax(1).tolist()
        )
        np.testing.assert_allclose(
            found["det_boxes"][image, :count, :4], boxes[image, kept], 0, 1e-3
        )
        np.testing.assert_allclose(
            found["det_scores"][image, :count], SCORES[image, kept].max(1), 1e-5
        )
        if nms in ("auto,score=0.25", "auto,max=100", "auto,classes=3"):
            assert np.array_equal(found["det_extras"][image, :count], EXTRAS[image, kept])
            assert not found["det_extras"][image, count:].any()
    assert ("masks" in found) == (nms == "auto,classes=3")


def best_rows(by_class=False):
    """The 50 best pairs of a box and a class, or boxes with their best class."""
    constants = {"k": [50], "three": 3, "last": [2], "wide": [1, 1, 4]}
    if by_class:
        nodes = [
            make_node("ReduceMax", ["scores", "last"], ["all"], keepdims=0),
            make_node("TopK", ["all", "k"], ["best", "box"]),
            make_node("ArgMax", ["scores"], ["labels"], axis=2, keepdims=0),
            make_node("GatherElements", ["labels", "box"], ["label"], axis=1),
        ]
    else:
        nodes = [
            make_node("Flatten", ["scores"], ["all"]),
            make_node("TopK", ["all", "k"], ["best", "pair"]),
            make_node("Div", ["pair", "three"], ["box"]),
            make_node("Mod", ["pair", "three"], ["label"]),
        ]
    nodes += [make_node("Unsqueeze", [n, "last"], [f"{n}_1"]) for n in ("best", "box", "label")]
    nodes += [
        make_node("Expand", ["box_1", "wide"], ["box_4"]),
        make_node("GatherElements", ["boxes", "box_4"], ["picked"], axis=1),
        make_node("Cast", ["label_1"], ["real"], to=1),
        make_node("Concat", ["picked", "best_1", "real"], ["y"], axis=-1),
    ]
    feeds = {"boxes": BOXES, "scores": SCORES}
    return make_model(nodes, feeds, constants=constants), feeds


@pytest.mark.parametrize("by_class", [False, True])
@pytest.mark.parametrize("is_opaque", [False, True])
def test_rows_that_need_no_nms_meet_only_the_threshold(by_class, is_opaque):
    model, feeds = best_rows(by_class)
    (rows,) = run_onnxruntime(model, feeds)
    if is_opaque:
        model, feeds = giving(y=rows)
    found = on_cpu(model, feeds, nms="final,score=0.6")
    assert "TopK" not in op_types(onnx_patch.append_nms(model, "final"))
    parts = [found["det_boxes"], *(found[n][..., None] for n in ("det_scores", "det_classes"))]
    kept = rows[..., 4:5] > 0.6
    assert 0 < kept.sum() == found["num_dets"].sum() < 100
    assert np.array_equal(np.concatenate(parts, 2), np.where(kept, rows, [0, 0, 0, 0, 0, -1]))


def test_a_sigmoid_head_gives_what_transformers_gives():
    torch, transformers = map(pytest.importorskip, ("torch", "transformers"))
    model, feeds = giving(logits=LOGITS, pred_boxes=CENTERS / 640)
    found = on_cpu(model, feeds, nms="detr-sigmoid,score=0.5")
    raw = SimpleNamespace(logits=torch.tensor(LOGITS), pred_boxes=torch.tensor(CENTERS / 640))
    results = transformers.RTDetrImageProcessor().post_process_object_detection(raw, 0.5)
    for image, expected in enumerate(results):
        count = min(len(expected["labels"]), 100)
        assert count == found["num_dets"][image] > 0
        for ours, theirs in (("det_boxes", "boxes"), ("det_classes", "labels")):
            np.testing.assert_allclose(
                found[ours][image, :count], expected[theirs][:count], 0, 1e-5
            )


def test_settings():
    found = on_cpu(*joined(), nms="yolov8, score=0.1, iou=0.2, max=7, agnostic")
    assert found["det_indices"][0].tolist() == by_torchvision(0, 0.1, 0.2, True)[:7].tolist()


def test_the_scores_are_taken_from_before_the_concat():
    assert op_types(onnx_patch.append_nms(joined()[0])) == ["Sigmoid", "Transpose", "GraftNms"]


@pytest.mark.parametrize(
    ("model", "nms", "message"),
    [
        (giving(y=V5), "auto", r"(?s)cannot be told.*--nms yolov5.*--nms yolov8"),
        (HEADS["yolov8-obb"], "auto", "--nms yolov8-obb"),
        (HEADS["corners"], "auto", r"(?s)--nms corners.*--nms centers"),
        (SEGMENTER, "auto", "classes=80"),
        (HEADS["yolov8,max=100"], "auto", "nothing shows which channels.*classes=80"),
        (best_rows(), "auto", "need no NMS.*\n  --nms final:"),
        (best_rows(), "yolov5", "number of a class, so it needs no NMS"),
        (best_rows(), "final,iou=0.5", "iou does not apply"),
        (joined(), "auto,gaussian", "upright"),
        (giving(y=V8), "corners", "takes 2 real output"),
        (giving(a=BOXES, b=BOXES), "corners", "'box' in its name"),
        (giving(y=V8), "yolov8,classes=4", "too few channels"),
        (giving(y=V8), "yolo", "takes one layout"),
        (giving(y=V8), "yolov8,iou=45", "iou must be a number from 0 to 1"),
        (detection_models.efficient(), "auto", "has NMS already"),
    ],
)
def test_refusals(model, nms, message):
    with pytest.raises(onnx_patch.ModelError, match=message):
        onnx_patch.append_nms(model[0], nms)


def test_compare_holds_the_result_against_the_appended_model():
    model, feeds = joined(EXTRAS)
    result = trtgraft.compare(model, inputs=feeds, device="cpu", nms="auto", precision="fp16")
    assert result.passed
    assert [check.output for check in result.cases[0].checks][::5] == ["num_dets", "det_extras"]


def test_the_patch_command(tmp_path):
    onnx.save(joined()[0], tmp_path / "yolo.onnx")
    run_cli("patch", tmp_path / "yolo.onnx", "-o", tmp_path / "out.onnx", "--nms", "auto")
    assert op_types(onnx.load(tmp_path / "out.onnx"))[-1] == "GraftNms"
