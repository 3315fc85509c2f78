"""Upsampling as a ConvTranspose, compared with ONNX Runtime on the untouched file."""

import numpy as np
import pytest
from onnx.helper import make_node

from tests.runtime.test_savings import prepared
from tests.support.onnx_models import make_model, noise, op_types

IMAGE = {"x": noise(2, 36, 5, 7)}
TORCH = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}


def rewritten(nodes, constants, outputs=("y",), **options):
    model = make_model(nodes, IMAGE, list(outputs), constants)
    options = {"plugins": "all", "precision": "fp16", "keep": ["resize"]} | options
    return "ConvTranspose" in op_types(prepared(model, IMAGE, **options).model)


def resized_and_convolved(resize=TORCH, scales=(2, 2), conv=None, size=3, **options):
    nodes = [
        make_node("Resize", ["x", "", "scales"], ["large"], **resize),
        make_node("Conv", ["large", "w", "b"], ["y"], **{"pads": [1] * 4} | (conv or {})),
    ]
    weights = {"w": noise(5, 36, size, size), "b": noise(5)}
    return rewritten(nodes, weights | {"scales": np.float32([1, 1, *scales])}, **options)


@pytest.mark.parametrize("resize", [TORCH, {}, {"nearest_mode": "round_prefer_ceil"}])
def test_a_doubled_map_is_not_stored(resize):
    assert resized_and_convolved(resize)


@pytest.mark.parametrize(
    "change",
    [
        {"resize": {"mode": "linear"}},
        {"resize": {"nearest_mode": "floor"}},
        {"resize": TORCH | {"nearest_mode": "ceil"}},
        {"resize": {"coordinate_transformation_mode": "align_corners"}},
        {"scales": (2, 1)},
        {"scales": (2.1, 2.1)},
        {"conv": {"pads": [0] * 4}},
        {"conv": {"strides": [2, 2]}},
        {"conv": {"dilations": [2, 2]}},
        {"size": 5},
        {"outputs": ("y", "large")},
        {"plugins": "auto"},
        {"precision": "fp32"},
    ],
    ids=str,
)
def test_near_misses_stay(change):
    assert not resized_and_convolved(**change)


def test_a_resize_that_no_plugin_takes_stays():
    nodes = [
        make_node("Upsample", ["x"], ["large"], scales=[1.0, 1.0, 1.3333, 1.3333]),
        make_node("Conv", ["large", "w"], ["y"], pads=[1] * 4),
    ]
    model = make_model(nodes, {"x": [2, 36, "h", "w"]}, ["y"], {"w": noise(5, 36, 3, 3)}, opset=8)
    shapes = {"min_shapes": {"x": (2, 36, 2, 2)}, "opt_shapes": {"x": IMAGE["x"].shape}}
    result = prepared(model, IMAGE, precision="fp16", max_shapes={"x": (2, 36, 9, 9)}, **shapes)
    assert "ConvTranspose" not in op_types(result.model)


def shuffled(last, factor=2, mode="CRD"):
    nodes = [
        make_node("Conv", ["x", "w"], ["deep"]),
        make_node("DepthToSpace", ["deep"], ["large"], blocksize=factor, mode=mode),
        make_node(last, ["large", "v"], ["y"]),
    ]
    return rewritten(nodes, {"w": noise(72, 36, 1, 1), "v": noise(2, 72 // factor**2, 1, 1)})


@pytest.mark.parametrize("mode", ["CRD", "DCR"])
@pytest.mark.parametrize("factor", [2, 3])
def test_pixels_are_shuffled_as_depth_to_space_does(mode, factor):
    assert shuffled("Conv", factor, mode)


def test_a_shuffle_stays_where_an_overflow_would_not_spread_anyway():
    assert not shuffled("Min")
