"""Machines that are not here are described to the doctor by stand-ins for driver and TensorRT."""

import contextlib
import sys
from types import SimpleNamespace

import numpy as np
import onnxruntime
import pytest

from tests.support.cli import run_cli
from trtgraft import MissingError, cuda, doctor, tensorrt

H100 = cuda.DeviceInfo(0, "NVIDIA H100", (9, 0), 80 << 30, (13, 0))
OLD_DRIVER = cuda.DeviceInfo(0, "Tesla T4", (7, 5), 16 << 30, (11, 4))
ORIN = cuda.DeviceInfo(0, "Orin", (8, 7), 8 << 30, (12, 6))
EVERY_ARCHITECTURE = "75-real 80 90a-real 100-real 120-real"


@pytest.fixture(autouse=True)
def release_file(monkeypatch, tmp_path):
    monkeypatch.setattr(tensorrt.jetson, "_RELEASE_FILE", tmp_path / "nv_tegra_release")
    return tensorrt.jetson._RELEASE_FILE


@pytest.fixture
def jetson(release_file):
    release_file.write_text("# R36 (release), REVISION: 4.3\n")


@pytest.fixture
def onnxruntime_gpu(monkeypatch, tmp_path):
    record = tmp_path / "onnxruntime_gpu-1.23.2.dist-info"
    record.mkdir()
    (record / "METADATA").write_text("Name: onnxruntime-gpu\nVersion: 1.23.2\n")
    monkeypatch.syspath_prepend(tmp_path)


@pytest.fixture
def kernels(monkeypatch):
    """The finding of a library for `architectures` whose test kernel runs."""

    def run(capability, architectures):
        built = SimpleNamespace(
            trtgraft_cuda_version=lambda: 13000, trtgraft_architectures=architectures.encode
        )
        padded = SimpleNamespace(numpy=lambda: np.float32([0, 0, 1, 2, 3, 0, 0]))
        monkeypatch.setattr(doctor, "library", lambda: built)
        monkeypatch.setattr(doctor, "call", lambda *arguments: [padded])
        monkeypatch.setattr(cuda.DeviceArray, "from_numpy", lambda values: values)
        return doctor._kernels(cuda.DeviceInfo(0, "GPU", capability, 8 << 30, (13, 0)))

    return run


@pytest.fixture
def examine(monkeypatch):
    def run(gpu, kind, version="", wheel_cuda=None, answer=(-2, -1, -2, -3, -2)):
        session = contextlib.nullcontext(SimpleNamespace(run=lambda feeds: {"y": np.array(answer)}))
        monkeypatch.setattr(doctor, "_build_tiny_engine", lambda tensorrt: b"plan")
        monkeypatch.setattr("trtgraft.runtime.BaseSession.on_gpu", lambda *given: session)
        monkeypatch.delenv("TRTGRAFT_HOST", raising=False)
        monkeypatch.setattr(cuda, "is_available", lambda: gpu is not None)
        monkeypatch.setattr(cuda, "why_unavailable", lambda: None if gpu else "no driver")
        monkeypatch.setattr(cuda, "device_info", lambda: gpu)
        monkeypatch.setattr(tensorrt, "load_plugins", lambda: None)
        monkeypatch.setattr(doctor, "_cuda_of_wheel", lambda host: wheel_cuda)
        if gpu in (H100, ORIN):
            monkeypatch.setattr(doctor, "_kernels", lambda gpu: doctor.Finding("Kernels", "ok", ""))
        if kind:
            module = SimpleNamespace(__name__="tensorrt", __version__=version)
            monkeypatch.setattr(
                tensorrt, "find_tensorrt", lambda: tensorrt.TensorRT(kind, module, None)
            )
        else:
            monkeypatch.setattr(tensorrt.installed, "installed_kinds", list)
        outcome = run_cli("doctor", "--json")
        return outcome.status, {each["part"]: each for each in outcome.json()["findings"]}

    return run


def test_a_sound_machine(examine):
    status, found = examine(H100, "tensorrt", "10.16.0", wheel_cuda=13)
    assert (status, {each["state"] for each in found.values()}) == (0, {"ok"})
    assert "NVIDIA H100" in found["GPU"]["detail"]
    assert "TensorRT 10.16.0" in found["TensorRT"]["detail"]


def test_an_engine_that_gives_wrong_values_does_not_work(examine):
    status, found = examine(H100, "tensorrt", "10.16.0", answer=[0] * 5)
    assert (status, found["Running engines"]["state"]) == (2, "fault")


@pytest.mark.parametrize(
    ("version", "runs"), [("8.6.1", False), ("10.7.0", False), ("10.8.0", True)]
)
def test_blackwell_needs_10_8(version, runs, examine):
    _, found = examine(
        cuda.DeviceInfo(0, "RTX 5090", (12, 0), 8 << 30, (13, 0)), "tensorrt", version
    )
    assert (found["Running engines"]["state"] == "ok") == runs


