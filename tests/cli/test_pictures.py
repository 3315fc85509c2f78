"""`run` on a folder of pictures, and sessions on frames."""

import argparse
import json

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

import trtgraft
from tests.cli.models import saved
from tests.support.cli import run_cli
from tests.support.colour_finder import BLUE_BOX, FRAME, NAMES, RED_BOX, finder, scene
from tests.support.pictures import encoded, png

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.engine)]
QUICK = {"cpu": {}, "cuda": {"optimization_level": 0}}


@pytest.fixture
def photos(folder):
    (path := folder / "photos").mkdir()
    (path / "a both.png").write_bytes(encoded(scene()))
    (path / "b cut.jpg").write_bytes(encoded(scene(), "JPEG")[:400])
    (path / "c none.bmp").write_bytes(encoded(scene(False, False), "BMP"))
    (path / "d large.png").write_bytes(png(300, 10, 8))
    (path / "notes.txt").write_text("not a picture")
    return path


def run(folder, model, *flags):
    outcome = run_cli("run", saved(model, folder), "--device=cpu", "-o", folder / "found", *flags)
    assert outcome.status == 0, outcome.stderr
    lines = (folder / "found" / "results.jsonl").read_text().splitlines()
    return outcome, list(map(json.loads, lines))


def test_a_folder_gives_a_line_for_each_picture(folder, photos):
    flags = f"--frame={FRAME}", "--nms=auto", "--inputs", photos, "--draw"
    outcome, (both, cut, none, large) = run(folder, finder(masks=True), *flags)
    assert [each["name"] for each in both["detections"]] == NAMES
    assert_allclose([each["box"] for each in both["detections"]], [RED_BOX, BLUE_BOX])
    assert (both["width"], both["height"], none["detections"]) == (256, 128, [])
    assert "Cannot read the picture b cut.jpg" in cut["error"] and "b cut.jpg" in outcome.stderr
    assert "at most 256, not 300x10" in large["error"]
    assert "2 of 4 pictures" in " ".join(outcome.stdout.split())

    counts = both["detections"][1]["mask"]["counts"]
    mask = np.repeat(np.arange(len(counts)) % 2, counts).reshape(256, 128).T
    assert np.mean(mask != (scene(red=False)[..., 2] > 0)) < 0.005

    drawn = np.asarray(Image.open(folder / "found" / "a both.png"))
    assert drawn[127, 200:250].all() and not drawn[100:, :60].any()
    assert not np.asarray(Image.open(folder / "found" / "c none.bmp.png")).any()


def test_a_classifier_gives_its_top_classes(folder, photos):
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["" : 17]> m (float[1, 3, 8, 8] x) => (float[1, 3] y) {
            y = ReduceMean<axes = [2, 3], keepdims = 0>(x)
        }""")
    _, (both, _, _, _) = run(folder, model, "--inputs", photos, "--draw")
    assert [each["class"] for each in both["top"]] == [0, 2, 1]
    assert both["top"][0]["score"] == pytest.approx(1 / 8, abs=0.01)


def test_one_picture_gets_a_folder_too(folder, photos):
    flags = f"--frame={FRAME}", "--nms=auto", "--inputs", photos / "a both.png"
    _, (both,) = run(folder, finder(), *flags)
    assert [each["name"] for each in both["detections"]] == NAMES


def test_results_never_overwrite_the_pictures(folder, photos):
    outcome = run_cli("run", saved(finder(), folder), "--inputs", photos, "-o", photos, "--draw")
    assert outcome.status == 2 and "holds the pictures" in " ".join(outcome.stderr.split())


@pytest.mark.parametrize("device", DEVICES)
def test_only_the_masks_that_were_found_come_back(device):
    scenes = [scene(), scene(False, False), scene(blue=False), scene(), scene().swapaxes(0, 1)]
    with trtgraft.Session(
        finder(True), device, frame=FRAME, nms="auto", **QUICK[device]
    ) as session:
        results = list(session.stream(each[None, ..., ::-1] for each in scenes))
    for pixels, found, count in zip(scenes, results, (2, 0, 1, 2, 2), strict=True):
        masks = trtgraft.unpack_masks(found["det_masks"], pixels.shape[1])
        assert masks.shape == (1, count, *pixels.shape[:2])
        assert np.mean(masks[0].any(0) != pixels.any(-1)) < 0.01


@pytest.mark.parametrize(
    "frame", ["rgb:256x128", "nv12:256x128", "nv12:256x128,matrix=bt709,range=full"]
)
def test_a_picture_becomes_a_frame_of_any_order(folder, photos, frame):
    _, (both, *_) = run(folder, finder(), f"--frame={frame}", "--nms=auto", "--inputs", photos)
    assert_array_equal([each["class"] for each in both["detections"]], [0, 1])
    assert_allclose([each["score"] for each in both["detections"]], [1, 0.75], atol=0.01)


@pytest.mark.parametrize(
    ("order", "shape", "cause"),
    [
        ("bgr", (1, 257, 10, 3), "longer side is at most 256, not 10x257"),
        ("bgr", (1, 16, 16, 4), r"bgr frames as \[N, H, W, 3\]"),
        ("bgr", (1, 3, 16, 16), r"bgr frames as \[N, H, W, 3\]"),
        ("nv12", (1, 24, 15), "H and W even"),
        ("nv12", (1, 23, 16), "H and W even"),
        ("nv12", (1, 387, 16), "longer side is at most 256, not 16x258"),
    ],
)
def test_a_frame_that_does_not_fit_is_refused(order, shape, cause):
    with (
        trtgraft.Session(finder(), "cpu", frame=f"{order}:256x128") as session,
        pytest.raises(trtgraft.InputError, match=cause),
    ):
        session.run({"frame": np.zeros(shape, np.uint8)})


@pytest.mark.parametrize("device", DEVICES)
def test_the_sample_reads_a_video(folder, capsys, device):
    cv2 = pytest.importorskip("cv2")
    from samples import video

    path = str(folder / "clip.avi")
    writer = cv2.VideoWriter(path, cv2.VideoWriter.fourcc(*"MJPG"), 25, (256, 128))
    for pixels in (scene(False, False), scene(red=False)):
        writer.write(np.ascontiguousarray(pixels[..., ::-1]))
    writer.release()
    command = ("patch",) if device == "cpu" else ("build", "--optimization-level=0")
    engine = folder / ("patched.onnx" if device == "cpu" else "finder.engine")
    flags = "-o", engine, "--frame", FRAME, "--nms", "auto"
    assert run_cli(*command, saved(finder(), folder), *flags).status == 0
    video.watch(argparse.Namespace(engine=engine, video=path, device=device))
    (line,) = capsys.readouterr().out.splitlines()
    assert line.startswith(f"1 {NAMES[1]} 0.7") and line.endswith("192.0 64.0 256.0 128.0")


@pytest.mark.parametrize("output", ["found.npz", "found"])
def test_a_patched_files_colours_cannot_be_given_again(folder, photos, output):
    path = folder / "framed.onnx"
    assert run_cli("patch", saved(finder(), folder), f"--frame={FRAME}", "-o", path).status == 0
    inputs = photos if output == "found" else photos / "a both.png"
    outcome = run_cli(
        "run", path, "--device=cpu", "--bgr", "--inputs", inputs, "-o", folder / output
    )
    assert outcome.status == 2 and "takes frames already" in outcome.stderr
