"""Sampling an image at computed positions."""

from typing import Any

import torch
from torch import Tensor

from trtgraft.errors import InputError
from trtgraft.torch import _checks as checks
from trtgraft.torch._export import emit, exporting, plugin_node, untraced
from trtgraft.torch._tensors import autocast, dense, empty, run

_MODES = {"bilinear": "linear", "nearest": "nearest", "bicubic": "cubic"}


def grid_sample(
    input: Tensor,
    grid: Tensor,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool | None = None,
) -> Tensor:
    """As `torch.nn.functional.grid_sample`, but `grid` may be float32 beside any `input`."""
    checks.check_tensors(input=input, grid=grid)
    checks.check_choice("mode", mode, _MODES)
    checks.check_choice("padding_mode", padding_mode, ("zeros", "border", "reflection"))
    grid = autocast(grid, torch.float32)
    untraced(_check_grid, input, grid)
    if exporting():
        # PyTorch writes ONNX's own GridSample, but wants one type for both arguments.
        wide = torch.promote_types(input.dtype, grid.dtype)
        return torch.nn.functional.grid_sample(
            _cast(input, wide), _cast(grid, wide), mode, padding_mode, bool(align_corners)
        ).to(input.dtype)
    output: Tensor = _grid_sample(input, grid, _MODES[mode], padding_mode, bool(align_corners))
    return output


def resampler(data: Tensor, warp: Tensor) -> Tensor:
    """Samples NHWC `data` bilinearly at the pixel positions `warp`, `[N, ..., 2]` with x first.

    The image is surrounded by zeros. The result is `[N, ..., C]`.
    """
    checks.check_tensors(data=data, warp=warp)
    warp = autocast(warp, torch.float32)
    shape = untraced(_checked_resampled_shape, data, warp)
    if exporting():
        # TensorRT's plugin takes positions as float32 only.
        node, positions = plugin_node("GraftResampler", {}, -1), _cast(warp, torch.float32)
        return emit(node, [data, positions], shape, lambda: _resampler(data, warp))
    output: Tensor = _resampler(data, warp)
    return output


def _cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Unlike `Tensor.to`, leaves no node in a trace when there is nothing to do."""
    return tensor if tensor.dtype == dtype else tensor.to(dtype)


def _check_grid(input: Tensor, grid: Tensor) -> None:
    checks.check_data("input", input, (4, 5))
    checks.check_alike("grid", grid, input, or_float32=True)
    spatial = input.dim() - 2
    checks.check_shape("grid", grid, [input.shape[0], *[None] * spatial, spatial])
    if any(extent == 0 for extent in input.shape[2:]):
        raise InputError(f"'input' of shape {list(input.shape)} has no pixel to sample")


def _checked_resampled_shape(data: Tensor, warp: Tensor) -> list[int]:
    checks.check_data("data", data, (4,))
    checks.check_alike("warp", warp, data, or_float32=True)
    checks.check_shape("warp", warp, [data.shape[0], *[None] * (warp.dim() - 2), 2])
    return [*warp.shape[:-1], data.shape[3]]


def _attributes(mode: str, padding_mode: str, align_corners: bool) -> dict[str, Any]:
    return {
        "mode": mode,
        "padding_mode": padding_mode,
        "align_corners": int(align_corners),
        "nearest_ties": "pytorch",
    }


def _new_sampled(input: Tensor, grid: Tensor, *_: Any) -> Tensor:
    return empty(input, [*input.shape[:2], *grid.shape[1:-1]])


@torch.library.custom_op("trtgraft::grid_sample", mutates_args=())
def _grid_sample(
    input: Tensor, grid: Tensor, mode: str, padding_mode: str, align_corners: bool
) -> Tensor:
    output = _new_sampled(input, grid)
    attributes = _attributes(mode, padding_mode, align_corners)
    run("GraftGridSample", attributes, [dense(input), grid.contiguous()], [output])
    return output


def _new_sampling_gradients(input: Tensor, grid: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return empty(input), grid.new_empty(grid.shape)


@torch.library.custom_op("trtgraft::grid_sample_backward", mutates_args=())
def _grid_sample_backward(
    input: Tensor, grid: Tensor, grad: Tensor, mode: str, padding_mode: str, align_corners: bool
) -> tuple[Tensor, Tensor]:
    gradients = _new_sampling_gradients(input, grid)
    inputs = [dense(input), grid.contiguous(), dense(grad, input)]
    run("GraftGridSampleGrad", _attributes(mode, padding_mode, align_corners), inputs, gradients)
    return gradients


def _new_resampled(data: Tensor, warp: Tensor) -> Tensor:
    return data.new_empty([*warp.shape[:-1], data.shape[3]])


@torch.library.custom_op("trtgraft::resampler", mutates_args=())
def _resampler(data: Tensor, warp: Tensor) -> Tensor:
    output = _new_resampled(data, warp)
    run("GraftResampler", {}, [data.contiguous(), warp.contiguous()], [output])
    return output


def _new_resampler_gradients(data: Tensor, warp: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return data.new_empty(data.shape), warp.new_empty(warp.shape)


@torch.library.custom_op("trtgraft::resampler_backward", mutates_args=())
def _resampler_backward(data: Tensor, warp: Tensor, grad: Tensor) -> tuple[Tensor, Tensor]:
    gradients = _new_resampler_gradients(data, warp)
    inputs = [tensor.contiguous() for tensor in (data, warp, grad)]
    run("GraftResamplerGrad", {}, inputs, gradients)
    return gradients


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.settings = inputs[2:]


def _differentiate_grid_sample(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return *_grid_sample_backward(*ctx.saved_tensors, grad, *ctx.settings), None, None, None


def _differentiate_resampler(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
    return tuple(_resampler_backward(*ctx.saved_tensors, grad))


_grid_sample.register_fake(_new_sampled)
_grid_sample_backward.register_fake(_new_sampling_gradients)
_grid_sample.register_autograd(_differentiate_grid_sample, setup_context=_save)
_resampler.register_fake(_new_resampled)
_resampler_backward.register_fake(_new_resampler_gradients)
_resampler.register_autograd(_differentiate_resampler, setup_context=_save)
