"""What became of each candidate node, and why."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Any

from onnx_patch.graph.ir import Node

_NAMES_SHOWN = 20


@dataclass(frozen=True)
class Entry:
    """One decision. `outputs` are tensors that both the original and the patched model have."""

    node: str
    op_type: str
    rule: str
    replaced: bool
    reason: str
    plugin: str | None
    outputs: tuple[str, ...]
    for_speed: bool = False
    """Whether TensorRT would have computed the node rightly as it was."""


def changed(
    node: Node, reason: str, plugin: str | None = None, *, for_speed: bool = False
) -> Entry:
    """A pass's entry for a node that is still in the graph. The pipeline fills in the rule."""
    outputs = tuple(tensor.name for tensor in node.outputs if tensor.name)
    return Entry(node.name, node.op, "", True, reason, plugin, outputs, for_speed)


@dataclass(frozen=True)
class Obstacle:
    """A node that TensorRT will refuse or misread, or an input if there is no `op_type`."""

    node: str
    op_type: str | None
    reason: str
    advice: str
    silent: bool = False
    """Whether TensorRT would build an engine that gives wrong values."""


@dataclass(frozen=True)
class Report:
    """Every decision, pass by pass."""

    entries: tuple[Entry, ...] = ()
    mends: tuple[Entry, ...] = ()
    """Nodes that were rewritten, with no plugin, since TensorRT would refuse or misread them."""
    obstacles: tuple[Obstacle, ...] = ()
    """What the target, or for a patched file any TensorRT, will still refuse or misread."""
    unmatched: tuple[str, ...] = ()
    """The names in `keep` that are neither a rule nor a node."""

    def to_dict(self) -> dict[str, Any]:
        replaced = sum(entry.replaced for entry in self.entries)
        return {
            "replaced": replaced,
            "kept": len(self.entries) - replaced,
            "entries": list(map(_as_dict, self.entries)),
            "mends": list(map(_as_dict, self.mends)),
            "obstacles": list(map(asdict, self.obstacles)),
        }


def _as_dict(entry: Entry) -> dict[str, Any]:
    return asdict(entry) | {"outputs": list(entry.outputs)}


def describe_obstacles(obstacles: Iterable[Obstacle]) -> str:
    """Two indented lines for all the nodes that meet the same obstacle."""
    groups: dict[tuple[str | None, str, str], list[str]] = {}
    for each in obstacles:
        groups.setdefault((each.op_type, each.reason, each.advice), []).append(each.node)
    lines = []
    for (op_type, reason, advice), nodes in groups.items():
        kind = (f"{op_type} node" if op_type else "input") + "s" * (len(nodes) > 1)
        more = f" and {len(nodes) - _NAMES_SHOWN} more" if len(nodes) > _NAMES_SHOWN else ""
        names = ", ".join(map(repr, nodes[:_NAMES_SHOWN]))
        lines += [f"  {kind} {names}{more}", f"    {reason}. {advice}".rstrip()]
    return "\n".join(lines)
