"""A model being edited: queries, new nodes, removal and order, all in linear time.

Graphsurgeon's own `cleanup` and `toposort` recurse, and its edits search consumer lists, so
they fail on deep graphs and crawl on wide ones.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import numpy.typing as npt
import onnx
import onnx_graphsurgeon as gs

from onnx_patch.graph.dims import Shape, Valuation, opaque
from onnx_patch.graph.ir import Array, Node, Scope, Tensor, stored_values
from onnx_patch.graph.profile import Profile
from onnx_patch.limits import MAX_SYMBOLIC_ELEMENTS


class Names:
    """Hands out names that nothing else has."""

    def __init__(self) -> None:
        self.reserved: set[str] = set()
        self._claimed: set[str] = set()
        self._counts: dict[str, int] = {}

    def claim(self, name: str) -> str:
        """The model's own name the first time, and a fresh one after that."""
        if name in self._claimed:
            return self.fresh(name)
        self._claimed.add(name)
        return name

    def fresh(self, stem: str) -> str:
        name = stem
        while name in self._claimed or name in self.reserved:
            self._counts[stem] = self._counts.get(stem, 0) + 1
            name = f"{stem}_{self._counts[stem]}"
        self._claimed.add(name)
        return name


@dataclass
class Facts:
    """What is known about tensors besides their type and shape, by tensor name."""

    declared: dict[str, onnx.ValueInfoProto] = field(default_factory=dict)
    containers: dict[str, onnx.TypeProto] = field(default_factory=dict)
    symbolic: dict[str, Array] = field(default_factory=dict)
    shape_derived: set[str] = field(default_factory=set)
    fixed: set[str] = field(default_factory=set)
    folded_bytes: int = 0
    refusals: dict[tuple[Node, object], str] = field(default_factory=dict)
    """Why a node did not get the workaround for a fault."""
    normal_forms: dict[Node, object] = field(default_factory=dict)
    """Held only while a node's faults are tested, each of which would read it anew."""


