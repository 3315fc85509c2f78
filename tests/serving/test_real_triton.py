"""Our repository in the real tritonserver of nvidia-pytriton, which has no TensorRT back end."""

import contextlib
import os
import shlex
import shutil
import socket
import subprocess
import sys
import sysconfig
from importlib.machinery import PathFinder
from pathlib import Path

import onnx
import pytest
from numpy.testing import assert_array_equal

import trtgraft
from tests.serving.support import PATIENCE_SECONDS, Endpoint, serve_command, wait_until
from tests.support.manual import detector
from tests.support.pictures import pixels
from trtgraft.integrations.triton import start_command, triton_config, write_repository

# It needs NumPy 1, so scripts/test installs it apart, with no dependencies.
PYTRITON = PathFinder.find_spec("pytriton", [*sys.path, f"{sys.prefix}/triton"])
pytestmark = pytest.mark.skipif(not PYTRITON, reason="needs nvidia-pytriton")
HOME = Path(PYTRITON.origin if PYTRITON else "").parent / "tritonserver"

OPTIONS = {"frame": "bgr:96x54", "nms": "auto"}
# DLPack, since this Triton's own conversions are for NumPy 1.
STAND_IN = f"""
import sys
sys.path[:0] = {sys.path}
import numpy as np, triton_python_backend_utils as triton, trtgraft

class TritonPythonModel:
    def initialize(self, arguments):
        self.session = trtgraft.Session("yolo.onnx", "cpu", **{OPTIONS})

    def execute(self, requests):
        return [triton.InferenceResponse(self.answer(request)) for request in requests]

    def answer(self, request):
        outputs = self.session.run({{x.name(): np.from_dlpack(x) for x in request.inputs()}})
        return [triton.Tensor.from_dlpack(name, array) for name, array in outputs.items()]
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(detector(), "yolo.onnx")


def config(max_batch):
    with trtgraft.Session("yolo.onnx", "cpu", **OPTIONS) as session:
        specs = session.inputs, session.outputs
    return triton_config("yolo", *specs, max_batch=max_batch, instances=1)


def command():
    """What `trtgraft triton` prints, on loopback alone."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    _, *ours = shlex.split(start_command(Path("repository")))
    local = ["--http-address=127.0.0.1", f"--http-port={port}", "--allow-grpc=false"]
    local += ["--allow-metrics=false", f"--backend-directory={Path.cwd()}/backends"]
    return [HOME / "bin/tritonserver", *ours, *local], Endpoint(f"127.0.0.1:{port}")


@pytest.mark.parametrize(
    ("max_batch", "damage", "message"),
    [
        (0, "", "unable to find backend library for backend 'tensorrt'"),
        (4, "", "unable to find backend library for backend 'tensorrt'"),
        (4, 'input { name: "x" data_type: TYPE_FP32 }', "must specify 'dims'"),
    ],
)
def test_it_accepts_the_command_and_the_configuration(max_batch, damage, message):
    write_repository(Path("repository"), "yolo", b"plan", config(max_batch) + damage)
    ended = subprocess.run(command()[0], capture_output=True, text=True, timeout=PATIENCE_SECONDS)
    assert message in ended.stderr


@contextlib.contextmanager
def triton_with_a_stand_in():
    """The Python back end runs the CPU path in the engine's place."""
    version, libraries = sysconfig.get_python_version(), sysconfig.get_config_var("LIBDIR")
    stub = HOME / "python_backend_stubs" / version / "triton_python_backend_stub"
    if not (stub.exists() and Path(libraries, f"libpython{version}.so.1.0").exists()):
        pytest.skip("Triton's Python back end cannot use this Python")
    text = config(0).replace('platform: "tensorrt_plan"', 'backend: "python"')
    write_repository(Path("repository"), "yolo", b"", text.replace("KIND_GPU", "KIND_CPU"))
    Path("repository/yolo/1/model.py").write_text(STAND_IN)
    shutil.copytree(HOME / "backends", "backends")
    shutil.copy(stub, "backends/python")
    env = {"PYTHONHOME": sys.base_prefix}
    env["LD_LIBRARY_PATH"] = f"{libraries}:{HOME.parents[1]}/nvidia_pytriton.libs"
    arguments, endpoint = command()

    def is_ready():
        assert process.poll() is None
        with contextlib.suppress(ConnectionError):
            return endpoint.is_ready()

    with subprocess.Popen(arguments, env=os.environ | env) as process:
        try:
            wait_until(is_ready)
            yield endpoint
        finally:
            process.terminate()


def test_one_client_gets_the_same_from_both_servers():
    flags = [f"--{name}={value}" for name, value in OPTIONS.items()]
    with (
        triton_with_a_stand_in() as theirs,
        serve_command("yolo.onnx", "--device", "cpu", *flags) as (ours, _),
    ):
        described = [each.request("/v2/models/yolo").json() for each in (theirs, ours)]
        assert described[0]["inputs"] == described[1]["inputs"]
        assert described[0]["outputs"] == described[1]["outputs"]
        for size in ((96, 54), (30, 80)):
            a, b = (each.infer({"frame": pixels(*size)[None]}, "yolo") for each in (theirs, ours))
            assert a.as_numpy("num_dets").item() > 0
            for name in (output["name"] for output in described[0]["outputs"]):
                assert_array_equal(a.as_numpy(name), b.as_numpy(name), strict=True)
