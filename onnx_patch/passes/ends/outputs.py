"""Cuts a model at inner tensors, before a part that is not wanted or cannot be built."""

from __future__ import annotations

import difflib
from collections.abc import Iterator

from onnx_patch.errors import OptionError
from onnx_patch.graph.editing import Graph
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
