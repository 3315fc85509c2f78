import math

import numpy as np
import pytest

torch = pytest.importorskip("torch")
torchvision = pytest.importorskip("torchvision")

from torch.nn import functional  # noqa: E402

from tests.support.operators import (  # noqa: E402
    DEVICES,
    LAYOUTS,
    TUNED_TYPES,
    assert_close,
    lay_out,
    run,
)
from trtgraft import ops  # noqa: E402
from trtgraft.errors import InputError  # noqa: E402

NAME = "GraftRoiAlign"
SCALES = [1 / 4, 1 / 8, 1 / 16, 1 / 32]


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


def rois_in(side, count=24, images=2):
    """Boxes of all sizes, some of them across the border."""
    rng = np.random.default_rng(1)
    centers = rng.uniform(0, side, (count, 2))
    sizes = side * np.exp(rng.uniform(-4, 0.3, (count, 1)) + rng.uniform(-0.5, 0.5, (count, 2)))
    rois = np.c_[
        np.sort(rng.integers(images, size=count)), centers - sizes / 2, centers + sizes / 2
    ]
    return torch.from_numpy(rois).float().double()


def pool(maps, rois, attributes, device="cpu", path="generic"):
    inputs = [tensor.to(device) for tensor in (maps[0], rois, *maps[1:])]
    return run(NAME, inputs, attributes, path)[0][0]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("aligned", [False, True])
@pytest.mark.parametrize("sampling_ratio", [0, 1, 3])
def test_values(device, aligned, sampling_ratio):
    x = noise(2, 3, 13, 17)
    inverted, point, outside = [1, 50, 40, 10, 5], [0, 9, 9, 9, 9], [1, -90, -90, -20, -20]
    huge = [0, -3000, -2000, 4000, 1500]
    rois = torch.cat([rois_in(64), torch.tensor([inverted, point, outside, huge])])
    attributes = {"scales": 0.25, "sampling_ratio": sampling_ratio, "aligned": aligned}
    y = pool([x], rois, {**attributes, "output_size": [3, 5]}, device)
    expected = torchvision.ops.roi_align(x, rois, (3, 5), 0.25, sampling_ratio, aligned)
    assert_close(y, expected)
    assert_close(y[-1], expected[-1], 1e-8)


@pytest.mark.parametrize("device", DEVICES)
def test_a_last_column_names_each_level(device):
    maps = [noise(2, 8, int(128 * scale), int(128 * scale)).float() for scale in SCALES]
    rois, levels = rois_in(128).float(), torch.arange(24.0) % 6 - 1
    attributes = {"scales": SCALES, "output_size": [3, 3], "sampling_ratio": 2, "aligned": 0}
    given = torch.cat([rois, levels[:, None]], 1)
    y = pool(maps, given, {**attributes, "given_levels": 1}, device, "auto")
    expected = torch.zeros(24, 8, 3, 3)
    for level, (x, scale) in enumerate(zip(maps, SCALES, strict=True)):
        expected[levels == level] = torchvision.ops.roi_align(x, rois[levels == level], 3, scale, 2)
    assert_close(y, expected)


def test_the_function_gives_what_multi_scale_roi_align_gives():
    maps = [noise(2, 3, int(512 * scale), int(640 * scale)).float() for scale in SCALES]
    rois = rois_in(512, 60).float()
    rois[:3, 1:] = torch.tensor([[0, 0, side, side] for side in (112, 224, 448)])
    pooler = torchvision.ops.MultiScaleRoIAlign(list("abcd"), 7, 2)
    boxes = [rois[rois[:, 0] == image, 1:] for image in (0, 1)]
    expected = pooler(dict(zip("abcd", maps, strict=True)), boxes, [(512, 640)] * 2)
    arrays = [each.numpy() for each in maps]
    y = ops.roi_align(arrays, rois.numpy(), 7, spatial_scale=SCALES, sampling_ratio=2)
    assert_close(torch.from_numpy(y), expected)


@pytest.mark.parametrize("device", DEVICES)
def test_max_takes_the_largest_sample(device):
    x, rois = noise(2, 3, 13, 17), rois_in(16)
    attributes = {"output_size": [2, 3], "sampling_ratio": 2, "aligned": 1, "mode": "max"}
    samples = torchvision.ops.roi_align(x, rois, (4, 6), 1, 1, True)
    assert_close(pool([x], rois, attributes, device), functional.max_pool2d(samples, 2))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("clockwise", [False, True])
