"""Detections in a frame's pixels, with their key points and masks."""

import numpy as np
import pytest

from tests.comparing.support import Bench, changed
from tests.engines.models import on_cpu
from tests.support.frame_models import JOBS, scene
from trtgraft.building.options import BuildOptions
from trtgraft.comparing.comparison import model_as_meant
from trtgraft.comparing.kinds import pixels


def rounded(job):
    """A bench, and the answer of the model with its weights in float16."""
    model, feeds = JOBS[job][0], {"frame": scene(150, 100)[None]}
    options = {"frame": "bgr:320x180", "nms": "auto"}
    half = type(model).FromString(model.SerializeToString())
    for weights in half.graph.initializer:
        if weights.name.endswith("_w"):
            values = np.frombuffer(weights.raw_data, np.float32)
            weights.raw_data = values.astype(np.float16).astype(np.float32).tobytes()
    bench = Bench(model_as_meant(model, BuildOptions(**options)), **feeds)
    return bench, dict(on_cpu(half, feeds, **options))


@pytest.mark.parametrize("job", ["detect", "segment", "pose", "obb"])
def test_rounding_passes_and_each_output_must_follow_its_detection(job):
    bench, answer = rounded(job)
    assert not np.array_equal(answer["det_boxes"], bench.right["det_boxes"])
    assert bench(**answer) == "passed"
    filled = (0, slice(answer["num_dets"].item()))
    for name in answer.keys() - {"num_dets"}:
        wrong = changed(answer[name], filled, answer[name][filled][::-1])
        assert bench(**answer | {name: wrong}) == "failed", name


def test_the_confidence_of_key_points_counts():
    bench, answer = rounded("pose")
    wrong = changed(answer["det_keypoints"], (..., 2), 0)
    assert bench(**answer | {"det_keypoints": wrong}) == "failed"


def test_only_filled_places_have_masks():
    bench, answer = rounded("segment")
    count, masks = answer["num_dets"].item(), answer["det_masks"]
    spare = np.pad(masks[:, :count], ((0, 0), (0, 2), (0, 0), (0, 0)), constant_values=-1)
    outcomes = [bench(**answer | {"det_masks": spare[:, : count + n]}) for n in (2, 0, -1)]
    assert outcomes == ["passed", "passed", "failed"]


def test_the_cpu_path_does_not_vouch_for_its_own_masks(monkeypatch):
    bench, answer = rounded("segment")
    monkeypatch.setattr(pixels, "call", lambda *_: [bench.right["det_masks"] * 0])
    assert bench(**answer | {"det_masks": answer["det_masks"] * 0}) == "failed"
