"""Takes out work that a model needs only in training. No value changes but for rounding."""

from __future__ import annotations

from collections.abc import Sequence

from onnx_patch.graph.editing import Graph
from onnx_patch.graph.ir import Node
from onnx_patch.matching.validity import is_well_formed
from onnx_patch.passes.savings.branches import merge_branches
from onnx_patch.passes.savings.picked_rows import pick_rows_first

# Each returns the nodes that it has replaced.
_SAVINGS = {"Add": merge_branches, "GatherElements": pick_rows_first}


def save_work(graph: Graph, nodes: Sequence[Node]) -> dict[str, list[str]]:
    """Changes only `nodes`. For each that goes, gives the tensors that now hold its work."""
    allowed = frozenset(nodes)
    heirs: dict[str, list[str]] = {}
    # Last first, so that a sum of many terms is met whole.
    for node in reversed(nodes):
        if node.op in _SAVINGS and not node.removed and is_well_formed(graph, node):
            graph.work_at(node)
            count = len(graph.main.nodes)
            replaced = _SAVINGS[node.op](graph, node, allowed)
            added = [tensor.name for new in graph.main.nodes[count:] for tensor in new.outputs]
            heirs |= {old.name: added for old in replaced}
    return heirs
