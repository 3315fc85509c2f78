"""Picture files, sound and otherwise."""

import io
import struct
import zlib

import numpy as np
from PIL import Image


def pixels(width, height, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)


def encoded(array, kind="PNG", **settings):
    Image.fromarray(array).save(file := io.BytesIO(), kind, **settings)
    return file.getvalue()


def png(width, height, bits, rows=b""):
    """A colour PNG as the specification has it, which Pillow cannot write at 16 bits."""

    def chunk(kind, data):
        return (
            struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
        )

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, bits, 2, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")
