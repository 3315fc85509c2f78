"""What `build` rewrites for TensorRT 8.6, run on the CPU path and held against PyTorch."""

from collections import Counter

import numpy as np
import onnx
import pytest
from onnx.helper import make_node

import trtgraft
from benchmarks.whole_models.catalogue import MODELS
from benchmarks.whole_models.engines import error
from onnx_patch.passes.optimise import token_layers
from tests.models.shrunken import inputs_of, outputs_of, shrunken
from tests.runtime.test_preparation import VERSIONS, dataflow
from tests.support.onnx_models import noise, op_types, run_onnxruntime
from trtgraft.building.options import BuildOptions
from trtgraft.building.preparation import prepare

SWINS = ["swin", "swin_dynamic", "swinv2", "swin2sr", "upernet"]
NORM = "/model/layers/layers.0/blocks/blocks.1/norm2/LayerNormalization"
PRODUCT = "/model/layers/layers.0/blocks/blocks.1/mlp/fc2/MatMul"


@pytest.fixture(autouse=True)
def any_size(monkeypatch):
    monkeypatch.setattr(token_layers, "_LEAST_ELEMENTS", 1)


def prepared(name, model=None, host="8.6", watched=(), **options):
    options = BuildOptions(
        **{"precision": "fp16", **MODELS[name].profile(inputs_of(name)), **options}
    )
    return prepare(model or onnx.load(shrunken(name)), options, VERSIONS[host], watched)


def run(preparation, feeds):
    with trtgraft.Session(preparation.model, "cpu", plugins="required") as session:
        return session.run(feeds)


def counts(preparation):
    return Counter(op_types(preparation.model))


def norms(preparation):
    return [entry.node for entry in preparation.report.entries if entry.rule == "layer_norm"]


@pytest.mark.parametrize("name", SWINS)
def test_the_layers_between_window_attentions_are_convolutions_and_plugins(name):
    result, plain = prepared(name), prepared(name, fuse=False)
    assert error(run(result, inputs_of(name)), outputs_of(name)) < 1e-4
    assert not counts(result)["MatMul"] and counts(plain)["MatMul"]
    gone = counts(plain)["LayerNormalization"] - counts(result)["LayerNormalization"]
    assert counts(result)["GraftGroupNorm"] == len(norms(result)) == gone > 0


@pytest.mark.parametrize("batch", [1, 3])
def test_at_other_batch_sizes(batch):
    feeds = {"x0": noise(batch, *MODELS["swin_dynamic"].small[1:])}
    (expected,) = run_onnxruntime(onnx.load(shrunken("swin_dynamic")), feeds)
    (actual,) = run(prepared("swin_dynamic"), feeds).values()
    np.testing.assert_allclose(actual, expected, atol=1e-4)


@pytest.mark.parametrize(
    "options",
    [{"host": "10.8"}, {"precision": "fp32"}, {"keep": ["layer_norm"]}, {"plugins": "required"}],
    ids=str,
)
def test_nothing_is_rewritten_where_it_was_not_measured_or_not_wanted(options):
    result = prepared("swin", **options)
    assert (
        not norms(result) and not counts(result)["GraftGroupNorm"] and counts(result)["Conv"] == 1
    )


@pytest.mark.parametrize(("batch", "is_rewritten"), [(2, False), (128, True)])
def test_the_usual_shape_must_be_large(batch, is_rewritten, monkeypatch):
    monkeypatch.undo()
    shapes = {"x0": (batch, *MODELS["swin_dynamic"].small[1:])}
    largest = {"x0": (128, *shapes["x0"][1:])}
    result = prepared("swin_dynamic", opt_shapes=shapes, max_shapes=largest)
    assert bool(norms(result)) == is_rewritten


@pytest.mark.parametrize("flag", ["keep", "fp32"])
def test_a_node_that_is_named_stays(flag):
    result = prepared("swin", **{flag: [NORM, PRODUCT]})
    nodes = {node.name: node for node in result.model.graph.node}
    assert NORM not in norms(result) and NORM in norms(prepared("swin"))
    assert (nodes[NORM].op_type, nodes[PRODUCT].op_type) == ("LayerNormalization", "MatMul")
    assert (nodes[PRODUCT].output[0] in result.fp32_tensors) == (flag == "fp32")
    assert error(run(result, inputs_of("swin")), outputs_of("swin")) < 1e-4


@pytest.mark.parametrize("name", ["swin", "swinv2"])
def test_inner_tensors_can_be_watched_and_given_barriers(name):
    model, feeds = onnx.load(shrunken(name)), inputs_of(name)
    flow = dataflow(model, BuildOptions(precision="fp16"))
    names = list(filter(flow.can_be_output, flow.tensors))
    result = prepared(name, watched=names[::2], barriers=names[::3])
    assert counts(result)["GraftBarrier"] == len(names[::3])
    actual = run(result, feeds)
    del model.graph.output[:]
    model.graph.output.extend(onnx.ValueInfoProto(name=each) for each in actual)
    assert error(actual, dict(zip(actual, run_onnxruntime(model, feeds), strict=True))) < 1e-4


