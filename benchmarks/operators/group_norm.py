"""The norms of RAFT's encoder, of a diffusion decoder and of NAFNet, with their activations."""

import itertools
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.harness import Case

# The shape, the groups or 0 for each pixel's channels, and the activation.
WORKLOADS = [
    ((2, 64, 220, 512), 64, "relu"),
    ((2, 128, 55, 128), 128, "relu"),
    ((1, 128, 512, 512), 32, "silu"),
    ((1, 256, 128, 128), 1, "relu"),
    ((1, 32, 1024, 1024), 0, "none"),
    ((1, 128, 256, 256), 0, "none"),
    ((1, 512, 64, 64), 0, "none"),
]


def _case(shape: tuple[int, ...], groups: int, name: str, dtype: torch.dtype, last: bool) -> Case:
    def by_steps(x: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
        scale, bias = scale.to(x.dtype), bias.to(x.dtype)
        if not groups:
            return functional.layer_norm(x.movedim(1, -1), shape[1:2], scale, bias).movedim(-1, 1)
        normal = functional.group_norm(x, groups, scale, bias)
        return functional.silu(normal) if name == "silu" else normal.relu()

    layout = torch.channels_last if last else torch.contiguous_format
    x = torch.randn(shape, dtype=dtype, device="cuda").to(memory_format=layout)
    scale, bias = torch.randn(2, shape[1], device="cuda")
    over = f"{groups} groups" if groups else "per pixel"
    return Case(
        f"GroupNorm {'x'.join(map(str, shape))}, {over}, {name}" + " channels-last" * last,
        "GraftGroupNorm",
        [x, scale, bias],
        {"groups": groups or 1, "per_pixel": int(not groups), "inner_activation": name},
        {"PyTorch": lambda: by_steps(x, scale, bias)},
        reference=lambda: by_steps(x.float(), scale, bias),
        compiled=by_steps,
    )


def cases() -> Iterator[Case]:
    for workload, dtype, last in itertools.product(
        WORKLOADS, (torch.float32, torch.float16), (False, True)
    ):
        yield _case(*workload, dtype, last)
