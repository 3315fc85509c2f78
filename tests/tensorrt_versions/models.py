"""Spellings that some TensorRT refuses or misreads, and that ONNX's node tests leave out."""

import numpy as np
from onnx import helper
from onnx.helper import make_node

from tests.onnx_patch.helpers import one_node
from tests.support.onnx_models import make_model, noise

X = noise(2, 3, 5, 7)


def _node(op, constants=None, feeds=None, **settings):
    feeds = feeds or {"x": X}
    return one_node(op, feeds, constants, **{"dynamic": True, **settings}), feeds


def _affine_grid(align_corners):
    nodes = [
        make_node("Shape", ["x"], ["size"]),
        make_node("AffineGrid", ["theta", "size"], ["y"], align_corners=align_corners),
    ]
    inputs = {"x": ["n", 3, "h", "w"], "theta": ["n", 2, 3]}
    return make_model(nodes, inputs, opset=20), {"x": X, "theta": noise(2, 2, 3)}


def _piece(place, sizes=None, **attributes):
    constants = {"place": place} | ({} if sizes is None else {"sizes": sizes})
    nodes = [
        make_node(
            "SplitToSequence", ["x", *list(constants)[1:]], ["pieces"], axis=-1, **attributes
        ),
        make_node("SequenceAt", ["pieces", "place"], ["y"]),
    ]
    return make_model(nodes, {"x": ["n", 3, 5, 7]}, constants=constants), {"x": X}


def _loop():
    def info(name, kind, shape=()):
        return helper.make_tensor_value_info(name, kind, shape)

    body = helper.make_graph(
        [make_node("Identity", ["going"], ["still"]), make_node("Add", ["a", "a"], ["b"])],
        "body",
        [info("trip", 7), info("going", 9), info("a", 1, X.shape)],
        [info("still", 9), info("b", 1, X.shape)],
    )
    feeds = {"go": np.array(True), "x": X}
    loop = make_node("Loop", ["trips", "go", "x"], ["y"], body=body)
    return make_model([loop], feeds, constants={"trips": 3}), feeds


def _unused_statistics():
    node = make_node("LayerNormalization", ["x", "scale"], ["y", "mean", "deviation"])
    return make_model([node], {"x": X}, constants={"scale": noise(7)}), {"x": X}


_NO_AXES = {"axes": np.int64([])}

# By a part of the reason that the report gives.
MENDED = {
    "products and sums": [_affine_grid(0), _affine_grid(1)],
    "more than three axes": [
        _node("Trilu"),
        _node("Trilu", {"k": -1}, upper=0),
        _node("Trilu", {"k": 2}, {"x": X > 0}, outputs={"y": bool}),
    ],
    '`reduction="none"`': [
        _node("ScatterND", {"at": [[1]], "new": X[:1] + 1}, reduction="none", dynamic=False)
    ],
    "an empty `sizes`": [
        _node(
            "Resize",
            {"scales": np.float32([1, 1, 2, 2]), "sizes": np.int64([])},
            order=["x", "", "scales", "sizes"],
            dynamic=False,
        )
    ],
    "over no axes": [
        _node(op, _NO_AXES, {"x": abs(X) if "Log" in op else X}, noop_with_empty_axes=1)
        for op in ("ReduceL1", "ReduceL2", "ReduceLogSum", "ReduceSumSquare", "ReduceMean")
    ],
    "unused outputs": [_unused_statistics()],
    "with no bias": [_node("LayerNormalization", {"scale": noise(7)}, dynamic=False)],
    "sequences": [
        *(_piece(2, 3), _piece(2, [1, 2, 3, 1]), _piece(4), _piece(4, keepdims=0)),
        *(_piece(-1, 3), _piece(1, 1, keepdims=0), _piece(-3, [1, 2, 3, 1])),
    ],
    "overflow or vanish": [
        _node("ReduceLogSumExp", None, {"x": X * 200}, opset=17, axes=[1, -1], keepdims=0),
        _node("ReduceLogSumExp", None, {"x": X - 200}, opset=13, axes=[2]),
        _node("ReduceLogSumExp", None, {"x": X + 200}, opset=11, keepdims=0),
    ],
    "on a vector": [
        _node(op, None, {"x": np.float32([1, 3, 0, 3, 0])}, outputs={"y": np.int64}, **attributes)
        for op, attributes in (
            ("ArgMax", {}),
            ("ArgMin", {"axis": -1, "keepdims": 0, "select_last_index": 1}),
        )
    ],
    "that of a row": [_node("Hardmax", None, {"x": noise(5)})],
    "an odd `p`": [_node("GlobalLpPool", p=1)],
    "which it renames": [_loop()],
    "omitted last input": [
        _node("Clip", {"low": np.float32(0)}, order=["x", "low", ""]),
        _node("Conv", {"w": noise(4, 3, 2, 2)}, order=["x", "w", ""], dynamic=False),
    ],
    "may leave a remainder": [_node("Split", outputs=["a", "b", "c"], axis=3, num_outputs=3)],
    "may start in the padding": [
        _node(op, kernel_shape=[2, 3], strides=[2, 2], pads=[1, 1, 1, 1], ceil_mode=1, **more)
        for op, more in (
            ("MaxPool", {}),
            ("AveragePool", {}),
            ("AveragePool", {"count_include_pad": 1}),
        )
    ],
    "computed weights": [_node("Conv", None, {"x": X, "w": noise(4, 3, 2, 3)}, dynamic=False)],
    "Pow of integers": [
        _node("Pow", {"n": 3}),
        _node("Pow", {"n": 3}, {"x": np.int32([-7, 1001])}, outputs={"y": np.int32}),
    ],
    "an ellipsis": [
        _node("Einsum", None, {"x": X, "z": X}, equation="...ab,...cb->...ac", dynamic=False)
    ],
    "that broadcasts": [
        _node("Einsum", None, {"x": X, "z": X[:1, :, :1]}, equation="bchw,bchv->bwv", dynamic=False)
    ],
    "now a Cast": [_node("CastLike", {"like": np.int32(0)}, outputs={"y": np.int32})],
    "an ArgMax and an Equal": [_node("Hardmax", axis=1)],
}
CASES = {
    f"{reason} {index}": (reason, *case)
    for reason, cases in MENDED.items()
    for index, case in enumerate(cases)
}
