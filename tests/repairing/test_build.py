"""What `build` writes and says. The CPU path stands in for the engine."""

import subprocess
import sys

import onnx
import pytest

from onnx_patch import ModelError
from tests.repairing import faulty
from tests.repairing.faulty import network, plant
from tests.support.cli import run_cli
from trtgraft import CudaError
from trtgraft.comparing import reference


@pytest.fixture
def tensorrt(monkeypatch):
    return faulty.stand_in(monkeypatch)


@pytest.fixture
def build(tensorrt, tmp_path):
    onnx.save(network(), tmp_path / "model.onnx")
    (engine := tmp_path / "model.engine").write_bytes(b"earlier")

    def run(*flags):
        return run_cli("build", tmp_path / "model.onnx", "-o", engine, *flags), engine.read_bytes()

    return run


def test_a_right_engine_is_said_to_agree(build):
    outcome, engine = build("--check", "require")
    assert (outcome.status, engine) == (0, b"()") and "agrees with ONNX Runtime" in outcome.stdout


def test_the_repaired_engine_is_written_with_its_flags(build, monkeypatch, tmp_path):
    plant(monkeypatch, faulty.miscompiles("head0_bias", "turn0"))
    outcome, engine = build("--report", page := tmp_path / "report.html")
    assert (outcome.status, engine) == (0, b"('head0_bias_out',)")
    assert "--barrier head0_bias_out" in outcome.stdout
    assert "at most 1800 s" in outcome.stderr and "Build 2" in outcome.stderr
    assert "--barrier head0_bias_out" in page.read_text() and "fused region" in page.read_text()


def test_warn_writes_a_wrong_engine_and_says_so(build, monkeypatch):
    plant(monkeypatch, faulty.always_wrong("act2"))
    outcome, engine = build("--json")
    assert outcome.status == 0 and engine != b"earlier"
    assert "differs from ONNX Runtime" in outcome.stderr
    assert outcome.json()["check"]["culprit"]["node"] == "act2"


def test_require_leaves_the_earlier_file(build, monkeypatch):
    plant(monkeypatch, faulty.always_wrong("act2"))
    outcome, engine = build("--check", "require", "--repair-seconds", "0")
    assert (outcome.status, engine) == (1, b"earlier") and "No engine was written" in outcome.stderr


def test_what_could_not_be_checked_is_said(build, tensorrt, monkeypatch):
    assert "checked" not in build("--check", "off")[0].stderr
    tensorrt.can_run = lambda: "there is no GPU"
    assert build("--check", "require")[0].status == 1
    outcome, engine = build()
    assert (outcome.status, engine) == (0, b"()")
    assert "not checked: there is no GPU" in outcome.stderr


def test_an_engine_that_does_not_open_here_is_still_written(build, monkeypatch, tmp_path):
    def refuse(*arguments):
        raise CudaError("out of memory")

    monkeypatch.setattr(faulty.OnTheCpu, "open", refuse)
    outcome, engine = build("--report", tmp_path / "page.html")
    assert (outcome.status, engine) == (0, b"()")
    assert "not checked: out of memory" in outcome.stderr
    assert "page.html is not written" in outcome.stderr


def test_a_model_with_no_reference_is_still_built(build, monkeypatch):
    def refuse(model):
        raise ModelError("it cannot be lowered")
        yield

    monkeypatch.setattr(reference, "adaptations", refuse)
    outcome, engine = build()
    assert (outcome.status, engine) == (0, b"()")
    assert "not checked" in outcome.stderr and "cannot be lowered" in outcome.stderr


def test_the_report_may_not_be_the_engine(build, tmp_path):
    outcome, engine = build("--report", tmp_path / "model.engine")
    assert (outcome.status, engine) == (2, b"earlier")


def test_a_failed_build_does_not_wait_for_the_reference():
    """The reference's loop would take hours, and Python waits for its thread at exit."""
    script = """
import numpy as np, pytest
from onnx import TensorProto, helper
import trtgraft
from tests.support.onnx_models import make_model
from trtgraft.searching import door, search
from tests.runtime.test_preparation import VERSIONS

info = lambda name, kind: helper.make_tensor_value_info(name, kind, None)
ends = [info("go", TensorProto.BOOL), info("v", TensorProto.FLOAT)]
steps = [helper.make_node("Sin", ["v"], ["w"]), helper.make_node("Identity", ["go"], ["on"])]
results = [info("on", TensorProto.BOOL), info("w", TensorProto.FLOAT)]
body = helper.make_graph(steps, "body", [info("i", TensorProto.INT64), *ends], results)
loop = helper.make_node("Loop", ["trips", "", "x"], ["y"], body=body)
model = make_model([loop], {"x": [4]}, constants={"trips": np.int64(10**12)})

def fail(*arguments):
    import time
    time.sleep(1)
    raise trtgraft.BuildError("no engine")

type(VERSIONS["10.8"]).can_run = lambda self: None
door.building_tensorrt, search.build_plan = lambda: VERSIONS["10.8"], fail
with pytest.raises(trtgraft.BuildError):
    trtgraft.build(model, "/dev/null")
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=300)
