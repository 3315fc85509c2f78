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
from onnx_patch.graph.ir import ELEMENTWISE, FLOAT32, INT32, Array, Node, Tensor
from onnx_patch.matching.validity import is_well_formed
from onnx_patch.matching.walking import written_by
from onnx_patch.releases import EVERY, ONLY_8_6
from onnx_patch.tensorrt.rewrites.writing import replace, require_opset

_QUANTISE, _DEQUANTISE = "QuantizeLinear", "DequantizeLinear"
_POINTWISE = sorted({*ELEMENTWISE, "HardSigmoid", "HardSwish", "LeakyRelu"} - {"Relu"})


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


def _joins_pointwise_nodes(graph: Graph, node: Node) -> bool:
    """As inside a SiLU, where a quantiser has given every operator pairs of its own."""
    source = written_by(graph, node.inputs[0], _QUANTISE)
    writer = source and written_by(graph, source.inputs[0], *_POINTWISE)
    if not (writer and any(written_by(graph, each, _DEQUANTISE) for each in writer.inputs)):
        return False
    return node.inputs[0].dtype == np.int8 and all(
        twin.is_op(_DEQUANTISE)
        and all(reader.is_op(*_POINTWISE) for reader in graph.consumers(twin.outputs[0]))
        for twin in graph.consumers(node.inputs[0])
    )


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
    source = written_by(graph, node.inputs[0], _QUANTISE)
    _check(graph, node)
    if source and (_is_asymmetric(graph, source) or _joins_pointwise_nodes(graph, node)):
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


def _is_weight(graph: Graph, node: Node) -> bool:
    source = graph.producer(node.inputs[0])
    quantised = source.inputs if source and source.is_op(_QUANTISE) else node.inputs[:1]
    return all(graph.is_constant(t) for t in (*quantised, *node.inputs[1:]) if t.name)


def _weight_levels(graph: Graph, node: Node) -> Array:
    source = graph.producer(node.inputs[0])
    if source is None:
        return np.asarray(graph.constant(node.inputs[0]))
    scale, zero = _settings(graph, source)
    limits = np.iinfo(source.outputs[0].dtype)
    with np.errstate(all="ignore"):
        steps = np.nan_to_num(np.rint(np.asarray(graph.constant(source.inputs[0])) / scale))
    return np.asarray(np.clip(steps + zero, limits.min, limits.max))


def _settings(graph: Graph, node: Node) -> tuple[Array, Array]:
    scale, zero = _scale_and_zero(graph, node)
    return np.asarray(scale.known), np.asarray(zero.known)


def _weight_values(graph: Graph, node: Node) -> Array:
    for each in filter(None, (node, graph.producer(node.inputs[0]))):
        _check(graph, each)
    scale, zero = _settings(graph, node)
    try:
        return np.asarray((_weight_levels(graph, node) - zero) * scale, node.outputs[0].dtype)
    except ValueError:
        raise Refusal("its scales do not fit its weight") from None


def fold_weight(graph: Graph, node: Node) -> bool:
    """Puts its values in the place of a DequantizeLinear of a weight. False for any other."""
    output, dtype = node.outputs[0], node.inputs[0].dtype
    if not _is_weight(graph, node) or graph.is_output(output) or dtype.kind not in "iu":
        return False
    try:
        values = _weight_values(graph, node)
    except Refusal:
        return False
    graph.remove(node)
    output.to_constant(values)
    return True


def _has_bad_scale(graph: Graph, node: Node) -> bool:
    scale = graph.constant(node.input(1))
    is_int8 = node.inputs[0].dtype == np.int8 and not _is_asymmetric(graph, node)
    return is_int8 and scale is not None and scale.dtype.kind == "f" and not scale.all()


def _rescale(graph: Graph, node: Node) -> None:
    """What has a scale of 0 comes out as 0, so it may as well go in as 0, at any scale."""
    _check(graph, node)
    scale = np.asarray(graph.constant(node.inputs[1]))
    if not _is_weight(graph, node):
        source = graph.producer(node.inputs[0])
        if scale.any() or not (source and source.is_op(_QUANTISE)):
            raise Refusal("only some channels of a computed tensor have it")
        replace(node, Expression(graph, source.inputs[0]).clamp(0, 0))
        return
    weight = graph.add_constant(_weight_values(graph, node))
    steps = graph.add_constant(np.where(scale == 0, scale.max() or 1, scale), scale.dtype)
    settings = [steps, graph.add_constant(np.zeros(scale.shape, np.int8))]
    node.inputs = [graph.add(_QUANTISE, [weight, *settings], **node.attrs), *settings]


FAULTS = (
    Fault(
        [_DEQUANTISE],
        EVERY,
        "a scale of 0, which a channel of zeros gets",
        meets=_has_bad_scale,
        workaround=Workaround("zeros, at another scale", _rescale),
        advice="Give that tensor a scale above 0.",
        evidence="seen on RTX",
    ),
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
    Fault(
        [_DEQUANTISE],
        ONLY_8_6,
        "Q/DQ pairs between pointwise nodes, as inside a SiLU",
        meets=_joins_pointwise_nodes,
        is_doubt=True,
        workaround=Workaround("the same rounding in float32", _dequantise),
        evidence="seen on 8.6",
    ),
)
