"""GraftFrame against OpenCV and Pillow, and what undoes its placement against PyTorch."""

import numpy as np
import pytest
from PIL import Image

torch = pytest.importorskip("torch")
cv2 = pytest.importorskip("cv2")
transforms = pytest.importorskip("torchvision.transforms")

from tests.support.operators import LAYOUTS, TUNED_TYPES, assert_close, lay_out, run  # noqa: E402
from tests.support.pictures import pixels  # noqa: E402
from trtgraft.errors import InputError  # noqa: E402
from trtgraft.viewing.answers import unpack_masks  # noqa: E402

GPU = [pytest.mark.gpu, pytest.mark.sanitize]
each_path = pytest.mark.parametrize(
    ("device", "path"),
    [("cpu", "generic"), *(pytest.param("cuda", p, marks=GPU) for p in ("generic", "tuned"))],
)
each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=GPU)])
SIZES = [(1, 1), (3, 290), (300, 1), (64, 48), (128, 96), (1920, 1080), (75, 128), (128, 77)]
SIZES += np.random.default_rng(0).integers(3, 400, (16, 2)).tolist()
BYTES = torch.arange(256.0).repeat(1, 3, 1, 1)


def fitted(frame, device="cpu", path="generic", levels=BYTES, **settings):
    """One frame's picture as [H, W, C], and its placement."""
    inputs = [levels.to(device), torch.from_numpy(frame[None].copy()).to(device)]
    (picture, placement), _ = run("GraftFrame", inputs, settings, path)
    return picture[0].permute(1, 2, 0).cpu().numpy(), placement.cpu().numpy()


def levels_apart(picture, expected):
    assert picture.shape == np.shape(expected)
    return np.abs(picture - np.asarray(expected)).max()


@each_path
def test_a_letterbox_is_opencvs(device, path):
    for width, height in SIZES:
        frame, gain = pixels(width, height), min(64 / width, 48 / height)
        w, h = (max(1, round(side * gain)) for side in (width, height))
        left, top = (64 - w) // 2, (48 - h) // 2
        margins = (top, 48 - h - top, left, 64 - w - left)
        resized = cv2.resize(frame, (w, h))
        expected = cv2.copyMakeBorder(resized, *margins, cv2.BORDER_CONSTANT, value=(114,) * 3)
        picture, placement = fitted(
            frame, device, path, order="bgr", fit="letterbox", size=[48, 64]
        )
        assert placement.tolist() == [[left, top], [w, h], [width, height], [64, 48]]
        assert levels_apart(picture, expected[..., ::-1]) <= 1, (width, height)


@each_path
@pytest.mark.parametrize("kind", ["bilinear", "bicubic"])
def test_stretching_and_cropping_are_pillows(device, path, kind):
    mode = transforms.InterpolationMode(kind)
    for width, height in SIZES:
        frame, name = pixels(width, height), f"pil-{kind}"
        if kind == "bicubic" and height > width:
            # Pillow 13 may go down first in these, which changes what is clipped in between.
            frame = frame // 2 + 64
        photo = Image.fromarray(frame)
        picture, _ = fitted(frame, device, path, filter=name, size=[48, 64])
        assert levels_apart(picture, transforms.Resize((48, 64), mode)(photo)) <= 1
        picture, _ = fitted(
            frame, device, path, filter=name, fit="crop", size=[56] * 2, cover=[65] * 2
        )
        expected = transforms.CenterCrop(56)(transforms.Resize(65, mode)(photo))
        assert levels_apart(picture, expected) <= 1, (width, height)


@each_path
def test_grey_and_nv12_are_opencvs(device, path):
    frame, same = pixels(40, 30), {"size": [30, 40]}
    grey = cv2.cvtColor(frame, cv2.COLOR_RGB2GRAY)[..., None]
    assert levels_apart(fitted(frame, device, path, BYTES[:, :1], **same)[0], grey) <= 1
    assert not levels_apart(fitted(grey, device, path, order="gray", **same)[0], grey.repeat(3, 2))
    planes = pixels(40, 45)[..., 0].copy()
    picture, _ = fitted(planes, device, path, order="nv12", bgr=1, **same)
    assert levels_apart(picture, cv2.cvtColor(planes, cv2.COLOR_YUV2BGR_NV12)) <= 1


@pytest.mark.parametrize(
    ("matrix", "span", "yuv"),
    [
        ("bt601", "full", [(76, 85, 255), (150, 44, 21), (29, 255, 107)]),
        ("bt709", "limited", [(63, 102, 240), (173, 42, 26), (32, 240, 118)]),
        ("bt709", "full", [(54, 99, 255), (182, 30, 12), (18, 255, 116)]),
    ],
)
def test_the_primaries_of_the_standards(matrix, span, yuv):
    for (y, u, v), expected in zip(yuv, 255 * np.eye(3), strict=True):
        planes = np.array([[y, y], [y, y], [u, v]], np.uint8)
        picture, _ = fitted(planes, order="nv12", matrix=matrix, range=span)
        assert levels_apart(picture[0, 0], expected) <= 2


