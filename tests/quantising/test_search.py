"""What `build --int8` chooses. The CPU path stands in for the engine, with made-up times."""

import shlex

import numpy as np
import onnx
import pytest

import trtgraft
from tests.quantising.models import residual, samples, with_products
from tests.repairing import faulty
from tests.support.cli import run_cli
from trtgraft.searching import int8


def int8_layers(candidate):
    return {e.node for e in candidate.report.entries if e.reason == "it computes in int8"}


@pytest.fixture
def builds(monkeypatch):
    """The int8 layers of each engine that is built. Each layer saves time."""
    faulty.stand_in(monkeypatch)
    made, build = [], faulty.OnTheCpu.build

    def counted(*arguments, **keywords):
        made.append(int8_layers(candidate := build(*arguments, **keywords)))
        return candidate

    monkeypatch.setattr(faulty.OnTheCpu, "build", counted)
    takes(monkeypatch, lambda layers: 10 - len(layers))
    return made


def takes(monkeypatch, milliseconds):
    def timed(search, rivals):
        return [milliseconds(int8_layers(each)) for each in rivals]

    monkeypatch.setattr(int8, "time_candidates", timed)


@pytest.fixture
def build(builds, tmp_path):
    def run(model, **options):
        options = {"precision": "int8", "max_loss": 0.05, "inputs": samples()} | options
        return trtgraft.build(model, tmp_path / "engine", **options)

    return run


def is_int8(graph, node):
    source = graph.producer(node.inputs[0])
    return source is not None and source.op == "DequantizeLinear"


def plant(monkeypatch, name, fault):
    """Only in engines, which unlike the simulation have float16 in them."""

    def planted(graph, nodes):
        if any(node.op == "Cast" for node in nodes.values()) and is_int8(graph, nodes[name]):
            fault(graph, nodes[name])

    faulty.plant(monkeypatch, planted)


def test_a_faster_int8_engine_is_chosen_in_two_builds(build, builds):
    result = build(residual())
    assert builds == [set(), {"stem", "a", "b", "c"}]
    assert (result.precision, result.flags) == ("int8 and fp16", "--int8")
    assert result.quantisation.speedup == 10 / 6 and result.quantisation.share == 0.8
    assert result.check.passed and 0 < result.quantisation.loss < 0.05


def test_with_no_gain_the_engine_is_fp16_and_says_so(build, monkeypatch):
    takes(monkeypatch, lambda layers: 10 - len(layers) / 100)
    result = build(residual())
    assert (result.precision, result.flags, result.quantisation.share) == ("fp16", "--fp16", 0)
    assert "int8 is no faster" in result.quantisation.notes[-1] and result.check.passed


def test_products_that_are_slower_stay_in_fp16(build, monkeypatch):
    takes(monkeypatch, lambda layers: 10 - len(layers) + 5 * ("up" in layers))
    result = build(with_products())
    assert int8_layers(result) == {"a", "b"}
    assert result.flags == "--int8 --no-int8 Gemm --no-int8 MatMul"


@pytest.mark.parametrize(("name", "fused"), [("b", "b + sum + joined"), ("a", "PWN(a_relu)")])
def test_a_layer_that_tensorrt_cannot_build_stays_in_fp16(name, fused, build, monkeypatch):
    def refuse(graph, node):
        raise trtgraft.BuildError(f"Could not find any implementation for node {fused}.")

    plant(monkeypatch, name, refuse)
    assert int8_layers(build(residual())) == {"stem", "a", "b", "c"} - {name}


def test_a_wide_budget_does_not_excuse_a_miscompiled_engine(build, monkeypatch):
    plant(monkeypatch, "b", faulty.negate)
    result = build(residual(), max_loss=10)
    assert result.precision == "fp16" and "when simulated" in result.trials[1].problem


def test_an_engine_just_over_the_budget_gets_more_layers_spared(build, builds, monkeypatch):
    def enlarge(graph, node):
        graph.work_at(node)
        result = node.outputs[0]
        factor = graph.add_constant(1.08, result.dtype)
        graph.add_node("Mul", [graph.detach(result), factor], [result], {})

    plant(monkeypatch, "b", enlarge)
    result = build(residual(), max_loss=0.03)
    assert result.check.passed and "b" not in int8_layers(result)
    assert 3 <= len(builds) <= 5 and builds[1] > builds[2]


def test_the_printed_flags_repeat_the_choice_in_one_build(builds, tmp_path):
    onnx.save(residual(outlier=300), tmp_path / "model.onnx")
    for index, feeds in enumerate(samples()):
        np.save(tmp_path / f"{index}.npy", feeds["x"])
    command = ["build", tmp_path / "model.onnx", "-o", tmp_path / "engine", "--int8"]
    command += ["--inputs", tmp_path, "--max-loss", 0.05]
    first = run_cli(*command, "--report", page := tmp_path / "report.html")
    assert first.status == 0 and "1.43x the speed of the fp16 engine" in first.stdout
    assert "int8 and fp16" in first.stdout and "taken for values" in first.stdout
    assert "harm in int8" in page.read_text()
    flags = shlex.split(first.stdout.rpartition("search: ")[2])
    assert flags == ["--int8", "--no-int8", "b", "--no-tune"]
    again = run_cli(*command, *flags, "--json").json()
    assert builds[2:] == builds[1:2] and again["quantisation"]["loss"] < 0.05


def test_int8_refuses_made_up_inputs(build, builds):
    with pytest.raises(trtgraft.InputError, match="ranges from noise are wrong"):
        build(residual(), inputs=None)
    assert not builds


def test_compare_judges_int8_by_its_loss():
    options = {"precision": "int8", "max_loss": 0.05, "inputs": samples()}
    result = trtgraft.compare(residual(), device="cpu", **options)
    assert result.passed and 0.1 < result.cases[0].checks[0].used < 1
