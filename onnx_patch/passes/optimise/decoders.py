"""The layers of a decoder with deformable attention, in fewer regions and with fewer copies.

RT-DETR R18 takes 4% longer without this.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence

from onnx_patch.graph.editing import Graph
from onnx_patch.graph.expressions import Expression
from onnx_patch.graph.ir import FLOAT_TYPES, Node, Tensor
from onnx_patch.matching.linear import find_linear
from onnx_patch.matching.validity import is_well_formed
from onnx_patch.matching.walking import has_shape, nodes_between, views, written_by
from onnx_patch.passes.optimise.choosing import in_fused_regions
from onnx_patch.passes.optimise.rows import as_rows, convolve, has_rows, redefine_from_rows
from onnx_patch.report import Entry, changed
from onnx_patch.target import Target

_REASON = "the layers around deformable attention run in fewer regions, with fewer copies"


def simplify(graph: Graph, target: Target) -> Iterator[Entry]:
    nodes = in_fused_regions(graph, target)
    plugins = (node for node in graph.nodes() if node.is_plugin and node.scope is graph.main)
    attentions = [node for node in plugins if node.op == "GraftDeformAttention"]
    if not (nodes and attentions):
        return
    entries = {node: changed(node, _REASON, for_speed=True) for node in nodes}
    _reshape_shared_values_once(graph, attentions, nodes)
    _convolve_shared_values(graph, attentions, nodes)
    for node in nodes:
        if not node.removed and node.is_op("Clip", "Gather") and is_well_formed(graph, node):
            graph.work_at(node)
            (_unclip if node.op == "Clip" else _unstack)(graph, node)
    graph.remove_unused(graph.nodes())
    # One entry stands for all, since the stacked heads alone may be hundreds of nodes.
    yield from [entry for node, entry in entries.items() if node.removed][:1]


def _reshape_shared_values_once(
    graph: Graph, attentions: Sequence[Node], nodes: Sequence[Node]
) -> None:
    """A Reshape at a region's edge is a copy. `attentions` are in the order that they run in."""
    earliest: dict[object, Tensor] = {}
    for node in attentions:
        value, source = node.inputs[0], views(graph, node.inputs[0])[-1]
        if value.shape and set(nodes).issuperset(nodes_between(graph, [source], value)):
            node.inputs[0] = earliest.setdefault((source.name, *value.shape), value)


def _convolve_shared_values(
    graph: Graph, attentions: Sequence[Node], nodes: Sequence[Node]
) -> None:
    """Projections of one tensor fall outside every region, and there a bias is a pass more."""
    layers = {node: find_linear(graph, views(graph, node.inputs[0])[-1]) for node in attentions}
    readers = Counter(layer.x.name for layer in layers.values() if layer)
    for node, layer in layers.items():
        value = node.inputs[0]
        if not layer or readers[layer.x.name] < 2 or not (has_rows(layer.x) and has_rows(value)):
            continue
        if set(nodes).issuperset(nodes_between(graph, [layer.x], value)):
            graph.work_at(node)
            redefine_from_rows(value, convolve(as_rows(graph, layer.x), layer.weight, layer.bias))


def _unclip(graph: Graph, clip: Node) -> None:
    """A Clip cuts a region in two. That of an image stays, since a convolution may take it in."""
    x = Expression(graph, clip.inputs[0])
    bounds = [(op, bound) for i, op in enumerate(("Max", "Min"), 1) if (bound := clip.input(i))]
    if bounds and x.tensor.dtype in FLOAT_TYPES and len(x.tensor.shape or ()) == 3:
        for op, bound in bounds:
            x = x.op(op, Expression(graph, bound))
        graph.redefine(clip.outputs[0], x.tensor)


def _unstack(graph: Graph, gather: Node) -> None:
    """Where only one of the layers' stacked results is read, the others' heads need not run."""
    stack, index = written_by(graph, gather.inputs[0], "Concat"), graph.constant(gather.inputs[1])
    if not stack or index is None or index.ndim or graph.is_shape_derived(stack.outputs[0]):
        return
    axis, count = stack.attrs["axis"], len(stack.inputs)
    is_stack = all(part.shape and part.shape[axis] == 1 for part in stack.inputs)
    if is_stack and gather.attrs.get("axis", 0) == axis and -count <= index < count:
        result, parts = gather.outputs[0], views(graph, stack.inputs[int(index)])
        if part := next((part for part in parts if has_shape(part, result.shape)), None):
            graph.redefine(result, part)
