"""Each function beside its namesake, or beside the definition where PyTorch has none."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import pytest

torch = pytest.importorskip("torch")

import torch.nn.functional as F  # noqa: E402

import trtgraft.torch as graft  # noqa: E402

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def noise(*shape, dtype=torch.float32, device="cpu", seed=0):
    generator = torch.Generator().manual_seed(seed + sum(shape))
    return torch.randn(shape, generator=generator, dtype=torch.float64).to(device, dtype)


def sliced_correlation(a, b, *, kernel_size=1, max_displacement, stride1=1, stride2=1, pad=0):
    a, b = F.pad(a, [pad] * 4), F.pad(b, [pad] * 4)
    d, reach = max_displacement, max_displacement // stride2 * stride2
    height, width = a.shape[2] - 2 * d, a.shape[3] - 2 * d

    def window(image, dy, dx):
        return image[:, :, d + dy : d + dy + height, d + dx : d + dx + width]

    steps = range(-reach, reach + 1, stride2)
    planes = [(window(a, 0, 0) * window(b, dy, dx)).mean(1) for dy in steps for dx in steps]
    return F.avg_pool2d(torch.stack(planes, 1), kernel_size, stride1)


def resample_by_grid(data, warp):
    grid = warp * 2 / (warp.new_tensor([data.shape[2], data.shape[1]]) - 1) - 1
    return F.grid_sample(data.permute(0, 3, 1, 2), grid, align_corners=True).permute(0, 2, 3, 1)


def torchvision_deform(*arguments, **keywords):
    return pytest.importorskip("torchvision.ops").deform_conv2d(*arguments, **keywords)


def modulated(function, x, offset, weight, bias, mask):
    return function(x, offset, weight, bias, (2, 1), (1, 0), (1, 2), mask)


@dataclass(frozen=True)
class Case:
    ours: Callable
    theirs: Callable
    shapes: tuple

    def inputs(self, dtype=torch.float32, device="cpu"):
        return [
            noise(*shape, dtype=dtype, device=device, seed=seed).requires_grad_()
            for seed, shape in enumerate(self.shapes)
        ]


def _case(ours, theirs, *shapes, **settings):
    return Case(partial(ours, **settings), partial(theirs, **settings), shapes)


_resize = partial(_case, graft.interpolate, F.interpolate)
_pad = partial(_case, graft.pad, F.pad)
_sample = partial(_case, graft.grid_sample, F.grid_sample)
_correlate = partial(_case, graft.correlation, sliced_correlation)
IMAGE = (2, 3, 5, 6)

CASES = {
    "bilinear": _resize(IMAGE, scale_factor=2, mode="bilinear"),
    "nearest-exact": _resize(IMAGE, size=(7, 4), mode="nearest-exact"),
    "antialiased": _resize(IMAGE, size=(3, 4), mode="bicubic", antialias=True),
    "trilinear": _resize((1, 2, 3, 4, 3), scale_factor=1.5, mode="trilinear", align_corners=True),
    "reflect": _pad(IMAGE, pad=(2, 1, 0, 3), mode="reflect"),
    "crop": _pad(IMAGE, pad=(-1, 2, 1, -2, 1, 0), value=0.3),
    "grid_sample": _sample(IMAGE, (2, 4, 3, 2), align_corners=False),
    "bicubic_grid": _sample(
        IMAGE, (2, 4, 3, 2), mode="bicubic", padding_mode="reflection", align_corners=True
    ),
    "volume_grid": _sample(
        (1, 2, 3, 4, 3), (1, 2, 3, 2, 3), padding_mode="border", align_corners=False
    ),
    "resampler": _case(graft.resampler, resample_by_grid, (2, 5, 6, 3), (2, 4, 3, 2)),
    "correlation": _correlate(IMAGE, IMAGE, max_displacement=1, pad=1),
    "strided_correlation": _correlate(
        IMAGE, IMAGE, kernel_size=3, max_displacement=2, stride1=2, stride2=2, pad=3
    ),
    "deform": _case(
        graft.deform_conv2d, torchvision_deform, (1, 2, 4, 5), (1, 8, 3, 4), (3, 2, 2, 2)
    ),
    "modulated_deform": Case(
        partial(modulated, graft.deform_conv2d),
        partial(modulated, torchvision_deform),
        ((2, 4, 4, 5), (2, 16, 3, 3), (6, 2, 2, 2), (6,), (2, 8, 3, 3)),
    ),
}


def with_gradients(function, inputs):
    """The output, and each input's gradient under a fixed random cotangent."""
    output = function(*inputs)
    cotangent = noise(*output.shape, dtype=output.dtype, device=output.device)
    return output, *torch.autograd.grad(output, inputs, cotangent)
