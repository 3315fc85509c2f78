"""Resize, its fusions and its gradient."""

from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.functional import interpolate

from benchmarks.harness import Case

Shape = tuple[int, ...]

_BOTH = (torch.float32, torch.float16)
_ATTRIBUTES: dict[str, dict[str, Any]] = {
    "nearest": {
        "coordinate_transformation_mode": "asymmetric",
        "nearest_mode": "floor",
        "nearest_ties": "pytorch",
    },
    "bilinear": {"mode": "linear"},
    "trilinear": {"mode": "linear"},
    "bicubic": {"mode": "cubic"},
    "antialias": {"mode": "linear", "antialias": 1, "exclude_outside": 1},
}
_MAIN = [((8, 512, 64, 64), (128, 128), "bilinear"), ((8, 150, 128, 128), (512, 512), "bilinear")]
_OTHERS = [
    ((1, 256, 32, 32), (64, 64), "bilinear"),
    ((8, 67, 75, 101), (150, 203), "bilinear"),
    ((8, 128, 100, 100), (173, 176), "bilinear"),
    ((8, 64, 256, 256), (100, 100), "bilinear"),
    ((8, 256, 64, 64), (128, 128), "nearest"),
    ((8, 128, 64, 64), (128, 128), "bicubic"),
    ((1, 384, 37, 37), (32, 32), "bicubic"),
    ((2, 32, 32, 48, 48), (64, 96, 96), "trilinear"),
    ((1, 3, 1080, 1920), (224, 224), "antialias"),
]


def cases() -> Iterator[Case]:
    for workload in _MAIN + _OTHERS:
        for dtype in _BOTH if workload in _MAIN else _BOTH[1:]:
            for channels_last in (False, True):
                yield _forward(*workload, dtype, channels_last)
    yield from _fusions()
    for workload in _MAIN[:1] + _OTHERS:
        for dtype in _BOTH if workload in _MAIN else _BOTH[1:]:
            for channels_last in (False, True):
                yield _gradient(*workload, dtype, channels_last)


def _noise(shape: Shape, dtype: torch.dtype, channels_last: bool) -> torch.Tensor:
    if not channels_last:
        return torch.randn(shape, dtype=dtype, device="cuda")
    return torch.randn(shape[0], *shape[2:], shape[1], dtype=dtype, device="cuda").movedim(-1, 1)


def _pytorch(x: torch.Tensor, size: Shape, mode: str = "bilinear") -> torch.Tensor:
    smooth = mode == "antialias"
    result: torch.Tensor = interpolate(
        x, size, mode="bilinear" if smooth else mode, antialias=smooth
    )
    return result


def _label(name: str, shape: Shape, size: Shape, channels_last: bool) -> str:
    source, target = ("x".join(map(str, extents)) for extents in (shape, size))
    return f"{name} {source} to {target}{', channels-last' if channels_last else ''}"


def _attributes(size: Shape, mode: str = "bilinear") -> dict[str, Any]:
    return {"axes": list(range(2, 2 + len(size))), **_ATTRIBUTES[mode]}


def _forward(shape: Shape, size: Shape, mode: str, dtype: torch.dtype, last: bool) -> Case:
    x = _noise(shape, dtype, last)
    return Case(
        _label(f"Resize {mode}", shape, size, last),
        "GraftResize",
        [x],
        {"sizes": size, **_attributes(size, mode)},
        {"PyTorch": lambda: _pytorch(x, size, mode)},
        reference=lambda: _pytorch(x.float(), size, mode),
        compiled=lambda x: _pytorch(x, size, mode),
    )


def _gradient(shape: Shape, size: Shape, mode: str, dtype: torch.dtype, last: bool) -> Case:
    x = _noise(shape, dtype, last).requires_grad_()
    y = _pytorch(x, size, mode)
    grad = _noise(tuple(y.shape), dtype, last)
    wide = x.detach().float().requires_grad_()
    return Case(
        _label(f"ResizeGrad {mode}", shape, size, last),
        "GraftResizeGrad",
        [grad, x.detach()],
        _attributes(size, mode),
        {"PyTorch": lambda: torch.autograd.grad(y, x, grad, retain_graph=True)},
        reference=lambda: torch.autograd.grad(_pytorch(wide, size, mode), wide, grad.float())[0],
        bytes_moved=grad.nbytes + x.nbytes,
    )


def _fusions() -> Iterator[Case]:
    """The shapes of Swin-T + UPerNet at 512x512."""
    for last in (False, True):
        for dtype in _BOTH:
            yield _argmax(dtype, last)
        yield _concat([(512, 128), (512, 64), (512, 32), (512, 16)], last)
        yield _concat([(768, 16), (512, 1), (512, 2), (512, 4), (512, 8)], last)
        for side in (16, 64):
            yield _add((1, 512, side, side), (2 * side, 2 * side), last)


def _argmax(dtype: torch.dtype, last: bool) -> Case:
    shape, size = (1, 150, 128, 128), (512, 512)
    x = _noise(shape, dtype, last)
    if last and dtype == torch.float16:
        # TensorRT pads the channels to a multiple of 8.
        x = _noise((1, 152, 128, 128), dtype, last)

    def separate(x: torch.Tensor) -> torch.Tensor:
        return _pytorch(x, size).argmax(1, keepdim=True)

    return Case(
        _label("ResizeArgMax", tuple(x.shape), size, last),
        "GraftResizeArgMax",
        [x],
        {"sizes": size, **_attributes(size)},
        {"PyTorch": lambda: separate(x)},
        compiled=separate,
    )


def _concat(maps: list[tuple[int, int]], last: bool) -> Case:
    inputs = [_noise((1, channels, side, side), torch.float16, last) for channels, side in maps]
    size = (maps[0][1],) * 2

    def separate(first: torch.Tensor, *others: torch.Tensor) -> torch.Tensor:
        return torch.cat([first, *(_pytorch(x, size) for x in others)], 1)

    channels = sum(channels for channels, _ in maps)
    return Case(
        _label(f"ResizeConcat of {len(maps)} maps, channels", (channels,), size, last),
        "GraftResizeConcat",
        inputs,
        {"mode": "linear"},
        {"PyTorch": lambda: separate(*inputs)},
        reference=lambda: separate(*(x.float() for x in inputs)),
        compiled=separate,
    )


def _add(shape: Shape, size: Shape, last: bool) -> Case:
    inputs = [_noise(extents, torch.float16, last) for extents in (shape, shape[:2] + size)]

    def separate(x: torch.Tensor, addend: torch.Tensor) -> torch.Tensor:
        return _pytorch(x, size) + addend

    return Case(
        _label("Resize + Add", shape, size, last),
        "GraftResize",
        inputs,
        {"optional_inputs": "addend", **_attributes(size)},
        {"PyTorch": lambda: separate(*inputs)},
        reference=lambda: separate(*(x.float() for x in inputs)),
        compiled=separate,
    )
