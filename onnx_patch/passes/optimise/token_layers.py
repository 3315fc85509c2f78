"""The layers between two window attentions, as convolutions and the norm's plugin.

They act on each token alone. As a fused region they would hold the MLP's hidden values and the next
queries, keys and values at once, and copy the latter only to reshape them.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence

import numpy as np

from onnx_patch.graph.dims import product
from onnx_patch.graph.editing import Graph
from onnx_patch.graph.expressions import Expression
from onnx_patch.graph.inference.shapes import slice_arguments
from onnx_patch.graph.ir import ELEMENTWISE, FLOAT32, RESHAPES, Array, Node, Tensor
from onnx_patch.matching.constants import constant_value
from onnx_patch.matching.linear import find_linear, transforms_coordinates
from onnx_patch.matching.validity import is_well_formed
from onnx_patch.matching.walking import either_order, has_shape, permutation, zero_padding
from onnx_patch.ops.group_norm.spec import EPSILON, GROUP_NORM
from onnx_patch.passes.optimise.choosing import in_fused_regions
from onnx_patch.passes.optimise.rows import as_rows, convolve, has_rows, redefine_from_rows
from onnx_patch.plugin.form import Plugin
from onnx_patch.plugin.nodes import add_results
from onnx_patch.report import Entry, changed
from onnx_patch.target import Target

_ATTENTION = "GraftWindowAttention"
# Of the largest queries, keys and values. The convolutions took 2% longer than the fused region at
# 7.2 million, and saved 32 MiB. A smaller model has less to save, and more to lose to launches.
_LEAST_ELEMENTS = 6_000_000


def convolve_tokens(graph: Graph, target: Target) -> Iterator[Entry]:
    layers = _find(graph, in_fused_regions(graph, target))
    reason = "with it the layers between window attentions run as convolutions, in less memory"
    yield from [
        changed(n, reason, GROUP_NORM, for_speed=True)
        for n in layers
        if n.is_op("LayerNormalization")
    ]
    _write(graph, layers)


def _find(graph: Graph, nodes: Sequence[Node]) -> list[Node]:
    """Those of the nodes that act on single tokens and are joined by such to a window attention."""
    pending = [node for node in graph.main.nodes if node.is_plugin and node.op == _ATTENTION]
    shapes = (node.inputs[0].shape for node in pending)
    if not any((graph.usual(product(shape)) or 0) >= _LEAST_ELEMENTS for shape in shapes if shape):
        return []
    allowed, found = set(nodes), set(pending)
    while pending:
        for node in _neighbours(graph, pending.pop()):
            if node in allowed and node not in found and _acts_on_tokens(graph, node):
                found.add(node)
                pending.append(node)
    # TensorRT fuses a norm at the edge with the moves beyond it, as in patch merging.
    norms = {node for node in found if node.is_op("LayerNormalization")}
    inner = {node for node in norms if _is_surrounded(graph, node, found)}
    layers = (found - norms) | inner if inner else set()
    return [node for node in nodes if node in layers and not node.is_plugin]


def _neighbours(graph: Graph, node: Node) -> list[Node]:
    sources = [graph.producer(t) for t in node.inputs if t.name and not graph.is_shape_derived(t)]
    readers = [reader for reader in graph.consumers(node.outputs[0]) if not reader.is_op("Shape")]
    return [*filter(None, sources), *readers]


def _is_surrounded(graph: Graph, norm: Node, layers: Collection[Node]) -> bool:
    def leads_in(node: Node | None) -> bool:
        while node in layers and node and _is_view(graph, node):
            node = graph.producer(node.inputs[0])
        return node in layers

    def leads_on(tensor: Tensor) -> bool:
        readers = [node for node in graph.consumers(tensor) if node in layers]
        return any(not _is_view(graph, node) or leads_on(node.outputs[0]) for node in readers)

    return leads_in(graph.producer(norm.inputs[0])) and leads_on(norm.outputs[0])


def _acts_on_tokens(graph: Graph, node: Node) -> bool:
    if node.domain or len(node.outputs) != 1 or not is_well_formed(graph, node):
        return False
    y = node.outputs[0]
    if not has_rows(y) or graph.is_shape_derived(y):
        return False
    if node.is_op(*ELEMENTWISE):
        return all(
            _per_channel(graph, t, y) is not None
            if graph.is_shape_derived(t)
            else has_shape(t, y.shape)
            for t in node.inputs
        )
    x = node.inputs[0]
    if not has_rows(x) or graph.is_shape_derived(x):
        return False
    if node.is_op("LayerNormalization"):
        is_last = node.attrs.get("axis", -1) in (-1, len(x.shape) - 1)
        return is_last and all(_per_channel(graph, t, y) is not None for t in node.inputs[1:])
    if node.is_op("MatMul"):
        return find_linear(graph, y) is not None and not transforms_coordinates(node)
    return _is_view(graph, node)


def _is_view(graph: Graph, node: Node) -> bool:
    """Whether the node leaves each token, and their order, as they are."""
    x, y = node.inputs[0], node.outputs[0]
    if node.is_op(*RESHAPES):
        return bool(x.shape[-1] == y.shape[-1])
    if node.is_op("Transpose"):
        moved = [axis for axis in permutation(node) or () if x.shape[axis] != 1]
        return bool(moved == sorted(moved) and x.shape[-1] == y.shape[-1])
    if node.is_op("Slice"):
        cuts = slice_arguments(graph, node)
        return cuts is not None and all(cut[3] == 1 for cut in cuts) and has_shape(y, x.shape)
    return node.is_op("Pad") and has_shape(y, x.shape) and zero_padding(graph, node) is not None


def _per_channel(graph: Graph, tensor: Tensor, like: Tensor) -> Array | None:
    """The values of a constant that is one number, or varies only along the channels of `like`."""
    shape = tensor.shape
    if shape is None or any(dim != 1 for dim in shape[:-1]):
        return None
    values = constant_value(graph, tensor)
    return values.ravel() if values is not None and values.size in (1, like.shape[-1]) else None


def _write(graph: Graph, layers: Sequence[Node]) -> None:
    """Each tensor keeps its name and its shape, for whatever else reads it."""
    writer = _Writer(graph)
    for node in layers:
        graph.work_at(node)
        writer.add(node)
    # Last first: a node that only these layers read is gone by its turn.
    for node in reversed(layers):
        if not node.removed:
            graph.work_at(node)
            redefine_from_rows(node.outputs[0], writer.rows(node.outputs[0]))
    graph.remove_unused(graph.nodes() if layers else ())


class _Writer:
    """Adds the layers in their new form, beside the old ones."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._rows: dict[str, Expression] = {}
        self._done: set[Node] = set()
        self._norms: dict[str, Plugin] = {}

    def rows(self, tensor: Tensor) -> Expression:
        if tensor.name not in self._rows:
            self._rows[tensor.name] = as_rows(self._graph, tensor)
        return self._rows[tensor.name]

    def add(self, node: Node) -> None:
        self._rows[node.outputs[0].name] = self._result(node)
        self._done.add(node)

    def _result(self, node: Node) -> Expression:
        graph, y = self._graph, node.outputs[0]
        has_product = node.is_op("MatMul") or self._done.intersection(
            map(graph.producer, node.inputs)
        )
        if has_product and (linear := find_linear(graph, y)):
            return convolve(self.rows(linear.x), linear.weight, linear.bias)
        if node.is_op("LayerNormalization"):
            return self._norm(node)
        if not node.is_op(*ELEMENTWISE):
            return self.rows(node.inputs[0])
        # As in Swin V2, whose norms come before the residual sums.
        for normal, addend in either_order(node) if node.is_op("Add") else ():
            norm = self._norms.get(normal.name)
            if norm and graph.sole_consumer(normal) and not graph.is_shape_derived(addend):
                return self._plugin(norm.updated(optional={"addend": self.rows(addend).tensor}))
        first, *others = (self._operand(tensor, y) for tensor in node.inputs)
        return first.op(node.op, *others)

    def _operand(self, tensor: Tensor, result: Tensor) -> Expression:
        if not self._graph.is_shape_derived(tensor):
            return self.rows(tensor)
        values = np.asarray(_per_channel(self._graph, tensor, result)).reshape(1, -1, 1, 1)
        return Expression(self._graph, self._graph.add_constant(values))

    def _norm(self, node: Node) -> Expression:
        graph, x = self._graph, node.inputs[0]
        given = [_per_channel(graph, tensor, x) for tensor in node.inputs[1:]]
        affine = (np.full(x.shape[-1], values, FLOAT32) for values in [*given, 0][:2])
        inputs = (self.rows(x).tensor, *map(graph.add_constant, affine))
        plugin = Plugin(GROUP_NORM, inputs, {"epsilon": node.attrs.get("epsilon", EPSILON)})
        self._norms[node.outputs[0].name] = plugin
        return self._plugin(plugin)

    def _plugin(self, plugin: Plugin) -> Expression:
        return Expression(self._graph, add_results(self._graph, plugin)[0])
