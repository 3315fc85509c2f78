"""What each policy takes, and the reason that it gives."""

import json

import numpy as np
import pytest
from onnx.helper import make_node

import onnx_patch
from tests.onnx_patch.helpers import one_node, only_entry
from tests.support.onnx_models import make_model, noise, op_types

X = {"x": noise(1, 16, 33, 32)}
GRID = X | {"grid": noise(1, 8, 8, 2)}
VOLUME = {"x": noise(1, 2, 3, 4, 5), "grid": noise(1, 2, 2, 2, 3)}


def resize(factors=(1, 1, 2, 2), feeds=X, mode="linear", **attributes):
    constants = {"scales": np.array(factors, np.float32)}
    outputs = {"y": feeds["x"].dtype}
    return one_node(
        "Resize",
        feeds,
        constants,
        order=["x", "", "scales"],
        outputs=outputs,
        mode=mode,
        **attributes,
    )


def pad(amount=1, **attributes):
    return one_node("Pad", X, {"pads": [0, 0, amount, 1, 0, 0, 1, 1]}, **attributes)


FAULTY = {
    "antialias": resize(antialias=1),
    "half_pixel_symmetric": resize(coordinate_transformation_mode="half_pixel_symmetric"),
    "`axes` of a Resize": resize((2, 2), axes=[2, 3]),
    "the last two": resize((1, 2, 2, 1), mode="cubic"),
    "fractional extent": resize((1, 1, 1.5, 1.5)),
    "may misread a nearest Resize of opset 10": one_node(
        "Resize", X, {"s": np.float32([1, 1, 2, 0.5])}, opset=10
    ),
    "scales that give a fractional": resize((1, 1, 1, 1.3), {"x": noise(1, 1, 2, 90)}),
    "only in float32": resize((1, 1, 1, 14 / 6), {"x": noise(1, 1, 2, 6)}),
    "wrap": pad(mode="wrap"),
    "negative pads": pad(-1),
    "as `nearest`": one_node("GridSample", GRID, opset=20, mode="linear"),
    "bicubic samples with padding": one_node(
        "GridSample", GRID, opset=16, mode="bicubic", padding_mode="border"
    ),
    "5-D": one_node("GridSample", VOLUME, opset=20),
    "no grid_sampler": one_node("grid_sampler", GRID, domain="mmdeploy"),
}


@pytest.mark.parametrize("plugins", ["required", "auto", "all"])
@pytest.mark.parametrize("reason", FAULTY)
def test_every_policy_takes_what_tensorrt_gets_wrong(reason, plugins):
    entry = only_entry(FAULTY[reason], plugins)
    assert entry.replaced
    assert reason in entry.reason


@pytest.mark.parametrize("reason", FAULTY)
def test_lowering_for_tensorrt_leaves_no_fault(reason):
    lowered = onnx_patch.lower(FAULTY[reason], target="tensorrt")
    assert not any(e.replaced for e in onnx_patch.patch(lowered, "required").report.entries)


@pytest.mark.parametrize(
    ("model", "taken", "reason"),
    [
        (resize(), True, "faster"),
        (resize(dynamic=True), True, "faster"),
        (resize(mode="nearest"), False, "nearest"),
        (resize(feeds={"x": noise(1, 1, 4, 4)}), False, "too small"),
        (resize((1, 1, 2), {"x": noise(1, 2, 3)}), False, "4-D"),
        (pad(mode="reflect"), True, "faster"),
        (pad(), False, "fuses constant padding"),
        (one_node("GridSample", X | {"grid": noise(1, 256, 256, 2)}, opset=16), True, "faster"),
        (one_node("GridSample", GRID, opset=16), False, "1024 samples are too few"),
        (
            one_node(
                "Resize",
                X | {"s": np.array([1, 16, 99, 99])},
                order=["x", "", "", "s"],
                mode="linear",
            ),
            False,
            "not from shapes",
        ),
        (
            one_node(
                "Resize", {}, X | {"s": [1, 16, 99, 99]}, order=["x", "", "", "s"], mode="linear"
            ),
            False,
            "constant",
        ),
    ],
)
def test_auto_chooses_where_tensorrt_is_right(model, taken, reason):
    entry = only_entry(model)
    assert entry.replaced == taken
    assert reason in entry.reason
    assert only_entry(model, "all").replaced
    assert only_entry(model, "required").reason == "TensorRT computes it rightly"


