"""Reading and writing DLPack capsules of device memory."""

from __future__ import annotations

import ctypes
from typing import Any

import ml_dtypes
import numpy as np

from trtgraft._operator import TensorView
from trtgraft.errors import InputError

CUDA = 2
CUDA_MANAGED = 13

_KIND_CODES = {"i": 0, "u": 1, "f": 2, "c": 5, "b": 6}
_NUMPY_TYPES = "i1 i2 i4 i8 u1 u2 u4 u8 f2 f4 f8 c8 c16 ?"
_CODES: dict[np.dtype[Any], tuple[int, int]] = {
    dtype: (_KIND_CODES[dtype.kind], 8 * dtype.itemsize)
    for dtype in map(np.dtype, _NUMPY_TYPES.split())
} | {np.dtype(ml_dtypes.bfloat16): (4, 16)}
_DTYPES = {code: dtype for dtype, code in _CODES.items()}


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def dense_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Row-major strides, in elements."""
    strides, step = [], 1
    for extent in reversed(shape):
        strides.append(step)
        step *= max(extent, 1)
    return tuple(reversed(strides))


def read(capsule: object) -> TensorView:
    """Describe a capsule's tensor. The capsule is not consumed: keeping it keeps the memory."""
    tensor = _Tensor.from_address(_capsule_pointer(capsule, b"dltensor"))
    dtype = _DTYPES.get((tensor.code, tensor.bits))
    if dtype is None or tensor.lanes != 1:
        raise InputError(f"DLPack type {tensor.code} of {tensor.bits} bits is not supported.")
    rank = tensor.ndim
    shape = tuple(tensor.shape[:rank]) if rank else ()
    strides = tuple(tensor.strides[:rank]) if rank and tensor.strides else dense_strides(shape)
    # CuPy divides a negative byte stride as if it were unsigned. Multiplying back restores it.
    strides = tuple(ctypes.c_int64(s * dtype.itemsize).value // dtype.itemsize for s in strides)
    return TensorView((tensor.data or 0) + tensor.byte_offset, dtype, shape, strides)


class _Disguise:
    """Shows device memory to NumPy, which never reads it, and keeps its owner alive."""

    def __init__(self, view: TensorView, owner: object) -> None:
        self.owner = owner
        size = view.dtype.itemsize
        self.__array_interface__ = {
            "version": 3,
            # NumPy refuses a null address. `write` puts the true one in the capsule.
            "data": (view.pointer or size, False),
            "typestr": "<c16" if size == 16 else f"<u{size}",
            "shape": tuple(view.shape),
            "strides": tuple(stride * size for stride in view.strides),
        }


def write(view: TensorView, device: int, owner: object) -> object:
    """A capsule for `view` that keeps `owner` alive until its consumer is done."""
    if view.dtype not in _CODES:
        raise BufferError(f"DLPack has no type for {view.dtype}.")
    # NumPy makes the capsule because its deleter is C: one written in Python would crash
    # when a consumer lets go during interpreter shutdown.
    capsule = np.asarray(_Disguise(view, owner)).__dlpack__()
    tensor = _Tensor.from_address(_capsule_pointer(capsule, b"dltensor"))
    tensor.data = view.pointer
    tensor.device_type, tensor.device_id = CUDA, device
    tensor.code, tensor.bits = _CODES[view.dtype]
    return capsule
