"""One way through: the profile first, one import and one export."""

import numpy as np
import onnx
import pytest
from onnx.helper import make_node

import onnx_patch
import trtgraft
from onnx_patch import pipeline
from onnx_patch.catalogue import import_graph
from onnx_patch.graph.importing import _Importer
from onnx_patch.graph.protos import declared_shape
from onnx_patch.plugin.spec import SPECS, Port, Role, Spec
from tests.onnx_patch.helpers import assert_close
from tests.support.cli import run_cli
from tests.support.onnx_models import make_model, op_types, run_onnxruntime
from trtgraft.building.metadata import read_metadata, write_metadata
from trtgraft.building.options import BuildOptions
from trtgraft.building.preparation import aim, prepare
from trtgraft.searching.dataflow import Dataflow
from trtgraft.tensorrt import TensorRT

X = {"x": np.random.default_rng(0).standard_normal((1, 8, 6, 6), np.float32)}


class Module:
    def __init__(self, version):
        self.__version__ = version


VERSIONS = {
    version: TensorRT("tensorrt", Module(version), None) for version in ("8.6", "10.8", "11.0")
}


def dataflow(model, options, version="8.6"):
    """What the search for a fault sees."""
    aimed = aim(model, options, VERSIONS[version])
    graph, _ = pipeline.rewrite(model, *aimed, pipeline.Stage.OPTIMISE)
    return Dataflow(graph, pipeline.run(model, *aimed).report)


def enlarging(shape=("n", 8, "h", "w")):
    nodes = [
        make_node("MaxPool", ["x"], ["pooled"], "pool", kernel_shape=[2, 2], strides=[2, 2]),
        make_node("Resize", ["pooled", "", "scales"], ["large"], "up", mode="linear"),
        make_node("Greater", ["large", "zero"], ["mask"], "threshold"),
        make_node("Where", ["mask", "large", "zero"], ["y"], "choose"),
    ]
    constants = {"scales": np.float32([1, 1, 4, 4]), "zero": np.float32(0)}
    return make_model(nodes, {"x": list(shape)}, constants=constants)


def types_in(model):
    return {t.name: t.dtype for node in import_graph(model).nodes() for t in node.outputs}


@pytest.mark.parametrize("side", [8, 256])
def test_a_profile_of_one_shape_gives_what_the_static_file_gets(side):
    shape = (1, 8, side, side)
    dynamic = prepare(enlarging(), BuildOptions(opt_shapes={"x": shape}), None)
    static = prepare(enlarging(shape), BuildOptions(), None)
    assert dynamic.model == static.model and dynamic.report == static.report
    assert ("GraftResize" in op_types(dynamic.model)) == (side == 256)


@pytest.mark.parametrize("side", [8, 256])
def test_the_policy_weighs_the_usual_shape(side):
    shapes = [(1, 8, 2, 2), (1, 8, side, side), (4, 8, 512, 512)]
    patched = onnx_patch.patch(enlarging(), profile={"x": shapes}).model
    assert ("GraftResize" in op_types(patched)) == (side == 256)
    assert declared_shape(patched.graph.input[0]) == ("n", 8, "h", "w")


@pytest.mark.parametrize(
    ("profile", "message"),
    [
        ({"z": [(1,)] * 3}, "'z', which is not an input"),
        ({"x": [(1, 8, 4)] * 3}, "3 axes for the 4 of 'x'"),
        ({"x": [(1, 3, 4, 4)] * 3}, "an extent of 8 in 'x'"),
    ],
)
def test_a_profile_that_does_not_fit_is_refused(profile, message):
    with pytest.raises(onnx_patch.ModelError, match=message):
        onnx_patch.patch(enlarging(), profile=profile)


def test_patch_takes_the_shape_flags(tmp_path):
    onnx.save(enlarging(), source := tmp_path / "model.onnx")
    shapes = ("--min-shapes", "x:1x8x64x64", "--max-shapes", "x:4x8x64x64")
    assert run_cli("patch", source, "-o", tmp_path / "out.onnx", *shapes).status == 0
    assert declared_shape(onnx.load(tmp_path / "out.onnx").graph.input[0]) == ("n", 8, 64, 64)


