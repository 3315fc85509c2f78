"""The catalogue's RAFT for frames of any size, and its outputs where the volume does not fit."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torchvision.models.optical_flow import raft

from benchmarks.whole_models import networks, weights
from benchmarks.whole_models.catalogue import MODELS, Shape
from samples.networks.export import export as trace


class RowByRow(raft.CorrBlock):  # type: ignore[misc]
    """torchvision's lookup, in the volume of one row of one pair of frames at a time."""

    def build_pyramid(self, first: Tensor, second: Tensor) -> None:
        (self.first,), (self.second,) = first, second

    def index_pyramid(self, centroids_coords: Tensor) -> Tensor:
        rows = []
        for row, centres in zip(self.first.unbind(1), centroids_coords.split(1, 2), strict=True):
            volume = torch.einsum("cx,chw->xhw", row, self.second) / len(row) ** 0.5
            self.corr_pyramid = [volume[:, None]]
            while len(self.corr_pyramid) < self.num_levels:
                self.corr_pyramid.append(functional.avg_pool2d(self.corr_pyramid[-1], 2))
            rows.append(super().index_pyramid(centres))
        return torch.cat(rows, 2)


@torch.no_grad()
def export(path: Path, frames: Sequence[str], shape: Shape, small: bool = False) -> None:
    """Writes the ONNX file, and beside it inputs of this shape and their flow."""
    torch.manual_seed(0)
    network, traced = networks.raft(small), MODELS["raft"].small
    weights.steady(network.model)
    weights.calibrate(network, [torch.randn(traced) for _ in frames])
    axes = {name: {2: "height", 3: "width"} for name in frames}
    trace(network, path, dict.fromkeys(frames, traced), ["flow"], axes)

    inputs: dict[str, Any] = {name: torch.randn(shape) for name in frames}
    device = "cuda" if torch.cuda.is_available() else "cpu"
    network.model.corr_block = RowByRow()
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        flow = network.to(device)(*(frame.to(device) for frame in inputs.values()))
    np.savez(path.with_suffix(".npz"), **inputs)
    np.savez(path.with_suffix(".expected.npz"), flow=flow.cpu().numpy())
