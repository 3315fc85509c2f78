"""Conv(Concat(maps)), 3x3, with the factor and the residual sum that follow it.

TensorRT writes a map straight into one Concat, and copies it for any other, as in a dense block.
"""

from __future__ import annotations

import numpy as np

from onnx_patch.errors import Refusal
from onnx_patch.graph.dims import product
from onnx_patch.graph.editing import Graph
from onnx_patch.graph.ir import FLOAT16, FLOAT32, Node
from onnx_patch.matching.convolution import is_plain_3x3, read_convolution
from onnx_patch.matching.rule import Match, Rule
from onnx_patch.matching.validity import is_well_formed, on_well_formed
from onnx_patch.matching.walking import (
    either_order,
    has_shape,
    readers,
    scaling,
    written_by,
)
from onnx_patch.ops.concat_conv.spec import CONCAT_CONV, MOST_MAPS
from onnx_patch.plugin.form import Plugin, deferred_constant

_MOST_FILTERS = 64
_LEAST_PIXELS = 1 << 14


@on_well_formed
def _check(graph: Graph, conv: Node) -> Match | None:
    concat = written_by(graph, conv.inputs[0], "Concat")
    if not concat or concat.attrs.get("axis") not in (1, -3) or not is_plain_3x3(conv):
        return None
    is_private = graph.sole_consumer(conv.inputs[0]) is conv
    layer = is_private and _is_dense_block(graph, concat) and read_convolution(graph, conv)
    if not layer:
        return None
    if len(concat.inputs) > MOST_MAPS:
        raise Refusal(f"it joins more than {MOST_MAPS} maps")
    first, *others = concat.inputs
    parameters = layer.weight.transpose(2, 3, 0, 1), layer.bias.astype(FLOAT32)
    constants = (deferred_constant(graph, np.ascontiguousarray(each)) for each in parameters)
    plugin = Plugin(CONCAT_CONV, (first, *constants, *others))
    return _with_sum(graph, Match(plugin, [concat, conv], conv.outputs))


def _is_dense_block(graph: Graph, concat: Node) -> bool:
    others = (node for x in concat.inputs for node in readers(graph, x) if node is not concat)
    return any(node.op in ("Concat", CONCAT_CONV) for node in others)


def _with_sum(graph: Graph, match: Match) -> Match:
    (y,), nodes, scale = match.outputs, list(match.nodes), 1.0
    node = graph.sole_consumer(y)
    if node and is_well_formed(graph, node) and (scaled := scaling(graph, node)):
        nodes.append(node)
        y, scale = node.outputs[0], scaled[1]
        node = graph.sole_consumer(y)
    if not (node and node.is_op("Add") and is_well_formed(graph, node) and np.isfinite(scale)):
        return match
    for result, addend in either_order(node):
        fits = all(has_shape(each, match.outputs[0].shape) for each in (result, addend))
        if result is y and addend is not y and fits:
            plugin = match.plugin.updated(attributes={"scale": scale}, optional={"addend": addend})
            return Match(plugin, [*nodes, node], node.outputs)
    return match


def _worth(graph: Graph, match: Match) -> str:
    concat, (y,) = match.nodes[0], match.outputs
    if graph.is_before_ampere:
        raise Refusal("the plugin's tuned kernel needs the shared memory of Ampere and later GPUs")
    is_half = y.dtype == FLOAT16 or graph.precision == "fp16"
    if not is_half or not graph.pinned.isdisjoint(match.nodes):
        raise Refusal("the plugin has a tuned kernel only in fp16")
    channels = [x.shape[1] if x.shape else None for x in (y, *concat.inputs)]
    if not all(isinstance(count, int) and count and count % 8 == 0 for count in channels):
        raise Refusal("its channels are no multiples of 8")
    if y.shape[1] > _MOST_FILTERS:
        raise Refusal(f"with over {_MOST_FILTERS} filters, TensorRT's Conv is worth the copy")
    pixels = graph.usual(product([y.shape[0], *y.shape[2:]]))
    if pixels is not None and pixels < _LEAST_PIXELS:
        raise Refusal(f"its {pixels} pixels are too few to fill the GPU with the plugin's tiles")
    return "it reads the maps where they lie, and TensorRT would copy them"


FUSIONS = (Rule("concat_conv", ("Conv",), _check, worth=_worth),)
