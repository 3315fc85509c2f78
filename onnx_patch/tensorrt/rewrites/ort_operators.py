"""What ONNX Runtime's optimiser fuses, written as the nodes that it was made of."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import onnx

from onnx_patch.errors import ModelError, Refusal
from onnx_patch.fault import Fault, Workaround
from onnx_patch.graph.editing import Graph
from onnx_patch.graph.expressions import Expression
from onnx_patch.graph.ir import FLOAT32, INT32, Node
from onnx_patch.plugin import checks
from onnx_patch.releases import EVERY
from onnx_patch.tensorrt.rewrites import ort_attention
from onnx_patch.tensorrt.rewrites.writing import operands, plus, refuse_reading, replace

BEFORE_OPTIMISING = "Use the file as it was before ONNX Runtime optimised it."
_LAYER_NORM_OPSET, _AXES_INPUT_OPSET, _GELU_OPSET = 17, 18, 20
_EPSILON = 1e-12


def _activated(x: Expression, op: object, **attributes: Any) -> Expression:
    if not isinstance(op, str) or not onnx.defs.has(op, x.graph.opset):
        raise Refusal(f"its activation {op!r} is no standard operator")
    return x.op(op, **attributes)


def _conv(graph: Graph, node: Node) -> None:
    """y = activation(conv(x, w) + b + z)"""
    x, w, b, z = operands(graph, node, ["X", "W"], optional=2)
    attributes = dict(node.attrs)
    op, values = attributes.pop("activation", "Identity"), attributes.pop("activation_params", [])
    y = plus(x.op("Conv", w, *filter(None, [b]), **attributes), z)
    if op == "Clip":
        replace(node, y.op("Clip", *checks.numbers(values, "activation_params", 2)))
    else:
        replace(node, _activated(y, op, **dict(zip(("alpha", "beta"), values, strict=False))))


def _gemm(graph: Graph, node: Node) -> None:
    a, b, c = operands(graph, node, ["A", "B"], optional=1)
    own = {k: v for k, v in node.attrs.items() if not k.startswith("activation")}
    others = {k.removeprefix("activation_"): v for k, v in node.attrs.items() if k not in own}
    y = a.op("Gemm", b, *filter(None, [c]), **own)
    replace(node, _activated(y, others.pop("activation", "Identity"), **others))


def _matmul(graph: Graph, node: Node) -> None:
    """`transBatch` moves the first axis behind the batch, and `trans` then swaps the last two."""
    factors = []
    for side, x in zip("AB", operands(graph, node, ["A", "B"]), strict=True):
        order = list(range(x.rank))
        if checks.flag(node.attrs, f"transBatch{side}"):
            order[:-1] = order[1:-1] + order[:-1][:1]
        if checks.flag(node.attrs, f"trans{side}"):
            order[-2:] = reversed(order[-2:])
        factors.append(x if order == sorted(order) else x.transpose(*order))
    replace(node, (factors[0] @ factors[1]) * checks.number(node.attrs, "alpha", 1))


def _gelu(graph: Graph, node: Node) -> None:
    x, is_fast = plus(*operands(graph, node, ["X"], optional=1)), node.op == "FastGelu"
    if graph.opset >= _GELU_OPSET:
        replace(node, x.op("Gelu", approximate="tanh" if is_fast else "none"))
        return
    if is_fast:
        curve = ((x * 0.044715 * x + 1) * x * math.sqrt(2 / math.pi)).op("Tanh")
    else:
        curve = (x / math.sqrt(2)).op("Erf")
    replace(node, x * (curve + 1) * 0.5)


def _quick_gelu(graph: Graph, node: Node) -> None:
    (x,) = operands(graph, node, ["X"])
    replace(node, x * (x * checks.number(node.attrs, "alpha", 1.702)).op("Sigmoid"))


def _normalised(
    node: Node, x: Expression, scale: Expression, bias: Expression | None, epsilon: float
) -> Expression:
    """The "Simplified" operators leave the mean in."""
    opset, is_centred = x.graph.opset, "Simplified" not in node.op
    axis = checks.integer(node.attrs, "axis", -1, -x.rank, x.rank - 1)
    epsilon = checks.number(node.attrs, "epsilon", epsilon)
    if is_centred and opset >= _LAYER_NORM_OPSET:
        return x.op("LayerNormalization", scale, *filter(None, [bias]), axis=axis, epsilon=epsilon)
    axes = list(range(axis % x.rank - x.rank, 0))

    def mean(values: Expression) -> Expression:
        if opset < _AXES_INPUT_OPSET:
            return values.op("ReduceMean", axes=axes)
        return values.op("ReduceMean", x.ints(axes))

    wide = x.cast(FLOAT32) if x.dtype.itemsize < FLOAT32.itemsize else x
    wide = wide - mean(wide) if is_centred else wide
    unit = wide / (mean(wide.op("Pow", 2)) + epsilon).op("Sqrt")
    return plus(unit.cast(scale.dtype) * scale, bias)


def _norm(graph: Graph, node: Node) -> None:
    refuse_reading(graph, node.outputs[1:], "its statistics")
    x, scale, bias = operands(graph, node, ["X", "scale"], optional=1)
    replace(node, _normalised(node, x, scale, bias, 1e-5))


def _skip_norm(graph: Graph, node: Node) -> None:
    """y = norm(x + bias + skip), and the sum is the fourth output."""
    refuse_reading(graph, node.outputs[1:3], "its statistics")
    x, skip, scale, shift, bias = operands(graph, node, ["input", "skip", "gamma"], optional=2)
    if "Simplified" in node.op:
        shift, bias = None, shift
    total = plus(x, bias) + skip
    replace(node, _normalised(node, total, scale, shift, _EPSILON), None, None, total)


def _embed_norm(graph: Graph, node: Node) -> None:
    """y = norm(words[ids] + places[position] + segments[segment]), and each row's length."""
    ids, segment, words, places, segments, scale, shift, mask, position = operands(
        graph, node, ["input_ids"], optional=8
    )
    if not (words and places and scale) or (segment and not segments):
        raise ModelError("it lacks an embedding, or gamma")
    total = words.op("Gather", ids)
    total += places.op("Gather", position or ids.ints(0).op("Range", ids.extent(1), 1))
    total = plus(total, segment and segments.op("Gather", segment))
    lengths = (mask or ids * 0).op("Equal", 1).cast(INT32).sum(1)
    replace(node, _normalised(node, total, scale, shift, _EPSILON), lengths, total)


