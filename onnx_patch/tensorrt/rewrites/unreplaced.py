"""A node that TensorRT gets wrong and that its plugin cannot take, such as an int64 Pad that crops.

It is written as `lower` would write it.
"""

from __future__ import annotations

from onnx_patch.catalogue import LOWERINGS
from onnx_patch.errors import Refusal
from onnx_patch.fault import Fault, Workaround
from onnx_patch.graph.editing import Graph
from onnx_patch.graph.ir import Node
from onnx_patch.plugin.lowering import PluginCall
from onnx_patch.plugin.spellings import as_plugin, node_fault, normalise
from onnx_patch.releases import EVERY
from onnx_patch.tensorrt.rewrites.writing import replace


def _is_unreplaced(graph: Graph, node: Node) -> bool:
    try:
        as_plugin(graph, node)
    except Refusal:
        return node_fault(graph, node) is not None
    return False


def _lower(graph: Graph, node: Node) -> None:
    plugin, x = normalise(graph, node), node.inputs[0]
    if plugin is None or x.shape is None or x.dtype is None or x.dtype.kind in "cO":
        raise Refusal("its input is not a tensor of real numbers with a known rank")
    lowering = LOWERINGS[plugin.op]
    if graph.opset < (opset := lowering.needed_opset(plugin)):
        raise Refusal(f"rewriting it needs opset {opset} or newer")
    (y,) = lowering.write(PluginCall(graph, plugin, for_tensorrt=True))
    replace(node, y.cast(x.dtype))


FAULTS = (
    Fault(
        ["GridSample", "Pad", "Resize"],
        EVERY,
        "a node that needs its plugin, in a type or size that the plugin does not take",
        meets=_is_unreplaced,
        is_doubt=True,
        workaround=Workaround("simpler nodes", _lower),
        evidence="see the rows of these operators",
    ),
)
