"""Registering the plugins with TensorRT."""

from __future__ import annotations

import ctypes
import functools
import threading

from trtgraft._library import library_path, register_with_tensorrt
from trtgraft.errors import MissingError
from trtgraft.tensorrt.installed import TensorRT, find_tensorrt

_lock = threading.Lock()


def load_plugins() -> None:
    """Register trtgraft's plugins and NVIDIA's with the installed TensorRT. Safe to repeat."""
    tensorrt = find_tensorrt()
    with _lock:
        _register(tensorrt)


@functools.cache
def _register(tensorrt: TensorRT) -> None:
    if tensorrt.kind == "rtx":
        _provide_unversioned_name()
    # From 10.0 the parser leaves this to its caller, and no runtime ever did it.
    if register_nvidias := getattr(tensorrt.module, "init_libnvinfer_plugins", None):
        register_nvidias(tensorrt.log.logger, "")
    register_with_tensorrt(tensorrt.soname)


def _provide_unversioned_name() -> None:
    """On a plugin node RTX's parser opens a name that its wheel lacks, and ends the process."""
    alias = library_path().parent / "rtx" / "libtensorrt_rtx.so"
    try:
        ctypes.CDLL(str(alias))
    except OSError as error:
        raise MissingError(f"TensorRT-RTX needs {alias}, which does not load: {error}") from error
