import pytest

torch = pytest.importorskip("torch")

from torch.nn import functional  # noqa: E402

from tests.support.operators import DEVICES, assert_close, lay_out, run  # noqa: E402
from trtgraft.errors import InputError  # noqa: E402

NAME = "GraftConcatConv"


def check(shape, channels, device, path, layout, dtype=torch.float16, adds=True):
    """`shape` is the result's, and `channels` are each map's."""
    generator = torch.Generator().manual_seed(0)

    def noise(*extents):
        return torch.randn(extents, generator=generator).to(device, dtype)

    batch, filters, *extents = shape
    maps = [noise(batch, count, *extents) for count in channels]
    weight, bias, addend = noise(filters, sum(channels), 3, 3) / 32, noise(filters), noise(*shape)
    expected = functional.conv2d(torch.cat(maps, 1).double(), weight.double(), padding=1)
    expected = expected + bias.float()[:, None, None]
    first, *others = (lay_out(each, layout) for each in maps)
    inputs, attributes = [first, weight.permute(2, 3, 0, 1).contiguous(), bias.float(), *others], {}
    if adds:
        inputs.append(lay_out(addend, layout))
        attributes = {"optional_inputs": "addend", "scale": 0.25, "activation": "leaky_relu"}
        expected = functional.leaky_relu(0.25 * expected + addend)
    (y,), kernel = run(NAME, inputs, attributes, path, layout)
    assert_close(y, expected, 1e-8 if dtype == torch.float64 else None)
    return kernel


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("layout", ["linear", "padded"])
@pytest.mark.parametrize("adds", [False, True])
def test_generic(device, layout, adds):
    for shape, channels in [((2, 5, 4, 7), [3, 1, 6]), ((1, 2, 1, 1), [2]), ((0, 2, 3, 3), [2, 2])]:
        check(shape, channels, device, "generic", layout, torch.float64, adds)


@pytest.mark.gpu
@pytest.mark.sanitize
@pytest.mark.parametrize("adds", [False, True])
@pytest.mark.parametrize(
    ("shape", "channels"),
    [
        ((1, 32, 32, 64), [64, 32]),
        ((2, 64, 17, 33), [64, 32, 32, 32, 32]),
        ((3, 8, 1, 1), [8]),
        ((1, 40, 41, 5), [24, 8, 40, 16, 8, 8, 72]),
        ((2, 24, 7, 95), [48, 24]),
    ],
    ids=str,
)
def test_tuned(shape, channels, adds):
    check(shape, channels, "cuda", "tuned", "channels_last", adds=adds)


@pytest.mark.gpu
def test_many_tiles():
    check((2, 64, 270, 480), [64, 32, 32], "cuda", "tuned", "channels_last")


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("filters", "channels", "layout", "dtype"),
    [
        (8, [8, 12], "padded", torch.float16),
        (3, [8, 8], "padded", torch.float16),
        (8, [8, 8], "linear", torch.float16),
        (8, [8, 8], "channels_last", torch.float32),
    ],
    ids=str,
)
def test_what_the_tuned_kernel_declines_is_still_right(filters, channels, layout, dtype):
    assert check((2, filters, 5, 6), channels, "cuda", "auto", layout, dtype) == "generic"


@pytest.mark.parametrize("device", DEVICES)
def test_a_nan_spoils_only_what_reads_it(device):
    x, weight = torch.zeros(1, 8, 20, 40), torch.ones(3, 3, 8, 8)
    x[0, 7, 15, 32] = torch.nan
    inputs = [lay_out(x.half(), "channels_last"), weight.half(), torch.zeros(8)]
    (y,), _ = run(NAME, [each.to(device) for each in inputs], {})
    expected = torch.zeros(y.shape, dtype=torch.bool)
    expected[..., 14:17, 31:34] = True
    assert torch.equal(y.isnan().cpu(), expected)


@pytest.mark.parametrize(
    ("index", "shape", "name"),
    [
        (0, (1, 2, 4), "x0"),
        (1, (3, 3, 6, 4), "weight"),
        (1, (1, 1, 6, 5), "weight"),
        (2, (5,), "bias"),
        (3, (1, 3, 4, 4), "x1"),
        (4, (1, 6, 1, 5), "addend"),
    ],
)
def test_bad_shapes(index, shape, name):
    shapes = [(1, 2, 4, 5), (3, 3, 6, 5), (6,), (1, 3, 4, 5), (1, 6, 4, 5)]
    shapes[index] = shape
    with pytest.raises(InputError, match=f"'{name}' must be"):
        run(NAME, list(map(torch.zeros, shapes)), {"optional_inputs": "addend"})
