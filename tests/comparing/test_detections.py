"""Detections are judged as sets: rounding may change them, and nothing else may."""

import numpy as np
import pytest
from onnx.helper import make_node

import onnx_patch
import trtgraft
from benchmarks.scenes import centered, crowds
from tests.comparing.support import Bench, changed
from tests.engines.models import on_cpu
from tests.onnx_patch.helpers import one_node
from tests.support import detection_models as models
from tests.support.onnx_models import make_model
from trtgraft.comparing.kinds import detections, suppression

BOXES, SCORES = crowds(2, 2400, 3)
# Many scores lie within rounding of each other, and the lists are not full.
SCORES = np.where(SCORES > 0.2, 0.5 + SCORES / 40, SCORES)


def disturbed(feeds, size=2e-3):
    rng = np.random.default_rng(0)
    return {
        n: x * rng.uniform(1 - size, 1 + size, x.shape).astype(x.dtype) for n, x in feeds.items()
    }


def efficient(**attributes):
    return models.efficient(BOXES, SCORES, **{"max_output_boxes": 60} | attributes)


def mmdeploy(boxes=BOXES[:, :, None], **attributes):
    model, _ = models.mmdeploy(boxes, dynamic=True, **{"keep_topk": 60} | attributes)
    return model, {"boxes": boxes, "scores": SCORES}


def appended():
    head = np.concatenate([centered(BOXES), SCORES, BOXES[..., :2]], 2)
    model = one_node("Transpose", {"head": head}, perm=[0, 2, 1])
    return onnx_patch.append_nms(model, "yolov8,classes=3"), {"head": head}


TURNED = np.concatenate([centered(BOXES), BOXES[..., :1] / 640], 2)[:, :, None]
CASES = {
    "efficient": efficient(),
    "full": efficient(max_output_boxes=8, class_agnostic=1),
    "mmdeploy": mmdeploy(),
    "few candidates": mmdeploy(topk=12, return_index=1),
    "patched": (onnx_patch.patch(mmdeploy()[0]).model, mmdeploy()[1]),
    "rotated": mmdeploy(TURNED),
    "appended": appended(),
}


@pytest.mark.parametrize("name", CASES)
def test_rounding_may_change_the_detections(name):
    model, feeds = CASES[name]
    bench, answer = Bench(model, **feeds), on_cpu(model, disturbed(feeds))
    checks = bench.checks(**answer).values()
    assert all(checks) and all("as sets" in check.summary for check in checks)
    assert bench("fp32", **answer) == "failed"


@pytest.mark.parametrize("make", [efficient, mmdeploy])
@pytest.mark.parametrize(
    "wrong", [{"iou_threshold": 0.7}, {"iou_threshold": 0.3}, {"score_threshold": 0.15}], ids=str
)
def test_other_thresholds_fail(make, wrong):
    model, feeds = make()
    assert Bench(model, **feeds)(**on_cpu(make(**wrong)[0], disturbed(feeds))) == "failed"


def test_wrong_rows_fail():
    model, feeds = CASES["mmdeploy"]
    bench, answer = Bench(model, **feeds), on_cpu(model, disturbed(feeds))
    found, labels = answer.values()
    count = np.count_nonzero(labels[0] >= 0)
    assert count < 60

    def reordered(order):
        return {name: changed(x, 0, x[0, order]) for name, x in answer.items()}

    rows = list(range(60))
    faults = {
        "a box is moved": {"found": changed(found, (0, 3, slice(4)), found[0, 3, :4] + 150)},
        "a label is wrong": {"labels": changed(labels, (0, 3), (labels[0, 3] + 1) % 3)},
        "the padding is wrong": {"labels": np.maximum(labels, 0)},
        "a row is lost": reordered([*rows[1:], 59]),
        "a row is doubled": reordered([0, *rows[:-1]]),
        "the worst is first": reordered([*rows[:count][::-1], *rows[count:]]),
        "nothing is found": reordered([59] * 60),
    }
    assert {fault: bench(**answer | wrong) for fault, wrong in faults.items()} == dict.fromkeys(
        faults, "failed"
    )


def test_what_is_gathered_for_a_detection_must_follow_it():
    model, feeds = CASES["appended"]
    answer = on_cpu(model, disturbed(feeds))
    answer["det_extras"] = np.roll(answer["det_extras"], 1, axis=1)
    checks = Bench(model, **feeds).checks(**answer)
    assert [name for name, check in checks.items() if not check] == ["det_extras"]


@pytest.mark.parametrize(("queries", "iou"), [(200, 0.45), (40, 1)], ids=["NMS", "a full list"])
def test_candidates_that_topk_ordered_may_be_renumbered(queries, iou):
    head = np.concatenate([centered(BOXES), SCORES, BOXES[..., :2]], 2)[:1]
    nodes = [
        make_node("Slice", ["head", "from", "to", "last"], ["scores"]),
        make_node("ReduceMax", ["scores", "last"], ["best"], keepdims=0),
        make_node("TopK", ["best", "k"], ["top", "order"]),
        make_node("Unsqueeze", ["order", "last"], ["column"]),
        make_node("GatherND", ["head", "column"], ["rows"], batch_dims=1),
        make_node("Transpose", ["rows"], ["y"], perm=[0, 2, 1]),
    ]
    constants = {"from": [4], "to": [7], "last": [-1], "k": [queries]}
    model = make_model(nodes, {"head": head}, constants=constants)
    model = onnx_patch.append_nms(model, f"yolov8,classes=3,iou={iou}")
    bench, answer = Bench(model, head=head), on_cpu(model, disturbed({"head": head}))
    assert not np.array_equal(answer["det_boxes"].round(-1), bench.right["det_boxes"].round(-1))
    assert bench(**answer) == "passed"
    for name in ("det_boxes", "det_classes", "det_extras"):
        assert bench(**answer | {name: np.roll(answer[name], 1, axis=1)}) == "failed"
    for wrong in ({"det_indices": answer["det_indices"] * 0 - 1}, {"num_dets": np.int32([[3]])}):
        assert bench(**answer | wrong) == "failed"


def test_the_cpu_path_does_not_vouch_for_its_own_faults(monkeypatch):
    model, feeds = efficient()
    bench, wrong = Bench(model, **feeds), on_cpu(efficient(iou_threshold=0.8)[0], feeds)
    call = detections.call

    def faulty(op, inputs, settings):
        return call(op, inputs, {**settings, "iou_threshold": 0.8})

    for module in (detections, suppression):
        monkeypatch.setattr(module, "call", faulty)
    assert bench(**wrong) == "failed"


@pytest.mark.parametrize(
    "case", [CASES["rotated"], models.mmcv_roi_align(models.TURNED_ROIS, sampling_ratio=0)]
)
def test_a_note_says_when_the_reference_is_the_cpu_path(case):
    result = trtgraft.compare(case[0], inputs=case[1], device="cpu")
    assert result.passed
    assert any("trtgraft's own CPU path" in note for note in result.notes)
