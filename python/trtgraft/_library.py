"""Finds libtrtgraft.so and declares its C interface (plugins/capi/trtgraft.h)."""

import ctypes
import functools
import os
import sys
from ctypes import POINTER, c_char_p, c_int32, c_int64, c_size_t, c_uint64, c_void_p
from pathlib import Path

from trtgraft.errors import CudaError, InputError, MissingError, TrtgraftError

MAX_RANK = 8

_INVALID_ARGUMENT, _NOT_TUNED, _CUDA_ERROR = 1, 2, 3
_MISSING = ("cudaErrorInsufficientDriver", "cudaErrorNoDevice", "cudaErrorNoKernelImageForDevice")
_FATAL = ("cudaErrorIllegal", "cudaErrorLaunchFailure", "cudaErrorMisaligned", "cudaErrorECC")


class CAttribute(ctypes.Structure):
    _fields_ = (("name", c_char_p), ("kind", c_int32), ("count", c_int32), ("values", c_void_p))


class CTensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("type", c_int32),
        ("rank", c_int32),
        ("shape", c_int64 * MAX_RANK),
        ("strides", c_int64 * MAX_RANK),
        ("channel_padding", c_int64),
    )


class CLaunch(ctypes.Structure):
    _fields_ = (
        ("device", c_int32),
        ("path", c_int32),
        ("stream", c_void_p),
        ("workspace", c_void_p),
        ("workspace_size", c_size_t),
    )


def library_path() -> Path:
    """The path of libtrtgraft.so. The environment variable TRTGRAFT_LIBRARY overrides it."""
    if override := os.environ.get("TRTGRAFT_LIBRARY"):
        if not Path(override).is_file():
            raise MissingError(f"TRTGRAFT_LIBRARY names {override}, which does not exist")
        return Path(override).absolute()
    # An editable install keeps the sources and the built files in different folders.
    for folder in sys.modules["trtgraft"].__path__:
        if (path := Path(folder, "lib", "libtrtgraft.so")).is_file():
            return path
    raise MissingError("libtrtgraft.so is not built: run `pip install .` in trtgraft's folder")


def autoload_library_path() -> Path:
    """The path of the small library that registers the plugins as soon as it is opened."""
    return library_path().with_name("libtrtgraft_autoload.so")


@functools.cache
def library() -> ctypes.CDLL:
    try:
        loaded = ctypes.CDLL(str(library_path()))
    except OSError as error:
        raise MissingError(f"cannot load the plugin library: {error}") from error
    tensors = (c_void_p, POINTER(CTensor), c_int32, POINTER(CTensor), c_int32)
    prototypes: dict[str, tuple[type | None, tuple[type, ...]]] = {
        "version": (c_char_p, ()),
        "architectures": (c_char_p, ()),
        "cuda_version": (c_int32, ()),
        "last_error": (c_char_p, ()),
        "operator_name": (c_char_p, (c_int32,)),
        "create": (c_int32, (c_char_p, POINTER(CAttribute), c_int32, POINTER(c_void_p))),
        "destroy": (None, (c_void_p,)),
        "output_count": (c_int32, (c_void_p,)),
        "describe": (c_char_p, (c_void_p,)),
        "serialized": (c_void_p, (c_void_p, POINTER(c_size_t))),
        "deserialize": (c_int32, (c_char_p, c_size_t, POINTER(c_void_p))),
        "infer": (c_int32, tensors),
        "workspace_size": (c_int32, (*tensors, c_int32, POINTER(c_size_t))),
        "run": (c_int32, (*tensors, POINTER(CLaunch), POINTER(c_char_p))),
        "upload": (
            c_int32,
            (c_uint64, *[c_void_p] * 2, *[c_size_t] * 3, *[c_void_p] * 2, POINTER(c_int32)),
        ),
        "register_plugins": (c_int32, (c_char_p,)),
    }
    for name, (result, arguments) in prototypes.items():
        function = getattr(loaded, f"trtgraft_{name}", None)
        if function is None:
            raise MissingError(f"{library_path()} lacks trtgraft_{name}: reinstall trtgraft")
        function.restype, function.argtypes = result, arguments
    return loaded


def check(status: int) -> None:
    """Raises the exception that suits a status of the C interface."""
    if status == 0:
        return
    message = _last_error()
    if status in (_INVALID_ARGUMENT, _NOT_TUNED):
        raise InputError(message)
    if status != _CUDA_ERROR:
        raise TrtgraftError(message)
    if any(name in message for name in _MISSING):
        raise MissingError(f"{message}; `trtgraft doctor` says what this machine lacks")
    raise CudaError(message, fatal=any(name in message for name in _FATAL))


def register_with_tensorrt(registry_library: str) -> None:
    """Adds the plugins to a TensorRT library that is loaded already, named by soname or path."""
    if library().trtgraft_register_plugins(os.fsencode(registry_library)):
        raise MissingError(_last_error())


def _last_error() -> str:
    return str(library().trtgraft_last_error().decode(errors="replace"))
