"""The reference is the user's file, changed only where ONNX Runtime needs it."""

import re
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper
from onnx.helper import make_node
from PIL import Image

import onnx_patch
import trtgraft
from tests.cli.models import pyramid
from tests.comparing.support import answering
from tests.support.onnx_models import make_model, noise, run_onnxruntime
from trtgraft.building.options import BuildOptions
from trtgraft.comparing.comparison import Expectations
from trtgraft.comparing.reference import Reference
from trtgraft.comparing.tolerances import TOLERANCES
from trtgraft.inputs import resolve_inputs

X = noise(1, 2, 4, 4)


def scaled_then(*nodes, constants=None):
    """`x` times the root of a constant, which is `scaled`."""
    first = [
        make_node("Sqrt", ["sixteen"], ["four"]),
        make_node("Mul", ["x", "four"], ["scaled"]),
    ]
    constants = {"sixteen": np.float32(16), **(constants or {})}
    return make_model([*first, *nodes], {"x": X}, constants=constants)


@pytest.fixture
def faulty_folding(monkeypatch):
    from onnx_patch.graph.inference.folding import EVALUATORS

    monkeypatch.setitem(EVALUATORS, "Sqrt", lambda graph, node, arrays: arrays[0])


def test_a_fault_in_folding_is_not_shared(faulty_folding):
    assert trtgraft.compare(scaled_then(make_node("Neg", ["scaled"], ["y"])), device="cpu").failed


def test_only_the_node_that_onnx_runtime_lacks_is_changed(faulty_folding):
    node = make_node("Resize", ["scaled", "", "scales"], ["y"], "deepen", mode="linear")
    model = scaled_then(node, constants={"scales": np.float32([1, 2, 1, 2])})
    expectation = Reference(model).expect({"x": np.ones_like(X)})
    np.testing.assert_allclose(expectation.outputs["y"], np.full((1, 4, 4, 8), 4), rtol=1e-6)
    (note,) = expectation.notes
    assert "'deepen' (Resize) in other standard nodes" in note


def test_a_third_party_node_in_an_old_opset_is_changed_alone(faulty_folding):
    settings = {"interpolation_mode": 0, "padding_mode": 0, "align_corners": 0}
    model = scaled_then(
        make_node("Unsqueeze", ["points"], ["grid"], axes=[0]),
        make_node("grid_sampler", ["scaled", "grid"], ["y"], "warp", domain="mmcv", **settings),
        constants={"points": np.zeros((3, 3, 2), np.float32)},
    )
    model.opset_import[0].version = 11
    expectation = Reference(model).expect({"x": np.ones_like(X)})
    np.testing.assert_array_equal(expectation.outputs["y"], np.full((1, 2, 3, 3), 4))
    assert "computes 'warp' (grid_sampler) in other" in expectation.notes[0]


def test_a_dilated_pool_gets_the_padding_that_onnx_defines():
    window = {"kernel_shape": [3, 3], "strides": [2, 2], "dilations": [2, 2]}
    feeds = {"x": noise(1, 2, 9, 9)}
    same, padded = (
        make_model([make_node("MaxPool", ["x"], ["y"], **window, **padding)], feeds)
        for padding in ({"auto_pad": "SAME_UPPER"}, {"pads": [2] * 4})
    )
    expected = run_onnxruntime(padded, feeds)[0]
    np.testing.assert_array_equal(Reference(same).expect(feeds).outputs["y"], expected)
    assert trtgraft.compare(same, device="cpu").passed


def test_a_shape_that_onnx_infers_wrongly_misleads_neither_side():
    nodes = [
        make_node("Einsum", ["queries", "x"], ["masks"], equation="bqc,bch->bqh"),
        make_node("Shape", ["masks"], ["batch"], end=1),
        make_node("Concat", ["batch", "rest"], ["shape"], axis=0),
        make_node("Reshape", ["masks", "shape"], ["y"]),
    ]
    x, queries = noise(3, 8, 4), noise(1, 5, 8)
    model = make_model(nodes, {"x": x}, constants={"queries": queries, "rest": [-1]})
    expected = (queries @ x).reshape(3, 20)
    np.testing.assert_allclose(Reference(model).expect({"x": x}).outputs["y"], expected, atol=1e-5)
    assert trtgraft.compare(model, device="cpu").passed


def test_a_file_that_runs_has_no_notes_and_is_left_alone():
    model = pyramid()
    before = model.SerializeToString()
    assert Reference(model, ["big"]).expect({"x": noise(1, 4, 12, 16)}).notes == ()
    assert model.SerializeToString() == before


def test_plugin_nodes_are_spliced_in_standard_form():
    feeds = {"x": noise(1, 4, 12, 16)}
    expectation = Reference(onnx_patch.patch(pyramid(), "all").model).expect(feeds)
    np.testing.assert_allclose(
        expectation.outputs["y"], *run_onnxruntime(pyramid(), feeds), atol=1e-5
    )
    assert "GraftResize" in expectation.notes[0]


def test_what_onnx_runtime_would_get_wrong_is_changed_too():
    node = make_node("Pad", ["x", "pads"], ["y"], mode="reflect")
    model = make_model([node], {"x": X}, constants={"pads": [0, 0, 0, 9, 0, 0, 0, 0]})
    expected = np.pad(X, [(0, 0)] * 3 + [(9, 0)], "reflect")
    np.testing.assert_array_equal(Reference(model).expect({"x": X}).outputs["y"], expected)


