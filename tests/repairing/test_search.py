"""The search and its limits, driven by faults that are planted on the CPU path."""

import itertools
import shlex
from types import SimpleNamespace

import onnx
import pytest

import trtgraft
from tests.repairing import faulty
from tests.repairing.faulty import checked, network, plant
from tests.support.cli import run_cli
from trtgraft import BuildError
from trtgraft.searching import repairing, search


def fixes(result):
    return [(repair.option, repair.value) for repair in result.repairs]


def test_a_right_engine_costs_one_build():
    result, builds = checked(network(), plugins="all")
    assert (result.problem, result.repairs, builds) == (None, (), 1)


@pytest.mark.parametrize("name", ["mix0", "act17", "skip39", "turn1", "join"])
def test_a_wrong_standard_layer_is_named(name, monkeypatch):
    plant(monkeypatch, faulty.always_wrong(name))
    comparison = trtgraft.compare(network(40), device="cpu", plugins="all", fuse=False)
    assert comparison.failed and (comparison.culprit.node, comparison.culprit.entry) == (name, None)


def test_a_fault_with_no_fix_is_stated(monkeypatch):
    plant(monkeypatch, faulty.always_wrong("act2"))
    result, _ = checked(network())
    assert "differs from ONNX Runtime" in result.problem and not result.repairs
    assert result.check.culprit.node == "act2"


def test_a_wrong_plugin_is_left_out_and_owned(monkeypatch):
    plant(monkeypatch, faulty.wrong_plugin("up1"))
    result, _ = checked(network(), plugins="all", fuse=False)
    assert result.check.passed and fixes(result) == [("keep", ("up1",))]
    assert "trtgraft's fault" in result.repairs[0].reason
    assert [entry.node for entry in result.report.entries if entry.plugin] == ["up0"]


@pytest.mark.parametrize(("first", "second"), [("head1_bias", "turn1"), ("mix20", "mix20_bias")])
def test_a_miscompiled_region_gets_one_barrier(first, second, monkeypatch):
    plant(monkeypatch, faulty.miscompiles(first, second))
    result, builds = checked(network(40), plugins="all", fuse=False)
    assert result.check.passed and fixes(result) == [("barriers", (f"{first}_out",))]
    assert builds <= 24


def test_parallel_branches_are_fixed_together(monkeypatch):
    plant(monkeypatch, *(faulty.miscompiles(f"head{i}_bias", f"turn{i}") for i in range(4)))
    result, _ = checked(network(40, 4), plugins="all", fuse=False)
    assert fixes(result) == [("barriers", tuple(f"head{i}_bias_out" for i in range(4)))]


def test_branches_that_were_not_seen_to_be_wrong_are_fixed_too(monkeypatch):
    def only_all_barriers_help(graph, nodes):
        pairs = [(nodes[f"head{i}_bias"], nodes[f"turn{i}"]) for i in range(4)]
        if any(faulty.is_fused(graph, *pair) for pair in pairs):
            faulty.negate(graph, nodes["turn2"])

    plant(monkeypatch, only_all_barriers_help)
    result, _ = checked(network(40, 4), plugins="all", fuse=False)
    assert fixes(result) == [("barriers", tuple(f"head{i}_bias_out" for i in range(4)))]


def test_faults_of_different_kinds_are_all_fixed(monkeypatch):
    faults = faulty.wrong_in_fp16("act1"), faulty.miscompiles("head0_bias", "turn0")
    plant(monkeypatch, *faults, faulty.wrong_plugin("up0"))
    result, _ = checked(network(), precision="fp16", plugins="all", fuse=False)
    assert result.check.passed
    assert dict(fixes(result)) == {
        "fp32": ("act1",),
        "barriers": ("head0_bias_out",),
        "keep": ("up0",),
    }


def test_a_plugin_stays_fp32_under_the_name_of_the_users_node(monkeypatch):
    def fault(graph, nodes):
        faulty.wrong_in_fp16("up1" if "up1" in nodes else "up1/GraftResize")(graph, nodes)

    plant(monkeypatch, fault)
    result, _ = checked(network(), precision="fp16", plugins="all", fuse=False)
    assert result.check.passed and fixes(result) == [("fp32", ("up1",))]


