"""Every rule that gives a resize."""

from __future__ import annotations

from onnx_patch.errors import Refusal
from onnx_patch.graph.editing import Graph
from onnx_patch.graph.ir import Node
from onnx_patch.ops.resize import (
    faults,
    fuse_add,
    fuse_argmax,
    fuse_concat,
    spellings,
    transposed,
    worth,
)
from onnx_patch.plugin.form import Plugin
from onnx_patch.plugin.spellings import Spelling


def _admit(graph: Graph, node: Node, plugin: Plugin) -> None:
    """A nearest resize may be of integers."""
    if plugin.inputs[0].dtype is None and plugin.attributes["mode"] == "nearest":
        raise Refusal("the type of its input is unknown")


_READERS = {
    "Resize": spellings.from_resize,
    "Upsample": spellings.from_resize,
    "TRTBicubicInterpolate": spellings.from_bicubic_interpolate,
}

SPELLINGS = (Spelling("resize", _READERS, worth.alone, faults.FAULTS, _admit),)
PATTERNS = (transposed.RULE,)
FUSIONS = (fuse_add.RULE, fuse_argmax.RULE, fuse_concat.RULE)
