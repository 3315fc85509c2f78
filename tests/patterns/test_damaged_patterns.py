"""A damaged pattern gives a model or a `ModelError`, never another exception."""

import contextlib
import random

import onnx
import pytest
from onnx.helper import make_node

import onnx_patch
from tests.onnx_patch.test_damaged_models import damage
from tests.patterns import test_epilogues as epilogues
from tests.patterns import test_resize_fusions as resizes
from tests.patterns.test_concat_conv import dense_block
from tests.patterns.test_depthwise_conv import after_convolution
from tests.support.onnx_models import make_model, noise

HEAD = [
    resizes.resize("b", "b2"),
    make_node("Add", ["b2", "skip"], ["sum"]),
    resizes.resize("c", "c4", "quadruple"),
    make_node("Concat", ["sum", "c4"], ["joined"], axis=1),
    resizes.resize("joined", "up"),
    make_node("Softmax", ["up"], ["scores"], axis=1),
    make_node("ArgMax", ["scores"], ["y"], axis=1),
]
BLOCK = [
    make_node("DeformConv", ["x", "weight", "offset"], ["c"]),
    epilogues.normalise("c", "normal"),
    make_node("Mul", ["normal", "channels"], ["scaled"]),
    make_node("LeakyRelu", ["scaled"], ["y"], alpha=0.1),
]
NORM = [
    make_node("Reshape", ["x", "grouped"], ["runs"]),
    make_node("InstanceNormalization", ["runs", "ones", "ones"], ["normal"]),
    make_node("Reshape", ["normal", "whole"], ["image"]),
    make_node("Mul", ["image", "channels"], ["scaled"]),
    make_node("Sigmoid", ["scaled"], ["gate"]),
    make_node("Mul", ["scaled", "gate"], ["gated"]),
    make_node("Add", ["gated", "x"], ["y"]),
]
NORM_CONSTANTS = {"grouped": [0, 2, -1], "ones": noise(2), "whole": [1, 4, 3, 5]}
CHANNEL_NORM = [
    ("ReduceMean", "v i1", "mean"),
    ("Sub", "v mean", "centred"),
    ("Mul", "centred centred", "squares"),
    ("ReduceMean", "squares i1", "variance"),
    ("Add", "variance f6", "sum"),
    ("Sqrt", "sum", "root"),
    ("Div", "centred root", "normal"),
    ("Mul", "normal by_channel", "scaled"),
    ("Transpose", "scaled", "last", {"perm": [0, 2, 3, 1]}),
    ("LayerNormalization", "last f6 f0", "again"),
    ("Transpose", "again", "y", {"perm": [0, 3, 1, 2]}),
]
GATE = [
    ("Slice", "v i0 i4 i1", "a"),
    ("Slice", "v i4 i8 i1", "b"),
    ("Clip", "a f0 f6", "clipped"),
    ("Mul", "clipped b", "gated"),
    ("GlobalAveragePool", "gated", "mean"),
    ("Mul", "gated mean", "y"),
]
MODELS = {
    "dense block": dense_block(),
    "channel norm": after_convolution(CHANNEL_NORM),
    "gate": after_convolution(GATE, pads=[1] * 4, strides=[2, 2], kernel_shape=[3, 3]),
    "norm": make_model(
        NORM, {"x": (1, 4, 3, 5)}, ["y"], NORM_CONSTANTS | {"channels": noise(4, 1, 1)}
    ),
    "head": make_model(
        HEAD, resizes.pyramid() | {"skip": noise(2, 5, 8, 12)}, resizes.LABELS, resizes.CONSTANTS
    ),
    "transposed": make_model(resizes.transposed(), {"x": (2, 4, 5, 3)}, ["y"], resizes.CONSTANTS),
    "block": make_model(BLOCK, epilogues.FEEDS, ["y"], epilogues.CONSTANTS),
}


@pytest.mark.parametrize("name", MODELS)
def test_only_model_errors_escape(name):
    chance, patched = random.Random(name), 0
    for _ in range(150):
        model = onnx.ModelProto()
        model.CopyFrom(MODELS[name])
        damage(model, chance)
        with contextlib.suppress(onnx_patch.ModelError):
            patched += bool(onnx_patch.patch(model, "all").model.graph.node)
    assert patched > 30
