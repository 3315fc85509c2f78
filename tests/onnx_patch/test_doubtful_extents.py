"""Extents that look known and are not, which a rewrite must leave to the run."""

import numpy as np
import pytest
from onnx.helper import make_node

import onnx_patch
from tests.onnx_patch.helpers import assert_close, run_lowered
from tests.support.onnx_models import make_model, noise, run_onnxruntime
from trtgraft.building.options import BuildOptions
from trtgraft.building.preparation import prepare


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


SAME = {"kernel_shape": [3, 3], "strides": [2, 2], "auto_pad": "SAME_UPPER"}
HEADS = {"q_num_heads": 2, "kv_num_heads": 2}


@pytest.mark.parametrize(
    ("op", "inputs", "attributes"),
    [
        (
            "ConvTranspose",
            [noise(1, 2, 5, 5), noise(2, 2, 3, 3)],
            SAME | {"output_padding": [1, 1]},
        ),
        ("AveragePool", [noise(1, 2, 9, 9)], SAME | {"dilations": [2, 2]}),
        ("Range", list(np.float32([-1, 0.7, 0.1])), {}),
        ("Slice", [noise(6), [4], [2**63 - 1], [0], [-1]], {}),
    ],
)
def test_extents_on_which_onnx_and_a_runtime_disagree(op, inputs, attributes):
    constants = {f"c{index}": array for index, array in enumerate(inputs)}
    assert_keeps_shape(make_node(op, list(constants), ["t"], **attributes), {}, {}, constants)


def test_attention_over_symbolic_extents():
    node = make_node("Attention", ["x", "x", "x"], ["t"], **HEADS)
    assert_keeps_shape(node, {"x": ["n", "tokens", "channels"]}, {"x": noise(1, 3, 8)}, {})


def assert_keeps_shape(node, inputs, feeds, constants):
    nodes = [
        node,
        make_node("Shape", ["t"], ["shape"]),
        make_node("Gather", ["shape", "last"], ["n"]),
    ]
    nodes.append(make_node("Neg", ["n"], ["y"]))
    model = make_model(nodes, inputs, {"y": np.int64}, constants | {"last": -1}, opset=23)
    patched = onnx_patch.patch(model).model
    assert run_onnxruntime(patched, feeds) == run_onnxruntime(model, feeds)


def test_half_precision_grids_of_unknown_shapes_are_not_taken_for_equal():
    shapes = {"x": (1, 1, 4, 4), "first": (1, 2, 2, 2), "second": (1, 5, 3, 2)}
    feeds = {name: noise(*shape).astype(np.float16) for name, shape in shapes.items()}
    nodes = [
        make_node("GridSample", ["x", "first"], ["a"]),
        make_node("GridSample", ["x", "second"], ["b"]),
        *resize_like("b"),
    ]
    model = make_model(nodes, feeds, {"y": np.float16})
    for grid in model.graph.input[1:]:
        grid.type.tensor_type.ClearField("shape")
    patched = onnx_patch.patch(model, "all").model
    assert_close(
        run_onnxruntime(onnx_patch.lower(patched), feeds), run_onnxruntime(model, feeds), 5e-3
    )


def test_axes_of_one_name_that_are_given_different_extents():
    model = make_model(resize_like("b"), {"a": [1, 2, "h", "w"], "b": [1, 2, "h", "w"]})
    before = model.SerializeToString()
    feeds = {"a": noise(1, 2, 4, 4), "b": noise(1, 2, 8, 8)}
    options = BuildOptions("all", opt_shapes={name: x.shape for name, x in feeds.items()})
    patched = prepare(model, options, None).model
    assert_close(run_lowered(patched, feeds), run_onnxruntime(model, feeds))
    assert model.SerializeToString() == before
