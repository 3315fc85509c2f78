"""One row of the table of what TensorRT refuses or misreads."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection
from dataclasses import KW_ONLY, dataclass
from typing import Any, TypeAlias

import onnx

from onnx_patch.graph.editing import Graph
from onnx_patch.graph.ir import Node
from onnx_patch.releases import Release, Releases

Test: TypeAlias = Callable[[Graph, Node], object]

READ = "read in 8.6 to 10.16"
READ_AND_SEEN = f"{READ}; seen on RTX"


@dataclass(frozen=True)
class Workaround:
    how: str
    """What is written instead, such as "a Gather and a sum"."""
    write: Callable[[Graph, Node], None]
    """Edits or replaces the node, so that nothing meets the fault any more. Raises `Refusal`,
    before it changes anything, for a node that it cannot rewrite."""
    is_standard: bool = True
    """Whether the result is valid ONNX. If not, only the parser that needs it is given it."""
    reveals_shapes: bool = False
    """Whether more may then be inferred of what follows, as after any third-party node."""


@dataclass(frozen=True, eq=False)
class Fault:
    op_types: Collection[str] | None
    """None for every standard operator. A name that ONNX lacks is matched in any domain, and
    "domain::name" in that one."""
    releases: Releases
    what: str
    """The thing that is refused or misread, such as "Trilu without `upper`"."""
    _: KW_ONLY
    evidence: str
    """Where it was read, or on which TensorRT it was seen."""
    meets: Test = lambda graph, node: True
    """Whether a node of `op_types` meets the fault. It leaves the graph as it is."""
    silent: bool = False
    """Whether TensorRT builds an engine that gives wrong values, and does not refuse."""
    is_doubt: bool = False
    """It is avoided where that is possible, but is not certain, and stops no build."""
    is_about_precision: bool = False
    """A node may meet it only once the model is in 16 bits."""
    workaround: Workaround | None = None
    advice: str = "Export the model without it."
    """What the user can do about a node that is not rewritten."""

    @property
    def reason(self) -> str:
        verb = ("silently misread" if self.silent else "refuse") + "s" * (
            not self.releases.is_plural
        )
        return f"{self.releases} {'may misread' if self.is_doubt else verb} {self.what}"

    @functools.cached_property
    def is_third_party(self) -> bool:
        """Whether it is about another project's nodes, which are not standard ONNX."""
        return self.op_types is not None and not any(map(onnx.defs.has, self.op_types))

    def holds_for(self, release: Release | None) -> bool:
        """None stands for a file that any TensorRT may be given."""
        return release is None or release in self.releases

    def is_about(self, node: Node) -> bool:
        names = {node.op, f"{node.domain}::{node.op}"}
        named = self.op_types is None or not names.isdisjoint(self.op_types)
        return named and (self.is_third_party or not node.domain)


def differs(name: str, harmless: Any) -> Test:
    """The test of a node that has the attribute, at any other value."""
    return lambda graph, node: node.attrs.get(name, harmless) != harmless


def input_rank(node: Node, index: int = 0) -> int | None:
    shape = node.inputs[index].shape
    return None if shape is None else len(shape)
