"""`--frame`: the new input, the standard form of each plugin, and the check of the whole."""

import json

import numpy as np
import onnx
import pytest
from onnx.helper import make_node

import onnx_patch
import trtgraft
from onnx_patch import pipeline
from onnx_patch.releases import Release
from onnx_patch.target import Options, Target
from tests.engines.models import assert_close, on_cpu
from tests.onnx_patch.helpers import TARGETS, run_lowered
from tests.support import colour_finder
from tests.support.cli import run_cli
from tests.support.colour_finder import finder
from tests.support.frame_models import JOBS, described, detector, passing, scene, segmenter
from tests.support.onnx_models import make_model, op_types
from tests.support.pictures import pixels
from trtgraft.building.job import job_of_model, job_of_plan
from trtgraft.building.options import BuildOptions
from trtgraft.building.preparation import with_new_ends
from trtgraft.building.profile import resolve_profile
from trtgraft.comparing.reference import Reference
from trtgraft.comparing.tolerances import TOLERANCES


def ended(model, frame="bgr:320x180", **options):
    return with_new_ends(model, BuildOptions(frame=frame, **options))


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    "frame",
    [
        "bgr:90x60,fit=letterbox,fill=3",
        "rgb:90x60,filter=linear",
        "gray:90x60,fit=crop,crop=0.875,filter=pil-bicubic",
        "nv12:90x60,fit=letterbox,filter=pil-bilinear,matrix=bt709,range=full",
        "nv12:90x60,fit=crop,filter=linear",
    ],
)
@pytest.mark.parametrize("channels", [1, 3])
def test_the_standard_form_gives_the_plugins_levels(frame, channels, target):
    model = passing((1, channels, 20, 28))
    for width, height in ((90, 60), (2, 2), (14, 88)):
        given = pixels(width, height * 3 // 2 if "nv12" in frame else height)[None]
        given = {"nv12": given[..., 0], "gray": given[..., :1]}.get(frame[:4], given)
        (found,) = run_lowered(ended(model, frame).model, {"frame": given}, target)
        apart = np.abs(found - on_cpu(model, {"frame": given}, frame=frame)["y"]).max() * 255
        assert apart <= (1.01 if target == "tensorrt" and "pil" in frame else 0)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.float64, np.uint8])
def test_channels_last_and_other_types(dtype):
    given = pixels(6, 4)[None]
    found = on_cpu(passing((1, 4, 6, 3), dtype), {"frame": given}, frame="rgb:6x4", bgr=True)["y"]
    expected = given[..., ::-1] / (1 if dtype == np.uint8 else 255)
    assert_close({"y": found}, {"y": expected.astype(dtype)}, 1e-6)


@pytest.mark.parametrize("top", [1, 255])
def test_the_mean_and_the_deviation_move_into_the_model(top):
    given, mean, std = pixels(48, 32)[None], np.array([0.4, 0.5, 0.6]), np.array([0.2, 0.3, 0.1])
    options = {"frame": "bgr:48x32", "mean": tuple(mean * top), "std": tuple(std * top)}
    expected = ((given[..., ::-1] / 255 - mean) / std).transpose(0, 3, 1, 2)
    np.testing.assert_allclose(
        on_cpu(passing(), {"frame": given}, **options)["y"], expected, 0, 1e-5
    )


def test_the_profile_is_the_frames_with_the_networks_batch():
    shapes = {
        f"{k}_shapes": {"image": (n, 3, 32, 48)} for k, n in (("min", 1), ("opt", 2), ("max", 4))
    }
    assert ended(passing(("n", 3, "h", "w")), "nv12:320x180", **shapes).profile == {
        "frame": ((1, 3, 2), (2, 270, 320), (4, 480, 320))
    }
    frames = np.stack([scene(100, 70, seed) for seed in range(3)])
    options = {"frame": "bgr:320x180", "nms": "auto"}
    together = on_cpu(detector("segment", "n"), {"frame": frames}, **options, **shapes)
    alone = on_cpu(detector("segment"), {"frame": frames[2:]}, **options)
    together["det_masks"] = together["det_masks"][:, : alone["num_dets"].item()]
    assert_close({name: values[2:] for name, values in together.items()}, alone)


