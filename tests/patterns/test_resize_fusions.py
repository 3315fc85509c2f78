import numpy as np
import pytest
from onnx import TensorProto
from onnx.helper import make_node

import onnx_patch
import trtgraft
from tests.patterns.checks import export, patched, plugins, refusal, spanning
from tests.support.onnx_models import attributes_of, make_model, noise, op_types

LABELS = {"y": np.int64}
CONSTANTS = {
    "double": np.float32([1, 1, 2, 2]),
    "same": np.float32([1, 1, 1, 1]),
    "fraction": np.float32([1, 1, 2.1, 2.1]),
    "quadruple": np.float32([1, 1, 4, 4]),
    "double_nhwc": np.float32([1, 2, 2, 1]),
}


def resize(x, y, scales="double", mode="linear", **attributes):
    return make_node("Resize", [x, "", scales], [y], mode=mode, **attributes)


def check(nodes, feeds, outputs=("y",), opset=19, **options):
    return patched(make_model(nodes, feeds, outputs, CONSTANTS, opset), feeds, **options)


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize("operands", [["up", "skip"], ["skip", "up"]])
def test_add(mode, operands):
    nodes = [resize("x", "up", mode=mode), make_node("Add", operands, ["y"])]
    result = check(nodes, {"x": noise(2, 3, 4, 5), "skip": noise(2, 3, 8, 10)}, plugins="all")
    assert op_types(result.model) == ["GraftResize"]


@pytest.mark.parametrize(
    ("operands", "outputs", "shape", "reason"),
    [
        (["up", "skip"], ["y"], (1, 3, 1, 1), "one shape"),
        (["up", "skip"], ["y"], (2, 3, 8, 10), "one shape"),
        (["up", "skip"], ["y", "up"], (1, 3, 8, 10), "elsewhere"),
        (["up", "up"], ["y"], (1,), "elsewhere"),
    ],
)
def test_add_is_kept(operands, outputs, shape, reason):
    nodes = [resize("x", "up"), make_node("Add", operands, ["y"])]
    result = check(nodes, {"x": noise(1, 3, 4, 5), "skip": noise(*shape)}, outputs)
    assert reason in refusal(result, "resize_add")


def test_a_second_add_is_not_mistaken_for_the_first():
    nodes = [
        resize("x", "up"),
        make_node("Add", ["up", "skip"], ["sum"]),
        make_node("Add", ["sum", "skip"], ["y"]),
    ]
    result = check(nodes, {"x": noise(1, 3, 4, 5), "skip": noise(1, 3, 8, 10)}, plugins="all")
    assert op_types(result.model) == ["GraftResize", "Add"]


@pytest.mark.parametrize("keepdims", [0, 1])
@pytest.mark.parametrize("last", [0, 1])
@pytest.mark.parametrize("axis", [1, -1])
def test_argmax_breaks_ties_as_onnx_does(keepdims, last, axis):
    nodes = [
        resize("x", "up", "double" if axis == 1 else "double_nhwc"),
        make_node("ArgMax", ["up"], ["y"], axis=axis, keepdims=keepdims, select_last_index=last),
    ]
    result = check(nodes, {"x": noise(2, 5, 4, 6).round()}, LABELS)
    assert plugins(result) == {"GraftResizeArgMax": 1}


BETWEEN = {
    "softmax": (make_node("Softmax", ["up"], ["scores"], axis=1), True),
    "log softmax": (make_node("LogSoftmax", ["up"], ["scores"], axis=-3), True),
    "widening": (make_node("Cast", ["up"], ["scores"], to=TensorProto.DOUBLE), True),
    "same size": (resize("up", "scores", "same"), True),
    "softmax along rows": (make_node("Softmax", ["up"], ["scores"]), False),
    "narrowing": (make_node("Cast", ["up"], ["scores"], to=TensorProto.INT32), False),
    "relu": (make_node("Relu", ["up"], ["scores"]), False),
}


@pytest.mark.parametrize("between", BETWEEN)
def test_argmax_passes_only_what_keeps_the_order(between):
    node, passes = BETWEEN[between]
    nodes = [resize("x", "up"), node, make_node("ArgMax", ["scores"], ["y"], axis=1)]
    result = check(nodes, {"x": noise(1, 3, 5, 6)}, LABELS)
    assert (op_types(result.model) == ["GraftResizeArgMax", "Cast"]) == passes
    assert ("GraftResizeArgMax" in plugins(result)) == passes


