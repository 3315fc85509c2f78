"""When a resize is worth a plugin. `benchmarks.thresholds` has the figures for nearest ones."""

from __future__ import annotations

from onnx_patch.errors import Refusal
from onnx_patch.graph.dims import product
from onnx_patch.graph.editing import Graph
from onnx_patch.matching.rule import Match
from onnx_patch.ops.resize.spec import resized_shape
from onnx_patch.plugin.form import Plugin

# Below this many output elements a kernel is all launch time, and there is nothing to win.
_TINY_ELEMENTS = 1 << 15
# The fewest at which a nearest resize into a Concat was measured to win. At 2^21 they tie.
_LEAST_NEAREST_ELEMENTS = 1 << 23


def alone(graph: Graph, plugin: Plugin) -> str:
    shape = resized_shape(plugin)
    if plugin.attributes["mode"] == "nearest":
        raise Refusal("among other layers, a nearest resize gains only by writing into a Concat")
    if shape is None or len(shape) != 4:
        raise Refusal("the plugin is faster only on 4-D data")
    if "scales" in plugin.optional or len(plugin.attributes["axes"]) > 3:
        raise Refusal("the plugin has no tuned kernel for run-time scales, or for every axis")
    elements = graph.usual(product(shape))
    if elements is not None and elements < _TINY_ELEMENTS:
        raise Refusal("it is too small for a plugin to win")
    return "the plugin interpolates faster"


def with_add(graph: Graph, match: Match) -> str:
    """The Add alone is no gain: TensorRT puts it into the convolution that makes the addend."""
    if not match.nodes[0].is_plugin:
        _refuse_fixed(graph, match)
        alone(graph, match.plugin)
    return "the plugin adds as it interpolates"


def with_concat(graph: Graph, match: Match) -> str:
    """TensorRT copies a resized part into the Concat's result, and the plugin copies the others."""
    _refuse_fixed(graph, match)
    if match.plugin.attributes["mode"] == "nearest":
        resized = sum(product(node.outputs[0].shape) for node in match.nodes[:-1])
        elements, total = graph.usual(resized), graph.usual(product(match.outputs[0].shape))
        if elements is None or total is None:
            raise Refusal("a nearest resize gains only at some sizes, and no profile gives them")
        if elements < _LEAST_NEAREST_ELEMENTS:
            raise Refusal("it is too small for a plugin to win")
        if 2 * elements < total:
            raise Refusal("the plugin would copy more than it resizes")
    return "the plugin interpolates straight into the Concat's result"


def _refuse_fixed(graph: Graph, match: Match) -> None:
    resizes = match.nodes[:-1]
    if all(not node.is_plugin and graph.is_fixed(node.outputs[0]) for node in resizes):
        raise Refusal("it resizes a constant, which TensorRT does once, while building")