def stereo():
    inputs = dict.fromkeys(("left", "right"), (1, 3, 4, 6))
    return make_model([make_node("Sub", list(inputs), ["y"])], inputs)


def test_several_frames_keep_their_inputs_names():
    feeds = {"left": pixels(6, 4)[None], "right": pixels(6, 4)[None, ..., ::-1]}
    assert not on_cpu(stereo(), feeds, frame=["left=rgb:6x4", "right=bgr:8x8"])["y"].any()
    assert set(ended(stereo(), "right=rgb:6x4").profile) == {"left", "frame"}


@pytest.mark.parametrize("job", JOBS)
def test_the_check_covers_the_whole(job):
    model, options = JOBS[job]
    for precision in ("fp32", "fp16"):
        settings = {"frame": "bgr:160x90", "precision": precision, **options}
        assert trtgraft.compare(model, device="cpu", **settings).passed


@pytest.mark.parametrize("job", ["segment", "pose", "labels", "depth"])
def test_the_standard_form_for_tensorrt(job):
    (model, options), feeds = JOBS[job], {"frame": scene(75, 130)[None]}
    expected = on_cpu(model, feeds, frame="bgr:320x180", **options)
    found = run_lowered(ended(model, **options).model, feeds, "tensorrt")
    for actual, wanted in zip(found, expected.values(), strict=True):
        assert np.isclose(actual[:, : wanted.shape[1]], wanted, 1e-4, 1e-3).mean() > 0.9999


def spoilt(job):
    """The right answers, and a function that says which outputs of others fail."""
    (model, options), feeds = JOBS[job], {"frame": scene(150, 100)[None]}
    expectation = Reference(ended(model, **options).model).expect(feeds)

    def failures(outputs):
        session = type("Given", (), {"run": lambda self, feeds: outputs})()
        return [c.output for c in expectation.check(session, TOLERANCES["fp16"]) if c.failed]

    return dict(expectation.outputs), failures


def test_wrong_masks_and_boxes_fail():
    right, failures = spoilt("segment")
    masks, stray = right["det_masks"], right["det_masks"].copy()
    stray[0, 0, 0, 0] = 1
    assert failures(right) == []
    for wrong in (masks * 0, np.roll(masks, 2, 2), np.roll(masks, 1, 1), masks.byteswap(), stray):
        assert failures(right | {"det_masks": wrong}) == ["det_masks"]
    assert "det_boxes" in failures(right | {"det_boxes": right["det_boxes"] * 0.8})


def test_masks_with_constant_weights_are_judged_too():
    options = {"frame": colour_finder.FRAME, "nms": "auto", "device": "cpu"}
    sets = [{"frame": colour_finder.scene(found, found)[None]} for found in (True, False)]
    assert trtgraft.compare(colour_finder.finder(masks=True), inputs=sets, **options).passed


def test_wrong_labels_fail():
    right, failures = spoilt("labels")
    assert failures(right) == []
    for wrong in (right["y"] * 0, np.roll(right["y"], 3, 2), right["y"] + 1):
        assert failures({"y": wrong}) == ["y"]


def test_names_and_settings_are_stored_where_an_engine_keeps_them():
    model = ended(detector("pose"), "nv12:320x180,range=full", nms="auto,iou=0.5").model
    job = job_of_model(model)
    assert (job.task, job.names, job.frames["frame"].range) == (
        "pose",
        ("cat", "dog", "ñandú"),
        "full",
    )
    assert job.settings["nms"] == {"layout": "yolov8", "score": 0.25, "iou": 0.5, "max": 300}
    (node,) = (node for node in model.graph.node if node.op_type == "GraftFrame")
    assert job_of_plan(node.SerializeToString(), {}, {}) == job


