"""A depthwise Conv with all that the plugin can do after it, and a gate after any other Conv.

Whether the plugin pays depends on what it absorbs, so each rule takes its whole chain at once.
"""

from __future__ import annotations

import numpy as np

from onnx_patch.errors import Refusal
from onnx_patch.graph.dims import product
from onnx_patch.graph.editing import Graph
from onnx_patch.graph.inference.shapes import slice_arguments
from onnx_patch.graph.ir import DATA_TYPES, FLOAT32, Array, Node, Tensor
from onnx_patch.matching.convolution import read_convolution
from onnx_patch.matching.curves import curve_after
from onnx_patch.matching.rule import Match, Rule
from onnx_patch.matching.validity import is_well_formed, on_well_formed
from onnx_patch.matching.walking import has_shape, readers, sole_reader, written_by
from onnx_patch.ops.depthwise_conv.spec import DEPTHWISE_CONV, MOST_PAD
from onnx_patch.ops.global_mean.rules import is_global_mean
from onnx_patch.ops.group_norm import channels as channel_norm
from onnx_patch.ops.group_norm.spec import EPSILON, GROUP_NORM
from onnx_patch.plugin.form import Plugin, deferred_constant
from onnx_patch.plugin.nodes import read_plugin

_SIZES = (3, 5, 7, 9)
# What one block of the tuned kernel holds.
_MOST_NORMALISED_CHANNELS = 1024
# Of the result, for a gate or a mean.
_LEAST_ELEMENTS = 1 << 20


@on_well_formed
def _check_convolution(graph: Graph, node: Node) -> Match | None:
    attributes, channels = node.attrs, node.attrs.get("group", 1)
    is_depthwise = channels > 1 and tuple(node.inputs[1].shape or ())[:2] == (channels, 1)
    if not is_depthwise or not (layer := read_convolution(graph, node)):
        return None
    if layer.weight.shape[2:] not in zip(_SIZES, _SIZES, strict=True):
        raise Refusal("its kernel is not 3x3, 5x5, 7x7 or 9x9")
    strides, pads = list(attributes.get("strides", [1, 1])), attributes.get("pads", [0] * 4)
    if strides not in ([1, 1], [2, 2]) or set(attributes.get("dilations", ())) - {1}:
        raise Refusal("it is dilated, or its strides are not both 1 or both 2")
    is_plain = attributes.get("auto_pad", "NOTSET") == "NOTSET" and len(pads) == 4
    if not is_plain or not all(0 <= pad <= MOST_PAD for pad in pads):
        raise Refusal(f"its padding is not four numbers up to {MOST_PAD}")
    weight = layer.weight[:, 0].transpose(1, 2, 0)
    plugin = _plugin(graph, node.inputs[0], weight, layer.bias)
    plugin = plugin.updated(attributes={"pads": list(pads), "stride": strides[0]})
    match = Match(plugin, [node], node.outputs[:1])
    if normalised := _with_norm(graph, match):
        return _with_activation(graph, normalised)
    return _with_mean(graph, _with_gate(graph, match) or _with_activation(graph, match))


@on_well_formed
def _check_gate(graph: Graph, node: Node) -> Match | None:
    x = node.inputs[0]
    if not written_by(graph, x, "Conv") or x.dtype not in DATA_TYPES or not _halves(graph, x):
        return None
    plugin = _plugin(graph, x, np.ones((1, 1, x.shape[1])), np.zeros(x.shape[1]))
    match = _with_gate(graph, Match(plugin, [], [x]))
    return match and _with_mean(graph, match)


def _plugin(graph: Graph, x: Tensor, *parameters: Array) -> Plugin:
    constants = (deferred_constant(graph, np.ascontiguousarray(p, FLOAT32)) for p in parameters)
    return Plugin(DEPTHWISE_CONV, (x, *constants))


