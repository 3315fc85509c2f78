"""Graphs whose shapes depend on values, after the pass, against ONNX Runtime on the file."""

import numpy as np
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument, RuntimeException

import onnx_patch
import trtgraft
from onnx_patch.catalogue import import_graph
from onnx_patch.graph.dims import is_static
from onnx_patch.passes.bounded import carrier
from tests.bounded import graphs
from tests.engines.models import Writer
from tests.onnx_patch.helpers import assert_close, check_valid, run_lowered
from tests.support.onnx_models import op_types, run_onnxruntime


def check(model, cases, **options):
    """Returns the nodes at which the carrying stopped, each with its reason."""
    compared = 0
    with trtgraft.Session(model, "cpu", **options) as session:
        for feeds in cases:
            try:
                expected = run_onnxruntime(model, feeds)
            except (Fail, InvalidArgument, RuntimeException):
                # Some of its operators refuse an empty tensor.
                continue
            assert_close(list(session.run(feeds).values()), expected, 2e-4)
            compared += 1
        assert compared
        entries = session.report.entries
    return {e.node: e.reason for e in entries if e.rule == "bounded" and not e.replaced}


def assert_static_inside(patched):
    graph = import_graph(patched)
    for tensor in (tensor for node in graph.nodes() for tensor in node.outputs):
        assert is_static(tensor.shape) or graph.is_output(tensor), tensor.name


@pytest.mark.parametrize("seed", range(60))
def test_random_graphs(seed):
    writer = graphs.Random(seed, opset=(13, 17, 18)[seed % 3])
    assert not check(writer.model(), writer.cases())
    patched = onnx_patch.patch(writer.model()).model
    check_valid(patched)
    assert_static_inside(patched)


@pytest.mark.parametrize("seed", range(100, 120))
def test_random_graphs_of_any_number_of_rows(seed):
    writer = graphs.Random(seed, rows="h")
    profile = writer.profile(high={"n": 1, "h": 31, "w": 1})
    assert not check(writer.model(), [*writer.cases(h=5), *writer.cases(h=31)], **profile)


@pytest.mark.parametrize("step", graphs.STEPS, ids=lambda step: step.__name__)
def test_a_patched_file_can_be_lowered_again(step):
    writer = graphs.Random(1, steps=[step])
    feeds = list(writer.cases())[2]
    patched = onnx_patch.patch(writer.model()).model
    assert_close(run_lowered(patched, feeds), run_onnxruntime(writer.model(), feeds), 2e-4)


@pytest.mark.parametrize("step", graphs.STEPS, ids=lambda step: step.__name__)
def test_a_node_with_no_padded_form_gets_the_true_shapes(step):
    writer = graphs.Random(2, steps=[step, graphs.no_padded_form, step])
    stops = check(writer.model(), writer.cases())
    assert "this operator has no padded form" in stops["stop"]


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("op", ["LayerNormalization", "LpNormalization", "QuantizeLinear"])
def test_a_layer_is_carried_only_along_its_other_axes(op, axis):
    def layer(w, x, group):
        if op == "QuantizeLinear":
            # One scale for each row suits the one case that keeps them all.
            scales = np.linspace(0.1, 0.2, 4 if axis else graphs.ROWS)
            given = w.real(scales), w.constant(scales * 0, np.int8)
            y = w.node(op, x, *given, axis=axis, name="layer")
            return [w.node("DequantizeLinear", y, *given, axis=axis)]
        scale = [w.real([2])] if op == "LayerNormalization" else []
        return [w.node(op, x, *scale, axis=axis, name="layer")]

    writer = graphs.Random(0, steps=[layer])
    assert list(check(writer.model(), list(writer.cases())[1:])) == ([] if axis else ["layer"])


def test_more_parts_are_joined_than_a_dim_has_terms():
    def many(w, x, group):
        parts = [graphs.threshold(w, x, [x])[0] for _ in range(30)]
        return [w.node("Concat", *parts, axis=0)]

    writer = graphs.Random(0, steps=[many, graphs.unless_empty, graphs.top_k])
    assert not check(writer.model(), writer.cases())


def test_rows_of_several_images_are_joined_and_parted_again():
    def batched(w, x, group):
        (y,) = graphs.threshold(w, x, [x])
        total = w.node("Add", w.rows(x), w.rows(y))
        shape = w.node("Concat", total, w.ints(-1), axis=0)
        both = w.node("Reshape", w.node("Concat", x, y, axis=0), shape)
        return [w.node("Slice", both, w.rows(x), total)]

    writer = graphs.Random(0, steps=[batched])
    assert not check(writer.model(), writer.cases())


