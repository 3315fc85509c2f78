"""Depthwise convolutions with what follows them, as libraries export them, and near misses."""

import numpy as np
import pytest
from onnx.helper import make_node

import onnx_patch
from tests.patterns.checks import assert_same, export, patched, plugins, refusal
from tests.support.onnx_models import attributes_of, make_model, noise, op_types, run_onnxruntime

torch = pytest.importorskip("torch")
nn = torch.nn

NAME = "GraftDepthwiseConv"
FEEDS = {"x": noise(2, 8, 9, 11) * 3}
OTHER_SIZE = {"x": noise(3, 8, 6, 13)}
EXPORTS = pytest.mark.parametrize(
    ("dynamo", "dynamic"), [(False, None), *((d, {0: "n", 2: "h", 3: "w"}) for d in (False, True))]
)


def randomised(module):
    torch.manual_seed(0)
    for parameter in module.parameters():
        nn.init.normal_(parameter, std=0.4)
    return module


def exported_and_patched(block, dynamo, dynamic):
    model = export(randomised(block), FEEDS, dynamo=dynamo, dynamic=dynamic)
    result = patched(model, [FEEDS, OTHER_SIZE] if dynamic else FEEDS, plugins="all")
    lowered = onnx_patch.lower(result.model)
    assert_same(run_onnxruntime(lowered, FEEDS), run_onnxruntime(model, FEEDS))
    return result


@EXPORTS
def test_nafnets_block_keeps_only_its_pointwise_convolutions_and_sums(dynamo, dynamic):
    from spandrel.architectures.NAFNet.__arch.NAFNet_arch import NAFBlock

    result = exported_and_patched(NAFBlock(8), dynamo, dynamic)
    assert plugins(result) == {NAME: 2, "GraftGroupNorm": 2}
    assert set(op_types(result.model)) == {*plugins(result), "Conv", "Mul", "Add"}


@EXPORTS
def test_efficientnets_block(dynamo, dynamic):
    from timm.models._efficientnet_blocks import InvertedResidual, SqueezeExcite

    block = InvertedResidual(8, 8, 5, 2, exp_ratio=2, act_layer=nn.SiLU, se_layer=SqueezeExcite)
    result = exported_and_patched(block, dynamo, dynamic)
    assert plugins(result) == {NAME: 1}
    wanted = {"stride": 2, "inner_activation": "silu", "mean": 1}
    assert wanted.items() <= attributes_of(result.model, NAME).items()


@EXPORTS
def test_convnexts_block_with_its_channels_first(dynamo, dynamic):
    from timm.models.convnext import ConvNeXtBlock

    result = exported_and_patched(ConvNeXtBlock(8, conv_mlp=True), dynamo, dynamic)
    assert plugins(result) == {NAME: 1}
    assert attributes_of(result.model, NAME)["optional_inputs"] == "norm"
    assert "Transpose" not in op_types(result.model)


@pytest.mark.parametrize("dynamo", [False, True])
def test_every_activation_is_known_by_its_values(dynamo):
    names = {
        "relu": nn.ReLU(),
        "relu6": nn.ReLU6(),
        "silu": nn.SiLU(),
        "hard_swish": nn.Hardswish(),
        "gelu": nn.GELU(),
        "gelu_tanh": nn.GELU("tanh"),
    }
    layers = (nn.Sequential(nn.Conv2d(8, 8, 3, 1, 1, groups=8), f) for f in names.values())
    nodes = exported_and_patched(nn.Sequential(*layers), dynamo, None).model.graph.node
    found = [a.s.decode() for n in nodes for a in n.attribute if a.name == "inner_activation"]
    assert found == list(names) and len(nodes) == len(names)


def after_convolution(steps, outputs=("y",), shape=(2, 8, 9, 11), kernel=(3, 3), **attributes):
    """A step is an operator, its inputs, its outputs and any attributes. The Conv writes `v`."""
    nodes = [make_node("Conv", ["x", "weight"], ["v"], group=shape[1], **attributes)]
    nodes += [make_node(op, i.split(), o.split(), **dict(*more)) for op, i, o, *more in steps]
    constants = {"weight": noise(shape[1], 1, *kernel), "by_channel": noise(shape[1], 1, 1)}
    constants |= {f"f{number}": np.float32(number) for number in (0, 1.702, 6, 6.1)}
    constants |= {f"i{number}": [number] for number in (0, 1, 2, 4, 8, -4)}
    return make_model(nodes, {"x": shape}, outputs, constants)


