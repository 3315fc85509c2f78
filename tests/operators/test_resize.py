"""Resize's definition, on the CPU path, against ONNX Runtime and ONNX's reference."""

import itertools

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

from tests.support.node_cases import node_cases
from tests.support.onnx_models import attributes_of, make_model, noise, run_onnxruntime
from trtgraft import ops
from trtgraft.errors import InputError
from trtgraft.ops._call import call

TRANSFORMS = [
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
]
ROUNDINGS = ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]


def model_of(x, *, sizes=None, scales=None, roi=None, opset=19, **attributes):
    given = {"roi": (roi, "f4"), "scales": (scales, "f4"), "sizes": (sizes, "i8")}
    constants = {k: np.array(v, dtype) for k, (v, dtype) in given.items() if v is not None}
    inputs = ["x", *(name if name in constants else "" for name in given)]
    node = onnx.helper.make_node("Resize", inputs, ["y"], **attributes)
    return make_model([node], {"x": x}, {"y": x.dtype}, constants, opset)


def reference(x, **arguments):
    return ReferenceEvaluator(model_of(x, **arguments)).run(None, {"x": x})[0]


def onnxruntime(x, **arguments):
    return run_onnxruntime(model_of(x, **arguments), {"x": x})[0]


def carrier(*values):
    return np.empty((0, *values), np.float32)


def test_onnx_node_tests():
    cases = [case for case in node_cases() if case.op_type == "Resize"]
    assert len(cases) > 30
    for case in cases:
        x, *_ = case.feeds.values()
        names = zip(("roi", "scales", "sizes"), case.model.graph.node[0].input[1:], strict=False)
        inputs = {argument: case.feeds[name].tolist() for argument, name in names if name}
        y = ops.resize(x, **inputs, **attributes_of(case.model, "Resize"))
        case.check(dict.fromkeys(case.expected, y))


@pytest.mark.parametrize("mode", ["linear", "cubic"])
@pytest.mark.parametrize("transform", [*TRANSFORMS, "tf_crop_and_resize"])
def test_random_cases_match_the_reference(mode, transform):
    rng = np.random.default_rng(len(mode + transform))
    for _ in range(25):
        rank = rng.integers(1, 6)
        axes = rng.permutation(rank)[: rng.integers(1, 4)].tolist()
        shape = rng.integers(1, 8, rank)
        if transform == "half_pixel_symmetric":
            # The middle of an odd axis lands a rounding error away from a pixel, and there the
            # reference shifts its window by one.
            shape += shape % 2
        x = rng.standard_normal(shape)
        arguments = {
            "axes": axes,
            "mode": mode,
            "coordinate_transformation_mode": transform,
            "antialias": int(rng.integers(2)),
            "exclude_outside": int(rng.integers(2)),
            "cubic_coeff_a": float(rng.choice([-0.75, -0.5])),
            "extrapolation_value": 7.0,
        }
        if rng.integers(2):
            arguments["scales"] = (rng.integers(2, 28, len(axes)) / 8).tolist()
        else:
            arguments["sizes"] = rng.integers(1, 14, len(axes)).tolist()
            arguments["keep_aspect_ratio_policy"] = rng.choice(["stretch", "not_larger"])
        if transform == "tf_crop_and_resize":
            arguments["roi"] = (rng.integers(-2, 19, 2 * len(axes)) / 16).tolist()
        expected = reference(x, **arguments)
        for dtype, tolerance in ((np.float64, 2e-6), (np.float32, 1e-5)):
            y = ops.resize(x.astype(dtype), **arguments)
            np.testing.assert_allclose(y, expected, atol=tolerance * 7, err_msg=str(arguments))


@pytest.mark.parametrize("mode", ["linear", "cubic"])
@pytest.mark.parametrize("antialias", [0, 1])
@pytest.mark.parametrize("target", [{"sizes": [2, 3, 29, 7]}, {"scales": [1, 1, 0.6, 2.3]}])
def test_matches_onnxruntime(mode, antialias, target):
    x = noise(2, 3, 12, 19)
    arguments = {"mode": mode, "antialias": antialias, **target}
    np.testing.assert_allclose(ops.resize(x, **arguments), onnxruntime(x, **arguments), atol=3e-5)