def test_an_if_that_is_known_has_the_rank_of_its_branch():
    def squeezed(w, x, group):
        y = w.reshape(w.column("a"), -1, 1)
        width = w.node("Gather", w.node("Shape", y), w.ints(1))
        then = w.branch(lambda: w.node("Squeeze", y, w.ints(1)))
        otherwise = w.branch(lambda: w.node("Identity", y))
        is_one = w.node("Equal", width, w.ints(1))
        y = w.node("If", is_one, then_branch=then, else_branch=otherwise)
        return w.gather(["b"], w.places(w.node("Greater", y, w.real(0))))

    writer = graphs.Random(0, steps=[squeezed])
    assert not check(writer.model(), writer.cases())


@pytest.mark.parametrize("seed", range(4))
def test_padding_that_passes_the_threshold_is_no_detection(monkeypatch, seed):
    monkeypatch.setattr(carrier, "_minus_infinity", lambda mask, dtype: mask.constant(-6e4, dtype))
    writer = graphs.Random(seed, steps=[graphs.suppress])
    assert not check(writer.model(), writer.cases())


def test_a_bound_that_is_too_large_names_the_node():
    w = Writer()
    x = w.input("x", (20_000,))
    picked = w.node("Compress", x, w.node("Greater", x, w.constant(3, np.float32)))
    pairs = w.node("Sub", picked, w.node("Unsqueeze", picked, w.constant([1])), name="pairs")
    stops = check(w.output(pairs).model(), [w.feeds()])
    assert list(stops) == ["pairs"] and "400,000,000 elements" in stops["pairs"]


@pytest.mark.parametrize("step", [graphs.pad_to_a_fixed_size, graphs.unless_empty, graphs.suppress])
def test_an_input_that_may_be_empty_is_not_padded(step):
    writer = graphs.Random(1, rows="h", steps=[step])
    profile = writer.profile(low={"n": 1, "h": 0, "w": 1})
    stops = check(writer.model(), writer.cases(h=0), **profile)
    assert stops and all("is 0 at the smallest" in reason for reason in stops.values())


def test_lengths_that_may_differ_are_not_taken_for_equal():
    w = Writer()
    x = w.input("x", (6,))
    parts = [w.node("Compress", x, w.node("Greater", x, w.constant(t, np.float32))) for t in (0, 4)]
    model = w.output(w.node("Add", *parts, name="sum")).model()
    assert list(check(model, [{"x": np.float32([1, 5, -1, 2, 3, 0])}])) == ["sum"]


def test_an_if_on_values_is_not_computed_both_ways():
    def on_values(w, x, group):
        positive = w.node("Greater", w.node("ReduceSum", x, keepdims=0), w.real(0))
        then, otherwise = (w.branch(lambda op=op: w.node(op, x)) for op in ("Neg", "Sin"))
        return [w.node("If", positive, then_branch=then, else_branch=otherwise, name="choice")]

    writer = graphs.Random(0, steps=[on_values])
    assert "depends on values" in check(writer.model(), writer.cases())["choice"]


def test_padding_never_divides_an_integer_by_zero():
    w = Writer()
    x = w.input("x", (5,), dtype=np.int64)
    picked = w.node("Gather", x, w.node("NonZero", x))
    model = w.output(w.node("Div", w.constant(60), picked), dtype=np.int64).model()
    assert not check(model, [{"x": np.int64([0, 3, 0, -4, 0])}])


@pytest.mark.parametrize("options", [{"keep": ["bounded"]}, {"keep": ["found"]}])
def test_keep(options):
    w = Writer()
    found = w.node("NonZero", w.input("x", (3, 4)), name="found")
    model = w.output(found, dtype=np.int64).model()
    assert "GraftNonZero" in op_types(onnx_patch.patch(model).model)
    assert op_types(onnx_patch.patch(model, **options).model) == ["NonZero"]


def test_a_malformed_node_is_left_for_tensorrt():
    w = Writer()
    found = w.node("NonZero", w.input("x", (3,)))
    y = w.node("Concat", found, found, axis=7, name="bad")
    result = onnx_patch.patch(w.output(y, dtype=np.int64).model())
    assert [entry.node for entry in result.report.entries if not entry.replaced] == ["bad"]
    assert "Concat" in op_types(result.model)
