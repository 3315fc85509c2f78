"""The plugin's partition of a feature map into windows, as arrays of token numbers."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from onnx_patch.graph.ir import Array
from onnx_patch.ops.window_attention.spec import MAX_SIDE, ROLLS, Windows

PADDING = -1


@dataclass(frozen=True)
class Partition:
    """Pad at the bottom and the right, roll up and left, and cut into windows."""

    shape: tuple[int, int, int]
    """Batch, height and width."""
    windows: Windows

    @property
    def counts(self) -> tuple[int, int]:
        """Rows and columns of windows."""
        tall, wide = self.windows.window
        return -(-self.shape[1] // tall), -(-self.shape[2] // wide)

    def fits(self, queries: Array, keys: Array) -> bool:
        """Whether the plugin puts these tokens in these slots."""
        if self.shape[0] * math.prod(self.counts) != len(keys):
            return False
        own_keys = self._cut(self.windows.overlap).reshape(len(keys), -1)
        return np.array_equal(own_keys, keys) and np.array_equal(self._queries(), queries)

    def result_slots(self) -> Array:
        """For each token of the result, its place among the queries of all windows."""
        # A pool's last token exists only if all do.
        last = self._queries()[-1].ravel()
        return np.argsort(last)[np.count_nonzero(last == PADDING) :]

    def edges(self) -> Array:
        """For each window, 2 if it is in the last row, plus 1 if it is in the last column."""
        edges = np.zeros((self.shape[0], *self.counts), np.int64)
        edges[:, -1, :] += 2
        edges[:, :, -1] += 1
        return edges.ravel()

    def _queries(self) -> Array:
        """[members of a pool, windows, slots]"""
        cut, (tall, wide) = self._cut((0, 0)), self.windows.pool
        members = [cut[:, i::tall, j::wide] for i, j in np.ndindex(tall, wide)]
        return np.reshape(members, (len(members), len(cut), -1))

    def _cut(self, overlap: tuple[int, ...]) -> Array:
        """[windows, rows, columns]: the token in each slot, or PADDING."""
        (batch, height, width), windows = self.shape, self.windows
        (rows, columns), (tall, wide), (up, left) = self.counts, windows.window, overlap
        numbers = np.full((batch, rows * tall + 2 * up, columns * wide + 2 * left), PADDING)
        unpadded = numbers[:, up : up + height, left : left + width]
        unpadded[...] = np.arange(batch * height * width).reshape(self.shape)
        rolled = numbers if windows.roll == "padded" else unpadded
        for axis, shift in enumerate(windows.shift, 1):
            if windows.roll != "unpadded_clamped" or shift < rolled.shape[axis]:
                rolled[...] = np.roll(rolled, -shift, axis)
        sides = (tall + 2 * up, wide + 2 * left)
        if windows.grid:
            cut = numbers.reshape(batch, tall, rows, wide, columns).transpose(0, 2, 4, 1, 3)
        else:
            cut = np.lib.stride_tricks.sliding_window_view(numbers, (1, *sides))[:, ::tall, ::wide]
        return cut.reshape(-1, *sides)


def find_partitions(
    queries: Array, keys: Array, pool: tuple[int, ...], shapes: Iterable[tuple[int, int, int]]
) -> list[Partition]:
    """The partitions, of a map with one of `shapes`, that put the tokens in these slots.

    They differ only in their rolls, which another size may tell apart.
    """
    for grid, shape in itertools.product((0, 1), shapes):
        shift = divmod(int(queries[0, 0, 0]), shape[2])
        for window, overlap in _sides(len(queries) * queries.shape[2], keys.shape[1]):
            every = (Windows(window, shift, overlap, pool, grid, roll) for roll in ROLLS)
            trials = (Partition(shape, each) for each in every if not each.fault())
            if found := [trial for trial in trials if trial.fits(queries, keys)]:
                return found
    return []


def _sides(slots: int, keys: int) -> Iterator[tuple[tuple[int, ...], tuple[int, ...]]]:
    """Each window of so many slots, with an overlap that gives it so many keys."""
    windows, reaches = (
        [
            (tall, n // tall)
            for tall in range(1, MAX_SIDE + 1)
            if n % tall == 0 and n // tall <= MAX_SIDE
        ]
        for n in (slots, keys)
    )
    for window, reach in itertools.product(windows, reaches):
        more = [outer - inner for outer, inner in zip(reach, window, strict=True)]
        if all(each >= 0 and each % 2 == 0 for each in more):
            yield window, tuple(each // 2 for each in more)


def masked_pairs(window: tuple[int, ...], shift: tuple[int, ...]) -> Array:
    """[4 edges, 1, slots, slots]: the pairs of tokens that only the roll made neighbours."""
    down, across = np.indices(window).reshape(2, -1)
    wrapped = 2 * (down >= window[0] - shift[0]) + (across >= window[1] - shift[1])
    regions = np.arange(4)[:, None] & wrapped
    return np.asarray(regions[:, None, :, None] != regions[:, None, None, :])
