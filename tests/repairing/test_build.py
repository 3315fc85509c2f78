"""What `build` writes and says. The CPU path stands in for the engine."""

import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from onnx.helper import make_node

from onnx_patch import ModelError
from tests.repairing import faulty
from tests.repairing.faulty import network, plant
from tests.runtime.test_preparation import VERSIONS
from tests.support.cli import run_cli
from tests.support.onnx_models import make_model, noise
from trtgraft import CheckError, CudaError
from trtgraft.api import session
from trtgraft.comparing import reference
from trtgraft.comparing.reference import Expectation
from trtgraft.errors import RunError
from trtgraft.searching import door, search
from trtgraft.serving import engine_cache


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
    outcome, engine = build("--json", "--check", "warn")
    assert outcome.status == 0 and engine != b"earlier"
    assert "differs from ONNX Runtime" in outcome.stderr
    assert outcome.json()["check"]["culprit"]["node"] == "act2"


def test_require_leaves_the_earlier_file(build, monkeypatch):
    plant(monkeypatch, faulty.always_wrong("act2"))
    outcome, engine = build("--check", "require", "--repair-seconds", "0")
    assert (outcome.status, engine) == (1, b"earlier") and "No engine was written" in outcome.stderr


def test_by_default_a_wrong_engine_is_set_aside(build, monkeypatch, tmp_path):
    plant(monkeypatch, faulty.always_wrong("act2"))
    outcome, engine = build()
    assert (outcome.status, engine) == (1, b"earlier")
    assert (tmp_path / "model.engine.rejected").read_bytes() == b"()"
    assert all(text in outcome.stderr for text in ("'act2'", "Try --", "model.engine.rejected"))


@pytest.mark.parametrize(("check", "status"), [("auto", 3), ("require", 1), ("warn", 0)])
def test_an_inconclusive_engine(check, status, build, tmp_path):
    onnx.save(make_model([make_node("Sqrt", ["x"], ["y"])], {"x": (64,)}), tmp_path / "model.onnx")
    outcome, engine = build("--check", check)
    assert (outcome.status, engine == b"earlier") == (status, status > 0)
    assert "--inputs" in outcome.stderr
    assert (tmp_path / "model.engine.rejected").exists() == (check == "auto")


@pytest.fixture
def builds_only(tensorrt, monkeypatch):
    """A TensorRT that builds engines and cannot run them, as RTX does with no GPU."""
    monkeypatch.setattr(type(VERSIONS["11.0"]), "can_run", lambda self: "there is no GPU")
    monkeypatch.setattr(door, "building_tensorrt", lambda: VERSIONS["11.0"])
    monkeypatch.setattr(door, "Search", search.Search)
    monkeypatch.setattr(search, "build_plan", lambda *arguments: b"plan")


@pytest.mark.parametrize("flags", [[], ["--fp16"], ["--bf16"]])
def test_where_no_engine_runs_the_graph_is_checked(flags, build, builds_only):
    assert "checked" not in build("--check", "off")[0].stderr
    assert build("--check", "require")[0].status == 1
    outcome, engine = build("--json", *flags)
    assert (outcome.status, engine) == (0, b"plan")
    assert "not checked: there is no GPU" in outcome.stderr
    assert outcome.json()["check"] is None and outcome.json()["cpu_check"]["passed"]


def test_and_a_wrong_rewrite_is_repaired_or_refused(build, builds_only, monkeypatch):
    plant(monkeypatch, faulty.wrong_plugin("up1"))
    flags = ("--plugins", "all", "--no-fuse")
    outcome, engine = build(*flags, "--repair-seconds", "0")
    assert (outcome.status, engine) == (1, b"earlier")
    outcome, engine = build(*flags)
    assert (outcome.status, engine) == (0, b"plan") and "--keep up1" in outcome.stdout


def test_a_session_refuses_a_wrong_engine_unless_told(tensorrt, monkeypatch):
    monkeypatch.setattr(session, "runnable_tensorrt", lambda: tensorrt)
    monkeypatch.setattr(session, "Engine", lambda plan, *rest: 1 / 0)
    plant(monkeypatch, faulty.always_wrong("act2"))
    with pytest.raises(CheckError, match="differs from ONNX Runtime"):
        session.Session(network(), repair_seconds=0)
    with pytest.raises(ZeroDivisionError):
        session.Session(network(), check="off")


@pytest.fixture
def serve(tensorrt, monkeypatch, tmp_path):
    """Opens the model as the server does, and gives how many engines that has built so far."""
    builds, find = [], engine_cache.find_engine
    gpu = SimpleNamespace(name="GPU", compute_capability=(9, 0))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(engine_cache, "runnable_tensorrt", lambda: "TensorRT")
    monkeypatch.setattr(engine_cache.cuda, "device_info", lambda: gpu)
    monkeypatch.setattr(engine_cache, "Session", lambda source: source)
    monkeypatch.setattr(
        engine_cache, "find_engine", lambda *given: builds.append(0) or find(*given)
    )
    onnx.save(network(), tmp_path / "model.onnx")

    def start(**options):
        engine_cache.open_cached(tmp_path / "model.onnx", {"repair_seconds": 0, **options})
        return len(builds)

    return start


def test_the_server_refuses_a_wrong_engine_and_remembers_that(serve, monkeypatch):
    plant(monkeypatch, faulty.always_wrong("act2"))
    for _ in range(2):
        with pytest.raises(CheckError, match=r"differs.*is not served"):
            serve()
    assert serve(check="warn") == 1
    assert serve(check="off") == 2


def test_the_server_builds_anew_only_for_other_inputs(serve, tmp_path):
    assert (serve(), serve()) == (1, 1)
    for seed in range(2):
        np.savez(tmp_path / "in.npz", x=noise(1, 16, 8, seed=seed))
        assert (
            serve(inputs=[tmp_path / "in.npz"]) == serve(inputs=[tmp_path / "in.npz"]) == 2 + seed
        )


def test_the_server_caches_an_unchecked_engine(serve, monkeypatch):
    monkeypatch.setattr(reference, "adaptations", lambda model: iter(()))
    assert (serve(), serve()) == (1, 1)
    with pytest.raises(CheckError, match="not checked"):
        serve(check="require")


def test_an_engine_that_does_not_open_here_is_still_written(build, monkeypatch, tmp_path):
    def refuse(*arguments):
        raise CudaError("out of memory")

    monkeypatch.setattr(faulty.OnTheCpu, "open", refuse)
    outcome, engine = build("--report", tmp_path / "page.html")
    assert (outcome.status, engine) == (0, b"()")
    assert "not checked: out of memory" in outcome.stderr
    assert "page.html is not written" in outcome.stderr


@pytest.mark.parametrize(("flags", "status"), [((), 1), (("--check", "warn"), 0)])
def test_an_engine_that_cannot_run_counts_as_wrong(build, monkeypatch, flags, status):
    def refuse(*arguments):
        raise RunError("a reshape changes the volume")

    monkeypatch.setattr(Expectation, "check", refuse)
    outcome, engine = build(*flags)
    assert (outcome.status, engine == b"()") == (status, not status)
    assert "fails on inputs that the model takes" in " ".join(outcome.stderr.split())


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
