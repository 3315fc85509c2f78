"""Sampling at given positions."""

from typing import Any

from trtgraft.ops._call import call

_MODES = {"bilinear": "linear", "bicubic": "cubic"}


def grid_sample(
    x: Any,
    grid: Any,
    *,
    mode: str = "linear",
    padding_mode: str = "zeros",
    align_corners: bool = False,
    stream: Any = None,
) -> Any:
    """ONNX's GridSample: samples NCHW or NCDHW `x` at the positions, from -1 to 1, of `grid`.

    `grid` is [N, H, W, 2] or [N, D, H, W, 3], with x first, in float32 or the type of `x`.
    """
    attributes = {
        "mode": _MODES.get(mode, mode),
        "padding_mode": padding_mode,
        "align_corners": align_corners,
    }
    return call("GraftGridSample", [x, grid], attributes, stream=stream)[0]


def resampler(data: Any, warp: Any, *, stream: Any = None) -> Any:
    """Samples NHWC `data`, surrounded by zeros, bilinearly at pixel positions.

    `warp` is [N, ..., 2], with x first, and the result is [N, ..., C].
    """
    return call("GraftResampler", [data, warp], {}, stream=stream)[0]
