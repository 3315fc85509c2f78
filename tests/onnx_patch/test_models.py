"""Models as people have them: what survives a patch, and what is refused."""

import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnx.helper import make_node

import onnx_patch
from onnx_patch import limits
from tests.onnx_patch.helpers import assert_close, patch_all, run_lowered
from tests.support.onnx_models import attributes_of, make_model, noise, op_types, run_onnxruntime

X = {"x": noise(1, 2, 4, 5)}
PADS = {"pads": [0, 0, 1, 1, 0, 0, 1, 1]}


def pad(source="x", result="y", **options):
    return make_node("Pad", [source, "pads"], [result], mode="edge", **options)


def value(name, element=TensorProto.FLOAT, shape=None):
    return helper.make_tensor_value_info(name, element, shape)


def round_trip(model, feeds):
    patched = patch_all(model)
    assert_close(run_lowered(patched, feeds), run_onnxruntime(model, feeds))
    return patched


def test_the_package_needs_neither_tensorrt_nor_cuda():
    script = "import sys, onnx_patch; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not [m for m in modules if m.startswith(("tensorrt", "cuda", "trtgraft", "torch"))]


def test_interface_and_metadata_survive():
    nodes = [pad(result="p"), make_node("Relu", ["p"], ["out:0"], name="relu", doc_string="kept")]
    model = make_model(nodes, {"x": ["batch", 2, "h", None], "unused": [1]}, ["out:0"], PADS)
    model.graph.output[0].CopyFrom(value("out:0", shape=["batch", 2, "tall", "wide"]))
    model.producer_name, model.doc_string, model.model_version, model.ir_version = (
        "me",
        "doc",
        7,
        99,
    )
    model.metadata_props.add(key="labels", value="cat,dog")
    before = model.SerializeToString()
    patched = onnx_patch.patch(model, "all").model
    assert model.SerializeToString() == before
    assert (patched.graph.input, patched.graph.output) == (model.graph.input, model.graph.output)
    assert (patched.producer_name, patched.doc_string, patched.model_version) == ("me", "doc", 7)
    assert patched.ir_version == 99
    assert patched.graph.node[-1] == nodes[1]
    assert {e.key: e.value for e in patched.metadata_props} == {
        "labels": "cat,dog",
        "trtgraft.format_version": "1",
    }
    assert [e.key for e in onnx_patch.lower(patched).metadata_props] == ["labels"]


def test_an_input_that_is_also_an_output_keeps_its_shape():
    model = make_model([pad()], X, ["y", "x"], PADS)
    patched = round_trip(model, X)
    assert (patched.graph.input, patched.graph.output) == (model.graph.input, model.graph.output)


def test_weights_as_inputs_and_as_constant_nodes():
    nodes = [
        make_node("Constant", [], ["pads"], value_ints=PADS["pads"]),
        make_node("Constant", [], ["scale"], value=numpy_helper.from_array(np.float32(2))),
        make_node("Constant", [], ["also"], value_float=3.0),
        pad(result="p"),
        make_node("Sum", ["p", "scale", "bias"], ["y"]),
    ]
    model = make_model(nodes, X | {"bias": [1]}, ["y", "also"], {"bias": noise(1)})
    model.ir_version = 3
    assert [info.name for info in round_trip(model, X).graph.input] == ["x"]


def test_unsorted_unnamed_and_same_named_nodes():
    nodes = [pad("b", "y", name="same"), pad("a", "b", name="same"), pad("x", "a")]
    result = onnx_patch.patch(make_model(nodes, X, constants=PADS), "all")
    assert [entry.outputs for entry in result.report.entries] == [("a",), ("b",), ("y",)]
    assert len({entry.node for entry in result.report.entries}) == 3
    assert len({node.name for node in result.model.graph.node}) == 3
    assert_close(
        run_lowered(result.model, X), [np.pad(X["x"], [(0, 0)] * 2 + [(3, 3)] * 2, "edge")]
    )


def test_stale_shapes_are_not_folded():
    nodes = [make_node("Relu", ["x"], ["r"]), make_node("Shape", ["r"], ["y"])]
    model = make_model(nodes, {"x": ["n", 2, "h", "w"]}, {"y": np.int64})
    model.graph.value_info.append(value("r", shape=[1, 2, 9, 9]))
    assert op_types(onnx_patch.patch(model).model) == ["Relu", "Shape"]


def test_stale_shapes_are_corrected_at_a_plugin():
    model = make_model(
        [make_node("Relu", ["x"], ["r"]), pad("r")], {"x": [1, 2, "h", 5]}, constants=PADS
    )
    model.graph.value_info.append(value("r", shape=[1, 2, 9, 9]))
    assert list(patch_all(model).graph.value_info) == [value("r", shape=[1, 2, "h", 5])]


