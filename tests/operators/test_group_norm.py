import pytest

torch = pytest.importorskip("torch")

from torch.nn import functional  # noqa: E402

from tests.support.operators import (  # noqa: E402
    DEVICES,
    LAYOUTS,
    TUNED_TYPES,
    assert_close,
    lay_out,
    run,
)
from trtgraft.errors import InputError  # noqa: E402

NAME = "GraftGroupNorm"
# Shapes and groups: ragged chunks, several slabs of channels, odd counts, other ranks, and more
# tiles than run at once.
SHAPES = [
    ((2, 96, 20, 26), 96),
    ((1, 328, 9, 16), 4),
    ((3, 21, 13, 11), 7),
    ((2, 8, 3, 5, 8), 1),
    ((2, 6, 4200), 3),
    ((450, 16, 2, 4), 2),
    ((2, 320, 9, 15), 1),
]
INNER = {"none": lambda x: x, "relu": functional.relu, "silu": functional.silu}


def case(shape, groups, dtype, inner="none", adds=False, mean=0.0):
    """With no groups, the norm is over each pixel's channels."""
    generator = torch.Generator().manual_seed(0)
    x, addend = torch.randn(2, *shape, generator=generator)
    scale, bias, offsets = torch.randn(3, shape[1], generator=generator)
    x, addend = (x.movedim(1, -1) + offsets + mean).movedim(-1, 1).to(dtype), addend.to(dtype)
    attributes = {"epsilon": 1e-3, "inner_activation": inner}
    settings = scale.double(), bias.double(), 1e-3
    if groups:
        normal = functional.group_norm(x.double(), groups, *settings)
    else:
        last = x.double().movedim(1, -1)
        normal = functional.layer_norm(last, shape[1:2], *settings).movedim(-1, 1)
    attributes |= {"groups": groups} if groups else {"per_pixel": 1}
    if not adds:
        return [x, scale, bias], attributes, INNER[inner](normal)
    attributes |= {"activation": "leaky_relu", "alpha": 0.5, "optional_inputs": "addend"}
    expected = functional.leaky_relu(INNER[inner](normal) + addend, 0.5)
    return [x, scale, bias, addend], attributes, expected


def placed(inputs, device, layout):
    return [lay_out(t.to(device), layout if t.ndim > 1 else "linear") for t in inputs]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("geometry", [*SHAPES[2:], ((2, 5, 3, 7), None)], ids=str)
@pytest.mark.parametrize(("inner", "adds"), [("none", False), ("silu", False), ("relu", True)])
def test_generic(device, geometry, inner, adds):
    inputs, attributes, expected = case(*geometry, torch.float64, inner, adds)
    (y,), _ = run(NAME, placed(inputs, device, "channels_last"), attributes, "generic")
    assert_close(y, expected)


@pytest.mark.gpu
@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", TUNED_TYPES, ids=str)
@pytest.mark.parametrize("layout", [*LAYOUTS, "unaligned"])
@pytest.mark.parametrize("geometry", SHAPES, ids=str)
def test_tuned(dtype, layout, geometry):
    for inner, adds in [("silu", False), ("relu", True)]:
        inputs, attributes, expected = case(*geometry, dtype, inner, adds)
        (y,), kernel = run(NAME, placed(inputs, "cuda", layout), attributes, "tuned")
        assert kernel.startswith("linear") == (layout in ("linear", "unaligned"))
        assert_close(y, expected)


@pytest.mark.gpu
@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", TUNED_TYPES, ids=str)
@pytest.mark.parametrize("layout", [*LAYOUTS, "unaligned"])
def test_one_pixel_and_one_group_is_a_layer_norm(dtype, layout):
    for rows, channels, adds in [(70, 96, False), (9, 180, True), (3, 1544, False), (130, 5, True)]:
        inputs, attributes, expected = case((rows, channels, 1, 1), 1, dtype, adds=adds, mean=3)
        (y,), kernel = run(NAME, placed(inputs, "cuda", layout), attributes, "tuned")
        assert kernel.startswith("rows")
        assert_close(y, expected)


