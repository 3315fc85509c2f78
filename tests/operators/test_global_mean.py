import pytest

torch = pytest.importorskip("torch")

from tests.support.operators import (  # noqa: E402
    DEVICES,
    LAYOUTS,
    TUNED_TYPES,
    assert_close,
    lay_out,
    run,
)
from trtgraft.errors import InputError  # noqa: E402

NAME = "GraftGlobalMean"
# One part and several, ragged slabs of channels, odd counts and other ranks.
SHAPES = [(2, 96, 7, 7), (1, 21, 67, 71), (3, 8, 64, 80), (2, 5, 3, 5, 8), (2, 6, 4200)]


def check(shape, dtype, device, layout, path):
    torch.manual_seed(0)
    x = (torch.randn(shape) + 3 * torch.rand(*shape[:2], *[1] * (len(shape) - 2))).to(dtype)
    (mean,), _ = run(NAME, [lay_out(x.to(device), layout)], {}, path)
    assert_close(mean, x.double().mean(list(range(2, len(shape))), keepdim=True))
    return mean


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_generic(device, layout):
    for shape in SHAPES:
        check(shape, torch.float64, device, layout, "generic")


@pytest.mark.gpu
@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", TUNED_TYPES, ids=str)
@pytest.mark.parametrize("layout", [*LAYOUTS, "unaligned"])
def test_tuned(dtype, layout):
    for shape in SHAPES:
        check(shape, dtype, "cuda", layout, "tuned")


@pytest.mark.gpu
@pytest.mark.parametrize("layout", LAYOUTS[:2])
def test_sums_beyond_fp16_are_right_and_repeatable(layout):
    first, second = (check((1, 8, 1000, 1004), torch.half, "cuda", layout, "tuned") for _ in "ab")
    assert torch.equal(first, second)


@pytest.mark.parametrize("device", DEVICES)
def test_the_mean_of_no_pixels_is_nan(device):
    (mean,), _ = run(NAME, [torch.zeros(2, 4, 0, 3, device=device)], {})
    assert mean.shape == (2, 4, 1, 1) and mean.isnan().all()


def test_a_matrix_has_no_pixels():
    with pytest.raises(InputError, match="a batch, channels and pixels"):
        run(NAME, [torch.zeros(2, 4)], {})
