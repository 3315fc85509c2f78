"""Swin-T + UPerNet from `transformers`, from an image to a label map."""

from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from samples.networks.export import export
from samples.networks.weights import randomise, report_unavailable

CHECKPOINT = "openmmlab/upernet-swin-tiny"


class AdaptivePool(nn.Module):
    """AdaptiveAvgPool2d that also exports when its bins do not divide the input."""

    def __init__(self, bins: int) -> None:
        super().__init__()
        self.bins = bins

    def forward(self, x: Tensor) -> Tensor:
        height, width = int(x.shape[2]), int(x.shape[3])
        if height % self.bins == 0 and width % self.bins == 0:
            return nn.functional.avg_pool2d(x, (height // self.bins, width // self.bins))
        return self._averages(height) @ x @ self._averages(width).T

    def _averages(self, extent: int) -> Tensor:
        rows = []
        for index in range(self.bins):
            start, stop = index * extent // self.bins, -(-(index + 1) * extent // self.bins)
            rows.append([(start <= i < stop) / (stop - start) for i in range(extent)])
        return torch.tensor(rows)


class Segmenter(nn.Module):
    def __init__(self, model: Any, trained: bool) -> None:
        super().__init__()
        for block, bins in zip(
            model.decode_head.psp_modules.blocks, model.config.pool_scales, strict=True
        ):
            block.layers[0] = AdaptivePool(bins)
        model.auxiliary_head = None
        self.model = model
        self.trained = trained

    def forward(self, image: Tensor) -> Tensor:
        logits: Tensor = self.model(image).logits
        return logits.argmax(dim=1)


def pretrained() -> Segmenter:
    """The ADE20K checkpoint, or the untrained network where it cannot be loaded."""
    try:
        model = transformers.UperNetForSemanticSegmentation.from_pretrained(CHECKPOINT)
    except OSError as error:
        report_unavailable(CHECKPOINT, error)
        return untrained()
    return Segmenter(model, trained=True)


def untrained(small: bool = False) -> Segmenter:
    """Swin-T with pool scales 1, 2, 4 and 8. `small` is a two-stage miniature."""
    torch.manual_seed(0)
    depths = [2, 2] if small else [2, 2, 6, 2]
    width = 32 if small else 96
    backbone = transformers.SwinConfig(
        embed_dim=width,
        depths=depths,
        num_heads=[(width // 32) << stage for stage in range(len(depths))],
        out_features=[f"stage{stage + 1}" for stage in range(len(depths))],
    )
    config = transformers.UperNetConfig(
        backbone_config=backbone,
        hidden_size=32 if small else 512,
        pool_scales=[1, 2, 4, 8],
        use_auxiliary_head=False,
    )
    config.num_labels = 150
    model = transformers.UperNetForSemanticSegmentation(config)
    randomise(model)
    for name, parameter in model.named_parameters():
        if name.endswith("relative_position_bias_table"):
            nn.init.normal_(parameter, std=0.5)
    return Segmenter(model, trained=False)


def export_segmenter(network: Segmenter, path: Path, size: int = 512) -> None:
    export(network, path, {"image": (1, 3, size, size)}, ["labels"])
