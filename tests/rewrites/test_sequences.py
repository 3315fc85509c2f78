"""Scripted loops and lists, as PyTorch exports them."""

import contextlib
import copy
import functools
import io
import random

import onnx
import pytest

import onnx_patch
from onnx_patch.graph.protos import all_nodes
from tests.engines.conftest import warm_builder  # noqa: F401
from tests.engines.models import engine
from tests.onnx_patch.helpers import assert_close, check_valid
from tests.onnx_patch.test_damaged_models import damage
from tests.runtime.test_rtx_builds import in_rtx, plan_of  # noqa: F401
from tests.support.onnx_models import noise, run_onnxruntime

torch = pytest.importorskip("torch")
X = noise(4, 3, 5)
LENGTHS = {"min_shapes": "x:1x3x5", "opt_shapes": "x:4x3x5", "max_shapes": "x:6x3x5"}


def stacked(x):
    state, results = torch.zeros(3, 5), []
    for step in range(x.size(0)):
        state = torch.tanh(state + x[step])
        results.append(state * 2)
    return torch.stack(results, dim=1) + state.unsqueeze(1)


def growing(x):
    results = []
    for step in range(x.size(0)):
        results.append(x[: step + 1] + 1)
    return torch.cat(results) + results[-1].sum() * len(results)


def over_pieces(x):
    total = x[0]
    for piece in x.unbind(0):
        total = total * 0.5 + piece
    return total


def nested(x):
    results = []
    for row in range(x.size(0)):
        total = x[row, 0]
        for column in range(x.size(1)):
            total = total * 0.5 + x[row, column]
        if bool(total.sum() > 0):
            total = -total
        results.append(total)
    return torch.cat(results)


def for_each_found(x):
    found, results = x[x > 1], []
    for index in range(found.size(0)):
        results.append(found[: index + 1])
    return torch.cat(results)


FIXED = [stacked, growing, over_pieces, nested]


@functools.cache
def scripted(function, is_dynamic=False):
    file, axes = io.BytesIO(), {"x": {0: "n"}} if is_dynamic else None
    script, x = torch.jit.script(function), torch.from_numpy(X)
    torch.onnx.export(script, x, file, input_names=["x"], dynamic_axes=axes, dynamo=False)
    return onnx.load_from_string(file.getvalue())


def patched(model, lengths, **options):
    assert [node for node in all_nodes(model.graph) if "Sequence" in node.op_type]
    result = onnx_patch.patch(model, **options)
    assert not result.report.obstacles
    check_valid(result.model)
    for feeds in ({"x": noise(length, 3, 5)} for length in lengths):
        assert_close(run_onnxruntime(result.model, feeds), run_onnxruntime(model, feeds))
    return result.model


@pytest.mark.parametrize("function", FIXED)
def test_a_loop_of_a_known_length_is_unrolled(function):
    patched(scripted(function, True), [4], profile={"x": (X.shape,) * 3})


def test_a_stack_of_any_length_is_scanned():
    assert "Loop" in [node.op_type for node in patched(scripted(stacked, True), [1, 6]).graph.node]


def test_a_loop_over_what_was_found_is_not_told_to_be_traced():
    obstacles = onnx_patch.patch(scripted(for_each_found)).report.obstacles
    (loop,) = (each for each in obstacles if each.op_type == "Loop")
    assert "its number of trips is not fixed" in loop.reason and "--outputs" in loop.advice
    assert not [each for each in obstacles if "trace" in each.advice.lower()]


def test_scan_outputs_need_a_number_of_trips():
    model = patched(scripted(stacked, True), [])
    next(node for node in model.graph.node if node.op_type == "Loop").input[0] = ""
    (obstacle,) = onnx_patch.patch(model).report.obstacles
    assert obstacle.silent and "no number of trips" in obstacle.reason


def test_only_model_errors_escape_from_a_damaged_loop():
    chance = random.Random(0)
    for function in chance.choices(FIXED, k=200):
        model = copy.deepcopy(scripted(function, True))
        damage(model, chance)
        with contextlib.suppress(onnx_patch.ModelError):
            onnx_patch.patch(model, profile=chance.choice([None, {"x": (X.shape,) * 3}]))


BUILT = [*((function, {"opt_shapes": "x:4x3x5"}) for function in FIXED), (stacked, LENGTHS)]


@pytest.mark.rtx
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize(("function", "shapes"), BUILT)
def test_rtx_builds_them(in_rtx, function, shapes, precision):  # noqa: F811
    assert in_rtx(plan_of, scripted(function, True), precision=precision, **shapes)


@pytest.mark.engine
@pytest.mark.parametrize(("function", "shapes"), BUILT)
def test_an_engine_gives_the_values(function, shapes):
    model = scripted(function, True)
    with engine(model, **shapes) as session:
        assert_close(list(session.run({"x": X}).values()), run_onnxruntime(model, {"x": X}), 1e-4)
