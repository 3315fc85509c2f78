"""What this machine has, whether the parts work together, and what mends them."""

import importlib
import importlib.metadata
import platform
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np

import trtgraft
from trtgraft import cuda, hosts
from trtgraft._library import library, library_path
from trtgraft.errors import TrtgraftError
from trtgraft.ops._call import call

_DRIVER_VERSION_FILE = Path("/proc/driver/nvidia/version")
_FIRST_DRIVER_OF_CUDA = {12: 525, 13: 580}
_REINSTALL = "pip install --force-reinstall --no-deps ."


@dataclass(frozen=True)
class Finding:
    """A part is "absent" if trtgraft can do without it, and a "fault" if it must be mended."""

    part: str
    state: Literal["ok", "absent", "fault"]
    detail: str
    mend: str | None = None


def examine() -> list[Finding]:
    gpu = cuda.device_info() if cuda.is_available() else None
    version = f"{trtgraft.__version__} on Python {platform.python_version()}"
    plugins = _library()
    findings = [Finding("trtgraft", "ok", version), plugins, _onnxruntime(), *_hardware(gpu)]
    if gpu and plugins.state == "ok":
        findings.append(_kernels(gpu))
    return findings + _tensorrt(gpu, can_register=plugins.state == "ok")


def _library() -> Finding:
    try:
        loaded = library()
    except TrtgraftError as error:
        return Finding("Plugin library", "fault", str(error), _REINSTALL)
    major, rest = divmod(loaded.trtgraft_cuda_version(), 1000)
    architectures = loaded.trtgraft_architectures().decode()
    detail = f"{library_path()} (CUDA {major}.{rest // 10}; architectures {architectures})"
    if (version := loaded.trtgraft_version().decode()) != trtgraft.__version__:
        return Finding("Plugin library", "fault", f"{detail} is version {version}", _REINSTALL)
    return Finding("Plugin library", "ok", detail)


def _onnxruntime() -> Finding:
    try:
        return Finding("ONNX Runtime", "ok", importlib.import_module("onnxruntime").__version__)
    except ImportError as error:
        return Finding("ONNX Runtime", "fault", str(error), "pip install --upgrade onnxruntime")


def _hardware(gpu: cuda.DeviceInfo | None) -> list[Finding]:
    if gpu is None:
        mend = (
            "if there is a GPU, `nvidia-smi` must list it and CUDA_VISIBLE_DEVICES must not hide "
            "it; a container needs `docker run --gpus all`"
        )
        return [Finding("Driver and GPU", "absent", str(cuda.why_unavailable()), mend)]
    runs = "runs CUDA {}.{}".format(*gpu.driver_version)
    capability = "compute capability {}.{}".format(*gpu.compute_capability)
    return [
        Finding("Driver", "ok", f"{_driver_release()}, {runs}"),
        Finding("GPU", "ok", f"{gpu.name}, {capability}, {gpu.memory / 2**30:.0f} GiB"),
    ]


def _driver_release() -> str:
    try:
        found = re.search(r"\b\d{3,}\.[\d.]+", _DRIVER_VERSION_FILE.read_text())
    except OSError:
        found = None
    return found[0] if found else "NVIDIA"


def _kernels(gpu: cuda.DeviceInfo) -> Finding:
    needed = library().trtgraft_cuda_version() // 1000
    if gpu.driver_version[0] < needed:
        mend = f"{_newer_driver(needed)}, or reinstall trtgraft with an older nvcc on PATH"
        return Finding("Kernels", "fault", _too_old(gpu, "the library", needed), mend)
    rebuild = "CUDAARCHS={}{} {}".format(*gpu.compute_capability, _REINSTALL)
    values = np.arange(4, dtype=np.float32)
    try:
        (padded,) = call("GraftPad", [cuda.DeviceArray.from_numpy(values)], {"pads": [1, 2]})
        right = np.array_equal(padded.numpy(), np.pad(values, (1, 2)))
    except TrtgraftError as error:
        return Finding("Kernels", "fault", str(error), rebuild)
    if not right:
        return Finding("Kernels", "fault", "a test kernel gave wrong values", rebuild)
    return Finding("Kernels", "ok", "a test kernel ran on this GPU")


def _tensorrt(gpu: cuda.DeviceInfo | None, can_register: bool) -> list[Finding]:
    install = f"pip install 'trtgraft[{'tensorrt' if gpu else 'rtx'}]'"
    try:
        host = hosts.find_host()
    except TrtgraftError as error:
        return [_fault("TensorRT", str(error), install)]
    detail = str(host)
    if others := [kind for kind in hosts.installed_hosts() if kind != host.kind]:
        detail += f" (TRTGRAFT_HOST={' or '.join(others)} picks another)"
    findings = [Finding("TensorRT", "ok", detail)]

    needed = _cuda_of_wheel(host)
    if gpu and needed and gpu.driver_version[0] < needed:
        package = host.module.__name__.removesuffix("_bindings").replace("_", "-")
        mend = f"{_newer_driver(needed)}, or pip install {package}-cu{gpu.driver_version[0]}"
        return [*findings, Finding("Engines", "fault", _too_old(gpu, str(host), needed), mend)]
    if can_register:
        try:
            hosts.load_plugins()
            findings.append(Finding("Plugins", "ok", f"registered with {host.name}"))
        except TrtgraftError as error:
            findings.append(_fault("Plugins", str(error), _REINSTALL))

    cannot_build, cannot_run = host.can_build(), host.can_run()
    if cannot_build is None:
        findings.append(Finding("Building engines", "ok", "works"))
    elif cannot_run is None:
        findings.append(Finding("Building engines", "absent", cannot_build))
    else:
        mend = install if gpu else f"{install}, then set TRTGRAFT_HOST=rtx"
        findings.append(_fault("Building engines", cannot_build, mend))
    if cannot_run is None:
        return [*findings, Finding("Running engines", "ok", "works")]
    if gpu:
        return [*findings, _fault("Running engines", cannot_run, install)]
    return [*findings, Finding("Running engines", "absent", "needs a GPU; --device cpu does not")]


def _fault(part: str, reason: str, mend: str) -> Finding:
    """A reason that ends in its own command keeps that command."""
    detail, found, command = reason.partition(": pip install")
    return Finding(part, "fault", detail, f"pip install{command}" if found else mend)


def _cuda_of_wheel(host: hosts.Host) -> int | None:
    """The oldest CUDA for which this TensorRT's libraries are installed, if pip installed them."""
    package = host.module.__name__.removesuffix("_bindings")
    for major in _FIRST_DRIVER_OF_CUDA:
        if any(importlib.metadata.distributions(name=f"{package}_cu{major}_libs")):
            return major
    return None


def _too_old(gpu: cuda.DeviceInfo, what: str, needed: int) -> str:
    return f"{what} needs CUDA {needed}, and the driver runs CUDA {gpu.driver_version[0]}"


def _newer_driver(cuda_major: int) -> str:
    release = _FIRST_DRIVER_OF_CUDA.get(cuda_major)
    return f"install NVIDIA driver {release} or newer" if release else "install a newer driver"
