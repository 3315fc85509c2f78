"""Ends TensorRT's fusion at the tensors that a user, or the search for a fault, has named."""

from __future__ import annotations

from collections.abc import Iterator

from onnx_patch.errors import OptionError
from onnx_patch.graph.editing import Graph
from onnx_patch.ops.barrier.rules import add_barrier
from onnx_patch.report import Entry, changed
from onnx_patch.target import Target


def mark_outputs(graph: Graph, target: Target) -> list[Entry]:
    """Before the precision changes, so that these tensors have the reference's types."""
    for tensor in (t for node in graph.main.nodes for t in node.outputs if t.name in target.marked):
        graph.expose(tensor)
    return []


def insert(graph: Graph, target: Target) -> Iterator[Entry]:
    names = dict.fromkeys(target.options.barriers)
    tensors = {t.name: t for node in graph.nodes() for t in node.outputs} if names else {}
    for name in names:
        if name not in tensors:
            raise OptionError(
                f"--barrier names {name!r}, but no node writes that tensor once constants are "
                "folded and plugins grafted. If a plugin took its node, add --keep."
            )
        node = tensors[name].inputs[0]
        add_barrier(graph, tensors[name])
        yield changed(node, f"TensorRT fuses nothing across '{name}'")
