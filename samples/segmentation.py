"""Swin-T + UPerNet: from export to a coloured label picture of a photograph."""

import argparse
from pathlib import Path

import skimage.data
import torch
from PIL import Image

from samples import common
from samples.networks import swin

# Stepping round the colour wheel by this fraction keeps neighbouring labels far apart.
GOLDEN_RATIO = 0.618034


def segment(arguments: argparse.Namespace) -> None:
    size = 64 if arguments.small else 512
    picture = common.photograph(arguments.image, skimage.data.astronaut(), size, size)
    network = swin.untrained(small=True) if arguments.small else swin.pretrained()
    if not network.trained:
        print("The weights are untrained, so the labels mean nothing.")

    path = arguments.output / "segmentation.onnx"
    swin.export_segmenter(network, path, size)
    image = common.as_batch(picture)
    labels = common.run(path, {"image": image}, arguments)["labels"]

    with torch.no_grad():
        expected = network(torch.from_numpy(image)).numpy()
    print(f"Labels equal to PyTorch's: {(labels == expected).mean():.2%}")

    colours = common.from_hsv(labels[0] * GOLDEN_RATIO % 1, 0.8)
    overlay = Image.blend(picture, colours, 0.6)
    common.save(common.side_by_side(picture, overlay), path.with_suffix(".png"))


if __name__ == "__main__":
    parser = common.argument_parser(__doc__)
    parser.add_argument("--image", type=Path, help="a photograph of your own")
    common.launch(parser, segment)
