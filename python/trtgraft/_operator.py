"""One operator of the library, on raw memory."""

import ctypes
import functools
import numbers
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import ml_dtypes
import numpy as np

from trtgraft._library import MAX_RANK, CAttribute, CLaunch, CTensor, check, library
from trtgraft.errors import InputError

Device = Literal["cpu", "cuda"]
KernelPath = Literal["auto", "generic", "tuned"]

WORKSPACE_ALIGNMENT = 256

# In the order of the C interface's constants.
DTYPES = tuple(
    np.dtype(name)
    for name in (
        *("float32", "float16", ml_dtypes.bfloat16, "float64", "int32", "int64", "int16", "int8"),
        *("uint8", "uint16", "uint32", "uint64", "bool", "complex64", "complex128"),
    )
)
_DTYPE_CODES = {dtype: code for code, dtype in enumerate(DTYPES)}
_DEVICES = {"cpu": 0, "cuda": 1}
_PATHS = {"auto": 0, "generic": 1, "tuned": 2}
_INTS, _FLOATS, _STRING = range(3)
# TensorRT reads these from a node to find its plugin.
_HOST_ATTRIBUTES = ("plugin_version", "plugin_namespace")


class TensorView(NamedTuple):
    """Memory that someone else owns. Strides count elements."""

    pointer: int
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    channel_padding: int = 0


class Operator:
    """Immutable, so threads may share it. Attributes that are None are left out."""

    def __init__(self, name: str, attributes: Mapping[str, Any]) -> None:
        given = [
            (key.encode(), *_encode(key, value))
            for key, value in attributes.items()
            if value is not None and key not in _HOST_ATTRIBUTES
        ]
        array = (CAttribute * len(given))(
            *(CAttribute(key, kind, len(data), ctypes.addressof(data)) for key, kind, data in given)
        )
        handle = ctypes.c_void_p()
        check(library().trtgraft_create(name.encode(), array, len(given), ctypes.byref(handle)))
        self._adopt(handle)

    def _adopt(self, handle: ctypes.c_void_p) -> None:
        self._handle = handle
        self.output_count: int = library().trtgraft_output_count(handle)
        weakref.finalize(self, library().trtgraft_destroy, handle).atexit = False

    def output_specs(self, inputs: Sequence[TensorView]) -> list[TensorView]:
        """The outputs, with dense strides and no pointer yet."""
        outputs = (CTensor * self.output_count)()
        check(library().trtgraft_infer(self._handle, *_tensors(inputs), outputs, len(outputs)))
        return [
            TensorView(0, DTYPES[t.type], tuple(t.shape[: t.rank]), tuple(t.strides[: t.rank]))
            for t in outputs
        ]

    def workspace_size(
        self, inputs: Sequence[TensorView], outputs: Sequence[TensorView], device: Device
    ) -> int:
        size = ctypes.c_size_t()
        arguments = (*_tensors(inputs), *_tensors(outputs), _DEVICES[device], ctypes.byref(size))
        check(library().trtgraft_workspace_size(self._handle, *arguments))
        return size.value

    def launch(
        self,
        inputs: Sequence[TensorView],
        outputs: Sequence[TensorView],
        device: Device,
        *,
        stream: int = 0,
        workspace: int = 0,
        workspace_size: int = 0,
        path: KernelPath = "auto",
    ) -> str:
        """Runs on the CPU, or enqueues on the stream. Returns the name of the kernel."""
        launch = CLaunch(_DEVICES[device], _PATHS[path], stream, workspace, workspace_size)
        kernel = ctypes.c_char_p()
        arguments = (*_tensors(inputs), *_tensors(outputs), launch, ctypes.byref(kernel))
        check(library().trtgraft_run(self._handle, *arguments))
        return (kernel.value or b"").decode()


def cached_operator(name: str, attributes: Mapping[str, Any]) -> Operator:
    # The repr tells 1 from 1.0 and 0.0 from -0.0, which compare equal.
    frozen = tuple((key, _freeze(value)) for key, value in attributes.items())
    return _cached_operator(name, frozen, repr(frozen))


@functools.lru_cache(maxsize=512)
def _cached_operator(name: str, attributes: tuple[tuple[str, Any], ...], _: str) -> Operator:
    return Operator(name, dict(attributes))


def _freeze(value: Any) -> Any:
    if hasattr(value, "tolist"):
        value = value.tolist()
    return tuple(map(_freeze, value)) if isinstance(value, list | tuple | range) else value


def _encode(name: str, value: Any) -> tuple[int, ctypes.Array[Any]]:
    if isinstance(value, str | bytes):
        text = value.encode() if isinstance(value, str) else value
        return _STRING, (ctypes.c_char * len(text)).from_buffer_copy(text)
    value = _freeze(value)
    items = value if isinstance(value, tuple) else (value,)
    if all(isinstance(item, int) and -(2**63) <= item < 2**63 for item in items):
        return _INTS, (ctypes.c_int64 * len(items))(*items)
    if all(isinstance(item, numbers.Real) for item in items):
        return _FLOATS, (ctypes.c_double * len(items))(*items)
    raise InputError(f"'{name}' must be a number, a list of numbers or a string, not {value!r}")


def _tensors(views: Sequence[TensorView]) -> tuple[ctypes.Array[CTensor], int]:
    array = (CTensor * len(views))()
    for index, (tensor, view) in enumerate(zip(array, views, strict=True)):
        rank = len(view.shape)
        if view.dtype not in _DTYPE_CODES:
            raise InputError(f"tensor {index} has the unsupported type {view.dtype}")
        if rank > MAX_RANK:
            raise InputError(f"tensor {index} has rank {rank}, and the limit is {MAX_RANK}")
        tensor.data, tensor.type, tensor.rank = view.pointer, _DTYPE_CODES[view.dtype], rank
        tensor.shape[:rank], tensor.strides[:rank] = view.shape, view.strides
        tensor.channel_padding = view.channel_padding
    return array, len(views)
