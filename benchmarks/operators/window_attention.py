"""Window attention, beside the same steps in PyTorch around its fused attention kernel."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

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
# Side, heads, their channels, window, the kind of bias, and further attributes: SAM, SAM2, HAT and
# MaxViT, on one picture.
UNSHIFTED: tuple[tuple[int, int, int, int, str, dict[str, Any]], ...] = (
    (64, 12, 64, 14, "relative", {}),
    (64, 12, 64, 64, "relative", {}),
    (64, 16, 80, 64, "relative", {}),
    (64, 12, 64, 64, "no", {}),
    (256, 1, 96, 8, "no", {}),
    (256, 2, 96, 8, "no", {"pool": [2, 2]}),
    (128, 2, 96, 4, "no", {}),
    (64, 4, 96, 14, "no", {}),
    (64, 4, 96, 64, "no", {}),
    (256, 6, 32, 16, "table", {"overlap": [4, 4]}),
    (128, 2, 32, 16, "table", {"grid": 1}),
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


def by_unfolding(
    qkv: Tensor,
    bias: Tensor,
    fill: Tensor,
    relative: Tensor | None = None,
    *,
    window: Sequence[int],
    overlap: Sequence[int] = (0, 0),
    pool: Sequence[int] = (1, 1),
    grid: int = 0,
) -> Tensor:
    """The plugin with no shift, and with PyTorch's usual scale."""
    (batch, height, width, _), heads = qkv.shape, bias.shape[1]
    (tall, wide), (up, left) = window, overlap
    rows, columns = -(-height // tall), -(-width // wide)
    padded = fill.expand(batch, rows * tall + 2 * up, columns * wide + 2 * left, -1).clone()
    padded[:, up : up + height, left : left + width] = qkv
    if grid:
        cut = padded.view(batch, tall, rows, wide, columns, -1).permute(0, 2, 4, 5, 1, 3)
    else:
        cut = padded.unfold(1, tall + 2 * up, tall).unfold(2, wide + 2 * left, wide)
    query, key, value = cut.flatten(0, 2).chunk(3, dim=1)
    query = query[..., up : up + tall, left : left + wide]
    query = functional.max_pool2d(query, list(pool)) if max(pool) > 1 else query
    sides = query.shape[2:]
    query, key, value = (
        x.flatten(2).unflatten(1, (heads, -1)).mT.contiguous() for x in (query, key, value)
    )
    table = bias[..., : key.shape[2]] if bias.shape[3] > 1 else None
    if relative is not None:
        i, j = (torch.arange(side, device=qkv.device) for side in window)
        square = query.unflatten(2, window)
        down = torch.einsum("nhijc,ikc->nhijk", square, relative[i[:, None] - i + tall - 1])
        across = torch.einsum("nhijc,jkc->nhijk", square, relative[j[:, None] - j - wide])
        terms = (down[..., None] + across[..., None, :]).flatten(4).flatten(2, 3)
        table = terms if table is None else table + terms
    mixed = functional.scaled_dot_product_attention(query, key, value, table)
    mixed = mixed.transpose(1, 2).reshape(batch, rows, columns, *sides, -1)
    joined = mixed.permute(0, 3, 1, 4, 2, 5) if grid else mixed.transpose(2, 3)
    whole = joined.reshape(batch, rows * sides[0], columns * sides[1], -1)
    return whole[:, : height // pool[0], : width // pool[1]].contiguous()


def _unshifted_case(
    side: int, heads: int, depth: int, window: int, bias: str, more: dict[str, Any]
) -> Case:
    keys = (window + 2 * more.get("overlap", [0])[0]) ** 2
    table = (window**2, keys) if bias == "table" else (1, 1)
    shapes = [(1, side, side, 3 * heads * depth), (1, heads, *table), (3 * heads * depth,)]
    inputs = [torch.randn(shape, dtype=torch.float16, device="cuda") for shape in shapes]
    attributes = {"window": [window] * 2, **more}
    peer = functools.partial(by_unfolding, **attributes)
    if bias == "relative":
        inputs.append(inputs[0].new_empty(4 * window - 2, depth).normal_(std=0.1))
        attributes["optional_inputs"] = "relative"
    label = f"WindowAttention 1x{side}x{side}, {heads} heads of {depth}, window {window}"
    return Case(
        ", ".join([label, f"{bias} bias", *more]),
        "GraftWindowAttention",
        inputs,
        attributes | {"scale": depth**-0.5},
        {"PyTorch": lambda: peer(*inputs)},
        reference=lambda: peer(*(tensor.float() for tensor in inputs)),
    )


def cases() -> Iterator[Case]:
    kinds = ((torch.float32, False), (torch.float16, False), (torch.float16, True))
    for problem, kind in itertools.product(PROBLEMS, kinds):
        yield _case(*problem, *kind)
    yield from itertools.starmap(_unshifted_case, UNSHIFTED)
