"""`quantize`, and the guide's commands on trained weights."""

import re
import shlex
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx.helper import make_node

import trtgraft
from tests.models.pretrained import IMAGENET, pretrained
from tests.quantising.models import Network, crops, residual, samples, write_crops
from tests.support.cli import run_cli
from tests.support.onnx_models import make_model, op_types, run_onnxruntime
from trtgraft.building.options import BuildOptions
from trtgraft.inputs import resolve_inputs
from trtgraft.serving.engine_cache import cache_key

GUIDE = Path(__file__).parents[2] / "docs" / "int8.md"


def test_the_layer_that_reads_an_outlying_channel_is_spared(tmp_path):
    model, path = residual(outlier=300), tmp_path / "q.onnx"
    result = trtgraft.quantize(model, path, inputs=samples(), max_loss=0.05)
    assert [layer.name for layer in result.layers if not layer.is_int8] == ["b"]
    (unseen,) = samples(1, seed=99)
    (expected,), (actual,) = (run_onnxruntime(each, unseen) for each in (model, onnx.load(path)))
    assert np.linalg.norm(actual - expected) < 0.05 * np.linalg.norm(expected)


def test_among_many_layers_the_harmful_one_is_found_without_trying_each(tmp_path):
    net, x = Network(), "x"
    for index in range(40):
        x = net.conv(f"c{index}", x, relu=False)
    for name in ("c21.w", "c21.b"):
        net.constants[name][0] *= 300
    net.constants["c22.w"][:, 0] /= 300
    result = trtgraft.quantize(net.model(x), tmp_path / "q.onnx", inputs=samples(), max_loss=0.1)
    assert [layer.name for layer in result.layers if not layer.is_int8] == ["c22"]
    assert sum(layer.harm is not None for layer in result.layers) <= 8


@pytest.mark.parametrize("opset", [9, 17])
def test_layers_with_no_names_are_spared_one_by_one_and_again_by_the_flags(opset, tmp_path):
    model, paths = residual(outlier=300, opset=opset), [tmp_path / name for name in "ab"]
    for node in model.graph.node:
        node.name = ""
    options = {"inputs": samples(), "max_loss": 0.05}
    result = trtgraft.quantize(model, paths[0], **options)
    assert [layer.is_int8 for layer in result.layers] == [True, True, False, True]
    trtgraft.quantize(model, paths[1], no_int8=[result.layers[2].name], **options)
    assert paths[0].read_bytes() == paths[1].read_bytes()


def test_the_whole_folder_calibrates_but_for_what_is_held_out(tmp_path):
    for index, feeds in enumerate(samples(40)):
        np.savez(tmp_path / f"{index:02}.npz", x=feeds["x"] * {37: 100, 38: 10}.get(index, 1))
    model = residual(shape=("n", 16, 8, 8))
    result = trtgraft.quantize(model, tmp_path / "q.onnx", inputs=tmp_path, max_loss=10)
    assert "30 calibrate and 10 others judge" in result.notes[0]
    graph = onnx.load(tmp_path / "q.onnx").graph
    first = next(node for node in graph.node if node.input[0] == "x")
    scale = next(each for each in graph.initializer if each.name == first.input[1])
    assert 20 < 127 * onnx.numpy_helper.to_array(scale) < 60
    assert graph.input[0] == model.graph.input[0]


def test_the_servers_cache_follows_every_file_that_may_calibrate(tmp_path):
    def key():
        given = resolve_inputs(residual(), BuildOptions(precision="int8"), tmp_path)
        return cache_key(residual(), given.options, "a machine", given.files)

    for index, feeds in enumerate(samples(20)):
        np.savez(tmp_path / f"{index:02}.npz", **feeds)
    before = key()
    np.savez(tmp_path / "19.npz", **samples(1)[0])
    assert key() != before


def test_the_folders_of_two_inputs_pair_up(tmp_path):
    net = Network()
    last = net.conv("head", net.conv("a", net.add("Sub", "gap", "left", "right")))
    shapes = dict.fromkeys(("left", "right"), (2, 16, 8, 8))
    model = make_model(net.nodes, shapes, [last], net.constants)
    for name, offset in (("left", 0.5), ("right", 0)):
        (tmp_path / name).mkdir()
        for index, feeds in enumerate(samples(9)):
            np.save(tmp_path / name / f"{index}.npy", feeds["x"][0] + offset)
    inputs = [f"{name}={tmp_path / name}" for name in shapes]
    trtgraft.quantize(model, tmp_path / "q.onnx", inputs=inputs)
    weights = map(onnx.numpy_helper.to_array, onnx.load(tmp_path / "q.onnx").graph.initializer)
    (scale,) = (each for each in weights if each.shape == () and each)
    assert 127 * scale == pytest.approx(0.5, rel=0.05)


