"""When each policy takes a plugin.

`required` takes what TensorRT cannot be given. `all` takes everything. `auto` also asks the rule
whether its plugin is worth it.
"""

from __future__ import annotations

from onnx_patch.errors import Refusal
from onnx_patch.graph.editing import Graph
from onnx_patch.graph.ir import RESHAPES
from onnx_patch.matching.rule import Match, Rule
from onnx_patch.plugin.form import Deferred
from onnx_patch.plugin.spellings import node_fault
from onnx_patch.releases import Release

POLICIES = ("auto", "all", "required")
# TensorRT moves a QuantizeLinear back through these.
_COMMUTE = (*RESHAPES, "Concat", "MaxPool", "Transpose")


def decide(policy: str, graph: Graph, rule: Rule, match: Match, release: Release | None) -> str:
    """Why the policy takes the match. Raises `Refusal` if it does not."""
    is_inner = match.nodes[-1].scope is not graph.main
    if is_inner and release and release.is_8_6:
        raise Refusal(f"{release} runs no plugin inside a loop or a branch")
    for node in match.nodes:
        if fault := node_fault(graph, node, release):
            return fault
    if policy == "all":
        return "a plugin applies"
    if policy == "required":
        raise Refusal("TensorRT computes it rightly")
    if is_inner and not (release and release.is_rtx):
        raise Refusal("it is inside a loop or a branch, where not every TensorRT runs a plugin")
    if any(isinstance(v, Deferred) and v.from_data for v in match.plugin.optional.values()):
        raise Refusal("its output size comes from a tensor's values, not from shapes")
    if all(map(graph.is_fixed, match.outputs)):
        raise Refusal("its inputs are constant, so TensorRT computes it once, while building")
    if _is_among_quantised(graph, match):
        raise Refusal("its result is quantised at once, and a plugin would write it in floats")
    return (
        rule.worth(graph, match) if rule.worth else f"one kernel replaces {len(match.nodes)} nodes"
    )


def _is_among_quantised(graph: Graph, match: Match) -> bool:
    """Whether the results are only ever quantised, so that a plugin's floats would be a detour."""
    pending, seen = list(match.outputs), set()
    while pending:
        tensor = pending.pop()
        readers = [node for node in graph.consumers(tensor) if not node.is_op("Shape")]
        if graph.is_output(tensor) or not all(
            n.is_op("QuantizeLinear", *_COMMUTE) for n in readers
        ):
            return False
        pending += [n.outputs[0] for n in readers if n.is_op(*_COMMUTE) and n not in seen]
        seen.update(readers)
    return any(node.is_op("QuantizeLinear") for node in seen)