def test_the_middle_of_a_symmetric_resize():
    x = noise(1, 1, 7, 7)
    arguments = {
        "scales": [1, 1, 0.75, 0.75],
        "mode": "cubic",
        "antialias": 1,
        "coordinate_transformation_mode": "half_pixel_symmetric",
    }
    np.testing.assert_allclose(ops.resize(x, **arguments), onnxruntime(x, **arguments), atol=3e-5)


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("rounding", ROUNDINGS)
def test_nearest_picks_the_pixel_on_which_the_references_agree(transform, rounding):
    # Each of these has ties, some of which float32 or float64 arithmetic misses.
    pairs = [(2, 4), (4, 2), (3, 9), (6, 4), (10, 6), (14, 46), (26, 22), (7, 21), (12, 1), (5, 9)]
    for length, size in pairs:
        x = np.arange(length, dtype=np.float32)
        arguments = {
            "sizes": [size],
            "coordinate_transformation_mode": transform,
            "nearest_mode": rounding,
        }
        y, first, second = (run(x, **arguments) for run in (ops.resize, onnxruntime, reference))
        assert ((y == first) | (y == second)).all(), (length, size)


def test_nearest_repeats_the_rounding_errors_of_onnxruntime():
    arguments = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    for length, size in itertools.product([6, 10, 14, 26], [22, 33, 46, 74]):
        x = np.arange(length, dtype=np.float32)
        expected = onnxruntime(x, sizes=[size], **arguments)
        np.testing.assert_array_equal(ops.resize(x, sizes=[size], **arguments), expected)


def test_tf_half_pixel_for_nn():
    x = noise(1, 1, 5, 8)
    arguments = {
        "scales": [1, 1, 1.5, 0.5],
        "coordinate_transformation_mode": "tf_half_pixel_for_nn",
        "nearest_mode": "floor",
    }
    expected = onnxruntime(x, opset=13, **arguments)
    np.testing.assert_array_equal(ops.resize(x, **arguments), expected)


@pytest.mark.parametrize(
    ("length", "scale", "size"), [(10, 0.7, 7), (9, 1 / 3, 3), (100, 0.29, 29), (7, 1.5, 10)]
)
def test_a_scale_means_its_simplest_fraction(length, scale, size):
    assert ops.resize(noise(length), scales=[float(np.float32(scale))]).shape == (size,)


def test_size_scales_and_roi_as_inputs():
    x, scales, roi = noise(2, 7, 9), [2.5, 0.75], [0.25, 0.0, 1.25, 0.75]
    for transform in ("half_pixel", "tf_crop_and_resize"):
        attributes = {"axes": [2, 1], "mode": "cubic", "coordinate_transformation_mode": transform}
        inputs = [x, carrier(22, 5), np.float32(scales), np.float32(roi)]
        (y,) = call("GraftResize", inputs, {**attributes, "optional_inputs": "size,scales,roi"})
        np.testing.assert_allclose(y, reference(x, scales=scales, roi=roi, **attributes), atol=1e-5)


@pytest.mark.parametrize("value", [np.nan, np.inf, -1e38, 0, 1e-30])
@pytest.mark.parametrize("mode", ["nearest", "linear"])
@pytest.mark.parametrize("transform", ["half_pixel", "tf_crop_and_resize"])
def test_absurd_scales_and_roi_read_only_the_input(value, mode, transform):
    x = np.pad(np.ones((4, 5), np.float32), 3, constant_values=np.nan)[3:-3, 3:-3]
    attributes = {
        "axes": [0, 1],
        "mode": mode,
        "antialias": 1,
        "coordinate_transformation_mode": transform,
        "extrapolation_value": 1,
        "optional_inputs": "size,scales,roi",
    }
    inputs = [x, carrier(6, 3), np.full(2, value, np.float32), np.float32([0, value, value, 1])]
    np.testing.assert_allclose(call("GraftResize", inputs, attributes)[0], 1, rtol=1e-5)


def test_addend_gives_the_size():
    x, addend = noise(2, 3, 4, 5), noise(2, 3, 7, 11)
    expected = onnxruntime(x, sizes=addend.shape, mode="linear") + addend
    np.testing.assert_allclose(ops.resize(x, addend=addend, mode="linear"), expected, atol=1e-5)


@pytest.mark.parametrize("mode", ["linear", "cubic"])
def test_nan_and_infinity_stay_with_the_outputs_that_read_them(mode):
    x = np.float32([[0, np.nan, 2], [np.inf, 4, 5]])
    y = ops.resize(x, sizes=[3, 5], mode=mode, coordinate_transformation_mode="align_corners")
    np.testing.assert_array_equal(y[::2, ::2], x)


