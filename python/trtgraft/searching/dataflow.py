"""Which node feeds which in a patched model, and where its values can be looked at."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence

from onnx_patch import Entry, Report
from onnx_patch.graph.editing import Graph
from onnx_patch.graph.ir import DATA_TYPES, Node, Tensor

# Parallel branches may differ in length by a few nodes, such as a Resize that one does not need.
_SLACK = 4


class Dataflow:
    """It sees the main graph's nodes that compute from data. A subgraph counts as its owner."""

    def __init__(self, graph: Graph, report: Report) -> None:
        self.graph, self._report = graph, report
        graph.nodes()
        self.nodes: list[Node] = [
            node for node in graph.main.nodes if not all(map(graph.is_shape_derived, node.outputs))
        ]
        self.tensors: dict[str, Tensor] = {
            tensor.name: tensor for node in self.nodes for tensor in node.outputs if tensor.name
        }
        self._in_file = {name for node in graph.model.graph.node for name in node.output}

    def reads(self, node: Node) -> list[str]:
        inner = (each for body in node.bodies for each in body.nodes if not each.removed)
        own = [tensor.name for tensor in node.inputs if tensor.name in self.tensors]
        return own + [name for each in inner for name in self.reads(each)]

    def writes(self, nodes: Iterable[Node]) -> list[str]:
        return [t.name for node in nodes for t in node.outputs if t.name and self.graph.is_read(t)]

    def upstream(self, names: Iterable[str], stops: Collection[str] = ()) -> list[Node]:
        """The nodes that the tensors depend on, in order, other than by way of `stops`."""
        found: set[Node] = set()
        pending = [name for name in names if name in self.tensors]
        while pending:
            node = self.tensors[pending.pop()].inputs[0]
            if node not in found:
                found.add(node)
                pending += [name for name in self.reads(node) if name not in stops]
        return [node for node in self.nodes if node in found]

    def earliest(self, names: Collection[str]) -> list[str]:
        """Those of the tensors that depend on no other of them, in order."""
        first: list[str] = []
        tainted: set[str] = set()
        for node in self.nodes:
            written = [tensor.name for tensor in node.outputs]
            own = [name for name in written if name in names]
            follows = not tainted.isdisjoint(self.reads(node))
            first += [] if follows else own
            tainted.update(written if follows else own)
        return first

    def twins(self, name: str) -> set[str]:
        """The tensor, and those in the same place on the branches that its own branch joins."""
        found, end, length = {name}, name, 0
        while len(readers := self._readers(end)) == 1 and len(self.writes(readers)) == 1:
            if len(joined := self.reads(readers[0])) > 1:
                for other in joined:
                    branch = self._branch(other)[: length + _SLACK]
                    found.update([n for n in branch if self._place(n) == self._place(name)][:1])
                break
            end, length = self.writes(readers)[0], length + 1
        return found

    def can_be_output(self, name: str) -> bool:
        """The reference has it too, and TensorRT will not take it for a shape."""
        tensor = self.tensors[name]
        return name in self._in_file and tensor.dtype in DATA_TYPES and bool(tensor.shape)

    def spread(self, names: Collection[str], count: int) -> list[str]:
        """At most `count` of the tensors, evenly apart, and where fusion is least disturbed."""
        ordered = [name for name in self.tensors if name in names]
        edges = [name for name in ordered if self._touches_plugin(name)]
        if len(ordered) <= count:
            return ordered
        chosen = set(self._evenly(edges, count // 2))
        others = [name for name in ordered if name not in chosen]
        chosen.update(self._evenly(others, count - len(chosen)))
        return [name for name in ordered if name in chosen]

    def entries(self, nodes: Sequence[Node]) -> list[Entry]:
        """The rewrites for speed, and the plugins, that account for these nodes."""
        origins = {name for node in nodes for name in node.origins}
        entries = (entry for entry in self._report.entries if entry.plugin or entry.for_speed)
        return [entry for entry in entries if entry.node in origins]

    def _evenly(self, names: Sequence[str], count: int) -> list[str]:
        """From each of `count` stretches, the tensor with the most readers: it is stored anyway."""
        stretches = (
            names[len(names) * i // count : len(names) * (i + 1) // count] for i in range(count)
        )
        return [
            max(reversed(each), key=lambda n: len(self._readers(n))) for each in stretches if each
        ]

    def _branch(self, name: str) -> list[str]:
        """The tensor and those that it alone is made from, backwards."""
        names = [name]
        while len(sources := self.reads(self.tensors[names[-1]].inputs[0])) == 1:
            names += sources
        return names

    def _place(self, name: str) -> tuple[str, ...]:
        return tuple(node.op for node in (self.tensors[name].inputs[0], *self._readers(name)))

    def _touches_plugin(self, name: str) -> bool:
        return any(node.is_plugin for node in (self.tensors[name].inputs[0], *self._readers(name)))

    def _readers(self, name: str) -> list[Node]:
        readers = self.graph.consumers(self.tensors[name])
        return [node for node in readers if not node.is_op("Shape", "Size")]
