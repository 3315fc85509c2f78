"""What is left alone, what is refused by name, and the cases that no node test has."""

import numpy as np
import onnx
import pytest

import onnx_patch
import trtgraft
from onnx_patch.catalogue import import_graph
from onnx_patch.onnx_runtime import open_onnxruntime
from onnx_patch.releases import Release
from tests.engines.models import Writer, assert_close, engine
from tests.onnx_patch.helpers import one_node
from tests.rewrites.cases import FAMILIES, cast, check, node_tests
from tests.runtime.test_rtx_builds import in_rtx, plan_of  # noqa: F401
from tests.support.onnx_models import make_model, noise, op_types, run_onnxruntime
from tests.support.workarounds import work_around


def top_k(shape, k):
    w = Writer()
    x = w.input("x", shape)
    return w.output(w.node("TopK", x, k(w, x), outputs=2)[0]).model()


def test_top_k_is_replaced_only_if_k_can_pass_the_limit():
    def takes_plugin(model, **options):
        return "GraftTopK" in op_types(onnx_patch.patch(model, **options).model)

    assert not takes_plugin(top_k((9000,), lambda w, x: w.constant([3840])))
    at_most = top_k(("n",), lambda w, x: w.node("Min", w.node("Shape", x), w.constant([300])))
    assert not takes_plugin(at_most)
    sort = top_k(("n",), lambda w, x: w.node("Shape", x))
    assert not takes_plugin(sort, profile={"x": ((1,), (9,), (3840,))})
    assert takes_plugin(sort, profile={"x": ((1,), (9,), (3841,))})
    assert takes_plugin(sort)


TOP_K_TESTS = dict(node_tests("TopK", 1, lambda name: "uint64" not in name))


@pytest.mark.parametrize("name", TOP_K_TESTS)
def test_onnx_node_tests_pass_through_the_top_k_plugin(name, monkeypatch):
    monkeypatch.setattr("onnx_patch.ops.top_k.rules._TENSORRT_MOST", 0)
    case = TOP_K_TESTS[name]
    feeds = case.feeds(None)
    with trtgraft.Session(case.model, "cpu") as session:
        assert session.report.entries[0].replaced == (feeds["x"].dtype.itemsize == 4)
        check(case, feeds, session.run(feeds))


def test_an_int64_scatter_is_named_and_not_narrowed():
    w = Writer(np.int64)
    y = w.node(
        "ScatterND", w.input("x", (4,)), w.constant([[1]]), w.input("u", (1,)), reduction="add"
    )
    result = onnx_patch.patch(w.output(y).model())
    assert op_types(result.model) == ["ScatterND"]
    assert {obstacle.op_type for obstacle in result.report.obstacles} == {"ScatterND"}


def test_8_6_is_given_only_4d_and_5d_norms():
    for case in FAMILIES["instance_norm"]().values():
        graph = import_graph(case.model)
        assert not work_around(graph, Release((8, 6)))
        norms = [node for node in graph.nodes() if node.op.endswith("Normalization")]
        assert norms and all(len(node.inputs[0].shape) in (4, 5) for node in norms)


def test_symmetric_int8_stays_quantised():
    ops = op_types(onnx_patch.patch(FAMILIES["quantisation"]()["zero point 0"].model).model)
    assert ops == ["QuantizeLinear", "DequantizeLinear", "DequantizeLinear", "Conv"]


def test_float64_stays_only_at_an_output_or_where_it_is_fed():
    w = Writer()
    y = w.node("Sqrt", w.node("Abs", cast(w, w.input("x", (5,)), np.float64)))
    model, feeds = w.output(y, w.node("Neg", y), dtype=np.float64).model(), w.feeds()
    patched = onnx_patch.patch(model).model
    doubles = {n.output[0] for n in patched.graph.node for a in n.attribute if a.i == 11}
    assert doubles == set(w.outputs)
    np.testing.assert_allclose(run_onnxruntime(patched, feeds), run_onnxruntime(model, feeds), 1e-6)

    w = Writer(np.float64)
    assert op_types(
        onnx_patch.patch(w.output(w.node("Abs", w.input("x", (5,)))).model()).model
    ) == ["Abs"]


def test_col2im_of_the_wrong_number_of_blocks_is_an_error():
    w = Writer(opset=18)
    y = w.node("Col2Im", w.input("x", (1, 4, 10)), w.constant([4, 4]), w.constant([2, 2]))
    with pytest.raises(onnx_patch.ModelError, match="10 blocks, but its image has 9"):
        onnx_patch.patch(w.output(y).model())


PASSING = make_model(
    [onnx.helper.make_node("Relu", ["x"], ["x0"])],
    {"x": ["n", 3], "ids": np.arange(2)},
    {"x0": np.float32, "x": np.float32, "ids": np.int64},
)
BATCHES = {"min_shapes": "x:1x3", "max_shapes": "x:4x3"}


@pytest.mark.rtx
def test_an_input_that_is_an_output_keeps_its_name(in_rtx):  # noqa: F811
    graph = import_graph(PASSING)
    work_around(graph, Release((10, 8)))
    assert [tensor.name for tensor in graph.main.inputs] == ["x", "ids"]
    assert [tensor.name for tensor in graph.main.outputs] == ["x0", "x:as_output", "ids:as_output"]
    assert b"x:as_output" in in_rtx(plan_of, PASSING, **BATCHES)


@pytest.mark.engine
def test_a_session_returns_such_an_output_under_its_own_name():
    feeds = {"x": noise(2, 3), "ids": np.array([7, 9])}
    with engine(PASSING, **BATCHES) as session:
        assert [spec.name for spec in session.inputs] == ["x", "ids"]
        assert_close(session.run(feeds), {"x0": np.maximum(feeds["x"], 0), **feeds})


def test_every_padding_of_conv_transpose_in_every_rank():
    random, compared = np.random.default_rng(0), 0
    for _ in range(150):
        rank = int(random.integers(1, 4))
        extents, kernel, strides, dilations = random.integers(1, [[6], [5], [4], [3]], (4, rank))
        extras = random.integers(0, strides)
        attributes = {
            "auto_pad": str(random.choice(["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"])),
            "strides": strides.tolist(),
            "dilations": dilations.tolist(),
            "output_padding": extras.tolist(),
        }
        if random.random() < 0.6:
            largest = extents * strides + (kernel - 1) * dilations
            attributes["output_shape"] = random.integers(largest // 2 + 1, largest + 1).tolist()
        feeds, weights = {"x": noise(2, 3, *extents)}, {"w": noise(3, 2, *kernel), "b": noise(2)}
        for dynamic in (False, True):
            model = one_node("ConvTranspose", feeds, weights, dynamic=dynamic, **attributes)
            result = onnx_patch.patch(model)
            assert not result.report.obstacles
            compared += bool(result.report.mends)
            (actual,) = run_onnxruntime(result.model, feeds)
            # With its shapes hidden: ONNX's inference refuses some of what ONNX Runtime runs.
            (expected,) = open_onnxruntime(model, threaded=False).run(None, feeds)
            assert_close({"y": actual}, {"y": expected})
    assert compared > 200
