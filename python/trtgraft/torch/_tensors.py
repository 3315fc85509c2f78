"""Layouts, types and launches that every PyTorch operator shares.

An operator allocates its outputs here and not from the library's description, so that its real
and its fake kernel cannot disagree about strides.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from trtgraft._operator import cached_operator
from trtgraft.torch._launch import launch_into, view

FLOATS = (torch.float32, torch.float16, torch.bfloat16, torch.float64)


def layout_of(tensor: Tensor) -> torch.memory_format:
    if tensor.dim() in (4, 5) and tensor.stride(1) == 1 and tensor.stride(-1) > 1:
        return torch.channels_last if tensor.dim() == 4 else torch.channels_last_3d
    return torch.contiguous_format


def dense(tensor: Tensor, like: Tensor | None = None) -> Tensor:
    """The tuned kernels want no gaps, and one layout for a gradient and its tensor."""
    return tensor.contiguous(memory_format=layout_of(tensor if like is None else like))


def empty(like: Tensor, shape: Sequence[int] | None = None) -> Tensor:
    return torch.empty(
        like.shape if shape is None else shape,
        dtype=like.dtype,
        device=like.device,
        memory_format=layout_of(like),
    )


def run(
    name: str,
    attributes: Mapping[str, Any],
    inputs: Sequence[Tensor],
    outputs: Sequence[Tensor],
    **optional: Tensor | None,
) -> None:
    """`optional` inputs are given in the operator's own order."""
    present = {key: tensor for key, tensor in optional.items() if tensor is not None}
    operator = cached_operator(name, {**attributes, "optional_inputs": ",".join(present) or None})
    launch_into(operator, [*inputs, *present.values()], [view(output) for output in outputs])


def autocast(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Under autocast, the tensor as `dtype` or else as the autocast type. float64 stays."""
    device = tensor.device.type
    if (
        device in ("cpu", "cuda")
        and tensor.dtype in FLOATS[:3]
        and torch.is_autocast_enabled(device)
    ):
        return tensor.to(dtype or torch.get_autocast_dtype(device))
    return tensor
