"""The means of NAFNet's channel attention, and of a squeeze-and-excite, in fp16."""

import itertools
from collections.abc import Iterator

import torch
from torch import Tensor

from benchmarks.harness import Case

SHAPES = [(1, 32, 1024, 1024), (1, 64, 512, 512), (1, 256, 128, 128), (32, 144, 56, 56)]


def _mean(x: Tensor) -> Tensor:
    return x.mean((2, 3), keepdim=True)


def _case(shape: tuple[int, ...], last: bool) -> Case:
    layout = torch.channels_last if last else torch.contiguous_format
    x = torch.rand(shape, dtype=torch.half, device="cuda").to(memory_format=layout)
    return Case(
        f"GlobalMean {'x'.join(map(str, shape))}" + " channels-last" * last,
        "GraftGlobalMean",
        [x],
        {},
        {"PyTorch": lambda: _mean(x)},
        reference=lambda: _mean(x.float()),
        compiled=_mean,
    )


def cases() -> Iterator[Case]:
    return itertools.starmap(_case, itertools.product(SHAPES, (False, True)))
