import os
import re
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx.helper import make_node

import trtgraft
from tests.cli.models import DYNAMIC, pyramid, run_process, saved
from tests.support.cli import run_cli
from tests.support.onnx_models import make_model, noise, op_types, run_onnxruntime
from trtgraft import cuda
from trtgraft.cli.app import app
from trtgraft.cli.spellings import rewrite

COMMANDS = [command.callback.__name__ for command in app.registered_commands]


def test_help_loads_nothing_heavy():
    script = "import sys, trtgraft.cli.app; print(*{name.split('.')[0] for name in sys.modules})"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"numpy", "onnx", "onnxruntime", "polygraphy", "aiohttp", "torch"} & set(loaded)


@pytest.mark.parametrize("command", COMMANDS)
def test_the_manual_names_every_flag(command, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    docs = Path(__file__).parents[2] / "docs"
    pages = ["cli.md", *(["serving.md", "hosts.md"] if command in ("serve", "triton") else [])]
    manual = "".join((docs / page).read_text() for page in pages)
    outcome = run_cli(command, "--help")
    assert outcome.status == 0
    flags = set(re.findall(r"--[a-z][a-z0-9-]+", outcome.stdout))
    assert "--help" in flags and "<bool>" not in outcome.stdout
    assert {flag for flag in flags if flag not in manual} == set()


def test_version():
    assert run_cli("--version").stdout == f"trtgraft {trtgraft.__version__}\n"


def test_paths():
    both = [str(trtgraft.library_path()), str(trtgraft.autoload_library_path())]
    assert run_cli("paths").stdout.splitlines() == both
    assert run_cli("paths", "--autoload").stdout == f"{both[1]}\n"
    assert Path(run_cli("paths", "--polygraphy", "--json").json()["polygraphy"]).is_dir()


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("--onnx=m.onnx --saveEngine=e --noTF32", "m.onnx --output=e --no-tf32"),
        ("--minShapes=a:1x2 --maxShapes a:3x2", "--min-shapes=a:1x2 --max-shapes a:3x2"),
        ("--trt-opt-shapes a:[1,2] b:[3] m.onnx", "--opt-shapes a:[1,2] --opt-shapes b:[3] m.onnx"),
        ("-- --noTF32", "-- --noTF32"),
    ],
)
def test_other_tools_spellings(theirs, ours):
    assert rewrite(theirs.split()) == ours.split()


def test_patch_reports_and_lower_undoes_it(model, folder):
    patched, lowered = folder / "patché.onnx", folder / "standard.onnx"
    outcome = run_cli(
        "patch", model, "-o", patched, "--plugins", "all", "--keep", "mirror", "--json"
    )
    assert (outcome.status, outcome.stderr) == (0, "")
    fates = {entry["node"]: entry["plugin"] for entry in outcome.json()["entries"]}
    assert fates == {"mirror": None, "up": "GraftResize"}
    assert "GraftResize" in op_types(onnx.load(patched))

    assert run_cli("lower", patched, "-o", lowered).status == 0
    feeds = {"x": noise(1, 4, 12, 16)}
    expected = run_onnxruntime(pyramid(), feeds)
    np.testing.assert_allclose(run_onnxruntime(onnx.load(lowered), feeds), expected, atol=1e-6)


def test_names_from_the_model_are_shown_and_not_obeyed(folder):
    path = saved(pyramid(name="[/bold]\x1b[2J"), folder)
    outcome = run_cli("patch", path, "-o", folder / "out.onnx", "--plugins", "all")
    assert r"[/bold]\x1b[2J" in outcome.stdout
    assert "Replaced 2 of 2" in outcome.stdout


def test_a_misspelt_keep_is_pointed_out(model, folder):
    outcome = run_cli("patch", model, "-o", folder / "out.onnx", "--keep", "upp", "--keep", "pad")
    assert outcome.stderr.count("warning") == 1
    assert "--keep upp" in outcome.stderr


def test_run_takes_its_shapes_from_the_inputs(folder, inputs):
    path, output = saved(pyramid(DYNAMIC), folder), folder / "sortie.npz"
    outcome = run_cli(
        "run", path, "--inputs", inputs, "-o", output, "--device=cpu", "--plugins=all"
    )
    assert outcome.status == 0
    (expected,) = run_onnxruntime(pyramid(), dict(np.load(inputs)))
    np.testing.assert_allclose(np.load(output)["y"], expected, atol=1e-5)


def test_run_reads_bfloat16_as_numpy_saves_it(folder):
    x = noise(2, 3).astype(ml_dtypes.bfloat16)
    node = make_node("Pad", ["x", "pads"], ["y"], mode="edge")
    path = saved(make_model([node], {"x": x}, {"y": x.dtype}, {"pads": [0, 1, 0, 1]}), folder)
    np.savez(folder / "in.npz", x=x)
    files = ("--inputs", folder / "in.npz", "-o", folder / "out.npz")
    assert run_cli("run", path, *files, "--device=cpu", "--plugins=all").status == 0
    expected = np.pad(x.astype(np.float32), [(0, 0), (1, 1)], "edge")
    np.testing.assert_array_equal(np.load(folder / "out.npz")["y"], expected)


def test_run_writes_outputs_of_any_name(folder, inputs):
    names = ["file", "allow_pickle", "/head/Conv:0"]
    nodes = [make_node("Neg", ["x"], [name]) for name in names]
    path = saved(make_model(nodes, {"x": DYNAMIC}, names), folder)
    assert (
        run_cli("run", path, "--inputs", inputs, "-o", folder / "out", "--device=cpu").status == 0
    )
    with np.load(folder / "out") as outputs:
        assert outputs.files == names
        np.testing.assert_array_equal(outputs[names[2]], -np.load(inputs)["x"])


@pytest.mark.rtx
def test_build_with_trtexec_flags(folder):
    path, engine = saved(pyramid(DYNAMIC), folder), folder / "moteur é.engine"
    done = run_process(
        *("build", f"--onnx={path}", f"--saveEngine={engine}", "--fp16", "--plugins=all"),
        *("--minShapes=x:1x4x8x8", "--optShapes=x:1x4x16x16", "--maxShapes=x:2x4x32x32"),
        *("--noTF32", "--builderOptimizationLevel=1"),
        env=os.environ | {"TRTGRAFT_HOST": "rtx"},
    )
    assert done.returncode == 0, done.stderr
    assert "Input x: 1x4x16x16, from 1x4x8x8 to 2x4x32x32" in done.stdout
    assert b"GraftResize" in engine.read_bytes()


@pytest.mark.rtx
@pytest.mark.slow
def test_demo_without_a_gpu_builds_and_says_that_it_did_not_run(folder):
    hidden = os.environ | {"TRTGRAFT_HOST": "rtx", "CUDA_VISIBLE_DEVICES": ""}
    done = run_process("demo", "-o", folder / "démo", env=hidden)
    assert done.returncode == 0, done.stderr
    assert "The CPU path agrees with ONNX Runtime" in done.stdout
    assert "The engine was built but not run" in done.stdout
    assert b"GraftResize" in (folder / "démo" / "demo.engine").read_bytes()


@pytest.mark.parametrize("command", [["bench"], ["build", "--tune", "-o", "never.engine"]])
def test_timing_needs_a_gpu(command, model, folder, monkeypatch):
    if cuda.is_available():
        pytest.skip("needs a machine without a GPU")
    monkeypatch.chdir(folder)
    outcome = run_cli(*command, model)
    assert (outcome.status, outcome.stdout) == (2, "")
    assert re.search("driver|No TensorRT", outcome.stderr)