def test_input_without_a_shape():
    nodes = [make_node("Resize", ["x", "", "scales"], ["y"], mode="linear")]
    model = make_model(nodes, {"x": None}, constants={"scales": np.float32([1, 1, 2, 2])})
    patched = onnx_patch.patch(model, "all").model
    assert attributes_of(patched, "GraftResize")["axes"] == [2, 3]
    assert_close(run_onnxruntime(onnx_patch.lower(patched), X), run_onnxruntime(model, X))


def test_unknown_nodes_pass_through_whole():
    unknown = make_node(
        "Mystery", ["x", ""], ["m"], name="m", domain="acme", text=b"\xff", tags=["a"]
    )
    unknown.attribute.add(name="nothing", type=onnx.AttributeProto.FLOATS)
    unknown.attribute.append(helper.make_attribute("kind", value("t").type))
    model = make_model([unknown, pad("m")], X, constants=PADS)
    assert "type" in onnx_patch.patch(model, "all").report.entries[0].reason
    model.graph.value_info.append(value("m", shape=[1, 2, 4, 5]))
    patched = patch_all(model)
    assert patched.graph.node[0] == unknown
    assert {entry.domain for entry in patched.opset_import} == {"", "acme", "trt.plugins"}


def test_quantisation_nodes_are_not_folded():
    nodes = [
        make_node("QuantizeLinear", ["w", "scale", "zero"], ["q"]),
        make_node("DequantizeLinear", ["q", "scale", "zero"], ["d"]),
        pad(result="p"),
        make_node("Conv", ["p", "d"], ["y"]),
    ]
    constants = PADS | {"w": noise(3, 2, 1, 1), "scale": np.float32(0.1), "zero": np.int8(0)}
    patched = round_trip(make_model(nodes, X, constants=constants), X)
    assert op_types(patched) == ["QuantizeLinear", "DequantizeLinear", "GraftPad", "Conv"]
    assert op_types(onnx_patch.convert_precision(patched, "fp16"))[-1] == "Conv"


def test_sequences_and_sparse_weights():
    nodes = [
        make_node("SequenceAt", ["frames", "index"], ["frame"]),
        make_node("Add", ["frame", "sparse"], ["sum"]),
        make_node("Resize", ["sum", "", "scales"], ["y"], mode="linear"),
    ]
    model = make_model(nodes, {}, constants={"index": 0, "scales": np.float32([1, 1, 2, 2])})
    model.graph.input.append(
        helper.make_tensor_sequence_value_info("frames", TensorProto.FLOAT, [1, 2, 4, 5])
    )
    entries, places = (
        numpy_helper.from_array(noise(1), "sparse"),
        numpy_helper.from_array(np.array([3])),
    )
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(entries, places, [5]))
    assert round_trip(model, {"frames": [X["x"]]}).graph.input == model.graph.input


def branching(depth=1):
    def branch(level, mode):
        inner = make_node("Pad", ["r", "pads"], ["local"], mode=mode)
        node = choose(level - 1, "local") if level > 1 and mode == "edge" else inner
        return helper.make_graph([node], mode, [], [value("local")])

    def choose(level, result):
        bodies = {"then_branch": branch(level, "edge"), "else_branch": branch(level, "reflect")}
        return make_node("If", ["flag"], [result], **bodies)

    nodes = [make_node("Relu", ["x"], ["r"]), choose(depth, "y")]
    return make_model(nodes, X | {"flag": np.array(True)}, constants=PADS)


@pytest.mark.parametrize("flag", [False, True])
def test_subgraphs_are_searched(flag):
    patched = round_trip(branching(), X | {"flag": np.array(flag)})
    assert [[n.op_type for n in a.g.node] for a in patched.graph.node[1].attribute] == [
        ["GraftPad"]
    ] * 2


@pytest.mark.parametrize("flag", [False, True])
def test_a_branch_that_is_always_taken_replaces_its_if(flag):
    model = branching(depth=2)
    model.graph.input.pop()
    model.graph.initializer.append(numpy_helper.from_array(np.array(flag), "flag"))
    kinds = op_types(round_trip(model, X))
    assert "GraftPad" in kinds and "If" not in kinds


def test_loop_variables_may_grow():
    steps = [
        make_node("Shape", ["grown"], ["shape"]),
        make_node("Add", ["shape", "growth"], ["sizes"]),
        make_node("Resize", ["grown", "", "", "sizes"], ["next"], mode="linear"),
        make_node("Identity", ["go"], ["again"]),
    ]
    inputs = [
        value("i", TensorProto.INT64, []),
        value("go", TensorProto.BOOL, []),
        value("grown", shape=[1, 2, None, None]),
    ]
    body = helper.make_graph(
        steps, "body", inputs, [value("again", TensorProto.BOOL, []), value("next")]
    )
    loop = make_node("Loop", ["trips", "", "x"], ["y"], body=body)
    round_trip(make_model([loop], X, constants={"trips": 3, "growth": [0, 0, 1, 2]}), X)


def with_functions(nodes, *functions):
    model = make_model(nodes, X, constants=PADS)
    imports = list(model.opset_import)
    for name, body in functions:
        function = helper.make_function("local", name, ["x", "pads"], ["y"], body, imports, ["how"])
        model.functions.append(function)
    return model


