"""Resize + Add, the step down a feature pyramid."""

from __future__ import annotations

from onnx_patch.errors import Refusal
from onnx_patch.graph.editing import Graph
from onnx_patch.graph.ir import Node
from onnx_patch.matching.rule import Match, Rule
from onnx_patch.matching.sources import plugin_behind
from onnx_patch.matching.validity import on_well_formed
from onnx_patch.matching.walking import either_order, has_shape
from onnx_patch.ops.resize import worth


@on_well_formed
def _check(graph: Graph, add: Node) -> Match | None:
    obstacle = None
    for resized, addend in either_order(add):
        found = plugin_behind(graph, resized, "GraftResize")
        if not found or "addend" in found[1].optional:
            continue
        resize, plugin = found
        if graph.sole_consumer(resized) is None or resized is addend:
            obstacle = f"'{resized.name}' is needed elsewhere too"
        elif resized.shape is None or not has_shape(addend, resized.shape):
            obstacle = "its operands are not known to have one shape"
        else:
            return Match(plugin.updated(optional={"addend": addend}), [resize, add], add.outputs)
    if obstacle:
        raise Refusal(obstacle)
    return None


RULE = Rule("resize_add", ("Add", "Sum"), _check, worth=worth.with_add)
