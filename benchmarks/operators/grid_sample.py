"""GridSample, Resampler and their gradient beside PyTorch."""

import functools
from collections.abc import Iterator

import torch
from torch.nn import functional

from benchmarks.harness import Case

FEATURES = (8, 64, 256, 256)
_TORCH_MODES = {"linear": "bilinear", "nearest": "nearest", "cubic": "bicubic"}


def warp_grid(shape: tuple[int, ...], points: tuple[int, ...], noise: float) -> torch.Tensor:
    """The identity plus normal noise of that many pixels."""
    axes = len(points)
    theta = torch.eye(axes, axes + 1, device="cuda").expand(shape[0], -1, -1)
    grid = functional.affine_grid(theta, [*shape[:2], *points], align_corners=False)
    pixel = 2 / torch.tensor(shape[:1:-1], device="cuda")
    return grid + noise * pixel * torch.randn_like(grid)


def forward(
    label: str,
    shape: tuple[int, ...],
    dtype: torch.dtype,
    *,
    points: tuple[int, ...] | None = None,
    noise: float = 2,
    mode: str = "linear",
    layout: torch.memory_format = torch.contiguous_format,
    compiled: bool = False,
) -> Case:
    x = torch.randn(shape, device="cuda", dtype=dtype).contiguous(memory_format=layout)
    grid = warp_grid(shape, points or shape[2:], noise)
    # PyTorch takes no float32 grid beside float16 data, so it reads fewer bytes.
    narrow = grid.to(dtype)
    sample = functools.partial(functional.grid_sample, mode=_TORCH_MODES[mode], align_corners=False)
    return Case(
        f"grid_sample {label}",
        "GraftGridSample",
        [x, grid],
        {"mode": mode},
        {"PyTorch": lambda: sample(x, narrow)},
        reference=lambda: sample(x.float(), grid),
        compiled=(lambda data, _: sample(data, narrow)) if compiled else None,
    )


def resampler(dtype: torch.dtype) -> Case:
    x = torch.randn(FEATURES, device="cuda", dtype=dtype)
    x = x.contiguous(memory_format=torch.channels_last)
    grid = warp_grid(FEATURES, FEATURES[2:], 2)
    narrow = grid.to(dtype)
    sample = functools.partial(functional.grid_sample, align_corners=False)
    planar = x.contiguous()
    return Case(
        "resampler 8x256x256x64",
        "GraftResampler",
        [x.permute(0, 2, 3, 1), ((grid + 1) * FEATURES[2] - 1) / 2],
        {},
        {"PyTorch": lambda: sample(x, narrow), "PyTorch on NCHW": lambda: sample(planar, narrow)},
        reference=lambda: sample(x.float(), grid).permute(0, 2, 3, 1),
    )


def backward(label: str, case: Case) -> Case:
    x, grid = case.inputs
    grad = torch.randn(*x.shape[:2], *grid.shape[1:3], device="cuda", dtype=x.dtype)
    if not x.is_contiguous():
        grad = grad.contiguous(memory_format=torch.channels_last)
    narrow = grid.to(x.dtype)
    theirs = torch.ops.aten.grid_sampler_2d_backward
    return Case(
        f"grid_sample backward {label}",
        "GraftGridSampleGrad",
        [x, grid, grad],
        {},
        {"PyTorch": lambda: theirs(grad, x, narrow, 0, 0, False, [True, True])},
        reference=lambda: theirs(grad.float(), x.float(), grid, 0, 0, False, [True, True])[0],
    )


def cases() -> Iterator[Case]:
    last = torch.channels_last
    for dtype in (torch.float32, torch.float16):
        yield forward("8x64x256x256", FEATURES, dtype, compiled=True)
        yield forward("8x64x256x256 channels-last", FEATURES, dtype, layout=last, compiled=True)
        yield resampler(dtype)
        yield forward("smooth 8x64x256x256", FEATURES, dtype, noise=0.1)
        yield forward("scattered 8x64x256x256", FEATURES, dtype, noise=40)
        yield forward("odd 1x37x131x257", (1, 37, 131, 257), dtype)
        yield forward("small 1x96x28x64", (1, 96, 28, 64), dtype)
        yield forward("small 1x96x28x64 channels-last", (1, 96, 28, 64), dtype, layout=last)
        yield forward("image 4x3x1080x1920", (4, 3, 1080, 1920), dtype)
        yield forward("lookup 28672x1x28x64 at 9x9", (28672, 1, 28, 64), dtype, points=(9, 9))
        yield forward("nearest 8x64x256x256", FEATURES, dtype, mode="nearest")
        yield forward("cubic 2x64x256x256", (2, 64, 256, 256), dtype, mode="cubic")
        yield forward("volume 1x16x96x96x96", (1, 16, 96, 96, 96), dtype)
        yield backward("8x64x256x256", forward("", FEATURES, dtype))
        yield backward("8x64x256x256 channels-last", forward("", FEATURES, dtype, layout=last))
        yield backward("image 4x3x1080x1920", forward("", (4, 3, 1080, 1920), dtype))
