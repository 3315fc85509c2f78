"""Every plugin, lowered and run on ONNX Runtime, against PyTorch and its gradients."""

import itertools

import numpy as np
import pytest

from tests.onnx_patch.helpers import TARGETS, assert_close, one_node, run_lowered
from tests.support.onnx_models import noise

torch = pytest.importorskip("torch")
torchvision = pytest.importorskip("torchvision")
F = torch.nn.functional


@pytest.fixture(params=itertools.product(TARGETS, ["static", "dynamic"]), ids="-".join)
def check(request):
    """Holds one lowered node against expected values."""
    target, shapes = request.param

    def run(op, feeds, expected, constants=None, tolerance=1e-4, **attributes):
        outputs = {f"y{index}": np.asarray(value).dtype for index, value in enumerate(expected)}
        attributes.setdefault("opset", 17)
        dynamic = shapes == "dynamic"
        model = one_node(op, feeds, constants, outputs=outputs, dynamic=dynamic, **attributes)
        assert_close(run_lowered(model, feeds, target), expected, tolerance)

    return run


def differentiate(function, *arrays):
    """The result, a random gradient for it, and the gradients of the inputs."""
    leaves = [torch.tensor(array, requires_grad=True) for array in arrays]
    result = function(*leaves)
    grad = noise(*result.shape, seed=9)
    gradients = torch.autograd.grad(result, leaves, torch.tensor(grad))
    return result.detach().numpy(), grad, [g.numpy() for g in gradients]