@pytest.mark.parametrize("host", [None, *VERSIONS])
@pytest.mark.parametrize("plugins", ["all", "none"])
def test_a_model_is_imported_and_exported_once(host, plugins, monkeypatch):
    calls = []
    run, export = _Importer.run, pipeline.export_model
    monkeypatch.setattr(_Importer, "run", lambda self: calls.append("import") or run(self))
    monkeypatch.setattr(pipeline, "export_model", lambda g: calls.append("export") or export(g))
    prepare(enlarging((1, 8, 6, 6)), BuildOptions(plugins, "fp16"), VERSIONS.get(host))
    assert calls == ["import", "export"]


def test_positions_stay_fp32_on_whichever_port_they_are(monkeypatch):
    ports = [Port("x"), Port("weights"), Port("places", Role.POSITION)]
    spec = Spec("GraftThird", ports, [Port("y")], lambda p: [(p.inputs[0].dtype, (2, 3))])
    monkeypatch.setitem(SPECS, spec.name, spec)
    nodes = [
        make_node("Add", ["a", "b"], ["weights"]),
        make_node("Sub", ["a", "b"], ["places"]),
        make_node("GraftThird", ["a", "weights", "places"], ["y"], domain=onnx_patch.PLUGIN_DOMAIN),
    ]
    model = make_model(nodes, {"a": [2, 3], "b": [2, 3]})
    half = import_graph(onnx_patch.convert_precision(model, "fp16"))
    (plugin,) = (node for node in half.nodes() if node.is_plugin)
    assert [tensor.dtype for tensor in plugin.inputs] == [np.float16, np.float16, np.float32]
    assert half.producer(plugin.inputs[2]).op == "Sub"
    assert prepare(model, BuildOptions(precision="fp16"), VERSIONS["8.6"]).fp32_tensors == {
        "places"
    }


@pytest.mark.parametrize("pattern", ["up", "u*"])
def test_a_node_stays_fp32_even_as_a_plugin(pattern):
    model, options = enlarging((1, 8, 6, 6)), BuildOptions("all", "fp16", fp32=[pattern])
    types = types_in(prepare(model, options, VERSIONS["11.0"]).model)
    assert (types["pooled"], types["large"]) == (np.float16, np.float32)
    assert prepare(model, options, VERSIONS["10.8"]).fp32_tensors == {"large"}


@pytest.mark.parametrize("tensor", ["pooled", "mask", "y"])
def test_a_barrier_changes_no_value(tensor):
    model = enlarging()
    patched = prepare(model, BuildOptions(barriers=[tensor]), None).model
    assert op_types(patched).count("GraftBarrier") == 1
    with trtgraft.Session(patched, "cpu") as session:
        assert_close(list(session.run(X).values()), run_onnxruntime(model, X))
    assert_close(run_onnxruntime(onnx_patch.lower(patched), X), run_onnxruntime(model, X))


@pytest.mark.parametrize("option", ["fp32", "barriers"])
def test_a_name_that_the_model_lacks_is_refused(option):
    with pytest.raises(trtgraft.InputError, match="names 'typo'"):
        prepare(enlarging(), BuildOptions(**{option: ["typo"]}), None)


def test_an_engine_remembers_the_order_of_outputs():
    names = ["p3", "p10", "p2"]
    model = make_model([make_node("Neg", ["x"], [name]) for name in names], {"x": [2]}, names)
    metadata = read_metadata(write_metadata(model, BuildOptions()))
    assert metadata.in_model_order("outputs", ["p2", "p3", "p10"]) == names


def test_axes_named_unk_need_not_be_equal():
    model = make_model([make_node("Neg", ["x"], ["y"])], {"x": ["unk", "unk"]})
    with trtgraft.Session(model, "cpu") as session:
        assert session.run({"x": np.ones((2, 3), np.float32)})["y"].shape == (2, 3)
