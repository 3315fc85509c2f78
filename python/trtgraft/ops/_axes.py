"""Axis arguments, as NumPy and ONNX spell them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from trtgraft.errors import InputError


def rank_of(array: Any) -> int:
    return len(array.shape) if hasattr(array, "shape") else np.ndim(array)


def from_front(axes: Sequence[int], rank: int) -> list[int]:
    """Plugins count axes from the front only."""
    if np.ndim(axes) != 1 or not all(-rank <= axis < rank for axis in axes):
        raise InputError(f"'axes' must list axes from {-rank} to {rank - 1}, not {axes!r}")
    return [axis % rank for axis in axes]
