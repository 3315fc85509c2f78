"""The search itself, with the CPU path for the engine and a price list for the clock."""

import shlex

import numpy as np
import onnx
import pytest
from onnx.helper import make_node

from tests.cli.models import saved
from tests.repairing import faulty
from tests.runtime.test_preparation import VERSIONS
from tests.support.cli import run_cli
from tests.support.onnx_models import make_model, noise, op_types
from trtgraft import Session
from trtgraft.runtime.timing import Timing
from trtgraft.searching import door, search, tuning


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
    def open_plan(self, candidate):
        model = onnx.ModelProto.FromString(candidate.plan)
        session = Session(model, device="cpu", plugins="required", keep=["resize"])
        session.operators = op_types(model) + ["stream"] * (candidate.options.aux_streams or 0)
        return session

    def run(model, prices, *flags, status=0, how=("--tune",)):
        def clock(sessions, feeds, seconds):
            costs = (10 + sum(prices.get(op, 0) for op in each.operators) for each in sessions)
            return [Timing(cost, cost, cost, 0) for cost in costs]

        monkeypatch.setattr(tuning, "time_in_turns", clock)
        outcome = run_cli(
            "build", saved(model, folder), "-o", folder / "out", *how, "--json", *flags
        )
        assert outcome.status == status, outcome.stderr
        if status:
            return outcome
        run.flags, run.speedup = outcome.json()["flags"], outcome.json()["speedup"]
        chosen = op_types(onnx.load(folder / "out"))
        return {op for op in chosen if op.startswith("Graft")}, outcome.json()["trials"]

    monkeypatch.setattr(door, "runnable_tensorrt", lambda: VERSIONS["10.8"])
    monkeypatch.setattr(door, "building_tensorrt", lambda: VERSIONS["10.8"])
    monkeypatch.setattr(type(VERSIONS["10.8"]), "can_run", lambda self: None)
    monkeypatch.setattr("trtgraft.tensorrt.find_tensorrt", lambda: "the CPU path")
    monkeypatch.setattr(search, "build_plan", lambda _, made, *rest: made.model.SerializeToString())
    monkeypatch.setattr(search.Search, "open", open_plan)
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


def test_a_graph_that_differs_in_no_plugin_is_tried_too(tune):
    nodes = [
        make_node("Conv", ["x", "wide"], ["a"], pads=[1] * 4),
        make_node("Conv", ["x", "narrow"], ["b"]),
        make_node("Add", ["a", "b"], ["y"]),
    ]
    constants = {"wide": noise(4, 4, 3, 3), "narrow": noise(4, 4, 1, 1)}
    _, trials = tune(make_model(nodes, {"x": (1, 4, 8, 8)}, constants=constants), {"Conv": 1})
    assert [(trial["name"], trial["chosen"]) for trial in trials] == [
        ("TensorRT alone", False),
        ("--plugins auto", True),
        ("--plugins auto, side by side", False),
    ]


@pytest.mark.parametrize("price", [-1, 1])
def test_more_streams_are_tried_on_the_winner_unless_their_number_was_given(price, tune):
    prices = {"GraftPad": 3, "GraftResize": -1, "stream": price}
    assert tune(network(), prices)[0] == {"GraftResize"}
    assert ("--aux-streams 3" in tune.flags) == (price < 0)
    _, trials = tune(network(), prices, "--maxAuxStreams=1")
    assert not any("side by side" in trial["name"] for trial in trials)


def test_the_printed_flags_repeat_the_choice(tune, folder):
    assert tune(network(), {"GraftPad": 3, "GraftResize": -1})[0] == {"GraftResize"}
    again = (
        "build",
        saved(network(), folder),
        "-o",
        folder / "again",
        *shlex.split(tune.flags),
        "--no-tune",
    )
    assert run_cli(*again).status == 0
    assert (folder / "again").read_bytes() == (folder / "out").read_bytes()


def test_an_inconclusive_engine_is_not_taken_for_right(tune, folder):
    model = make_model([make_node("Sqrt", ["x"], ["y"])], {"x": (64,)})
    assert "inconclusive" in tune(model, {}, status=3).stderr
    assert not (folder / "out").exists()


def test_with_the_check_off_nothing_is_checked(tune, monkeypatch):
    monkeypatch.delattr(search.Search, "judge")
    assert tune(network(), {"GraftPad": -1}, "--check", "off")[0] == {"GraftPad"}


def test_a_repair_comes_first_and_within_its_limit(tune, monkeypatch):
    def once(graph, nodes):
        """The stand-in for an engine goes through the pipeline again."""
        if "turn0/Neg" not in nodes:
            faulty.miscompiles("head0_bias", "turn0")(graph, nodes)

    faulty.plant(monkeypatch, once)
    tune(faulty.network(), {}, "--repair-seconds", "0", status=1)
    tune(faulty.network(), {})
    assert "--barrier head0_bias_out" in tune.flags


@pytest.mark.parametrize(("price", "plugins", "speedup"), [(-2, {"GraftPad"}, 1.25), (2, set(), 1)])
def test_by_default_the_faster_of_two_engines_is_kept(price, plugins, speedup, tune):
    found, trials = tune(network(), {"GraftPad": price}, how=())
    assert (found, len(trials), tune.speedup) == (plugins, 2, speedup)
    assert tune.flags == ("" if plugins else "--plugins required")


@pytest.mark.parametrize("how", [["--no-tune"], ["--check", "off"], ["--plugins", "all"]])
def test_nothing_is_timed_when_told_so(how, tune):
    found, trials = tune(network(), {"GraftPad": 2}, how=how)
    assert "GraftPad" in found and trials is None


def test_a_faster_engine_that_is_wrong_is_not_kept(tune, monkeypatch):
    def without_the_plugin(graph, nodes):
        if "mirror" in nodes and "mirror/Neg" not in nodes:
            faulty.negate(graph, nodes["mirror"])

    faulty.plant(monkeypatch, without_the_plugin)
    assert (tune(network(), {"GraftPad": 2}, how=())[0], tune.speedup) == ({"GraftPad"}, None)
