"""Folded values and symbolic shapes, against ONNX Runtime and plain integers."""

import operator

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import TensorProto
from onnx.helper import make_node

import onnx_patch
from onnx_patch import limits
from onnx_patch.catalogue import import_graph
from onnx_patch.graph import dims
from tests.support.onnx_models import make_model, noise, op_types, run_onnxruntime

INTEGERS = np.array([[-7, 7, 0], [-8, 9, 3]])
REALS = np.float32([[-2.5, 0.5, 1.5], [3.7, -0.2, 9]])


@pytest.mark.parametrize(
    ("op", "inputs", "attributes"),
    [
        ("Div", [INTEGERS, np.array([2, -2, 5])], {}),
        ("Mod", [INTEGERS, np.array([3, -3, 5])], {}),
        ("Mod", [REALS, np.float32(-2)], {"fmod": 1}),
        ("Round", [REALS], {}),
        ("Sqrt", [np.abs(REALS)], {}),
        ("Cast", [REALS], {"to": TensorProto.INT64}),
        ("Slice", [INTEGERS, [-1], [-(2**63) + 1], [1], [-1]], {}),
        ("Slice", [INTEGERS, [-9], [-99], [1], [-1]], {}),
        ("Slice", [REALS, [1, -2], [2**63 - 1, 9]], {}),
        ("Gather", [REALS, [[-1], [0]]], {"axis": 1}),
        ("Reshape", [REALS, [0, -1, 1]], {}),
        ("Transpose", [INTEGERS], {}),
        ("Expand", [INTEGERS, [2, 1, 1]], {}),
        ("Tile", [REALS, [2, 1]], {}),
        ("Range", [np.int64(9), np.int64(-2), np.int64(-4)], {}),
        ("Where", [REALS > 0, INTEGERS, np.int64(4)], {}),
        ("Max", [REALS, np.float32(0), np.float32(1)], {}),
        ("Shape", [REALS], {"start": -1}),
        ("ReduceProd", [np.array([2, 3, 4])], {}),
        ("ConstantOfShape", [[2, 2]], {}),
    ],
)
def test_folding_gives_onnxruntimes_values(op, inputs, attributes):
    constants = {f"c{index}": array for index, array in enumerate(inputs)}
    nodes = [
        make_node(op, list(constants), ["t"], **attributes),
        make_node("Cast", ["t"], ["y"], to=TensorProto.DOUBLE),
    ]
    model = make_model(nodes, {}, {"y": np.float64}, constants)
    folded = onnx_patch.patch(model).model
    assert op_types(folded) == ["Cast"]
    np.testing.assert_array_equal(
        run_onnxruntime(folded, {})[0], run_onnxruntime(model, {})[0], strict=True
    )


@pytest.mark.parametrize(
    ("op", "constants"),
    [
        ("ConstantOfShape", {"a": [limits.MAX_FOLDED_ELEMENTS + 1]}),
        ("ConstantOfShape", {"a": [2**40, 2**40]}),
        ("RandomUniformLike", {"a": REALS}),
        ("Div", {"a": [1], "b": [0]}),
        ("Gather", {"a": REALS, "b": [5]}),
    ],
)
def test_huge_random_and_faulty_nodes_are_not_folded(op, constants):
    nodes = [make_node(op, list(constants), ["t"]), make_node("Neg", ["t"], ["y"])]
    assert op_types(onnx_patch.patch(make_model(nodes, {}, constants=constants)).model) == [
        op,
        "Neg",
    ]


def test_shared_weight_is_not_repeated():
    nodes = [make_node("Identity", ["w"], ["alias"]), make_node("Sum", ["x", "w", "alias"], ["y"])]
    folded = onnx_patch.patch(make_model(nodes, {"x": [3]}, constants={"w": REALS})).model
    assert (op_types(folded), len(folded.graph.initializer)) == (["Sum"], 1)


def test_shapes_flow_through_third_party_nodes_and_stay_symbolic():
    nodes = [
        make_node("Conv", ["x", "w"], ["same"], pads=[1, 1, 1, 1]),
        make_node(
            "Addons>CorrelationCost",
            ["x", "same"],
            ["cost"],
            max_displacement=2,
            pad=2,
            data_format="NCHW",
        ),
        make_node("Pad", ["cost", "pads"], ["padded"]),
        make_node("Slice", ["padded", "one", "minus_one", "two"], ["cut"]),
        make_node("Resize", ["cut", "", "scales"], ["up"]),
        make_node("MaxPool", ["up"], ["down"], kernel_shape=[2, 2], strides=[2, 2]),
        make_node("Reshape", ["down", "flat"], ["y"]),
    ]
    constants = {
        "w": noise(3, 3, 3, 3),
        "pads": [0, 0, 1, 0] * 2,
        "one": [1],
        "minus_one": [-1],
        "two": [2],
    }
    constants |= {"scales": np.float32([1, 1, 2, 2]), "flat": [0, 25, -1]}
    graph = import_graph(make_model(nodes, {"x": ["n", 3, "h", "w"]}, constants=constants))
    n, h, w = map(dims.named, "nhw")
    assert graph.main.outputs[0].shape == (n, 25, h * w)


def test_strided_extents_have_one_spelling():
    h = strided = dims.named("h")
    for _ in range(3):
        strided = (strided + 2 - 3) // 2 + 1
    assert strided == dims.truncating_divide(h - 1, 8) + 1
    assert strided != h // 8


_OPERATIONS = [
    (operator.add, operator.add),
    (operator.sub, operator.sub),
    (operator.mul, operator.mul),
    (operator.floordiv, operator.floordiv),
    (operator.mod, operator.mod),
    (dims.minimum, min),
    (dims.maximum, max),
    (dims.truncating_divide, lambda a, b: int(np.sign(a) * np.sign(b)) * (abs(a) // abs(b))),
]


@settings(max_examples=300, deadline=None, derandomize=True, database=None)
@given(
    st.tuples(st.integers(1, 20), st.integers(1, 20)),
    st.lists(
        st.tuples(st.sampled_from(_OPERATIONS), st.integers(0, 99), st.integers(0, 99)), max_size=8
    ),
)
def test_what_is_proved_of_dims_holds_for_numbers(extents, program):
    known = [*zip(map(dims.named, "hw"), extents, strict=True), *((k, k) for k in (-3, 1, 2, 4))]
    for (symbolic, concrete), left, right in program:
        (a, x), (b, y) = known[left % len(known)], known[right % len(known)]
        if y != 0:
            known.append((symbolic(a, b), concrete(x, y)))
    for a, x in known:
        assert x >= 0 or not dims.is_nonnegative(a)
        for b, y in known:
            assert not isinstance(a - b, int) or a - b == x - y