def test_sums_that_overflow_stay_fp32_with_no_search():
    model, feeds = faulty.linear_attention()
    assert trtgraft.compare(model, device="cpu", precision="fp16", inputs=feeds).failed
    result, builds = checked(model, inputs=feeds, precision="fp16")
    ((option, nodes),) = fixes(result)
    assert result.check.passed and (option, builds) == ("fp32", 2)
    assert {"mixed", "ratio"} <= set(nodes) and not {"keys", "after"} & set(nodes)


def test_the_printed_flags_repeat_the_repair(monkeypatch, tmp_path):
    plant(monkeypatch, faulty.miscompiles("head0_bias", "turn0"), faulty.wrong_in_fp16("act1"))
    onnx.save(network(), path := tmp_path / "model.onnx")
    command = ("compare", path, "--device", "cpu", "--fp16")
    flags = " ".join(repair.flags for repair in checked(network(), precision="fp16")[0].repairs)
    assert run_cli(*command).status == 1
    assert run_cli(*command, *shlex.split(flags)).status == 0


@pytest.mark.parametrize(("first", "last"), [("mix1", "act2"), ("a_constant", "act2")])
def test_a_region_that_does_not_compile_is_split(first, last, monkeypatch):
    def uncompilable(graph, nodes):
        if not any(node.op == "GraftBarrier" for node in nodes.values()):
            region = f"{{ForeignNode[{first}...(Unnamed Layer* 7) [Shuffle] + {last}]}}"
            raise BuildError("no engine", f"Could not find any implementation for node {region}.")

    plant(monkeypatch, uncompilable)
    result, builds = checked(network())
    assert result.check.passed and (fixes(result), builds) == ([("barriers", ("skip1_out",))], 2)
    with pytest.raises(BuildError, match="no engine"):
        checked(network(), seconds=0)


def test_another_failure_to_build_is_not_searched(monkeypatch):
    builds = []

    def refuse(graph, nodes):
        builds.append(graph)
        raise BuildError("out of memory")

    plant(monkeypatch, refuse)
    with pytest.raises(BuildError, match="out of memory"):
        checked(network())
    assert len(builds) == 1


@pytest.mark.parametrize("limit", [0, 150, 450])
def test_the_time_limit_holds(limit, monkeypatch):
    now = [0.0]
    clock = SimpleNamespace(monotonic=lambda: now[0])

    def takes_100_seconds(graph, nodes):
        now[0] += 100

    plant(monkeypatch, takes_100_seconds, faulty.always_wrong("act20"))
    monkeypatch.setattr(search, "time", clock)
    monkeypatch.setattr(repairing, "time", clock)
    result, builds = checked(network(40), seconds=limit)
    assert result.check.failed and builds == 1 + limit // 100
    assert any("--repair-seconds" in note for note in result.check.notes) == (limit > 0)


def test_an_interrupt_stops_the_search(monkeypatch):
    plant(monkeypatch, faulty.always_wrong("act2"))
    steps = itertools.count()

    def progress(description, fraction):
        if description == "Patching the model" and next(steps) == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        checked(network(), progress=progress)
    assert next(steps) == 3


@pytest.mark.parametrize(
    ("error", "fixed"),
    [
        (trtgraft.InputError("no such type at an edge"), True),
        (trtgraft.CudaError("out of memory"), True),
        (trtgraft.CudaError("illegal address", fatal=True), False),
    ],
)
def test_a_look_that_fails_does_not_lose_the_engine(error, fixed, monkeypatch):
    def cannot_be_an_output(graph, nodes):
        if len(graph.main.outputs) > 1:
            raise error

    plant(monkeypatch, cannot_be_an_output, faulty.wrong_plugin("up1"))
    result, _ = checked(network(), plugins="all", fuse=False)
    assert result.check.passed == fixed
    assert any("illegal address" in note for note in result.check.notes) != fixed
