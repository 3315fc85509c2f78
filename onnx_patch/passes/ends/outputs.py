"""Cuts a model at inner tensors, before a part that is not wanted or cannot be built."""

from __future__ import annotations

import difflib
from collections.abc import Collection, Iterator

from onnx_patch.errors import OptionError
from onnx_patch.graph.editing import Graph
from onnx_patch.graph.ir import Node
from onnx_patch.matching.walking import read_by
from onnx_patch.report import Entry, changed
from onnx_patch.target import Target


def cut(graph: Graph, target: Target) -> Iterator[Entry]:
    """The inputs stay, read or not, so that the same feeds serve."""
    names = dict.fromkeys(target.options.outputs)
    if not names:
        return
    tensors = {t.name: t for node in graph.main.nodes for t in node.outputs if t.name}
    for name in names:
        if name not in tensors:
            near = difflib.get_close_matches(name, tensors)
            raise OptionError(
                f"--outputs names {name!r}, but no node of the main graph computes that tensor "
                "from the inputs." + (f" There are {', '.join(map(repr, near))}." if near else "")
            )
        if tensors[name].dtype is None:
            raise OptionError(f"--outputs names {name!r}, which is no tensor of a known type.")
        yield changed(tensors[name].inputs[0], f"the model is cut at '{name}'")
    graph.output_names.difference_update(tensor.name for tensor in graph.main.outputs)
    graph.main.outputs = []
    for name in names:
        graph.expose(tensors[name])
    graph.remove_unused(graph.nodes())


def before(graph: Graph, names: Collection[str]) -> list[str]:
    """The outputs that do not need these nodes, and the tensors that the rest is computed from.

    There are none if the cut would drop most of the model.
    """
    graph.nodes()  # This sorts them.
    later: set[str] = set()
    dropped = []
    for node in graph.main.nodes:
        if _holds(node, names) or any(tensor.name in later for tensor in read_by(node)):
            later.update(tensor.name for tensor in node.outputs)
            dropped.append(node)
    if not 0 < 2 * len(dropped) <= len(graph.main.nodes):
        return []
    wanted = (*graph.main.outputs, *(tensor for node in dropped for tensor in read_by(node)))
    computed = (t for t in wanted if t.inputs and not graph.is_shape_derived(t))
    return list(dict.fromkeys(tensor.name for tensor in computed if tensor.name not in later))


def _holds(node: Node, names: Collection[str]) -> bool:
    return node.name in names or any(_holds(n, names) for body in node.bodies for n in body.nodes)