@pytest.mark.gpu
@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", TUNED_TYPES, ids=str)
@pytest.mark.parametrize("layout", [*LAYOUTS, "unaligned"])
def test_per_pixel(dtype, layout):
    for channels, adds in [(8, False), (32, True), (96, False), (21, True), (520, True)]:
        inputs, attributes, expected = case((2, channels, 13, 23), None, dtype, "silu", adds, 3)
        (y,), kernel = run(NAME, placed(inputs, "cuda", layout), attributes, "tuned")
        assert (kernel == "planes") == (layout in ("linear", "unaligned"))
        assert_close(y, expected)


@pytest.mark.gpu
@pytest.mark.parametrize("layout", LAYOUTS[:2])
@pytest.mark.parametrize(
    "geometry", [((2, 64, 220, 512), 64), ((1, 24, 1000, 1004), 3), ((600, 64, 20, 20), 8)], ids=str
)
def test_tensors_that_overflow_shared_memory_are_right_and_repeatable(layout, geometry):
    inputs, attributes, expected = case(*geometry, torch.float16, adds=True)
    inputs = placed(inputs, "cuda", layout)
    (first,), (second,) = (run(NAME, inputs, attributes, "tuned")[0] for _ in range(2))
    assert_close(first, expected)
    assert torch.equal(first, second)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("layout", LAYOUTS[:2])
@pytest.mark.parametrize("corner", [0, 1e4])
def test_a_large_mean_costs_the_variance_nothing(device, layout, corner):
    """The mean of squares less the squared mean would be off by more than the variance itself."""
    (x, *affine), attributes, _ = case((1, 8, 96, 100), 4, torch.float32, mean=1e4)
    x[..., 0, 0] = corner
    expected = functional.group_norm(x.double(), 4, *(t.double() for t in affine), 1e-3)
    (y,), _ = run(NAME, placed([x, *affine], device, layout), attributes)
    assert_close(y, expected, 3e-4)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("bits", [0x7FC00000, -1])
def test_a_nan_spoils_only_its_group(device, layout, bits):
    """The tuned kernel marks what has yet to arrive with the second of these NaNs."""
    inputs, attributes, _ = case((2, 12, 9, 8), 3, torch.float32, "relu")
    x, scale, bias = (tensor.view(torch.int32) for tensor in inputs)
    x[1, 5, 0, 0] = scale[0] = bias[11] = bits
    (y,), _ = run(NAME, placed(inputs, device, layout), attributes)
    expected = torch.zeros(y.shape, dtype=torch.bool)
    expected[1, 4:8] = expected[:, 0] = expected[:, 11] = True
    assert torch.equal(y.isnan().cpu(), expected)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("shape", [(0, 4, 3, 3), (2, 4, 0, 3), (2, 4, 1, 1), (2, 4)])
def test_empty_tensors_and_lone_values_give_the_bias(device, shape):
    inputs = [torch.full(shape, 7.0), torch.ones(4), torch.full((4,), 0.5)]
    (y,), _ = run(NAME, [t.to(device) for t in inputs], {"groups": 4})
    assert torch.equal(y.cpu(), torch.full(shape, 0.5))


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ([(4,), (4,), (4,), (4,)], "'x' must have a batch"),
        ([(1, 5, 3), (5,), (5,), (1, 5, 3)], "2 groups"),
        ([(1, 4, 3), (2,), (4,), (1, 4, 3)], "'scale'"),
        ([(1, 4, 3), (4,), (4, 1), (1, 4, 3)], "'bias'"),
        ([(1, 4, 3), (4,), (4,), (1, 4, 1)], "'addend'"),
    ],
)
def test_bad_shapes(shapes, message):
    with pytest.raises(InputError, match=message):
        run(NAME, list(map(torch.zeros, shapes)), {"groups": 2, "optional_inputs": "addend"})
