"""The norms of RAFT's encoder and of a diffusion decoder, each with its activation."""

import itertools
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.harness import Case

# The shape, the groups and the activation.
WORKLOADS = [
    ((2, 64, 220, 512), 64, "relu"),
    ((2, 128, 55, 128), 128, "relu"),
    ((1, 128, 512, 512), 32, "silu"),
    ((1, 256, 128, 128), 1, "relu"),
]


def _case(shape: tuple[int, ...], groups: int, name: str, dtype: torch.dtype, last: bool) -> Case:
    def by_steps(x: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
        normal = functional.group_norm(x, groups, scale.to(x.dtype), bias.to(x.dtype))
        return functional.silu(normal) if name == "silu" else normal.relu()

    layout = torch.channels_last if last else torch.contiguous_format
    x = torch.randn(shape, dtype=dtype, device="cuda").to(memory_format=layout)
    scale, bias = torch.randn(2, shape[1], device="cuda")
    return Case(
        f"GroupNorm {'x'.join(map(str, shape))}, {groups} groups, {name}" + " channels-last" * last,
        "GraftGroupNorm",
        [x, scale, bias],
        {"groups": groups, "inner_activation": name},
        {"PyTorch": lambda: by_steps(x, scale, bias)},
        reference=lambda: by_steps(x.float(), scale, bias),
        compiled=by_steps,
    )


def cases() -> Iterator[Case]:
    for workload, dtype, last in itertools.product(
        WORKLOADS, (torch.float32, torch.float16), (False, True)
    ):
        yield _case(*workload, dtype, last)
