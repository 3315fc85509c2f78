"""What differs on machines that CI lacks, against stand-ins for their drivers and libraries."""

import os
import subprocess
import sys
from types import SimpleNamespace

import pytest

from tests.runtime.test_rtx_builds import in_rtx  # noqa: F401
from trtgraft import cuda
from trtgraft.tensorrt import TensorRT, find_tensorrt, plugins

# Like R535, it has no cuEventElapsedTime_v2.
OLD_DRIVER = """
int cuEventElapsedTime(float* milliseconds, char* start, char* end) {
  *milliseconds = end - start;
  return start ? 0 : 400;
}
"""
TIMING = """
from trtgraft.cuda.driver import cu, elapsed_time
for start in (1 << 40, 0):
    status, milliseconds = elapsed_time(cu.CUevent(start), cu.CUevent(start + 3))
    print(status.name, milliseconds)
"""


def test_timing_on_a_driver_before_12_8(tmp_path):
    compiler = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "libcuda.so.1"]
    subprocess.run(compiler, input=OLD_DRIVER, text=True, check=True)
    environment = os.environ | {"LD_LIBRARY_PATH": str(tmp_path)}
    printed = subprocess.check_output([sys.executable, "-c", TIMING], env=environment, text=True)
    assert printed.split() == ["CUDA_SUCCESS", "3.0", "CUDA_ERROR_INVALID_HANDLE", "3.0"]


def gpus_chosen_on(capability):
    host = find_tensorrt()
    config = host.module.Builder(host.log.logger).create_builder_config()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cuda, "is_available", lambda: True)
        patch.setattr(cuda, "device_info", lambda: SimpleNamespace(compute_capability=capability))
        host.choose_gpus(config)
    return [config.get_compute_capability(i).name for i in range(config.num_compute_capabilities)]


@pytest.mark.rtx
def test_rtx_builds_for_turing_only_on_turing(in_rtx):  # noqa: F811
    assert in_rtx(gpus_chosen_on, (7, 5)) == ["SM75"]
    assert in_rtx(gpus_chosen_on, (8, 6)) == []


def test_nvidias_plugins_are_registered_too(monkeypatch):
    calls = []

    class Module:
        __version__ = "10.3.0"

        def init_libnvinfer_plugins(self, logger, namespace):
            calls.append((logger, namespace))

    class Log:
        logger = "the logger"

    host = TensorRT("tensorrt", Module(), Log())
    monkeypatch.setattr(plugins, "find_tensorrt", lambda: host)
    monkeypatch.setattr(plugins, "register_with_tensorrt", calls.append)
    plugins.load_plugins()
    plugins.load_plugins()
    assert calls == [("the logger", ""), "libnvinfer.so.10"]
