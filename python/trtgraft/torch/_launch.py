"""Runs an operator on PyTorch tensors, with PyTorch's allocator and current stream."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from trtgraft._operator import (
    DTYPES,
    WORKSPACE_ALIGNMENT,
    Device,
    KernelPath,
    Operator,
    TensorView,
    cached_operator,
)
from trtgraft.errors import InputError

_TO_TORCH = {dtype: getattr(torch, dtype.name) for dtype in DTYPES}
_FROM_TORCH = {theirs: ours for ours, theirs in _TO_TORCH.items()}


def launch(
    name: str,
    tensors: Sequence[torch.Tensor],
    attributes: Mapping[str, Any],
    path: KernelPath = "auto",
) -> list[torch.Tensor]:
    """Outputs are dense, and channels-last when the first input is."""
    operator = cached_operator(name, attributes)
    tensors = [tensor.resolve_conj().resolve_neg() for tensor in tensors]
    outputs = empty_outputs(operator, tensors)
    launch_into(operator, tensors, [view(output) for output in outputs], path)
    return outputs


def view(tensor: torch.Tensor) -> TensorView:
    if tensor.dtype not in _FROM_TORCH:
        raise InputError(f"tensors of type {tensor.dtype} are not supported")
    dtype = _FROM_TORCH[tensor.dtype]
    return TensorView(tensor.data_ptr(), dtype, tuple(tensor.shape), tensor.stride())


def empty_outputs(operator: Operator, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    device = tensors[0].device
    return [
        torch.empty_strided(spec.shape, spec.strides, dtype=_TO_TORCH[spec.dtype], device=device)
        for spec in operator.output_specs([view(tensor) for tensor in tensors])
    ]


def launch_into(
    operator: Operator,
    tensors: Sequence[torch.Tensor],
    outputs: Sequence[TensorView],
    path: KernelPath = "auto",
) -> str:
    """Returns the name of the kernel that ran."""
    where = tensors[0].device
    if where.type not in ("cpu", "cuda"):
        raise InputError(f"tensors must be on the CPU or a CUDA device, not on {where}")
    for index, tensor in enumerate(tensors):
        if tensor.device != where:
            raise InputError(f"input {index} is on {tensor.device}, but input 0 is on {where}")
    device: Device = "cuda" if where.type == "cuda" else "cpu"
    inputs = [view(tensor) for tensor in tensors]
    with torch.cuda.device(where) if device == "cuda" else contextlib.nullcontext():
        address = 0
        if size := operator.workspace_size(inputs, outputs, device):
            workspace = torch.empty(size + WORKSPACE_ALIGNMENT, dtype=torch.uint8, device=where)
            address = workspace.data_ptr() + -workspace.data_ptr() % WORKSPACE_ALIGNMENT
        return operator.launch(
            inputs,
            outputs,
            device,
            stream=torch.cuda.current_stream().cuda_stream if device == "cuda" else 0,
            workspace=address,
            workspace_size=size,
            path=path,
        )
