"""A copy of one block whose shapes are inferred anew, from symbols for the sizes of its map."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Mapping

import numpy as np
import onnx_graphsurgeon as gs

from onnx_patch.errors import ModelError, Refusal
from onnx_patch.graph.dims import Dim, Shape, Symbol, Valuation, opaque
from onnx_patch.graph.editing import Graph
from onnx_patch.graph.inference import infer_node
from onnx_patch.graph.ir import Array, Node, Tensor, make_constant, stored_values

# Tracing one block with its mask leaves about 1,300.
_MAX_TENSORS = 5000


class Excerpt:
    """Holds `nodes`, and whatever they need that follows from constants and shapes.

    Args:
        rename: The excerpt's own dim for one of the graph, or None if it has none.
        simplify: Gives a dim its simplest spelling.
    """

    def __init__(
        self,
        graph: Graph,
        nodes: Collection[Node],
        rename: Callable[[Dim], Dim | None],
        simplify: Callable[[Dim], Dim],
    ) -> None:
        self._outer, self._nodes, self._rename = graph, nodes, rename
        self._simplify = simplify
        self.graph = Graph(graph.model, infer_node, graph.infer_own)
        self.graph.opsets = graph.opsets
        self.originals: dict[str, Tensor] = {}
        self._copies: dict[str, Tensor] = {}
        self.shapes: dict[str, Shape] = {}
        self.values: dict[str, Array] = {}
        """These two stay symbolic, whatever size the graph is given."""

    def copy(self, tensor: Tensor) -> Tensor:
        pending = [tensor]
        while pending:
            if len(self._copies) + len(pending) > _MAX_TENSORS:
                raise Refusal("its shapes take too many nodes to compute")
            wanted = pending.pop()
            node = self._node_to_copy(wanted)
            missing = [t for t in node.inputs if t.name not in self._copies] if node else []
            if missing:
                pending += [wanted, missing[0]]
            elif wanted.name not in self._copies and node:
                self._copy_node(node)
            elif wanted.name not in self._copies:
                self._copy_leaf(wanted)
        return self._copies[tensor.name]

    def resize(self, sizes: Mapping[Symbol, Dim]) -> None:
        """Make the graph static. What the sizes do not decide stays symbolic."""
        valuation = Valuation()
        for symbol, size in sizes.items():
            assert isinstance(size, int)
            valuation.bind(symbol, size)

        @functools.cache
        def number(dim: Dim) -> Dim:
            return dim if (value := valuation(dim)) is None else value

        for name, shape in self.shapes.items():
            self._copies[name].shape = tuple(map(number, shape))
        for name, values in self.values.items():
            self.graph.facts.symbolic[name] = _each(number, values)

    def _node_to_copy(self, tensor: Tensor) -> Node | None:
        node, values = self._outer.producer(tensor), self._outer.facts.symbolic.get(tensor.name)
        if values is not None and None not in map(self._rename, values.flat):
            return None
        derived = node and self._outer.is_shape_derived(tensor) and not node.bodies
        return node if derived or node in self._nodes else None

    def _own(self, dim: Dim) -> Dim:
        return opaque(dim, signed=True) if (own := self._rename(dim)) is None else own

    def _copy_leaf(self, tensor: Tensor) -> None:
        if isinstance(tensor, gs.Constant):
            leaf = make_constant(gs.Variable(tensor.name), stored_values(tensor) or tensor.values)
        else:
            shape = None if tensor.shape is None else tuple(map(self._own, tensor.shape))
            leaf = gs.Variable(tensor.name, tensor.dtype, shape)
            if (values := self._outer.facts.symbolic.get(tensor.name)) is not None:
                self.graph.facts.symbolic[tensor.name] = _each(self._own, values)
                self.graph.facts.shape_derived.add(tensor.name)
        self._keep(tensor, leaf)

    def _copy_node(self, node: Node) -> None:
        inputs = [self._copies[tensor.name] for tensor in node.inputs]
        outputs = [gs.Variable(tensor.name) for tensor in node.outputs]
        scope, domain = self.graph.main, node.domain
        copy = Node(node.op, node.name, node.attrs, inputs, outputs, domain=domain, scope=scope)
        copy.source = node.source
        try:
            infer_node(self.graph, copy)
        except ModelError as error:
            raise Refusal(f"it does not take every size: {error}") from None
        for original, output in zip(node.outputs, outputs, strict=True):
            self._keep(original, output)

    def _keep(self, original: Tensor, copy: Tensor) -> None:
        name, symbolic = original.name, self.graph.facts.symbolic
        self.originals[name], self._copies[name] = original, copy
        if isinstance(copy, gs.Constant):
            return
        if copy.shape is not None:
            self.shapes[name] = copy.shape = tuple(map(self._simplify, copy.shape))
        if name in symbolic:
            self.values[name] = symbolic[name] = _each(self._simplify, symbolic[name])


def _each(function: Callable[[Dim], Dim], values: Array) -> Array:
    return np.array([function(value) for value in values.flat], object).reshape(values.shape)
