"""A flow network with the proportions of PWC-Net (Sun et al., 2018), in plain PyTorch."""

from itertools import pairwise
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

from samples.networks.export import export
from samples.networks.weights import randomise

PYRAMID = (16, 32, 64, 96, 128, 196)
DECODER = (128, 128, 96, 64, 32)
CONTEXT = ((128, 1), (128, 2), (128, 4), (96, 8), (64, 16), (32, 1))
SLOPE = 0.1
# The network predicts flow in units of this many full-resolution pixels.
FLOW_UNIT = 20.0


def cost_volume(first: Tensor, second: Tensor, radius: int) -> Tensor:
    height, width = first.shape[2:]
    padded = functional.pad(second, [radius] * 4)
    costs = [
        (first * padded[:, :, y : y + height, x : x + width]).mean(dim=1, keepdim=True)
        for y in range(2 * radius + 1)
        for x in range(2 * radius + 1)
    ]
    return torch.cat(costs, dim=1)


def warp(features: Tensor, flow: Tensor) -> Tensor:
    """Sample `features` at each pixel's position plus its flow, which is in pixels, x first."""
    height, width = int(features.shape[2]), int(features.shape[3])
    rows, columns = torch.meshgrid(torch.arange(height), torch.arange(width), indexing="ij")
    centres = torch.stack([columns, rows], dim=-1).float() + 0.5
    grid = (centres + flow.permute(0, 2, 3, 1)) * torch.tensor([2 / width, 2 / height]) - 1
    return functional.grid_sample(features, grid, align_corners=False)


def convolution(inputs: int, outputs: int, stride: int = 1, dilation: int = 1) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 3, stride, padding=dilation, dilation=dilation),
        nn.LeakyReLU(SLOPE),
    )


class Decoder(nn.Module):
    """Densely connected convolutions that estimate one pyramid level's flow."""

    def __init__(self, channels: int, widths: tuple[int, ...]) -> None:
        super().__init__()
        self.layers = nn.ModuleList()
        for width in widths:
            self.layers.append(convolution(channels, width))
            channels += width
        self.channels = channels
        self.flow = nn.Conv2d(channels, 2, 3, padding=1)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        for layer in self.layers:
            x = torch.cat([layer(x), x], dim=1)
        return self.flow(x), x


class FlowNetwork(nn.Module):
    """Untrained. `small` is a miniature with three pyramid levels and a radius of 2."""

    def __init__(self, small: bool = False) -> None:
        super().__init__()
        torch.manual_seed(0)
        pyramid, widths = (PYRAMID[:3], DECODER[-1:]) if small else (PYRAMID, DECODER)
        self.radius = 2 if small else 4
        self.pyramid = nn.ModuleList(
            nn.Sequential(convolution(a, b, stride=2), convolution(b, b), convolution(b, b))
            for a, b in pairwise((3, *pyramid))
        )
        costs = (2 * self.radius + 1) ** 2
        decoders = [Decoder(costs, widths)]
        decoders += [Decoder(costs + channels + 4, widths) for channels in pyramid[-2:0:-1]]
        self.decoders = nn.ModuleList(decoders)
        self.up_flow = nn.ModuleList(nn.ConvTranspose2d(2, 2, 4, 2, 1) for _ in decoders[1:])
        self.up_features = nn.ModuleList(
            nn.ConvTranspose2d(decoder.channels, 2, 4, 2, 1) for decoder in decoders[:-1]
        )
        self.context = nn.Sequential()
        channels = decoders[-1].channels
        for width, dilation in CONTEXT[-1:] if small else CONTEXT:
            self.context.append(convolution(channels, width, dilation=dilation))
            channels = width
        self.context.append(nn.Conv2d(channels, 2, 3, padding=1))

        randomise(self)
        # Random flow of a few pixels, as between real frames, not of hundreds.
        for decoder in decoders:
            decoder.flow.weight.data *= 0.1

    def _features(self, image: Tensor) -> list[Tensor]:
        levels = []
        for level in self.pyramid:
            image = level(image)
            levels.append(image)
        return levels

    def _costs(self, first: Tensor, second: Tensor) -> Tensor:
        return functional.leaky_relu(cost_volume(first, second, self.radius), SLOPE)

    def forward(self, first: Tensor, second: Tensor) -> Tensor:
        firsts, seconds = self._features(first), self._features(second)
        flow, hidden = self.decoders[0](self._costs(firsts[-1], seconds[-1]))
        for step, level in enumerate(range(len(firsts) - 2, 0, -1)):
            flow, hidden = self.up_flow[step](flow), self.up_features[step](hidden)
            warped = warp(seconds[level], flow * (FLOW_UNIT / 2 ** (level + 1)))
            parts = [self._costs(firsts[level], warped), firsts[level], flow, hidden]
            flow, hidden = self.decoders[step + 1](torch.cat(parts, dim=1))
        flow = (flow + self.context(hidden)) * FLOW_UNIT
        return functional.interpolate(flow, scale_factor=4.0, mode="bilinear")


def export_flow(network: FlowNetwork, path: Path, size: tuple[int, int] = (448, 1024)) -> None:
    export(network, path, {"first": (1, 3, *size), "second": (1, 3, *size)}, ["flow"])
