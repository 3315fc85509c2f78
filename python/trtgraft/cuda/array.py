"""An array in device memory."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from trtgraft._operator import TensorView
from trtgraft.cuda import dlpack
from trtgraft.cuda.context import Context
from trtgraft.cuda.memory import DeviceMemory, download, upload
from trtgraft.cuda.streams import (
    DEFAULT_STREAM,
    DEFAULT_STREAM_ALIAS,
    order_after,
    stream_handle,
    synchronize,
)
from trtgraft.errors import InputError

_DLPACK_NO_ORDERING = -1


def _span(shape: Sequence[int], strides: Sequence[int]) -> tuple[int, int]:
    """The first element's offset from the lowest address, and the elements up to the highest."""
    if 0 in shape:
        return 0, 0
    reaches = [(extent - 1) * stride for extent, stride in zip(shape, strides, strict=True)]
    return -sum(reach for reach in reaches if reach < 0), 1 + sum(map(abs, reaches))


class DeviceArray:
    """An array on the GPU, whose values are ready in the order of `stream`.

    PyTorch, CuPy and PyCUDA take it without a copy, through DLPack or
    `__cuda_array_interface__`. `strides` count elements.
    """

    def __init__(self, view: TensorView, owner: object, context: Context, stream: int) -> None:
        self.view = view
        self.owner = owner
        self.context = context
        self.stream = stream

    @classmethod
    def empty(
        cls,
        shape: Sequence[int],
        dtype: DTypeLike,
        strides: Sequence[int] | None = None,
        stream: Any = DEFAULT_STREAM,
    ) -> DeviceArray:
        """Allocate in the current context, for work on `stream`."""
        shape = tuple(map(int, shape))
        strides = dlpack.dense_strides(shape) if strides is None else tuple(map(int, strides))
        if len(strides) != len(shape) or min(shape + strides, default=0) < 0:
            raise InputError(f"No array has shape {shape} and strides {strides}.")
        dtype, handle = np.dtype(dtype), stream_handle(stream)
        memory = DeviceMemory(_span(shape, strides)[1] * dtype.itemsize, handle)
        view = TensorView(memory.pointer, dtype, shape, strides)
        return cls(view, memory, memory.context, handle)

    @classmethod
    def from_numpy(cls, array: ArrayLike, stream: Any = DEFAULT_STREAM) -> DeviceArray:
        """Copy a host array to the device, keeping the order of its axes in memory."""
        host = np.asarray(array)
        if host.dtype.hasobject or not host.dtype.isnative:
            raise InputError(f"An array of type {host.dtype} cannot go to the GPU.")
        if not host.flags.c_contiguous:
            host = host.copy(order="K")
        dense = host.flags.c_contiguous
        strides = None if dense else [stride // host.itemsize for stride in host.strides]
        result = cls.empty(host.shape, host.dtype, strides, stream)
        with result.context:
            upload(result.pointer, host.ctypes.data, host.nbytes, result.stream)
            synchronize(result.stream)
        return result

    @property
    def pointer(self) -> int:
        """The address of the first element."""
        return self.view.pointer

    @property
    def dtype(self) -> np.dtype[Any]:
        """The element type. bfloat16 is `ml_dtypes.bfloat16`."""
        return self.view.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        """The extent of each axis."""
        return tuple(self.view.shape)

    @property
    def strides(self) -> tuple[int, ...]:
        """The step of each axis, in elements."""
        return tuple(self.view.strides)

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.view.shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.view.shape)

    @property
    def nbytes(self) -> int:
        """The size of the elements together."""
        return self.size * self.dtype.itemsize

    @property
    def is_contiguous(self) -> bool:
        """Whether the elements lie in row-major order with no gaps."""
        shape, dense = self.shape, dlpack.dense_strides(self.shape)
        return (
            self.strides == dense
            or 0 in shape
            or all(n == 1 or a == b for n, a, b in zip(shape, self.strides, dense, strict=True))
        )

    def numpy(self) -> NDArray[Any]:
        """Wait for the values and copy them to the host."""
        first, count = _span(self.shape, self.strides)
        if not count:
            return np.empty(self.shape, self.dtype)
        size = self.dtype.itemsize
        host = np.empty(count * size, np.uint8)
        with self.context:
            download(host.ctypes.data, self.pointer - first * size, host.nbytes, self.stream)
            synchronize(self.stream)
        strides = tuple(stride * size for stride in self.strides)
        return np.ndarray(self.shape, self.dtype, host, first * size, strides)

    def hand_to(self, stream: int) -> None:
        """Make later work on `stream` wait for the values."""
        if stream == self.stream:
            return
        with self.context:
            order_after(stream, self.stream)
        owner = self.owner
        while isinstance(owner, DeviceArray):
            owner = owner.owner
        if isinstance(owner, DeviceMemory):
            owner.share_with(stream)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        # PyCUDA and PyTorch ignore the stream entry, so order the default stream that they use.
        self.hand_to(DEFAULT_STREAM)
        size = self.dtype.itemsize
        return {
            "version": 3,
            "data": (self.pointer if self.size else 0, False),
            "typestr": self.dtype.str,
            "shape": self.shape,
            "strides": None if self.is_contiguous else tuple(s * size for s in self.strides),
            "stream": DEFAULT_STREAM_ALIAS,
        }

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.CUDA, self.context.device

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        if copy or (dl_device is not None and tuple(dl_device) != self.__dlpack_device__()):
            raise BufferError("A DeviceArray is exported in place. Use .numpy() for a host copy.")
        if stream != _DLPACK_NO_ORDERING:
            self.hand_to(stream_handle(stream))
        return dlpack.write(self.view, self.context.device, self)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        raise TypeError("A DeviceArray is on the GPU. Use .numpy() to copy it to the host.")

    def __repr__(self) -> str:
        return f"DeviceArray(shape={self.shape}, dtype={self.dtype}, device={self.context.device})"
