"""Finds where a model's values first go wrong, by building it with inner tensors as outputs.

Each build narrows the suspects to what lies between tensors that are right and the first that are
wrong. Looking can itself fix a fault, since an output ends a fused region. That tells its kind.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from onnx_patch.graph.ir import Node
from trtgraft.comparing.checks import Check
from trtgraft.comparing.results import Culprit
from trtgraft.errors import BuildError
from trtgraft.searching.dataflow import Dataflow

Look: TypeAlias = Callable[[Collection[str]], Mapping[str, Check]]
"""Builds with these tensors as outputs, and judges them. Raises BuildError if it cannot."""

# Two builds then narrow 500 nodes to one. More outputs would change more of what TensorRT fuses.
_MARKED_AT_ONCE = 32
# A tensor this little past its tolerance is no fault if something made from it is right.
_MARGINAL = 3


@dataclass(frozen=True)
class Site:
    """The first wrong tensors, and the nodes that may have made them so."""

    wrong: Sequence[Check]
    suspects: Sequence[Node]
    marked: Sequence[str] = ()
    """The outputs of the last build in which they were wrong. Other faults may hide behind them."""
    fixed_by: Sequence[str] = ()
    """Tensors whose being outputs made a wrong one right, which is what a fused region shows."""
    is_exact: bool = False
    """Every tensor that enters the suspects, and that could be marked, is right."""


def locate(
    flow: Dataflow,
    failed: Sequence[Check],
    look: Look,
    may_build: Callable[[], bool] = lambda: True,
) -> Site:
    """`failed` are the checks of the model's own outputs."""
    wrong = {check.output: check for check in failed}
    right: set[str] = set()
    seen = set(wrong)
    marked: list[str] = []
    while True:
        first = flow.earliest(wrong)
        checks = [wrong[name] for name in first]
        cleared = set(flow.writes(flow.upstream(right, stops=wrong)))
        suspects = flow.upstream(first, stops=cleared)
        near = {*flow.writes(suspects), *(name for node in suspects for name in flow.reads(node))}
        points = flow.spread(set(filter(flow.can_be_output, near - seen)), _MARKED_AT_ONCE)
        if not points or not may_build():
            return Site(checks, suspects, marked, is_exact=not points)
        try:
            found = look([*first, *points])
        except BuildError:
            return Site(checks, suspects, marked)
        if any(found.get(name) for name in first):
            return Site(checks, suspects, marked, fixed_by=points)
        marked = [*first, *points]
        seen.update(points)
        right.update(name for name, check in found.items() if check)
        harmless = set(flow.writes(flow.upstream(right)))
        wrong |= {
            name: check
            for name, check in found.items()
            if check.failed and (check.used > _MARGINAL or name not in harmless)
        }


def explain(flow: Dataflow, site: Site) -> Culprit:
    if not site.wrong:
        return Culprit("No node computes the wrong outputs: they are inputs or constants.")
    check = site.wrong[0]
    own = [node for node in flow.upstream([check.output]) if node in site.suspects]
    if site.fixed_by:
        return Culprit(
            f"'{check.output}' is right once tensors before it are outputs. So TensorRT "
            f"miscompiles a fused region among {describe(site.suspects)}, or the engine was built "
            "from another model or with other options.",
            check=check,
        )
    if not site.is_exact:
        return Culprit(f"'{check.output}' goes wrong in one of {describe(own)}.", check=check)
    if entries := flow.entries(own):
        entry = entries[0]
        return Culprit(
            f"The first replaced node that diverges is '{entry.node}' ({entry.op_type}, now "
            f"{entry.plugin or 'rewritten'}); its inputs agree. Leave it alone with --keep.",
            entry,
            check,
            entry.node,
        )
    return Culprit(
        f"Values first diverge in {describe(own)}, whose inputs agree. No plugin is involved.",
        check=check,
        node=own[-1].name,
    )


def describe(nodes: Sequence[Node]) -> str:
    if len(nodes) == 1:
        return f"node '{nodes[0].name}' ({nodes[0].op})"
    return f"the {len(nodes)} nodes from '{nodes[0].name}' to '{nodes[-1].name}'"