def test_a_long_axis_keeps_its_precision():
    x = (np.arange(2**21 + 2) % 2).astype(np.float32)
    y = ops.resize(x, scales=[2], mode="linear")
    np.testing.assert_array_equal(y[-5:], [0.75, 0.25, 0.25, 0.75, 1])


@pytest.mark.parametrize(("shape", "sizes"), [((0, 3, 4), [8]), ((2, 4), [0]), ((2, 0), [0])])
def test_empty(shape, sizes):
    assert ops.resize(noise(*shape), sizes=sizes, mode="linear").shape == (*shape[:-1], *sizes)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16, np.float64])
@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize(("keepdims", "last"), [(1, 0), (0, 1)])
def test_argmax_equals_argmax_of_resize(dtype, mode, keepdims, last):
    # Few distinct values make many ties.
    x = (noise(2, 19, 5, 6).round() / 3).astype(dtype)
    x[1, [4, 11], 2, 3] = np.nan
    attributes = {"axes": [2, 3], "sizes": [17, 24], "mode": mode}
    scores = ops.resize(x, **attributes).astype(np.float64)
    expected = 18 - scores[:, ::-1].argmax(1) if last else scores.argmax(1)
    attributes |= {"keepdims": keepdims, "select_last_index": last}
    (labels,) = call("GraftResizeArgMax", [x], attributes)
    assert labels.dtype == np.int32
    np.testing.assert_array_equal(labels, expected[:, None] if keepdims else expected)


@pytest.mark.parametrize(
    ("size", "attributes", "inputs"),
    [
        ((6, 8), {}, []),
        ((5, 9), {"sizes": [5, 9]}, []),
        ((3, 4), {"optional_inputs": "size"}, [carrier(3, 4)]),
    ],
)
def test_concat_equals_concat_of_resizes(size, attributes, inputs):
    maps = [noise(2, 3, 6, 8), noise(2, 1, 1, 1), noise(2, 9, 3, 4), noise(2, 2, 13, 5)]
    expected = [onnxruntime(x, sizes=[*x.shape[:2], *size], mode="linear") for x in maps]
    inputs = [*maps, noise(2, 0, 2, 2), *inputs]
    (y,) = call("GraftResizeConcat", inputs, {"mode": "linear", **attributes})
    np.testing.assert_allclose(y, np.concatenate(expected, 1), atol=1e-5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "'sizes' or 'scales'"),
        ({"sizes": [2], "scales": [2]}, "not both"),
        ({"sizes": 3}, "'sizes' must be a list"),
        ({"sizes": [-1]}, "'sizes'"),
        ({"sizes": [2.5]}, "'sizes'"),
        ({"scales": [0]}, "'scales' must be positive"),
        ({"scales": [np.nan]}, "'scales' must be positive"),
        ({"scales": [1e9, 1e9]}, "too large"),
        ({"sizes": [2], "axes": [2]}, "'axes'"),
        ({"sizes": [2, 2], "axes": [1, -1]}, "repeat"),
        ({"sizes": [2, 2], "axes": [1]}, "one value for each"),
        ({"sizes": [2], "mode": "bilinear"}, "'mode' must be one of"),
        ({"sizes": [2], "roi": [0.0]}, "'roi'"),
        ({"sizes": [2], "addend": noise(3, 5)}, "'addend' must be"),
        ({"sizes": [2], "addend": np.zeros((3, 2))}, "'addend' must be float32"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(InputError, match=message):
        ops.resize(noise(3, 4), **arguments)


@pytest.mark.parametrize(
    ("name", "inputs", "attributes", "message"),
    [
        ("Resize", [np.zeros(3, "i4")], {"axes": [0], "sizes": [2]}, "floating-point"),
        ("Resize", [noise(0)], {"axes": [0], "sizes": [2]}, "empty"),
        ("Resize", [noise(3), carrier(2, 2)], {"axes": [0], "optional_inputs": "size"}, "'size'"),
        ("ResizeArgMax", [noise(1, 0, 2, 2)], {"axes": [2], "sizes": [4]}, "channels"),
        ("ResizeArgMax", [noise(1, 2, 2, 2)], {"axes": [1], "sizes": [4]}, "only 2 and 3"),
        ("ResizeConcat", [noise(1, 2, 2, 2), noise(2, 2, 2, 2)], {}, "batch size"),
        ("ResizeGrad", [noise(2, 4), noise(3, 2)], {"axes": [1]}, "differ only on 'axes'"),
    ],
)
def test_bad_nodes(name, inputs, attributes, message):
    with pytest.raises(InputError, match=message):
        call(f"Graft{name}", inputs, attributes)
