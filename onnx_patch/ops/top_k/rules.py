"""A TopK whose k may pass TensorRT's limit. PyTorch writes `sort` as one too."""

from __future__ import annotations

from onnx_patch.errors import Refusal
from onnx_patch.fault import Fault
from onnx_patch.graph.dims import Dim, Valuation
from onnx_patch.graph.editing import Graph
from onnx_patch.graph.ir import INT64, Node
from onnx_patch.plugin import checks
from onnx_patch.plugin.checks import Output
from onnx_patch.plugin.form import Plugin, carrier
from onnx_patch.plugin.nodes import plugin_outputs
from onnx_patch.plugin.spellings import Spelling, in_normal_form
from onnx_patch.releases import EVERY

_TENSORRT_MOST = 3840
# What an axis is taken to reach when no profile bounds it.
_UNBOUNDED = 1 << 24


def _at_largest_shapes(graph: Graph, k: Dim) -> int | None:
    largest = Valuation()
    for tensor in graph.main.inputs:
        for axis, dim in enumerate(tensor.shape or ()):
            if not isinstance(dim, int):
                bounds = graph.profile.get(tensor.name)
                largest.bind(dim, bounds[2][axis] if bounds else _UNBOUNDED)
    return largest(k)


def _from_top_k(graph: Graph, node: Node) -> Plugin | None:
    counts = (node.attrs.get("k"),) if graph.opset < 10 else graph.integers(node.input(1))
    if node.domain or node.input(0) is None or counts is None or len(counts) != 1:
        return None
    x, (k,) = node.inputs[0], counts
    if not isinstance(k, Dim) or (_at_largest_shapes(graph, k) or 0) <= _TENSORRT_MOST:
        return None
    if x.shape is None:
        raise Refusal("the rank of its input is unknown")
    (axis,) = checks.distinct_axes([node.attrs.get("axis", -1)], len(x.shape))
    largest = int(bool(checks.integer(node.attrs, "largest", 1)))
    plugin = Plugin("GraftTopK", (x,), {"axis": axis, "largest": largest})
    if isinstance(k, int):
        return plugin.updated(attributes={"k": k})
    size = carrier(
        graph, (k,), lambda: graph.add("Reshape", [node.inputs[1], graph.add_constant([1], INT64)])
    )
    return plugin.updated(optional={"size": size})


def _outputs(node: Node, plugin: Plugin) -> list[Output]:
    values, (_, shape) = plugin_outputs(plugin)
    return [values, (INT64, shape)]


_FAULT = Fault(
    ["TopK"],
    EVERY,
    f"a k above {_TENSORRT_MOST}",
    meets=in_normal_form(lambda plugin: True),
    evidence="in the operator list of 10.15; seen on 8.6 and RTX",
)

SPELLINGS = (Spelling("top_k", {"TopK": _from_top_k}, faults=[_FAULT], outputs=_outputs),)