@pytest.mark.parametrize("inside_a_branch", [False, True])
def test_leaked_float64_does_not_stop_it(inside_a_branch):
    grid = noise(1, 3, 3, 2)
    nodes = [
        make_node("Cast", ["grid"], ["wide"], to=TensorProto.DOUBLE),
        make_node("GridSample", ["x", "wide"], ["sampled" if inside_a_branch else "y"], "sample"),
    ]
    if inside_a_branch:
        result = helper.make_tensor_value_info("sampled", TensorProto.FLOAT, None)
        body = helper.make_graph(nodes, "body", [], [result])
        nodes = [make_node("If", ["yes"], ["y"], then_branch=body, else_branch=body)]
    inputs = {"x": X, "grid": grid}
    model = make_model(nodes, inputs, constants={"yes": True}, opset=17)
    plain = make_model([make_node("GridSample", ["x", "grid"], ["y"])], inputs, opset=17)
    expectation = Reference(model).expect(inputs)
    np.testing.assert_array_equal(expectation.outputs["y"], *run_onnxruntime(plain, inputs))
    assert "'sample' (GridSample)" in expectation.notes[0]
    assert trtgraft.compare(model, device="cpu").passed


def test_an_unknown_operator_is_named():
    model = make_model([make_node("Mystery", ["x"], ["y"], domain="theirs")], {"x": X})
    with pytest.raises(trtgraft.InputError, match=r"the reference, cannot load.*Mystery"):
        Reference(model)


def test_inner_tensors_are_judged_by_their_kind():
    model = scaled_then(
        make_node("ArgMax", ["scaled"], ["labels"], axis=1),
        make_node("Cast", ["labels"], ["y"], to=TensorProto.FLOAT),
    )
    expectation = Reference(model, ["four", "labels", "absent"]).expect({"x": X})
    assert list(expectation.outputs) == ["four", "labels"]
    _, check = expectation.check(answering(**expectation.outputs), TOLERANCES["fp32"])
    assert check.summary == "all 16 labels agree"


def test_kept_expectations_judge_several_sessions():
    expectations = Expectations(pyramid(), resolve_inputs(pyramid(), BuildOptions()))
    outcomes = [
        expectations.judge(trtgraft.Session(model, "cpu"), TOLERANCES["fp32"], "It").outcome
        for model in (pyramid(), pyramid(coordinates="asymmetric"))
    ]
    assert outcomes == ["passed", "failed"]


@pytest.mark.parametrize(("plugins", "alone"), [("none", True), ("all", False)])
def test_it_says_when_it_compared_onnx_runtime_with_itself(plugins, alone):
    result = trtgraft.compare(pyramid(), device="cpu", plugins=plugins)
    assert any("ONNX Runtime with itself" in note for note in result.notes) == alone


def test_the_manuals_example(tmp_path, monkeypatch, capsys):
    manual = (Path(__file__).parents[2] / "docs/checking.md").read_text()
    (example,) = re.findall(r"```python\n(.*?)```", manual, re.DOTALL)
    node = make_node("Resize", ["x", "", "scales"], ["y"], mode="cubic", antialias=1)
    constants = {"scales": np.float32([1, 1, 0.5, 0.5])}
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(trtgraft.cuda, "why_unavailable", lambda: "there is no GPU")
    onnx.save(make_model([node], {"x": (1, 3, 16, 16)}, constants=constants), "model.onnx")
    Path("photos").mkdir()
    Image.effect_mandelbrot((30, 20), (-2, -1, 1, 1), 50).save("photos/one.jpg")
    exec(example, {})
    assert "The CPU path agrees with ONNX Runtime" in capsys.readouterr().out


@pytest.mark.parametrize("image", [(12,), (4, 5, 6)], ids=["1-D", "3-D"])
def test_a_dilated_col2im_is_not_left_to_onnx_runtime(image):
    rank, places = len(image), [extent - 2 for extent in image]
    x = noise(1, 2**rank, int(np.prod(places)))
    node = make_node("Col2Im", ["x", "image", "block"], ["y"], dilations=[2] * rank)
    model = make_model([node], {"x": x}, constants={"image": image, "block": [2] * rank})
    expected = np.zeros(image, np.float32)
    for column, tap in zip(x[0], np.ndindex(*[2] * rank), strict=True):
        window = tuple(slice(2 * i, 2 * i + n) for i, n in zip(tap, places, strict=True))
        expected[window] += column.reshape(places)
    expectation = Reference(model).expect({"x": x})
    np.testing.assert_allclose(expectation.outputs["y"][0, 0], expected, atol=1e-5)
    assert "(Col2Im) in NumPy" in expectation.notes[0]


@pytest.mark.parametrize("length", [6, 9, 16, 21])
@pytest.mark.parametrize("onesided", [0, 1])
def test_an_inverse_dft_of_another_length_is_numpys(length, onesided):
    x = noise(2, 7, 2)
    node = make_node("DFT", ["x", "length"], ["y"], axis=1, inverse=1, onesided=onesided)
    model = make_model([node], {"x": x}, constants={"length": length})
    signal = (np.fft.irfft if onesided else np.fft.ifft)(x[..., 0] + 1j * x[..., 1], length)
    expected = np.stack([signal.real, signal.imag][: 2 - onesided], -1)
    np.testing.assert_allclose(Reference(model).expect({"x": x}).outputs["y"], expected, atol=1e-5)
