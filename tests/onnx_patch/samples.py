"""One small model for each operator, in a spelling that TensorRT lacks or gets wrong."""

from __future__ import annotations

import numpy as np
import onnx

from tests.onnx_patch.helpers import one_node
from tests.support.onnx_models import Array, noise

_X = {"x": noise(2, 4, 7, 9)}
_GRID = _X | {"grid": noise(2, 3, 5, 2)}
_WARP = {"data": noise(2, 4, 5, 3), "warp": noise(2, 6, 2) + 2}
_PAIR = {"a": noise(2, 6, 7, 4), "b": noise(2, 6, 7, 4, seed=1)}
_DEFORM = _X | {"offset": noise(2, 36, 4, 9), "mask": noise(2, 18, 4, 9)}
_BY_SCALES = {"order": ["x", "", "scales"], "mode": "linear"}
_COST = {"max_displacement": 2, "stride_2": 2, "pad": 2}
_GRADIENTS = {"outputs": ["first", "second"]}
_DEFORM_SETTINGS = {"strides": [2, 1], "pads": [1, 1, 1, 1], "group": 2, "offset_group": 2}


def _scales(*factors: float) -> dict[str, Array]:
    return {"scales": np.float32([1, 1, *factors])}


_SAMPLES = {
    "resize_antialias": ("Resize", _X, _scales(0.5, 0.4), _BY_SCALES | {"antialias": 1}),
    "resize_fractional": ("Resize", _X, _scales(1.5, 0.5), _BY_SCALES),
    "resize_axes": ("Resize", _X, {"scales": np.float32([2, 3])}, _BY_SCALES | {"axes": [3, 2]}),
    "resize_opset_10": ("Resize", _X, _scales(0.6, 0.6), {"opset": 10}),
    "pad_wrap": ("Pad", _X, {"pads": [0, 0, 2, 1, 0, 0, 0, 3]}, {"mode": "wrap"}),
    "pad_negative": ("Pad", _X, {"pads": [0, 0, -2, 1, 0, 0, 1, -3]}, {}),
    "grid_sample_linear": ("GridSample", _GRID, None, {"opset": 20, "mode": "linear"}),
    "grid_sample_cubic": ("GridSample", _GRID, None, {"opset": 20, "mode": "cubic"}),
    "grid_sample_volume": (
        "GridSample",
        {"x": noise(2, 2, 3, 4, 5), "grid": noise(2, 2, 3, 2, 3)},
        None,
        {"opset": 20, "padding_mode": "reflection"},
    ),
    "resampler": ("Addons>Resampler", _WARP, None, {"opset": 13}),
    "resampler_grad": ("Addons>ResamplerGrad", _WARP | {"grad": noise(2, 6, 3)}, None, _GRADIENTS),
    "correlation": ("Addons>CorrelationCost", _PAIR, None, _COST | {"kernel_size": 3}),
    "correlation_grad": (
        "Addons>CorrelationCostGrad",
        _PAIR | {"grad": noise(2, 9, 6, 7)},
        None,
        _COST | _GRADIENTS,
    ),
    "deform_conv": (
        "DeformConv",
        _DEFORM,
        {"w": noise(6, 2, 3, 3), "bias": noise(6)},
        _DEFORM_SETTINGS | {"order": ["x", "w", "offset", "bias", "mask"]},
    ),
}
NAMES = tuple(_SAMPLES)


def sample(name: str) -> tuple[onnx.ModelProto, dict[str, Array]]:
    op, feeds, constants, settings = _SAMPLES[name]
    return one_node(op, feeds, constants, **settings), feeds
