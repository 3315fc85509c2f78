"""Tries every rule, asks the policy, rewrites and reports."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from onnx_patch.catalogue import FUSIONS, PATTERNS, SINGLE_NODES
from onnx_patch.errors import Refusal
from onnx_patch.graph.editing import Graph
from onnx_patch.graph.ir import Node
from onnx_patch.matching.rule import Match, Rule
from onnx_patch.ops.resize.spellings import legacy_remark
from onnx_patch.passes.policy import decide
from onnx_patch.passes.precision import kept_in_fp32, widen_positions
from onnx_patch.plugin.spec import SPECS
from onnx_patch.plugin.spellings import node_fault
from onnx_patch.releases import Release
from onnx_patch.report import Entry
from onnx_patch.target import Target


def graft(graph: Graph, target: Target) -> list[Entry]:
    """Without a release, a fault of any one counts, since the file must suit them all."""
    options = target.options
    policy, release = options.plugins, target.release
    if policy == "none":
        if not options.legacy_half_pixel:
            return []
        # The old resizes take their new meaning as plugins, which are then lowered.
        policy, release = "required", None
    graph.legacy_half_pixel, graph.precision = options.legacy_half_pixel, options.precision
    graph.pinned = set(kept_in_fp32(graph, target))
    patcher = _Patcher(graph, policy, frozenset(options.keep), release)
    patcher.sweep(PATTERNS)
    patcher.sweep(SINGLE_NODES)
    while options.fuse and policy != "required" and patcher.sweep(FUSIONS):
        pass
    widen_positions(graph)
    graph.remove_unused(graph.nodes())
    for node in graph.nodes() if target.release else ():
        if node.is_plugin and "tf32" in SPECS[node.op].attributes:
            node.attrs["tf32"] = int(options.tf32)
    return [] if options.plugins == "none" else patcher.report()


def _explain(graph: Graph, reason: str, match: Match | None) -> str:
    remarks = [match.remark, *(legacy_remark(graph, node) for node in match.nodes)] if match else []
    return "; ".join(dict.fromkeys(filter(None, [reason, *remarks])))


class _Patcher:
    def __init__(
        self, graph: Graph, policy: str, keep: frozenset[str], release: Release | None
    ) -> None:
        self.graph, self.policy, self.keep, self.release = graph, policy, keep, release
        nodes = graph.nodes()
        self.positions = {node.name: index for index, node in enumerate(nodes)}
        self.original_tensors = {tensor.name for node in nodes for tensor in node.outputs}
        self.entries: dict[str, Entry] = {}
        """By the name of the original node."""
        self.subjects: dict[Node, list[str]] = {}
        """For each plugin node, the entries that it answers for."""

    def sweep(self, rules: Sequence[Rule]) -> bool:
        """Try the rules on every node, and say whether any rewrote the graph."""
        changed = False
        for node in self.graph.nodes() if rules else ():
            for rule in rules:
                if node.op in rule.op_types and not node.removed:
                    changed |= self._try(rule, node)
        return changed

    def report(self) -> list[Entry]:
        shared = self.original_tensors.intersection(
            tensor.name for node in self.graph.main.nodes for tensor in node.outputs
        )
        entries = sorted(self.entries.values(), key=lambda entry: self.positions[entry.node])
        return [replace(e, outputs=tuple(n for n in e.outputs if n in shared)) for e in entries]

    def _try(self, rule: Rule, node: Node) -> bool:
        self.graph.work_at(node)
        match = None
        try:
            match = rule.check(self.graph, node)
            if match is None:
                return False
            self._check_allowed(rule, match)
            reason = decide(self.policy, self.graph, rule, match, self.release)
        except Refusal as refusal:
            self._record_kept(rule, node, _explain(self.graph, str(refusal), match))
            return False
        self._rewrite(rule, node, match, _explain(self.graph, reason, match))
        return True

    def _check_allowed(self, rule: Rule, match: Match) -> None:
        if any(node.scope is not match.nodes[-1].scope for node in match.nodes):
            raise Refusal("its nodes lie in different subgraphs")
        if not self.keep:
            return
        names = [rule.name]
        for node in match.nodes:
            names += [node.name, *(r.name for r in SINGLE_NODES if node.op in r.op_types)]
        if kept := next((name for name in names if name in self.keep), None):
            raise Refusal(f"asked to keep '{kept}'")

    def _record_kept(self, rule: Rule, node: Node, reason: str) -> None:
        earlier = self.entries.get(node.name)
        # The node's own rule has the last word on it; among the others, the first to speak.
        if node.name in self.positions and (earlier is None or rule in SINGLE_NODES):
            if fault := node_fault(self.graph, node, self.release):
                reason += f"; beware: {fault}"
            outputs = tuple(tensor.name for tensor in node.outputs)
            entry = Entry(node.name, node.op, rule.name, False, reason, None, outputs)
            self.entries[node.name] = entry

    def _rewrite(self, rule: Rule, anchor: Node, match: Match, reason: str) -> None:
        outputs = list(match.outputs)
        match = replace(match, outputs=outputs)
        subjects = {}
        for node in match.nodes:
            subjects.update({n: self.entries[n].op_type for n in self.subjects.pop(node, ())})
            if node.name in self.entries:
                subjects[node.name] = node.op
        if not subjects and anchor.name in self.positions:
            subjects[anchor.name] = anchor.op
        names = tuple(tensor.name for tensor in outputs)
        for_speed = not any(node_fault(self.graph, node, self.release) for node in match.nodes)
        self.graph.work_at(anchor, *match.nodes)
        rule.rewrite(self.graph, match)
        for name, op in subjects.items():
            entry = Entry(name, op, rule.name, True, reason, match.plugin.op, names, for_speed)
            if (earlier := self.entries.get(name)) and earlier.replaced:
                story = f"{earlier.reason}; then {rule.name}: {reason}"
                entry = replace(entry, rule=earlier.rule, reason=story, for_speed=earlier.for_speed)
            self.entries[name] = entry
        if grafted := self.graph.producer(next(tensor for tensor in outputs if tensor.name)):
            self.subjects[grafted] = list(subjects)
