"""Makes random weights as steady as trained ones, so that an error in the outputs means a fault."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

# Fewer values of a channel than this give no useful statistics.
_FEWEST_VALUES = 17


def wake(model: nn.Module) -> None:
    """Fills the weights that start at zero, which would hide the branches behind them."""
    for name, weight in model.named_parameters():
        if weight.ndim > 1 and not weight.any():
            weight.normal_(std=0.02)
        elif "norm" in name and name.endswith("weight") and not weight.any():
            weight.fill_(0.5)


def calibrate(network: nn.Module, inputs: Sequence[Tensor]) -> None:
    """Fits every batch normalisation, frozen or not, to these inputs."""

    def fit(norm: Any, given: tuple[Tensor]) -> None:
        (x,) = given
        if x[:, 0].numel() < _FEWEST_VALUES:
            return
        if isinstance(norm, nn.BatchNorm2d):
            norm.momentum = 1.0
            norm.train()
        else:
            norm.running_var, norm.running_mean = torch.var_mean(x, (0, 2, 3))

    hooks = [norm.register_forward_pre_hook(fit) for norm in _batch_norms(network)]
    network.eval()(*inputs)
    for hook in hooks:
        hook.remove()
    network.eval()


def steady(model: Any) -> None:
    """Removes the ways in which random weights amplify rounding and trained ones do not."""
    for norm in _batch_norms(model):
        # Normalising after a Relu that cuts half its inputs makes errors 1.2 times as large
        # at every layer. After one that cuts 7%, the factor is 1.02.
        norm.weight.uniform_(0.4, 0.6)
        norm.bias.uniform_(0.6, 0.9)
    for name, layer in model.named_modules():
        if name.endswith("flow_head.conv2"):
            # Flow of several pixels, as between real frames. A fraction of one drowns in rounding.
            layer.weight.mul_(4)
        elif name.endswith("cross_attn.out_proj"):
            # Mask2Former masks this attention by a threshold, which rounding sometimes crosses.
            layer.weight.mul_(0.03)
        elif name.endswith("enc_score_head"):
            _separate_ranks(layer, model.config.num_queries)


def _separate_ranks(head: nn.Linear, queries: int) -> None:
    """Spaces out the scores by which a DETR picks its queries, at the cost of one Add.

    Thousands of random scores nearly tie, so rounding would pick other queries, in another order.
    The tokens that score highest on the first input get a fixed lead of one for each rank.
    """
    head.weight.mul_(0.01)

    def add_lead(head: Any, _: Any, scores: Tensor) -> Tensor:
        if not hasattr(head, "lead"):
            best = scores[0].amax(-1).topk(queries).indices
            head.lead = torch.zeros(scores.shape[1], 1)
            head.lead[best, 0] = torch.arange(queries, 0.0, -1)
        return scores + head.lead

    head.register_forward_hook(add_lead)


def _batch_norms(model: nn.Module) -> list[Any]:
    return [layer for layer in model.modules() if getattr(layer, "running_var", None) is not None]
