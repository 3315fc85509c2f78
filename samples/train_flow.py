"""Train a tiny flow network on shifted photographs, then export, build and compare it."""

import argparse
import subprocess
import sys

import numpy as np
import skimage.data
import torch
from torch import Tensor, nn

import trtgraft.torch as graft
from samples import common

REACH = 3
"""The largest shift, in pixels."""
SHARPNESS = 20


class TinyFlow(nn.Module):
    """Matches learnt features, and turns a half-size cost volume into a flow in pixels."""

    def __init__(self, width: int = 12) -> None:
        super().__init__()
        self.encode = nn.Conv2d(3, width, 3, bias=False)
        self.correlate = graft.Correlation(
            max_displacement=REACH, stride1=2, pad=REACH, reduction="sum"
        )
        self.decode = nn.Conv2d((2 * REACH + 1) ** 2, width, 1)
        self.offsets = nn.Conv2d(width, 18, 1)
        self.predict = graft.DeformConv2d(width, 2, 3, padding=1)

    def describe(self, frame: Tensor) -> Tensor:
        """Unit vectors of the local texture, whatever its brightness and contrast."""
        padded = graft.pad(frame, (2, 2, 2, 2), "reflect")
        detail = padded[..., 1:-1, 1:-1] - nn.functional.avg_pool2d(padded, 3, 1)
        return nn.functional.normalize(self.encode(detail), eps=1e-3)

    def forward(self, first: Tensor, second: Tensor) -> Tensor:
        costs = self.correlate(self.describe(first), self.describe(second))
        matches = (SHARPNESS * nn.functional.avg_pool2d(costs, 5, 1, 2)).softmax(1)
        features = self.decode(matches)
        flow = REACH * self.predict(features, self.offsets(features).tanh())
        return graft.interpolate(flow, scale_factor=2, mode="bilinear")


def load_photograph(pixels: common.Array, device: str) -> Tensor:
    batch = torch.from_numpy(common.as_batch(common.photograph(None, pixels, 512, 512))).to(device)
    return graft.interpolate(batch, 128, mode="bilinear", antialias=True)


def shifted_pairs(photograph: Tensor, count: int, side: int) -> tuple[Tensor, Tensor, Tensor]:
    """Random crops, the same crops with their contents moved, and the motion as x and y."""
    extent = photograph.shape[-1]
    corner = REACH + torch.rand(count, 1, 1, 2) * (extent - side - 2 * REACH)
    shift = REACH * (2 * torch.rand(count, 1, 1, 2) - 1)
    pixels = torch.stack(torch.meshgrid(*[torch.arange(side)] * 2, indexing="xy"), -1) + corner

    def crop(positions: Tensor) -> Tensor:
        grid = (2 * positions / (extent - 1) - 1).to(photograph.device).view(1, -1, side, 2)
        strip = graft.grid_sample(photograph, grid, align_corners=True)
        return strip.view(3, count, side, side).transpose(0, 1).contiguous()

    return crop(pixels), crop(pixels - shift), shift.permute(0, 3, 1, 2).to(photograph.device)


def endpoint_error(network: nn.Module, first: Tensor, second: Tensor, shift: Tensor) -> Tensor:
    return (network(first, second) - shift).norm(dim=1).mean()


def trtgraft(*arguments: object) -> None:
    words = list(map(str, arguments))
    print(f"$ trtgraft {' '.join(words)}", flush=True)
    if status := subprocess.call([sys.executable, "-m", "trtgraft", *words]):
        raise SystemExit(status)


def train_and_deploy(arguments: argparse.Namespace) -> None:
    if arguments.device == "cuda" and not torch.cuda.is_available():
        raise OSError("PyTorch sees no GPU; pass --device cpu")
    torch.manual_seed(0)
    steps, batch, side = (100, 8, 24) if arguments.small else (600, 32, 32)
    training = load_photograph(skimage.data.astronaut(), arguments.device)
    unseen = shifted_pairs(load_photograph(skimage.data.chelsea(), arguments.device), 32, side)
    network = TinyFlow().to(arguments.device)
    optimiser = torch.optim.Adam(network.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 2e-2, total_steps=steps)

    with torch.no_grad():
        before = endpoint_error(network.eval(), *unseen)
    network.train()
    for _ in range(steps):
        optimiser.zero_grad()
        endpoint_error(network, *shifted_pairs(training, batch, side)).backward()
        optimiser.step()
        schedule.step()
    with torch.no_grad():
        after = endpoint_error(network.eval(), *unseen)
    print(f"Error on an unseen photograph: {before:.2f} pixels before, {after:.2f} after.")

    arguments.output.mkdir(parents=True, exist_ok=True)
    model = arguments.output / "tiny_flow.onnx"
    engine, inputs = model.with_suffix(".engine"), model.with_suffix(".npz")
    frames = {"first": unseen[0][:1], "second": unseen[1][:1]}
    np.savez(inputs, **{name: frame.cpu().numpy() for name, frame in frames.items()})
    names = {"input_names": list(frames), "output_names": ["flow"]}
    torch.onnx.export(network, tuple(frames.values()), model, **names, dynamo=True, verbose=False)

    trtgraft("build", model, "-o", engine, *(["--fp16"] if arguments.fp16 else []))
    subject = ("--engine", engine) if arguments.device == "cuda" else ("--device", "cpu")
    trtgraft("compare", model, "--inputs", inputs, *subject)


if __name__ == "__main__":
    common.launch(common.argument_parser(__doc__), train_and_deploy)