def test_a_fault_in_such_a_norm_is_blamed_on_its_plugin():
    flow = dataflow(onnx.load(shrunken("swin")), BuildOptions(precision="fp16"))
    nodes = {node.name: node for node in flow.nodes}
    assert [(e.node, e.plugin) for e in flow.entries([nodes[NORM]])] == [(NORM, "GraftGroupNorm")]
    assert not flow.entries([nodes[PRODUCT]])


def inserted(model, *nodes, **constants):
    """The nodes read `before` and write `after`, just behind the norm."""
    index = next(i for i, node in enumerate(model.graph.node) if node.name == NORM)
    name, model.graph.node[index].output[0] = model.graph.node[index].output[0], "before"
    for offset, node in enumerate([*nodes, make_node("Identity", ["after"], [name])], 1):
        model.graph.node.insert(index + offset, node)
    for key, values in constants.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(values), key))
    return model


# The norm's result is [2, 784, 32].
NOT_OF_SINGLE_TOKENS = {
    "a term for each token": ([make_node("Add", ["before", "c"], ["after"])], noise(784, 1)),
    "a table of positions": ([make_node("Add", ["before", "c"], ["after"])], noise(784, 32)),
    "a mean over the image": (
        [
            make_node("ReduceMean", ["before"], ["mean"], axes=[1]),
            make_node("Mul", ["before", "mean"], ["after"]),
        ],
        0,
    ),
    "a norm over the image": (
        [make_node("LayerNormalization", ["before", "c"], ["after"], axis=1)],
        noise(784, 32),
    ),
    "tokens in reverse": (
        [
            make_node("Constant", [], ["last"], value_ints=[-1]),
            make_node("Constant", [], ["axis"], value_ints=[1]),
            make_node("Slice", ["before", "last", "c", "axis", "last"], ["after"]),
        ],
        [-999],
    ),
    "a shift by a token": ([make_node("Pad", ["before", "c"], ["after"])], [0, 1, 0, 0, -1, 0]),
    "rows and columns swapped": (
        [
            make_node("Reshape", ["before", "c"], ["map"]),
            make_node("Transpose", ["map"], ["swapped"], perm=[0, 2, 1, 3]),
            make_node("Shape", ["before"], ["shape"]),
            make_node("Reshape", ["swapped", "shape"], ["after"]),
        ],
        [2, 28, 28, 32],
    ),
}


@pytest.mark.parametrize("case", NOT_OF_SINGLE_TOKENS)
def test_near_misses_keep_their_meaning(case):
    nodes, constant = NOT_OF_SINGLE_TOKENS[case]
    model, feeds = inserted(onnx.load(shrunken("swin")), *nodes, c=constant), inputs_of("swin")
    expected = dict(zip(outputs_of("swin"), run_onnxruntime(model, feeds), strict=True))
    assert error(outputs_of("swin"), expected) > 1e-3
    assert error(run(prepared("swin", model), feeds), expected) < 1e-4


@pytest.mark.parametrize("name", ["rtdetr", "dfine", "ddetr", "mask2former"])
def test_decoders_keep_their_values(name):
    # Under `auto`, small group norms get a spelling that only TensorRT 8.6 reads.
    assert error(run(prepared(name, plugins="all"), inputs_of(name)), outputs_of(name)) < 1e-4


def stacks(preparation):
    """The outputs that are picked from those of all layers."""
    graph = preparation.model.graph
    outputs = {info.name for info in graph.output}
    return [node for node in graph.node if node.op_type == "Gather" and node.output[0] in outputs]


def linear_convolutions(preparation):
    nodes = preparation.model.graph.node
    reshaped = {node.output[0] for node in nodes if node.op_type == "Reshape"}
    return sum(n.op_type == "Conv" and n.input[0] in reshaped and not n.attribute for n in nodes)


def test_a_decoder_loses_its_clips_and_its_unread_heads():
    result, plain = counts(prepared("rtdetr")), counts(prepared("rtdetr", fuse=False))
    assert plain["Clip"] and not result["Clip"]
    # Each of the two layers projects the value.
    assert linear_convolutions(prepared("rtdetr")) == 2
    assert not stacks(prepared("rtdetr")) and len(stacks(prepared("rtdetr", fuse=False))) == 2


@pytest.mark.parametrize(("name", "values"), [("dfine", 1), ("rtdetr", 2)])
def test_layers_read_one_value_only_if_they_do_not_project_it(name, values):
    def distinct(preparation):
        nodes = preparation.model.graph.node
        return len({node.input[0] for node in nodes if node.op_type == "GraftDeformAttention"})

    assert (distinct(prepared(name)), distinct(prepared(name, fuse=False))) == (values, 2)
