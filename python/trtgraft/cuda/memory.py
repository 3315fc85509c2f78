"""Device memory, pinned host memory and the copies between them."""

from __future__ import annotations

import ctypes
import functools
import mmap
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from trtgraft import _library
from trtgraft.cuda.context import Resource, current_context
from trtgraft.cuda.driver import check, cu, device_attribute, upload_function
from trtgraft.cuda.streams import DEFAULT_STREAM, order_after

# Freed memory that the pool keeps. CUDA's default pool keeps none, and maps it anew each time.
_POOL_KEEPS_BYTES = 2 << 30
_REGISTER_PORTABLE = 1

# The stream of each live allocation. The collector finalises a cycle in any order, so a reference
# from the allocation alone would let its stream be destroyed before it is freed there.
_streams_in_use: dict[int, int] = {}


@functools.cache
def _pool(device: int) -> Any:
    if not device_attribute(device, "MEMORY_POOLS_SUPPORTED"):
        return None
    properties = cu.CUmemPoolProps()
    properties.allocType = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    properties.location.type = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    properties.location.id = device
    pool = check(cu.cuMemPoolCreate(properties), "create a memory pool")
    threshold = cu.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
    check(
        cu.cuMemPoolSetAttribute(pool, threshold, cu.cuuint64_t(_POOL_KEEPS_BYTES)),
        "size a memory pool",
    )
    return pool


class DeviceMemory(Resource):
    """Bytes on the device, aligned to 256, with an address even when there are none.

    With a `stream` they are allocated and freed in its order, and the host does not wait.
    Without one they are usable at once, and freeing them waits for the device.
    """

    def __init__(self, size: int, stream: int | None = None) -> None:
        self.context = current_context()
        self.size = size
        self._readers: set[int] = set()
        action = f"allocate {size:,} bytes"
        with self.context:
            pool = None if stream is None else _pool(self.context.device)
            if pool is None:
                self._stream = None
                pointer = check(cu.cuMemAlloc(max(size, 1)), action)
            else:
                self._stream = stream
                pointer = check(cu.cuMemAllocFromPoolAsync(max(size, 1), pool, stream), action)
        self.pointer = int(pointer)
        if self._stream is not None:
            _streams_in_use[id(self)] = self._stream
        self._live = True

    def share_with(self, stream: int) -> None:
        """Note that `stream` uses the memory too, so that it is not reused under that work."""
        if stream != self._stream:
            self._readers.add(stream)

    def _release(self) -> None:
        if self._stream is None:
            cu.cuMemFree(self.pointer)
            return
        if self._readers - {DEFAULT_STREAM}:
            # A consumer's stream may be gone by now, so its handle cannot be used.
            self.context.synchronize()
        elif self._readers:
            order_after(self._stream, DEFAULT_STREAM)
        cu.cuMemFreeAsync(self.pointer, self._stream)
        del _streams_in_use[id(self)]


class PinnedMemory(Resource):
    """Host bytes that the device copies directly. `bytes` is a NumPy view of them.

    Python owns the pages and CUDA only locks them, so views outlive any context. Where the
    system refuses the lock, copies are slower and still right.
    """

    def __init__(self, size: int) -> None:
        self.context = current_context()
        self.size = size
        pages = mmap.mmap(-1, max(size, 1), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        self.bytes = np.frombuffer(pages, np.uint8)
        self.pointer = int(self.bytes.ctypes.data)
        self.__array_interface__ = self.bytes.__array_interface__
        with self.context:
            (status,) = cu.cuMemHostRegister(self.pointer, len(pages), _REGISTER_PORTABLE)
        self.locked = self._live = not int(status)

    def _release(self) -> None:
        cu.cuMemHostUnregister(self.pointer)


def pinned_empty(shape: int | Sequence[int], dtype: DTypeLike = np.float32) -> NDArray[Any]:
    """A NumPy array that a session uploads with no copy. Making one is slow, so reuse it."""
    like = np.broadcast_to(np.empty((), dtype), shape)
    return np.ndarray(like.shape, like.dtype, np.asarray(PinnedMemory(like.nbytes)))


def is_pinned(array: NDArray[Any]) -> bool:
    """Whether a contiguous array lies in one block of pinned memory.

    Asking the driver is slow, so what NumPy allocated counts as pageable.
    """
    owner = array.base if isinstance(array.base, np.ndarray) else array
    if owner.flags.owndata:
        return False
    kind, address = cu.CUpointer_attribute, array.ctypes.data
    status, start = cu.cuPointerGetAttribute(kind.CU_POINTER_ATTRIBUTE_RANGE_START_ADDR, address)
    if int(status):
        return False
    status, size = cu.cuPointerGetAttribute(kind.CU_POINTER_ATTRIBUTE_RANGE_SIZE, address)
    return not int(status) and int(start) <= address <= int(start) + int(size) - array.nbytes


def upload(device: int, host: int, size: int, stream: int) -> None:
    if size:
        check(cu.cuMemcpyHtoDAsync(device, host, size, stream), "copy to the GPU")


class Stripes(NamedTuple):
    """From byte `start` on, the first `width` bytes in every `pitch`. By default, all."""

    start: int = 0
    width: int = 1 << 17
    pitch: int = 1 << 17


def upload_through(
    device: int, pinned: int, array: NDArray[Any], stripes: Stripes, stream: int
) -> None:
    """On return the array is free again, while the stream may still be reading `pinned`.

    That may be the array's own address.
    """
    status, (start, width, pitch) = ctypes.c_int32(), stripes
    places = device + start, pinned + start, array.ctypes.data + start
    _library.check(
        _library.library().trtgraft_upload(
            *places, array.nbytes - start, width, pitch, stream, upload_function(), status
        )
    )
    check((cu.CUresult(status.value),), "copy to the GPU")


def download(host: int, device: int, size: int, stream: int) -> None:
    if size:
        check(cu.cuMemcpyDtoHAsync(host, device, size, stream), "copy from the GPU")


def copy_on_device(target: int, source: int, size: int, stream: int) -> None:
    if size:
        check(cu.cuMemcpyDtoDAsync(target, source, size, stream), "copy on the GPU")
