"""Single nodes that are one of our operators, in ONNX's spelling or another project's."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias, cast

import onnx

from onnx_patch.errors import ModelError, Refusal
from onnx_patch.fault import Fault, Test
from onnx_patch.graph.editing import Graph
from onnx_patch.graph.ir import DATA_TYPES, INT32, Node, Tensor
from onnx_patch.limits import MAX_PLUGIN_RANK
from onnx_patch.plugin.checks import Output
from onnx_patch.plugin.form import Plugin
from onnx_patch.plugin.nodes import add_results, plugin_outputs, read_plugin, replace_with_plugin
from onnx_patch.plugin.spec import SPECS
from onnx_patch.releases import Release

Reader: TypeAlias = Callable[[Graph, Node], Plugin | None]


@dataclass(frozen=True)
class Spelling:
    """The nodes that one rule replaces."""

    rule: str
    readers: Mapping[str, Reader]
    """By op type. A reader gives the normal form whatever the node's types, or None for a node
    of that name that is something else."""
    worth: Callable[[Graph, Plugin], str] | None = None
    """Why the plugin beats a node that TensorRT computes rightly. Raises `Refusal` if not."""
    faults: Sequence[Fault] = ()
    """The standard nodes that TensorRT cannot be given. A third-party node needs no row."""
    admit: Callable[[Graph, Node, Plugin], None] | None = None
    """Raises `Refusal` for a node that has a normal form and still cannot become a plugin."""
    outputs: Callable[[Node, Plugin], list[Output]] | None = None
    """The node's own output types and shapes, where they differ from the plugin's."""
    finish: Callable[[Graph, Node, Sequence[Tensor]], Sequence[Tensor]] | None = None
    """Adds the nodes that make the node's outputs from the plugin's, where a Cast will not do."""


SPELLINGS: dict[str, Spelling] = {}
"""By op type. `onnx_patch.catalogue` fills it."""


def is_third_party(node: Node) -> bool:
    """Whether the node is one of our operators in another project's spelling."""
    return node.op in SPELLINGS and bool(node.domain or not onnx.defs.has(node.op))


def normalise(graph: Graph, node: Node) -> Plugin | None:
    """The normal form of a plugin node or of any known spelling, whatever its types."""
    if node.is_plugin:
        return read_plugin(node)
    if node in graph.facts.normal_forms:
        return cast(Plugin, graph.facts.normal_forms[node])
    try:
        return SPELLINGS[node.op].readers[node.op](graph, node) if node.op in SPELLINGS else None
    except ModelError as error:
        raise node.error(str(error)) from None


def as_plugin(graph: Graph, node: Node) -> Plugin | None:
    """The normal form, if a plugin can compute it inside TensorRT. Raises `Refusal` if not."""
    plugin = normalise(graph, node)
    if plugin is None or node.is_plugin:
        return plugin
    spec, dtype = SPECS[plugin.op], plugin.inputs[0].dtype
    if admit := SPELLINGS[node.op].admit:
        admit(graph, node, plugin)
    if not (dtype is None or dtype in DATA_TYPES or (spec.takes_integers and dtype == INT32)):
        raise Refusal(f"its input is {dtype}, which the plugin does not take in TensorRT")
    if max(len(tensor.shape or ()) for tensor in plugin.inputs) > MAX_PLUGIN_RANK:
        raise Refusal(f"it has more than TensorRT's {MAX_PLUGIN_RANK} dimensions")
    if any(len(tensor.shape or ()) > MAX_PLUGIN_RANK for tensor in plugin.optional.values()):
        raise Refusal("it has more run-time extents than fit a carrier")
    try:
        spec.check_attributes(plugin.attributes)
    except ModelError as error:
        raise Refusal(f"it is past the plugin's limits: {error}") from None
    return plugin


def node_fault(graph: Graph, node: Node, release: Release | None = None) -> str | None:
    """Why one release, or any, would refuse or misread one of our operators. None for a plugin."""
    if node.is_plugin or node.op not in SPELLINGS:
        return None
    with contextlib.suppress(Refusal):
        if (plugin := normalise(graph, node)) is None:
            return None
        graph.facts.normal_forms[node] = plugin
    try:
        if is_third_party(node):
            return f"TensorRT has no {node.op} operator"
        faults = (f for f in SPELLINGS[node.op].faults if f.holds_for(release) and f.is_about(node))
        return next((fault.reason for fault in faults if fault.meets(graph, node)), None)
    finally:
        graph.facts.normal_forms.pop(node, None)


def in_normal_form(test: Callable[[Plugin], object]) -> Test:
    """A fault's test that reads the normal form. A node that has none does not meet it."""

    def meets(graph: Graph, node: Node) -> object:
        try:
            plugin = normalise(graph, node)
        except Refusal:
            return False
        return plugin is not None and test(plugin)

    return meets


def infer_operator(graph: Graph, node: Node) -> bool:
    """Describe the outputs of one of our operators. False for any other node."""
    try:
        plugin = normalise(graph, node)
    except Refusal:
        return False
    if plugin is None:
        return False
    own = None if node.is_plugin else SPELLINGS[node.op].outputs
    try:
        if node.is_plugin:
            SPECS[plugin.op].check_attributes(plugin.attributes)
        outputs = own(node, plugin) if own else plugin_outputs(plugin)
    except ModelError as error:
        raise node.error(str(error)) from None
    if len(outputs) != len(node.outputs):
        raise node.error(f"it has {len(node.outputs)} outputs, but must have {len(outputs)}")
    for tensor, (dtype, shape) in zip(node.outputs, outputs, strict=True):
        tensor.dtype, tensor.shape = dtype, shape
    return True


def replace_node(graph: Graph, node: Node, plugin: Plugin) -> None:
    """Put the node's normal form in its place."""
    outputs, finish = list(node.outputs), SPELLINGS[node.op].finish
    if finish is None:
        replace_with_plugin(graph, plugin, outputs)
        return
    for tensor, value in zip(outputs, finish(graph, node, add_results(graph, plugin)), strict=True):
        if tensor.name:
            graph.redefine(tensor, value)
