"""The NonZero plugin against PyTorch."""

import math

import pytest
import torch

from tests.support.operators import DEVICES, TUNED_TYPES, run
from trtgraft import InputError

pytestmark = [pytest.mark.parametrize("device", DEVICES), pytest.mark.sanitize]


def check(x):
    (indices, count), _ = run("GraftNonZero", [x], {})
    expected = x.nonzero()[:, 0].tolist()
    assert count.tolist() == [len(expected)]
    assert indices.tolist() == expected + [-1] * (len(x) - len(expected))


@pytest.mark.parametrize("length", [0, 1, 32, 33, 1024, 1025, 40_000])
@pytest.mark.parametrize("share", [0, 0.01, 0.5, 1])
def test_lengths(device, length, share):
    torch.manual_seed(0)
    check((torch.rand(length) < share).int().to(device))


@pytest.mark.parametrize("dtype", TUNED_TYPES)
def test_floats_of_any_stride(device, dtype):
    x = torch.tensor([0.0, math.nan, -0.0, -math.inf, 1e-4, 0.0, 2.0] * 9, dtype=dtype)
    check(x.to(device)[::2])


def test_a_matrix_is_refused(device):
    with pytest.raises(InputError, match="must be a vector"):
        run("GraftNonZero", [torch.zeros(3, 3, device=device)], {})
