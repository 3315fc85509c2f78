"""Pictures, arrays and folders become feeds, or are refused with the cause."""

import io

import numpy as np
import pytest
from onnx.helper import make_node
from PIL import Image

from tests.cli.models import saved
from tests.support import pictures
from tests.support.cli import run_cli
from tests.support.onnx_models import make_model, noise
from trtgraft import InputError
from trtgraft.building.options import BuildOptions
from trtgraft.inputs import resolve_inputs
from trtgraft.inputs.files import read_picture

PIXELS = np.random.default_rng(0).integers(0, 256, (12, 20, 3), np.uint8)
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def taking(**inputs):
    return make_model([make_node("Identity", [next(iter(inputs))], ["y"])], inputs)


def resolve(model, inputs, options=None, fill=True, **keywords):
    return resolve_inputs(model, options or BuildOptions(**keywords), inputs, fill=fill)


@pytest.fixture
def photo(tmp_path):
    Image.fromarray(PIXELS).save(tmp_path / "photo.png")
    return tmp_path / "photo.png"


def test_a_picture_is_prepared_as_torchvision_prepares_it(photo):
    transforms = pytest.importorskip("torchvision.transforms")
    steps = [transforms.Resize((8, 10)), transforms.ToTensor(), transforms.Normalize(MEAN, STD)]
    expected = transforms.Compose(steps)(Image.open(photo))[None].numpy()
    given = resolve(taking(x=(1, 3, 8, 10)), photo, mean=MEAN, std=STD)
    np.testing.assert_allclose(given.usual["x"], expected, atol=1e-5)
    assert "resized to 8x10, channels first, RGB, 0 to 1, then --mean" in given.notes[0]


def test_layout_type_and_order_follow_the_input(photo):
    given = resolve(taking(x=np.zeros((12, 20, 3), np.uint8)), photo, bgr=True)
    np.testing.assert_array_equal(given.usual["x"], PIXELS[..., ::-1], strict=True)
    given = resolve(taking(x=np.zeros((1, 12, 20, 3), np.float16)), photo, mean=(104, 117, 123))
    expected = (PIXELS[None] - [104, 117, 123]).astype(np.float16)
    np.testing.assert_array_equal(given.usual["x"], expected, strict=True)
    grey = resolve(taking(x=(1, 1, 12, 20)), photo).usual["x"]
    np.testing.assert_allclose(grey[0, 0], PIXELS @ [0.299, 0.587, 0.114] / 255, atol=3e-3)


def test_open_axes_take_the_profile_or_else_the_pictures_size(photo):
    model = taking(x=("n", 3, "h", "w"))
    assert resolve(model, photo).options.opt_shapes == {"x": (1, 3, 12, 20)}
    given = resolve(model, photo, BuildOptions(opt_shapes={"x": (2, 3, 6, 6)}))
    assert given.usual["x"].shape == (2, 3, 6, 6)


def test_a_folder_fills_batches(tmp_path):
    for index in range(19):
        Image.new("RGB", (5 + index, 9), (index,) * 3).save(tmp_path / f"{index:02}.bmp")
    (tmp_path / "notes.txt").write_text("not a picture")
    given = resolve(taking(x=np.zeros((6, 4, 4, 3), np.uint8)), tmp_path)
    assert list(given.sets) == ["00.bmp and 5 more", "06.bmp and 5 more", "12.bmp and 3 more"]
    assert given.sets["12.bmp and 3 more"]["x"][:, 0, 0, 0].tolist() == [12, 13, 14, 15, 0, 1]
    assert "Of 19 files" in given.notes[0]


@pytest.mark.parametrize(
    "stored",
    [lambda x: x, lambda x: x[0], lambda x: x[0].transpose(1, 2, 0), lambda x: x.astype(">f8")],
    ids=["as it is", "no batch", "channels last", "float64"],
)
def test_arrays_are_fitted(stored, tmp_path):
    x = noise(1, 3, 4, 5)
    np.save(tmp_path / "a.npy", stored(x))
    np.testing.assert_array_equal(
        resolve(taking(x=x), tmp_path / "a.npy").usual["x"], x, strict=True
    )


