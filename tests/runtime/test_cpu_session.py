"""A Session on the CPU, against ONNX Runtime on the unpatched model."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

import onnx_patch
import trtgraft
from onnx_patch.graph.protos import all_nodes, is_plugin
from onnx_patch.onnx_runtime import open_onnxruntime
from tests.engines.models import LARGEST, SMALLEST, USUAL, Writer, assert_close, on_cpu
from trtgraft import InputError
from trtgraft.runtime import TensorSpec, random_inputs
from trtgraft.runtime.interpreter import reference_model


def network():
    w = Writer()
    x = w.conv(w.input("x", ("n", 3, "h", "w")), 3, 4)
    padded = w.node("Pad", x, w.constant([0, 0, 1, 2, 0, 0, 1, 0]), mode="reflect")
    scales = w.constant([1, 1, 2, 2], np.float32)
    larger = w.node("Resize", w.node("Relu", padded), "", scales, mode="linear")
    return w.output(w.conv(larger, 4, 2), x)


def check(model, feeds):
    assert any(map(is_plugin, all_nodes(onnx_patch.patch(model, "all").model.graph)))
    names = [output.name for output in model.graph.output]
    expected = dict(zip(names, open_onnxruntime(model).run(None, feeds), strict=True))
    assert_close(on_cpu(model, feeds, plugins="all"), expected)


@pytest.mark.parametrize("sizes", [SMALLEST, LARGEST])
def test_plugins_between_standard_nodes(sizes):
    check(network().model(), network().feeds(sizes))


def test_fp16_is_converted_as_for_an_engine():
    model, feeds = network().model(), network().feeds()
    half, full = on_cpu(model, feeds, precision="fp16"), on_cpu(model, feeds)
    assert_close(half, full, 5e-3)
    assert all((half[name] != full[name]).any() for name in full)


def body(inputs, outputs, *nodes):
    def values(described):
        return [helper.make_tensor_value_info(name, *rest) for name, *rest in described]

    return helper.make_graph(nodes, "body", values(inputs), values(outputs))


def shift(w, source, result, pads):
    return helper.make_node("Pad", [source, w.constant(pads)], [result], mode="edge")


ROW = (TensorProto.FLOAT, [2, 5])


@pytest.mark.parametrize("condition", [True, False])
def test_a_plugin_inside_if(condition):
    w = Writer()
    x = w.node("Neg", w.input("x", (2, 5)))
    branches = {
        "then_branch": body([], [("a", *ROW)], shift(w, x, "a", [0, 1, 0, -1])),
        "else_branch": body([], [("b", *ROW)], helper.make_node("Abs", [x], ["b"])),
    }
    w.output(w.node("If", w.input("c", (), dtype=bool), **branches))
    check(w.model(), w.feeds() | {"c": np.array(condition)})


@pytest.mark.parametrize("trips", [0, 2, 9])
def test_a_plugin_inside_loop(trips):
    w = Writer()
    flag = (TensorProto.BOOL, [])
    loop = body(
        [("i", TensorProto.INT64, []), ("go", *flag), ("state", *ROW)],
        [("again", *flag), ("next", *ROW), ("shifted", *ROW)],
        shift(w, "state", "shifted", [0, 1, 0, -1]),
        helper.make_node("Add", ["shifted", "x"], ["next"]),
        helper.make_node("Less", ["i", w.constant(3)], ["again"]),
    )
    inputs = w.input("trips", (), dtype=np.int64), w.constant(True, bool), w.input("x", (2, 5))
    w.output(*w.node("Loop", *inputs, body=loop, outputs=2))
    check(w.model(), w.feeds() | {"trips": np.array(trips)})


def test_a_plugin_inside_scan():
    w = Writer()
    step = body(
        [("state", *ROW), ("row", *ROW)],
        [("next", *ROW), ("shifted", *ROW)],
        shift(w, "state", "shifted", [0, 1, 0, -1]),
        helper.make_node("Add", ["shifted", "row"], ["next"]),
    )
    settings = {"scan_input_axes": [1], "scan_input_directions": [1], "scan_output_axes": [2]}
    inputs = w.input("start", (2, 5)), w.input("rows", (2, 3, 5))
    w.output(*w.node("Scan", *inputs, body=step, num_scan_inputs=1, outputs=2, **settings))
    check(w.model(), w.feeds())


def test_a_sequence_crosses_a_plugin():
    w = Writer()
    x = w.input("x", (2, 5))
    sequence = w.node("SequenceConstruct", x)
    shifted = w.node("Pad", x, w.constant([0, 1, 0, -1]), mode="edge")
    w.output(w.node("ConcatFromSequence", w.node("SequenceInsert", sequence, shifted), axis=0))
    check(w.model(), w.feeds())


def test_weights_listed_as_inputs_are_not_fed(tmp_path):
    model = network().model()
    model.graph.input.extend(
        helper.make_tensor_value_info(t.name, t.data_type, t.dims) for t in model.graph.initializer
    )
    onnx.save(model, path := tmp_path / "mon modèle.onnx")
    with trtgraft.Session(path, "cpu") as session:
        assert session.inputs == (TensorSpec("x", np.dtype(np.float32), ("n", 3, "h", "w")),)
        assert_close(session.run(network().feeds()), on_cpu(network().model(), network().feeds()))


def test_versions_newer_than_onnx_runtime_knows():
    model, feeds = network().model(), network().feeds()
    expected = on_cpu(model, feeds)
    model.ir_version, model.opset_import[0].version = (
        onnx.IR_VERSION,
        onnx.defs.onnx_opset_version(),
    )
    assert_close(on_cpu(model, feeds), expected)
    results = open_onnxruntime(reference_model(model)).run(None, feeds)
    assert_close(dict(zip(expected, results, strict=True)), expected)


def test_results_share_nothing_with_the_feeds():
    w = Writer()
    feeds = w.output(w.input("x", (3,))).feeds()
    assert not np.shares_memory(on_cpu(w.model(), feeds)["x"], feeds["x"])


def test_python_lists_take_the_type_of_the_input():
    w = Writer(np.int32)
    y = w.node("Neg", w.input("x", (2,)))
    assert on_cpu(w.output(y).model(), {"x": [1, 2]})[y].tolist() == [-1, -2]
    with pytest.raises(InputError, match="'x' must be int32"):
        on_cpu(w.model(), {"x": [1.5, 2]})


@pytest.fixture(scope="module")
def session():
    with trtgraft.Session(network().model(), "cpu", **network().profile()) as opened:
        yield opened


@pytest.mark.parametrize(
    ("feeds", "message"),
    [
        ({}, "input 'x' is missing"),
        ({"x": 0, "y": 0}, "'y' is not an input"),
        ({"x": np.zeros((2, 3, 9, 12))}, "'x' must be float32, not float64"),
        ({"x": np.zeros((3, 9, 12), "f4")}, "'x' must have the shape nx3xhxw, not 3x9x12"),
        ({"x": np.zeros((4, 3, 9, 12), "f4")}, "outside the profile 1x3x5x6 to 3x3x16x17"),
        ({"x": [[1], [2, 3]]}, "'x' is not an array"),
        ([np.zeros(3)], "map input names to arrays"),
    ],
)
def test_bad_feeds_are_named(session, feeds, message):
    with pytest.raises(InputError, match=message):
        session.run(feeds)


def test_forks_run_on_threads_and_close_alone(session):
    def work(seed):
        with session.fork() as fork:
            result = fork.run(network().feeds(seed=seed))
        with pytest.raises(InputError, match="closed"):
            fork.run(network().feeds())
        return result

    with ThreadPoolExecutor(3) as pool:
        for seed, result in enumerate(pool.map(work, range(6))):
            assert_close(result, session.run(network().feeds(seed=seed)), 0)


def test_random_inputs_are_seeded_and_fit(session):
    first, again = (random_inputs(session.inputs, seed=3)["x"] for _ in range(2))
    assert first.shape == network().feeds(USUAL)["x"].shape and (first == again).all()
    assert random_inputs(session.inputs, {"x": (1, 3, 5, 6)})["x"].shape == (1, 3, 5, 6)
    with pytest.raises(InputError, match="'y' is not an input"):
        random_inputs(session.inputs, {"y": (1,)})


def test_an_unknown_operator_is_named():
    w = Writer()
    w.output(w.node("Mystery", w.input("x", (2,)), domain="com.example"))
    with pytest.raises(InputError, match="Mystery"):
        on_cpu(w.model(), w.feeds())


@pytest.mark.parametrize(
    ("source", "keywords", "message"),
    [
        ("absent.onnx", {"device": "cpu"}, "absent.onnx: No such file"),
        (b"ftrt" + bytes(64), {"device": "cpu"}, "only ONNX models run there"),
        (b"ftrt" + bytes(64), {"precision": "fp16"}, "precision applies to an ONNX model"),
        (b"ftrt\x7fELF\x02\x01\x01" + bytes(9) + b"\x03\x00\x3e\x00", {}, "allow_host_code=True"),
        (b"something else", {}, "does not start as a TensorRT engine"),
        (network().model(), {"device": "tpu"}, "device must be"),
        (network().model(), {"fp16": True}, "Unknown option 'fp16'"),
        (7, {"device": "cpu"}, "not int"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_opened(source, keywords, message):
    with pytest.raises(InputError, match=message):
        trtgraft.Session(source, **keywords)
