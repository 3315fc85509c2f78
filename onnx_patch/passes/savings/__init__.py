"""Takes out work that a model needs only in training. No value changes but for rounding."""

from __future__ import annotations

from collections.abc import Collection

from onnx_patch.graph.editing import Graph
from onnx_patch.matching.validity import is_well_formed
from onnx_patch.passes.savings.branches import merge_branches
from onnx_patch.passes.savings.picked_rows import pick_rows_first

# Each returns the nodes that it has replaced.
_SAVINGS = {"Add": merge_branches, "GatherElements": pick_rows_first}


def save_work(graph: Graph, keep: Collection[str], needed: Collection[str]) -> dict[str, list[str]]:
    """The nodes named in `keep`, and the tensors in `needed`, stay.

    For each tensor that a replaced node wrote, it returns those that now hold that node's work.
    """
    nodes = [node for node in graph.nodes() if node.scope is graph.main and node.name not in keep]
    written = {node: {tensor.name for tensor in node.outputs} for node in nodes}
    # The last node of a saving need not be among these, since its result keeps its name.
    allowed = {node for node in nodes if written[node].isdisjoint(needed)}
    heirs: dict[str, list[str]] = {}
    # Last first, so that a sum of many terms is met whole.
    for node in reversed(nodes):
        if node.op in _SAVINGS and not node.removed and is_well_formed(graph, node):
            graph.work_at(node)
            count = len(graph.main.nodes)
            replaced = _SAVINGS[node.op](graph, node, allowed)
            added = [tensor.name for new in graph.main.nodes[count:] for tensor in new.outputs]
            heirs |= {name: added for old in replaced for name in written[old]}
    return heirs
