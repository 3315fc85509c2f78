"""A PWC-Net style network: from export to a flow picture of two photographs."""

import argparse
from pathlib import Path

import numpy as np
import skimage.data
import torch
from PIL import Image

from samples import common
from samples.networks import pwc


def flow_picture(flow: common.Array) -> Image.Image:
    """Hue is the direction and saturation the length, as on the Middlebury colour wheel."""
    length = np.hypot(*flow)
    direction = np.arctan2(flow[1], flow[0]) / (2 * np.pi) % 1
    return common.from_hsv(direction, length / max(length.max(), 1e-6))


def estimate(arguments: argparse.Namespace) -> None:
    size = (64, 96) if arguments.small else (448, 1024)
    frames = [
        common.photograph(path, default, *size)
        for path, default in zip(arguments.images, skimage.data.stereo_motorcycle(), strict=False)
    ]
    network = pwc.FlowNetwork(arguments.small)
    print("The weights are untrained, so the flow is not the scene's motion.")

    path = arguments.output / "flow.onnx"
    pwc.export_flow(network, path, size)
    first, second = (common.as_batch(frame) for frame in frames)
    flow = common.run(path, {"first": first, "second": second}, arguments)["flow"]

    with torch.no_grad():
        expected = network(torch.from_numpy(first), torch.from_numpy(second)).numpy()
    print(f"Relative error against PyTorch: {common.relative_error(flow, expected):.1e}")
    common.save(common.side_by_side(frames[0], flow_picture(flow[0])), path.with_suffix(".png"))


if __name__ == "__main__":
    parser = common.argument_parser(__doc__)
    parser.add_argument(
        "--images", type=Path, nargs=2, default=[None, None], help="two frames of your own"
    )
    common.launch(parser, estimate)