@pytest.mark.parametrize("join", ["Mul", "Add", "Concat"])
@pytest.mark.parametrize("follows_the_image", [False, True])
def test_a_table_of_positions_is_resized_by_a_plugin_only_if_its_size_varies(
    join, follows_the_image
):
    nodes = [
        make_node("Tanh", ["weight"], ["table"]),
        make_node("Shape", ["x"], ["size"]),
        make_node("Resize", ["table", "", "", "size"], ["positions"], mode="cubic"),
        make_node(join, ["x", "positions"], ["y"], **{"axis": 1} if join == "Concat" else {}),
    ]
    shape = [1, 16, "height" if follows_the_image else 64, 64]
    patched = onnx_patch.patch(make_model(nodes, {"x": shape}, constants={"weight": X["x"]}))
    assert ("Resize" not in op_types(patched.model)) == follows_the_image
    assert follows_the_image or all("constant" in e.reason for e in patched.report.entries)


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (resize(feeds={"x": np.zeros((1, 1, 4, 4), np.int8)}), "int8"),
        (resize(feeds={"x": np.zeros((1, 1, 4, 4))}), "float64"),
        (resize([1] * 8 + [2], {"x": noise(*[1] * 9)}), "8 dimensions"),
        (one_node("GridSample", {"x": noise(1, 1, 4), "grid": noise(1, 2, 1)}, opset=20), "3-D"),
        (pad(2**31), "32 bits"),
    ],
)
def test_what_no_plugin_takes_is_kept(model, reason):
    entry = only_entry(model, "all")
    assert (entry.replaced, entry.plugin) == (False, None)
    assert reason in entry.reason


@pytest.mark.parametrize("name", ["subject", "resize"])
def test_keep_names_a_node_or_a_rule(name):
    result = onnx_patch.patch(resize(antialias=1), "all", keep=[name])
    assert op_types(result.model) == ["Resize"]
    warning = "beware: TensorRT 8.6 silently misreads `antialias`"
    assert result.report.entries[0].reason == f"asked to keep '{name}'; {warning}"


def test_report_is_in_graph_order_and_is_json():
    nodes = [
        make_node("GridSample", ["padded", "grid"], ["y"], name="warp"),
        make_node("Pad", ["x", "pads"], ["padded"], name="border"),
    ]
    feeds = X | {"grid": noise(1, 256, 256, 2)}
    report = onnx_patch.patch(make_model(nodes, feeds, constants={"pads": [0, 0, 1, 1] * 2})).report
    summary = json.loads(json.dumps(report.to_dict()))
    assert (summary["replaced"], summary["kept"]) == (1, 1)
    assert [(e["node"], e["rule"], e["plugin"], e["outputs"]) for e in summary["entries"]] == [
        ("border", "pad", None, ["padded"]),
        ("warp", "grid_sample", "GraftGridSample", ["y"]),
    ]


def test_unknown_options_are_refused():
    with pytest.raises(onnx_patch.ModelError, match="plugins must be one of"):
        onnx_patch.patch(pad(), "some")
    with pytest.raises(onnx_patch.ModelError, match="target must be one of"):
        onnx_patch.lower(pad(), target="tvm")
    with pytest.raises(onnx_patch.ModelError, match="fp16 or bf16"):
        onnx_patch.convert_precision(pad(), "int8")
    with pytest.raises(TypeError, match="ModelProto"):
        onnx_patch.patch("model.onnx")


@pytest.mark.parametrize(
    ("opset", "inputs", "attributes", "fault"),
    [
        (10, ["x", "s"], {}, "may misread a nearest Resize of opset 10"),
        (
            18,
            ["x", "", "s"],
            {"mode": "linear", "antialias": 1},
            "8.6 silently misreads `antialias`",
        ),
    ],
)
def test_a_resize_of_unknown_rank_is_kept_with_its_warning(opset, inputs, attributes, fault):
    node = make_node("Resize", inputs, ["y"], **attributes)
    entry = only_entry(make_model([node], {"x": None, "s": None}, opset=opset))
    assert not entry.replaced
    assert f"unknown; beware: TensorRT {fault}" in entry.reason


@pytest.mark.parametrize("outputs", [["y"], ["y", "large"]])
def test_no_float_plugin_goes_where_only_quantised_layers_read(outputs):
    nodes = [
        make_node("Resize", ["x", "", "scales"], ["large"], mode="linear"),
        make_node("Concat", ["large", "large"], ["both"], axis=0),
        make_node("QuantizeLinear", ["both", "step", "zero"], ["bytes"]),
        make_node("DequantizeLinear", ["bytes", "step", "zero"], ["y"]),
    ]
    constants = {"scales": np.float32([1, 1, 2, 2]), "step": np.float32(0.1), "zero": np.int8(0)}
    entry = only_entry(make_model(nodes, {"x": [1, 8, 64, 64]}, outputs, constants))
    assert entry.replaced == ("large" in outputs)
    assert entry.replaced or "quantised at once" in entry.reason