def test_an_array_of_pixels_is_a_picture(photo, tmp_path):
    np.save(tmp_path / "a.npy", PIXELS)
    first, second = resolve(taking(x=(1, 3, 8, 8)), [photo, tmp_path / "a.npy"]).sets.values()
    np.testing.assert_array_equal(first["x"], second["x"])


def test_several_sets_span_the_profile():
    sets = [{"x": noise(2, 5)}, {"x": noise(1, 9)}, {"x": noise(3, 4)}]
    given = resolve(taking(x=("n", "m")), sets)
    assert len(given.sets) == 3
    shapes = [getattr(given.options, f"{corner}_shapes")["x"] for corner in ("min", "opt", "max")]
    assert shapes == [(1, 4), (2, 5), (3, 9)]


def test_inputs_are_named_where_two_would_fit(photo, tmp_path):
    model = taking(a=(1, 3, 12, 20), b=(1, 3, 12, 20))
    with pytest.raises(InputError, match=r"fits 'a' and 'b' alike.*--inputs a="):
        resolve(model, photo)
    np.save(tmp_path / "b.npy", noise(1, 3, 12, 20))
    feeds = resolve(model, [f"a={photo}", tmp_path / "b.npy"]).usual
    np.testing.assert_allclose(feeds["a"][0], PIXELS.transpose(2, 0, 1) / 255, atol=1e-6)
    np.testing.assert_array_equal(feeds["b"], noise(1, 3, 12, 20))


def test_other_inputs_get_noise_but_not_in_a_run(photo):
    model = taking(x=(1, 3, "h", "w"), mask=(1, "h", "w"))
    given = resolve(model, f"x={photo}")
    assert given.usual["mask"].shape == (1, 12, 20)
    assert "'mask' is made up" in given.notes[-1]
    with pytest.raises(InputError, match="'mask' is missing"):
        resolve(model, f"x={photo}", fill=False)


def test_noise_takes_the_usual_shapes_and_values_first():
    model = taking(x=("n",), size=np.zeros(2, np.int64))
    low, high = {"x": (1,), "size": (1, 1)}, {"x": (9,), "size": (8, 8)}
    options = BuildOptions(min_shapes=low, opt_shapes={"x": (3,), "size": (4, 5)}, max_shapes=high)
    feeds = resolve(model, None, options).usual
    assert (feeds["x"].shape, feeds["size"].tolist()) == ((3,), [4, 5])


@pytest.mark.parametrize(
    ("spec", "keywords", "cause"),
    [
        ((1, 3, 8, 3), {}, "both its layouts"),
        ((1, 5, 8, 8), {}, "no axis of 1 or 3 channels"),
        ((1, "c", "h", "w"), {}, "--opt-shapes"),
        ((1, 3, 8, 8), {"mean": (1, 2)}, "all 3 channels"),
        ((1, 3, 8, 8), {"std": 0}, "positive"),
        (np.zeros((1, 3, 8, 8), np.uint8), {"std": 2}, "leave out --mean"),
    ],
)
def test_a_picture_that_cannot_be_fitted(spec, keywords, cause, photo):
    with pytest.raises(InputError, match=cause):
        resolve(taking(x=spec), photo, **keywords)


def test_bad_files(photo, tmp_path):
    model = taking(x=np.zeros((1, 3, 8, 8), np.int32))
    (tmp_path / "empty").mkdir()
    (tmp_path / "text.jpg").write_text("hello")
    (tmp_path / "cut.png").write_bytes(photo.read_bytes()[:200])
    Image.fromarray(np.full((8, 8), 999, np.uint16)).save(tmp_path / "deep.png")
    np.save(tmp_path / "small.npy", noise(2, 2))
    np.save(tmp_path / "reals.npy", noise(1, 3, 8, 8))
    np.save(tmp_path / "objects.npy", np.array([{}]))
    for name, cause in {
        "absent.png": "No such file",
        "empty": "holds no",
        "text.jpg": "or a picture",
        "cut.png": "Cannot read the picture",
        "deep.png": "more than 8 bits",
        "small.npy": "2x2, which does not fit",
        "reals.npy": "float32 values",
        "objects.npy": "pickled",
    }.items():
        with pytest.raises(InputError, match=cause):
            resolve(model, tmp_path / name)
    for inputs, cause in ((f"z={photo}", "'z' is no input"), ([], "takes a path"), (3, "a path")):
        with pytest.raises(InputError, match=cause):
            resolve(model, inputs)
    with pytest.raises(InputError, match="apply to pictures"):
        resolve(model, None, bgr=True)


