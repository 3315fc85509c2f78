"""Pad, as ONNX defines it."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from trtgraft import cuda
from trtgraft.errors import InputError
from trtgraft.ops._axes import from_front, rank_of
from trtgraft.ops._call import call, with_optional

_EXACT_INTEGERS = 2**53


def pad(
    x: Any,
    pads: Sequence[int],
    *,
    mode: str = "constant",
    value: complex = 0,
    axes: Sequence[int] | None = None,
    stream: Any = None,
) -> Any:
    """Pads `x`, of any type. `pads` holds the begins and then the ends, and a negative one crops.

    `mode` is constant, reflect, edge or wrap. Without `axes`, `pads` covers every axis.
    """
    rank = rank_of(x)
    listed = from_front(range(rank) if axes is None else axes, rank)
    if np.ndim(pads) != 1 or len(pads) != 2 * len(listed):
        raise InputError(f"'pads' must be a list of {2 * len(listed)} integers, not {pads!r}")
    if np.size(value) != 1:
        raise InputError(f"'value' must be one number, not {value!r}")
    number = np.asarray(value).item()
    # An attribute is a double. Whatever a double cannot hold goes in as an array.
    wide = isinstance(number, complex) or (
        isinstance(number, int) and abs(number) > _EXACT_INTEGERS
    )
    attributes = {"mode": mode, "axes": listed, "pads": pads, "value": None if wide else number}
    element = _element_like(x, number, stream) if wide else None
    inputs, attributes = with_optional([x], attributes, value=element)
    return call("GraftPad", inputs, attributes, stream=stream)[0]


def _element_like(x: Any, number: complex, stream: Any) -> Any:
    device = cuda.borrow(x, cuda.stream_handle(stream)) if cuda.is_device_array(x) else None
    dtype = np.asarray(x).dtype.newbyteorder("=") if device is None else device.view.dtype
    try:
        element = np.array([number], dtype)
    except (OverflowError, TypeError) as error:
        raise InputError(f"'value' is {number}, which {dtype} cannot hold") from error
    if device is None:
        return element
    with cuda.context_of(device):
        return cuda.DeviceArray.from_numpy(element)
