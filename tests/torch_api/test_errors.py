"""A wrong shape, type or device raises an ordinary exception that names the argument."""

import pytest

from tests.torch_api.cases import graft, torch

X, GRID = torch.zeros(2, 4, 6, 6), torch.zeros(2, 3, 3, 2)
OFFSET, WEIGHT = torch.zeros(2, 18, 4, 4), torch.zeros(8, 4, 3, 3)

MISTAKES = [
    ("input", lambda: graft.interpolate(X.numpy(), 3)),
    ("input", lambda: graft.interpolate(X, 3, mode="trilinear")),
    ("size", lambda: graft.interpolate(X)),
    ("size", lambda: graft.interpolate(X, (1, 2, 3))),
    ("size", lambda: graft.interpolate(X, 2.5)),
    ("size", lambda: graft.interpolate(X, 0)),
    ("scale_factor", lambda: graft.interpolate(X, scale_factor=0.01)),
    ("scale_factor", lambda: graft.interpolate(X, scale_factor=float("nan"))),
    ("mode", lambda: graft.interpolate(X, 3, mode="cubic")),
    ("align_corners", lambda: graft.interpolate(X, 3, align_corners=True)),
    ("antialias", lambda: graft.interpolate(X, 3, antialias=True)),
    ("recompute_scale_factor", lambda: graft.interpolate(X, 3, recompute_scale_factor=True)),
    ("pad", lambda: graft.pad(X, (1, 2, 3))),
    ("pad", lambda: graft.pad(X, (1.5, 2))),
    ("pad", lambda: graft.pad(X, (-4, -4))),
    ("mode", lambda: graft.pad(X, (1, 1), "edge")),
    ("value", lambda: graft.pad(X, (1, 1), "reflect", 2.0)),
    ("input", lambda: graft.grid_sample(X.long(), GRID)),
    ("grid", lambda: graft.grid_sample(X, GRID[:1])),
    ("grid", lambda: graft.grid_sample(X, GRID.double())),
    ("grid", lambda: graft.grid_sample(X, GRID.to("meta"))),
    ("padding_mode", lambda: graft.grid_sample(X, GRID, padding_mode="wrap")),
    ("data", lambda: graft.resampler(X[0], GRID)),
    ("warp", lambda: graft.resampler(X, GRID[..., :1])),
    ("b", lambda: graft.correlation(X, X[:, :2], max_displacement=1)),
    ("b", lambda: graft.correlation(X, X.half(), max_displacement=1)),
    ("kernel_size", lambda: graft.correlation(X, X, kernel_size=2, max_displacement=1)),
    ("stride2", lambda: graft.correlation(X, X, stride2=0, max_displacement=1)),
    ("max_displacement", lambda: graft.correlation(X, X, max_displacement=3)),
    ("offset", lambda: graft.deform_conv2d(X, OFFSET[:, :17], WEIGHT)),
    ("offset", lambda: graft.deform_conv2d(X, OFFSET, WEIGHT, padding=1)),
    ("weight", lambda: graft.deform_conv2d(X, OFFSET, WEIGHT[:, :3])),
    ("weight", lambda: graft.deform_conv2d(X, OFFSET, WEIGHT.to("meta"))),
    ("bias", lambda: graft.deform_conv2d(X, OFFSET, WEIGHT, torch.zeros(3))),
    ("mask", lambda: graft.deform_conv2d(X, OFFSET, WEIGHT, mask=OFFSET)),
    ("stride", lambda: graft.deform_conv2d(X, OFFSET, WEIGHT, stride=(1, 0))),
    ("out_channels", lambda: graft.DeformConv2d(4, 3, 3, groups=2)),
]


@pytest.mark.parametrize(("argument", "mistake"), MISTAKES, ids=[name for name, _ in MISTAKES])
def test_the_argument_is_named(argument, mistake):
    with pytest.raises(ValueError, match=f"'{argument}'"):
        mistake()
