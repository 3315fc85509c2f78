"""The whole-model benchmark's stages, and what it says when an engine is missing or wrong."""

import functools
import json
import os
import shutil
import time

import numpy as np
import onnx
import onnxruntime
import pytest

import trtgraft
from benchmarks.models import main
from benchmarks.whole_models import engines, figures
from benchmarks.whole_models.jobs import Job, run_chains
from benchmarks.whole_models.records import Entry
from tests.models.shrunken import shrunken

TIMED = {
    "tensorrt": "host",
    "gpu": "card",
    "timed_at": 1,
    "build_seconds": 1,
    "device_memory": 2**20,
    "layers": [["first", 0.5], ["second", 0.5]],
    "error": 0.001,
    "comparison": {"outcome": "passed"},
}


def write_pid(path):
    with path.open("a") as file:
        print(os.getpid(), file=file)


def record(results, model, variant, **facts):
    Entry(model, variant, results, results).start(**{"shape": [1], "level": 1, **facts})


def cells(*folders):
    header, _, row, *_ = figures.table(figures.load(folders)).splitlines()
    return dict(zip(*(map(str.strip, line.split("|")) for line in (header, row)), strict=True))


@pytest.fixture
def stage(tmp_path):
    """Runs a stage in a folder that holds the shrunken flow network."""
    for file in shrunken("flow").parent.glob("flow.*"):
        shutil.copy(file, tmp_path)
    common = ["--folder", str(tmp_path), "--models", "flow", "--level", "0"]
    return lambda name, *flags: main([name, *common, *flags])


def test_a_process_is_kept_until_it_crashes_and_that_costs_one_job(tmp_path):
    note = Job("note", functools.partial(write_pid, tmp_path / "pids"))
    crash = Job("crash", functools.partial(os._exit, 3), (tmp_path / "crashed").touch)
    assert not run_chains([[note], [note, crash, note]], workers=1, limit=None)
    first, second, third = (tmp_path / "pids").read_text().split()
    assert first == second != third
    assert (tmp_path / "crashed").exists()


def test_a_hang_is_stopped(capsys):
    hang = Job("hang", functools.partial(time.sleep, 3600))
    assert not run_chains([[hang, hang]], 1, limit=0.1)
    first, second = capsys.readouterr().err.splitlines()
    assert "ran out of time" in first and "not started" in second


def test_error_is_the_worst_output_and_nan_never_agrees():
    expected = {"labels": np.arange(4), "scores": np.float32([3, 4])}
    assert engines.error({**expected, "labels": np.array([0, 1, 2, 2])}, expected) == 0.25
    assert engines.error({**expected, "scores": np.float32([3, 5])}, expected) == 0.2
    assert np.isnan(engines.error({**expected, "scores": np.float32([3, np.nan])}, expected))


def test_a_row_holds_both_engines_and_the_floor(tmp_path):
    wrong = {"error": 0.86, "comparison": {"outcome": "failed"}}
    record(tmp_path, "raft", "none", **TIMED | wrong, milliseconds=3.0)
    record(tmp_path, "raft", "auto", **TIMED, milliseconds=1.2, repairs=[{"option": "fp32"}])
    record(tmp_path, "raft", "floor", **TIMED, milliseconds=1.0)
    row = cells(tmp_path)
    assert (row["Speed-up"], row["Floor"], row["Layers"]) == ("2.50x", "1.000", "2 / 2")
    assert (row["Error"], row["`compare`"]) == ("86.00% / 0.10%", "**failed** / passed, repaired")

    pytest.importorskip("matplotlib")
    figures.chart(figures.load([tmp_path]), tmp_path / "images" / "chart.svg")
    assert "2.50x" in (tmp_path / "images" / "chart.svg").read_text()


@pytest.mark.parametrize(
    ("later", "latency", "speed_up"),
    [
        ({}, "1.500", "2.00x"),
        ({"failure": "refused"}, "**no engine**", ""),
        (TIMED | {"milliseconds": 1.0, "timed_at": 2}, "1.000", "3.00x (apart)"),
        (TIMED | {"milliseconds": 1.0, "gpu": "another"}, "1.000", ""),
        (TIMED | {"milliseconds": 1.0, "level": 3}, "1.000", ""),
    ],
)
def test_a_later_run_wins_unless_it_was_cut_off(tmp_path, later, latency, speed_up):
    record(tmp_path / "old", "raft", "none", **TIMED, milliseconds=3.0)
    record(tmp_path / "old", "raft", "auto", **TIMED, milliseconds=1.5)
    record(tmp_path / "new", "raft", "auto", **later)
    row = cells(tmp_path / "old", tmp_path / "new")
    assert (row["trtgraft"], row["Speed-up"]) == (latency, speed_up)


def test_engines_that_no_build_checked_are_judged(stage, tmp_path, monkeypatch):
    """Models on the CPU stand in for the engines, and the baseline swaps the frames."""
    entries = [Entry("flow", variant, tmp_path, tmp_path) for variant in ("none", "auto")]
    for entry in entries:
        record(tmp_path, "flow", entry.variant, build_seconds=1, comparison=None)
        model = onnx.load(entry.source)
        if entry.variant == "none":
            for node in model.graph.node:
                node.input[:] = [{"x0": "x1", "x1": "x0"}.get(name, name) for name in node.input]
        entry.engine.write_bytes(model.SerializeToString())
    session = trtgraft.Session
    monkeypatch.setattr(trtgraft, "Session", lambda path: session(onnx.load(path), "cpu"))
    engines.compare(entries)
    assert cells(tmp_path)["`compare`"] == "**failed** / passed"


def test_rafts_reference_for_large_frames_is_what_its_file_computes(tmp_path):
    from benchmarks.whole_models.large_raft import export

    export(tmp_path / "raft.onnx", ["a", "b"], (1, 3, 152, 184), small=True)
    session = onnxruntime.InferenceSession(tmp_path / "raft.onnx")
    (flow,) = session.run(None, dict(np.load(tmp_path / "raft.npz")))
    assert engines.error({"flow": flow}, np.load(tmp_path / "raft.expected.npz")) < 1e-4


@pytest.mark.rtx
def test_a_build_resumes_and_a_refusal_is_reported(stage, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("TRTGRAFT_HOST", "rtx")
    assert stage("build", "--variants", "auto", "--unchecked") == 0
    rules = json.loads((tmp_path / "results/flow.auto.json").read_text())["rules"]
    assert rules["cost_volume"] == 2

    model = onnx.load(tmp_path / "flow.onnx")
    model.graph.node[-1].op_type = "Unheard"
    onnx.save(model, tmp_path / "flow.onnx")
    assert stage("build", "--unchecked") == 1
    assert stage("report") == 0
    report = capsys.readouterr().out
    assert "| **no engine** | not timed |" in report and "Unheard" in report


@pytest.mark.engine
@pytest.mark.slow
def test_every_stage_on_a_gpu(stage, tmp_path):
    assert [stage(name) for name in ("build", "time")] == [0, 0]
    row = cells(tmp_path / "results")
    assert row["Speed-up"].endswith("x") and row["`compare`"] == "passed / passed"
    assert all(float(error.strip(" %")) < 1 for error in row["Error"].split("/"))
