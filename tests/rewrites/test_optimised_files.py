"""Files as ONNX Runtime's own optimisers write them."""

import io

import numpy as np
import onnx
import onnxruntime
import pytest

import onnx_patch
from tests.onnx_patch.helpers import assert_close, check_valid, one_node, run_lowered
from tests.patterns.checks import export
from tests.runtime.test_rtx_builds import in_rtx, plan_of  # noqa: F401
from tests.support.onnx_models import noise, op_types, run_onnxruntime

torch = pytest.importorskip("torch")


def optimised(model, path):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(path)
    onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    return onnx.load(path)


def test_a_chain_of_any_depth_has_its_shapes_back(tmp_path):
    layers = [each for _ in range(20) for each in (torch.nn.Conv2d(4, 4, 1), torch.nn.Tanh())]
    network = torch.nn.Sequential(*layers, torch.nn.Upsample(scale_factor=2, mode="bilinear"))
    feeds = {"x": noise(1, 4, 6, 6)}
    model = optimised(export(network, feeds), tmp_path / "model.onnx")
    assert op_types(model).count("FusedConv") == 20
    assert_close(run_lowered(model, feeds), run_onnxruntime(model, feeds))
    report = onnx_patch.patch(model, "all").report
    assert [entry.rule for entry in report.entries if entry.replaced] == ["resize"]


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    """PyTorch's own layers, at an opset that has neither Gelu nor LayerNormalization."""
    layer = torch.nn.TransformerEncoderLayer(16, 2, 32, activation="gelu", batch_first=True)
    network, file = torch.nn.TransformerEncoder(layer, 2).eval(), io.BytesIO()
    x = noise(2, 5, 16)
    torch.onnx.export(
        network, torch.from_numpy(x), file, input_names=["x"], opset_version=14, dynamo=False
    )
    path = tmp_path_factory.mktemp("optimised") / "encoder.onnx"
    return optimised(onnx.load_from_string(file.getvalue()), path), {"x": x}


def test_an_encoder_becomes_valid_onnx(encoder):
    model, feeds = encoder
    assert {"BiasGelu", "LayerNormalization", "SkipLayerNormalization"} & set(op_types(model))
    assert_close(run_lowered(model, feeds), run_onnxruntime(model, feeds), 1e-4)
    assert not onnx_patch.patch(model).report.obstacles


@pytest.mark.rtx
def test_it_builds_in_16_bits(in_rtx, encoder):  # noqa: F811
    assert in_rtx(plan_of, encoder[0], precision="fp16")


def test_a_layer_norm_that_is_older_than_onnxs():
    feeds, weights = {"x": noise(2, 3, 4)}, {"scale": noise(4), "bias": noise(4, seed=1)}
    model = one_node("LayerNormalization", feeds, weights, opset=13)
    check_valid(lowered := onnx_patch.lower(model))
    assert_close(run_onnxruntime(lowered, feeds), run_onnxruntime(model, feeds))
    assert op_types(onnx_patch.patch(model).model) == ["LayerNormalization"]


def with_a_cache():
    feeds, weights = {"x": noise(1, 3, 4)}, {"w": noise(4, 12), "b": np.zeros(12, np.float32)}
    outputs = ["y", "present"]
    return one_node(
        "Attention", feeds, weights, outputs=outputs, domain="com.microsoft", num_heads=2
    )


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (with_a_cache(), "the model reads its cache"),
        (one_node("Conv", {"x": noise(1)}, domain="com.microsoft.nchwc"), "not ONNX's own"),
    ],
)
def test_what_is_left_is_said(model, reason):
    (obstacle,) = onnx_patch.patch(model).report.obstacles
    assert reason in obstacle.reason and "before ONNX Runtime optimised it" in obstacle.advice
    with pytest.warns(UserWarning, match=f"{obstacle.op_type} node 'subject'"):
        onnx_patch.lower(model)
