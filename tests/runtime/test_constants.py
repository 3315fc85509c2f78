"""What does not depend on the inputs is computed before TensorRT sees it."""

import numpy as np
import pytest
from onnx.helper import make_node
from onnx.numpy_helper import to_array
from onnx.reference import ReferenceEvaluator

from tests.onnx_patch.helpers import assert_close
from tests.runtime.test_preparation import VERSIONS
from tests.support.onnx_models import make_model, noise, op_types, run_onnxruntime
from trtgraft.building.options import BuildOptions
from trtgraft.building.preparation import prepare

FEEDS = {"x": noise(2, 4, 6)}


def prepared_ops(nodes, constants):
    model = make_model(nodes, {"x": [2, 4, 6]}, constants=constants)
    prepared = prepare(model, BuildOptions(), VERSIONS["10.8"]).model
    assert_close(run_onnxruntime(prepared, FEEDS), run_onnxruntime(model, FEEDS))
    return list(op_types(prepared))


def test_positions_from_a_constant_mask_become_one_constant():
    nodes = [
        make_node("CumSum", ["ones", "axis"], ["steps"]),
        make_node("Sin", ["steps"], ["waves"]),
        make_node("Add", ["x", "waves"], ["y"]),
    ]
    constants = {"ones": np.ones((4, 6), np.float32), "axis": np.int64(1)}
    assert prepared_ops(nodes, constants) == ["Add"]


@pytest.mark.parametrize(
    ("mask", "stays"),
    [
        (np.zeros((4, 1), bool), False),
        (np.ones((4, 1), bool), True),  # The zero must still be broadcast.
        (np.eye(4, 1, dtype=bool), True),
        (np.zeros((3, 1, 4, 1), bool), True),
    ],
)
def test_a_mask_that_hides_nothing_is_dropped(mask, stays):
    nodes = [make_node("Where", ["mask", "zero", "x"], ["y"])]
    assert ("Where" in prepared_ops(nodes, {"mask": mask, "zero": np.float32(0)})) == stays


def test_quantised_weights_stay_quantised():
    nodes = [
        make_node("DequantizeLinear", ["weight", "scale"], ["real"]),
        make_node("Sin", ["real"], ["waves"]),
        make_node("Add", ["x", "waves"], ["y"]),
    ]
    constants = {"weight": np.int8(np.arange(6)), "scale": np.float32(0.5)}
    assert "DequantizeLinear" in prepared_ops(nodes, constants)


def test_a_crop_that_onnxruntime_ignores_is_not_computed_there():
    crop = {"mode": "linear", "coordinate_transformation_mode": "tf_crop_and_resize"}
    nodes = [
        make_node("Resize", ["table", "roi", "", "sizes"], ["part"], "crop", **crop),
        make_node("Add", ["x", "part"], ["y"]),
    ]
    roi, sizes = np.float32([0.2, 0.2, 0.8, 0.8]), np.int64([4, 6])
    constants = {"table": noise(4, 3), "roi": roi, "sizes": sizes}
    model = make_model(nodes, {"x": [2, 4, 6]}, constants=constants)
    prepared = prepare(model, BuildOptions(keep=("crop",)), VERSIONS["10.8"]).model
    assert_close(*(ReferenceEvaluator(each).run(None, FEEDS) for each in (prepared, model)))


def test_a_tiny_divisor_does_not_vanish_in_half_precision():
    nodes = [make_node("Exp", ["logs"], ["scale"]), make_node("Div", ["x", "scale"], ["y"])]
    logs = np.float32([-20, -10, -1, 0, 1, 3])
    model = make_model(nodes, {"x": [2, 4, 6]}, constants={"logs": logs})
    prepared = prepare(model, BuildOptions(precision="fp16"), VERSIONS["11.0"]).model
    (y,) = ReferenceEvaluator(prepared).run(None, FEEDS)
    np.testing.assert_allclose(y, FEEDS["x"] / np.exp(logs), rtol=1e-2)


def test_a_computed_node_is_no_obstacle():
    nodes = [make_node("Det", ["matrix"], ["volume"]), make_node("Add", ["x", "volume"], ["y"])]
    model = make_model(nodes, {"x": [2, 4, 6]}, constants={"matrix": noise(3, 3)})
    assert prepare(model, BuildOptions(), VERSIONS["10.8"]).report.obstacles == ()


@pytest.mark.parametrize(("op", "inputs"), [("Transpose", ["weight"]), ("Expand", ["row", "size"])])
def test_large_weights_are_not_copied(op, inputs):
    nodes = [
        make_node(op, inputs, ["moved"]),
        make_node("Reshape", ["moved", "flat"], ["long"]),
        make_node("MatMul", ["x", "weight"], ["mixed"]),
        make_node("Mul", ["gain", "long"], ["y"]),
    ]
    constants = {"weight": noise(1100, 1100), "row": noise(1100)}
    constants |= {"size": np.int64([1100, 1100]), "flat": np.int64([-1])}
    model = make_model(nodes, {"x": [1, 1100], "gain": [1]}, ("y", "mixed"), constants)
    prepared = prepare(model, BuildOptions(), VERSIONS["10.8"]).model
    assert prepared.ByteSize() < 1.1 * model.ByteSize()


@pytest.mark.parametrize("host", VERSIONS)
def test_a_computed_grid_keeps_float32(host):
    nodes = [make_node("Sin", ["angles"], ["grid"]), make_node("GridSample", ["x", "grid"], ["y"])]
    angles = noise(1, 3, 3, 2)
    model = make_model(nodes, {"x": [1, 2, 5, 5]}, constants={"angles": angles})
    graph = prepare(
        model, BuildOptions(precision="fp16", plugins="all"), VERSIONS[host]
    ).model.graph
    (sampler,) = (node for node in graph.node if node.op_type == "GraftGridSample")
    (grid,) = (to_array(each) for each in graph.initializer if each.name == sampler.input[1])
    np.testing.assert_allclose(grid, np.sin(angles), atol=1e-6)
