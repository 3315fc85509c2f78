"""Inputs that broke other implementations, from standard ONNX through to an engine."""

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

from onnx_patch.onnx_runtime import open_onnxruntime
from tests.engines.models import Together, Writer, assert_close, engine, on_cpu
from trtgraft.runtime.interpreter import reference_model

pytestmark = pytest.mark.engine


def reference(writer):
    """ONNX Runtime on the unpatched model."""
    results = open_onnxruntime(reference_model(writer.model())).run(None, writer.feeds())
    return dict(zip(writer.outputs, results, strict=True))


def check(writer, tolerance=1e-4, **options):
    with engine(writer.model(), **options) as session:
        assert_close(session.run(writer.feeds()), reference(writer), tolerance)


@pytest.mark.parametrize("plugins", ["required", "none"])
@pytest.mark.parametrize("spatial", [(7, 9), (4, 7, 9)], ids=["4-D", "5-D"])
def test_grid_sample_of_opset_20_is_linear(spatial, plugins):
    w = Writer(opset=20)
    x, grid = w.input("x", (2, 3, *spatial)), w.input("g", (2, *spatial, len(spatial)), spread=0.6)
    check(w.output(w.node("GridSample", x, grid, mode="linear")), plugins=plugins)


@pytest.mark.parametrize("plugins", ["auto", "all"])
def test_grid_sample_has_no_limit_on_the_batch(plugins):
    w = Writer(opset=20)
    x, grid = w.input("x", (70_000, 1, 4, 4)), w.input("g", (70_000, 2, 2, 2), spread=0.6)
    check(w.output(w.node("GridSample", x, grid)), plugins=plugins)


@pytest.mark.parametrize("plugins", ["auto", "all"])
def test_a_wide_grid_stays_fp32_in_an_fp16_engine(plugins):
    # In fp16 these positions are whole or even pixels, which is off by over 1 on noise.
    width, w = 4000, Writer(opset=20)
    columns, rows = np.meshgrid(np.arange(width), np.arange(8))
    base = w.constant(np.stack([columns, rows], -1)[None], np.float32)
    flow = w.node("Transpose", w.input("flow", (1, 2, 8, width)), perm=[0, 2, 3, 1])
    scale = w.constant([2 / (width - 1), 2 / 7], np.float32)
    grid = w.node("Sub", w.node("Mul", w.node("Add", base, flow), scale), w.constant(1, np.float32))
    x = w.conv(w.input("x", (1, 8, 8, width)), 8, 8)
    y = w.conv(w.node("GridSample", x, grid, align_corners=1), 8, 8)
    check(w.output(y), 1e-2, precision="fp16", optimization_level=1, plugins=plugins)


