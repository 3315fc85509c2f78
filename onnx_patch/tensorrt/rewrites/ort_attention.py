"""ONNX Runtime's Attention and MultiHeadAttention, with no cache. For each head:

y = softmax(q k' * scale + attention_bias + (0 if the mask keeps the key else filter)) v
"""

from __future__ import annotations

import itertools
import math

import ml_dtypes

from onnx_patch.errors import ModelError, Refusal
from onnx_patch.graph.editing import Graph
from onnx_patch.graph.expressions import Expression, concat
from onnx_patch.graph.ir import FLOAT32, INT64, Node
from onnx_patch.plugin import checks
from onnx_patch.tensorrt.rewrites.writing import operands, plus, refuse_reading, replace


def projected(graph: Graph, node: Node) -> None:
    """q, k and v lie side by side in x w + b."""
    x, w, b, mask, past, bias, _ = operands(graph, node, ["input", "weights"], optional=5)
    if past or node.attrs.get("do_rotary"):
        raise Refusal("it has a past, or rotary positions")
    refuse_reading(graph, node.outputs[1:], "its cache")
    if "qkv_hidden_sizes" in node.attrs:
        widths = list(map(x.ints, checks.integers(node.attrs, "qkv_hidden_sizes", [1] * 3, 1)))
    else:
        widths = [w.extent(1) / 3] * 3
    q, k, v = (_heads(node, part) for part in _parts(plus(x @ w, b), widths))
    replace(node, _attend(node, q, k, v, mask, bias))


def multi_head(graph: Graph, node: Node) -> None:
    q, k, v, b, mask, bias, *past = operands(graph, node, ["query"], optional=9)
    if any(past):
        raise Refusal("it has a past")
    refuse_reading(graph, node.outputs[1:], "its cache")
    if not (k and v) or (q.rank, k.rank, v.rank) not in ((3, 3, 3), (3, 4, 4)):
        raise Refusal("its query, key and value are packed")
    if node.attrs.get("unidirectional") and q.tensor.shape[1] != k.tensor.shape[-2]:
        raise Refusal("it is causal, and may have more keys than queries or fewer")
    width = q.extent(2)
    shifts = _parts(b, [width, width, b.extent(0) - width * 2]) if b else [None] * 3
    # A key and a value that are split into heads have their bias already.
    q, k, v = (
        _heads(node, plus(x, shift)) if x.rank == 3 else x
        for x, shift in zip((q, k, v), shifts, strict=True)
    )
    replace(node, _attend(node, q, k, v, mask, bias))


def _parts(x: Expression, widths: list[Expression]) -> list[Expression]:
    bounds = [x.vector([end]) for end in itertools.accumulate(widths, initial=x.ints(0))]
    return [x.op("Slice", *pair, x.ints([x.rank - 1])) for pair in itertools.pairwise(bounds)]


def _heads(node: Node, x: Expression) -> Expression:
    count = checks.integer(node.attrs, "num_heads", None, 1)
    return x.reshape(0, 0, count, x.extent(2) / count).transpose(0, 2, 1, 3)


def _attend(
    node: Node,
    q: Expression,
    k: Expression,
    v: Expression,
    mask: Expression | None,
    bias: Expression | None,
) -> Expression:
    scale = checks.number(node.attrs, "scale", 0)
    root = q.extent(3).cast(FLOAT32).op("Sqrt")
    scaled = q * (scale or root.lift(1).op("Div", root).cast(q.dtype))
    logits = plus(scaled @ k.transpose(0, 1, 3, 2), bias)
    keys = q.ints(0).op("Range", k.extent(2), 1)
    if mask:
        least = float(ml_dtypes.finfo(q.dtype).min)  # type: ignore[no-untyped-call]
        penalty = max(checks.number(node.attrs, "mask_filter_value", -10000), least)
        logits += q.constant(0).only_where(_kept(mask, keys, q.extent(0)), penalty)
    if checks.flag(node.attrs, "unidirectional"):
        logits += q.constant(-math.inf).only_where(keys > keys.unsqueeze(1))
    y = (logits.op("Softmax", axis=3) @ v).transpose(0, 2, 1, 3)
    return y.reshape(0, 0, y.extent(2) * y.extent(3))


def _kept(mask: Expression, keys: Expression, batch: Expression) -> Expression:
    """A list has each row's end, and if it is twice as long, then each row's start."""
    if mask.rank not in (1, 2, 3):
        raise Refusal(f"its mask is {mask.rank}-D")
    if mask.dtype.kind != "i":
        raise ModelError(f"its mask is {mask.dtype}, not int32")
    if mask.rank > 1:
        return (mask > 0).unsqueeze(*range(1, 5 - mask.rank))
    rows, bounds = batch.ints(0).op("Range", batch, 1), mask.cast(INT64)
    ends = bounds.op("Gather", rows)
    starts = concat([bounds, bounds], 0).op("Gather", rows + batch)
    starts = starts.only_where(mask.extent(0).op("Equal", batch * 2))
    return (keys < ends.unsqueeze(1, 2, 3)) & (keys + 1 > starts.unsqueeze(1, 2, 3))