def test_the_flags(photo, tmp_path):
    model, output = saved(taking(x=(1, 3, 12, 20)), tmp_path), tmp_path / "out.npz"
    command = ("run", model, "-o", output, "--device=cpu", "--inputs", photo)
    outcome = run_cli(*command, "--mean", "0.1,0.2,0.3", "--std", "0.5", "--bgr")
    assert "BGR, 0 to 1" in outcome.stderr
    expected = (PIXELS[..., ::-1] / 255 - [0.1, 0.2, 0.3]) / 0.5
    np.testing.assert_allclose(np.load(output)["y"][0].transpose(1, 2, 0), expected, atol=1e-5)
    assert "one set of inputs" in run_cli(*command, "--inputs", photo).stderr
    assert "--mean takes numbers" in run_cli(*command, "--mean", "red").stderr
    report = run_cli("compare", model, "--device=cpu", "--inputs", photo, "--report", photo)
    assert "would overwrite an input" in report.stderr


@pytest.mark.parametrize("channels", [3, 1])
def test_bytes_are_a_picture_however_they_are_arranged(channels, tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (8, 12, channels), np.uint8)
    planes = pixels.transpose(2, 0, 1)
    model = make_model([make_node("Relu", ["image"], ["y"])], {"image": (1, channels, 8, 12)})
    for array in (pixels, pixels[None], planes, planes[None]):
        np.save(tmp_path / "bytes.npy", array)
        found = resolve(model, tmp_path / "bytes.npy").usual["image"]
        np.testing.assert_allclose(found, planes[None] / 255, rtol=1e-6)


def test_strays_in_a_folder_are_passed_over(tmp_path):
    model = make_model([make_node("Relu", ["x"], ["y"])], {"x": (1, 3, 8, 8)})
    for name in ("Thumbs.db", "weights.h5", "clip.mpg", "._photo.png", "labels.txt"):
        (tmp_path / name).write_bytes(b"no picture")
    (tmp_path / "album.jpg").mkdir()
    (tmp_path / "photo.png").write_bytes(pictures.encoded(pictures.pixels(8, 8)))
    assert list(resolve(model, tmp_path).sets) == ["photo.png"]


def test_a_colour_ppm_is_read_only_up_to_8_bits():
    assert read_picture(io.BytesIO(b"P6 1 1 100 ddd"), "it").getpixel((0, 0)) == (255, 255, 255)
    with pytest.raises(InputError, match=r"more than 8 bits to a channel\.$"):
        read_picture(io.BytesIO(b"P6 1 1 65535 " + bytes([0, 200] * 3)), "it")


def test_a_colour_png_of_16_bits_is_refused(tmp_path):
    model = make_model([make_node("Relu", ["x"], ["y"])], {"x": (1, 3, 8, 8)})
    (tmp_path / "deep.png").write_bytes(pictures.png(1, 1, 16, b"\0" + b"\0\xff" * 3))
    with pytest.raises(InputError, match=r"deep\.png has more than 8 bits"):
        resolve(model, tmp_path)


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "BMP", "TIFF", "WEBP", "GIF", "PPM"])
@pytest.mark.filterwarnings("ignore")
def test_a_damaged_picture_is_read_or_named(kind, tmp_path):
    model = make_model([make_node("Relu", ["x"], ["y"])], {"x": (1, 3, 8, 8)})
    whole, generator = pictures.encoded(pictures.pixels(9, 7), kind), np.random.default_rng(0)
    refused = 0
    for _ in range(60):
        damaged = bytearray(whole[: generator.integers(8, 2 * len(whole))])
        damaged[generator.integers(min(len(damaged), 60))] ^= 1 << generator.integers(8)
        (path := tmp_path / f"damaged.{kind.lower()}").write_bytes(damaged)
        try:
            resolve(model, path)
        except InputError as error:
            assert path.name in str(error)
            refused += 1
    assert refused
