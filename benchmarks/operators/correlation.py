"""Correlation and its gradient, beside the slices and products that PyTorch models use."""

import functools
import itertools
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.harness import Case

# Batch, channels, height, width; then the largest displacement and its stride.
Problem = tuple[tuple[int, int, int, int], int, int]

HEADLINE: Problem = ((8, 64, 112, 256), 4, 1)
FLOWNET_C: Problem = ((4, 256, 48, 64), 20, 2)
ODD: Problem = ((3, 67, 93, 311), 4, 1)
# PWC-Net's feature pyramid for one pair of 448x1024 frames.
PYRAMID = ((32, 112, 256), (64, 56, 128), (96, 28, 64), (128, 14, 32), (196, 7, 16))
SLOPE = 0.1


def by_slices(a: Tensor, b: Tensor, displacement: int, stride: int, slope: float | None) -> Tensor:
    height, width = a.shape[2:]
    padded = functional.pad(b, [displacement] * 4)
    starts = range(0, 2 * displacement + 1, stride)
    costs = [
        (a * padded[:, :, y : y + height, x : x + width]).mean(1, keepdim=True)
        for y, x in itertools.product(starts, repeat=2)
    ]
    volume = torch.cat(costs, 1)
    return volume if slope is None else functional.leaky_relu(volume, slope)


def cases() -> Iterator[Case]:
    variants = list(itertools.product((torch.float32, torch.float16), (False, True)))
    for problem, (dtype, last) in itertools.product((HEADLINE, FLOWNET_C, ODD), variants):
        yield _forward(problem, dtype, last)
    for level in PYRAMID:
        yield _forward(((1, *level), 4, 1), torch.float16, True, SLOPE)
    for problem, (dtype, last) in itertools.product((HEADLINE, FLOWNET_C, ODD), variants):
        yield _backward(problem, dtype, last)


def _random(shape: tuple[int, ...], dtype: torch.dtype, last: bool) -> Tensor:
    layout = torch.channels_last if last else torch.contiguous_format
    return torch.randn(shape, dtype=dtype, device="cuda").contiguous(memory_format=layout)


def _describe(problem: Problem, last: bool) -> tuple[str, dict[str, int | float | str]]:
    shape, displacement, stride = problem
    label = f"{'x'.join(map(str, shape))} d {displacement}"
    label += f" stride2 {stride}" * (stride > 1) + " channels-last" * last
    return label, {"max_displacement": displacement, "stride2": stride, "pad": displacement}


def _forward(problem: Problem, dtype: torch.dtype, last: bool, slope: float | None = None) -> Case:
    shape, displacement, stride = problem
    a, b = (_random(shape, dtype, last) for _ in range(2))
    label, attributes = _describe(problem, last)
    if slope is not None:
        label += " + LeakyRelu"
        attributes |= {"activation": "leaky_relu", "alpha": slope}
    peer = functools.partial(by_slices, displacement=displacement, stride=stride, slope=slope)
    return Case(
        f"Correlation {label}",
        "GraftCorrelation",
        [a, b],
        attributes,
        {"PyTorch": lambda: peer(a, b)},
        reference=lambda: peer(a.float(), b.float()),
        # Each other graph of hundreds of slices would add minutes of compiling.
        compiled=peer if problem is HEADLINE else None,
    )


def _backward(problem: Problem, dtype: torch.dtype, last: bool) -> Case:
    shape, displacement, stride = problem
    a, b = (_random(shape, dtype, last).requires_grad_() for _ in range(2))
    costs = by_slices(a, b, displacement, stride, None)
    grad = _random(costs.shape, dtype, last)

    def reference() -> Tensor:
        exact = a.detach().float().requires_grad_()
        costs = by_slices(exact, b.detach().float(), displacement, stride, None)
        return torch.autograd.grad(costs, exact, grad.float())[0]

    label, attributes = _describe(problem, last)
    return Case(
        f"Correlation backward {label}",
        "GraftCorrelationGrad",
        [a.detach(), b.detach(), grad],
        attributes,
        {"PyTorch": lambda: torch.autograd.grad(costs, (a, b), grad, retain_graph=True)},
        reference=reference,
    )