def _row(names: Sequence[str], how: str, write: Callable[[Graph, Node], None]) -> Fault:
    return Fault(
        [name if "::" in name else f"com.microsoft::{name}" for name in names],
        EVERY,
        "this operator of ONNX Runtime's",
        workaround=Workaround(how, write),
        advice=BEFORE_OPTIMISING,
        evidence="read in 10.16",
    )


FAULTS = (
    _row(["FusedConv"], "a Conv and its activation", _conv),
    _row(["FusedGemm"], "a Gemm and its activation", _gemm),
    _row(["FusedMatMul", "TransposeMatMul"], "a MatMul", _matmul),
    _row(["BiasGelu", "FastGelu", "Gelu"], "a Gelu, or its formula", _gelu),
    _row(["QuickGelu"], "a product with a Sigmoid", _quick_gelu),
    _row(["::SimplifiedLayerNormalization"], "its formula", _norm),
    _row(
        ["SkipLayerNormalization", "SkipSimplifiedLayerNormalization"],
        "a sum and a normalisation",
        _skip_norm,
    ),
    _row(["EmbedLayerNormalization"], "Gathers and a normalisation", _embed_norm),
    _row(["Attention"], "MatMul, Softmax and MatMul", ort_attention.projected),
    _row(["MultiHeadAttention"], "MatMul, Softmax and MatMul", ort_attention.multi_head),
)

EARLY_LAYER_NORM = Fault(
    ["::LayerNormalization"],
    EVERY,
    "LayerNormalization before opset 17",
    meets=lambda graph, node: graph.opset < _LAYER_NORM_OPSET,
    workaround=Workaround("its formula", _norm),
    evidence="",
)
"""TensorRT and ONNX Runtime take it, but it is not ONNX. So only `lower` rewrites it."""
