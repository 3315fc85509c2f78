"""Reused buffers that carry NumPy arrays to and from the device."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trtgraft import cuda
from trtgraft.building.profile import Shape
from trtgraft.cuda.memory import Stripes, download, is_pinned, upload, upload_through
from trtgraft.cuda.streams import synchronize

ALIGNMENT = 256
# Smaller arrays are staged side by side and sent together.
_LARGE_BYTES = 1 << 19
# Results this large are handed over in their pinned block rather than copied out of it.
_LEND_FROM_BYTES = 256 << 10
_MOST_LENT_BLOCKS = 4


class Packing:
    """Where arrays lie in one block, each aligned as TensorRT requires."""

    def __init__(self, shapes: Sequence[Shape], dtypes: Sequence[np.dtype[Any]]) -> None:
        self.places: list[tuple[Shape, np.dtype[Any], int]] = []
        self.size = 0
        for shape, dtype in zip(shapes, dtypes, strict=True):
            self.places.append((shape, dtype, self.size))
            # Even an empty tensor needs an address of its own.
            self.size += ALIGNMENT * max(1, -(-math.prod(shape) * dtype.itemsize // ALIGNMENT))

    def addresses(self, base: int) -> tuple[int, ...]:
        return tuple([base + offset for _, _, offset in self.places])

    def views(self, block: NDArray[np.uint8]) -> list[NDArray[Any]]:
        return [np.ndarray(shape, dtype, block, offset) for shape, dtype, offset in self.places]


def _grown(size: int, previous: int) -> int:
    """Growing moves every address and so costs every graph: do it seldom."""
    return max(size, 2 * previous, ALIGNMENT)


class Uploads:
    """A pinned block and its twin on the device. The stream must be idle between sends."""

    def __init__(self) -> None:
        self.host = cuda.PinnedMemory(0)
        self.device = cuda.DeviceMemory(0)

    def send(
        self,
        packing: Packing,
        arrays: Sequence[NDArray[Any]],
        needed: Sequence[Stripes],
        stream: int,
    ) -> bool:
        """The arrays have the packing's types. Says whether the stream has yet to read any."""
        if packing.size > self.host.size:
            size = _grown(packing.size, self.host.size)
            self.host, self.device = cuda.PinnedMemory(size), cuda.DeviceMemory(size)
        host, device, sent, borrows = self.host.pointer, self.device.pointer, 0, False

        for (shape, dtype, offset), array, part in zip(packing.places, arrays, needed, strict=True):
            if array.nbytes < _LARGE_BYTES or not array.flags.c_contiguous:
                np.ndarray(shape, dtype, self.host.bytes, offset)[...] = array
                continue
            upload(device + sent, host + sent, offset - sent, stream)
            is_lent, sent = is_pinned(array), offset + array.nbytes
            pinned = array.ctypes.data if is_lent else host + offset
            upload_through(device + offset, pinned, array, part, stream)
            borrows |= is_lent
        upload(device + sent, host + sent, packing.size - sent, stream)
        return borrows


class _Loan:
    """The base of arrays that the caller holds. The block goes back when the last is dropped."""

    def __init__(self, block: cuda.PinnedMemory, home: list[cuda.PinnedMemory]) -> None:
        self._block = block
        self._home = home
        self.__array_interface__ = block.bytes.__array_interface__

    def __del__(self) -> None:
        self._home.append(self._block)


class Downloads:
    """A block on the device, and the pinned blocks that results arrive in."""

    def __init__(self) -> None:
        self.device = cuda.DeviceMemory(0)
        self._host: cuda.PinnedMemory | None = None
        self._returned: list[cuda.PinnedMemory] = []
        self._blocks = 0

    def reserve(self, packing: Packing) -> None:
        if packing.size > self.device.size:
            self.device = cuda.DeviceMemory(_grown(packing.size, self.device.size))

    def request(self, packing: Packing, stream: int) -> None:
        download(self._block_for(packing).pointer, self.device.pointer, packing.size, stream)

    def first_rows(self, whole: Packing, counts: Sequence[int], stream: int) -> NDArray[Any]:
        """Of each item in the block's one array, its first `count` rows, then zeros to the most."""
        (((batch, rows, *rest), dtype, _),) = whole.places
        most, row = max(counts, default=0), math.prod(rest) * dtype.itemsize
        packing = Packing([(batch, most, *rest)], [dtype])
        host, device = self._block_for(packing).pointer, self.device.pointer
        for item, count in enumerate(counts):
            download(host + item * most * row, device + item * rows * row, count * row, stream)
        (array,) = self.receive(packing, stream)
        for item, count in enumerate(counts):
            array[item, count:] = 0
        return array

    def receive(self, packing: Packing, stream: int) -> list[NDArray[Any]]:
        """Wait for what was requested, and return arrays that no later run touches."""
        block = self._host
        assert block is not None
        # The arrays are made while the device works.
        if packing.size >= _LEND_FROM_BYTES and (
            self._returned or self._blocks <= _MOST_LENT_BLOCKS
        ):
            self._host = None
            arrays = packing.views(np.asarray(_Loan(block, self._returned)))
            synchronize(stream)
            return arrays
        views = packing.views(block.bytes)
        arrays = list(map(np.empty_like, views))
        synchronize(stream)
        for array, view in zip(arrays, views, strict=True):
            array[...] = view
        return arrays

    def _block_for(self, packing: Packing) -> cuda.PinnedMemory:
        block = self._host or (self._returned.pop() if self._returned else None)
        self._blocks += block is None
        if block is None or block.size < packing.size:
            size = _grown(packing.size, block.size if block else 0)
            block = cuda.PinnedMemory(min(size, self.device.size))
        self._host = block
        return block
