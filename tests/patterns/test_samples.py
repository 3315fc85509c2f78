import re
import runpy
import sys

import numpy as np
import pytest

torch = pytest.importorskip("torch")
for module in ("deform_conv2d_onnx_exporter", "skimage", "timm", "transformers"):
    pytest.importorskip(module)

from PIL import Image  # noqa: E402

from samples.networks import centernet, dinov2, swin  # noqa: E402


@pytest.fixture
def sample(tmp_path, monkeypatch, capsys):
    def run(name, *options):
        arguments = [name, "--small", "--device", "cpu", "--output", str(tmp_path), *options]
        monkeypatch.setattr(sys, "argv", arguments)
        monkeypatch.delitem(sys.modules, f"samples.{name}", raising=False)
        runpy.run_module(f"samples.{name}", run_name="__main__")
        assert np.asarray(Image.open(tmp_path / f"{name}.png")).std() > 10
        return capsys.readouterr().out

    return run


def figure(text):
    return float(re.search(r"PyTorch(?:'s)?: ([-+.e\d]+)", text)[1])


def test_segmentation(sample):
    text = sample("segmentation")
    assert "untrained" in text
    assert "1 GraftResizeArgMax" in text and "4 GraftWindowAttention" in text
    assert figure(text) > 99.9


@pytest.mark.parametrize(
    ("name", "plugins"),
    [
        ("flow", "2 GraftCorrelation"),
        ("detection", "3 GraftDeformConv, 1 GraftNms"),
        ("detr", "3 GraftDeformAttention"),
    ],
)
def test_untrained_samples(sample, name, plugins):
    text = sample(name)
    assert "untrained" in text and plugins in text
    assert figure(text) < 1e-4


def test_pretrained_embedding(sample):
    try:
        dinov2.Encoder(layers=0)
    except OSError:
        pytest.skip(f"cannot download {dinov2.CHECKPOINT}")
    text = sample("embedding")
    assert "1 GraftResize" in text
    assert figure(text) < 1e-4


@pytest.mark.slow
def test_pretrained_detr_finds_the_cup(sample, tmp_path):
    with pytest.raises(SystemExit) as stop:
        sample("photos")
    assert not stop.value.code
    assert '"name": "cup"' in (tmp_path / "found" / "results.jsonl").read_text()


def test_a_missing_photograph_is_named(sample, capsys):
    with pytest.raises(SystemExit, match="2"):
        sample("segmentation", "--image", "absent.jpg")
    assert "absent.jpg" in capsys.readouterr().err


@pytest.mark.parametrize("bins", [1, 2, 3, 6, 20])
def test_exportable_pool_is_pytorchs(bins):
    x = torch.randn(1, 2, 16, 10, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(swin.AdaptivePool(bins)(x), torch.nn.AdaptiveAvgPool2d(bins)(x))


def test_boxes_are_centred_on_their_pixels():
    heat, extent, shift = (
        torch.rand(1, 3, 6, 8),
        torch.full((1, 2, 6, 8), 2.0),
        torch.zeros(1, 2, 6, 8),
    )
    boxes, scores = centernet.decode(heat, extent, shift + 0.5)
    assert boxes[0, 1 * 8 + 5].tolist() == [22, 6, 8, 8]
    assert torch.equal(scores[0, :, 1 * 8 + 5], heat[0, :, 1, 5])
