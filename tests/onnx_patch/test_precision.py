"""Half precision that stays right."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto
from onnx.helper import make_node
from onnx.reference import ReferenceEvaluator

import onnx_patch
from onnx_patch.catalogue import import_graph
from tests.onnx_patch.helpers import assert_close, one_node, patch_all, run_lowered
from tests.onnx_patch.test_models import branching
from tests.support.onnx_models import make_model, noise, run_onnxruntime

WIDTH = 3000
POSITION_NODES = {"columns", "to_real", "moved", "scaled", "centred", "to_last", "grid"}


def node(op, inputs, name, **attributes):
    return make_node(op, inputs, [name], name=name, **attributes)


def wide_warp(dtype=np.float32):
    """Shifts a row of 3000 pixels by a predicted flow of about one pixel."""
    element = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    nodes = [
        node("Conv", ["x", "w", "b"], "flow"),
        node("Range", ["first", "count", "step"], "indices"),
        node("Cast", ["indices"], "to_real", to=element),
        node("Unsqueeze", ["to_real", "leading"], "columns"),
        node("Add", ["columns", "flow"], "moved"),
        node("Div", ["moved", "half_width"], "scaled"),
        node("Sub", ["scaled", "one"], "centred"),
        node("Transpose", ["centred"], "to_last", perm=[0, 2, 3, 1]),
        node("Pad", ["to_last", "pads"], "grid"),
        node("GridSample", ["x", "grid"], "warped"),
        node("Relu", ["warped"], "y"),
    ]
    reals = {"w": np.zeros((1, 1, 1, 1)), "b": [1.25], "half_width": WIDTH / 2, "one": 1}
    constants = {name: np.asarray(values, dtype) for name, values in reals.items()}
    constants |= {
        "first": 0,
        "count": WIDTH,
        "step": 1,
        "leading": [0, 1, 2],
        "pads": [0] * 7 + [1],
    }
    feeds = {"x": noise(1, 1, 1, WIDTH).astype(np.float16).astype(dtype)}
    return make_model(nodes, feeds, {"y": dtype}, constants, opset=17), feeds


def types_of(model):
    return {t.name: str(t.dtype) for n in import_graph(model).nodes() for t in n.outputs}


def run_in_stated_types(model, feeds):
    """ONNX Runtime would compute half-precision nodes in float32, and hide any rounding."""
    return ReferenceEvaluator(onnx_patch.lower(model)).run(None, feeds)


def test_position_nodes_stop_at_the_network():
    model, _ = wide_warp()
    assert onnx_patch.position_nodes(model) == POSITION_NODES | {"warped"}
    patched = onnx_patch.patch(model, "all", keep=["pad"]).model
    assert onnx_patch.position_nodes(patched) == POSITION_NODES - {
        "columns",
        "to_real",
    }


@pytest.mark.parametrize("plugins", ["all", "required"])
def test_wide_grids_stay_float32(plugins):
    model, feeds = wide_warp()
    half = onnx_patch.convert_precision(onnx_patch.patch(model, plugins).model, "fp16")
    types = types_of(half)
    assert (types["flow"], types["moved"], types["grid"]) == ("float16", "float32", "float32")
    assert types["warped"] == ("float16" if plugins == "all" else "float32")
    assert (half.graph.input, half.graph.output) == (model.graph.input, model.graph.output)
    assert_close(run_in_stated_types(half, feeds), run_onnxruntime(model, feeds), 5e-3)


def test_patch_widens_the_grid_of_a_half_precision_file():
    model, feeds = wide_warp(np.float16)
    expected = run_onnxruntime(*wide_warp())
    patched = onnx_patch.patch(model).model
    assert onnx_patch.patch(patched).model == patched
    assert_close(run_in_stated_types(patched, feeds), expected, 5e-3)
    assert np.abs(run_in_stated_types(model, feeds)[0] - expected[0]).max() > 0.5


def test_patch_reads_the_grid_from_before_its_cast():
    nodes = [
        node("Cast", ["exact"], "grid", to=TensorProto.FLOAT16),
        node("GridSample", ["x", "grid"], "y"),
    ]
    feeds = {"x": noise(1, 1, 4, 4).astype(np.float16), "exact": noise(1, 2, 2, 2)}
    (plugin,) = patch_all(make_model(nodes, feeds, {"y": np.float16})).graph.node
    assert plugin.input == ["x", "exact"]


def test_decomposed_normalisation_does_not_overflow():
    nodes = [
        node("Mul", ["x", "gain"], "large"),
        node("Pow", ["large", "two"], "square"),
        node("ReduceMean", ["square"], "variance", axes=[-1]),
        node("Add", ["variance", "epsilon"], "safe"),
        node("Sqrt", ["safe"], "root"),
        node("Div", ["large", "root"], "y"),
    ]
    feeds = {"x": noise(2, 8)}
    constants = {"gain": np.float32(900), "two": np.float32(2), "epsilon": np.float32(1e-3)}
    model = make_model(nodes, feeds, constants=constants, opset=17)
    half = onnx_patch.convert_precision(model, "fp16")
    assert types_of(half)["large"] == "float16"
    assert_close(run_in_stated_types(half, feeds), run_onnxruntime(model, feeds), 5e-3)


@pytest.mark.parametrize(
    ("precision", "constant", "expected"),
    [("fp16", 1e6, "float32"), ("fp16", 1e-9, "float32"), ("bf16", 1e6, "bfloat16")],
)
def test_constants_that_do_not_fit(precision, constant, expected):
    nodes = [node("Mul", ["x", "c"], "product"), node("Sqrt", ["product"], "y")]
    model = make_model(nodes, {"x": [2]}, constants={"c": np.float32(constant)})
    assert types_of(onnx_patch.convert_precision(model, precision))["product"] == expected


def test_carriers_and_scales_stay_float32():
    feeds = {"x": noise(1, 2, 4, 4), "scales": np.float32([1, 1, 1.5, 2])}
    model = one_node("Resize", feeds, order=["x", "", "scales"], mode="linear")
    half = onnx_patch.convert_precision(patch_all(model), "fp16")
    (plugin,) = (n for n in import_graph(half).nodes() if n.is_plugin)
    assert [str(tensor.dtype) for tensor in plugin.inputs] == ["float16", "float32", "float32"]
    assert_close(run_lowered(half, feeds), run_onnxruntime(model, feeds), 5e-3)


def test_subgraphs_are_converted_inside():
    model, feeds = branching(), {"x": noise(1, 2, 4, 5), "flag": np.array(True)}
    half = onnx_patch.convert_precision(model, "fp16")
    assert [str(n.inputs[0].dtype) for n in import_graph(half).nodes() if n.op == "Pad"] == [
        "float16"
    ] * 2
    assert_close(run_onnxruntime(half, feeds), run_onnxruntime(model, feeds), 2e-3)


@pytest.mark.parametrize(
    ("nodes", "x"),
    [
        pytest.param(
            [node("ReduceSum", ["x"], "sum"), node("Div", ["sum", "count"], "y")],
            np.full(100, 1000),
            id="of a sum",
        ),
        pytest.param(
            [
                node("Exp", ["x"], "power"),
                node("ReduceSum", ["power"], "sum"),
                node("Add", ["sum", "count"], "guarded"),
                node("Div", ["power", "guarded"], "y"),
            ],
            [12, 11],
            id="of powers",
        ),
        pytest.param(
            [
                node("Size", ["x"], "size"),
                node("Cast", ["size"], "real", to=TensorProto.FLOAT),
                node("Div", ["x", "real"], "y"),
            ],
            np.full(70_000, 1000),
            id="by a run-time count",
        ),
        pytest.param(
            [
                node("ReduceL2", ["x"], "norm"),
                node("Clip", ["norm", "epsilon"], "guarded"),
                node("Shape", ["x"], "shape"),
                node("Expand", ["guarded", "shape"], "spread"),
                node("Div", ["x", "spread"], "y"),
            ],
            [0, 0],
            id="by a guarded norm",
        ),
    ],
)
def test_divisions_with_operands_that_do_not_fit(nodes, x):
    constants = {"count": np.float32(100), "epsilon": np.float32(1e-12)}
    model, feeds = make_model(nodes, {"x": ["n"]}, constants=constants), {"x": np.float32(x)}
    half = onnx_patch.convert_precision(model, "fp16")
    assert_close(run_in_stated_types(half, feeds), run_onnxruntime(model, feeds), 1e-3)


def test_cast_like_an_integer_reads_the_whole_value():
    nodes, feeds = [node("CastLike", ["x", "like"], "y")], {"x": np.float32([4097, 3001])}
    model = make_model(nodes, feeds, {"y": np.int64}, {"like": np.int64(0)})
    (actual,) = run_in_stated_types(onnx_patch.convert_precision(model, "fp16"), feeds)
    assert actual.tolist() == [4097, 3001]


PEAK = np.eye(1, 300 * 300, 80_123, dtype=np.float32)
INDEX = [
    node("ArgMax", ["x"], "index", axis=1),
    node("Cast", ["index"], "real", to=TensorProto.FLOAT),
]
MASKED_ROW = np.float32([[1, 1, 1], [0, 1, 0]])
BEYOND_HALF = {
    "the row of a peak": (
        [*INDEX, node("Div", ["real", "width"], "row"), node("Floor", ["row"], "y")],
        PEAK,
    ),
    "the column of a peak": ([*INDEX, node("Mod", ["real", "width"], "y", fmod=1)], PEAK),
    "scales": (
        [
            node("Concat", ["ones", "x"], "scales", axis=0),
            node("Resize", ["image", "", "scales"], "y"),
        ],
        [1, 1.3],
    ),
    "a region": (
        [
            node("Abs", ["x"], "roi"),
            node(
                "Resize",
                ["image", "roi", "", "sizes"],
                "y",
                mode="linear",
                coordinate_transformation_mode="tf_crop_and_resize",
            ),
        ],
        [0, 0, 0, 0.66666, 1, 1, 1, 0.95],
    ),
    "an inverse sigmoid": (
        [
            node("Div", ["width", "x"], "odds"),
            node("Log", ["odds"], "logit"),
            node("Floor", ["logit"], "class"),
            node("OneHot", ["class", "depth", "off_on"], "y"),
        ],
        [0.001],
    ),
    "a limit": (
        [node("Add", ["x", "one"], "limit"), node("Range", ["one", "limit", "one"], "y")],
        3000,
    ),
    "a class": (
        [node("Abs", ["x"], "class"), node("OneHot", ["class", "depth", "off_on"], "y")],
        [3001],
    ),
    "a mask of a whole row": (
        [
            node("Mul", ["x", "lowest"], "mask"),
            node("Add", ["x", "mask"], "scores"),
            node("Softmax", ["scores"], "y"),
        ],
        MASKED_ROW,
    ),
    "a square": (
        [
            node("Mul", ["x", "x"], "square"),
            node("ReduceMean", ["square"], "variance"),
            node("Sqrt", ["variance"], "y"),
        ],
        [500, -700],
    ),
    "a guarded root": (
        [
            node("Add", ["x", "tiny"], "guarded"),
            node("Sqrt", ["guarded"], "root"),
            node("Div", ["x", "root"], "y"),
        ],
        [0, 4],
    ),
}


@pytest.mark.parametrize("plugins", ["required", "all"])
@pytest.mark.parametrize("case", BEYOND_HALF)
def test_values_that_half_precision_cannot_hold(case, plugins):
    nodes, x = BEYOND_HALF[case]
    reals = {"width": 300, "one": 1, "ones": [1, 1], "depth": 4001, "off_on": [0, 1]}
    reals |= {"lowest": -3e38, "tiny": 1e-20, "image": noise(1, 1, 2, 1000)}
    constants = {name: np.float32(values) for name, values in reals.items()}
    feeds = {"x": np.asarray(x, np.float32)}
    model = make_model(nodes, feeds, constants=constants | {"sizes": [1, 1, 2, 50]}, opset=17)
    half = onnx_patch.convert_precision(onnx_patch.patch(model, plugins).model, "fp16")
    assert_close(run_in_stated_types(half, feeds), run_onnxruntime(model, feeds), 5e-3)


def test_a_result_whose_type_is_not_its_inputs_keeps_it():
    model = make_model([node("Bernoulli", ["x"], "y")], {"x": [4]})
    model.graph.output[0].CopyFrom(onnx.helper.make_tensor_value_info("y", TensorProto.FLOAT, [4]))
    onnx.checker.check_model(onnx_patch.convert_precision(model, "fp16"), full_check=True)
