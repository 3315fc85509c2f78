"""The CUDA driver: starting it, checking its results and describing its device."""

from __future__ import annotations

import ctypes
import functools
from dataclasses import dataclass
from typing import Any

from cuda.bindings import driver as _bindings

from trtgraft.errors import CudaError, MissingError

cu: Any = _bindings

# After one of these the context fails every later call, until the process ends.
_FATAL = frozenset(
    f"CUDA_ERROR_{name}"
    for name in (
        "ASSERT",
        "CONTAINED",
        "CONTEXT_IS_DESTROYED",
        "ECC_UNCORRECTABLE",
        "HARDWARE_STACK_ERROR",
        "ILLEGAL_ADDRESS",
        "ILLEGAL_INSTRUCTION",
        "INVALID_ADDRESS_SPACE",
        "INVALID_PC",
        "LAUNCH_FAILED",
        "LAUNCH_TIMEOUT",
        "MISALIGNED_ADDRESS",
        "NVLINK_UNCORRECTABLE",
        "TENSOR_MEMORY_LEAK",
        "UNKNOWN",
    )
)


def check(result: tuple[Any, ...], action: str) -> Any:
    """Return the value of a driver call, or raise CudaError saying that `action` failed."""
    status = result[0]
    if int(status):
        raise CudaError(f"CUDA could not {action}: {status.name}", fatal=status.name in _FATAL)
    return result[-1]


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


@functools.cache
def upload_function() -> Any:
    """cuMemcpy2DAsync, for C code to call."""
    return _library().cuMemcpy2DAsync_v2


def elapsed_time(start: Any, end: Any) -> tuple[Any, float]:
    """cuEventElapsedTime. cuda-bindings 13 calls its `_v2`, which drivers before 12.8 lack."""
    milliseconds = ctypes.c_float()
    events = (ctypes.c_void_p(int(event)) for event in (start, end))
    status = _library().cuEventElapsedTime(ctypes.byref(milliseconds), *events)
    return cu.CUresult(status), milliseconds.value


@functools.cache
def why_unavailable() -> str | None:
    """Why this process cannot use a CUDA device, or None when it can."""
    try:
        (status,) = cu.cuInit(0)
    except (RuntimeError, OSError):
        return "no NVIDIA driver was found (libcuda.so.1 does not load)"
    if status.name == "CUDA_ERROR_NO_DEVICE":
        return "the NVIDIA driver sees no GPU"
    if int(status):
        return f"the NVIDIA driver does not start ({status.name})"
    return None


def is_available() -> bool:
    """Whether this process can use a CUDA device."""
    return why_unavailable() is None


def require_driver() -> None:
    if reason := why_unavailable():
        raise MissingError(f"This needs a GPU, and {reason}.")


@dataclass(frozen=True)
class DeviceInfo:
    """One GPU. `driver_version` is the newest CUDA that its driver runs; `memory` is in bytes."""

    ordinal: int
    name: str
    compute_capability: tuple[int, int]
    memory: int
    driver_version: tuple[int, int]


def device_attribute(ordinal: int, name: str) -> int:
    attribute = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
    device = check(cu.cuDeviceGet(ordinal), f"find GPU {ordinal}")
    return int(check(cu.cuDeviceGetAttribute(attribute, device), "describe the GPU"))


def device_info() -> DeviceInfo:
    """Describe the GPU of the current context, or the first GPU. Creates no context."""
    require_driver()
    status, device = cu.cuCtxGetDevice()
    if int(status):
        device = check(cu.cuDeviceGet(0), "find a GPU")
    ordinal = int(device)
    name = check(cu.cuDeviceGetName(256, device), "name the GPU")
    version = check(cu.cuDriverGetVersion(), "read the driver's version")
    return DeviceInfo(
        ordinal=ordinal,
        name=name.split(b"\0")[0].decode().strip(),
        compute_capability=(
            device_attribute(ordinal, "COMPUTE_CAPABILITY_MAJOR"),
            device_attribute(ordinal, "COMPUTE_CAPABILITY_MINOR"),
        ),
        memory=int(check(cu.cuDeviceTotalMem(device), "size the GPU's memory")),
        driver_version=(version // 1000, version % 1000 // 10),
    )
