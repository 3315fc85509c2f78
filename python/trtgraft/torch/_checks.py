"""Argument checks, whose errors name the argument."""

import numbers
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from trtgraft.errors import InputError
from trtgraft.torch._tensors import FLOATS


def check_tensors(**tensors: object) -> None:
    for name, tensor in tensors.items():
        if not isinstance(tensor, Tensor):
            raise InputError(f"'{name}' must be a tensor, not {type(tensor).__name__}")


def check_data(name: str, tensor: Tensor, ranks: Collection[int]) -> None:
    if tensor.dtype not in FLOATS:
        raise InputError(f"'{name}' must have a floating-point type, not {tensor.dtype}")
    if tensor.dim() not in ranks:
        wanted = " or ".join(f"{rank}-D" for rank in ranks)
        raise InputError(f"'{name}' must be {wanted}, but has shape {list(tensor.shape)}")


def check_alike(name: str, tensor: Tensor, first: Tensor, *, or_float32: bool = False) -> None:
    """The tensor shares the device and the type of the operator's first argument."""
    if tensor.device != first.device:
        raise InputError(f"'{name}' must be on {first.device}, not on {tensor.device}")
    if tensor.dtype != first.dtype and not (or_float32 and tensor.dtype == torch.float32):
        raise InputError(f"'{name}' must have type {first.dtype}, not {tensor.dtype}")


def check_shape(name: str, tensor: Tensor, shape: Sequence[int | None]) -> None:
    """None stands for any extent."""
    if tensor.dim() != len(shape) or any(
        wanted is not None and wanted != extent
        for wanted, extent in zip(shape, tensor.shape, strict=True)
    ):
        text = ", ".join("*" if extent is None else str(extent) for extent in shape)
        raise InputError(f"'{name}' must have shape [{text}], not {list(tensor.shape)}")


def check_choice(name: str, value: str, choices: Collection[str]) -> None:
    if value not in choices:
        raise InputError(f"'{name}' must be one of {', '.join(choices)}, not {value!r}")


def integer(name: str, value: Any, least: int | None = None) -> int:
    """A plain or a symbolic integer. Tracing gives extents as tensors."""
    if isinstance(value, torch.SymInt | int):
        result: int = value  # type: ignore[assignment]
    elif isinstance(value, numbers.Integral) or (
        isinstance(value, Tensor) and value.numel() == 1 and not value.is_floating_point()
    ):
        result = int(value)
    else:
        raise InputError(f"'{name}' takes integers, not {value!r}")
    if least is not None and result < least:
        raise InputError(f"'{name}' must be at least {least}, not {result}")
    return result


def per_axis(name: str, value: Any, count: int) -> list[Any]:
    """One value for every axis, or one for each."""
    values = list(value) if isinstance(value, list | tuple) else [value] * count
    if len(values) != count:
        raise InputError(f"'{name}' must have 1 or {count} values, not {len(values)}")
    return values