@pytest.mark.parametrize(
    ("options", "attributes"),
    [
        ({"mode": "bilinear"}, {"mode": "linear"}),
        (
            {"mode": "bicubic", "align_corners": True},
            {"mode": "cubic", "coordinate_transformation_mode": "align_corners"},
        ),
        (
            {"mode": "nearest"},
            {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"},
        ),
        (
            {"mode": "bilinear", "antialias": True},
            {"mode": "linear", "antialias": 1, "exclude_outside": 1},
        ),
    ],
)
def test_resize_and_its_gradient(check, options, attributes):
    x = noise(2, 3, 11, 7)
    y, grad, dx = differentiate(lambda t: F.interpolate(t, size=(4, 17), **options), x)
    check("GraftResize", {"x": x}, [y], axes=[2, 3], sizes=[4, 17], **attributes)
    check("GraftResizeGrad", {"grad": grad, "x": x}, dx, axes=[2, 3], **attributes)


def test_fractional_scales_set_the_coordinates(check):
    x, settings = noise(1, 2, 7, 9), {"axes": [2, 3], "scales": [1.5, 0.6], "mode": "linear"}
    y, grad, dx = differentiate(
        lambda t: F.interpolate(t, scale_factor=(1.5, 0.6), mode="bilinear"), x
    )
    check("GraftResize", {"x": x}, [y], **settings)
    check("GraftResizeGrad", {"grad": grad, "x": x}, dx, **settings)


def bilinear(array, size):
    return F.interpolate(torch.tensor(array), size=size, mode="bilinear").numpy()


def test_resize_with_addend(check):
    x, addend = noise(2, 3, 4, 5), noise(2, 3, 9, 7)
    expected = bilinear(x, (9, 7)) + addend
    feeds = {"x": x, "addend": addend}
    check("GraftResize", feeds, [expected], axes=[2, 3], mode="linear", optional_inputs="addend")


@pytest.mark.parametrize(("keepdims", "last"), [(0, 0), (1, 1)])
def test_resize_argmax(check, keepdims, last):
    x = np.tile(noise(2, 3, 4, 5), (1, 2, 1, 1))
    labels = bilinear(x, (8, 10)).argmax(1, keepdims=bool(keepdims)).astype(np.int32) + 3 * last
    settings = {"axes": [2, 3], "scales": [2.0, 2.0], "mode": "linear", "opset": 11}
    check(
        "GraftResizeArgMax",
        {"x": x},
        [labels],
        keepdims=keepdims,
        select_last_index=last,
        **settings,
    )


@pytest.mark.parametrize("sizes", [None, [5, 11]])
def test_resize_concat(check, sizes):
    feeds = {"a": noise(2, 1, 6, 8), "b": noise(2, 3, 3, 4), "c": noise(2, 2, 1, 1)}
    expected = np.concatenate([bilinear(x, sizes or (6, 8)) for x in feeds.values()], 1)
    check("GraftResizeConcat", feeds, [expected], mode="linear", sizes=sizes)


@pytest.mark.parametrize(
    ("mode", "theirs", "pads"),
    [
        ("constant", "constant", [2, -1, 0, 3]),
        ("reflect", "reflect", [2, 1, 0, 3]),
        ("edge", "replicate", [2, 1, 0, 3]),
        ("edge", "replicate", [-1, 2, 2, -2]),
        ("wrap", "circular", [2, 1, 0, 3]),
    ],
)
def test_pad_and_its_gradient(check, mode, theirs, pads):
    x, (top, left, bottom, right) = noise(2, 3, 5, 6), pads
    y, grad, dx = differentiate(lambda t: F.pad(t, (left, right, top, bottom), theirs), x)
    check("GraftPad", {"x": x}, [y], mode=mode, axes=[2, 3], pads=pads)
    check("GraftPadGrad", {"grad": grad, "x": x}, dx, mode=mode, axes=[2, 3], pads=pads)


@pytest.mark.parametrize("aligned", [0, 1])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize(
    ("mode", "rank"), [("linear", 2), ("nearest", 2), ("cubic", 2), ("linear", 3)]
)
def test_grid_sample_and_its_gradient(check, mode, rank, padding, aligned):
    x, grid = noise(2, 3, *(4, 5, 3)[:rank]), noise(2, *(3, 6, 2)[:rank], rank)
    spelled = mode if mode == "nearest" else f"bi{mode}"
    y, grad, gradients = differentiate(
        lambda a, b: F.grid_sample(a, b, spelled, padding, bool(aligned)), x, grid
    )
    settings = {"mode": mode, "padding_mode": padding, "align_corners": aligned}
    check("GraftGridSample", {"x": x, "grid": grid}, [y], opset=20, **settings)
    check("GraftGridSampleGrad", {"x": x, "grid": grid, "grad": grad}, gradients, **settings)


@pytest.mark.parametrize("middle", [(), (7,), (3, 4), (2, 3, 2)])
def test_resampler_and_its_gradient(check, middle):
    data, warp = noise(2, 4, 5, 3), noise(2, *middle, 2) * 2 + 2

    def resample(image, points):
        grid = points.reshape(2, 1, -1, 2) * 2 / torch.tensor([4.0, 3.0]) - 1
        sampled = F.grid_sample(image.permute(0, 3, 1, 2), grid, align_corners=True)
        return sampled.permute(0, 2, 3, 1).reshape(2, *middle, 3)

    y, grad, gradients = differentiate(resample, data, warp)
    check("Addons>Resampler", {"data": data, "warp": warp}, [y], opset=13)
    check("Addons>ResamplerGrad", {"data": data, "warp": warp, "grad": grad}, gradients)


def correlate(a, b, kernel_size, max_displacement, stride1, stride2, pad):
    """The definition, one output at a time."""
    a, b = F.pad(a, [pad] * 4), F.pad(b, [pad] * 4)
    reach = max_displacement // stride2 * stride2
    shifts = range(-reach, reach + 1, stride2)
    rows, columns = (
        range(max_displacement, size - max_displacement - kernel_size + 1, stride1)
        for size in a.shape[2:]
    )

    def window(image, i, j):
        return image[:, :, i : i + kernel_size, j : j + kernel_size]

    values = [
        (window(a, i, j) * window(b, i + down, j + across)).mean((1, 2, 3))
        for down, across, i, j in itertools.product(shifts, shifts, rows, columns)
    ]
    return torch.stack(values, 1).reshape(len(a), -1, len(rows), len(columns))


@pytest.mark.parametrize(
    "values", [(1, 1, 1, 1, 1), (1, 2, 2, 2, 2), (3, 3, 2, 2, 2), (1, 1, 3, 1, 3)]
)
def test_correlation_and_its_gradient(check, values):
    a, b = noise(2, 3, 6, 7), noise(2, 3, 6, 7, seed=1)
    y, grad, gradients = differentiate(lambda p, q: correlate(p, q, *values), a, b)
    names = ("kernel_size", "max_displacement", "stride_1", "stride_2", "pad")
    settings = dict(zip(names, values, strict=True), domain="ai.onnx.converters.tensorflow")
    check("Addons>CorrelationCost", {"a": a, "b": b}, [y], data_format="NCHW", opset=9, **settings)
    feeds = {"a": a.transpose(0, 2, 3, 1), "b": b.transpose(0, 2, 3, 1)}
    check("Addons>CorrelationCost", feeds, [y], opset=18, **settings)
    gradients = [g.transpose(0, 2, 3, 1) for g in gradients]
    check("Addons>CorrelationCostGrad", feeds | {"grad": grad}, gradients, **settings)


def test_correlation_sum_in_nhwc_with_activation(check):
    a, b = noise(1, 3, 5, 6), noise(1, 3, 5, 6, seed=1)

    def summed(p, q):
        return (correlate(p, q, 3, 1, 1, 1, 2) * 27).permute(0, 2, 3, 1)

    y, grad, gradients = differentiate(summed, a, b)
    settings = {
        "kernel_size": 3,
        "max_displacement": 1,
        "pad": 2,
        "reduction": "sum",
        "output_layout": "NHWC",
    }
    leaky = np.where(y > 0, y, y * np.float32(0.1))
    check(
        "GraftCorrelation",
        {"a": a, "b": b},
        [leaky],
        activation="leaky_relu",
        alpha=0.1,
        **settings,
    )
    check("GraftCorrelationGrad", {"a": a, "b": b, "grad": grad}, gradients, **settings)


def test_deform_conv_and_its_gradient(check):
    x, weight, bias = noise(2, 6, 7, 6), noise(4, 3, 3, 2), noise(4)
    offset, mask = noise(2, 36, 4, 4), noise(2, 18, 4, 4)

    def convolve(x, weight, offset, bias, mask):
        return torchvision.ops.deform_conv2d(x, offset, weight, bias, (2, 1), (1, 0), (1, 2), mask)

    y, grad, gradients = differentiate(convolve, x, weight, offset, bias, mask)
    settings = {
        "strides": [2, 1],
        "pads": [1, 0, 1, 0],
        "dilations": [1, 2],
        "group": 2,
        "offset_group": 3,
    }
    feeds = {"x": x, "w": weight, "offset": offset, "bias": bias, "mask": mask}
    check("DeformConv", feeds, [y], opset=19, **settings)
    check(
        "GraftDeformConv",
        {"x": x, "offset": offset, "mask": mask},
        [np.maximum(y, 0)],
        {"w": weight.transpose(0, 2, 3, 1), "bias": bias},
        order=list(feeds),
        weight_layout="OHWI",
        activation="relu",
        optional_inputs="bias,mask",
        **settings,
    )
    feeds = {"x": x, "w": weight, "offset": offset, "grad": grad, "mask": mask}
    check("GraftDeformConvGrad", feeds, gradients, optional_inputs="mask", **settings)