def test_patch_says_what_it_assumed_and_lower_undoes_it(tmp_path):
    onnx.save(detector("segment"), tmp_path / "in.onnx")
    flags = ("-o", tmp_path / "out.onnx", "--frame", "bgr:320x180", "--nms", "auto,max=9", "--json")
    told = json.dumps(json.loads(run_cli("patch", tmp_path / "in.onnx", *flags).stdout))
    assert (
        "assumed fit=letterbox, filter=linear, fill=114" in told and "assumed score, iou as" in told
    )
    patched = onnx.load(tmp_path / "out.onnx")
    assert "GraftFrameMasks" in op_types(patched)
    assert not any("Graft" in op for op in op_types(onnx_patch.lower(patched)))


def test_a_written_file_keeps_its_frames_shapes():
    result = ended(detector("segment"), "nv12:320x180", nms="auto")
    assert resolve_profile(result.model, BuildOptions()) == result.profile
    checked = trtgraft.compare(result.model, device="cpu")
    assert checked.passed and len(checked.cases) == 3


def test_metadata_that_cannot_be_read_is_ignored():
    model = described(detector(), task="detect", names="{0: open('x')}", imgsz="[", args="3")
    assert job_of_model(ended(model, nms="auto").model).names == ()


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (passing(), {"frame": "1920x1080"}, "takes ORDER:WxH"),
        (passing(), {"frame": "yuv:8x8"}, "one of rgb, bgr, gray, nv12"),
        (passing(), {"frame": "rgb:0x8"}, "from 1 to 16384"),
        (passing(), {"frame": "nv12:9x8"}, "even sides"),
        (passing(), {"frame": "rgb:8x8,pad=0"}, "has the settings"),
        (passing(), {"frame": "rgb:8x8,fill=0"}, "fill applies only to letterbox"),
        (passing(), {"frame": "rgb:8x8,fit=crop,crop=2"}, "crop must be a number"),
        (passing(), {"frame": "other=rgb:8x8"}, "the model has 'image'"),
        (passing(), {"std": 0}, "positive"),
        (passing(), {"mean": (1, 2)}, "for all 3 channels"),
        (passing(dtype=np.uint8), {"mean": 1}, "leave out --mean"),
        (passing((1, 4, 8, 8)), {}, "1 or 3 channels"),
        (passing((1, 3, "h", "w")), {}, "--opt-shapes image:1x3x640x640"),
        (
            passing((1, 3, "h", "w")),
            {"min_shapes": {"image": (1, 3, 8, 8)}, "max_shapes": {"image": (1, 3, 9, 9)}},
            "only the batch",
        ),
        (stereo(), {}, "name each"),
        (ended(passing()).model, {}, "takes frames already"),
        (segmenter(), {"frame": "rgb:8x8,fit=crop,maps=labels"}, "does not cover"),
        (detector(), {"frame": "rgb:8x8,maps=values"}, "proportions"),
        (detector("obb"), {"frame": "rgb:8x8,fit=stretch", "nms": "auto"}, "no rectangle"),
        (detector("pose"), {"nms": "auto,keypoints=4"}, "2 or 3"),
    ],
)
def test_refusals(model, options, message):
    with pytest.raises(onnx_patch.ModelError, match=message):
        ended(model, **options)


@pytest.mark.parametrize("colours", [{"mean": 0.5}, {"std": 2}, {"bgr": True}], ids=str)
def test_a_file_that_takes_frames_has_its_colours_built_in(colours):
    model = ended(passing()).model
    for file in (model, onnx_patch.lower(model)):
        with pytest.raises(onnx_patch.ModelError, match="takes frames already"):
            on_cpu(file, {"frame": scene(8, 8)[None]}, **colours)


def test_nms_with_no_plugins_is_not_blamed_on_the_export():
    target = Target(Options("none", nms="auto"), Release((1, 7), is_rtx=True))
    (obstacle,) = pipeline.run(finder(), target).report.obstacles
    assert obstacle.op_type == "NonMaxSuppression" and "--plugins none" in obstacle.advice
