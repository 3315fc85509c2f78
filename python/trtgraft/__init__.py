"""Fast and exact CUDA operators, grafted into ONNX models for TensorRT."""

import importlib
from typing import TYPE_CHECKING, Any

from trtgraft.errors import (
    BuildError,
    CheckError,
    CudaError,
    InputError,
    MissingError,
    TrtgraftError,
)

if TYPE_CHECKING:
    from trtgraft import ops
    from trtgraft._library import autoload_library_path, library_path
    from trtgraft.api.bench import bench
    from trtgraft.api.build import build
    from trtgraft.api.compare import compare
    from trtgraft.api.quantize import quantize
    from trtgraft.api.session import Session
    from trtgraft.tensorrt import load_plugins
    from trtgraft.viewing.answers import unpack_masks

__version__ = "0.1.0"
__all__ = [
    "BuildError",
    "CheckError",
    "CudaError",
    "InputError",
    "MissingError",
    "Session",
    "TrtgraftError",
    "autoload_library_path",
    "bench",
    "build",
    "compare",
    "library_path",
    "load_plugins",
    "ops",
    "quantize",
    "unpack_masks",
]

# Imported on first use, so that the command line starts at once and without ONNX.
_HOMES = {
    "autoload_library_path": "_library",
    "bench": "api.bench",
    "build": "api.build",
    "compare": "api.compare",
    "library_path": "_library",
    "load_plugins": "tensorrt",
    "quantize": "api.quantize",
    "Session": "api.session",
    "unpack_masks": "viewing.answers",
}


def __getattr__(name: str) -> Any:
    if name in ("cuda", "ops", "torch"):
        return importlib.import_module(f"trtgraft.{name}")
    if name in _HOMES:
        return getattr(importlib.import_module(f"trtgraft.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'trtgraft' has no attribute {name!r}")
