"""GlobalAveragePool, and a ReduceMean over all the axes after the channels."""

from __future__ import annotations

from onnx_patch.errors import Refusal
from onnx_patch.graph.dims import product
from onnx_patch.graph.editing import Graph
from onnx_patch.graph.ir import DATA_TYPES, Node
from onnx_patch.matching.rule import Match, Rule, graft
from onnx_patch.matching.validity import is_well_formed
from onnx_patch.matching.walking import reduced_axes, written_by
from onnx_patch.ops.global_mean.spec import GLOBAL_MEAN
from onnx_patch.plugin.form import Plugin
from onnx_patch.plugin.nodes import add_results

# TensorRT is slow where few channels have many pixels.
_LEAST_PIXELS = 1 << 14
_LEAST_ELEMENTS = 1 << 21


def is_global_mean(graph: Graph, node: Node) -> bool:
    """Of an image or a volume, in standard nodes or as the plugin."""
    if node.is_plugin:
        return bool(node.op == GLOBAL_MEAN)
    if not node.is_op("GlobalAveragePool", "ReduceMean") or not is_well_formed(graph, node):
        return False
    x = node.inputs[0]
    rank = len(x.shape or ())
    if rank not in (4, 5) or x.dtype not in DATA_TYPES or node.outputs[0].shape is None:
        return False
    return node.op != "ReduceMean" or reduced_axes(graph, node) == list(range(2, rank))


def _check(graph: Graph, node: Node) -> Match | None:
    if not is_global_mean(graph, node):
        return None
    return Match(Plugin(GLOBAL_MEAN, (node.inputs[0],)), [node], node.outputs)


def _rewrite(graph: Graph, match: Match) -> None:
    (result,) = match.outputs
    if len(result.shape) > 2:
        graft(graph, match)
    else:
        graph.redefine(result, graph.add("Flatten", add_results(graph, match.plugin)))


def _worth(graph: Graph, match: Match) -> str:
    x = match.nodes[0].inputs[0]
    if written_by(graph, x, "DequantizeLinear"):
        raise Refusal("its input is quantised")
    pixels, elements = (graph.usual(product(x.shape[first:])) for first in (2, 0))
    if pixels is None or elements is None:
        raise Refusal("its size is unknown, and most means are of small maps")
    if pixels < _LEAST_PIXELS or elements < _LEAST_ELEMENTS:
        raise Refusal("its map is too small to pay for the plugin's launches")
    return "the plugin averages a large map faster"


PATTERNS = (Rule("global_mean", ("GlobalAveragePool", "ReduceMean"), _check, _rewrite, _worth),)
