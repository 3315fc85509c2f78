"""The commands on a real engine."""

import numpy as np
import onnx
import pytest

from tests.cli.models import DYNAMIC, PROFILE, pyramid, saved
from tests.cli.test_compare import Page
from tests.support.cli import run_cli
from tests.support.onnx_models import noise, run_onnxruntime

pytestmark = pytest.mark.engine

QUICKLY = ("--optimization-level", "0")


def succeed(*arguments):
    outcome = run_cli(*arguments)
    assert outcome.status == 0, outcome.stdout + outcome.stderr
    return outcome


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """A dynamic model and its fp16 engine."""
    folder = tmp_path_factory.mktemp("moteur é")
    model, engine = saved(pyramid(DYNAMIC), folder), folder / "model.engine"
    flags = ("--fp16", "--plugins=all", "--timing-cache", folder / "timings", "--json")
    result = succeed("build", model, "-o", engine, *PROFILE, *QUICKLY, *flags).json()
    assert result["report"]["replaced"] == 2
    return model, engine


def test_doctor():
    result = succeed("doctor", "--json").json()
    states = {finding["part"]: finding["state"] for finding in result["findings"]}
    assert states["Kernels"] == states["Running engines"] == "ok"


def test_an_engine_alone_tells_its_precision_and_shapes(built):
    model, engine = built
    result = succeed("compare", model, "--engine", engine, "--json").json()
    assert (result["tolerance"], result["subject"]) == ("fp16", "The engine")
    assert result["cases"][2]["shapes"] == {"x": [2, 4, 20, 21]}


def test_an_engine_of_another_model_fails(built, folder):
    other = saved(pyramid(DYNAMIC, coordinates="align_corners"), folder)
    outcome = run_cli("compare", other, "--engine", built[1], *QUICKLY)
    assert outcome.status == 1, outcome.stderr
    assert "built from another model" in outcome.stdout


@pytest.mark.parametrize(
    ("flags", "tolerance"), [([], "tf32"), (["--no-tf32"], "fp32"), (["--fp16"], "fp16")]
)
def test_label_maps_agree(flags, tolerance, folder):
    model = saved(pyramid((2, 4, 64, 64), labels=True), folder)
    result = succeed("compare", model, "--plugins=all", *flags, *QUICKLY, "--json").json()
    assert result["tolerance"] == tolerance


def test_the_culprit_and_the_page(model, folder, spoil):
    spoil("coordinate_transformation_mode", "align_corners")
    flags = ("--plugins=all", "--fp16", "--report", folder / "page.html", "--json")
    outcome = run_cli("compare", model, *flags, *QUICKLY)
    assert outcome.status == 1, outcome.stderr
    assert outcome.json()["culprit"]["node"] == "up", outcome.stdout
    assert Page(folder / "page.html").text.count("layers, each timed apart") == 2


def test_run(built, folder, inputs):
    succeed("run", built[1], "--inputs", inputs, "-o", folder / "out.npz")
    (expected,) = run_onnxruntime(onnx.load(built[0]), dict(np.load(inputs)))
    np.testing.assert_allclose(np.load(folder / "out.npz")["y"], expected, atol=2e-2)

    np.savez(inputs, x=noise(1, 4, 64, 64))
    outcome = run_cli("run", built[1], "--inputs", inputs, "-o", folder / "out.npz")
    assert outcome.status == 2
    assert "outside the profile" in outcome.stderr


@pytest.mark.parametrize("damage", ["cut short", "another version"])
def test_an_engine_that_does_not_open(damage, built, folder):
    plan = built[1].read_bytes()
    # The ninth byte is the version of the format.
    spoilt = plan[: len(plan) // 2] if damage == "cut short" else plan[:8] + b"\x63" + plan[9:]
    (folder / "bad.engine").write_bytes(spoilt)
    outcome = run_cli("bench", folder / "bad.engine")
    assert outcome.status == 2
    assert "build it again" in outcome.stderr


def test_bench(built, model):
    result = succeed("bench", model, "--plugins=all", "--seconds=0.05", *QUICKLY, "--json").json()
    alone, ours = result["engines"]["TensorRT alone"], result["engines"]["trtgraft"]
    assert 0 < ours["low"] <= ours["median"] <= ours["high"]
    assert result["speedup"] == alone["median"] / ours["median"]
    assert "x:1x4x12x16 on the" in succeed("bench", built[1], "--seconds=0.05").stdout


def test_tune_writes_an_engine_that_is_right(model, folder):
    engine = folder / "tuned.engine"
    trials = succeed("build", model, "-o", engine, "--tune", *QUICKLY, "--json").json()["trials"]
    assert trials[0]["name"] == "TensorRT alone"
    assert len(trials) >= 3
    assert all(trial["milliseconds"] > 0 for trial in trials)
    assert sum(trial["chosen"] for trial in trials) == 1
    succeed("compare", model, "--engine", engine)


def test_tune_rejects_wrong_values_however_fast(model, folder, spoil):
    spoil("mode", "nearest")
    engine = folder / "tuned.engine"
    outcome = succeed("build", model, "-o", engine, "--tune", *QUICKLY)
    assert "differs from ONNX Runtime" in outcome.stdout
    assert b"GraftResize" not in engine.read_bytes()


@pytest.mark.slow
def test_demo(folder):
    outcome = succeed("demo")
    assert "The engine agrees with ONNX Runtime" in outcome.stdout
    assert "the speed of TensorRT alone" in outcome.stdout
