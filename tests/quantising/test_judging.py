"""What each output is taken for, and which changes count."""

import numpy as np
import pytest
from onnx.helper import make_node

from tests.support.onnx_models import make_model, noise
from trtgraft import InputError
from trtgraft.building.options import BuildOptions
from trtgraft.quantising.detections import Found, of_detections
from trtgraft.quantising.judging import Judge, Loss


def losses(expected, changed, **options):
    """The model gives `expected`, and the engine the same but for `changed`."""
    nodes = [make_node("Identity", [f"in_{name}"], [name]) for name in expected]
    feeds = {f"in_{name}": array for name, array in expected.items()}
    model = make_model(nodes, feeds, {name: array.dtype for name, array in expected.items()})
    judge = Judge(model, [feeds], BuildOptions(precision="int8", **options))
    return [(each.kind, each.share) for each in judge.losses(lambda feeds: expected | changed)]


LOGITS = np.float32([[5, 0, -1], [0, 5, -1], [-1, 0, 5], [5, -1, 0], [2.1, 2, -1]])


def softmax(x):
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


@pytest.mark.parametrize("form", [np.copy, softmax])
def test_a_near_tie_is_forgiven_and_a_confident_answer_is_not(form):
    tipped, wrong = LOGITS.copy(), LOGITS.copy()
    tipped[4, 1] = wrong[0, 1] = 6
    assert losses({"y": form(LOGITS)}, {"y": form(tipped)}) == [("classes", 0)]
    assert losses({"y": form(LOGITS)}, {"y": form(wrong)}) == [("classes", 0.25)]
    assert losses({"y": form(LOGITS)}, {"y": form(LOGITS) * np.nan})[0][1] == np.inf


def test_a_near_tie_behind_an_argmax_is_forgiven():
    nodes = [make_node("Identity", ["x"], ["z"]), make_node("ArgMax", ["z"], ["y"], axis=1)]
    judge = Judge(
        make_model(nodes, {"x": LOGITS}, {"y": np.int64}), [{"x": LOGITS}], BuildOptions()
    )
    for labels, share in (([0, 1, 2, 0, 1], 0), ([1, 1, 2, 0, 0], 0.25)):
        answer = {"y": np.array(labels)[:, None]}
        assert judge.losses(lambda feeds, answer=answer: answer)[0].share == share


@pytest.mark.parametrize(
    ("array", "kind"),
    [
        (noise(1, 21, 8, 8) * 5, "classes"),
        (noise(1, 2, 8, 8) * 50, "values"),
        (noise(1, 3, 8, 8) * 50, "values"),
        (noise(8, 384) / 20, "values"),
        (noise(2, 50, 64) * 5, "values"),
    ],
    ids=["pixels", "flow", "picture", "embedding", "tokens"],
)
def test_what_is_no_score_is_judged_by_its_error(array, kind):
    share = 0 if kind == "classes" else pytest.approx(0.5)
    assert losses({"y": array}, {"y": array / 2}) == [(kind, share)]


def test_a_flag_corrects_the_guess():
    outputs = {"y": LOGITS, "z": LOGITS}
    told = {"y": "values", "z": "ignore"}
    assert losses(outputs, {"y": LOGITS / 2}, judge=told) == [("values", 0.5)]
    for told in ({"w": "values"}, {"y": "detections"}, dict.fromkeys("yz", "ignore"), {"y": "x"}):
        with pytest.raises(InputError, match="--judge"):
            losses(outputs, {}, judge=told)


def detections(form, scores, order=(0, 1, 2)):
    """Three boxes apart, of the classes 0, 1 and 2, among 40 rows."""
    rows = np.zeros((40, 7), np.float32) + np.float32([500, 500, 20, 20, 0.01, 0.01, 0.01])
    for row, index in enumerate(order):
        rows[row, :2], rows[row, 4 + index] = 100 * index + 50, scores[index]
    corners = np.concatenate([rows[:, :2] - 10, rows[:, :2] + 10], 1)
    best, classes = rows[:, 4:].max(1), rows[:, 4:].argmax(1).astype(np.int32)
    if form == "raw":
        return {"y": np.ascontiguousarray(rows.T[None])}
    if form == "objectness":
        likely = np.where(np.eye(3)[classes], 0.98, 0.01)
        return {"y": np.column_stack([rows[:, :4], best, likely]).astype(np.float32)[None]}
    if form == "final":
        return {"y": np.column_stack([corners, best, classes]).astype(np.float32)[None]}
    if form == "queries":
        shares = np.column_stack([rows[:, 4:], 1 - rows[:, 4:].sum(1)])
        return {"logits": np.log(shares)[None], "boxes": rows[None, :, :4] / 640}
    found = {"det_boxes": corners[None], "det_scores": best[None], "det_classes": classes[None]}
    return found | {"num_dets": np.int32([[3]])}


@pytest.mark.parametrize("form", ["raw", "objectness", "final", "queries", "nms"])
def test_detections_count_with_their_scores_and_in_any_order(form):
    expected = detections(form, [0.85, 0.7, 0.3])
    assert losses(expected, detections(form, [0.8, 0.75, 0.1], (2, 0, 1))) == [("detections", 0)]
    assert losses(expected, detections(form, [0.45, 0.7, 0.3])) == [("detections", 0.5)]
    assert losses(expected, detections(form, [0.85, 0.7, 0.9])) == [("detections", 0.5)]


def test_one_lost_detection_is_no_sign_of_a_miscompiled_engine():
    def loss(*scores):
        tally = of_detections(found(0.85, 0.7, 0.6), found(*scores), 0)
        return Loss("y", (), "detections", tally)

    def found(*scores):
        return Found(np.float32([[0, 0, 9, 9]] * 3), np.float32(scores), np.arange(3))

    assert not loss(0.85, 0.7, 0).is_beyond(loss(0.85, 0.7, 0.6))
    assert loss(0, 0, 0).is_beyond(loss(0.85, 0.7, 0.6))


def test_a_mask_that_changes_counts():
    masks = np.full((1, 40, 4, 1), 0xFFFF, np.int32)
    expected = detections("nms", [0.85, 0.7, 0.3]) | {"det_masks": masks}
    assert losses(expected, {"det_masks": masks >> 1}) == [("detections", 0)]
    assert losses(expected, {"det_masks": masks >> 8}) == [("detections", 1)]


def test_inputs_in_which_nothing_is_detected_prove_nothing():
    with pytest.raises(InputError, match="detects nothing"):
        losses(detections("nms", [0.3, 0.3, 0.3]), {})


@pytest.mark.parametrize(("error", "is_kept"), [(0.1, True), (0.6, False)])
def test_with_few_answers_the_size_of_the_errors_decides_too(error, is_kept):
    logits = 9 * np.eye(10, dtype=np.float32) - 1
    model = make_model([make_node("Identity", ["x"], ["y"])], {"x": logits})
    judge = Judge(model, [{"x": logits}], BuildOptions())
    (loss,) = judge.losses(lambda feeds: {"y": logits + error * noise(10, 10)})
    assert loss.share == 0 and loss.keeps(0.02) == is_kept
