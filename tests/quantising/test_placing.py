"""Which tensors get a Q/DQ pair, and what each TensorRT is given."""

from collections import defaultdict
from types import SimpleNamespace

import numpy as np
import onnx
import pytest

import trtgraft
from onnx_patch.releases import Release
from tests.quantising.models import Network, residual, samples, split_and_joined
from tests.support.onnx_models import op_types, run_onnxruntime
from trtgraft.building.options import BuildOptions
from trtgraft.building.preparation import prepare
from trtgraft.building.progress import silent
from trtgraft.errors import InputError
from trtgraft.inputs import resolve_inputs
from trtgraft.quantising.study import Study


def placed(model, release=None, shape=(1, 16, 8, 8), **options):
    given = resolve_inputs(model, BuildOptions(precision="int8", **options), samples(4, shape))
    tensorrt = release and SimpleNamespace(release=release, can_run=lambda: "no GPU")
    return prepare(model, Study(model, given, silent).options, tensorrt).model


def scales(model):
    """By node, the scale of each input that is quantised."""
    weights = {each.name: onnx.numpy_helper.to_array(each) for each in model.graph.initializer}
    pairs = {n.output[0]: n.input[1] for n in model.graph.node if n.op_type == "DequantizeLinear"}
    found = defaultdict(dict)
    for node in model.graph.node:
        for index, name in enumerate(node.input):
            if name in pairs:
                found[node.name][index] = weights[pairs[name]]
    return dict(found)


def test_layers_and_skips_get_pairs_and_the_last_layer_none():
    model = placed(residual(), Release((8, 6)))
    found = scales(model)
    ports = {name: list(inputs) for name, inputs in found.items()}
    assert ports == {"stem": [0, 1], "a": [0, 1], "b": [0, 1], "sum": [1], "c": [0, 1]}
    assert found["a"][0].shape == () and found["a"][1].shape == (16,)
    nodes = {node.name: node for node in model.graph.node}
    assert nodes["a"].input[0] == nodes["sum"].input[1]
    (expected,), (actual,) = (run_onnxruntime(m, samples(1)[0]) for m in (residual(), model))
    assert 1e-3 < np.linalg.norm(actual - expected) / np.linalg.norm(expected) < 0.04


def test_no_pair_goes_inside_a_silu_and_one_between_it_and_a_sum():
    model = placed(split_and_joined(), Release((8, 6)))
    ports = {name: list(inputs) for name, inputs in scales(model).items()}
    layers = {name: [0, 1] for name in ("stem", "a", "b", "mix")}
    assert ports == layers | {"split": [0], "sum": [0, 1], "join": [0, 1]}
    assert "Round" not in op_types(model)


@pytest.mark.parametrize(
    ("order", "count"),
    [("left right sum_out", 2), ("sum_out left right", 2), ("right left sum_out", 3)],
)
def test_a_concat_takes_a_splits_input_for_its_parts_in_order(order, count):
    model = split_and_joined()
    next(node for node in model.graph.node if node.name == "join").input[:] = order.split()
    quantised = placed(model, Release((8, 6)))
    assert len(scales(quantised)["join"]) == count
    assert op_types(quantised).count("QuantizeLinear") == 9 + count
    (expected,), (actual,) = (run_onnxruntime(m, samples(1)[0]) for m in (model, quantised))
    assert np.linalg.norm(actual - expected) / np.linalg.norm(expected) < 0.06


@pytest.mark.engine
def test_a_detectors_block_builds_in_int8_at_once(tmp_path):
    options = {"optimization_level": 0, "tune": False, "max_loss": 0.2, "precision": "int8"}
    result = trtgraft.build(split_and_joined(), tmp_path / "engine", inputs=samples(), **options)
    assert [trial.problem for trial in result.trials] == [None]
    assert result.check.passed and result.precision == "int8 and fp16"


def test_a_neck_shares_one_scale_and_gets_no_plugin():
    net = Network()
    net.constants["twice"] = np.float32([1, 1, 2, 2])
    fine = net.conv("fine", "x")
    pooled = net.add("MaxPool", "pool", net.conv("mid", fine), kernel_shape=[2, 2], strides=[2, 2])
    up = net.add("Resize", "up", net.conv("coarse", pooled), "", "twice", mode="linear")
    joined = net.conv("mix", net.add("Concat", "join", up, fine, axis=1), 32)
    model = placed(net.model(net.conv("head", joined)), Release((8, 6)))
    found = scales(model)
    assert found["up"][0] == found["join"][0] == found["join"][1] == found["mix"][0]
    assert found["pool"][0] == found["coarse"][0] != found["mix"][0]
    assert "Resize" in op_types(model)


def test_a_scaled_branch_is_still_summed_inside_its_convolution():
    net = Network()
    net.constants["fifth"] = np.float32(0.2)
    x = net.conv("first", "x")
    y = net.add("Mul", "scaled", "fifth", net.conv("branch", x, relu=False))
    y = net.conv("after", net.add("Add", "sum", y, x))
    assert list(scales(placed(net.model(net.conv("head", y))))["sum"]) == [1]


@pytest.mark.parametrize("ending", ["relu", "silu", "sum"])
def test_a_depthwise_layer_is_in_int8_only_between_others(ending):
    net = Network()
    x = net.conv("first", "x")
    y = net.conv("depthwise", x, group=16, relu=ending == "relu")
    if ending == "silu":
        y = net.add("Mul", "silu", y, net.add("Sigmoid", "gate", y))
    y = net.conv("after", net.add("Add", "sum", y, x) if ending == "sum" else y)
    found = scales(placed(net.model(net.conv("head", y))))
    assert set(found) == {"first", "after"} | (set() if ending == "sum" else {"depthwise"})


def test_narrow_layers_stay_in_floats_but_for_the_first():
    net = Network()
    x = net.conv("wide", net.conv("narrow", net.conv("first", "x", 3), 16, 8), 8)
    model = net.model(net.conv("head", net.conv("inner", x)), (1, 3, 8, 8))
    assert set(scales(placed(model, shape=(1, 3, 8, 8)))) == {"first", "inner"}


def test_flags_keep_layers_out():
    model = residual()
    assert set(scales(placed(model, no_int8=["st*"], fp32=["b"], keep=["c"]))) == {"a"}
    assert not scales(placed(model, no_int8=["Conv"]))
    with pytest.raises(InputError, match="--no-int8 names 'z'"):
        placed(model, no_int8=["z"])


def test_an_old_opset_is_raised_for_scales_by_channel():
    model = placed(residual(opset=11), Release((8, 6)))
    assert model.opset_import[0].version == 13 and len(scales(model)) == 5


def test_a_strongly_typed_tensorrt_gets_casts_only_at_the_ends():
    model = placed(residual(), Release((11, 0)))
    assert op_types(model).count("Cast") == 2
    wide = scales(placed(residual(), Release((8, 6))))
    for name, inputs in scales(model).items():
        for index, scale in inputs.items():
            assert scale.dtype == np.float16 and np.array_equal(scale, wide[name][index])