def test_rotated_boxes(device, clockwise):
    x = noise(1, 3, 40, 50)
    rois = torch.tensor([[0, 50, 40, 30, 18, 0.4], [0, 44, 38, 8, 40, -2.0]], dtype=torch.float64)
    attributes = {"output_size": [3, 4], "scales": 0.5, "sampling_ratio": 2, "aligned": 1}
    y = pool([x], rois, {**attributes, "rotated": 1, "clockwise": clockwise}, device)
    for (_, cx, cy, width, height, angle), actual in zip(rois.tolist(), y, strict=True):
        cos, sin = math.cos(angle), math.sin(-angle if clockwise else angle)
        # From the box's square of -1 to 1 to that of the image, which is 100 by 80.
        theta = [
            [width * cos / 100, height * sin / 100, cx / 50 - 1],
            [-width * sin / 80, height * cos / 80, cy / 40 - 1],
        ]
        grid = functional.affine_grid(torch.tensor([theta], dtype=x.dtype), (1, 3, 6, 8), False)
        samples = functional.grid_sample(x, grid, align_corners=False)
        assert_close(actual, functional.avg_pool2d(samples, 2)[0])


def test_box_scale_widens_a_box_after_its_level_is_chosen():
    maps, rois = [noise(1, 2, 40, 40), noise(1, 2, 20, 20)], torch.tensor([[0.0, 30, 40, 129, 139]])
    y = pool(maps, rois, {"output_size": [2, 2], "scales": SCALES[:2], "box_scale": 1.5})
    wider = torch.tensor([[0, 5, 15, 154, 164]]).double()
    assert_close(y, torchvision.ops.roi_align(maps[0], wider, 2, 0.25))


@pytest.mark.parametrize(
    ("device", "path"),
    [
        ("cpu", "generic"),
        pytest.param("cuda", "tuned", marks=[pytest.mark.gpu, pytest.mark.sanitize]),
    ],
)
@pytest.mark.parametrize("rotated", [0, 1])
def test_wild_boxes_take_little_time_and_give_about_zero(device, path, rotated):
    wild = [[image, 1, 1, 5, 5] for image in (-1, 2, math.nan)]
    wild += [[0, -far, -far, 2 * far, 2 * far] for far in (1e6, 3e9, 1e30, math.inf, math.nan)]
    rois = functional.pad(torch.tensor(wild), (0, rotated), value=0.7)
    y = pool([noise(2, 8, 9, 9).float()], rois, {"rotated": rotated}, device, path)
    assert y.abs().max() < 1e-6


@pytest.mark.parametrize("device", DEVICES)
def test_no_boxes_and_an_empty_map(device):
    assert pool([noise(1, 2, 4, 4)], torch.zeros(0, 5), {}, device, "auto").shape == (0, 2, 1, 1)
    assert not pool([noise(1, 2, 0, 4).float()], torch.zeros(3, 5), {}, device, "auto").any()


@pytest.mark.gpu
@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", TUNED_TYPES, ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("channels", "attributes"),
    [
        (136, {"output_size": [7, 7], "sampling_ratio": 2}),
        (12, {"output_size": [14, 9], "aligned": 1}),
        (5, {"output_size": [2, 3], "mode": "max", "rotated": 1}),
        (16, {"output_size": [1, 1], "mode": "max_corner"}),
    ],
    ids=str,
)
def test_tuned(dtype, layout, channels, attributes):
    maps = [noise(2, channels, 17 >> level, 19 >> level).to(dtype) for level in range(3)]
    rois = functional.pad(rois_in(70, 30).float(), (0, attributes.get("rotated", 0)), value=0.7)
    attributes = {**attributes, "scales": SCALES[:3], "finest_scale": 8}
    expected = pool([each.double() for each in maps], rois.double(), attributes)
    first, *others = (lay_out(each.cuda(), layout) for each in maps)
    packed = layout == "padded" or (layout != "linear" and channels * dtype.itemsize % 16 == 0)
    for output_layout in LAYOUTS:
        (y,), kernel = run(NAME, [first, rois.cuda(), *others], attributes, "auto", output_layout)
        assert kernel == ("roi_packs" if packed else "roi_copy_and_packs")
        assert_close(y, expected)


@pytest.mark.parametrize(
    ("shapes", "rois", "options", "message"),
    [
        ([(1, 2, 4, 4)], (3, 4), {}, r"'rois' must be \[R, 5\]"),
        ([(1, 2, 4, 4)], (3, 5), {"rotated": True}, r"'rois' must be \[R, 6\]"),
        ([(2, 4, 4)], (3, 5), {}, "map 0 must be NCHW"),
        ([(1, 2, 4, 4), (1, 3, 2, 2)], (3, 5), {"spatial_scale": [1, 0.5]}, "map 1 must be"),
        ([(1, 2, 4, 4), (1, 2, 2, 2)], (3, 5), {}, "one value for each of 2 map"),
    ],
)
def test_bad_input(shapes, rois, options, message):
    maps = [np.zeros(shape, np.float32) for shape in shapes]
    with pytest.raises(InputError, match=message):
        ops.roi_align(maps, np.zeros(rois, np.float32), 2, **options)