class Graph:
    """The main graph and its subgraphs. Tensor and node names are unique across all of them."""

    def __init__(
        self,
        model: onnx.ModelProto,
        infer: Callable[[Graph, Node], None],
        infer_own: Callable[[Graph, Node], bool],
    ) -> None:
        self.model = model
        self.infer_own = infer_own
        """Describes the outputs of one of our own operators, and says whether the node is one."""
        self.metadata = {entry.key: entry.value for entry in model.metadata_props}
        self.opsets: dict[str, int] = {}
        self.main: Scope = gs.Graph(name=model.graph.name or "main")
        self.facts = Facts()
        self.profile: Profile = {}
        self.declared_inputs: dict[str, onnx.ValueInfoProto] = {}
        self.usual = Valuation()
        """A dim at the profile's usual shapes, if known. It decides worth, never meaning."""
        self.tensor_names = Names()
        self.node_names = Names()
        self.output_names: set[str] = set()
        self.own_nodes: set[str] = set()
        """The names of the user's nodes, whatever has become of them."""
        self.capability: tuple[int, int] | None = None
        """Of the GPU that will run it, if known. Like `usual`, it decides only worth."""
        self.precision = "fp32"
        """What its float32 nodes will be converted to. This too decides only worth."""
        self.pinned: set[Node] = set()
        """The nodes that will be computed in float32, whatever the precision."""
        self.legacy_half_pixel = False
        self._infer = infer
        self._scope = self.main
        self._stem = "graft"
        self._origins: frozenset[str] = frozenset()

    @property
    def opset(self) -> int:
        return self.opsets[""]

    def producer(self, tensor: Tensor) -> Node | None:
        return tensor.inputs[0] if tensor.inputs else None

    @property
    def is_before_ampere(self) -> bool:
        """Whether the GPU that will run it is known to be that old."""
        return self.capability is not None and self.capability < (8, 0)

    def consumers(self, tensor: Tensor) -> list[Node]:
        return list(dict.fromkeys(node for node in tensor.outputs if not node.removed))

    def sole_consumer(self, tensor: Tensor) -> Node | None:
        """The one node that reads `tensor`, unless another does or it is an output."""
        readers = (node for node in tensor.outputs if not node.removed)
        first: Node | None = next(readers, None)
        shared = self.is_output(tensor) or any(node is not first for node in readers)
        return None if shared else first

    def is_output(self, tensor: Tensor) -> bool:
        return tensor.name in self.output_names

    def is_constant(self, tensor: Tensor | None) -> bool:
        """Whether `constant` would give a value. It reads no data."""
        stored = stored_values(tensor)
        return isinstance(tensor, gs.Constant) and (stored is None or stored.is_readable)

    def constant(self, tensor: Tensor | None) -> Array | None:
        if tensor is None or not self.is_constant(tensor):
            return None
        stored = stored_values(tensor)
        return stored.load() if stored else np.asarray(tensor.values)

    def symbolic(self, tensor: Tensor) -> Array | None:
        """The value of a small integer or boolean tensor, as an object array of dims."""
        if not self.is_constant(tensor):
            return self.facts.symbolic.get(tensor.name)
        if tensor.dtype.kind not in "iub" or np.prod(tensor.shape) > MAX_SYMBOLIC_ELEMENTS:
            return None
        return np.asarray(self.constant(tensor)).astype(object)

    def integers(self, tensor: Tensor | None) -> Shape | None:
        """The flattened value of a small integer tensor that is constant or made from shapes."""
        values = None if tensor is None else self.symbolic(tensor)
        return None if values is None else tuple(values.flat)

    def is_shape_derived(self, tensor: Tensor) -> bool:
        """Whether the value follows from constants and shapes alone."""
        return isinstance(tensor, gs.Constant) or tensor.name in self.facts.shape_derived

    def is_fixed(self, tensor: Tensor) -> bool:
        """Whether the value follows from constants alone, folded or not."""
        return isinstance(tensor, gs.Constant) or tensor.name in self.facts.fixed

    def assume_rank(self, tensor: Tensor, rank: int) -> None:
        if tensor.shape is None:
            tensor.shape = tuple(opaque(tensor.name, axis) for axis in range(rank))

    def work_at(self, node: Node, *others: Node) -> None:
        """Put new nodes in the subgraph of `node`, named after it. They do these nodes' work."""
        self._scope, self._stem = node.scope, node.name
        self._origins = node.origins.union(*(n.origins for n in others)) if others else node.origins

    def work_in_main(self, stem: str) -> None:
        self._scope, self._stem, self._origins = self.main, stem, frozenset()

    def take_over(self, other: Graph) -> None:
        """Become `other`, a converted copy whose tensors have kept their names."""
        origins = {t.name: node.origins for node in self.nodes() for t in node.outputs if t.name}
        for node in reversed(other.nodes()):
            # What the conversion added serves the nodes that read it.
            found = [origins[t.name] for t in node.outputs if t.name in origins]
            found = found or [reader.origins for t in node.outputs for reader in other.consumers(t)]
            node.origins = frozenset().union(*found)
        other.own_nodes, other.legacy_half_pixel = self.own_nodes, self.legacy_half_pixel
        vars(self).update(vars(other))

    def add_constant(self, values: npt.ArrayLike, dtype: npt.DTypeLike | None = None) -> Tensor:
        name = self.tensor_names.fresh(f"{self._stem}/constant")
        return gs.Constant(name, np.asarray(values, dtype))

    def add_variable(self, stem: str) -> Tensor:
        return gs.Variable(self.tensor_names.fresh(f"{self._stem}/{stem}"))

    def add(self, op: str, inputs: Sequence[Tensor | None], **attributes: Any) -> Tensor:
        """Add a standard node, and return its output: inferred, and folded if it is constant."""
        return self.add_several(op, inputs, 1, **attributes)[0]

    def add_several(
        self, op: str, inputs: Sequence[Tensor | None], count: int, **attributes: Any
    ) -> list[Tensor]:
        """Like `add`, for a node with `count` outputs."""
        outputs = [self.add_variable(f"{op}_output") for _ in range(count)]
        self._infer(self, self.add_node(op, inputs, outputs, attributes))
        return outputs

    def add_node(
        self,
        op: str,
        inputs: Sequence[Tensor | None],
        outputs: Sequence[Tensor],
        attributes: dict[str, Any],
        *,
        domain: str = "",
        name: str | None = None,
    ) -> Node:
        """Add a node that writes `outputs`, in place of whatever wrote them before."""
        replaced = [node for tensor in outputs if (node := self.producer(tensor))]
        for tensor in outputs:
            for node in list(tensor.inputs):
                index = next(i for i, output in enumerate(node.outputs) if output is tensor)
                node.outputs[index] = self.add_variable("unused")
        present = [gs.Variable.empty() if tensor is None else tensor for tensor in inputs]
        name = name or self.node_names.fresh(f"{self._stem}/{op}")
        node = Node(op, name, attributes, present, outputs, domain=domain, scope=self._scope)
        node.origins = self._origins
        self._scope.nodes.append(node)
        self.remove_unused(replaced)
        return node

    def redefine(self, tensor: Tensor, value: Tensor) -> None:
        """Make `tensor`, which keeps its name and its readers, hold the new `value`."""
        node = self.producer(value)
        if node is None or node.bodies or self.is_read(value):
            self.add_node("Identity", [value], [tensor], {})
        else:
            outputs = [tensor if output is value else output for output in node.outputs]
            moved = self.add_node(node.op, node.inputs, outputs, node.attrs, domain=node.domain)
            moved.origins |= node.origins
            self.remove_unused([node])

    def expose(self, tensor: Tensor) -> None:
        """Make a tensor of the main graph one of the model's outputs."""
        if not self.is_output(tensor):
            self.main.outputs.append(tensor)
            self.output_names.add(tensor.name)
            # An inner tensor's declared shape is often stale.
            self.facts.declared.pop(tensor.name, None)

    def detach(self, tensor: Tensor) -> Tensor:
        """Have the node that writes `tensor` write a new one. The caller then defines `tensor`."""
        node = tensor.inputs[0]
        inner = self.add_variable("result")
        inner.dtype, inner.shape = tensor.dtype, tensor.shape
        node.outputs[next(i for i, output in enumerate(node.outputs) if output is tensor)] = inner
        return inner

    def remove(self, node: Node) -> None:
        """Drop one node. It lingers in its inputs' consumer lists, which are slow to search."""
        node.removed = True
        node.outputs.clear()

    def remove_unused(self, candidates: Iterable[Node]) -> None:
        """Drop those of `candidates` that nothing reads, and then whatever fed only them."""
        pending = list(candidates)
        while pending:
            node = pending.pop()
            if node.removed or any(self.is_read(tensor) for tensor in node.outputs):
                continue
            self.remove(node)
            pending.extend(source for tensor in node.inputs for source in tensor.inputs)
            for body in node.bodies:
                self.output_names.difference_update(tensor.name for tensor in body.outputs)
                pending.extend(body.nodes)

    def nodes(self) -> list[Node]:
        """Every node, each after all that it depends on, a subgraph's before their owner."""
        ordered: list[Node] = []
        self._sort(self.main, ordered)
        return ordered

    def is_read(self, tensor: Tensor) -> bool:
        readers = tensor.outputs
        while readers and readers[-1].removed:
            list.pop(readers)
        return bool(readers) or self.is_output(tensor)

    def _sort(self, scope: Scope, ordered: list[Node]) -> None:
        finished: dict[Node, bool] = {}
        nodes = []
        for root in scope.nodes:
            if root.removed or root in finished:
                continue
            # Most nodes are in order already.
            if all(map(finished.get, _dependencies(root))):
                finished[root] = True
                nodes.append(root)
                continue
            finished[root] = False
            stack = [(root, _dependencies(root))]
            while stack:
                node, dependencies = stack[-1]
                source = next(dependencies, None)
                if source is None:
                    finished[node] = True
                    nodes.append(node)
                    stack.pop()
                elif source.scope is scope and source not in finished:
                    finished[source] = False
                    stack.append((source, _dependencies(source)))
                elif source.scope is scope and not finished[source]:
                    raise node.error("it depends on its own output: the graph has a cycle")
        scope.nodes = nodes
        for node in nodes:
            for body in node.bodies:
                self._sort(body, ordered)
            ordered.append(node)


def _dependencies(node: Node) -> Iterator[Node]:
    for tensor in node.inputs:
        yield from tensor.inputs
    for body in node.bodies:
        for inner in body.nodes:
            if not inner.removed:
                yield from _dependencies(inner)
