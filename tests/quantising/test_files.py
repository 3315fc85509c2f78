"""Files from ONNX Runtime's quantiser and from PyTorch, as they come and quantised afresh."""

import contextlib
import copy
import functools
import io
import random
import tempfile
import warnings
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from onnxruntime import quantization as ort

import onnx_patch
import trtgraft
from tests.onnx_patch.test_damaged_models import damage
from tests.quantising.models import Network, residual, samples
from tests.repairing import faulty
from tests.rewrites.cases import node_tests
from tests.support.onnx_models import noise, op_types, run_onnxruntime

INT8, UINT8 = ort.QuantType.QInt8, ort.QuantType.QUInt8
OPERATORS = {"quant_format": ort.QuantFormat.QOperator}
STATIC = {
    "default": {},
    "uint8": {"activation_type": UINT8, "weight_type": UINT8},
    "operators": OPERATORS | {"activation_type": UINT8, "per_channel": True},
    "symmetric operators": OPERATORS | {"extra_options": {"ActivationSymmetric": True}},
}
FORMS = [*STATIC, "dynamic", "qat"]


def classifier():
    net = Network()
    x = net.add("MaxPool", "pool", net.conv("stem", "x"), kernel_shape=[2, 2], strides=[2, 2])
    y = net.conv("a", x, relu=False)
    y = net.add("Mul", "silu", y, net.add("Sigmoid", "gate", y))
    y = net.add("Concat", "join", net.add("Add", "sum", x, y), x, axis=1)
    y = net.add("LeakyRelu", "leak", net.conv("b", y, 32, relu=False), alpha=0.1)
    y = net.add("AveragePool", "blur", y, kernel_shape=[2, 2])
    y = net.add("Flatten", "flat", net.add("GlobalAveragePool", "mean", y))
    net.constants |= {"w": noise(20, 16) / 4, "bias": noise(20)}
    y = net.add("Gemm", "head", net.linear("mix", y, 16, 16), "w", "bias", transB=1)
    return onnx.shape_inference.infer_shapes(net.model(net.add("Softmax", "shares", y)))


def trained_with_quantisation():
    """One channel of weights is all zeros, and so is its scale."""
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)

    class Layer(torch.nn.Conv2d):
        def forward(self, x):
            scales, zeros = torch.full([16], 1 / 1024), torch.zeros(16, dtype=torch.int32)
            weight = torch.fake_quantize_per_channel_affine(
                self.weight, scales, zeros, 0, -128, 127
            )
            x = torch.fake_quantize_per_tensor_affine(x, 1 / 32, 0, -128, 127)
            return self._conv_forward(x, weight, self.bias).relu()

    network = torch.nn.Sequential(*(Layer(16, 16, 3) for _ in range(3)))
    network[0].weight.data[5] = 0
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        example, file = (torch.zeros(1, 16, 8, 8),), io.BytesIO()
        torch.onnx.export(network, example, file, input_names=["x"], dynamo=False, opset_version=13)
    model = onnx.load_from_string(file.getvalue())
    tensors = [*model.graph.initializer, *(a.t for n in model.graph.node for a in n.attribute)]
    is_scales = lambda t: t.dims == [16] and (onnx.numpy_helper.to_array(t) == 1 / 1024).all()  # noqa: E731
    first = next(filter(is_scales, tensors))
    first.raw_data = np.float32([1 / 1024] * 5 + [0] + [1 / 1024] * 10).tobytes()
    return model


@functools.cache
def quantised(form):
    if form == "qat":
        return trained_with_quantisation()
    with tempfile.TemporaryDirectory() as folder:
        source, path = Path(folder, "float.onnx"), Path(folder, "quantised.onnx")
        onnx.save(classifier(), source)
        if form == "dynamic":
            ort.quantize_dynamic(source, path, weight_type=UINT8)
        else:
            reader = SimpleNamespace(get_next=functools.partial(next, iter(samples()), None))
            ort.quantize_static(source, path, reader, **STATIC[form])
        return onnx.load(path)


@pytest.mark.parametrize("form", FORMS)
def test_each_form_keeps_its_values_in_nodes_that_tensorrt_has(form):
    result = onnx_patch.patch(model := quantised(form))
    assert not result.report.obstacles
    assert form == "dynamic" or "Cast" not in op_types(result.model)
    assert op_types(result.model).count("MaxPool") == op_types(model).count("MaxPool")
    assert ("QuantizeLinear" in op_types(result.model)) == (form in ("qat", "symmetric operators"))
    for feeds in samples(3):
        (expected,), (actual,) = (run_onnxruntime(each, feeds) for each in (model, result.model))
        # A tie may round to the next of 256 levels.
        np.testing.assert_allclose(actual, expected, atol=max(np.ptp(expected) / 100, 1 / 250))


