"""The depthwise layers of NAFNet, ConvNeXt-T and EfficientNet-B0, in fp16 and channels-last.

Each runs with what follows it in its model, and alone. There the peer is cuDNN, with no bias.
"""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.harness import Case

# The batch, the channels, the side, the filter's size, the stride and what follows.
WORKLOADS = [
    *((1, 64 << level, 1024 >> level, 3, 1, "gate mean") for level in range(5)),
    *((1, 64 << level, 1024 >> level, 1, 1, "gate") for level in (0, 3)),
    *((8, 96 << level, 56 >> level, 7, 1, "norm") for level in range(4)),
    *(
        (32, *layer, "silu mean")
        for layer in [
            (32, 112, 3, 1),
            (96, 112, 3, 2),
            (144, 56, 3, 1),
            (144, 56, 5, 2),
            (240, 28, 5, 1),
            (240, 28, 3, 2),
            (480, 14, 3, 1),
            (480, 14, 5, 1),
            (672, 14, 5, 1),
            (672, 14, 5, 2),
            (1152, 7, 5, 1),
            (1152, 7, 3, 1),
        ]
    ),
]


def _case(batch: int, channels: int, side: int, size: int, stride: int, ending: str) -> Case:
    def convolve(x: Tensor, taps: Tensor, bias: Tensor | None) -> Tensor:
        return functional.conv2d(x, taps, bias, stride, size // 2, groups=channels)

    def by_steps(x: Tensor, taps: Tensor, bias: Tensor, norm: Tensor) -> list[Tensor]:
        y = convolve(x, taps, bias)
        if "norm" in ending:
            y = functional.layer_norm(y.movedim(1, -1), [channels], norm[0], norm[1]).movedim(-1, 1)
        if "silu" in ending:
            y = functional.silu(y)
        if "gate" in ending:
            y = torch.mul(*y.chunk(2, 1))
        return [y, y.mean((2, 3))] if "mean" in ending else [y]

    x = torch.randn(batch, side, side, channels, dtype=torch.half, device="cuda").movedim(-1, 1)
    weight = torch.randn(size, size, channels, device="cuda") / size
    bias, norm = torch.randn(channels, device="cuda"), torch.randn(2, channels, device="cuda")
    exact = weight.permute(2, 0, 1)[:, None].contiguous(), bias, norm
    halves = [each.half() for each in exact]
    return Case(
        f"Depthwise {batch}x{channels}x{side}x{side}, {size}x{size}, stride {stride} {ending}",
        "GraftDepthwiseConv",
        [x, weight, bias, *[norm] * (ending == "norm")],
        {
            "pads": [size // 2] * 4,
            "stride": stride,
            "inner_activation": "silu" if "silu" in ending else "none",
            "optional_inputs": "norm" if ending == "norm" else "",
            **{flag: int(flag in ending) for flag in ("gate", "mean")},
        },
        {"PyTorch": lambda: by_steps(x, *halves) if ending else convolve(x, halves[0], None)},
        reference=lambda: by_steps(x.float(), *exact)[0],
        compiled=lambda x, *_: by_steps(x, *halves),
    )


def cases() -> Iterator[Case]:
    for batch, channels, side, size, stride, ending in WORKLOADS:
        for each in (ending, "") if size > 1 else (ending,):
            yield _case(batch, channels, side, size, stride, each)
