"""InstanceNormalization of any rank, as that of a 4-D tensor.

PyTorch writes GroupNorm as the InstanceNormalization of [N, groups, -1].
"""

from __future__ import annotations

from onnx_patch.fault import Fault, Workaround
from onnx_patch.graph.editing import Graph
from onnx_patch.graph.ir import INT64, Node
from onnx_patch.releases import ONLY_8_6


def _has_other_rank(graph: Graph, node: Node) -> bool:
    rank = len(node.inputs[0].shape or ()) if node.inputs else 0
    return rank == 3 or rank > 5


def _as_4d(graph: Graph, node: Node) -> None:
    x, scale, bias = node.inputs
    image = graph.add("Reshape", [x, graph.add_constant([0, 0, -1, 1], INT64)])
    normal = graph.add(node.op, [image, scale, bias], **node.attrs)
    graph.redefine(node.outputs[0], graph.add("Reshape", [normal, graph.add("Shape", [x])]))


FAULTS = (
    Fault(
        ["InstanceNormalization"],
        ONLY_8_6,
        "InstanceNormalization that is not 4-D or 5-D",
        meets=_has_other_rank,
        workaround=Workaround("that of a 4-D tensor", _as_4d),
        evidence="seen on 8.6",
    ),
)
