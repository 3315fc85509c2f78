"""What a model makes of rounding is measured, and excuses nothing else."""

import numpy as np
import pytest
from onnx.helper import make_node

import trtgraft
from tests.comparing.support import Bench, answering, changed
from tests.support.onnx_models import make_model, noise
from trtgraft.comparing import reference
from trtgraft.comparing.tolerances import fixed_tolerance

X, WEIGHT = noise(64, 32), noise(32, 32) / 6


def amplifier(gain):
    """The model, and its result in real float16."""
    nodes = [
        make_node("MatMul", ["x", "weight"], ["sum"]),
        make_node("Mul", ["sum", "gain"], ["angle"]),
        make_node("Sin", ["angle"], ["y"]),
    ]
    model = make_model(nodes, {"x": X}, constants={"weight": WEIGHT, "gain": np.float32(gain)})
    half = np.sin(X.astype(np.float16) @ WEIGHT.astype(np.float16) * np.float16(gain))
    return Bench(model, x=X), half.astype(np.float32)


@pytest.mark.parametrize(
    ("gain", "outcome", "measured"),
    [(1, "passed", False), (100, "passed", True), (5000, "inconclusive", True)],
)
def test_real_float16_is_never_called_wrong(gain, outcome, measured):
    judge, half = amplifier(gain)
    check = judge.checks(y=half)["y"]
    assert (check.outcome, "simulated rounding" in check.summary) == (outcome, measured)
    assert judge("fp32", y=half) == "failed"


@pytest.mark.parametrize("gain", [1, 100, 5000])
def test_gross_faults_are_never_excused(gain):
    judge, half = amplifier(gain)
    for wrong in (
        half * 99,
        half * 0,
        changed(half, 3, np.nan),
        changed(half, 3, np.inf),
        half[1:],
    ):
        assert judge(y=wrong) == "failed"


def test_misplaced_values_fail_in_a_model_that_amplifies_somewhat():
    judge, half = amplifier(100)
    assert judge(y=np.roll(half, 1)) == "failed"


def test_errors_that_float32_between_the_products_avoids_are_wrong():
    """Keys share a large offset, so the scores are huge and only their differences count."""
    x, values = noise(50, 16), noise(50, 16, seed=1)
    queries = np.pad(x, ((0, 0), (0, 1)), constant_values=150)
    nodes = [
        make_node("MatMul", ["x", "keys"], ["scores"]),
        make_node("Softmax", ["scores"], ["weights"]),
        make_node("MatMul", ["weights", "values"], ["y"]),
    ]
    keys = queries[::-1].T
    judge = Bench(
        make_model(nodes, {"x": queries}, constants={"keys": keys, "values": values}), x=queries
    )

    def attention(kept_in):
        a, b = (each.astype(np.float16).astype(np.float32) for each in (queries, keys))
        scores = (a @ b).astype(kept_in).astype(np.float32)
        weights = np.exp(scores - scores.max(1, keepdims=True))
        return weights / weights.sum(1, keepdims=True) @ values

    assert judge(y=attention(np.float32)) == "passed"
    check = judge.checks(y=attention(np.float16))["y"]
    assert check.failed and "float32" in check.summary


def test_nan_that_only_the_simulation_makes_excuses_nothing():
    nodes = [
        make_node("MatMul", ["x", "weight"], ["sum"]),
        make_node("Tanh", ["sum"], ["cosine"]),
        make_node("Acos", ["cosine"], ["y"]),
    ]
    judge = Bench(make_model(nodes, {"x": X}, constants={"weight": WEIGHT * 2}), x=X)
    assert judge(y=np.roll(judge.right["y"], 1)) == "failed"


def test_a_long_sum_may_be_kept_in_float16():
    x, weight = noise(32, 32768), noise(32768, 16)
    nodes = [make_node("MatMul", ["x", "weight"], ["sum"]), make_node("Sin", ["sum"], ["y"])]
    judge = Bench(make_model(nodes, {"x": x}, constants={"weight": weight / 16}), x=x)
    total = np.zeros((32, 16), np.float16)
    for start in range(0, len(weight), 16):
        total = (total + x[:, start : start + 16] @ weight[start : start + 16] / 16).astype(
            np.float16
        )
    assert judge(y=np.sin(total.astype(np.float32))) != "failed"


def test_a_fixed_tolerance_is_never_widened():
    judge, half = amplifier(100)
    (check,) = judge.expectation.check(answering(y=half), fixed_tolerance(1e-3, 0))
    assert check.failed


def test_the_measurement_is_made_only_after_a_failure_and_only_once(monkeypatch):
    judge, half = amplifier(1)
    runs, infer = [], reference._Runner.run

    def counted(*arguments, **keywords):
        runs.append(1)
        return infer(*arguments, **keywords)

    monkeypatch.setattr(reference._Runner, "run", counted)
    assert (judge(y=half), len(runs)) == ("passed", 0)
    assert (judge(y=-half), len(runs)) == ("failed", 4)
    assert (judge(y=half * 2), len(runs)) == ("failed", 4)


def test_a_count_may_change_as_far_as_rounding_changes_it():
    nodes = [
        make_node("MatMul", ["x", "weight"], ["sum"]),
        make_node("Greater", ["sum", "level"], ["above"]),
        make_node("NonZero", ["above"], ["y"]),
    ]
    x = np.linspace(0.9, 1.1, 4000, dtype=np.float32)[:, None]
    constants = {"weight": np.float32([[1]]), "level": np.float32(1)}
    judge = Bench(make_model(nodes, {"x": x}, {"y": np.int64}, constants), x=x)
    assert judge(y=judge.right["y"][:, 1:]) == "passed"
    assert judge(y=judge.right["y"][:, 1000:]) == "failed"


def test_a_long_axis_passes_although_onnx_runtime_rounds_its_positions():
    node = make_node("Resize", ["x", "", "", "sizes"], ["y"], mode="linear")
    model = make_model([node], {"x": (1, 1, 4, 7680)}, constants={"sizes": [1, 1, 4, 7001]})
    result = trtgraft.compare(model, device="cpu", plugins="all")
    assert result.passed
    assert result.cases[0].checks[0].used > 1
