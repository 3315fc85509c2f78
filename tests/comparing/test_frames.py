"""Detections in a frame's pixels, with their key points and masks."""

import numpy as np
import pytest

import onnx_patch
import trtgraft
from tests.comparing.support import Bench, changed
from tests.engines.models import on_cpu
from tests.support.frame_models import JOBS, detector, passing, scene
from tests.support.onnx_models import run_onnxruntime
from trtgraft.building.options import BuildOptions
from trtgraft.comparing.comparison import model_as_meant
from trtgraft.comparing.reference import Reference
from trtgraft.inputs.sizes import within_limits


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


@pytest.mark.parametrize("size", [(150, 100), (33, 170), (1, 1)], ids=str)
def test_the_references_masks_are_those_of_the_standard_nodes(size):
    model = model_as_meant(detector("segment", 2), BuildOptions(frame="bgr:320x180", nms="auto"))
    feeds = {"frame": np.stack([scene(*size, seed) for seed in range(2)])}
    expectation = Reference(model).expect(feeds)
    assert "(GraftFrameMasks) in NumPy" in expectation.notes[-1]
    standard = run_onnxruntime(onnx_patch.lower(model), feeds)[-1]
    assert standard.any() or size == (1, 1)
    np.testing.assert_array_equal(expectation.outputs["det_masks"], standard)


def test_a_huge_frame_is_beyond_the_limits():
    model = model_as_meant(passing(), BuildOptions(frame="bgr:16384x16384"))
    shapes = within_limits(model, {"frame": (1, 1, 1, 3)}, {"frame": (1, 16384, 16384, 3)})
    assert 4000 < shapes["frame"][1] < 9000


def test_the_cpu_path_says_what_it_cannot_show_of_fp16():
    for precision in ("fp32", "fp16"):
        result = trtgraft.compare(detector(), device="cpu", precision=precision)
        assert any("overflow" in note for note in result.notes) == (precision == "fp16")
