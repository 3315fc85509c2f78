"""Two independent statements of the correlation."""

import itertools

import numpy as np
import torch
from torch.nn import functional


def by_loop(a, b, *, max_displacement, kernel_size=1, stride1=1, stride2=1, pad=0):
    """The definition, one output at a time, on NCHW NumPy arrays."""
    a, b = (np.pad(x.astype(np.float64), [(0, 0), (0, 0), (pad, pad), (pad, pad)]) for x in (a, b))
    half, radius = kernel_size // 2, max_displacement // stride2
    border = max_displacement + half
    rows, columns = (range(border, extent - border, stride1) for extent in a.shape[2:])
    shifts = list(itertools.product(range(-radius, radius + 1), repeat=2))

    def window(image, y, x):
        return image[:, :, y - half : y + half + 1, x - half : x + half + 1]

    result = np.empty((len(a), len(shifts), len(rows), len(columns)))
    for (d, (dy, dx)), (i, y), (j, x) in itertools.product(
        *map(enumerate, (shifts, rows, columns))
    ):
        products = window(a, y, x) * window(b, y + dy * stride2, x + dx * stride2)
        result[:, d, i, j] = products.mean(axis=(1, 2, 3))
    return result


def by_slices(a, b, *, max_displacement, kernel_size=1, stride1=1, stride2=1, pad=0):
    """As PyTorch models write it, so autograd gives the gradients."""
    d = max_displacement
    a, b = functional.pad(a, [pad - d] * 4) if pad != d else a, functional.pad(b, [pad] * 4)
    height, width = a.shape[2:]
    starts = range(d % stride2, 2 * d + 1, stride2)
    costs = [
        (a * b[:, :, y : y + height, x : x + width]).mean(1, keepdim=True)
        for y, x in itertools.product(starts, repeat=2)
    ]
    result = torch.cat(costs, 1)
    if kernel_size == stride1 == 1:
        return result
    return functional.avg_pool2d(result, kernel_size, stride1)


def gradients_by_slices(a, b, grad, **attributes):
    inputs = [x.detach().requires_grad_() for x in (a, b)]
    return torch.autograd.grad(by_slices(*inputs, **attributes), inputs, grad)
