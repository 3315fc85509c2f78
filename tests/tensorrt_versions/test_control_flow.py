"""Loops and branches: our plugins never break their build."""

import pytest
from onnx import TensorProto, helper

import onnx_patch
from onnx_patch import pipeline
from onnx_patch.graph.protos import all_nodes, is_plugin
from onnx_patch.releases import Release
from onnx_patch.target import Options, Target
from tests.engines.conftest import warm_builder  # noqa: F401
from tests.engines.models import Writer, engine
from tests.onnx_patch.helpers import assert_close
from tests.support.onnx_models import run_onnxruntime


def scalar(name, kind):
    return helper.make_tensor_value_info(name, kind, [])


def floats(name):
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, None)


def resizing_each(**attributes):
    """As tf2onnx writes `tf.map_fn` over a batch of pictures."""
    w = Writer(opset=18)
    steps = [
        helper.make_node("Gather", [w.input("x", (2, 1, 8, 40, 48)), "trip"], ["one"]),
        helper.make_node(
            "Resize", ["one", "", "", w.constant([1, 8, 64, 80])], ["large"], **attributes
        ),
        helper.make_node("Identity", ["going"], ["still"]),
    ]
    inputs = [scalar("trip", TensorProto.INT64), scalar("going", TensorProto.BOOL)]
    body = helper.make_graph(
        steps, "body", inputs, [scalar("still", TensorProto.BOOL), floats("large")]
    )
    return w.output(w.node("Loop", w.constant(2), w.constant(True, bool), body=body))


LINEAR = {"mode": "linear", "coordinate_transformation_mode": "asymmetric"}
UNKNOWN_MODE = {"mode": "linear", "coordinate_transformation_mode": "half_pixel_symmetric"}


def has_plugin(model):
    return any(map(is_plugin, all_nodes(model.graph)))


@pytest.mark.parametrize(
    ("release", "for_speed", "for_a_fault"),
    [
        (Release((8, 6)), False, False),
        (Release((10, 16)), False, True),
        (None, False, True),
        (Release((1, 7), is_rtx=True), True, True),
    ],
    ids=str,
)
def test_a_plugin_enters_a_loop_only_where_it_can_run(release, for_speed, for_a_fault):
    for attributes, expected in ((LINEAR, for_speed), (UNKNOWN_MODE, for_a_fault)):
        result = pipeline.run(resizing_each(**attributes).model(), Target(release=release))
        assert has_plugin(result.model) == expected
        assert not result.report.obstacles


@pytest.mark.parametrize("attributes", [LINEAR, UNKNOWN_MODE], ids=["for speed", "for a fault"])
def test_8_6_gets_standard_nodes_even_from_a_patched_file(attributes):
    w = resizing_each(**attributes)
    patched = onnx_patch.patch(w.model(), "all").model
    assert has_plugin(patched)
    for source in (w.model(), patched):
        prepared = pipeline.run(source, Target(Options("all"), Release((8, 6)))).model
        assert all(node.op_type != "Resize" for node in all_nodes(prepared.graph))
        expected = run_onnxruntime(w.model(), w.feeds())
        assert_close(run_onnxruntime(prepared, w.feeds()), expected, 1e-4)


@pytest.mark.engine
@pytest.mark.parametrize("attributes", [LINEAR, UNKNOWN_MODE], ids=["for speed", "for a fault"])
def test_a_loop_that_resizes_builds_and_runs(attributes):
    w = resizing_each(**attributes)
    with engine(w.model()) as session:
        actual = list(session.run(w.feeds()).values())
    assert_close(actual, run_onnxruntime(w.model(), w.feeds()), 1e-3)
