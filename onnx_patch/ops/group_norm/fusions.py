"""What follows a norm: a factor or a term for each channel, SiLU, and a residual sum."""

from __future__ import annotations

import numpy as np

from onnx_patch.graph.editing import Graph
from onnx_patch.graph.ir import Node, Tensor
from onnx_patch.matching.rule import Match, Rule
from onnx_patch.matching.sources import plugin_behind
from onnx_patch.matching.validity import on_well_formed
from onnx_patch.matching.walking import along_axis, either_order, has_shape, written_by
from onnx_patch.ops.group_norm.spec import GROUP_NORM
from onnx_patch.plugin.form import Plugin, deferred_constant


def _norm_behind(graph: Graph, tensor: Tensor, *readers: Node) -> tuple[Node, Plugin] | None:
    """The norm that writes `tensor`, if it has no addend yet and only `readers` need it."""
    found = plugin_behind(graph, tensor, GROUP_NORM)
    if not found or found[1].optional or tensor.shape is None or graph.is_output(tensor):
        return None
    return found if set(graph.consumers(tensor)) == set(readers) else None


def _activations(plugin: Plugin) -> list[str]:
    names = (plugin.attributes.get(key, "none") for key in ("inner_activation", "activation"))
    return [name for name in names if name != "none"]


@on_well_formed
def _check_affine(graph: Graph, node: Node) -> Match | None:
    for normal, other in either_order(node):
        found = _norm_behind(graph, normal, node)
        if not found or _activations(found[1]):
            continue
        x, scale, bias = found[0].inputs
        values = along_axis(graph, other, normal, 1)
        gains, terms = graph.constant(scale), graph.constant(bias)
        if values is None or gains is None or terms is None or not np.isfinite(values).all():
            continue
        folded = (gains * values, terms * values) if node.op == "Mul" else (gains, terms + values)
        plugin = found[1].updated(inputs=[x, *(deferred_constant(graph, v) for v in folded)])
        return Match(plugin, [found[0], node], node.outputs)
    return None


def _silu_input(graph: Graph, node: Node) -> tuple[Tensor, list[Node]] | None:
    """The input of a SiLU that ends in `node`, and its nodes."""
    if node.op == "Swish":
        return (node.inputs[0], [node]) if node.attrs.get("alpha", 1) == 1 else None
    for x, gate in either_order(node):
        sigmoid = written_by(graph, gate, "Sigmoid")
        if sigmoid and sigmoid.inputs[0] is x and graph.sole_consumer(gate):
            return x, [sigmoid, node]
    return None


@on_well_formed
def _check_silu(graph: Graph, node: Node) -> Match | None:
    silu = _silu_input(graph, node)
    found = _norm_behind(graph, silu[0], *silu[1]) if silu else None
    if not silu or not found or _activations(found[1]):
        return None
    plugin = found[1].updated(attributes={"inner_activation": "silu"})
    return Match(plugin, [found[0], *silu[1]], node.outputs)


@on_well_formed
def _check_add(graph: Graph, node: Node) -> Match | None:
    for normal, addend in either_order(node):
        found = _norm_behind(graph, normal, node)
        if not found or addend is normal or not has_shape(addend, normal.shape):
            continue
        inner, *later = _activations(found[1]) or ["none"]
        if inner != "leaky_relu" and not later:
            attributes = {"inner_activation": inner, "activation": None}
            plugin = found[1].updated(attributes=attributes, optional={"addend": addend})
            return Match(plugin, [found[0], node], node.outputs)
    return None


RULES = (
    Rule("group_norm_affine", ("Mul", "Add"), _check_affine),
    Rule("group_norm_silu", ("Mul", "Swish"), _check_silu),
    Rule("group_norm_add", ("Add",), _check_add),
)
