"""The search itself, with the CPU path for the engine and a price list for the clock."""

import numpy as np
import onnx
import pytest
from onnx.helper import make_node

from tests.cli.models import saved
from tests.runtime.test_preparation import HOSTS
from tests.support.cli import run_cli
from tests.support.onnx_models import make_model, noise, op_types
from trtgraft import Session, hosts, tuning
from trtgraft.timing import Timing


def network(antialias=0):
    nodes = [
        make_node("Pad", ["x", "pads"], ["padded"], "mirror", mode="reflect"),
        make_node(
            "Resize", ["padded", "", "scales"], ["y"], "up", mode="linear", antialias=antialias
        ),
    ]
    constants = {"pads": [0, 0, 1, 1] * 2, "scales": np.float32([1, 1, 0.5, 2])}
    return make_model(nodes, {"x": (1, 2, 8, 8)}, constants=constants)


@pytest.fixture
def tune(folder, monkeypatch):
    def open_plan(plan, allow_host_code):
        model = onnx.ModelProto.FromString(plan)
        session = Session(model, device="cpu", plugins="required", keep=["resize"])
        session.operators = op_types(model)
        return session

    def run(model, prices, *flags):
        def clock(sessions, feeds, seconds):
            costs = (10 + sum(prices.get(op, 0) for op in each.operators) for each in sessions)
            return [Timing(cost, cost, cost, 0) for cost in costs]

        monkeypatch.setattr(tuning, "time_in_turns", clock)
        outcome = run_cli(
            "build", saved(model, folder), "-o", folder / "out", "--tune", "--json", *flags
        )
        assert outcome.status == 0, outcome.stderr
        chosen = op_types(onnx.load(folder / "out"))
        return {op for op in chosen if op.startswith("Graft")}, outcome.json()["trials"]

    monkeypatch.setattr(tuning, "runnable_host", lambda: None)
    monkeypatch.setattr(hosts, "find_host", lambda: "the CPU path")
    monkeypatch.setattr(tuning, "building_host", lambda: None)
    monkeypatch.setattr(tuning, "build_plan", lambda made, _: made.model.SerializeToString())
    monkeypatch.setattr(tuning, "Session", open_plan)
    return run


@pytest.mark.parametrize(
    ("pad", "resize", "plugins"),
    [
        (-1, -1, {"GraftPad", "GraftResize"}),
        (3, -1, {"GraftResize"}),
        (-1, 3, {"GraftPad"}),
        (1, 1, set()),
        (-0.01, -0.01, set()),
    ],
)
def test_only_plugins_that_clearly_pay_are_kept(pad, resize, plugins, tune):
    assert tune(network(), {"GraftPad": pad, "GraftResize": resize})[0] == plugins


def test_a_wrong_engine_loses_however_fast(tune, spoil):
    spoil("mode", "nearest")
    plugins, trials = tune(network(), {"GraftPad": -1, "GraftResize": -5})
    assert plugins == {"GraftPad"}
    assert any("differs from ONNX Runtime" in (trial["problem"] or "") for trial in trials)


def test_what_tensorrt_gets_wrong_is_never_handed_back(tune):
    _, trials = tune(network(antialias=1), {"GraftPad": -1, "GraftResize": 5})
    assert len(trials) >= 3
    assert not any("less resize" in trial["name"] for trial in trials)


def test_a_barrier_that_a_plugin_takes_in_rules_out_only_that_choice(tune):
    nodes = [
        make_node("Resize", ["x", "", "scales"], ["big"], mode="linear"),
        make_node("ArgMax", ["big"], ["y"], axis=1),
    ]
    constants = {"scales": np.float32([1, 1, 2, 2])}
    model = make_model(nodes, {"x": (1, 4, 8, 8)}, {"y": np.int64}, constants)
    _, trials = tune(model, {}, "--barrier", "big")
    assert any("--barrier names 'big'" in (trial["problem"] or "") for trial in trials)
    assert any(trial["chosen"] for trial in trials)


def test_a_graph_that_differs_in_no_plugin_is_tried_too(tune, monkeypatch):
    nodes = [
        make_node("Conv", ["x", "wide"], ["a"], pads=[1] * 4),
        make_node("Conv", ["x", "narrow"], ["b"]),
        make_node("Add", ["a", "b"], ["y"]),
    ]
    constants = {"wide": noise(4, 4, 3, 3), "narrow": noise(4, 4, 1, 1)}
    monkeypatch.setattr(tuning, "building_host", lambda: HOSTS["10.8"])
    _, trials = tune(make_model(nodes, {"x": (1, 4, 8, 8)}, constants=constants), {"Conv": 1})
    assert [(trial["name"], trial["chosen"]) for trial in trials] == [
        ("TensorRT alone", False),
        ("--plugins auto", True),
    ]
