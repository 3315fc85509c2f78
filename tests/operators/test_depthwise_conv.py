import itertools

import pytest

torch = pytest.importorskip("torch")

from torch.nn import functional  # noqa: E402

from tests.support.operators import DEVICES, TUNED_TYPES, assert_close, lay_out, run  # noqa: E402
from trtgraft.errors import InputError  # noqa: E402

NAME = "GraftDepthwiseConv"
ACTIVATIONS = {
    "none": lambda x: x,
    "relu": functional.relu,
    "relu6": functional.relu6,
    "silu": functional.silu,
    "hard_swish": functional.hardswish,
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
}
ENDINGS = ["", "mean", "gate", "gate mean", "norm"]
FILTERS = [(1, 1), *itertools.product((3, 5, 7, 9), (1, 2))]


def case(shape, size, stride, ending="", inner="none", dtype=torch.float64, pads=None, offset=0):
    """The inputs, the attributes, and PyTorch's outputs in float64."""
    torch.manual_seed(0)
    channels, pads = shape[1], pads or [size // 2] * 4
    x, weight = (3 * torch.randn(shape)).to(dtype), torch.randn(size, size, channels) / size
    bias, norm = torch.randn(channels) + offset, torch.randn(2, channels)
    inputs = [x, weight, bias]
    attributes = {"pads": pads, "stride": stride, "inner_activation": inner}
    padded = functional.pad(x.double(), [pads[i] for i in (1, 3, 0, 2)])
    taps = weight.double().permute(2, 0, 1)[:, None]
    y = functional.conv2d(padded, taps, bias.double(), stride, groups=channels)
    if ending == "norm":
        y = functional.layer_norm(y.movedim(1, -1), [channels], *norm.double(), 1e-3).movedim(-1, 1)
        inputs.append(norm)
        attributes |= {"optional_inputs": "norm", "epsilon": 1e-3}
    else:
        attributes |= dict.fromkeys(ending.split(), 1)
    y, factor = y.chunk(2, 1) if "gate" in ending else (y, 1)
    y = ACTIVATIONS[inner](y) * factor
    return inputs, attributes, [y, y.mean((2, 3), keepdim=True)][: 1 + ("mean" in ending)]


def check(made, device, path, layout="channels_last", tolerance=None, kernel=None):
    (x, *constants), attributes, expected = made
    inputs = [lay_out(x.to(device), layout), *(each.to(device) for each in constants)]
    outputs, ran = run(NAME, inputs, attributes, path, layout)
    assert kernel in (None, ran)
    for actual, wanted in zip(outputs, expected, strict=True):
        assert_close(actual, wanted, tolerance)
    return outputs


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize("layout", ["linear", "padded"])
def test_generic(device, ending, layout):
    for (size, stride), inner in zip([*FILTERS, (4, 2)], itertools.cycle(ACTIVATIONS)):
        made = case((2, 6, 9, 11), size, stride, ending, inner, pads=[1, 0, 3, 2])
        check(made, device, "generic", layout, 1e-7)


@pytest.mark.gpu
@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", TUNED_TYPES, ids=str)
@pytest.mark.parametrize("ending", ENDINGS)
def test_every_filter_and_activation(dtype, ending):
    for (size, stride), inner in zip(FILTERS, itertools.cycle(ACTIVATIONS)):
        check(case((2, 24, 13, 19), size, stride, ending, inner, dtype), "cuda", "tuned", "padded")


@pytest.mark.gpu
@pytest.mark.sanitize
@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize(
    "shape",
    [
        (3, 8, 1, 1),
        (1, 96, 7, 7),
        (2, 200, 3, 31),
        (2, 200, 3, 33),
        (1, 144, 21, 5),
        (1, 1024, 2, 9),
    ],
    ids=str,
)
def test_ragged_slabs_runs_and_bands(ending, shape):
    for stride, pads in [(1, None), (2, [0, 4, 2, 1])]:
        check(case(shape, 3, stride, ending, "silu", torch.float16, pads), "cuda", "tuned")


@pytest.mark.gpu
@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", TUNED_TYPES, ids=str)
@pytest.mark.parametrize("ending", ENDINGS)
def test_linear_tensors_go_through_the_workspace(dtype, ending):
    check(case((2, 24, 13, 19), 5, 2, ending, "silu", dtype), "cuda", "tuned", "linear")


@pytest.mark.gpu
@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", TUNED_TYPES, ids=str)
@pytest.mark.parametrize("ending", ["", "gate mean"])
def test_strips(dtype, ending):
    made = case((100, 24, 29, 69), 3, 1, ending, "silu", dtype, [1, 0, 3, 2])
    check(made, "cuda", "tuned", "padded", kernel="strips")


@pytest.mark.gpu
@pytest.mark.parametrize("ending", ["mean", "gate mean", "norm"])
@pytest.mark.parametrize("shape", [(1, 8, 1030, 501), (4300, 8, 130, 1)], ids=str)
@pytest.mark.parametrize("size", [1, 3])
def test_many_tiles_and_several_rounds_are_right_and_repeatable(ending, shape, size):
    made = case(shape, size, 1, ending, dtype=torch.float16)
    first, second = (check(made, "cuda", "tuned") for _ in range(2))
    assert all(map(torch.equal, first, second))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("shape", "size", "ending"),
    [((1, 6, 5, 5), 3, "mean"), ((1, 8, 5, 5), 4, ""), ((1, 1028, 2, 2), 3, "norm")],
    ids=str,
)
def test_what_the_tuned_kernel_declines_is_still_right(shape, size, ending):
    check(case(shape, size, 1, ending, dtype=torch.float16), "cuda", "auto", "padded")


