"""Respells the layers around attention plugins, for TensorRT 8.6's compiler of fused regions.

That compiler is at its worst at a region's edges, and every plugin makes two. The respellings
change no value but for rounding. They were measured on 8.6 in fp16, and are for that alone.
"""

from __future__ import annotations

from collections.abc import Collection

from onnx_patch.graph.editing import Graph
from onnx_patch.graph.ir import Node
from onnx_patch.passes.regions import decoders, token_layers
from onnx_patch.report import Entry

_RULE = "layer_norm"
_REASON = "with it the layers between window attentions run as convolutions, in less memory"


class Respelling:
    """It is planned apart from being written, so that barriers and outputs can be added between.

    Nodes in `spared`, and those that `keep` names, stay as they are.
    """

    def __init__(self, graph: Graph, keep: Collection[str], spared: Collection[Node]) -> None:
        self._graph = graph
        nodes = [n for n in graph.nodes() if n.name not in keep and n not in spared]
        self._nodes = [node for node in nodes if node.scope is graph.main]
        self._layers = [] if _RULE in keep else token_layers.find(graph, self._nodes)

    @property
    def entries(self) -> tuple[Entry, ...]:
        return tuple(
            Entry(n.name, n.op, _RULE, True, _REASON, "GraftGroupNorm", (n.outputs[0].name,))
            for n in self._layers
            if n.is_op("LayerNormalization")
        )

    def write(self) -> None:
        token_layers.write(self._graph, self._layers)
        decoders.write(self._graph, self._nodes)
        self._graph.remove_unused(self._graph.nodes())
