"""Real engines from TensorRT-RTX, which needs no GPU. They are built, and not run."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

import ml_dtypes
import numpy as np
import onnx
import pytest

import onnx_patch
import trtgraft
from onnx_patch.graph import protos
from tests.engines import opset_cases
from tests.engines.models import USUAL, Writer
from tests.engines.plugin_cases import BETWEEN_CONVOLUTIONS, CASES, between_convolutions, written
from tests.support import detection_models
from tests.support.library import operator_names
from trtgraft import BuildError, InputError
from trtgraft.building.builder import build_plan, configure
from trtgraft.building.network import parse
from trtgraft.building.options import BuildOptions
from trtgraft.building.precision import _layers_behind
from trtgraft.building.preparation import as_model, prepare
from trtgraft.inputs import resolve_inputs
from trtgraft.runtime import is_engine_file
from trtgraft.runtime.engine import holds_host_code
from trtgraft.tensorrt import find_tensorrt

pytestmark = pytest.mark.rtx


def choose_rtx():
    os.environ["TRTGRAFT_HOST"] = "rtx"


@pytest.fixture(scope="module")
def in_rtx():
    """Calls a function in a process that holds TensorRT-RTX and no other host."""
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn, choose_rtx) as process:
        yield lambda function, *args, **keywords: process.submit(
            function, *args, **keywords
        ).result()


def plan_of(model, **options):
    model, chosen = as_model(model), BuildOptions(**options)
    return build_plan(model, prepare(model, chosen, find_tensorrt()), chosen)


def plugin_of(writer):
    return next(node.op_type for node in writer.nodes if protos.is_plugin(node)).encode()


def test_the_cases_cover_every_plugin():
    assert {plugin_of(written(name)).decode() for name in CASES} == set(operator_names())


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("name", CASES)
def test_every_plugin_builds_with_dynamic_shapes(in_rtx, name, dtype):
    writer = written(name, dtype)
    assert plugin_of(writer) in in_rtx(plan_of, writer.model(), **writer.profile())


@pytest.mark.parametrize("name", BETWEEN_CONVOLUTIONS)
def test_precision_converts_the_graph(in_rtx, name):
    writer = between_convolutions(name, 21)
    full, half = (in_rtx(plan_of, writer.model(USUAL), precision=p) for p in ("fp32", "fp16"))
    assert plugin_of(writer) in half
    first_weights = onnx.numpy_helper.to_array(writer.weights[0])
    assert first_weights.flat[0].tobytes() in full
    assert first_weights.flat[0].tobytes() not in half


def standard_model():
    w = Writer(opset=20)
    x = w.conv(w.input("x", ("n", 3, 16, 16)), 3, 8)
    grid = w.input("grid", ("n", 512, 256, 2))
    return w.output(w.node("GridSample", x, grid, name="warp")).model()


def test_build_writes_an_engine_and_reports(in_rtx, tmp_path):
    shapes = {"min_shapes": {"x": (1, 3, 16, 16)}, "max_shapes": {"x": (4, 3, 16, 16)}}
    result = in_rtx(trtgraft.build, standard_model(), tmp_path / "un modèle.bin", **shapes)
    assert list(tmp_path.iterdir()) == [result.path] and is_engine_file(result.path)
    assert [(e.node, e.plugin) for e in result.report.entries] == [("warp", "GraftGridSample")]
    assert result.profile["grid"][2] == (4, 512, 256, 2)


def test_no_plugins_means_tensorrt_alone(in_rtx):
    assert b"Graft" not in in_rtx(plan_of, standard_model(), plugins="none")


def streams_allowed(**options):
    host, chosen = find_tensorrt(), BuildOptions(plugins="none", **options)
    builder = host.module.Builder(host.log.logger)
    assert plan_of(standard_model(), plugins="none", **options)
    return configure(
        host, builder, None, prepare(standard_model(), chosen, host), chosen
    ).max_aux_streams


def test_the_builder_is_told_of_more_streams(in_rtx):
    assert in_rtx(streams_allowed, aux_streams=3) == 3 != in_rtx(streams_allowed)
    with pytest.raises(InputError, match="--aux-streams takes 0 to 16"):
        BuildOptions(aux_streams=-1)


def layers_pinned_for(model):
    host = find_tensorrt()
    trtgraft.load_plugins()
    prepared = prepare(model, BuildOptions(plugins="all"), host)
    network, patched = parse(host, host.module.Builder(host.log.logger), prepared), prepared.model
    nodes, positions = patched.graph.node, onnx_patch.position_nodes(patched)
    tensors = {name for node in nodes if node.name in positions for name in node.output}
    named = {name for node in nodes for name in node.output}
    return [layer.type.name for layer in _layers_behind(host.module, network, tensors, named)]


def test_every_layer_of_a_position_node_is_found(in_rtx):
    w = Writer(opset=20)
    x = w.conv(w.input("x", (1, 3, 8, 8)), 3, 2)
    # The parser reshapes the constant for broadcasting, in a layer with no name of the model's.
    grid = w.node("Mul", w.node("Transpose", x, perm=[0, 2, 3, 1]), w.constant([3, 5], np.float32))
    layers = in_rtx(layers_pinned_for, w.output(w.node("GridSample", x, grid)).model())
    assert {"CONSTANT", "SHUFFLE", "ELEMENTWISE"} == set(layers)


@pytest.mark.parametrize("plugins", ["auto", "none"])
def test_the_model_is_left_untouched(in_rtx, plugins):
    model = between_convolutions("deform_conv", 8).model(USUAL)
    assert in_rtx(model_after_building, model, plugins=plugins) == model


def model_after_building(model, **options):
    plan_of(model, **options)
    return model


def test_recent_opsets_build(in_rtx):
    writer = opset_cases.written()
    assert in_rtx(plan_of, writer.model(), **writer.profile())


def test_only_an_embedded_library_is_host_code(in_rtx):
    assert not holds_host_code(in_rtx(plan_of, standard_model()))
    assert holds_host_code(in_rtx(plan_of, standard_model(), embed_plugins=True))


def test_an_input_with_no_declared_shape(in_rtx):
    w = Writer()
    model = w.output(w.conv(w.input("x", None), 3, 4)).model()
    assert in_rtx(plan_of, model, min_shapes={"x": (1, 3, 8, 8)}, max_shapes={"x": (2, 3, 9, 9)})


def test_one_axis_name_for_different_extents(in_rtx):
    w = Writer()
    w.output(w.node("Concat", w.input("a", ("n",)), w.input("b", ("n",)), axis=0))
    assert in_rtx(plan_of, w.model(), opt_shapes={"a": (2,), "b": (5,)})


def test_an_input_that_holds_a_shape(in_rtx):
    w = Writer()
    w.output(w.node("Expand", w.input("x", (1, 1)), w.input("size", (2,), dtype=np.int64)))
    with pytest.raises(InputError, match="values of input 'size'"):
        in_rtx(plan_of, w.model())
    assert in_rtx(plan_of, w.model(), min_shapes={"size": (1, 1)}, max_shapes={"size": (8, 8)})
    feeds = {"x": np.ones((1, 1), np.float32), "size": np.int64([5, 7])}
    assert in_rtx(
        plan_of, w.model(), **vars(resolve_inputs(w.model(), BuildOptions(), feeds).options)
    )


def plan_through_a_file(model):
    limit, protos._LARGEST_MESSAGE = protos._LARGEST_MESSAGE, 0
    try:
        return plan_of(model)
    finally:
        protos._LARGEST_MESSAGE = limit


def test_a_model_too_large_for_one_message(in_rtx):
    assert b"GraftGridSample" in in_rtx(plan_through_a_file, standard_model())


def test_a_failed_build_names_the_node_and_keeps_the_old_engine(in_rtx, tmp_path):
    w = Writer()
    w.output(w.node("Mystery", w.input("x", (2,)), domain="com.example", name="culprit"))
    (path := tmp_path / "model.engine").write_bytes(b"earlier")
    with pytest.raises(BuildError, match="Mystery node 'culprit'"):
        in_rtx(trtgraft.build, w.model(), path)
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == b"earlier"


def test_a_profile_that_the_model_cannot_take(in_rtx):
    w = Writer()
    w.output(w.node("Reshape", w.input("x", ("n",)), w.constant([2, 3])))
    with pytest.raises(BuildError, match=r"(?is)could not read.*reshape"):
        in_rtx(plan_of, w.model(), opt_shapes={"x": (5,)})


def reports_until_interrupted(path):
    reports = []

    def progress(description, fraction):
        reports.append(description)
        if len(reports) == 3:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        trtgraft.build(standard_model(), path, progress=progress)
    return reports


def test_an_interrupted_build_leaves_nothing(in_rtx, tmp_path):
    reports = in_rtx(reports_until_interrupted, tmp_path / "model.engine")
    assert reports[:2] == ["Patching the model", "Parsing the model"]
    assert not list(tmp_path.iterdir())
    assert in_rtx(plan_of, standard_model())


@pytest.mark.parametrize(("name", "message"), [(".", "is a folder"), ("no/x", "does not exist")])
def test_a_bad_output_fails_before_the_build(tmp_path, name, message):
    with pytest.raises(InputError, match=message):
        trtgraft.build(standard_model(), tmp_path / name)


@pytest.mark.parametrize("name", detection_models.ALL)
def test_every_spelling_of_nms_and_roi_align_builds(in_rtx, name):
    plan = in_rtx(plan_of, detection_models.ALL[name][0], precision="fp16")
    assert b"GraftNms" in plan or b"GraftRoiAlign" in plan
