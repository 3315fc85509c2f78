"""The sum of enlarged taps in UPerNet's head, beside the same sum in PyTorch."""

import itertools
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.harness import Case

CHANNELS, SIDE = 512, 128


def by_steps(base: Tensor, *levels: Tensor) -> Tensor:
    for level in levels:
        enlarged = functional.pad(functional.interpolate(level, SIDE, mode="bilinear"), [1] * 4)
        for tap, plane in enumerate(enlarged.chunk(9, dim=1)):
            base = base + plane[:, :, tap // 3 : tap // 3 + SIDE, tap % 3 : tap % 3 + SIDE]
    return base


def _case(dtype: torch.dtype, last: bool) -> Case:
    layout = torch.channels_last if last else torch.contiguous_format
    shapes = [(CHANNELS, SIDE), *((9 * CHANNELS, SIDE >> level) for level in (1, 2, 3))]
    inputs = [
        torch.randn(1, channels, side, side, dtype=dtype, device="cuda").to(memory_format=layout)
        for channels, side in shapes
    ]
    return Case(
        f"ResizeTaps 3 levels to 1x{CHANNELS}x{SIDE}x{SIDE}" + " channels-last" * last,
        "GraftResizeTaps",
        inputs,
        {},
        {"PyTorch": lambda: by_steps(*inputs)},
        reference=lambda: by_steps(*(tensor.float() for tensor in inputs)),
    )


def cases() -> Iterator[Case]:
    for dtype, last in itertools.product((torch.float32, torch.float16), (False, True)):
        yield _case(dtype, last)
