"""``trtgraft serve`` as a user starts and stops it."""

import json
import os
import shutil
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import pytest
from numpy.testing import assert_array_equal
from tritonclient.utils import InferenceServerException

import onnx_patch
from tests.serving.support import (
    PATIENCE_SECONDS,
    Endpoint,
    image,
    parse,
    serve_command,
    upsampled,
    upsampler,
    wait_until,
)
from tests.support.cli import run_cli
from trtgraft.building.options import BuildOptions
from trtgraft.serving.engine_cache import cache_key, code_digest


@pytest.fixture
def up(tmp_path: Path) -> Path:
    onnx.save(upsampler(), tmp_path / "up.onnx")
    return tmp_path / "up.onnx"


@pytest.fixture
def other(tmp_path: Path) -> Path:
    onnx.save(parse("(float[n, 3] z) => (float[n, 3] y) { y = Neg(z) }"), tmp_path / "öther 2.onnx")
    return tmp_path / "öther 2.onnx"


def test_several_models_each_with_its_own_profile_then_sigterm(up: Path, other: Path) -> None:
    shapes = ["--min-shapes", "x:1x2x1x1", "--max-shapes", "x:4x2x8x8"]
    with serve_command(up, other, "--device", "cpu", *shapes) as (server, process):
        x, z = image(), np.ones((9, 3), np.float32)
        assert_array_equal(server.infer({"x": x}).as_numpy("y"), upsampled(x))
        assert_array_equal(server.infer({"z": z}, "öther 2").as_numpy("y"), -z)
        assert server.request("/v2/models/up/config").json()["max_batch_size"] == 4
        with pytest.raises(InferenceServerException, match=r"\[400\] input 'x'.*\[4, 2, 8, 8\]"):
            server.infer({"x": image(height=9)})

        tensor = {"name": "x", "datatype": "FP32", "shape": x.shape, "data": x.tolist()}
        body = json.dumps({"inputs": [tensor]}).encode()
        with server.announced(len(body)) as accepted:
            server.await_pending(1)
            process.send_signal(signal.SIGTERM)
            wait_until(server.refuses_connections)
            accepted.send(body)
            answer = json.load(accepted.getresponse())
        assert answer["outputs"][0]["data"] == upsampled(x).ravel().tolist()
        assert process.wait(PATIENCE_SECONDS) == 0


def test_the_token_comes_from_the_environment_then_ctrl_c(other: Path) -> None:
    env = os.environ | {"TRTGRAFT_TOKEN": "s3cret\n"}
    with serve_command(other, "--device", "cpu", env=env) as (server, process):
        assert server.request("/v2").status == 401
        assert server.request("/v2", headers={"Authorization": "Bearer s3cret"}).status == 200
        process.send_signal(signal.SIGINT)
        assert process.wait(PATIENCE_SECONDS) == 0


def refusal(*arguments: object) -> str:
    outcome = run_cli("serve", "--device", "cpu", "--port", "0", *arguments)
    assert outcome.status == 2
    assert "Traceback" not in outcome.stderr
    return outcome.stderr


def test_what_stops_it_from_starting_is_named(up: Path, other: Path, tmp_path: Path) -> None:
    assert "absent.onnx" in refusal(tmp_path / "absent.onnx")
    assert "two models would be named 'up'" in refusal(up, up)
    assert "token is empty" in refusal(up, "--token", "")
    assert "'w', which is no model's input" in refusal(up, other, "--max-shapes", "w:1")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "cannot listen on" in refusal(up, "--port", taken.getsockname()[1])
    other.write_bytes(other.read_bytes()[:20])
    assert "truncated" in refusal(up, other)


def test_a_model_that_cannot_run_is_never_ready(tmp_path: Path) -> None:
    model = parse("(float[1, 3] x) => (float[1, 3] y) { y = acme.Unknown(x) }")
    model.opset_import.add(domain="acme", version=1)
    onnx.save(model, tmp_path / "odd.onnx")
    assert "Unknown" in refusal(tmp_path / "odd.onnx")


@pytest.mark.parametrize(
    "graph",
    [
        "(string[n] x) => (string[n] y) { y = Identity(x) }",
        "(float[3] x) => (float[3] y) { y = Neg(absent) }",
    ],
)
def test_the_model_at_fault_is_named(up: Path, tmp_path: Path, graph: str) -> None:
    onnx.save(parse(graph), tmp_path / "odd.onnx")
    assert "error: odd: tensor" in refusal(up, tmp_path / "odd.onnx")


def test_the_cache_key_follows_content_options_and_machine(tmp_path: Path) -> None:
    def key(weight: float = 1, name: str = "a", machine: str = "A", **options: object) -> str:
        model = parse("(float[4] x) => (float[4] y) { y = Mul(x, w) }")
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.full(4, weight, "f"), "w"))
        (tmp_path / "weights").unlink(missing_ok=True)
        path = tmp_path / f"{name}.onnx"
        onnx.save(model, path, save_as_external_data=True, location="weights", size_threshold=0)
        return cache_key(onnx_patch.load(path), BuildOptions.from_keywords(options), machine)

    assert key() == key(name="b") == key(timing_cache=None)
    changed = [key(2), key(machine="B"), key(precision="fp16"), key(max_shapes={"x": (4,)})]
    assert len({key(), *changed}) == 5


def test_a_changed_rewrite_outdates_the_cache(
    tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    installed = code_digest()
    copy = shutil.copytree(onnx_patch.__path__[0], tmp_path / "onnx_patch")
    monkeypatch.setattr(onnx_patch, "__path__", [str(copy)])
    assert code_digest() == installed
    next(copy.rglob("rules.py")).write_text("")
    assert code_digest() != installed


@pytest.mark.engine
@pytest.mark.slow
def test_an_engine_is_built_once_and_serves_mixed_shapes(
    up: Path, tmp_path: Path, capfd: pytest.CaptureFixture[str]
) -> None:
    env = os.environ | {"XDG_CACHE_HOME": str(tmp_path / "cache")}
    flags = ["--min-shapes", "x:1x2x1x1", "--max-shapes", "x:8x2x16x16", "--plugins", "all"]
    flags += ["--optimization-level", "0"]

    def ask(server: Endpoint, seed: int) -> None:
        x = image(seed, 1 + seed % 3, 3 + seed % 2)
        assert_array_equal(server.infer({"x": x}).as_numpy("y"), upsampled(x))

    for expected in ("building an engine", "using the cached engine"):
        with serve_command(up, *flags, env=env) as (server, process):
            with ThreadPoolExecutor(16) as threads:
                list(threads.map(partial(ask, server), range(400)))
            process.terminate()
            assert process.wait(PATIENCE_SECONDS) == 0
        log = capfd.readouterr().err
        assert expected in log
        assert "batches of up to 8" in log
