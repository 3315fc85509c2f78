import functools
import importlib.util
import os
import subprocess
import sys

import pytest
from PIL import Image

_CAN_RUN = """
import sys, trtgraft.tensorrt
try:
    sys.exit(trtgraft.tensorrt.find_tensorrt().can_run())
except trtgraft.MissingError as error:
    sys.exit(str(error))
"""


@functools.cache
def missing_gpu():
    from trtgraft import cuda

    return None if cuda.is_available() else "needs a CUDA GPU"


@functools.cache
def missing_engine():
    if reason := missing_gpu():
        return reason
    # In its own process, since a process can hold only one TensorRT.
    probe = subprocess.run([sys.executable, "-c", _CAN_RUN], capture_output=True, text=True)
    return f"needs a TensorRT that runs here: {probe.stderr.strip()}" if probe.returncode else None


def missing_rtx():
    return None if importlib.util.find_spec("tensorrt_rtx") else "needs TensorRT-RTX"


def pytest_runtest_setup(item):
    for marker, missing in (("gpu", missing_gpu), ("engine", missing_engine), ("rtx", missing_rtx)):
        if item.get_closest_marker(marker) and (reason := missing()):
            pytest.skip(reason)


@pytest.fixture(autouse=True)
def pillows_own_open(monkeypatch, pillows=Image.open):
    """Importing Ultralytics replaces it."""
    monkeypatch.setattr(Image, "open", pillows)


def pytest_configure():
    # Ultralytics would otherwise report its use, and install packages.
    os.environ.update(YOLO_OFFLINE="1", YOLO_AUTOINSTALL="false")
    if importlib.util.find_spec("hypothesis"):
        from hypothesis import HealthCheck, settings

        settings.register_profile(
            "seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck)
        )
        settings.load_profile("seeded")
