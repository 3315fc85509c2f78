"""Extents that look known and are not, which a rewrite must leave to the run."""

import pytest
from onnx.helper import make_node

import onnx_patch
from tests.onnx_patch.helpers import assert_close, run_lowered
from tests.support.onnx_models import make_model, noise, run_onnxruntime
from trtgraft.building import BuildOptions
from trtgraft.building.prepare import graft


def resize_like(tensor):
    return [
        make_node("Shape", [tensor], ["shape"]),
        make_node("Resize", ["a", "", "", "shape"], ["y"], mode="linear"),
    ]


@pytest.mark.parametrize("pool", ["MaxPool", "AveragePool"])
def test_a_last_window_that_starts_in_the_padding(pool):
    window = {"kernel_shape": [2, 2], "strides": [2, 2], "pads": [1, 0, 1, 0], "ceil_mode": 1}
    feeds = {"a": noise(1, 2, 5, 5)}
    model = make_model([make_node(pool, ["a"], ["b"], **window), *resize_like("b")], feeds)
    patched = onnx_patch.patch(model, "all").model
    assert_close(run_lowered(patched, feeds), run_onnxruntime(model, feeds))


def test_axes_of_one_name_that_are_given_different_extents():
    model = make_model(resize_like("b"), {"a": [1, 2, "h", "w"], "b": [1, 2, "h", "w"]})
    before = model.SerializeToString()
    feeds = {"a": noise(1, 2, 4, 4), "b": noise(1, 2, 8, 8)}
    options = BuildOptions("all", opt_shapes={name: x.shape for name, x in feeds.items()})
    patched, _ = graft(model, options, "tensorrt")
    assert_close(run_lowered(patched, feeds), run_onnxruntime(model, feeds))
    assert model.SerializeToString() == before
