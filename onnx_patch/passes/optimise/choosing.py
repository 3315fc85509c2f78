"""Which nodes a rewrite for speed may change."""

from __future__ import annotations

from onnx_patch.graph.editing import Graph
from onnx_patch.graph.ir import Node
from onnx_patch.matching.validity import is_well_formed
from onnx_patch.passes.precision import kept_in_fp32
from onnx_patch.target import Target


def changeable(graph: Graph, target: Target) -> list[Node]:
    """The main graph's nodes in order, less those that `--keep` names."""
    keep = set(target.options.keep)
    nodes = graph.nodes() if target.optimises else []
    return [n for n in nodes if n.scope is graph.main and keep.isdisjoint([n.name, *n.origins])]


def roots(graph: Graph, target: Target, op: str) -> tuple[list[Node], set[Node]]:
    """The nodes of `op`, last first, and the nodes that may vanish into them.

    A tensor that is to get a barrier must not vanish. A root's result keeps its name anyway.
    """
    nodes, barriers = changeable(graph, target), set(target.options.barriers)
    allowed = {node for node in nodes if barriers.isdisjoint(t.name for t in node.outputs)}
    return [n for n in reversed(nodes) if n.op == op and is_well_formed(graph, n)], allowed


def in_fused_regions(graph: Graph, target: Target) -> list[Node]:
    """The fp16 nodes, for TensorRT 8.6 alone: no newer version could be measured.

    It compiles a transformer's layers as fused regions and copies data at a region's edges, of
    which every plugin makes two.
    """
    if not (target.release and target.release.is_8_6 and target.options.precision == "fp16"):
        return []
    wide = set(kept_in_fp32(graph, target))
    return [node for node in changeable(graph, target) if node not in wide]
