"""Pretrained DINOv2 at a size it was not trained on: from export to a picture of its features."""

import argparse
from pathlib import Path

import numpy as np
import skimage.data
import torch
from PIL import Image

from samples import common
from samples.networks import dinov2


def principal_colours(patches: common.Array, rows: int) -> Image.Image:
    """The three principal components of the patch tokens, as red, green and blue."""
    components = np.linalg.svd(patches - patches.mean(axis=0), full_matrices=False)[0][:, :3]
    colours = 255 * (components - components.min(axis=0)) / np.ptp(components, axis=0)
    return Image.fromarray(colours.reshape(rows, -1, 3).astype(np.uint8))


def embed(arguments: argparse.Namespace) -> None:
    rows, columns, layers = (8, 12, 2) if arguments.small else (32, 48, 12)
    picture = common.photograph(
        arguments.image, skimage.data.chelsea(), rows * dinov2.PATCH, columns * dinov2.PATCH
    )
    network = dinov2.Encoder(layers)

    path = arguments.output / "embedding.onnx"
    dinov2.export_encoder(network, path)
    image = common.as_batch(picture)
    tokens = common.run(path, {"image": image}, arguments)["tokens"]

    with torch.no_grad():
        expected = network(torch.from_numpy(image)).numpy()
    print(f"Relative error against PyTorch: {common.relative_error(tokens, expected):.1e}")

    colours = principal_colours(tokens[0, 1:], rows).resize(picture.size, Image.Resampling.NEAREST)
    common.save(common.side_by_side(picture, colours), path.with_suffix(".png"))


if __name__ == "__main__":
    parser = common.argument_parser(__doc__)
    parser.add_argument("--image", type=Path, help="a photograph of your own")
    common.launch(parser, embed)
