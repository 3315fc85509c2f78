"""Nodes that look across rows, whose padding is first made neutral."""

from __future__ import annotations

import numpy as np

from onnx_patch.errors import Refusal
from onnx_patch.graph import dims
from onnx_patch.graph.expressions import Expression
from onnx_patch.graph.ir import DATA_TYPES, INT32, INT64, Node
from onnx_patch.passes.bounded.carrier import ACROSS, UNEQUAL, Carrier, Rule, axis_of, extreme
from onnx_patch.plugin import checks, form

_SINGLE_AXIS_SOFTMAX_OPSET = 13
# -1 and 1 stand for the ends of the type.
_EXTREMES = {"ReduceMax": -1, "ReduceLogSumExp": -1, "ReduceMin": 1}
_NEUTRAL = {
    "ReduceProd": 1,
    **dict.fromkeys(("ReduceL1", "ReduceL2", "ReduceLogSum", "ReduceMean"), 0),
    **dict.fromkeys(("ReduceSum", "ReduceSumSquare"), 0),
}


def _reduce(carrier: Carrier, node: Node) -> list[Expression]:
    x, rank = node.inputs[0], len(node.inputs[0].shape)
    listed = carrier.graph.integers(node.input(1)) if node.input(1) else node.attrs.get("axes", ())
    if not dims.is_static(listed):
        raise Refusal("its axes are computed")
    every = () if node.attrs.get("noop_with_empty_axes") else range(rank)
    axes = checks.distinct_axes(list(listed or every), rank)
    fill = extreme(x.dtype, _EXTREMES[node.op]) if node.op in _EXTREMES else _NEUTRAL[node.op]
    total = carrier.filled(x, fill, axes)
    if node.op != "ReduceMean" or {*axes}.isdisjoint(carrier.sizes.varying(x)):
        return carrier.copy(node, {0: total})
    for axis in sorted(axes, reverse=True):
        total = total.sum(axis, keep=bool(node.attrs.get("keepdims", 1)))
    # The mean of nothing is 0 in ONNX Runtime.
    count = carrier.sizes.count(dims.maximum(dims.product(x.shape[axis] for axis in axes), 1))
    return [total / count.pick(0).cast(total.dtype)]


def _arg_extreme(carrier: Carrier, node: Node) -> list[Expression]:
    x, axis = node.inputs[0], axis_of(node, 0)
    if axis not in carrier.sizes.varying(x):
        return carrier.copy(node)
    if node.attrs.get("select_last_index"):
        raise Refusal(ACROSS)
    worst = extreme(x.dtype, -1 if node.op == "ArgMax" else 1)
    (place,) = carrier.copy(node, {0: carrier.filled(x, worst, [axis])})
    # Padding can only tie, with rows that are all equal.
    return [place.only_where(place < carrier.sizes.count(x.shape[axis]).pick(0))]


def _softmax(carrier: Carrier, node: Node) -> list[Expression]:
    x = node.inputs[0]
    is_single = carrier.graph.opset >= _SINGLE_AXIS_SOFTMAX_OPSET
    axes = [axis_of(node, -1)] if is_single else range(axis_of(node, 1), len(x.shape))
    return carrier.copy(node, {0: carrier.filled(x, -np.inf, axes)})


def _cumulate(carrier: Carrier, node: Node) -> list[Expression]:
    return carrier.copy(node, {0: carrier.filled(node.inputs[0], 0)})


def _multiply(carrier: Carrier, node: Node) -> list[Expression]:
    a, b = node.inputs[:2]
    inner = [len(a.shape) - 1, max(len(b.shape) - 2, 0)]
    if node.op == "Gemm":
        inner = [1 - node.attrs.get("transA", 0), node.attrs.get("transB", 0)]
    carrier.match([a.shape[inner[0]]], [b.shape[inner[1]]])
    result = node.outputs[0].shape or ()
    for index, tensor in enumerate(node.inputs):
        free = {*carrier.sizes.varying(tensor)} - {*inner[index : index + 1]} if tensor.name else ()
        if any(tensor.shape[axis] not in result for axis in free):
            raise Refusal(UNEQUAL)
    return carrier.copy(node, {i: carrier.filled(node.inputs[i], 0, [inner[i]]) for i in (0, 1)})


def _top_k(carrier: Carrier, node: Node) -> list[Expression]:
    """The plugin gives a tie to the lower index, and so never to padding. TensorRT may not."""
    x, axis, sizes = node.inputs[0], axis_of(node, -1), carrier.sizes
    (k,) = carrier.graph.integers(node.input(1)) or (dims.opaque(node.name),)
    extent, parts = x.shape[axis], dims.split(k)
    if not isinstance(k, int) and not (parts and parts[0] == "Min" and extent in parts):
        k = dims.minimum(k, extent)
    for output in node.outputs:
        output.shape = (*x.shape[:axis], k, *x.shape[axis + 1 :])
    if not (sizes.varies(extent) or sizes.varies(k)):
        return carrier.copy(node)
    if x.dtype not in {*DATA_TYPES, INT32}:
        raise Refusal(f"it sorts {x.dtype}, which the plugin does not")
    largest = int(bool(node.attrs.get("largest", 1)))
    keys = carrier.filled(x, extreme(x.dtype, -1 if largest else 1), [axis])
    cleans = not largest and x.dtype != INT32
    if cleans:
        # NaN would come after the padding.
        keys = keys.only_where(keys < np.inf, np.inf)
    plugin = form.Plugin("GraftTopK", (keys.tensor,), {"axis": axis, "largest": largest})
    if isinstance(bound := sizes.bound(k), int):
        plugin = plugin.updated(attributes={"k": bound})
    else:
        size = form.carrier(carrier.graph, (bound,), lambda: sizes.count(bound).tensor)
        plugin = plugin.updated(optional={"size": size})
    values, places = carrier.plugin(plugin)
    carrier.plugins[node] = plugin.op, "it sorts an axis that is carried at its upper bound"
    values = carrier.twin(x).op("GatherElements", places, axis=axis) if cleans else values
    return [values, places.cast(INT64)]


RULES: dict[str, Rule] = {
    **dict.fromkeys((*_EXTREMES, *_NEUTRAL), _reduce),
    **dict.fromkeys(("ArgMax", "ArgMin"), _arg_extreme),
    **dict.fromkeys(("LogSoftmax", "Softmax"), _softmax),
    **dict.fromkeys(("Gemm", "MatMul"), _multiply),
    "CumSum": _cumulate,
    "TopK": _top_k,
}
