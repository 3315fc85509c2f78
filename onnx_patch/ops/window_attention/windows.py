"""Swin's partition of a feature map into windows, as arrays of token numbers."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from onnx_patch.graph.ir import Array
from onnx_patch.ops.window_attention.spec import ROLLS

PADDING = -1


@dataclass(frozen=True)
class Partition:
    """Pad at the bottom and the right, roll up and left by `shift`, and cut into windows."""

    shape: tuple[int, int, int]
    """Batch, height and width."""
    window: tuple[int, int]
    shift: tuple[int, int]
    roll: str

    @property
    def grid(self) -> tuple[int, int]:
        """Rows and columns of windows."""
        return -(-self.shape[1] // self.window[0]), -(-self.shape[2] // self.window[1])

    def tokens(self) -> Array:
        """[windows, slots]: the token in each slot of each window, or PADDING."""
        batch, height, width = self.shape
        (rows, columns), (tall, wide) = self.grid, self.window
        numbers = np.full((batch, rows * tall, columns * wide), PADDING)
        numbers[:, :height, :width] = np.arange(batch * height * width).reshape(self.shape)
        rolled = numbers if self.roll == "padded" else numbers[:, :height, :width]
        for axis, shift in enumerate(self.shift, 1):
            if self.roll != "unpadded_clamped" or shift < rolled.shape[axis]:
                rolled[...] = np.roll(rolled, -shift, axis)
        cut = numbers.reshape(batch, rows, tall, columns, wide).swapaxes(2, 3)
        return cut.reshape(-1, tall * wide)

    def edges(self) -> Array:
        """For each window, 2 if it is in the last row, plus 1 if it is in the last column."""
        edges = np.zeros((self.shape[0], *self.grid), np.int64)
        edges[:, -1, :] += 2
        edges[:, :, -1] += 1
        return edges.ravel()


def find_partitions(tokens: Array, shapes: Iterable[tuple[int, int, int]]) -> list[Partition]:
    """The partitions, of a map with one of `shapes`, that put the tokens in these slots.

    They differ only in their rolls, which another size may tell apart.
    """
    slots = tokens.shape[1]
    for shape, tall in itertools.product(shapes, range(1, slots + 1)):
        shift = divmod(int(tokens[0, 0]), shape[2])
        if slots % tall == 0 and 0 <= shift[0] < tall and shift[1] < slots // tall:
            trials = (Partition(shape, (tall, slots // tall), shift, roll) for roll in ROLLS)
            if found := [trial for trial in trials if np.array_equal(trial.tokens(), tokens)]:
                return found
    return []


def token_slots(tokens: Array) -> Array:
    """For each token, its place among the slots of all windows."""
    return np.argsort(tokens.ravel())[np.count_nonzero(tokens == PADDING) :]


def masked_pairs(window: tuple[int, int], shift: tuple[int, int]) -> Array:
    """[4 edges, 1, slots, slots]: the pairs of tokens that only the roll made neighbours."""
    down, across = np.indices(window).reshape(2, -1)
    wrapped = 2 * (down >= window[0] - shift[0]) + (across >= window[1] - shift[1])
    regions = np.arange(4)[:, None] & wrapped
    return np.asarray(regions[:, None, :, None] != regions[:, None, None, :])
