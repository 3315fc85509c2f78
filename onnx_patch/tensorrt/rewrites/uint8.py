"""uint8 inside a graph, as whole numbers in float32.

TensorRT takes uint8 only in an input or an output, cast from or to a floating-point type.
"""

from __future__ import annotations

import numpy as np

from onnx_patch.errors import Refusal
from onnx_patch.fault import Fault, Workaround
from onnx_patch.graph.editing import Graph
from onnx_patch.graph.expressions import Expression
from onnx_patch.graph.inference import infer_node
from onnx_patch.graph.ir import FLOAT16, FLOAT32, INT32, RESHAPES, Node, Tensor
from onnx_patch.matching.validity import is_well_formed
from onnx_patch.releases import EVERY
from onnx_patch.tensorrt.rewrites.writing import require_opset

_UINT8 = np.dtype(np.uint8)
_ARITHMETIC = ("Add", "Div", "Mod", "Mul", "Sub")
# These pick or compare values, so they give the same in any type that holds them.
_EXACT = (
    *RESHAPES,
    *("Abs", "ArgMax", "ArgMin", "Clip", "Concat", "DepthToSpace", "Equal", "Expand", "Gather"),
    *("GatherElements", "GatherND", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Max"),
    *("MaxPool", "Min", "NonZero", "Pad", "ReduceMax", "ReduceMin", "ScatterElements", "ScatterND"),
    *("Shape", "Sign", "Size", "Slice", "SpaceToDepth", "Split", "Tile", "TopK", "Transpose"),
    *("Trilu", "Where"),
)
_MENDED = (*_ARITHMETIC, *_EXACT, "Cast", "Resize")


def _is_inner(graph: Graph, node: Node) -> bool:
    if not node.inputs or all(t.dtype != _UINT8 for t in (*node.inputs, *node.outputs)):
        return False
    if node.op != "Cast":
        return True
    if node.inputs[0].dtype in (FLOAT32, FLOAT16):
        return False
    source = graph.producer(node.inputs[0])
    is_recast = source is not None and source.is_op("Cast")
    return is_recast or node.outputs[0].dtype not in (FLOAT32, FLOAT16)


def _widen_all(graph: Graph, first: Node) -> None:
    require_opset(graph)
    if not _is_typed(first):
        raise Refusal("the types of its inputs are unknown")
    # Each uint8 tensor is still defined, as a Cast of its twin, for whatever cannot read that.
    twins: dict[str, Expression] = {}
    for node in graph.nodes():
        may_widen = node.is_op(*_MENDED) and not node.removed and _is_typed(node)
        if may_widen and is_well_formed(graph, node) and _is_inner(graph, node):
            graph.work_at(node)
            _widen(graph, node, twins)


def _is_typed(node: Node) -> bool:
    return all(t.dtype is not None for t in (*node.inputs, *node.outputs) if t.name)


def _widen(graph: Graph, node: Node, twins: dict[str, Expression]) -> None:
    inputs = [_twin(graph, t, twins).tensor if t.dtype == _UINT8 else t for t in node.inputs]
    outputs, x = list(node.outputs), Expression(graph, inputs[0])
    if node.op == "Cast":
        results = [_wrapped(x) if outputs[0].dtype == _UINT8 else x.cast(outputs[0].dtype)]
    elif node.op in _ARITHMETIC:
        results = [_wrapped(x.cast(INT32).op(node.op, Expression(graph, inputs[1]).cast(INT32)))]
    else:
        wide = [graph.add_variable("wide") for _ in outputs]
        infer_node(graph, graph.add_node(node.op, inputs, wide, node.attrs))
        results = [Expression(graph, tensor) for tensor in wide]
        results[0] = _whole(node, results[0])
    for tensor, result in zip(outputs, results, strict=True):
        if tensor.dtype == _UINT8:
            twins[tensor.name] = result
            graph.redefine(tensor, result.cast(_UINT8).tensor)
        elif tensor.name:
            graph.redefine(tensor, result.tensor)


def _twin(graph: Graph, tensor: Tensor, twins: dict[str, Expression]) -> Expression:
    if tensor.name in twins:
        return twins[tensor.name]
    if (values := graph.constant(tensor)) is not None:
        return Expression(graph, graph.add_constant(values, FLOAT32))
    source = graph.producer(tensor)
    if source is not None and source.is_op("Cast"):
        return _wrapped(Expression(graph, source.inputs[0]))
    return Expression(graph, tensor).cast(FLOAT32)


def _wrapped(x: Expression) -> Expression:
    return x.cast(INT32).op("Mod", 256).cast(FLOAT32)


def _whole(node: Node, y: Expression) -> Expression:
    """What a node that blends or adds values gives in uint8."""
    if node.attrs.get("reduction") in ("add", "mul"):
        return _wrapped(y)
    if node.op != "Resize" or node.attrs.get("mode", "nearest") == "nearest":
        return y
    # As ONNX Runtime does.
    truncates = node.attrs["mode"] == "linear" and not node.attrs.get("antialias")
    return y.op("Floor" if truncates else "Round").clamp(0, 255)


FAULTS = (
    Fault(
        _MENDED,
        EVERY,
        "uint8 inside a graph",
        meets=_is_inner,
        workaround=Workaround("whole numbers in float32 throughout the model", _widen_all),
        advice="Cast it to float32 first.",
        evidence="read in 8.6 to 10.10; seen on 8.6 and RTX",
    ),
)
