"""What this machine has, whether the parts work together, and what fixes them."""

import importlib
import importlib.metadata
import platform
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import numpy as np

import trtgraft
from trtgraft import cuda
from trtgraft import tensorrt as installed
from trtgraft._library import library, library_path
from trtgraft.errors import TrtgraftError
from trtgraft.ops._call import call
from trtgraft.tensorrt.jetson import USE_JETPACK, is_jetson

_DRIVER_VERSION_FILE = Path("/proc/driver/nvidia/version")
_FIRST_DRIVER_OF_CUDA = {12: 525, 13: 580}
_REINSTALL = "pip install --force-reinstall --no-deps ."
_REBUILD = f"on this machine, and with CUDAARCHS unset: {_REINSTALL}"

_TINY_MODEL = """
<ir_version: 8, opset_import: ["" : 17]>
tiny (float[1, 1, 1, 3] x) => (float[1, 1, 1, 5] y) <int64[8] pads = {0, 0, 0, 1, 0, 0, 0, 1}> {
  size = Abs(x)
  padded = Pad<mode = "reflect">(size, pads)
  y = Neg(padded)
}"""


@dataclass(frozen=True)
class Finding:
    """A part is "absent" if trtgraft can do without it, and a "fault" if it must be rewritten."""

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
    # Both packages write the same files: the later one wins, and removing either breaks the other.
    for_gpu = _installed_version("onnxruntime-gpu")
    restore = (
        f"pip uninstall -y onnxruntime onnxruntime-gpu && pip install onnxruntime-gpu=={for_gpu}"
    )
    try:
        runtime = importlib.import_module("onnxruntime")
        version, providers = runtime.__version__, runtime.get_available_providers()
    except (ImportError, AttributeError) as error:
        mend = restore if for_gpu else "pip install --upgrade onnxruntime"
        return Finding("ONNX Runtime", "fault", str(error), mend)
    if for_gpu and "CUDAExecutionProvider" not in providers:
        detail = f"{version}, which hides onnxruntime-gpu; trtgraft works with either"
        return Finding("ONNX Runtime", "ok", detail, restore)
    return Finding("ONNX Runtime", "ok", version)


