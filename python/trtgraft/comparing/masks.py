"""A frame's masks in NumPy, one box at a time. Standard nodes would hold them all at once."""

import math

import numpy as np

from onnx_patch.ops.answers.spec import WORD_BITS
from onnx_patch.ops.frame.spec import SOURCE
from trtgraft.comparing.checks import Array


def taps(placement: Array, axis: int, cells: int, pixels: Array) -> list[tuple[Array, Array]]:
    """The two cells of a map that each of the frame's pixels lies between, and their weights."""
    lead, resized, source, size = placement[:, axis]
    start, span = lead * cells / size, resized * cells / size
    first, last = max(math.floor(start), 0), min(math.ceil((lead + resized) * cells / size), cells)
    position = np.clip((pixels + 0.5) * span / source + start - 0.5, first, last - 1)
    low = position.astype(int)
    return [(low, 1 - position + low), (np.minimum(low + 1, last - 1), position - low)]


def mask_sums(prototypes: Array, weights: Array, indices: Array) -> tuple[Array, Array]:
    """[N, K, h, w], and which of the places are filled."""
    filled = (indices >= 0) & (indices < weights.shape[2])
    picked = np.take_along_axis(weights, np.where(filled, indices, 0)[:, None], 2)
    operands = (each.astype(np.float32) for each in (picked, prototypes))
    return np.einsum("nck,nchw->nkhw", *operands, optimize=True), filled


def packed_masks(
    prototypes: Array, weights: Array, boxes: Array, indices: Array, placement: Array
) -> Array:
    width, height = placement[SOURCE].astype(int)
    sums, filled = mask_sums(prototypes, weights, indices)
    words = np.zeros((*indices.shape, height, -(-width // WORD_BITS)), "<i4")

    def enlarged(cells: Array, axis: int, pixels: Array) -> Array:
        pairs = taps(placement, axis, len(cells), pixels)
        low, high = (cells[at] * share.astype(np.float32)[:, None] for at, share in pairs)
        return np.asarray(low + high)

    for place in zip(*np.nonzero(filled), strict=True):
        left, top, right, bottom = boxes[place]
        xs, ys = np.arange(width), np.arange(height)
        xs, ys = xs[(left <= xs) & (xs < right)], ys[(top <= ys) & (ys < bottom)]
        if xs.size and ys.size:
            bits = np.zeros((ys.size, words.shape[3] * WORD_BITS), bool)
            bits[:, xs[0] : xs[-1] + 1] = enlarged(enlarged(sums[place].T, 0, xs).T, 1, ys) > 0
            words[place][ys] = np.packbits(bits, 1, "little").view("<i4")
    return words
