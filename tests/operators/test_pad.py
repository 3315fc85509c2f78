"""Pad's definition, on the CPU path, against NumPy and ONNX Runtime."""

import ml_dtypes
import numpy as np
import onnx
import pytest

from tests.support.node_cases import node_cases
from tests.support.onnx_models import attributes_of, make_model, noise, run_onnxruntime
from trtgraft import ops
from trtgraft._operator import DTYPES
from trtgraft.errors import InputError
from trtgraft.ops._call import call

MODES = ["constant", "reflect", "edge", "wrap"]


def with_numpy(x, pads, mode, value=0):
    begins, ends = np.reshape(pads, (2, -1))
    sides = list(zip(begins, ends, strict=True))
    kept = x[tuple(slice(max(-begin, 0), min(end, 0) or None) for begin, end in sides)]
    extra = {"constant_values": value} if mode == "constant" else {}
    return np.pad(kept, np.maximum(sides, 0), mode, **extra)


def random_case(rng):
    shape = rng.integers(1, 5, rng.integers(1, 9))
    most = 9 if len(shape) < 4 else 2
    begins = rng.integers(1 - shape, most)
    ends = rng.integers(1 - shape - np.minimum(begins, 0), most)
    return rng.standard_normal(shape), [*begins.tolist(), *ends.tolist()]


def test_onnx_node_tests():
    cases = [case for case in node_cases() if case.op_type == "Pad"]
    assert len(cases) > 5
    for case in cases:
        x, *_ = case.feeds.values()
        names = zip(("pads", "value", "axes"), case.model.graph.node[0].input[1:], strict=False)
        inputs = {argument: case.feeds[name] for argument, name in names if name}
        y = ops.pad(x, **inputs, **attributes_of(case.model, "Pad"))
        case.check(dict.fromkeys(case.expected, y))


@pytest.mark.parametrize("mode", MODES)
def test_random_cases_match_numpy(mode):
    rng = np.random.default_rng(len(mode))
    for _ in range(100):
        x, pads = random_case(rng)
        y = ops.pad(x[::-1], pads, mode=mode, value=1.5)
        np.testing.assert_array_equal(y, with_numpy(x[::-1], pads, mode, 1.5), str(pads))


@pytest.mark.parametrize("mode", MODES)
def test_gradient_sums_the_copies(mode):
    rng = np.random.default_rng(len(mode))
    for _ in range(100):
        x, pads = random_case(rng)
        sources = with_numpy(np.arange(x.size).reshape(x.shape), pads, mode, x.size)
        grad = rng.standard_normal(sources.shape)
        expected = np.bincount(sources.ravel(), grad.ravel(), x.size + 1)[:-1]
        (dx,) = call("GraftPadGrad", [grad, x], {"mode": mode, "pads": pads})
        np.testing.assert_allclose(dx.ravel(), expected, atol=1e-12, err_msg=str(pads))


@pytest.mark.parametrize("mode", MODES)
def test_matches_onnxruntime(mode):
    x, pads = noise(2, 3, 7, 8), [0, 1, -2, 3, 0, 0, 2, -1]
    node = onnx.helper.make_node("Pad", ["x", "pads"], ["y"], mode=mode)
    (expected,) = run_onnxruntime(make_model([node], {"x": x}, constants={"pads": pads}), {"x": x})
    np.testing.assert_array_equal(ops.pad(x, pads, mode=mode), expected)


def test_reflect_wider_than_the_axis():
    y = ops.pad(np.array([1, 2]), [2, 2], mode="reflect")
    np.testing.assert_array_equal(y, [1, 2, 1, 2, 1, 2])


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_type(dtype):
    x = np.arange(6).reshape(2, 3).astype(dtype)
    y = ops.pad(x, [1, 2], axes=[-1], value=3)
    assert y.dtype == dtype
    np.testing.assert_array_equal(y, with_numpy(x, [0, 1, 0, 2], "constant", 3))


@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        (np.int64, -(2**62) - 1),
        (np.uint64, 2**64 - 1),
        (np.complex64, 1 - 2j),
        (np.float64, 0.1),
        (np.float16, -np.inf),
        (ml_dtypes.bfloat16, 2.0**100),
    ],
)
def test_the_value_is_exact(dtype, value):
    y = ops.pad(np.zeros(1, dtype), [0, 1], value=value)
    np.testing.assert_array_equal(y, np.array([0, value], dtype))


def test_size_lead_and_value_as_inputs():
    x = noise(2, 5, 6)
    size, lead = np.empty((0, 9, 7), np.float32), np.empty((0, 6 + 2, 5 - 1), np.float32)
    attributes = {"axes": [2, 1], "optional_inputs": "size,lead,value"}
    (y,) = call("GraftPad", [x, size, lead, np.float32(4)], attributes)
    np.testing.assert_array_equal(y, with_numpy(x, [0, -1, 2, 0, 3, 1], "constant", 4))
    (dx,) = call("GraftPadGrad", [y, x, lead], {**attributes, "optional_inputs": "lead"})
    np.testing.assert_array_equal(dx, x * (np.arange(5) > 0)[:, None])


def test_empty_scalar_and_overcropped():
    assert ops.pad(noise(0, 3), [0, 1, 0, 1], mode="edge").shape == (0, 5)
    assert ops.pad(noise(2), [-1, -1], mode="wrap").shape == (0,)
    assert ops.pad(np.float32(3), []) == 3
    np.testing.assert_array_equal(ops.pad(noise(0), [1, 1], value=2), [2, 2])
    np.testing.assert_array_equal(ops.pad(noise(2), [-3, 3], value=2), [2, 2])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"pads": [1, 1]}, "'pads' must be a list of 4"),
        ({"pads": [0.5, 0, 0, 0]}, "'pads'"),
        ({"pads": [-3, 0, -1, 0]}, "crops 4 from axis 0"),
        ({"pads": [-3, 0, 1, 0], "mode": "edge"}, "empty after cropping"),
        ({"pads": [0] * 4, "mode": "circular"}, "'mode' must be one of"),
        ({"pads": [0] * 4, "axes": [1, -1]}, "repeat"),
        ({"pads": [0, 0], "axes": [2]}, "'axes'"),
        ({"pads": [0] * 4, "value": 256}, "uint8 cannot hold"),
        ({"pads": [0] * 4, "value": np.nan}, "uint8 cannot hold"),
        ({"pads": [0] * 4, "value": 1j}, "uint8 cannot hold"),
        ({"pads": [0] * 4, "value": [1, 2]}, "one number"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(InputError, match=message):
        ops.pad(np.zeros((3, 4), np.uint8), **arguments)