def _with_norm(graph: Graph, match: Match) -> Match | None:
    (y,) = match.outputs
    node = sole_reader(graph, y)
    if not node or not node.is_plugin or node.op != GROUP_NORM:
        return None
    norm = read_plugin(node)
    scale, shift = (graph.constant(tensor) for tensor in node.inputs[1:3])
    settings = {"epsilon": EPSILON, **norm.attributes}
    is_bare = settings.pop("per_pixel", 0) and set(settings) == {"epsilon"} and not norm.optional
    if not is_bare or scale is None or shift is None or len(scale) > _MOST_NORMALISED_CHANNELS:
        return None
    affine = deferred_constant(graph, np.stack([scale, shift]))
    plugin = match.plugin.updated(attributes=settings, optional={"norm": affine})
    return Match(plugin, [*match.nodes, node], node.outputs)


def _with_activation(graph: Graph, match: Match) -> Match:
    curve = curve_after(graph, match.outputs[0])
    plugin = match.plugin.updated(attributes={"inner_activation": curve.name})
    return Match(plugin, [*match.nodes, *curve.nodes], [curve.result])


def _with_gate(graph: Graph, match: Match) -> Match | None:
    if not (halves := _halves(graph, match.outputs[0])):
        return None
    cuts = [*match.nodes, *readers(graph, match.outputs[0])]
    first = _with_activation(graph, Match(match.plugin, cuts, halves[:1]))
    node, other = (sole_reader(graph, tensor) for tensor in (first.outputs[0], halves[1]))
    if not node or node is not other or not node.is_op("Mul") or not is_well_formed(graph, node):
        return None
    return Match(first.plugin.updated(attributes={"gate": 1}), [*first.nodes, node], node.outputs)


def _halves(graph: Graph, x: Tensor) -> list[Tensor] | None:
    """The two halves of an image's channels, if they are all that is read of it."""
    nodes, shape = readers(graph, x), list(x.shape or ())
    if len(shape) != 4 or not isinstance(shape[1], int) or shape[1] % 2 or graph.is_output(x):
        return None
    shape[1] //= 2
    parts = [tensor for node in nodes for tensor in node.outputs]
    if len(parts) != 2 or not all(has_shape(part, shape) for part in parts):
        return None
    if len(nodes) == 1:
        return parts if written_by(graph, parts[0], "Split") else None
    starts = []
    for node in nodes:
        cuts = slice_arguments(graph, node) if written_by(graph, node.outputs[0], "Slice") else None
        if not cuts or any(step != 1 for *_, step in cuts):
            return None
        starts += [start for axis, start, *_ in cuts if axis % 4 == 1]
    for order in (1, -1):
        if starts[::order] in ([0, shape[1]], [0, -shape[1]]):
            return parts[::order]
    return None


def _with_mean(graph: Graph, match: Match) -> Match:
    (y,) = match.outputs
    nodes = readers(graph, y)
    means = (n for n in nodes if is_global_mean(graph, n) and len(n.outputs[0].shape) == 4)
    node = next((n for n in means if n.scope is match.nodes[-1].scope), None)
    # With no other reader, the map need not be kept.
    if not node or (len(nodes) == 1 and not graph.is_output(y)):
        return match
    plugin = match.plugin.updated(attributes={"mean": 1})
    return Match(plugin, [*match.nodes, node], [y, node.outputs[0]])


def _worth(graph: Graph, match: Match) -> str:
    plugin, y = match.plugin, match.outputs[0]
    if not (plugin.optional or plugin.attributes.get("gate") or plugin.attributes.get("mean")):
        raise Refusal("no norm, gate or mean follows it that the plugin could absorb")
    if written_by(graph, plugin.inputs[0], "DequantizeLinear"):
        raise Refusal("its input is quantised")
    if not isinstance(y.shape[1], int) or y.shape[1] % 8:
        raise Refusal("its channels are no multiple of 8")
    elements = graph.usual(product(y.shape))
    least = channel_norm.LEAST_ELEMENTS if plugin.optional else _LEAST_ELEMENTS
    if elements is not None and elements < least:
        raise Refusal(f"its {elements} elements are too few to pay for the plugin's launches")
    return f"one pass over the data replaces {len(match.nodes)} nodes"


FUSIONS = (
    Rule("depthwise_conv", ("Conv",), _check_convolution, worth=_worth),
    Rule("gate", ("Split", "Slice"), _check_gate, worth=_worth),
)