def _installed_version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def _hardware(gpu: cuda.DeviceInfo | None) -> list[Finding]:
    if gpu is None:
        mend = (
            "if there is a GPU, `nvidia-smi` must list it and CUDA_VISIBLE_DEVICES must not hide "
            "it; a container needs `docker run --gpus all`"
        )
        if is_jetson():
            mend = (
                "the user must be in the groups video and render; a container needs "
                "`docker run --runtime nvidia`"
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
    values = np.arange(4, dtype=np.float32)
    try:
        (padded,) = call("GraftPad", [cuda.DeviceArray.from_numpy(values)], {"pads": [1, 2]})
        right = np.array_equal(padded.numpy(), np.pad(values, (1, 2)))
    except TrtgraftError as error:
        return Finding("Kernels", "fault", str(error), _REBUILD)
    if not right:
        return Finding("Kernels", "fault", "a test kernel gave wrong values", _REBUILD)
    detail = "a test kernel ran on this GPU"
    if _has_own_code(gpu, library().trtgraft_architectures().decode().split()):
        return Finding("Kernels", "ok", detail)
    detail += ", but the library was not built for it: kernels may start late and run slower"
    return Finding("Kernels", "ok", detail, _REBUILD)


def _has_own_code(gpu: cuda.DeviceInfo, architectures: list[str]) -> bool:
    """Whether one of CMake's architectures is machine code with every kernel for this GPU."""
    major, minor = gpu.compute_capability
    if (major, minor) == (9, 0):
        fitting = {"90a"}
    else:
        # Except on a Jetson, a GPU also runs the code of its lower minor versions.
        fitting = {f"{major}{each}" for each in range(minor if is_jetson() else 0, minor + 1)}
    return any(each.removesuffix("-real") in fitting for each in architectures)


def _tensorrt(gpu: cuda.DeviceInfo | None, can_register: bool) -> list[Finding]:
    install = f"pip install 'trtgraft[{'tensorrt' if gpu else 'rtx'}]'"
    try:
        tensorrt = installed.find_tensorrt()
    except TrtgraftError as error:
        return [_tensorrt_fault("TensorRT", str(error), install)]
    detail = str(tensorrt)
    if others := [kind for kind in installed.installed_kinds() if kind != tensorrt.kind]:
        detail += f" (TRTGRAFT_HOST={' or '.join(others)} picks another)"
    findings = [Finding("TensorRT", "ok", detail)]

    needed = _cuda_of_wheel(tensorrt)
    if gpu and needed and gpu.driver_version[0] < needed:
        package = tensorrt.module.__name__.removesuffix("_bindings").replace("_", "-")
        mend = f"{_newer_driver(needed)}, or pip install {package}-cu{gpu.driver_version[0]}"
        return [*findings, _tensorrt_fault("Engines", _too_old(gpu, str(tensorrt), needed), mend)]
    if can_register:
        try:
            installed.load_plugins()
            findings.append(Finding("Plugins", "ok", f"registered with {tensorrt.name}"))
        except TrtgraftError as error:
            findings.append(_fault("Plugins", str(error), _REINSTALL))

    cannot_build, cannot_run = tensorrt.can_build(), tensorrt.can_run()
    plan = b""
    if cannot_build is None:
        try:
            plan = _build_tiny_engine(tensorrt)
            findings.append(Finding("Building engines", "ok", "works"))
        except TrtgraftError as error:
            return [*findings, _tensorrt_fault("Building engines", str(error), install)]
    elif cannot_run is None:
        findings.append(Finding("Building engines", "absent", cannot_build))
    else:
        mend = install if gpu else f"{install}, then set TRTGRAFT_HOST=rtx"
        findings.append(_tensorrt_fault("Building engines", cannot_build, mend))
    if cannot_run is None:
        return [*findings, _running(plan, install)]
    if gpu:
        return [*findings, _tensorrt_fault("Running engines", cannot_run, install)]
    return [*findings, Finding("Running engines", "absent", "needs a GPU; --device cpu does not")]


def _build_tiny_engine(tensorrt: installed.TensorRT) -> bytes:
    """A plugin between two of TensorRT's own layers."""
    from onnx.parser import parse_model

    from trtgraft.building.builder import build_plan
    from trtgraft.building.options import BuildOptions
    from trtgraft.building.preparation import prepare

    model = parse_model(_TINY_MODEL)
    options = BuildOptions(plugins="all", optimization_level=0, timing_cache=None)
    return build_plan(model, prepare(model, options, tensorrt), options)


def _running(plan: bytes, install: str) -> Finding:
    from trtgraft.runtime import BaseSession

    if not plan:
        return Finding("Running engines", "ok", "not tried, since none can be built here")
    try:
        with BaseSession.on_gpu(plan, "a tiny engine") as session:
            found = (
                session.run({"x": np.array([[[[-1, 2, -3]]]], np.float32)})["y"].ravel().tolist()
            )
    except TrtgraftError as error:
        return _tensorrt_fault("Running engines", str(error), install)
    if found != [-2, -1, -2, -3, -2]:
        return _tensorrt_fault("Running engines", f"a tiny engine gives {found}", install)
    return Finding("Running engines", "ok", "works")


def _fault(part: str, reason: str, mend: str) -> Finding:
    """A reason that ends in its own command keeps that command."""
    detail, found, command = reason.partition(": pip install")
    return Finding(part, "fault", detail, f"pip install{command}" if found else mend)


def _tensorrt_fault(part: str, reason: str, mend: str) -> Finding:
    """pip has no TensorRT for a Jetson."""
    fault = _fault(part, reason.removesuffix(f": {USE_JETPACK}"), mend)
    return replace(fault, mend=USE_JETPACK) if is_jetson() else fault


def _cuda_of_wheel(tensorrt: installed.TensorRT) -> int | None:
    """The oldest CUDA for which this TensorRT's libraries are installed, if pip installed them."""
    package = tensorrt.module.__name__.removesuffix("_bindings")
    for major in _FIRST_DRIVER_OF_CUDA:
        if any(importlib.metadata.distributions(name=f"{package}_cu{major}_libs")):
            return major
    return None


def _too_old(gpu: cuda.DeviceInfo, what: str, needed: int) -> str:
    return f"{what} needs CUDA {needed}, and the driver runs CUDA {gpu.driver_version[0]}"


def _newer_driver(cuda_major: int) -> str:
    if is_jetson():
        return f"install a JetPack with CUDA {cuda_major}"
    release = _FIRST_DRIVER_OF_CUDA.get(cuda_major)
    return f"install NVIDIA driver {release} or newer" if release else "install a newer driver"
