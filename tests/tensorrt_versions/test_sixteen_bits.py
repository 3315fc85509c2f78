"""In 16 bits whole numbers stay exact, and a guard stays on its side of the point it guards."""

import functools
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto
from onnx.reference import ReferenceEvaluator

import onnx_patch
from benchmarks.node_tests.cases import all_cases, in_groups
from benchmarks.node_tests.trial import BUILT, OPTIONS, try_cases
from onnx_patch import pipeline
from onnx_patch.releases import Release
from onnx_patch.target import Options, Target
from tests.engines.conftest import warm_builder  # noqa: F401
from tests.engines.models import Together, Writer
from tests.onnx_patch.helpers import one_node
from tests.runtime.test_rtx_builds import in_rtx, plan_of  # noqa: F401
from tests.support.onnx_models import noise, op_types, run_onnxruntime

CASES = {}
LENGTH = 9000
# In each row one peak, at an odd index that neither 16-bit type holds.
PEAKS = np.zeros((3, LENGTH), np.float32)
PEAKS[range(3), [8399, 4097, 5001]] = [1, 0.5, 0.25]
LOGITS = np.float32([[-14, -3, 0, 3, 7, 14]])


def case(x):
    """The function gets a writer and a copy of `x` from a node that 16 bits suit."""

    def add(write):
        w = Writer()
        same = w.node("LeakyRelu", w.input("x", x.shape), alpha=1.0, name="first")
        CASES[write.__name__] = w.output(write(w, same)).model(), {"x": x}

    return add


def real(w, value):
    return w.constant(value, np.float32)


def as_float(w, x):
    return w.node("Cast", x, to=TensorProto.FLOAT)


def best(w, x):
    return w.node("TopK", x, w.constant([1]), outputs=2)


@case(PEAKS)
def index_beside_its_score(w, x):
    score, index = best(w, x)
    rows = w.node("Concat", score, as_float(w, index), axis=1)
    return w.node("Transpose", w.node("Gather", rows, w.constant([2, 0])))


@case(PEAKS)
def index_or_a_score(w, x):
    score, index = best(w, x)
    return w.node("Where", w.node("Greater", score, real(w, 0.4)), as_float(w, index), score)


@case(PEAKS)
def index_with_an_offset(w, x):
    score, index = best(w, x)
    return w.node("Add", as_float(w, index), score)


@case(PEAKS)
def class_from_a_table(w, x):
    score, index = best(w, x)
    return w.node("Concat", w.node("Gather", real(w, np.arange(LENGTH) + 2), index), score, axis=1)


@case(PEAKS)
def count_beside_a_score(w, x):
    flags = as_float(w, w.node("Less", x, real(w, 0.1)))
    return w.node("Concat", w.node("ReduceSum", flags, w.constant([1])), best(w, x)[0], axis=1)


@case(PEAKS)
def size_beside_the_scores(w, x):
    size = as_float(w, w.node("Add", w.node("Shape", x), w.constant(1)))
    return w.node("Concat", w.node("Reshape", best(w, x)[0], w.constant([-1])), size, axis=0)


@case(LOGITS)
def logit(w, x):
    p = w.node("Clip", w.node("Sigmoid", x), real(w, 1e-4), real(w, 1 - 1e-4))
    return w.node("Log", w.node("Div", p, w.node("Sub", real(w, 1), p)))


@case(LOGITS)
def angle(w, x):
    return w.node("Acos", w.node("Max", w.node("Tanh", x), real(w, -0.9999)))


@case(LOGITS)
def shrunken_before_atanh(w, x):
    return w.node("Atanh", w.node("Mul", w.node("Sign", x), real(w, 0.9999)))


@case(LOGITS)
def logarithm_of_zero(w, x):
    return w.node("Log", w.node("Add", w.node("Relu", x), real(w, 1e-12)))


@case(LOGITS)
def bound_at_an_output(w, x):
    return w.node("Transpose", w.node("Min", w.node("Abs", x), real(w, 1 - 1e-4)))


def assert_right(name, actual):
    # An index of 4097 must not be 4096, nor 0.9999 be 1.
    rtol = 1e-3 if name.startswith(("log", "angle", "shrunken")) else 1e-5
    np.testing.assert_allclose(actual, run_onnxruntime(*CASES[name])[0], rtol, 1e-5, err_msg=name)