def test_argmax_takes_only_the_last_of_two_real_resizes():
    nodes = [
        resize("x", "up"),
        resize("up", "scores", "fraction"),
        make_node("ArgMax", ["scores"], ["y"], axis=1),
    ]
    result = check(nodes, {"x": noise(1, 3, 5, 6)}, LABELS, plugins="all")
    assert plugins(result) == {"GraftResize": 1, "GraftResizeArgMax": 1}


@pytest.mark.parametrize(
    ("axis", "outputs", "reason"),
    [(2, LABELS, "channels"), (3, LABELS, "channels"), (1, LABELS | {"up": "f4"}, "elsewhere")],
)
def test_argmax_is_kept(axis, outputs, reason):
    nodes = [resize("x", "up"), make_node("ArgMax", ["up"], ["y"], axis=axis)]
    assert reason in refusal(check(nodes, {"x": noise(1, 3, 5, 6)}, outputs), "resize_argmax")


def pyramid():
    return {"a": noise(2, 3, 8, 12), "b": noise(2, 5, 4, 6), "c": noise(2, 1, 2, 3)}


@pytest.mark.parametrize("order", [["a", "b2", "c4"], ["c4", "a", "b2", "c4"], ["b2", "c4"]])
@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_concat(order, mode):
    nodes = [
        resize("b", "b2", mode=mode),
        resize("c", "c4", "quadruple", mode),
        make_node("Concat", order, ["y"], axis=1),
    ]
    assert op_types(check(nodes, pyramid(), plugins="all").model) == ["GraftResizeConcat"]


@pytest.mark.parametrize(
    "odd",
    [
        {"mode": "cubic"},
        {"coordinate_transformation_mode": "align_corners"},
        {"scales": "fraction"},
        {"antialias": 1},
    ],
)
def test_concat_leaves_out_a_resize_that_differs(odd):
    nodes = [
        resize("c", "c4", "quadruple"),
        resize("b", "b2", **odd),
        make_node("Concat", ["c4", "b2"], ["y"], axis=1),
    ]
    assert op_types(check(nodes, pyramid(), plugins="all").model) == [
        "GraftResize",
        "GraftResizeConcat",
    ]


def test_concat_keeps_pytorchs_nearest_ties():
    torch = pytest.importorskip("torch")
    settings = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    settings |= {"axes": [2, 3], "sizes": [1, 82], "nearest_ties": "pytorch"}
    nodes = [
        make_node("GraftResize", ["x"], ["up"], domain=onnx_patch.PLUGIN_DOMAIN, **settings),
        make_node("Concat", ["up", "up"], ["y"], axis=1),
    ]
    feeds = {"x": noise(1, 1, 1, 2)}
    result = onnx_patch.patch(make_model(nodes, feeds), "all")
    assert op_types(result.model) == ["GraftResizeConcat"]
    with trtgraft.Session(result.model, device="cpu") as session:
        actual = session.run(feeds)["y"]
    expected = torch.nn.functional.interpolate(torch.from_numpy(feeds["x"]), (1, 82))
    np.testing.assert_array_equal(actual[:, :1], expected)


def test_concat_of_sizes_that_may_not_fit_is_kept():
    nodes = [resize("b", "b2"), make_node("Concat", ["a", "b2"], ["y"], axis=1)]
    shapes = {"a": (2, 3, "h", "w"), "b": (2, 5, "y", "x"), "c": (2, 1, 2, 3)}
    result = patched(make_model(nodes, shapes, constants=CONSTANTS), pyramid())
    assert "one size" in refusal(result, "resize_concat")


def test_concat_with_dynamic_scaled_sizes():
    nodes = [resize("b", "b2"), resize("d", "d2"), make_node("Concat", ["b2", "d2"], ["y"], axis=1)]
    model = make_model(nodes, dict.fromkeys("bd", (1, 2, "h", "w")), constants=CONSTANTS)
    cases = [{"b": noise(1, 2, h, 5), "d": noise(1, 2, h, 5, seed=1)} for h in (3, 8)]
    result = patched(model, cases, plugins="all", profile=spanning(cases))
    assert plugins(result) == {"GraftResizeConcat": 1}


