"""Window attention, beside the same steps in PyTorch around its fused attention kernel."""

import functools
import itertools
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.harness import Case

DEPTH = 32
MASK = -100.0
# Of plain attention, and of cosine attention as Swin V2 starts it.
SCALES = (DEPTH**-0.5, 10.0)
# Batch, side, heads and window: Swin-T's four stages at 512x512, a batch, and the windows of
# Swin V2, Swin-L and HAT.
PROBLEMS = (
    (1, 128, 3, 7),
    (1, 64, 6, 7),
    (1, 32, 12, 7),
    (1, 16, 24, 7),
    (16, 128, 3, 7),
    (8, 64, 3, 8),
    (8, 96, 6, 12),
    (8, 64, 6, 16),
)


def _windows(tokens: Tensor, window: int) -> Tensor:
    batch, side, _, channels = tokens.shape
    cut = tokens.view(batch, side // window, window, side // window, window, channels)
    return cut.transpose(2, 3).reshape(batch, -1, window**2, channels)


def _mask(side: int, window: int, device: torch.device) -> Tensor:
    """For each window of the padded map: [windows, 1, tokens, tokens]."""
    wrapped = torch.arange(side, device=device) >= side - window // 2
    regions = _windows((2 * wrapped[:, None] + wrapped).view(1, side, side, 1), window)[0]
    return MASK * (regions != regions.mT)[:, None]


def by_steps(qkv: Tensor, table: Tensor, fill: Tensor, window: int, cosine: bool) -> Tensor:
    """`table` holds the bias and the mask of every window in the batch."""
    batch, side, _, channels = qkv.shape
    count, shift = -(-side // window), window // 2
    padded = fill.expand(batch, count * window, count * window, channels).clone()
    padded[:, :side, :side] = qkv
    cut = _windows(padded.roll((-shift, -shift), (1, 2)), window)
    query, key, value = cut.view(-1, window**2, 3, table.shape[1], DEPTH).permute(2, 0, 3, 1, 4)
    if cosine:
        query, key = functional.normalize(query, dim=-1), functional.normalize(key, dim=-1)
    table = table[..., : window**2]
    mixed = functional.scaled_dot_product_attention(query, key, value, table, scale=SCALES[cosine])
    joined = mixed.transpose(1, 2).reshape(batch, count, count, window, window, -1).transpose(2, 3)
    whole = joined.reshape(batch, count * window, count * window, -1)
    return whole.roll((shift, shift), (1, 2))[:, :side, :side].contiguous()


def _case(batch: int, side: int, heads: int, window: int, dtype: torch.dtype, cosine: bool) -> Case:
    channels, tokens = 3 * heads * DEPTH, window**2
    # The rows of the bias are whole packs of 8, as the rewrite makes them.
    shapes = [(batch, side, side, channels), (1, heads, tokens, tokens + -tokens % 8), (channels,)]
    qkv, bias, fill = inputs = [torch.randn(shape, dtype=dtype, device="cuda") for shape in shapes]
    mask = functional.pad(_mask(side + -side % window, window, bias.device), (0, -tokens % 8))
    table = (bias + mask).to(dtype).repeat(batch, 1, 1, 1)
    peer = functools.partial(by_steps, window=window, cosine=cosine)
    attributes = {"window": [window] * 2, "shift": [window // 2] * 2, "mask": MASK}
    return Case(
        f"WindowAttention {batch}x{side}x{side}, {heads} heads, window {window}"
        + ", cosine" * cosine,
        "GraftWindowAttention",
        inputs,
        attributes | {"scale": SCALES[cosine], "cosine": int(cosine)},
        {"PyTorch": lambda: peer(qkv, table, fill)},
        reference=lambda: peer(qkv.float(), table.float(), fill.float()),
        compiled=(lambda qkv, _, fill: peer(qkv, table, fill)) if batch == 16 else None,
    )


def cases() -> Iterator[Case]:
    kinds = ((torch.float32, False), (torch.float16, False), (torch.float16, True))
    for problem, kind in itertools.product(PROBLEMS, kinds):
        yield _case(*problem, *kind)
