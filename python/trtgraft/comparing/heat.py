"""Pictures of where an output errs."""

import struct
import zlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

_MAX_SIDE = 160
_MAX_TRAILING_CHANNELS = 4

# Shares of the tolerance. Everything that passes is blue, and everything that fails is not.
_DECADES = (-4.0, -2.0, 0.0, 1e-6, 1.0)
_COLOURS = ((247, 250, 253), (158, 202, 232), (24, 78, 150), (255, 176, 46), (200, 20, 30))


def heat_map(excess: NDArray[Any]) -> NDArray[np.float32]:
    """Reduces a tensor to a small plane whose every cell holds the worst of its elements."""
    if excess.ndim >= 3 and excess.shape[-1] <= _MAX_TRAILING_CHANNELS < excess.shape[-3]:
        excess = excess.max(axis=-1)
    plane = np.atleast_2d(excess)
    plane = plane.reshape(-1, *plane.shape[-2:]).max(axis=0)
    for axis, side in enumerate(plane.shape):
        starts = np.arange(0, side, -(-side // _MAX_SIDE))
        plane = np.maximum.reduceat(plane, starts, axis=axis)
    return np.asarray(np.minimum(plane, 1e6), np.float32)


def heat_png(plane: NDArray[Any]) -> bytes:
    decades = np.log10(np.maximum(plane, 1e-9))
    channels = [np.interp(decades, _DECADES, ramp) for ramp in zip(*_COLOURS, strict=True)]
    rows = np.stack(channels, axis=-1).astype(np.uint8)
    height, width = plane.shape
    chunks = (
        b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0),
        b"IDAT" + zlib.compress(b"".join(b"\0" + row.tobytes() for row in rows)),
        b"IEND",
    )
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
        for chunk in chunks
    )


def legend_png() -> bytes:
    """The colours from 0.01% to 1000% of the tolerance."""
    return heat_png(np.logspace(_DECADES[0], _DECADES[-1], 250)[None])
