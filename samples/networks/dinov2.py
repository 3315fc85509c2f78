"""The first layers of DINOv2, which resizes its position embeddings to fit each image."""

from pathlib import Path

import transformers
from torch import Tensor, nn

from samples.networks.export import export

CHECKPOINT = "facebook/dinov2-small"
PATCH = 14


class Encoder(nn.Module):
    def __init__(self, layers: int) -> None:
        super().__init__()
        self.model = transformers.Dinov2Model.from_pretrained(CHECKPOINT)
        self.model.encoder.layer = self.model.encoder.layer[:layers]

    def forward(self, image: Tensor) -> Tensor:
        tokens: Tensor = self.model(image).last_hidden_state
        return tokens


def export_encoder(network: Encoder, path: Path) -> None:
    """Height and width stay symbolic, so the bicubic Resize runs in the engine."""
    axes = {"image": {2: "height", 3: "width"}, "tokens": {1: "tokens"}}
    export(network, path, {"image": (1, 3, 16 * PATCH, 22 * PATCH)}, ["tokens"], axes)