@pytest.mark.parametrize("dynamo", [False, True], ids=["torchscript", "dynamo"])
def test_an_exported_head_with_dynamic_shapes(dynamo):
    torch = pytest.importorskip("torch")

    def head(image):
        def like(x, other):
            return torch.nn.functional.interpolate(x, size=other.shape[2:], mode="bilinear")

        fine = torch.nn.functional.avg_pool2d(image, 2)
        coarse = torch.nn.functional.max_pool2d(fine, 2)
        scores = torch.cat([like(-coarse, fine), (fine + like(coarse, fine)).tanh()], 1)
        return like(scores, image).softmax(1).argmax(1)

    cases = [{"image": noise(2, 3, 16, 24)}, {"image": noise(1, 3, 21, 13)}]
    model = export(head, cases[0], dynamo=dynamo, dynamic={0: "n", 2: "h", 3: "w"})
    result = patched(model, cases, plugins="all")
    assert plugins(result) == {"GraftResize": 1, "GraftResizeConcat": 1, "GraftResizeArgMax": 1}
    assert attributes_of(result.model, "GraftResize")["optional_inputs"] == "size,addend"
    assert plugins(onnx_patch.patch(model, "all", fuse=False)) == {"GraftResize": 3}


def transposed(back=(0, 2, 3, 1), **attributes):
    return [
        make_node("Transpose", ["x"], ["first"], perm=[0, 3, 1, 2]),
        resize("first", "up", **attributes),
        make_node("Transpose", ["up"], ["y"], perm=back),
    ]


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_transposes_around_a_resize_are_absorbed(mode):
    model = check(transposed(mode=mode), {"x": noise(2, 4, 5, 3)}).model
    assert op_types(model) == ["GraftResize"]
    assert attributes_of(model, "GraftResize")["axes"] == [1, 2]


def test_transposes_with_sizes_from_shapes_as_tf2onnx_writes_them():
    nodes = [
        make_node("Transpose", ["x"], ["first"], perm=[0, 3, 1, 2]),
        make_node("Shape", ["first"], ["shape"]),
        make_node("Slice", ["shape", "zero", "two"], ["lead"]),
        make_node("Concat", ["lead", "extents"], ["sizes"], axis=0),
        make_node("Resize", ["first", "", "", "sizes"], ["up"], mode="linear"),
        make_node("Transpose", ["up"], ["y"], perm=[0, 2, 3, 1]),
    ]
    constants = {"zero": [0], "two": [2], "extents": [9, 7]}
    model = make_model(nodes, {"x": ("n", "h", "w", 3)}, constants=constants, opset=15)
    assert op_types(patched(model, {"x": noise(2, 4, 5, 3)}).model) == ["GraftResize"]


def test_transposes_that_do_not_cancel_stay():
    result = check(transposed(back=(0, 3, 2, 1)), {"x": noise(2, 4, 5, 3)}, plugins="all")
    assert op_types(result.model) == ["Transpose", "GraftResize", "Transpose"]


@pytest.mark.parametrize(
    "nodes",
    [
        [
            make_node("Resize", ["x", "double"], ["up"], mode="linear"),
            make_node("Add", ["up", "skip"], ["y"]),
        ],
        [
            make_node("Transpose", ["x"], ["planes"], perm=[0, 3, 1, 2]),
            make_node("Resize", ["planes", "double"], ["up"], mode="linear"),
            make_node("Transpose", ["up"], ["y"], perm=[0, 2, 3, 1]),
        ],
    ],
    ids=["added", "transposed"],
)
def test_an_absorbed_old_resize_still_reports_its_coordinates(nodes):
    feeds = {"x": noise(1, 3, 4, 5), "skip": noise(1, 3, 8, 10)}
    result = check(nodes, feeds, opset=10, plugins="all")
    (entry,) = result.report.entries
    assert entry.replaced
    assert entry.reason.count("opset 10 means asymmetric coordinates") == 1


@pytest.mark.parametrize(
    ("join", "mode", "side", "skipped", "reason"),
    [
        ("Concat", "nearest", 512, 8, None),
        ("Concat", "nearest", 256, 8, "too small"),
        ("Concat", "nearest", 512, 9, "copy more"),
        ("Add", "nearest", 64, 8, "only by writing into a Concat"),
        ("Add", "linear", 64, 8, None),
        ("Add", "linear", 16, 8, "too small"),
    ],
)
def test_auto_joins_a_resize_only_where_that_gains(join, mode, side, skipped, reason):
    axis = {"axis": 1} if join == "Concat" else {}
    nodes = [resize("x", "up", mode=mode), make_node(join, ["up", "skip"], ["y"], **axis)]
    feeds = {"x": noise(1, 8, side, side), "skip": noise(1, skipped, 2 * side, 2 * side)}
    result = check(nodes, feeds, plugins="auto")
    assert (join in op_types(result.model)) == (reason is not None)
    assert reason is None or reason in refusal(result, f"resize_{join.lower()}")
