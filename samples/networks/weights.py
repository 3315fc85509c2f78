"""Seeded random weights for networks that have no trained ones at hand."""

import sys

import torch
from torch import nn


@torch.no_grad()
def randomise(network: nn.Module) -> None:
    """Keep activations near unit size, and leave no bias at zero nor scale at one.

    Default initialisers do neither, which would hide mistakes from a comparison.
    """
    for layer in network.modules():
        if isinstance(layer, nn.Conv2d):
            nn.init.kaiming_normal_(layer.weight)
        elif isinstance(layer, nn.ConvTranspose2d):
            taps = layer.weight[:, 0].numel() / (layer.stride[0] * layer.stride[1])
            layer.weight.normal_(std=(2 / taps) ** 0.5)
        elif isinstance(layer, nn.Linear):
            layer.weight.normal_(std=layer.in_features**-0.5)
        elif isinstance(layer, nn.BatchNorm2d | nn.LayerNorm):
            layer.weight.uniform_(0.6, 1.0)
        else:
            continue
        if layer.bias is not None:
            layer.bias.normal_(std=0.05)


def report_unavailable(checkpoint: str, error: Exception) -> None:
    print(
        f"Could not load {checkpoint} ({type(error).__name__}). Using seeded random weights.",
        file=sys.stderr,
    )