@pytest.mark.parametrize("device", DEVICES)
def test_a_large_mean_costs_the_norm_nothing(device):
    made = case((1, 96, 5, 9), 3, 1, "norm", dtype=torch.float32, offset=1e4)
    check(made, device, "auto", tolerance=2e-3)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("inner", ACTIVATIONS)
def test_a_nan_spoils_only_what_reads_it(device, inner):
    (x, *constants), attributes, _ = case((1, 8, 6, 12), 3, 1, "mean", inner, torch.float32)
    x[0, 5, 0, 8] = torch.nan
    inputs = [lay_out(x.to(device), "channels_last"), *(each.to(device) for each in constants)]
    (y, mean), _ = run(NAME, inputs, attributes)
    expected = torch.zeros(y.shape, dtype=torch.bool)
    expected[0, 5, :2, 7:10] = True
    assert torch.equal(y.isnan().cpu(), expected)
    assert mean.isnan().flatten().nonzero().tolist() == [[5]]


@pytest.mark.parametrize("device", DEVICES)
def test_an_empty_batch(device):
    check(case((0, 8, 5, 5), 3, 2, "mean"), device, "auto", "linear")


@pytest.mark.parametrize(
    ("shapes", "attributes", "message"),
    [
        ([(1, 4, 5), (3, 3, 4), (4,)], {}, "'x' must be"),
        ([(1, 4, 5, 5), (3, 1, 4), (4,)], {}, "'weight' must be"),
        ([(1, 4, 5, 5), (3, 3, 4), (2,)], {}, "'bias' must be"),
        ([(1, 4, 5, 5), (3, 3, 4), (4,), (4,)], {"optional_inputs": "norm"}, "'norm' must be"),
        ([(1, 4, 5, 5), (3, 3, 4), (4,)], {"optional_inputs": "norm", "gate": 1}, "neither"),
        ([(1, 5, 5, 5), (3, 3, 5), (5,)], {"gate": 1}, "cannot halve"),
        ([(1, 4, 2, 5), (3, 3, 4), (4,)], {}, "too small"),
    ],
)
def test_bad_shapes(shapes, attributes, message):
    with pytest.raises(InputError, match=message):
        run(NAME, list(map(torch.zeros, shapes)), attributes)