SPLIT = ("Split", "v", "a b", {"axis": 1, "num_outputs": 2})
PRODUCT = ("Mul", "a b", "y")
SIGMOID = ("Sigmoid", "v", "s")
EXCITE = [("GlobalAveragePool", "v", "m"), ("Mul", "v m", "y")]
FOLLOWERS = {
    "a gate": ([SPLIT, PRODUCT], []),
    "an activated gate": ([SPLIT, ("Relu", "a", "r"), ("Mul", "b r", "y")], []),
    "a gate of slices": (
        [("Slice", "v i-4 i8 i1", "a"), ("Slice", "v i0 i4 i1", "b"), PRODUCT],
        [],
    ),
    "the second half activated": (
        [SPLIT, ("Relu", "b", "r"), ("Mul", "a r", "y")],
        ["Split", "Relu", "Mul"],
    ),
    "a half squared": ([SPLIT, ("Mul", "a a", "y")], ["Split", "Mul"]),
    "halves added": ([SPLIT, ("Add", "a b", "y")], ["Split", "Add"]),
    "halves of the batch": (
        [("Split", "v", "a b", {"axis": 0, "num_outputs": 2}), PRODUCT],
        ["Split", "Mul"],
    ),
    "every other channel": (
        [("Slice", "v i0 i8 i1 i2", "a"), ("Slice", "v i4 i8 i1", "b"), PRODUCT],
        ["Slice", "Slice", "Mul"],
    ),
    "a half that is read again": (
        [SPLIT, ("Mul", "a b", "p"), ("Add", "p b", "y")],
        ["Split", "Mul", "Add"],
    ),
    "relu6": ([("Clip", "v f0 f6", "y")], []),
    "nearly relu6": ([("Clip", "v f0 f6.1", "y")], ["Clip"]),
    "silu": ([SIGMOID, ("Mul", "s v", "y")], []),
    "quick gelu": (
        [("Mul", "v f1.702", "t"), ("Sigmoid", "t", "s"), ("Mul", "v s", "y")],
        ["Mul", "Sigmoid", "Mul"],
    ),
    "a sigmoid that is read again": (
        [SIGMOID, ("Mul", "v s", "t"), ("Mul", "s by_channel", "u"), ("Add", "t u", "y")],
        ["Sigmoid", "Mul", "Mul", "Add"],
    ),
    "a mean": (EXCITE, ["Mul"]),
    "a mean from before the activation": (
        [EXCITE[0], ("Relu", "v", "r"), ("Mul", "r m", "y")],
        ["Relu", "Mul"],
    ),
    "a mean of columns": ([("ReduceMean", "v i2", "m"), EXCITE[1]], ["ReduceMean", "Mul"]),
}


@pytest.mark.parametrize("name", FOLLOWERS)
def test_what_follows_is_fused_only_where_the_meaning_stays(name):
    steps, left = FOLLOWERS[name]
    model = after_convolution(steps, pads=[1, 0, 2, 1], strides=[2, 2])
    assert sorted(op_types(patched(model, FEEDS, plugins="all").model)) == sorted([NAME, *left])


@pytest.mark.parametrize("name", ["a gate", "silu"])
def test_an_output_of_the_model_is_not_fused_away(name):
    result = patched(after_convolution(FOLLOWERS[name][0], ["y", "v"]), FEEDS, plugins="all")
    assert "Mul" in op_types(result.model)


@pytest.mark.parametrize(
    ("attributes", "reason"),
    [
        ({"kernel": (3, 5)}, "kernel"),
        ({"strides": [1, 2]}, "strides"),
        ({"dilations": [2, 2]}, "dilated"),
        ({"auto_pad": "SAME_UPPER"}, "padding"),
    ],
)
def test_other_convolutions_stay(attributes, reason):
    result = patched(after_convolution([], ["v"], **attributes), FEEDS, plugins="all")
    assert reason in refusal(result, "depthwise_conv")


@pytest.mark.parametrize(
    ("steps", "shape", "reason"),
    [
        (EXCITE, (8, 64, 66, 66), None),
        (EXCITE, (1, 64, 16, 16), "too few"),
        (EXCITE, (8, 60, 66, 66), "multiple of 8"),
        ([("Relu", "v", "y")], (8, 64, 66, 66), "no norm, gate or mean"),
    ],
)
def test_auto_weighs_the_size_and_what_is_absorbed(steps, shape, reason):
    result = onnx_patch.patch(after_convolution(steps, shape=shape))
    assert reason in refusal(result, "depthwise_conv") if reason else plugins(result) == {NAME: 1}
