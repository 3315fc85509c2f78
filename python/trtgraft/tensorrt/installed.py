"""Finding a TensorRT and saying what it can do."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import os
import re
import sys
from dataclasses import dataclass, field
from typing import Any

from onnx_patch.releases import Release
from trtgraft import cuda
from trtgraft.errors import InputError, MissingError
from trtgraft.tensorrt.jetson import USE_JETPACK, is_jetson
from trtgraft.tensorrt.log import Log

_RTX_GPUS = frozenset({(7, 5), (8, 0), (8, 6), (8, 9), (12, 0), (12, 1)})
_TURING = (7, 5)
_BLACKWELL = (10, 0)
_FIRST_FOR_BLACKWELL = (10, 8)


@dataclass(frozen=True)
class _Kind:
    name: str
    modules: tuple[str, ...]
    library: str


# In order of preference.
_KINDS = {
    "tensorrt": _Kind("TensorRT", ("tensorrt",), "libnvinfer.so"),
    "rtx": _Kind("TensorRT-RTX", ("tensorrt_rtx",), "libtensorrt_rtx.so"),
    "lean": _Kind(
        "TensorRT lean runtime", ("tensorrt_lean", "tensorrt_lean_bindings"), "libnvinfer_lean.so"
    ),
}


@dataclass(frozen=True)
class TensorRT:
    """One installed TensorRT. `kind` is "tensorrt", "rtx" or "lean"."""

    kind: str
    module: Any = field(repr=False)
    log: Log = field(repr=False)

    @property
    def name(self) -> str:
        """The product's name."""
        return _KINDS[self.kind].name

    @property
    def version(self) -> str:
        """The version as the package writes it."""
        return str(self.module.__version__)

    @property
    def release(self) -> Release:
        major, minor = re.findall(r"\d+", self.version)[:2]
        return Release((int(major), int(minor)), is_rtx=self.kind == "rtx")

    @property
    def soname(self) -> str:
        """The library that holds the plugin registry."""
        return f"{_KINDS[self.kind].library}.{self.release.version[0]}"

    def can_build(self) -> str | None:
        """Why engines cannot be built here, or None when they can."""
        if self.kind == "lean":
            return f"the {self.name} has no builder ({_advice()})"
        return None if self.kind == "rtx" else self.can_run()

    def can_run(self) -> str | None:
        """Why engines cannot run here, or None when they can."""
        if reason := cuda.why_unavailable():
            return reason
        gpu = cuda.device_info()
        capability = gpu.compute_capability
        described = f"the {gpu.name} (compute capability {capability[0]}.{capability[1]})"
        if self.kind == "rtx" and capability not in _RTX_GPUS:
            return f"{self} does not run on {described}: {_advice()}"
        if (
            self.kind != "rtx"
            and capability >= _BLACKWELL
            and self.release.version < _FIRST_FOR_BLACKWELL
        ):
            return f"{self} is older than {described}: {_advice('pip install --upgrade tensorrt')}"
        if self.release.version >= (10, 5) and capability < _TURING:
            return f"{self} needs a Turing or newer GPU, not {described}"
        return None

    def choose_gpus(self, config: Any) -> None:
        """RTX builds for Ampere and newer unless told otherwise, so a Turing GPU must be named."""
        is_rtx_gpu = self.kind == "rtx" and cuda.is_available()
        if is_rtx_gpu and cuda.device_info().compute_capability == _TURING:
            config.num_compute_capabilities = 1
            config.set_compute_capability(self.module.ComputeCapability.SM75, 0)

    def __str__(self) -> str:
        return f"{self.name} {self.version}"


def _advice(pip: str = "pip install 'trtgraft[tensorrt]'") -> str:
    return USE_JETPACK if is_jetson() else pip


def _module_name(kind: str) -> str | None:
    for name in _KINDS[kind].modules:
        if name in sys.modules:
            return name
        spec = importlib.util.find_spec(name)
        # A plain folder of that name, such as plugins/tensorrt, has no origin.
        if spec is not None and spec.origin is not None:
            return name
    return None


def installed_kinds() -> list[str]:
    """The kinds of TensorRT that are installed, in order of preference. Imports none."""
    return [kind for kind in _KINDS if _module_name(kind)]


@functools.cache
def _open(kind: str) -> TensorRT:
    name = _module_name(kind)
    if name is None:
        package = {"lean": "tensorrt-lean"}.get(kind, f"'trtgraft[{kind}]'")
        advice = _advice(f"pip install {package}")
        raise MissingError(f"{_KINDS[kind].name} is not installed: {advice}")
    try:
        module = importlib.import_module(name)
    except (ImportError, OSError) as error:
        raise MissingError(f"{_KINDS[kind].name} is installed but fails: {error}") from error
    tensorrt = TensorRT(kind, module, Log(module))
    if kind == "rtx":
        if not (1, 7) <= tensorrt.release.version < (2, 0):
            raise MissingError(f"{tensorrt} is not supported: plugins need 1.7 or a later 1.x.")
    elif not tensorrt.release.is_8_6 and tensorrt.release.version[0] not in (10, 11):
        raise MissingError(f"{tensorrt} is not supported: trtgraft works with 8.6, 10 and 11.")
    return tensorrt


def find_tensorrt() -> TensorRT:
    """The TensorRT to use: the one TRTGRAFT_HOST names, one already imported, or the best."""
    if chosen := os.environ.get("TRTGRAFT_HOST"):
        if chosen not in _KINDS:
            raise InputError(f"TRTGRAFT_HOST must be one of {', '.join(_KINDS)}, not {chosen!r}.")
        return _open(chosen)
    installed = installed_kinds()
    if not installed:
        pip = "pip install 'trtgraft[tensorrt]', or 'trtgraft[rtx]' to build engines with no GPU."
        raise MissingError(f"No TensorRT is installed: {_advice(pip)}")
    imported = [kind for kind in installed if _module_name(kind) in sys.modules]
    return _open((imported or installed)[0])