@pytest.mark.engine
def test_a_real_engine_is_built_and_run():
    found = {each["part"]: each for each in run_cli("doctor", "--json").json()["findings"]}
    assert found["Building engines"]["detail"] == found["Running engines"]["detail"] == "works"


def test_rtx_does_not_run_on_hopper(examine):
    status, found = examine(H100, "rtx", "1.7.1")
    assert (status, found["Building engines"]["state"]) == (2, "ok")
    assert "does not run on the NVIDIA H100" in found["Running engines"]["detail"]
    assert found["Running engines"]["mend"] == "pip install 'trtgraft[tensorrt]'"


def test_no_gpu_is_no_fault_where_rtx_builds(examine):
    status, found = examine(None, "rtx", "1.7.1")
    assert (status, found["Running engines"]["state"]) == (0, "absent")


@pytest.mark.parametrize(("gpu", "extra"), [(H100, "tensorrt"), (None, "rtx")])
def test_no_tensorrt(gpu, extra, examine):
    status, found = examine(gpu, None)
    assert status == 2
    assert f"'trtgraft[{extra}]'" in found["TensorRT"]["mend"]


def test_an_old_driver(examine):
    status, found = examine(OLD_DRIVER, "tensorrt", "10.16.0", wheel_cuda=13)
    assert status == 2
    assert "the driver runs CUDA 11" in found["Kernels"]["detail"]
    assert "driver 580" in found["Engines"]["mend"]


@pytest.mark.parametrize(
    ("capability", "architectures", "own"),
    [
        ((9, 0), "90a-real 80-virtual", True),
        ((9, 0), "80-virtual", False),
        ((9, 0), "90", False),
        ((8, 0), "80-virtual", False),
        ((8, 9), "80", True),
        ((12, 1), EVERY_ARCHITECTURE, True),
        ((11, 0), EVERY_ARCHITECTURE, False),
    ],
)
def test_portable_code_works_and_is_pointed_out(capability, architectures, own, kernels):
    found = kernels(capability, architectures)
    assert (found.state, found.mend is None) == ("ok", own)


def test_a_jetson_needs_machine_code_of_its_own(jetson, kernels):
    assert "pip install" in kernels((8, 7), EVERY_ARCHITECTURE).mend
    assert kernels((8, 7), "87-real 80-virtual").mend is None


@pytest.mark.parametrize(
    ("kind", "wheel_cuda", "part"),
    [(None, None, "TensorRT"), ("rtx", None, "Running engines"), ("tensorrt", 13, "Engines")],
)
def test_a_jetson_is_sent_to_jetpack_and_never_to_pip(kind, wheel_cuda, part, jetson, examine):
    status, found = examine(ORIN, kind, "1.7.1" if kind == "rtx" else "10.16.0", wheel_cuda)
    assert status == 2
    assert "--system-site-packages" in found[part]["mend"]
    assert "pip install" not in found[part]["detail"] + found[part]["mend"]


def test_a_jetson_whose_venv_hides_tensorrt_is_told_so_by_every_command(jetson, monkeypatch):
    monkeypatch.delenv("TRTGRAFT_HOST", raising=False)
    monkeypatch.setattr(tensorrt.installed, "installed_kinds", list)
    with pytest.raises(MissingError, match=r"installed: use JetPack's .*--system-site-packages"):
        tensorrt.find_tensorrt()
    (fault,) = (finding for finding in doctor.examine() if finding.part == "TensorRT")
    assert fault.detail == "No TensorRT is installed" and "JetPack" in fault.mend


def test_a_jetson_has_no_driver_to_install(jetson, examine):
    _, found = examine(OLD_DRIVER, "tensorrt", "10.3.0")
    assert "install a JetPack" in found["Kernels"]["mend"]
    _, found = examine(None, "tensorrt", "10.3.0")
    assert "--runtime nvidia" in found["Driver and GPU"]["mend"]


@pytest.mark.parametrize("hidden", [True, False])
def test_onnxruntime_gpu_beside_our_dependency(hidden, onnxruntime_gpu, examine, monkeypatch):
    providers = ["CPUExecutionProvider"] + ["CUDAExecutionProvider"] * (not hidden)
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: providers)
    status, found = examine(H100, "tensorrt", "10.16.0")
    mend = found["ONNX Runtime"]["mend"]
    assert status == 0
    assert mend.endswith("pip install onnxruntime-gpu==1.23.2") if hidden else mend is None


def test_onnxruntime_gpu_after_the_other_package_took_its_files_away(
    onnxruntime_gpu, examine, monkeypatch
):
    # What remains of the folder imports as an empty package.
    monkeypatch.setitem(sys.modules, "onnxruntime", SimpleNamespace())
    status, found = examine(H100, "tensorrt", "10.16.0")
    assert status == 2
    assert found["ONNX Runtime"]["mend"].endswith("pip install onnxruntime-gpu==1.23.2")