def deform_conv(batch, channels, size, out_size, groups=1, offset_groups=1, **attributes):
    w = Writer(opset=19)
    x = w.input("x", (batch, channels, *size))
    offset = w.input("offset", (batch, 18 * offset_groups, *out_size))
    mask = w.input("mask", (batch, 9 * offset_groups, *out_size))
    inputs = x, w.weight(8, channels // groups, 3, 3), offset, w.weight(8), mask
    settings = {"group": groups, "offset_group": offset_groups, "kernel_shape": [3, 3]}
    return w.output(w.node("DeformConv", *inputs, **settings, **attributes))


DEFORM_CASES = {
    "batch 2": lambda: deform_conv(2, 4, (6, 7), (4, 5)),
    "batch 33": lambda: deform_conv(33, 4, (6, 7), (4, 5)),
    "groups with stride": lambda: deform_conv(2, 4, (9, 9), (4, 4), groups=2, strides=[2, 2]),
    "unequal axes": lambda: deform_conv(2, 4, (9, 8), (5, 6), strides=[2, 1], pads=[1, 0, 1, 0]),
    "16 offset groups": lambda: deform_conv(1, 96, (120, 160), (120, 160), 1, 16, pads=[1] * 4),
}


def test_deform_conv():
    writers = {name: write() for name, write in DEFORM_CASES.items()}
    together = Together({name: writer.model() for name, writer in writers.items()})
    for name, actual in together.run({name: w.feeds() for name, w in writers.items()}).items():
        assert_close(actual, reference(writers[name]))


def test_deform_conv_with_tf32():
    check(deform_conv(2, 64, (16, 16), (14, 14)), 3e-3, tf32=True)


@pytest.mark.parametrize(
    ("shape", "kernel", "reach", "stride"),
    [((1, 2, 3, 3), 1, 2, 2), ((1, 4, 9, 9), 3, 2, 1), ((1, 32, 11, 11), 1, 2, 1)],
)
def test_correlation_is_right_and_repeats_its_bits(shape, kernel, reach, stride):
    w = Writer()
    settings = {"kernel_size": kernel, "max_displacement": reach, "pad": 2, "data_format": "NCHW"}
    inputs = w.input("a", shape), w.input("b", shape)
    y = w.node("Addons>CorrelationCost", *inputs, stride_1=stride, stride_2=stride, **settings)
    model, feeds = w.output(y).model(), w.feeds()
    with engine(model) as session:
        first, second = session.run(feeds), session.run(feeds)
    assert_close(first, on_cpu(model, feeds, plugins="none"))
    assert first[y].tobytes() == second[y].tobytes()


def test_a_negative_pad_crops():
    w = Writer()
    y = w.node("Pad", w.input("x", (2, 3, 6, 7)), w.constant([0, 0, -1, 2, 0, 0, 1, -3]))
    check(w.output(y), plugins="all")


@pytest.mark.parametrize("plugins", ["required", "all"])
def test_reflection_wider_than_the_axis(plugins):
    w = Writer()
    pads = w.constant([0, 0, 2, 2, 0, 0, 2, 2])
    y = w.node("Pad", w.input("x", (1, 3, 2, 2)), pads, mode="reflect")
    feeds = w.output(y).feeds()
    with engine(w.model(), plugins=plugins) as session:
        actual = session.run(feeds)[y]
    np.testing.assert_array_equal(
        actual, np.pad(feeds["x"], [(0, 0), (0, 0), (2, 2), (2, 2)], "reflect")
    )


@pytest.mark.parametrize("plugins", ["required", "none"])
def test_resize_with_antialias_is_filtered(plugins):
    w = Writer(opset=18)
    x, sizes = w.input("x", (1, 2, 16, 20)), w.constant([1, 2, 5, 7])
    y = w.node("Resize", x, "", "", sizes, mode="linear", antialias=1)
    model, feeds = w.output(y).model(), w.feeds()
    with engine(model, plugins=plugins) as session:
        assert_close(session.run(feeds), {y: ReferenceEvaluator(model).run(None, feeds)[0]})


@pytest.mark.parametrize("mode", ["nearest", "linear"])
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-4), ("fp16", 1e-2)])
def test_scales_of_opset_10_that_follow_the_shape(mode, precision, tolerance):
    # As PyTorch writes a fixed size. The height shrinks, and the width grows.
    w = Writer(opset=10)
    x = w.input("x", ("n", 3, "h", "w"))
    extents = w.node("Cast", w.node("Gather", w.node("Shape", x), w.constant([2, 3])), to=1)
    ratios = w.node("Div", w.constant([4, 36], np.float32), extents)
    scales = w.node("Concat", w.constant([1, 1], np.float32), ratios, axis=0)
    w.output(w.node("Resize", x, scales, mode=mode))
    check(w, tolerance, precision=precision, **w.profile())


def test_an_index_stays_whole_in_an_fp16_engine():
    w = Writer()
    peak = w.node("ArgMax", w.input("x", (8, 3000), dtype=np.float16), axis=1)
    row = w.node("Div", w.node("Cast", peak, to=1), w.constant(7, np.float32))
    check(w.output(row), 1e-6, precision="fp16")
