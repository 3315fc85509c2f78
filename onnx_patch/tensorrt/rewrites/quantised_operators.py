"""Operators on quantised tensors, as ONNX Runtime's quantiser writes them, in Q/DQ form.

QLinearOp(a, b) = Quantize(Op(Dequantize(a), Dequantize(b)))
"""

from __future__ import annotations

from typing import Any

import numpy as np

from onnx_patch.errors import Refusal
from onnx_patch.fault import READ_AND_SEEN, Fault, Workaround
from onnx_patch.graph.editing import Graph
from onnx_patch.graph.expressions import Expression
from onnx_patch.graph.inference import infer_node
from onnx_patch.graph.ir import FLOAT32, INT32, RESHAPES, Node, Tensor
from onnx_patch.matching.walking import either_order, written_by
from onnx_patch.releases import EVERY
from onnx_patch.tensorrt.rewrites.writing import replace, require_opset

_UINT8 = np.dtype(np.uint8)
_PER_CHANNEL_OPSET = 13
_MOVES = (*RESHAPES, "MaxPool", "Transpose")
# For each, where its quantised inputs start, and where its result's scale is. A scale and a zero
# point follow each input.
_MICROSOFT = {
    **dict.fromkeys(("QLinearAdd", "QLinearMul"), ((0, 3), 6)),
    **dict.fromkeys(("QLinearAveragePool", "QLinearGlobalAveragePool"), ((0,), 3)),
    **dict.fromkeys(("QLinearLeakyRelu", "QLinearSigmoid", "QLinearSoftmax"), ((0,), 3)),
    "QGemm": ((0, 3), 7),
    "QLinearConcat": ((), 0),
}
_LAYOUTS = {**_MICROSOFT, **dict.fromkeys(("QLinearConv", "QLinearMatMul"), ((0, 3), 6))}
_BIASES = {"QGemm": 6, "QLinearConv": 8}


def _dequantised(
    graph: Graph, x: Tensor, scale: Tensor, zero: Tensor | None, axis: int = 0
) -> Expression:
    if scale.shape in ((), (1,)) and (zero is None or zero.shape in ((), (1,))):
        return Expression(graph, graph.add("DequantizeLinear", [x, scale, zero]))
    if graph.opset >= _PER_CHANNEL_OPSET and (zero is None or zero.shape == scale.shape):
        return Expression(graph, graph.add("DequantizeLinear", [x, scale, zero], axis=axis))
    return _centred(graph, x, zero, axis) * _along(graph, scale, x, axis)


def _along(graph: Graph, values: Tensor, x: Tensor, axis: int) -> Expression:
    """In float32, and shaped to broadcast along an axis of `x`."""
    wide, rank = Expression(graph, values).cast(FLOAT32), Expression(graph, x).rank
    if len(values.shape or ()) != 1:
        return wide
    return wide.reshape(-1, *[1] * (rank - 1 - axis % rank))


def _centred(graph: Graph, x: Tensor, zero: Tensor | None, axis: int) -> Expression:
    wide = Expression(graph, x).cast(FLOAT32)
    return wide if zero is None else wide - _along(graph, zero, x, axis)


def _weight_axis(node: Node) -> int:
    if "Conv" in node.op or node.attrs.get("transB"):
        return 0
    return len(node.inputs[3 if node.op in _LAYOUTS else 1].shape or (0, 0)) - 1


def _define(graph: Graph, node: Node, y: Expression) -> None:
    """What follows another project's node has no type until this one is known."""
    output = node.outputs[0]
    output.dtype, output.shape = y.tensor.dtype, y.tensor.shape
    replace(node, y)


def _as_pairs(graph: Graph, node: Node) -> None:
    require_opset(graph)
    starts, result = _LAYOUTS[node.op]
    starts = starts or tuple(range(2, len(node.inputs), 3))
    needed = [node.input(start + offset) for start in starts for offset in (0, 1)]
    if not starts or not all(needed) or (node.op != "QGemm" and node.input(result) is None):
        raise Refusal("it is malformed")
    if any(node.inputs[start].dtype is None for start in starts):
        raise Refusal("the types of its inputs are unknown")
    if node.attrs.get("channels_last"):
        raise Refusal("its channels come last")
    attributes: dict[str, Any] = {
        name: value for name, value in node.attrs.items() if name not in ("channels_last", "opset")
    }
    axes = {3: _weight_axis(node)} if node.op in (*_BIASES, "QLinearMatMul") else {}
    operands = [
        _dequantised(graph, node.inputs[i], node.inputs[i + 1], node.input(i + 2), axes.get(i, 0))
        for i in starts
    ]
    if node.op in _BIASES and (bias := node.input(_BIASES[node.op])):
        scale = Expression(graph, node.inputs[1]) * Expression(graph, node.inputs[4])
        operands.append(
            Expression(graph, bias).cast(FLOAT32) * (scale * node.attrs.get("alpha", 1))
        )
    y = operands[0].op(
        node.op.removeprefix("QLinear").removeprefix("Q"), *operands[1:], **attributes
    )
    if step := node.input(result):
        zero = node.input(result + 1) or graph.add_constant(0, node.inputs[starts[0]].dtype)
        y = Expression(graph, graph.add("QuantizeLinear", [y.tensor, step, zero]))
    _define(graph, node, y)


