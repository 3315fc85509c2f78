"""Ultralytics' own exports of its untrained models, which are made to find a few things."""

import shutil
import tempfile
from pathlib import Path

import pytest

FOLDER = Path(__file__).parents[2] / "build" / "ultralytics"
_CANDIDATES = 40


def photograph(name="bus.jpg"):
    return Path(pytest.importorskip("ultralytics").__file__).parent / "assets" / name


def exported(name, size=160, **settings):
    """The ONNX file of a model such as "yolo11n-seg", exported once."""
    path = FOLDER / "-".join([name, str(size), *(f"{k}{v}" for k, v in settings.items())])
    path = path.with_suffix(".onnx")
    if not path.exists():
        FOLDER.mkdir(parents=True, exist_ok=True)
        with (
            tempfile.TemporaryDirectory(dir=FOLDER) as folder,
            pytest.MonkeyPatch.context() as patch,
        ):
            patch.chdir(folder)
            options = {"imgsz": size, "opset": 17, "simplify": False, **settings}
            shutil.move(_awake(name, size).export(format="onnx", **options), path)
    return path


def _awake(name, size):
    """With its initial statistics, a network gives the same for every picture."""
    torch, cv2, ultralytics = map(pytest.importorskip, ("torch", "cv2", "ultralytics"))
    from ultralytics.data.augment import LetterBox

    torch.manual_seed(0)
    yolo = (ultralytics.RTDETR if "detr" in name else ultralytics.YOLO)(f"{name}.yaml")
    network = yolo.model.eval()
    photos = [cv2.imread(str(photograph(each))) for each in ("bus.jpg", "zidane.jpg")]
    batch = torch.stack([torch.from_numpy(LetterBox(size)(image=each)) for each in photos])
    batch = batch.flip(3).permute(0, 3, 1, 2) / 255

    def calibrate(norm, inputs):
        # One scale for all channels, and a shift into SiLU's straight part, keep it from chaos.
        norm.running_mean[:] = inputs[0].mean((0, 2, 3))
        norm.running_var[:] = inputs[0].var((0, 2, 3)).mean()
        norm.weight[:], norm.bias[:] = 0.5, 1

    def find_a_few(layer, inputs, logits):
        mean, gain = logits.mean((0, 2, 3), keepdim=True), 1 / logits.std((0, 2, 3)).mean()
        cut = ((logits - mean) * gain).amax(1).flatten().topk(_CANDIDATES // 2).values[-1]
        layer.weight *= gain
        layer.bias[:] = (layer.bias - mean.flatten()) * gain - cut - 1

    hooks = []
    for path, layer in network.named_modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            hooks.append(layer.register_forward_pre_hook(calibrate))
        elif path.endswith(("cv3.0.2", "cv3.1.2")) and isinstance(layer, torch.nn.Conv2d):
            hooks.append(layer.register_forward_hook(find_a_few))
    with torch.no_grad():
        network(batch)
    for hook in hooks:
        hook.remove()
    return yolo
