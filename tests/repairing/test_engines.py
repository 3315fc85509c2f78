"""Checks and repairs of real engines."""

import numpy as np
import pytest
from onnx.helper import make_node

import trtgraft
from tests.repairing import faulty
from tests.repairing.faulty import network, plant
from tests.support.onnx_models import make_model, noise

pytestmark = pytest.mark.engine
QUICK = {"optimization_level": 0, "timing_cache": None}


def split_attention():
    """Queries, keys and values cut from one projection, which TensorRT 8.6 miscompiles."""
    nodes = [
        make_node("MatMul", ["x", "w"], ["product"]),
        make_node("Add", ["product", "b"], ["qkv"]),
        make_node("Reshape", ["qkv", "heads"], ["cut"]),
        make_node("Transpose", ["cut"], ["stacked"], perm=[2, 0, 3, 1, 4]),
        make_node("Split", ["stacked", "ones"], ["q0", "k0", "v0"], axis=0),
        *(make_node("Squeeze", [f"{name}0", "first"], [name]) for name in "qkv"),
        make_node("Transpose", ["k"], ["across"], perm=[0, 1, 3, 2]),
        make_node("MatMul", ["q", "across"], ["scores"]),
        make_node("Mul", ["scores", "scale"], ["scaled"]),
        make_node("Softmax", ["scaled"], ["weights"], axis=-1),
        make_node("MatMul", ["weights", "v"], ["mixed"]),
        make_node("Transpose", ["mixed"], ["tokens"], perm=[0, 2, 1, 3]),
        make_node("Reshape", ["tokens", "merged"], ["joined"]),
        make_node("MatMul", ["joined", "out"], ["y"]),
    ]
    weights = {"w": noise(32, 96) / 6, "b": noise(96), "out": noise(32, 32) / 6}
    shapes = {"heads": [1, 50, 3, 4, 8], "ones": [1, 1, 1], "first": [0], "merged": [1, 50, 32]}
    constants = {**weights, **shapes, "scale": np.float32(8**-0.5)}
    return make_model(nodes, {"x": [1, 50, 32]}, constants=constants, opset=17)


def test_a_split_attention_comes_out_right_or_not_at_all(tmp_path):
    for precision in ("fp32", "fp16"):
        path = tmp_path / precision
        try:
            trtgraft.build(split_attention(), path, precision=precision, **QUICK)
        except trtgraft.CheckError:
            assert not path.exists()
        else:
            assert trtgraft.compare(split_attention(), path, inputs={"x": noise(1, 50, 32)}).passed


def test_a_miscompiled_region_gets_a_barrier_in_its_engine(monkeypatch, tmp_path):
    plant(monkeypatch, faulty.miscompiles("head1_bias", "turn1"))
    result = trtgraft.build(network(), tmp_path / "engine", **QUICK)
    assert [repair.flags for repair in result.repairs] == ["--barrier head1_bias_out"]
    assert result.check.passed and b"GraftBarrier" in result.path.read_bytes()


def overflowing():
    """The hidden values pass 65,504, and are so many that TensorRT does choose float16 for them."""
    nodes = [
        make_node("Conv", ["x", "up"], ["huge"], "up", pads=[1] * 4),
        make_node("Conv", ["huge", "down"], ["y"], "down", pads=[1] * 4),
    ]
    constants = {"up": noise(64, 64, 3, 3) * 4000, "down": noise(64, 64, 3, 3, seed=1) / 4000}
    return make_model(nodes, {"x": [4, 64, 64, 64]}, constants=constants), {
        "x": noise(4, 64, 64, 64)
    }


def test_values_that_overflow_are_really_kept_in_fp32(tmp_path):
    model, feeds = overflowing()
    options = {"precision": "fp16", "inputs": feeds, **QUICK, "optimization_level": 1}
    with pytest.raises(trtgraft.CheckError):
        trtgraft.build(model, tmp_path / "engine", repair_seconds=0, **options)
    result = trtgraft.build(model, tmp_path / "engine", **options)
    assert [repair.option for repair in result.repairs] == ["fp32"]
    assert "*" not in result.repairs[0].value
    assert result.check.passed and trtgraft.compare(model, result.path, inputs=feeds).passed


def test_a_session_refuses_a_wrong_engine(monkeypatch):
    plant(monkeypatch, faulty.always_wrong("act3"))
    with pytest.raises(trtgraft.CheckError):
        trtgraft.Session(network(), repair_seconds=0, **QUICK)
    trtgraft.Session(network(), check="off", **QUICK).close()


def test_an_engine_with_speed_ups_is_timed_against_one_without(tmp_path):
    resize = make_node("Resize", ["x", "", "scales"], ["y"], mode="linear")
    model = make_model(
        [resize], {"x": [1, 8, 64, 64]}, constants={"scales": np.float32([1, 1, 2, 2])}
    )
    result = trtgraft.build(model, tmp_path / "engine", **QUICK)
    assert [trial.options.plugins for trial in result.trials] == ["auto", "required"]
    assert all(trial.check.passed and trial.milliseconds > 0 for trial in result.trials)
    assert (b"GraftResize" in result.path.read_bytes()) == result.trials[0].chosen


@pytest.mark.parametrize("name", ["act3", "turn1"])
def test_a_wrong_standard_layer_is_named(name, monkeypatch):
    plant(monkeypatch, faulty.always_wrong(name))
    comparison = trtgraft.compare(network(), precision="fp16", plugins="all", fuse=False, **QUICK)
    assert comparison.failed and comparison.culprit.node == name


def test_a_wrong_plugin_is_named_and_left_out(monkeypatch, tmp_path):
    plant(monkeypatch, faulty.wrong_plugin("up1"))
    result = trtgraft.build(network(), tmp_path / "engine", plugins="all", fuse=False, **QUICK)
    assert result.check.passed and result.check.culprit.node == "up1"
    assert [repair.flags for repair in result.repairs] == ["--keep up1"]


def test_outputs_come_in_the_models_order():
    names = ["late", "early"]
    nodes = [make_node("Relu", ["x"], ["early"]), make_node("Sqrt", ["early"], ["late"])]
    with trtgraft.Session(make_model(nodes, {"x": [2, 3]}, names), **QUICK) as session:
        assert list(session.run({"x": noise(2, 3)})) == names
