import numpy as np
import pytest
from onnx.helper import make_node

import onnx_patch
from tests.patterns.checks import assert_same, patched, plugins, refusal
from tests.support.onnx_models import make_model, noise, op_types, run_onnxruntime

FEEDS = {"a": noise(2, 3, 9, 12), "b": noise(2, 5, 4, 6), "c": noise(2, 2, 1, 1)}


def head(feeds=FEEDS, order=("b2", "a", "c2"), resize=None, outputs=("y",), opset=17, **conv):
    """Two enlarged maps and a whole one, concatenated, then Conv and Relu."""
    channels = sum(feeds[name[0]].shape[1] for name in order)
    constants = {
        "weight": noise(conv.pop("filters", 4), channels // conv.get("group", 1), 3, 3),
        "unused": np.float32([]),
    }
    constants["bias"] = noise(len(constants["weight"]))
    nodes = []
    for name in "bc":
        constants[f"{name}_size"] = [*feeds[name].shape[:2], *feeds["a"].shape[2:]]
        inputs = [name, "unused", "unused", f"{name}_size"]
        nodes.append(
            make_node("Resize", inputs, [f"{name}2"], **{"mode": "linear"} | (resize or {}))
        )
    nodes += [
        make_node("Concat", order, ["joined"], axis=1),
        make_node("Conv", ["joined", "weight", "bias"], ["mixed"], **{"pads": [1] * 4} | conv),
        make_node("Relu", ["mixed"], ["y"]),
    ]
    return make_model(nodes, feeds, outputs, constants, opset)


@pytest.mark.parametrize("opset", [11, 17])
@pytest.mark.parametrize("coordinates", ["half_pixel", "pytorch_half_pixel", "align_corners"])
@pytest.mark.parametrize("order", [("b2", "a", "c2"), ("a", "b2", "a")])
def test_products_are_taken_before_the_enlarging(opset, coordinates, order):
    model = head(order=order, resize={"coordinate_transformation_mode": coordinates}, opset=opset)
    result = patched(model, FEEDS, plugins="all")
    assert plugins(result) == {"GraftResizeTaps": 1}
    assert "Relu" not in op_types(result.model)
    lowered = onnx_patch.lower(result.model)
    assert_same(run_onnxruntime(lowered, FEEDS), run_onnxruntime(model, FEEDS))


@pytest.mark.parametrize(
    "change",
    [
        {"pads": [1, 1, 0, 0]},
        {"strides": [2, 2]},
        {"dilations": [2, 2]},
        {"group": 2},
        {"resize": {"mode": "cubic"}},
        {"resize": {"coordinate_transformation_mode": "asymmetric"}},
        {"order": ("b2", "c2")},
        {"outputs": ("y", "joined")},
    ],
    ids=str,
)
def test_near_miss_keeps_its_conv(change):
    assert plugins(patched(head(**change), FEEDS, plugins="all")) == {"GraftResizeConcat": 1}


def test_auto_takes_it_only_where_the_saving_is_large():
    assert "too few" in refusal(onnx_patch.patch(head()), "resize_conv")
    sides = {"a": 128, "b": 32, "c": 16}
    wide = {name: np.empty((1, 512, side, side), np.float32) for name, side in sides.items()}
    assert plugins(onnx_patch.patch(head(wide, filters=128))) == {"GraftResizeTaps": 1}