def _scales_after(graph: Graph, node: Node) -> tuple[Node, Tensor, Tensor] | None:
    """The Mul that scales an integer layer's sums, with the scales of its input and its weight."""
    cast = graph.sole_consumer(node.outputs[0])
    mul = graph.sole_consumer(cast.outputs[0]) if cast and cast.is_op("Cast") else None
    if not (mul and mul.is_op("Mul") and mul.outputs[0].dtype == FLOAT32):
        return None
    for _, factor in either_order(mul):
        product = written_by(graph, factor, "Mul")
        for first, second in either_order(product) if product else ():
            is_per_column = node.op == "MatMulInteger" and len(second.shape or ()) == 1
            is_weights = graph.is_constant(second) and (second.shape in ((), (1,)) or is_per_column)
            if first.shape == () and is_weights:
                return mul, first, second
    return None


def _integer_layer(graph: Graph, node: Node) -> None:
    """The scales go before the layer if they can, since its whole sums overflow float16."""
    require_opset(graph)
    x, weight = node.inputs[:2]
    if x.shape is None or weight.shape is None:
        raise Refusal("the ranks of its inputs are unknown")
    op, axis, zero = node.op.removesuffix("Integer"), _weight_axis(node), node.input(2)
    if (zero is None or zero.shape == ()) and (found := _scales_after(graph, node)):
        mul, x_scale, weight_scale = found
        weights = _dequantised(graph, weight, weight_scale, node.input(3), axis)
        replace(mul, _dequantised(graph, x, x_scale, zero).op(op, weights, **node.attrs))
        return
    weights = _centred(graph, weight, node.input(3), axis)
    y = _centred(graph, x, zero, -2).op(op, weights, **node.attrs)
    replace(node, y.op("Round").cast(INT32))


def _dynamic(graph: Graph, node: Node) -> None:
    require_opset(graph)
    x = Expression(graph, node.inputs[0])
    low = x.op("ReduceMin", keepdims=0).op("Min", 0)
    span = x.op("ReduceMax", keepdims=0).op("Max", 0) - low
    scale = (span / 255).only_where(span > 0, 1)
    zero = (0 - low / scale).op("Round").clamp(0, 255)
    levels = ((x / scale).op("Round") + zero).clamp(0, 255)
    replace(node, levels.cast(_UINT8), scale, zero.cast(_UINT8))


def _moves_before(graph: Graph, node: Node) -> tuple[Tensor, list[Node]]:
    """The levels that a DequantizeLinear reads, from before any nodes that only moved them."""
    levels, moves = node.inputs[0], []
    while (move := written_by(graph, levels, *_MOVES)) and len(move.outputs) == 1:
        levels = move.inputs[0]
        moves.append(move)
    return levels, moves[::-1]


def _reads_moved_levels(graph: Graph, node: Node) -> bool:
    levels, moves = _moves_before(graph, node)
    scale = graph.constant(node.input(1))
    is_simple = scale is not None and scale.dtype.kind == "f" and scale.size == 1 and scale > 0
    return bool(moves and is_simple and written_by(graph, levels, "QuantizeLinear"))


def _move_floats(graph: Graph, node: Node) -> None:
    levels, moves = _moves_before(graph, node)
    scale, zero = node.inputs[1], node.input(2) or graph.add_constant(0, levels.dtype)
    x = graph.add("DequantizeLinear", [levels, scale, zero])
    for move in moves:
        x = graph.add(move.op, [x, *move.inputs[1:]], **move.attrs)
    graph.redefine(node.inputs[0], graph.add("QuantizeLinear", [x, scale, zero]))


def _describe_then_write(graph: Graph, node: Node) -> None:
    """A chain of these is rewritten in one sweep, though standard nodes lie between them."""
    for tensor in node.inputs:
        untyped = []
        while tensor.dtype is None and (source := graph.producer(tensor)) and source.inputs:
            untyped.append(source)
            tensor = source.inputs[0]
        for source in reversed(untyped):
            infer_node(graph, source)
    _as_pairs(graph, node)


_IN_PAIRS = Workaround("the float operator between Q/DQ pairs", _describe_then_write)
_ADVICE = "Quantise the model statically, in the QDQ format."

AS_PAIRS = (
    Fault(
        ["QLinearConv", "QLinearMatMul"],
        EVERY,
        "quantised operators",
        workaround=_IN_PAIRS,
        advice=_ADVICE,
        evidence=READ_AND_SEEN,
    ),
    Fault(
        [f"com.microsoft::{op}" for op in _MICROSOFT],
        EVERY,
        "ONNX Runtime's quantised operators",
        workaround=_IN_PAIRS,
        advice=_ADVICE,
        evidence="seen on RTX",
    ),
    Fault(
        ["ConvInteger", "MatMulInteger"],
        EVERY,
        "layers of integers",
        workaround=Workaround("the float operator, without the speed of int8", _integer_layer),
        advice=_ADVICE,
        evidence=READ_AND_SEEN,
    ),
    Fault(
        ["DequantizeLinear"],
        EVERY,
        "quantised values that are pooled or rearranged before they are dequantised",
        meets=_reads_moved_levels,
        workaround=Workaround("a Q/DQ pair on each side", _move_floats),
        evidence="seen on RTX",
    ),
)
FAULTS = (
    *AS_PAIRS,
    Fault(
        ["DynamicQuantizeLinear"],
        EVERY,
        "quantisation by the range of each input",
        workaround=Workaround("the same rounding in float32, without the speed of int8", _dynamic),
        advice=_ADVICE,
        evidence=READ_AND_SEEN,
    ),
)