def on_8_6(model):
    return pipeline.run(model, Target(Options(precision="fp16"), Release((8, 6))))


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
@pytest.mark.parametrize("name", CASES)
def test_a_converted_graph(name, precision):
    model, feeds = CASES[name]
    converted = onnx_patch.convert_precision(model, precision)
    assert_right(name, ReferenceEvaluator(converted).run(None, feeds)[0])


@pytest.mark.parametrize("name", CASES)
def test_a_weakly_typed_build_that_rounds_all_that_it_may(name):
    model, feeds = CASES[name]
    prepared = on_8_6(model)
    assert "first_0" not in prepared.fp32_tensors
    values = ReferenceEvaluator(prepared.model).run(None, feeds, intermediate=True)
    for node in prepared.model.graph.node:
        if prepared.fp32_tensors.isdisjoint(node.output):
            run = functools.partial(ReferenceEvaluator(node, opsets={"": 17}).run, None)
            results = map(rounded, run({each: rounded(values[each]) for each in node.input}))
        else:
            results = ReferenceEvaluator(node, opsets={"": 17}).run(None, values)
        values.update(zip(node.output, results, strict=True))
    assert_right(name, values[prepared.model.graph.output[0].name])


def rounded(values):
    return values.astype(np.float16).astype(np.float32) if values.dtype.kind == "f" else values


def test_masks_and_scales_pin_nothing_in_the_network():
    w = Writer()
    x, mask = w.input("x", (2, 8, 8)), w.input("mask", (2, 1, 8), dtype=np.int64)
    keep = as_float(w, mask)
    scores = w.node("Add", w.node("MatMul", x, x), w.node("Mul", keep, real(w, -1e4)), name="free0")
    stream = w.node("MatMul", w.node("Softmax", scores, name="free1"), x, name="free2")
    stream = w.node(
        "Mul", w.node("Mul", stream, keep, name="free3"), real(w, 0.99999), name="free4"
    )
    pinned = on_8_6(w.output(w.node("Add", stream, x, name="free5")).model()).fp32_tensors
    assert not [name for name in pinned if name.startswith("free")]


@pytest.mark.rtx
@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_rtx_builds_them(in_rtx, precision):  # noqa: F811
    for model, _ in CASES.values():
        assert in_rtx(plan_of, model, precision=precision)


AWKWARD = (
    *("celu", "gru_reverse", "hardswish", "lstm_with_peepholes", "mean_example", "mish", "mvn"),
    *("scan9_sum", "shrink_hard", "tensorscatter"),
)


def outcomes(precision):
    cases = [case for case in all_cases() if case.name.removeprefix("test_") in AWKWARD]
    options = replace(OPTIONS, precision=precision)
    return [r for group in in_groups(cases, len(cases)) for r in try_cases(group, options=options)]


@pytest.mark.rtx
@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_what_builds_in_float32_builds_in_16_bits(in_rtx, precision):  # noqa: F811
    results = in_rtx(outcomes, precision)
    assert len(results) == len(AWKWARD)
    assert [result for result in results if result.outcome not in BUILT] == []


@pytest.mark.parametrize(
    ("op", "dtype", "count"), [("Mean", np.float16, 3), ("Shrink", ml_dtypes.bfloat16, 1)]
)
def test_a_files_own_16_bit_node_computes_in_float32(op, dtype, count):
    feeds = {f"x{index}": noise(2, 3, seed=index).astype(dtype) for index in range(count)}
    model = one_node(op, feeds, outputs={"y": dtype}, opset=22)
    patched = onnx_patch.patch(model).model
    assert op_types(patched) == [*["Cast"] * count, op, "Cast"]
    (actual,), (expected,) = (ReferenceEvaluator(m).run(None, feeds) for m in (patched, model))
    assert actual.dtype == dtype
    np.testing.assert_allclose(np.float32(actual), np.float32(expected), atol=0.02)


def test_uint8_is_never_cast_from_bfloat16():
    w = Writer()
    y = w.node("Cast", w.node("Relu", w.input("x", (4,))), to=TensorProto.UINT8)
    result = pipeline.run(w.output(y, dtype=np.uint8).model(), Target(Options(precision="bf16")))
    assert op_types(result.model) == ["Cast", "Relu", "Cast", "Cast"]
    assert not [each for each in result.report.obstacles if "uint8" in each.reason]


@pytest.mark.engine
def test_an_engine():
    together = Together({name: model for name, (model, _) in CASES.items()}, precision="fp16")
    for name, outputs in together.run({name: f for name, (_, f) in CASES.items()}).items():
        assert_right(name, *outputs.values())