def call(name, source="x", result="y", **attributes):
    return make_node(name, [source, "pads"], [result], domain="local", **attributes)


def test_local_functions_are_inlined():
    inner = make_node("Pad", ["x", "pads"], ["y"])
    inner.attribute.add(name="mode", ref_attr_name="how", type=onnx.AttributeProto.STRING)
    nodes = [call("Border", "x", "a", how="reflect"), call("Outer", "a")]
    model = with_functions(nodes, ("Border", [inner]), ("Outer", [call("Border", how="edge")]))
    patched = round_trip(model, X)
    assert op_types(patched) == ["GraftPad"] * 2
    assert not patched.functions


def test_raising_the_opset_keeps_old_meanings():
    nodes = [
        make_node("Upsample", ["x", "scales"], ["up"], mode="linear"),
        make_node("Conv", ["up", "w"], ["c"]),
        make_node("Softmax", ["c"], ["soft"]),
        make_node("Pad", ["soft"], ["y"], pads=PADS["pads"]),
    ]
    constants = {"scales": np.float32([1, 1, 2, 2]), "w": noise(80, 2, 3, 3)}
    expected = run_onnxruntime(make_model(nodes, X, constants=constants, opset=9), X)
    nodes.append(make_node("grid_sampler", ["x", "grid"], ["z"], domain="mmcv"))
    feeds = X | {"grid": noise(1, 2, 2, 2)}
    model = make_model(nodes, feeds, ["y", "z"], constants, opset=9)
    assert onnx_patch.lower(model).opset_import[0].version == 16
    assert_close(run_lowered(model, feeds)[:1], expected, 1e-5)


@pytest.mark.parametrize(
    ("opset", "dtype", "node"),
    [
        (10, np.float16, make_node("Clip", ["x"], ["y"], min=0.0)),
        (10, np.float64, make_node("Pad", ["x"], ["y"], pads=PADS["pads"], value=2.0)),
        (
            11,
            np.float32,
            make_node(
                "Resize",
                ["x", "roi", "scales"],
                ["y"],
                coordinate_transformation_mode="tf_half_pixel_for_nn",
            ),
        ),
    ],
)
def test_raising_the_opset_of_what_onnx_converts_badly(opset, dtype, node):
    constants = {"roi": np.float32([]), "scales": np.float32([1, 1, 1.5, 2])}
    feeds = {"x": X["x"].astype(dtype)}
    expected = run_onnxruntime(make_model([node], feeds, {"y": dtype}, constants, opset), feeds)
    sampler = make_node("grid_sampler", ["image", "grid"], ["z"], domain="mmcv")
    feeds |= {"image": X["x"], "grid": noise(1, 2, 2, 2)}
    model = make_model([node, sampler], feeds, {"y": dtype, "z": np.float32}, constants, opset)
    assert_close(run_lowered(model, feeds)[:1], expected)


def test_long_chains_need_no_recursion():
    count = 3 * sys.getrecursionlimit()
    nodes = [make_node("Relu", [f"t{i}"], [f"t{i + 1}"]) for i in reversed(range(count))]
    model = make_model([*nodes, pad(f"t{count}")], {"t0": X["x"]}, constants=PADS)
    assert op_types(onnx_patch.patch(model, "all").model) == ["Relu"] * count + ["GraftPad"]


def doubling_functions():
    bodies = [(f"F{i}", [call(f"F{i + 1}", "x", "t"), call(f"F{i + 1}", "t")]) for i in range(22)]
    return with_functions([call("F0")], *bodies)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (onnx.ModelProto, "no graph"),
        (
            lambda: make_model([pad("ghost")], X, constants=PADS),
            "'ghost' is an input of node 'Pad'",
        ),
        (lambda: make_model([], X), "'y' is a graph output"),
        (lambda: make_model([pad(), pad()], X, constants=PADS), "'y' is defined twice"),
        (lambda: make_model([pad("a"), pad("y", "a")], X, constants=PADS), "cycle"),
        (lambda: make_model([pad()], X, constants=PADS, opset=6), "opset 6"),
        (lambda: make_model([pad()], {"x": [1] * 33}, constants=PADS), "33 dimensions"),
        (lambda: branching(limits.MAX_NESTING + 1), "nest more than"),
        (lambda: with_functions([call("F")], ("F", [call("F")])), "calls itself"),
        (doubling_functions, "more than 2000000 nodes"),
    ],
)
def test_malformed_and_oversized_models_are_refused(make, message):
    with pytest.raises(onnx_patch.ModelError, match=message):
        onnx_patch.patch(make())


def test_weight_whose_data_is_short_is_named():
    model = make_model([pad()], X, constants=PADS)
    model.graph.initializer[0].raw_data = bytes(16)
    with pytest.raises(onnx_patch.ModelError, match="tensor 'pads' does not fit"):
        onnx_patch.patch(model)