def test_no_pair_is_left_between_pointwise_nodes():
    nodes = onnx_patch.patch(quantised("symmetric operators")).model.graph.node
    writers = {node.output[0]: node.op_type for node in nodes}
    before_pairs = [writers.get(n.input[0]) for n in nodes if n.op_type == "QuantizeLinear"]
    assert before_pairs.count("Conv") == 3 and before_pairs.count("Add") == 1
    assert not {"Sigmoid", "Mul"} & set(before_pairs)


@pytest.mark.parametrize(
    "op", ["ConvInteger", "DynamicQuantizeLinear", "MatMulInteger", "QLinearConv", "QLinearMatMul"]
)
def test_onnxs_own_cases(op):
    cases = dict(node_tests(op, 1))
    assert cases
    for case in cases.values():
        case.model.opset_import[0].version = max(case.model.opset_import[0].version, 13)
        patched = onnx_patch.patch(case.model).model
        assert op not in op_types(patched)
        results = run_onnxruntime(patched, case.feeds(None))
        for actual, expected in zip(results, case.reference(None), strict=True):
            np.testing.assert_allclose(actual, expected, rtol=1e-6, strict=True)


@pytest.mark.parametrize("form", FORMS[2:])
def test_only_model_errors_escape_from_a_damaged_file(form):
    chance = random.Random(form)
    for _ in range(40):
        damage(model := copy.deepcopy(quantised(form)), chance)
        with contextlib.suppress(onnx_patch.ModelError):
            onnx_patch.patch(model)


@pytest.mark.parametrize("form", FORMS)
def test_each_form_is_quantised_afresh(form, tmp_path):
    """The loss is against the file, so it includes the file's own rounding."""
    options = {"inputs": samples(), "max_loss": 0.1, "report": tmp_path / "harm.html"}
    result = trtgraft.quantize(quantised(form), tmp_path / "q.onnx", **options)
    assert result.share > 0.9 and result.loss < 0.1
    assert all(layer.harm for layer in result.layers)
    patched = onnx_patch.patch(onnx.load(tmp_path / "q.onnx"))
    assert not patched.report.obstacles and "Round" not in op_types(patched.model)


@pytest.mark.parametrize("form", FORMS)
def test_a_files_own_rounding_is_no_fault(form):
    assert trtgraft.compare(
        quantised(form), device="cpu", precision="fp16", inputs=samples()
    ).passed


def test_pairs_excuse_their_own_rounding_and_no_more(tmp_path):
    trtgraft.quantize(residual(), path := tmp_path / "q.onnx", inputs=samples(), max_loss=0.05)
    feeds, unrounded = samples(1)[0], onnx.load(path)
    for node in unrounded.graph.node:
        if node.name == "c":
            node.input[0] = "joined_out"

    def passes(model, factor=1):
        answers = {"y": run_onnxruntime(model, feeds)[0] * np.float32(factor)}
        return trtgraft.compare(path, inputs=feeds, answers=answers).passed

    assert passes(unrounded) and passes(residual())
    assert not passes(onnx.load(path), 1.1)


@pytest.mark.rtx
@pytest.mark.parametrize("form", FORMS[2:])
def test_each_form_builds(form, tmp_path):
    result = trtgraft.build(quantised(form), tmp_path / "engine", inputs=samples(1))
    assert (result.check or result.cpu_check).passed


@pytest.mark.parametrize(("form", "precision"), [("default", "fp32"), ("qat", "int8 and fp32")])
def test_the_summary_has_the_real_precision(form, precision, monkeypatch, tmp_path, caplog):
    faulty.stand_in(monkeypatch)
    assert trtgraft.build(quantised(form), tmp_path / "engine").precision == precision
    assert ("quantises it afresh" in caplog.text) == (precision == "fp32")


def test_a_float16_file_is_called_so_and_can_be_quantised(monkeypatch, tmp_path):
    faulty.stand_in(monkeypatch)
    half = onnx_patch.convert_precision(residual(), "fp16")
    assert trtgraft.build(half, tmp_path / "engine").precision == "fp16"
    assert (
        trtgraft.quantize(half, tmp_path / "q.onnx", inputs=samples(), max_loss=0.05).share == 0.8
    )


@pytest.mark.engine
@pytest.mark.parametrize("form", ["symmetric operators", "qat"])
def test_symmetric_forms_give_right_int8_engines(form, tmp_path):
    options = {"optimization_level": 0, "tune": False}
    result = trtgraft.build(quantised(form), tmp_path / "engine", inputs=samples(2), **options)
    assert result.check.passed and result.precision.startswith("int8")
