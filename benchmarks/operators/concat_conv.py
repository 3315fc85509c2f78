"""The convolutions of ESRGAN's dense block, beside cuDNN's on maps that are joined already."""

from collections.abc import Iterator

import torch
from torch.nn import functional

from benchmarks.harness import Case


def _case(channels: list[int], filters: int, side: int) -> Case:
    def noise(*shape: int) -> torch.Tensor:
        values = torch.randn(shape, dtype=torch.float16, device="cuda")
        return values.to(memory_format=torch.channels_last)

    first, *others = maps = [noise(1, count, side, side) for count in channels]
    joined, weight = torch.cat(maps, 1), noise(filters, sum(channels), 3, 3) / 32
    bias = torch.zeros(filters, device="cuda")
    return Case(
        f"ConcatConv {'+'.join(map(str, channels))} to {filters}, {side}x{side}",
        "GraftConcatConv",
        [first, weight.permute(2, 3, 0, 1).contiguous(), bias, *others],
        {},
        {"cuDNN, with no Concat": lambda: functional.conv2d(joined, weight, padding=1)},
        reference=lambda: functional.conv2d(joined.float(), weight.float(), padding=1),
    )


def cases() -> Iterator[Case]:
    for side in (192, 512):
        for grown in range(1, 5):
            yield _case([64, *[32] * grown], 64 if grown == 4 else 32, side)
