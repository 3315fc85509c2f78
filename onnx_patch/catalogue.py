"""Gathers what the packages in `ops` declare. Nothing else lists the operators.

spec.py      SPECS
rules.py     SPELLINGS, PATTERNS and FUSIONS, each only if the operator has any
lowering.py  LOWERINGS
"""

from __future__ import annotations

import importlib
import pkgutil
from typing import Any

import onnx

from onnx_patch import ops
from onnx_patch.graph.editing import Graph
from onnx_patch.graph.importing import import_model
from onnx_patch.graph.ir import Node
from onnx_patch.graph.profile import Profile
from onnx_patch.matching import activation
from onnx_patch.matching.rule import Match, Rule
from onnx_patch.plugin.lowering import Lowering
from onnx_patch.plugin.spec import SPECS
from onnx_patch.plugin.spellings import SPELLINGS, Spelling, as_plugin, infer_operator, replace_node


def import_graph(
    model: onnx.ModelProto, *, fold: bool = True, profile: Profile | None = None
) -> Graph:
    """`import_model`, with the shapes of our own operators inferred too."""
    return import_model(model, infer_operator, fold=fold, profile=profile)


def _declared(module: str, name: str) -> list[Any]:
    folders = (folder.name for folder in pkgutil.iter_modules(ops.__path__))
    modules = (importlib.import_module(f"{ops.__name__}.{folder}.{module}") for folder in folders)
    return [getattr(each, name) for each in modules if hasattr(each, name)]


def _listed(module: str, name: str) -> tuple[Any, ...]:
    return tuple(item for items in _declared(module, name) for item in items)


def _rule_of(spelling: Spelling) -> Rule:
    def check(graph: Graph, node: Node) -> Match | None:
        plugin = as_plugin(graph, node)
        return None if plugin is None else Match(plugin, [node], node.outputs)

    def rewrite(graph: Graph, match: Match) -> None:
        replace_node(graph, match.nodes[0], match.plugin)

    def worth(graph: Graph, match: Match) -> str:
        return spelling.worth(graph, match.plugin) if spelling.worth else "the plugin is faster"

    return Rule(spelling.rule, frozenset(spelling.readers), check, rewrite, worth)


_SPELLINGS: tuple[Spelling, ...] = _listed("rules", "SPELLINGS")
SPECS.update((spec.name, spec) for spec in _listed("spec", "SPECS"))
SPELLINGS.update((op, spelling) for spelling in _SPELLINGS for op in spelling.readers)

PATTERNS: tuple[Rule, ...] = _listed("rules", "PATTERNS")
"""Operators that an exporter took apart. They are tried first."""
SINGLE_NODES = tuple(map(_rule_of, _SPELLINGS))
PLUGIN_FAULTS = {fault: spelling.rule for spelling in _SPELLINGS for fault in spelling.faults}
"""The rows of TensorRT's table that a plugin works around, each with its rule."""
FUSIONS: tuple[Rule, ...] = (activation.RULE, *_listed("rules", "FUSIONS"))
"""A plugin with its neighbours. They are tried last, until none applies."""
RULE_NAMES = frozenset(rule.name for rule in (*PATTERNS, *SINGLE_NODES, *FUSIONS))
LOWERINGS: dict[str, Lowering] = {
    name: lowering for each in _declared("lowering", "LOWERINGS") for name, lowering in each.items()
}
