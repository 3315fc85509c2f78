"""Dense blocks, as a library exports them, and near misses."""

import numpy as np
import pytest
from onnx.helper import make_node

import onnx_patch
from tests.patterns.checks import assert_same, export, patched, plugins, refusal
from tests.support.onnx_models import make_model, noise, op_types, run_onnxruntime
from trtgraft.building.options import BuildOptions
from trtgraft.building.preparation import prepare

NAME = "GraftConcatConv"
FEEDS = {"x": noise(2, 8, 9, 11)}
SUM = [("Mul", "v factor", "scaled"), ("Add", "scaled x", "y")]


def dense_block(ending=SUM, outputs=("y",), shape=(2, 8, 9, 11), filters=8, again="x", **conv):
    """Two convolutions of Concats, the second with `conv` for its attributes."""
    channels, last = shape[1], ["g", *again.split(), "b"]
    joined = (len(last) - 1) * channels + 8
    constants = {
        "w1": noise(8, 2 * channels, 3, 3) / 8,
        "w2": noise(filters, joined // conv.get("group", 1), 3, 3) / 8,
        "bias": noise(filters),
        "factor": np.float32(0.2),
        "factors": noise(8, 1, 1),
        "deep": noise(1, 1, 1, 1, 1),
    }
    nodes = [
        *(make_node(op, ["x"], [name]) for op, name in (("Sin", "a"), ("Cos", "g"))),
        make_node("Concat", ["x", "a"], ["first"], axis=1),
        make_node("Conv", ["first", "w1"], ["b"], pads=[1] * 4),
        make_node("Concat", last, ["second"], axis=-3),
        make_node("Conv", ["second", "w2", "bias"], ["v"], **{"pads": [1] * 4} | conv),
        *(make_node(op, inputs.split(), [name]) for op, inputs, name in ending),
    ]
    return make_model(nodes, {"x": shape}, outputs, constants)


@pytest.mark.parametrize(
    ("dynamo", "dynamic"), [(False, None), *((d, {0: "n", 2: "h", 3: "w"}) for d in (False, True))]
)
def test_esrgans_block_keeps_no_concat(dynamo, dynamic):
    pytest.importorskip("torch").manual_seed(0)
    from spandrel.architectures.__arch_helpers.block import ResidualDenseBlock_5C

    model = export(ResidualDenseBlock_5C(8, gc=16), FEEDS, dynamo=dynamo, dynamic=dynamic)
    result = patched(model, [FEEDS, {"x": noise(3, 8, 1, 6)}] if dynamic else FEEDS, plugins="all")
    assert op_types(result.model) == ["Conv", "LeakyRelu", *[NAME] * 4]
    lowered = onnx_patch.lower(result.model)
    assert_same(run_onnxruntime(lowered, FEEDS), run_onnxruntime(model, FEEDS))


@pytest.mark.parametrize(
    ("ending", "outputs", "left"),
    [
        (SUM, ["y"], []),
        ([("Add", "x v", "sum"), ("Relu", "sum", "y")], ["y"], []),
        ([("Div", "v factor", "scaled"), ("Add", "x scaled", "y")], ["y"], []),
        (SUM, ["y", "scaled"], ["Mul", "Add"]),
        ([("Relu", "v", "positive"), ("Add", "positive x", "y")], ["y"], ["Add"]),
        ([("Mul", "v factors", "scaled"), ("Add", "x scaled", "y")], ["y"], ["Mul", "Add"]),
        ([("Mul", "v deep", "scaled"), ("Add", "x scaled", "y")], ["y"], ["Mul", "Add"]),
        ([("Add", "v factors", "y")], ["y"], ["Add"]),
        ([("Add", "v v", "y")], ["y"], ["Add"]),
        ([("Sub", "v x", "y")], ["y"], ["Sub"]),
    ],
    ids=str,
)
def test_what_follows_is_absorbed_only_if_it_is_a_factor_and_a_sum(ending, outputs, left):
    result = patched(dense_block(ending, outputs), FEEDS, plugins="all")
    assert op_types(result.model) == ["Sin", "Cos", NAME, NAME, *left]


@pytest.mark.parametrize(
    "change",
    [
        {"pads": [2, 2, 0, 0]},
        {"strides": [2, 2]},
        {"dilations": [2, 2]},
        {"group": 2},
        {"outputs": ("v", "second")},
        {"again": "x " * 6},
    ],
    ids=str,
)
def test_a_near_miss_keeps_its_conv(change):
    model = dense_block((), **{"outputs": ["v"]} | change)
    assert plugins(patched(model, FEEDS, plugins="all")) == {NAME: 1}


def test_a_result_whose_shape_is_read_is_computed_once():
    ending = [("Shape", "v", "size"), ("Expand", "factors size", "wide"), ("Add", "v wide", "y")]
    result = patched(dense_block(ending, shape=("n", 8, "h", "w")), FEEDS, plugins="all")
    assert plugins(result) == {NAME: 2} and "Conv" not in op_types(result.model)


def test_maps_in_one_concat_each_are_left_to_tensorrt():
    assert not plugins(onnx_patch.patch(dense_block(again="g"), "all"))


@pytest.mark.parametrize(
    ("change", "precision", "reason"),
    [
        ({}, "fp32", "only in fp16"),
        ({"filters": 72}, "fp16", "over 64 filters"),
        ({"filters": 12}, "fp16", "multiples of 8"),
        ({"shape": (1, 8, 64, 64)}, "fp16", "too few"),
    ],
)
def test_auto_takes_it_only_where_it_pays(change, precision, reason):
    block = {"ending": (), "outputs": ["v"], "shape": (1, 8, 256, 256)}
    assert plugins(prepare(dense_block(**block), BuildOptions(precision="fp16"), None)) == {NAME: 2}
    result = prepare(dense_block(**block | change), BuildOptions(precision=precision), None)
    assert reason in refusal(result, "concat_conv")
