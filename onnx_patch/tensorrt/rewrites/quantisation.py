"""Quantisation that TensorRT cannot run in int8, as the same arithmetic in float32.

QuantizeLinear:   q = clip(round(x / scale) + zero)
DequantizeLinear: y = (q - zero) * scale

ONNX Runtime's quantiser writes int32 biases, and unless told otherwise zero points that are not 0.
"""

from __future__ import annotations

import contextlib

import numpy as np

from onnx_patch.errors import Refusal
from onnx_patch.fault import Fault, Workaround
from onnx_patch.graph.editing import Graph
from onnx_patch.graph.expressions import Expression
from onnx_patch.graph.ir import FLOAT32, INT32, Node, Tensor
from onnx_patch.matching.validity import is_well_formed
from onnx_patch.releases import EVERY
from onnx_patch.tensorrt.rewrites.writing import replace, require_opset

_QUANTISE, _DEQUANTISE = "QuantizeLinear", "DequantizeLinear"


def _levels(node: Node) -> Tensor:
    return node.outputs[0] if node.op == _QUANTISE else node.inputs[0]


def _is_bias(graph: Graph, node: Node) -> bool:
    return bool(node.inputs and node.inputs[0].dtype == INT32)


def _is_asymmetric(graph: Graph, node: Node) -> bool:
    dtype = _levels(node).dtype if node.inputs and node.outputs else None
    if dtype is None or dtype.kind not in "iu" or dtype == INT32:
        return False
    zero = 0 if node.input(2) is None else graph.constant(node.inputs[2])
    return bool(dtype != np.int8 or zero is None or np.any(zero))


def _is_met(graph: Graph, node: Node) -> bool:
    """A QuantizeLinear that is only dequantised goes when its readers do."""
    if not _is_asymmetric(graph, node):
        return False
    if node.op == _DEQUANTISE or graph.is_output(node.outputs[0]):
        return True
    readers = graph.consumers(node.outputs[0])
    return not all(each.is_op(_DEQUANTISE) and _is_asymmetric(graph, each) for each in readers)


def _check(graph: Graph, node: Node) -> None:
    require_opset(graph)
    if node.attrs.get("block_size"):
        raise Refusal("it is quantised in blocks")
    has_text = any(tensor.dtype is not None and tensor.dtype.kind == "O" for tensor in node.inputs)
    if has_text or not is_well_formed(graph, node):
        raise Refusal("it is malformed")
    if node.inputs[1].shape not in ((), (1,)) and not node.inputs[0].shape:
        raise Refusal("the rank of its input is unknown")


def _in_float32(graph: Graph, tensor: Tensor) -> Expression:
    values = graph.constant(tensor)
    wide = tensor if values is None else graph.add_constant(values, FLOAT32)
    return Expression(graph, wide).cast(FLOAT32)


def _scale_and_zero(graph: Graph, node: Node) -> tuple[Expression, Expression]:
    """Shaped so that they broadcast."""
    shape: list[int] = []
    if node.inputs[1].shape not in ((), (1,)):
        rank = len(node.inputs[0].shape)
        shape = [-1] + [1] * (rank - 1 - node.attrs.get("axis", 1) % rank)
    scale = _in_float32(graph, node.inputs[1])
    target = scale.ints(shape)
    if node.input(2) is None:
        return scale.op("Reshape", target), scale.constant(0)
    return scale.op("Reshape", target), _in_float32(graph, node.inputs[2]).op("Reshape", target)


def _quantised(graph: Graph, node: Node) -> Expression:
    scale, zero = _scale_and_zero(graph, node)
    limits = np.iinfo(node.outputs[0].dtype)
    rounded = (_in_float32(graph, node.inputs[0]) / scale).op("Round")
    return (rounded + zero).clamp(limits.min, limits.max)


def _dequantise(graph: Graph, node: Node) -> None:
    source = graph.producer(node.inputs[0])
    is_pair = source is not None and source.is_op(_QUANTISE) and _is_asymmetric(graph, source)
    _check(graph, node)
    if source is not None and is_pair:
        _check(graph, source)
        levels = _quantised(graph, source)
    else:
        levels = _in_float32(graph, node.inputs[0])
    scale, zero = _scale_and_zero(graph, node)
    output = node.outputs[0]
    y = ((levels - zero) * scale).cast(output.dtype or FLOAT32)
    # TensorRT wants a layer's bias as a weight, and not as the result of a node.
    if y.known is not None and not graph.is_output(output):
        graph.remove(node)
        output.to_constant(y.known)
    else:
        replace(node, y)


def _in_floating_point(graph: Graph, node: Node) -> None:
    output = node.outputs[0]
    if node.op == _QUANTISE:
        _check(graph, node)
        replace(node, _quantised(graph, node).cast(output.dtype))
        return
    _dequantise(graph, node)
    # A layer that now reads floating-point values needs such weights too.
    for reader in graph.consumers(output) if not graph.is_constant(output) else ():
        for source in map(graph.producer, reader.inputs):
            is_weight = source and all(graph.is_constant(t) for t in source.inputs if t.name)
            if source and is_weight and source.is_op(_DEQUANTISE) and source.scope is node.scope:
                with contextlib.suppress(Refusal):
                    _dequantise(graph, source)


FAULTS = (
    Fault(
        [_DEQUANTISE],
        EVERY,
        "DequantizeLinear of int32, as in a quantised bias",
        meets=_is_bias,
        workaround=Workaround("its values in floating point", _dequantise),
        evidence="seen on 8.6 and RTX",
    ),
    Fault(
        [_QUANTISE, _DEQUANTISE],
        EVERY,
        "quantisation that is not int8 with a constant zero point of 0",
        meets=_is_met,
        workaround=Workaround(
            "the same rounding in float32, without the speed of int8", _in_floating_point
        ),
        advice="Quantise the model symmetrically, to int8.",
        evidence="read in 8.6 to 10.1; seen on RTX",
    ),
)
