"""The rewrites for TensorRT 8.6 keep a model's meaning."""

import numpy as np
import pytest
from onnx import helper
from onnx.reference import ReferenceEvaluator

from onnx_patch.catalogue import import_graph
from onnx_patch.graph.exporting import export_model
from onnx_patch.graph.protos import all_nodes, attributes
from onnx_patch.releases import Release
from tests.engines import opset_cases
from tests.engines.models import LARGEST, USUAL, Writer, assert_close, on_cpu
from tests.support.workarounds import work_around


def adapt_to_8_6(model):
    graph = import_graph(model)
    work_around(graph, Release((8, 6)))
    return export_model(graph)


def test_only_old_spellings_remain():
    nodes = adapt_to_8_6(opset_cases.written().model()).graph.node
    assert not {"Gelu", "Mish", "CastLike", "InstanceNormalization"} & {n.op_type for n in nodes}
    unread = {"start", "end", "num_outputs", "noop_with_empty_axes", "value_ints", "value_float"}
    assert not unread & {name for node in nodes for name in attributes(node)}
    given_axes = {n.op_type for n in nodes if n.op_type.startswith("Reduce") and len(n.input) > 1}
    assert given_axes == {"ReduceSum"}
    assert all(len(node.input) == 3 for node in nodes if node.op_type == "LayerNormalization")
    assert [attributes(node) for node in nodes if node.op_type == "Trilu"] == [{"upper": 1}]


@pytest.mark.parametrize("sizes", [USUAL, LARGEST], ids=["even", "odd"])
def test_the_meaning_is_kept(sizes):
    writer = opset_cases.written()
    adapted, feeds = adapt_to_8_6(writer.model()), writer.feeds(sizes)
    # The parser reads `axes` attributes at any opset, and ONNX's evaluator does not.
    for node in adapted.graph.node:
        if node.op_type.startswith("Reduce") and "axes" in attributes(node):
            axes = attributes(node)["axes"]
            adapted.graph.initializer.append(helper.make_tensor(node.name, 7, [len(axes)], axes))
            node.input.append(node.name)
            node.attribute.remove(next(each for each in node.attribute if each.name == "axes"))
    actual = dict(zip(writer.outputs, ReferenceEvaluator(adapted).run(None, feeds), strict=True))
    assert_close(actual, on_cpu(writer.model(), feeds, plugins="none"))


def test_subgraphs_are_rewritten():
    w = Writer(np.int64, opset=18)
    x, condition = w.input("x", (2, 3, 4)), w.input("c", (), dtype=bool)
    tail = helper.make_node("Shape", [x], ["tail"], start=1)
    branch = helper.make_graph(
        [tail], "branch", [], [helper.make_tensor_value_info("tail", 7, [2])]
    )
    w.output(w.node("If", condition, then_branch=branch, else_branch=branch))
    adapted = adapt_to_8_6(w.model())
    assert not any("start" in attributes(node) for node in all_nodes(adapted.graph))
    assert ReferenceEvaluator(adapted).run(None, w.feeds())[0].tolist() == [3, 4]


def test_what_cannot_be_mended_is_named():
    w = Writer(opset=18)
    axes = w.input("axes", (1,), dtype=np.int64)
    w.output(w.node("ReduceMean", w.input("x", (2, 3)), axes, name="culprit"))
    (obstacle,) = work_around(import_graph(w.model()), Release((8, 6)))
    assert (obstacle.node, obstacle.silent) == ("culprit", True)
    assert obstacle.reason.endswith("the axes of a reduction as an input, and they are computed")
