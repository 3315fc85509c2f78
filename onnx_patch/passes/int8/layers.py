"""The layers that TensorRT runs well in int8."""

from __future__ import annotations

import math
from collections.abc import Collection

from onnx_patch.errors import OptionError
from onnx_patch.graph.dims import is_static
from onnx_patch.graph.editing import Graph
from onnx_patch.graph.ir import ELEMENTWISE, FLOAT32, Node, Tensor
from onnx_patch.graph.protos import matching
from onnx_patch.matching.validity import is_well_formed
from onnx_patch.passes.positions import find_position_nodes
from onnx_patch.passes.precision import kept_in_fp32
from onnx_patch.target import Target

CONVOLUTIONS = ("Conv", "ConvTranspose")
PRODUCTS = ("Gemm", "MatMul")
FEWEST_CHANNELS = 16

_OPERATORS = (*CONVOLUTIONS, *PRODUCTS)
_ACTIVATIONS = ("Clip", "Gelu", "HardSigmoid", "HardSwish", "LeakyRelu", "PRelu", "Relu")
_EPILOGUE = ("BatchNormalization", *ELEMENTWISE, *_ACTIVATIONS)


def weighted_layers(graph: Graph) -> list[Node]:
    """The main graph's convolutions and products of data with a weight, in order."""
    return [
        node
        for node in graph.nodes()
        if node.scope is graph.main
        and node.is_op(*_OPERATORS)
        and is_well_formed(graph, node)
        and not graph.is_shape_derived(node.inputs[0])
        and graph.is_fixed(node.inputs[1])
        and is_static(node.inputs[1].shape)
        and len(node.inputs[1].shape) > 1
    ]


def label(layer: Node) -> str:
    """What `no_int8` knows it alone by. One that is named after an operator goes by its result."""
    return str(layer.outputs[0].name if layer.name in _OPERATORS else layer.name)


def output_axis(layer: Node) -> int:
    """Of its weight."""
    return 0 if layer.op == "Conv" or layer.attrs.get("transB") else 1


def work(graph: Graph, layer: Node) -> int:
    """Multiply-adds at the opt shapes. An unknown dimension counts as 1."""
    weight = layer.inputs[1].shape
    is_transposed = layer.op == "ConvTranspose"
    shape = (layer.inputs[0] if is_transposed else layer.outputs[0]).shape or ()
    channels = weight[0 if is_transposed else output_axis(layer)]
    size = math.prod(graph.usual(dim) or 1 for dim in shape)
    return int(max(size // max(channels, 1), 1) * math.prod(weight))


def owners(graph: Graph) -> dict[str, Node]:
    """For each layer's result, and the tensors in its bias and activation, that layer."""
    found = {layer.outputs[0].name: layer for layer in weighted_layers(graph)}
    for node in graph.main.nodes:
        if node.is_op(*_EPILOGUE) and not node.removed:
            sources = {found.get(t.name) for t in node.inputs if t.name and not graph.is_fixed(t)}
            if len(sources) == 1 and (layer := sources.pop()):
                found[node.outputs[0].name] = layer
    return found


def choose_layers(graph: Graph, target: Target) -> list[Node]:
    """Those that suit int8, less those that the options keep in floats."""
    layers, owner = weighted_layers(graph), owners(graph)
    later = _reached(graph, layers, forwards=True)
    dense = {layer for layer in layers if _is_dense(graph, layer, layer not in later)}
    # Results that share one scale lose the smaller ones, as a detector's scores beside its boxes.
    inner = _reached(graph, dense, forwards=False)
    inner.update(filter(None, (owner.get(layer.inputs[0].name) for layer in layers)))
    spared = _spared(graph, target, layers)
    chosen = (dense & inner) - spared
    chosen |= {n for n in layers if _is_depthwise_between(graph, n, chosen, owner)} - spared
    return [layer for layer in layers if layer in chosen]


def _spared(graph: Graph, target: Target, layers: list[Node]) -> set[Node]:
    options, named = target.options, set(target.options.keep)
    known = {*graph.own_nodes, *_OPERATORS, *map(label, layers)}
    for pattern in options.no_int8:
        if not (found := matching(pattern, known)):
            raise OptionError(f"--no-int8 names {pattern!r}, but the model has no such node.")
        named.update(found)
    wide = {*kept_in_fp32(graph, target), *find_position_nodes(graph)}
    return {n for n in layers if n in wide or named & {"int8", n.op, label(n), *n.origins}}


def _reached(graph: Graph, starts: Collection[Node], *, forwards: bool) -> set[Node]:
    """The nodes after, or before, any of `starts`."""
    found: set[Node] = set()
    pending = list(starts)
    while pending:
        node = pending.pop()
        if forwards:
            beside = {reader for tensor in node.outputs for reader in graph.consumers(tensor)}
        else:
            beside = set(filter(None, map(graph.producer, node.inputs)))
        pending += beside - found
        found |= beside
    return found


def _has_float_weight(graph: Graph, layer: Node) -> bool:
    weight = layer.inputs[1]
    ranks = (4, 5) if layer.op in CONVOLUTIONS else (2,)
    return graph.is_constant(weight) and weight.dtype == FLOAT32 and len(weight.shape) in ranks


def _is_dense(graph: Graph, layer: Node, is_first: bool) -> bool:
    if not _has_float_weight(graph, layer):
        return False
    weight, groups = layer.inputs[1].shape, layer.attrs.get("group", 1)
    if layer.op != "Conv":
        return bool(groups == 1 and min(weight[:2]) >= FEWEST_CHANNELS)
    is_wide = weight[1] >= FEWEST_CHANNELS or (is_first and groups == 1)
    is_wide = is_wide and weight[0] >= groups * FEWEST_CHANNELS
    return bool(is_wide) and not _is_point(layer.inputs[0])


def _is_point(tensor: Tensor) -> bool:
    return tensor.shape is not None and all(dim == 1 for dim in tensor.shape[2:])


def _is_depthwise_between(
    graph: Graph, layer: Node, dense: set[Node], owner: dict[str, Node]
) -> bool:
    """It gains only by sparing its neighbours a copy. Before a sum, 8.6 has no kernel for it."""
    weight = layer.inputs[1].shape
    is_depthwise = layer.op == "Conv" and tuple(weight[:2]) == (layer.attrs.get("group"), 1)
    if not (is_depthwise and _has_float_weight(graph, layer)):
        return False
    own = {n for n in graph.main.nodes if n.outputs and owner.get(n.outputs[0].name) is layer}
    readers = {reader for node in own for reader in graph.consumers(node.outputs[0])} - own
    return bool(readers) and readers <= dense and owner.get(layer.inputs[0].name) in dense
