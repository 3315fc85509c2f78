"""float64 becomes float32 only where that is mere rounding."""

import numpy as np
import pytest

import onnx_patch
from tests.engines.models import Writer
from tests.rewrites.cases import cast
from tests.runtime.test_rtx_builds import in_rtx, plan_of  # noqa: F401
from tests.support.onnx_models import noise, run_onnxruntime
from trtgraft import BuildError


def double(w, value):
    return w.constant(value, np.float64)


def cropped(formula):
    """The first rows of x, as many as `formula` makes of its height and width."""
    w = Writer()
    x = w.input("x", ("h", "w"))
    sizes = cast(w, w.node("Shape", x), np.float64)
    rows = formula(w, *(w.node("Gather", sizes, w.constant([axis])) for axis in (0, 1)))
    return w.output(w.node("Slice", x, w.constant([0]), cast(w, rows, np.int64))).model()


def times(factor):
    return lambda w, h, _: w.node("Floor", w.node("Mul", h, double(w, factor)), name="rows")


def heights(low, high):
    return {"x": ((low, 2), (low, 2), (high, 2))}


@pytest.mark.parametrize(
    ("formula", "profile"),
    [
        (times(0.5), None),
        (lambda w, h, _: w.node("Ceil", w.node("Div", h, double(w, 14))), None),
        (lambda w, h, width: w.node("Sqrt", w.node("Min", h, width)), None),
        (times(0.7), heights(91, 110)),
        (times(0.7), heights(90, 90)),
    ],
)
def test_sizes_on_which_both_types_agree(formula, profile):
    model = cropped(formula)
    result = onnx_patch.patch(model, profile=profile)
    assert not result.report.obstacles
    assert not [a for n in result.model.graph.node for a in n.attribute if a.i == 11]
    feeds = {"x": noise(*(profile["x"][0] if profile else (90, 50)))}
    assert run_onnxruntime(result.model, feeds)[0].shape == run_onnxruntime(model, feeds)[0].shape


@pytest.mark.parametrize("profile", [None, heights(80, 100)])
def test_a_size_that_float32_would_change_stays_float64(profile):
    result = onnx_patch.patch(cropped(times(0.7)), profile=profile)
    assert len(run_onnxruntime(result.model, {"x": noise(90, 2)})[0]) == 62
    assert result.report.obstacles
    for obstacle in result.report.obstacles:
        assert obstacle.silent
        assert "node 'rows' would give 63 for 62, with 'x' of 90x" in obstacle.reason


def test_a_size_that_cannot_be_tried_is_refused():
    model = cropped(lambda w, h, _: w.node("Exp", w.node("Log", h)))
    assert "may then give another size" in onnx_patch.patch(model).report.obstacles[0].reason


@pytest.mark.rtx
def test_it_gets_no_engine(in_rtx):  # noqa: F811
    with pytest.raises(BuildError, match="63 for 62"):
        in_rtx(plan_of, cropped(times(0.7)), min_shapes="x:80x2", max_shapes="x:100x2")


def guarded(write, dtype):
    w = Writer(dtype)
    y = write(w, cast(w, w.input("x", (2, 3)), np.float64))
    feeds = {"x": np.array([[0, 0, 0], [1, 2, 0]], dtype)}
    return w.output(cast(w, y, np.float32), dtype=np.float32).model(), feeds


def shares(w, x):
    return w.node(
        "Div", x, w.node("Add", w.node("ReduceSum", x, w.constant([1])), double(w, 1e-100))
    )


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("write", [shares, lambda w, x: w.node("Min", x, double(w, 1e300))])
def test_a_bound_beyond_the_range_is_brought_into_it(write, dtype):
    model, feeds = guarded(write, dtype)
    result = onnx_patch.patch(model)
    assert result.report.mends and not result.report.obstacles
    np.testing.assert_allclose(run_onnxruntime(result.model, feeds), run_onnxruntime(model, feeds))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    "write",
    [
        lambda w, x: w.node("Log", w.node("Add", x, double(w, 1e-100), name="culprit")),
        lambda w, x: w.node("Log", w.node("Mul", x, double(w, 1e100), name="culprit")),
    ],
)
def test_a_constant_whose_size_matters_is_refused(write, dtype):
    model, feeds = guarded(write, dtype)
    result = onnx_patch.patch(model)
    assert "of node 'culprit'" in result.report.obstacles[0].reason
    np.testing.assert_array_equal(*(run_onnxruntime(m, feeds) for m in (result.model, model)))
