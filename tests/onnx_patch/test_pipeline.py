"""What every pass shares: origins, the report, and `keep`."""

import numpy as np
import pytest
from onnx.helper import make_node

import onnx_patch
import trtgraft
from onnx_patch import ModelError, pipeline
from onnx_patch.passes.optimise import branches
from tests.runtime.test_preparation import VERSIONS, types_in
from tests.support.onnx_models import make_model, noise, op_types
from trtgraft.building.options import BuildOptions
from trtgraft.building.preparation import prepare


def prepared(model, version="10.8", **options):
    return prepare(model, BuildOptions(**options), VERSIONS[version])


def repvgg(pairs=1):
    """A sum of `pairs` blocks, each with an input of its own."""
    nodes, total = [], None
    for index in range(pairs):
        nodes.append(make_node("Add", ["x", f"shift{index}"], [f"x{index}"]))
        for kernel, pads in (("wide", 1), ("narrow", 0)):
            name = f"{kernel}{index}"
            nodes.append(make_node("Conv", [f"x{index}", kernel], [name], name, pads=[pads] * 4))
            if total:
                nodes.append(make_node("Add", [total, name], [f"to {name}"], f"sum {name}"))
            total = f"to {name}" if total else name
    nodes.append(make_node("Relu", [total], ["y"]))
    constants = {f"shift{index}": np.float32(index) for index in range(pairs)}
    constants |= {"wide": noise(2, 2, 3, 3), "narrow": noise(2, 2, 1, 1)}
    return make_model(nodes, {"x": (1, 2, 4, 4)}, constants=constants)


@pytest.mark.parametrize("version", ["10.8", "11.0"])
def test_a_node_stays_fp32_when_lowering_raises_the_opset(version):
    nodes = [
        make_node("Tanh", ["x"], ["bent"], "bend"),
        make_node("grid_sampler", ["bent", "grid"], ["sampled"], "sample", domain="mmdeploy"),
        make_node("Relu", ["sampled"], ["positive"], "rectify"),
        make_node("Neg", ["positive"], ["y"]),
    ]
    model = make_model(nodes, {"x": (1, 2, 4, 4), "grid": (1, 3, 3, 2)}, opset=13)
    model.opset_import.add(domain="mmdeploy", version=1)
    result = prepared(model, version, plugins="none", precision="fp16", fp32=["bend"])
    assert result.model.opset_import[0].version == 16
    if version == "10.8":
        assert "bent" in result.fp32_tensors and "positive" not in result.fp32_tensors
    else:
        types = types_in(result.model)
        assert (types["bent"], types["positive"]) == (np.float32, np.float16)


def test_a_merged_convolution_does_the_work_of_each_branch():
    result = prepared(repvgg(), precision="fp16", fp32=["narrow0"])
    (conv,) = (node for node in result.model.graph.node if node.op_type == "Conv")
    assert result.fp32_tensors == {conv.output[0]}


def test_merged_convolutions_are_reported():
    (entry,) = prepared(repvgg()).report.entries
    assert (entry.node, entry.rule, entry.for_speed) == ("sum narrow0", "merge_convolutions", True)


@pytest.mark.parametrize("name", ["sum narrow0", "wide0", "merge_convolutions"])
def test_keep_spares_them_and_is_not_called_idle(name):
    result = prepared(repvgg(), keep=[name, "layer_norm", "typo"])
    assert op_types(result.model).count("Conv") == 2 and result.report.unmatched == ("typo",)


def test_merging_compares_each_convolution_with_few_others(monkeypatch):
    tried, absorb = [], branches._Branch.absorb
    monkeypatch.setattr(branches._Branch, "absorb", lambda *both: tried.append(0) or absorb(*both))
    assert op_types(prepared(repvgg(200)).model).count("Conv") == len(tried) == 200


def test_every_pass_that_changes_the_graph_says_so_under_its_rule():
    nodes = [
        make_node("Sin", ["table"], ["waves"]),
        make_node("Trilu", ["x"], ["upper"]),
        make_node("Add", ["upper", "waves"], ["sum"]),
        make_node("Relu", ["sum"], ["y"]),
    ]
    model = make_model(nodes, {"x": (3, 3)}, constants={"table": noise(3, 3)})
    options = {"precision": "fp16", "barriers": ["sum"]}
    whole = prepared(model, "11.0", **options)
    rules = [entry.rule for entry in (*whole.report.mends, *whole.report.entries)]
    assert rules == ["workaround", "constants", "precision", "barrier"]
    for rule in rules:
        assert prepared(model, "11.0", keep=[rule], **options).model != whole.model


def test_the_passes_are_in_the_order_of_their_stages():
    stages = [each.stage for each in pipeline.PASSES]
    assert stages == sorted(stages)


@pytest.mark.parametrize("op", ["Div", "Mod"])
@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_a_division_that_overflows_is_refused_and_kills_nothing(op, dtype):
    def dividing(*first):
        nodes = [*first, make_node(op, ["least", "by"], ["q"], "culprit")]
        constants = {"least": np.array([np.iinfo(dtype).min]).astype(dtype)}
        constants["one" if first else "by"] = np.array([-1], dtype)
        nodes.append(make_node("Add", ["x", "q"], ["y"]))
        model = make_model(nodes, {"x": (1,)}, {"y": dtype}, constants)
        model.graph.input[0].type.tensor_type.elem_type = model.graph.output[
            0
        ].type.tensor_type.elem_type
        return model

    with pytest.raises(ModelError, match=r"'culprit'.*least integer by -1"):
        onnx_patch.patch(dividing())
    # Only ONNX Runtime computes a Sign, and it must not go on to divide.
    assert op in op_types(prepared(dividing(make_node("Sign", ["one"], ["by"]))).model)


def with_a_bad_end():
    nodes = [
        make_node("Relu", ["x"], ["features"]),
        make_node("Neg", ["features"], ["negated"]),
        make_node("Unique", ["negated"], ["y"]),
    ]
    return make_model(nodes, {"x": (2, 3)})


def test_a_model_is_cut_at_the_named_tensors_in_their_order():
    names, x = ["negated", "features"], noise(2, 3)
    assert prepared(with_a_bad_end()).report.obstacles
    assert not prepared(with_a_bad_end(), outputs=names).report.obstacles
    found = trtgraft.Session(with_a_bad_end(), "cpu", outputs=names).run({"x": x})
    assert list(found) == names
    np.testing.assert_array_equal(found["negated"], -np.maximum(x, 0))
    assert trtgraft.compare(with_a_bad_end(), device="cpu", outputs=names).passed


def test_a_misspelt_output_gets_its_neighbours():
    with pytest.raises(trtgraft.InputError, match=r"'feature'.* There are 'features'"):
        prepared(with_a_bad_end(), outputs=["feature"])