@each_path
@pytest.mark.parametrize("dtype", TUNED_TYPES, ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", ["linear", "pil-bicubic"])
def test_levels_in_every_type_and_layout(device, path, dtype, layout, name):
    frames = np.stack([pixels(50, 31, seed) for seed in range(3)])
    settings = {"fit": "letterbox", "filter": name, "size": [20, 24], "fill": 7}
    plain = torch.from_numpy(np.stack([fitted(each, **settings)[0] for each in frames]))
    levels = torch.randn(1, 3, 1, 256, generator=torch.Generator().manual_seed(0)).to(dtype)
    expected = torch.stack([levels[0, c, 0][plain[..., c].long()] for c in range(3)], 1)
    for given in (torch.float16, torch.float32):
        inputs = [levels.to(device), torch.from_numpy(frames).to(device, given)]
        (picture, _), _ = run("GraftFrame", inputs, settings, path, layout)
        assert torch.equal(picture.cpu(), expected)


@pytest.mark.parametrize(
    ("shape", "order", "message"),
    [
        ((4, 4, 4), "rgb", r"\[N, H, W, 3\]"),
        ((6, 5), "nv12", "even height and width"),
        ((7, 4), "nv12", "even height and width"),
        ((0, 4, 1), "gray", "sides must be from 1"),
    ],
)
def test_bad_frames(shape, order, message):
    with pytest.raises(InputError, match=message):
        fitted(np.zeros(shape, np.uint8), order=order)


# A frame of 150x90 became 40x24, with 8 rows of padding above it, in a picture of 40x40.
PLACEMENT = torch.tensor([[0, 8], [40, 24], [150, 90], [40, 40.0]])
FRAME_SIZE = torch.empty(0, 90, 150)


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(len(shape)))


def enlarged(maps):
    """Of 10x10 cells."""
    return torch.nn.functional.interpolate(maps[:, :, 2:8].float(), (90, 150), mode="bilinear")


def answer(name, inputs, device, **settings):
    return run(name, [each.to(device) for each in inputs], settings)[0][0].cpu()


@each_device
@pytest.mark.parametrize("dtype", TUNED_TYPES, ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_maps_and_labels(device, dtype, layout):
    maps = noise(2, 5, 10, 10).to(dtype)
    inputs = [lay_out(maps.to(device), layout), PLACEMENT.to(device), FRAME_SIZE.to(device)]
    expected = enlarged(maps)
    assert_close(run("GraftFrameMap", inputs, {}, output_layout="linear")[0][0], expected)
    labels = run("GraftFrameLabels", inputs, {})[0][0].cpu().long()
    assert (expected.amax(1) - expected.gather(1, labels[:, None])[:, 0]).max() < 1e-5


@each_device
@pytest.mark.parametrize("dtype", TUNED_TYPES, ids=str)
def test_masks(device, dtype):
    prototypes, weights = noise(2, 6, 10, 10).to(dtype), noise(2, 6, 50).to(dtype)
    ends = (noise(2, 40, 2, 2) * 0.4 + 0.5) * torch.tensor([150, 90])
    boxes = ends.sort(2).values.flatten(2)
    boxes[0, :3] = torch.tensor([[0, 0, 150, 90], [32, 5, 64, 6], [9, 9, 3, 3]])
    indices = torch.arange(80, dtype=torch.int32).view(2, 40) % 50
    indices[1, 7:] = -1
    inputs = [prototypes, weights, boxes, indices, PLACEMENT, FRAME_SIZE]
    words = answer("GraftFrameMasks", inputs, device)
    picked = weights.float().gather(2, indices.long().clamp(0)[:, None].expand(2, 6, 40))
    sums = enlarged(torch.einsum("nck,nchw->nkhw", picked, prototypes.float()))
    left, top, right, bottom = boxes[..., None, None].unbind(2)
    x, y = torch.arange(150), torch.arange(90)[:, None]
    inside = (left <= x) & (x < right) & (top <= y) & (y < bottom) & (indices >= 0)[..., None, None]
    found = torch.from_numpy(unpack_masks(words.numpy(), 160))
    assert not found[..., 150:].any() and not found[..., :150][~inside].any()
    assert (sums.abs() < 1e-4)[found[..., :150] != (inside & (sums > 0))].all()


@each_device
def test_points(device):
    def mapped(values, indices, kind):
        inputs = [torch.tensor([values]), torch.tensor([indices], dtype=torch.int32), PLACEMENT]
        return answer("GraftFramePoints", inputs, device, kind=kind)[0].numpy().round(3).tolist()

    assert mapped([[4.0, 0, 44, 12], [9] * 4], [5, -1], "corners") == [[15, 0, 150, 15], [0] * 4]
    assert mapped([[44, 4, 8, 4, 0.5]], [0], "rotated") == [[165, -15, 30, 15, 0.5]]
    points = [[0, 4], [0, 40], [0, 0.5]]
    assert mapped(points, [1, -1], "keypoints") == [[[15, 90, 0.5]], [[0, 0, 0]]]
