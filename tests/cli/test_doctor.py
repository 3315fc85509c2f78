"""Machines that are not here are described to the doctor by stand-ins for driver and TensorRT."""

from types import SimpleNamespace

import pytest

from tests.support.cli import run_cli
from trtgraft import cuda, doctor, hosts

H100 = cuda.DeviceInfo(0, "NVIDIA H100", (9, 0), 80 << 30, (13, 0))
OLD_DRIVER = cuda.DeviceInfo(0, "Tesla T4", (7, 5), 16 << 30, (11, 4))


@pytest.fixture
def examine(monkeypatch):
    def run(gpu, kind, version="", wheel_cuda=None):
        monkeypatch.delenv("TRTGRAFT_HOST", raising=False)
        monkeypatch.setattr(cuda, "is_available", lambda: gpu is not None)
        monkeypatch.setattr(cuda, "why_unavailable", lambda: None if gpu else "no driver")
        monkeypatch.setattr(cuda, "device_info", lambda: gpu)
        monkeypatch.setattr(hosts, "load_plugins", lambda: None)
        monkeypatch.setattr(doctor, "_cuda_of_wheel", lambda host: wheel_cuda)
        if gpu is H100:
            monkeypatch.setattr(doctor, "_kernels", lambda gpu: doctor.Finding("Kernels", "ok", ""))
        if kind:
            module = SimpleNamespace(__name__="tensorrt", __version__=version)
            monkeypatch.setattr(hosts, "find_host", lambda: hosts.Host(kind, module, None))
        else:
            monkeypatch.setattr(hosts.host, "installed_hosts", list)
        outcome = run_cli("doctor", "--json")
        return outcome.status, {each["part"]: each for each in outcome.json()["findings"]}

    return run


def test_a_sound_machine(examine):
    status, found = examine(H100, "tensorrt", "10.16.0", wheel_cuda=13)
    assert (status, {each["state"] for each in found.values()}) == (0, {"ok"})
    assert "NVIDIA H100" in found["GPU"]["detail"]
    assert "TensorRT 10.16.0" in found["TensorRT"]["detail"]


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
