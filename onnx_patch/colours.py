"""What `--mean` and `--std` make of a picture's bytes."""

from __future__ import annotations

import numpy as np

from onnx_patch.errors import ModelError
from onnx_patch.graph.ir import Array, DType
from onnx_patch.target import PerChannel


def levels(
    name: str, dtype: DType, channels: int, mean: PerChannel, std: PerChannel
) -> tuple[Array, str]:
    """What an input gets for each byte, as float32 [channels, 256], and that in words."""
    normalises, is_real = mean is not None or std is not None, dtype.kind not in "biu"
    if normalises and not is_real:
        raise ModelError(f"'{name}' is {dtype}: leave out --mean and --std")
    means, stds = _per_channel("--mean", mean, 0, channels), _per_channel("--std", std, 1, channels)
    if (stds <= 0).any():
        raise ModelError("--std must be positive")
    # Both conventions are common: 0.485 of a unit range, and 123.675 of a byte's.
    top = 1 if is_real and max(means.max(), stds.max()) <= 1 else 255
    table = (np.arange(256, dtype=np.float32) / np.float32(255 / top) - means) / stds
    then = "then --mean and --std" if normalises else "with no --mean or --std"
    return table, f"0 to {top}, {then}"


def _per_channel(flag: str, given: PerChannel, default: float, channels: int) -> Array:
    values = np.ravel(np.asarray(default if given is None else given, np.float32))
    if values.size not in (1, channels) or not np.isfinite(values).all():
        raise ModelError(f"{flag} takes one finite number for all {channels} channels, or for each")
    return np.broadcast_to(values, channels)[:, None]
