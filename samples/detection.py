"""A CenterNet style detector with deformable convolutions: from export to boxes."""

import argparse
from pathlib import Path

import numpy as np
import skimage.data
import torch
from numpy.lib.stride_tricks import sliding_window_view
from PIL import ImageDraw

from samples import common
from samples.networks import centernet

Box = tuple[float, float, float, float]


def strongest_boxes(
    heat: common.Array, extent: common.Array, shift: common.Array, count: int = 10
) -> list[Box]:
    """Left, top, right and bottom, in pixels, at the highest local peaks of the heat maps."""
    padded = np.pad(heat, [(0, 0), (1, 1), (1, 1)])
    peaks = heat * (heat == sliding_window_view(padded, (3, 3), axis=(1, 2)).max(axis=(3, 4)))
    boxes = []
    for index in np.argsort(peaks, axis=None)[-count:]:
        _, row, column = np.unravel_index(index, peaks.shape)
        x, y = (np.array([column, row]) + shift[:, row, column]) * centernet.STRIDE
        width, height = np.abs(extent[:, row, column]) * centernet.STRIDE
        boxes.append((x - width / 2, y - height / 2, x + width / 2, y + height / 2))
    return boxes


def detect(arguments: argparse.Namespace) -> None:
    size = 128 if arguments.small else 512
    picture = common.photograph(arguments.image, skimage.data.coffee(), size, size)
    network = centernet.Detector(pretrained=not arguments.small)
    untrained = "The neck and the heads are" if network.trained_backbone else "The weights are"
    print(f"{untrained} untrained, so the boxes mean nothing.")

    path = arguments.output / "detection.onnx"
    centernet.export_detector(network, path, size)
    image = common.as_batch(picture)
    outputs = common.run(path, {"image": image}, arguments)
    maps = [outputs[name] for name in ("heat", "extent", "shift")]

    with torch.no_grad():
        expected = network(torch.from_numpy(image))
    error = max(common.relative_error(a, b.numpy()) for a, b in zip(maps, expected, strict=True))
    print(f"Relative error against PyTorch: {error:.1e}")

    canvas = ImageDraw.Draw(picture)
    for box in strongest_boxes(maps[0][0], maps[1][0], maps[2][0]):
        canvas.rectangle(box, outline="lime", width=2)
    common.save(picture, path.with_suffix(".png"))


if __name__ == "__main__":
    parser = common.argument_parser(__doc__)
    parser.add_argument("--image", type=Path, help="a photograph of your own")
    common.launch(parser, detect)