@pytest.mark.parametrize(
    ("flags", "status", "words"),
    [
        (["--max-loss", "0"], 1, "No layer can be in int8 within a loss of 0%"),
        (["--max-loss", "-1"], 2, "--max-loss takes a share"),
        (["--judge", "y"], 2, "--judge takes OUTPUT=KIND"),
        (["--no-int8", "Conv"], 2, "No layer of the model suits int8"),
    ],
)
def test_no_file_is_written_that_would_mislead(flags, status, words, tmp_path):
    onnx.save(residual(), model := tmp_path / "model.onnx")
    np.savez(inputs := tmp_path / "x.npz", **samples(1)[0])
    outcome = run_cli("quantize", model, "-o", tmp_path / "q.onnx", "--inputs", inputs, *flags)
    assert outcome.status == status and words in " ".join(outcome.stderr.split())
    assert not (tmp_path / "q.onnx").exists()


def test_inputs_that_make_nan_are_refused(tmp_path):
    model = residual()
    model.graph.node[0].input[0] = "root"
    model.graph.node.insert(0, make_node("Sqrt", ["x"], ["root"]))
    with pytest.raises(trtgraft.InputError, match="'root' holds NaN"):
        trtgraft.quantize(model, tmp_path / "q.onnx", inputs=samples())


@pytest.fixture
def guide(tmp_path, monkeypatch):
    """Runs the guide's line for a command."""
    (tmp_path / "resnet18.onnx").symlink_to(pretrained("resnet18"))
    write_crops(tmp_path / "photos", 48)
    monkeypatch.chdir(tmp_path)

    def run(command):
        (line,) = re.findall(rf"^trtgraft ({command} .*)", GUIDE.read_text(), re.M)
        outcome = run_cli(*shlex.split(line), "--json")
        assert outcome.status == 0, outcome.stderr
        return outcome.json()

    return run


@pytest.mark.slow
def test_the_guides_file_keeps_the_budget_on_unseen_crops(guide):
    result = guide("quantize")
    assert result["outputs"][0]["kind"] == "classes" and result["share"] > 0.8
    assert Path("harm.html").read_text().count("<b>int8</b>") > 15
    models = [onnx.load(name) for name in ("resnet18.onnx", "quantised.onnx")]
    onnx.checker.check_model(models[1])
    assert op_types(models[1]).count("QuantizeLinear") > 30
    pixels = (np.stack(list(crops(50, seed=1))) / 255 - IMAGENET["mean"]) / IMAGENET["std"]
    for model in models:
        model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "n"
    feeds = {"image": np.float32(pixels).transpose(0, 3, 1, 2)}
    (expected,), (actual,) = (run_onnxruntime(model, feeds) for model in models)
    confident = np.diff(np.sort(expected)[:, -2:])[:, 0] > 1
    assert confident.sum() > 15
    assert (expected.argmax(1) != actual.argmax(1))[confident].mean() <= 0.02


@pytest.mark.slow
@pytest.mark.rtx
def test_the_guides_engine_is_built_in_int8(guide):
    result = guide("build")
    assert result["precision"] == "int8 and fp16" and result["quantisation"]["loss"] <= 0.02
    assert Path("resnet18.engine").stat().st_size < Path("resnet18.onnx").stat().st_size / 2.5


@pytest.mark.engine
@pytest.mark.parametrize(
    ("name", "count", "no_int8"), [("resnet50", 64, ()), ("detr", 160, ("MatMul", "Gemm"))]
)
def test_trained_models_keep_the_budget_in_real_engines(name, count, no_int8, tmp_path):
    """With its products in int8 too, DETR takes TensorRT 8.6 five minutes for each attempt."""
    options = {"precision": "int8", "optimization_level": 0, "tune": False, "no_int8": no_int8}
    photos = write_crops(tmp_path / "photos", count)
    result = trtgraft.build(pretrained(name), tmp_path / "x", inputs=photos, **options, **IMAGENET)
    assert result.precision == "int8 and fp16" and result.check.passed
    assert result.quantisation.share > (0.15 if no_int8 else 0.3)
