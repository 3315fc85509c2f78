"""Follows the nodes that `--fp32` may name through the rewrites that replace them."""

from __future__ import annotations

from collections.abc import Collection, Mapping

from onnx_patch.graph.editing import Graph
from onnx_patch.graph.ir import Node
from trtgraft.building.graphs import matching
from trtgraft.errors import InputError


class Origins:
    """Made before any rewrite. A replaced node is known by the tensors that hold its work."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._written = self._present()

    def add_parts(self) -> None:
        """A node that was respelt answers for its parts, whose names start with its own."""
        for name, tensors in self._present().items():
            stem = name
            while stem and stem not in self._written:
                stem = stem.rpartition("/")[0]
            if stem:
                self._written[stem] |= tensors

    def add_heirs(self, heirs: Mapping[str, Collection[str]]) -> None:
        """For each tensor, those that have taken its place."""
        for tensors in self._written.values():
            tensors.update([heir for name in tensors for heir in heirs.get(name, ())])

    def nodes_for(self, patterns: Collection[str]) -> list[Node]:
        """The nodes that now do the work of those that the patterns name."""
        written = self._present() | self._written
        named: set[str] = set()
        for pattern in patterns:
            if not (names := matching(pattern, written)):
                raise InputError(f"--fp32 names {pattern!r}, but the model computes no such node.")
            named.update(*(written[name] for name in names))
        return [n for n in self._graph.nodes() if any(t.name in named for t in n.outputs)]

    def _present(self) -> dict[str, set[str]]:
        return {node.name: {t.name for t in node.outputs if t.name} for node in self._graph.nodes()}
