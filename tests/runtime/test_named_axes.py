import numpy as np
import pytest
from onnx.helper import make_node

import onnx_patch
import trtgraft
from onnx_patch.catalogue import import_graph
from tests.onnx_patch.helpers import assert_close
from tests.support.onnx_models import make_model, noise, run_onnxruntime

SMALL, LARGE = (1, 2, 4, 4), (1, 2, 8, 8)


def comparing_sizes():
    nodes = [
        make_node("Shape", ["a"], ["small"]),
        make_node("Shape", ["b"], ["large"]),
        make_node("Resize", ["a", "", "", "large"], ["y"], mode="linear", antialias=1),
        make_node("Sub", ["large", "small"], ["gap"]),
    ]
    inputs = dict.fromkeys("ab", (1, 2, "h", "w"))
    return make_model(nodes, inputs, {"y": np.float32, "gap": np.int64})


FEEDS = {"a": noise(*SMALL), "b": noise(*LARGE)}
ONE_RANGE = dict.fromkeys("ab", (SMALL, SMALL, LARGE))


def test_axes_that_only_share_a_name_may_differ():
    model = comparing_sizes()
    expected, patched = run_onnxruntime(model, FEEDS), onnx_patch.patch(model).model
    assert patched.graph.input == model.graph.input
    for target in ("onnxruntime", "tensorrt"):
        assert_close(run_onnxruntime(onnx_patch.lower(model, target=target), FEEDS), expected)
    for source in (model, patched):
        for shapes in ({}, {"a": SMALL, "b": LARGE}):
            with trtgraft.Session(source, device="cpu", opt_shapes=shapes) as session:
                assert_close(list(session.run(FEEDS).values()), expected)


def test_one_range_ties_them_and_the_patched_file_remembers_it():
    patched = onnx_patch.patch(comparing_sizes(), profile=ONE_RANGE).model
    graph = import_graph(patched)
    assert graph.integers(graph.main.outputs[1]) == (0, 0, 0, 0)
    with (
        trtgraft.Session(patched, device="cpu") as session,
        pytest.raises(trtgraft.InputError, match="axis 'h' is 4 in input 'a' but 8"),
    ):
        session.run(FEEDS)
    with pytest.raises(onnx_patch.ModelError, match="patched for inputs whose axes 'h' are equal"):
        onnx_patch.patch(patched, profile={"a": (SMALL,) * 3, "b": (LARGE,) * 3})


def test_a_name_that_one_input_has_twice_is_not_taken_for_a_square():
    nodes = [
        make_node("Shape", ["x"], ["shape"]),
        make_node("Gather", ["shape", "turned"], ["sizes"]),
        make_node("Resize", ["x", "", "", "sizes"], ["y"], mode="linear", antialias=1),
    ]
    model = make_model(nodes, {"x": ["N", 1, "size", "size"]}, constants={"turned": [0, 1, 3, 2]})
    feeds = {"x": noise(1, 1, 3, 5)}
    (expected,) = run_onnxruntime(model, feeds)
    for source in (model, onnx_patch.patch(model).model):
        with trtgraft.Session(source, device="cpu") as session:
            np.testing.assert_allclose(session.run(feeds)["y"], expected, atol=1e-5)
