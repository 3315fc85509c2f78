"""Rewrites the nodes that TensorRT would refuse or misread, and lists those that remain."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

import onnx

from onnx_patch.errors import ModelError, Refusal
from onnx_patch.fault import Fault
from onnx_patch.graph.editing import Graph
from onnx_patch.graph.inference import infer_node
from onnx_patch.graph.ir import Node
from onnx_patch.matching.validity import is_well_formed
from onnx_patch.plugin.spellings import normalise
from onnx_patch.releases import Release
from onnx_patch.report import Entry, Obstacle, changed
from onnx_patch.target import Target
from onnx_patch.tensorrt.rewrites.ort_operators import BEFORE_OPTIMISING, EARLY_LAYER_NORM
from onnx_patch.tensorrt.rewrites.passed_inputs import copy_passed_inputs
from onnx_patch.tensorrt.rewrites.quantised_operators import AS_PAIRS
from onnx_patch.tensorrt.shape_inputs import FLOAT_SHAPE_INPUT, float_shape_inputs
from onnx_patch.tensorrt.table import BEFORE_MATCHING, FAULTS, UNKNOWN_OPERATOR

_DEEPEST_REWRITE = 16
_LEFT_TO_A_PLUGIN = "A plugin computes it: leave out --plugins none."
_LEFT_TO_BUILD = "Build the engine with `trtgraft build`, which rewrites it: no valid ONNX can."
_STANDARD = [fault for fault in FAULTS if fault.workaround and fault.workaround.is_standard]
_FOR_THE_PARSER = [
    f for f in FAULTS if f.workaround and (f.is_about_precision or f not in _STANDARD)
]


def before_matching(graph: Graph, target: Target) -> list[Entry]:
    """The few workarounds whose results may suit a plugin."""
    # Until all quantised operators are pairs, their tensors would be taken for plain integers.
    steps = (AS_PAIRS, BEFORE_MATCHING) if target.for_tensorrt else ()
    return [entry for faults in steps for entry in _Sweeper(graph, faults, target.release).run()]


def after_matching(graph: Graph, target: Target) -> list[Entry]:
    """The main run. Patterns need the nodes that exporters give, and precision needs the parts."""
    return _Sweeper(graph, _STANDARD, target.release).run() if target.for_tensorrt else []


def for_the_parser(graph: Graph, target: Target) -> list[Entry]:
    """What 16 bits bring about, and what is no valid ONNX and so suits only one TensorRT."""
    if target.release is None:
        return []
    copy_passed_inputs(graph)
    return _Sweeper(graph, _FOR_THE_PARSER, target.release).run()


def obstacles(graph: Graph, target: Target) -> list[Obstacle]:
    if not target.for_tensorrt:
        return []
    found = list(_Sweeper(graph, FAULTS, target.release).obstacles())
    if target.options.plugins != "none" or not found:
        return found
    takeable = {node.name for node in graph.nodes() if _has_plugin(graph, node)}
    return [replace(o, advice=_LEFT_TO_A_PLUGIN) if o.node in takeable else o for o in found]


def _has_plugin(graph: Graph, node: Node) -> bool:
    try:
        return normalise(graph, node) is not None
    except (ModelError, Refusal):
        return False


def rewrite_third_party(graph: Graph, release: Release | None) -> list[Entry]:
    faults = [fault for fault in FAULTS if fault.is_third_party]
    return _Sweeper(graph, faults if release else [*faults, EARLY_LAYER_NORM], None).run()


def rewrite_faults(graph: Graph, faults: Sequence[Fault]) -> None:
    _Sweeper(graph, faults, None).run()


def rewrite_operator(graph: Graph, op: str) -> None:
    """Rewrite only the nodes of one standard operator."""
    _Sweeper(graph, [fault for fault in _STANDARD if op in (fault.op_types or ())], None).run()


class _Sweeper:
    def __init__(self, graph: Graph, faults: Sequence[Fault], release: Release | None) -> None:
        self.graph, self.release = graph, release
        self.faults = [fault for fault in faults if fault.holds_for(release)]
        self.done: set[tuple[Node, Fault]] = set()
        self.about: dict[tuple[str, str], list[Fault]] = {}

    def run(self) -> list[Entry]:
        """The nodes that a workaround adds get theirs in turn, and are not reported."""
        own = {node.name for node in self.graph.nodes()}
        entries: list[Entry] = []
        for _ in range(_DEEPEST_REWRITE):
            if not (made := list(self._sweep())):
                break
            entries += made
            _describe_unknown(self.graph)
        return [entry for entry in entries if entry.node in own]

    def obstacles(self) -> Iterator[Obstacle]:
        for tensor in float_shape_inputs(self.graph):
            fault = FLOAT_SHAPE_INPUT
            yield Obstacle(tensor.name, None, fault.reason, fault.advice)
        for node in self.graph.nodes():
            faults = [fault for fault in self._met(node) if not fault.is_doubt]
            is_standard = not node.domain and onnx.defs.has(node.op)
            if not (faults or is_standard or node.is_plugin):
                faults = [UNKNOWN_OPERATOR]
            for fault in faults:
                refusal = self.graph.facts.refusals.get((node, fault))
                reason = f"{fault.reason}, and {refusal}" if refusal else fault.reason
                waits = not self.release and fault.workaround and not fault.workaround.is_standard
                advice = _LEFT_TO_BUILD if waits else fault.advice
                if fault is UNKNOWN_OPERATOR and node.domain.startswith("com.microsoft"):
                    advice = BEFORE_OPTIMISING
                yield Obstacle(node.name, node.op, reason, advice, fault.silent)

    def _met(self, node: Node) -> Iterator[Fault]:
        if (faults := self.about.get((node.domain, node.op))) is None:
            faults = [fault for fault in self.faults if fault.is_about(node)]
            self.about[node.domain, node.op] = faults
        well_formed = bool(faults) and is_well_formed(self.graph, node)
        for fault in faults:
            applies = not node.removed and (well_formed or fault.is_third_party)
            if applies and fault.meets(self.graph, node):
                yield fault

    def _sweep(self) -> Iterator[Entry]:
        stale: set[Node] = set()
        for node in self.graph.nodes():
            if node in stale and not node.removed:
                stale.update(self._readers(node))
                infer_node(self.graph, node)
            for fault in self._met(node):
                if not fault.workaround or (node, fault) in self.done:
                    continue
                entry = changed(node, f"{fault.reason}; now {fault.workaround.how}")
                reveals = fault.is_third_party or fault.workaround.reveals_shapes
                outputs, readers = (
                    (list(node.outputs), self._readers(node)) if reveals else ([], [])
                )
                self.graph.work_at(node)
                try:
                    fault.workaround.write(self.graph, node)
                except Refusal as refusal:
                    self.graph.facts.refusals[node, fault] = str(refusal)
                    continue
                except ModelError as error:
                    raise node.error(str(error)) from None
                for writer in dict.fromkeys(filter(None, map(self.graph.producer, outputs))):
                    infer_node(self.graph, writer)
                stale.update(readers)
                self.done.add((node, fault))
                yield entry

    def _readers(self, node: Node) -> list[Node]:
        return [reader for tensor in node.outputs for reader in self.graph.consumers(tensor)]


def _describe_unknown(graph: Graph) -> None:
    """What follows a third-party node has no type or shape until that is rewritten."""
    graph.remove_unused(graph.nodes())
    for node in graph.nodes():
        if any(t.name and (t.dtype is None or t.shape is None) for t in node.outputs):
            infer_node(graph, node)
