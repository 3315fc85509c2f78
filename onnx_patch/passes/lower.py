"""Writes plugin nodes and third-party nodes in standard ONNX."""

from __future__ import annotations

from collections.abc import Collection, Iterator

from onnx_patch.catalogue import LOWERINGS
from onnx_patch.errors import ModelError, Refusal
from onnx_patch.graph.editing import Graph
from onnx_patch.graph.expressions import Expression
from onnx_patch.graph.ir import Node
from onnx_patch.passes.opsets import raise_opset
from onnx_patch.passes.workarounds import rewrite_third_party
from onnx_patch.plugin.form import Plugin
from onnx_patch.plugin.lowering import PluginCall
from onnx_patch.plugin.spellings import (
    SPELLINGS,
    is_third_party,
    node_fault,
    normalise,
    replace_node,
)
from onnx_patch.releases import Release
from onnx_patch.report import Entry, changed
from onnx_patch.target import Target


def lower(graph: Graph, target: Target) -> Iterator[Entry]:
    if target.options.plugins == "none":
        yield from lower_graph(graph, target.for_tensorrt, target.release)
    elif target.release and target.release.is_8_6:
        # It gives a whole loop or branch to its compiler, which takes no plugin.
        yield from lower_graph(graph, True, target.release, partly=True, in_main=False)


def lower_graph(
    graph: Graph,
    for_tensorrt: bool,
    release: Release | None = None,
    *,
    partly: bool = False,
    in_main: bool = True,
    spared: Collection[str] = (),
) -> list[Entry]:
    """With `partly`, a node that has no standard form becomes a plugin node, and is no error."""
    entries = rewrite_third_party(graph, release)
    work = _find_work(graph, for_tensorrt, release, in_main)
    opset = max((LOWERINGS[plugin.op].needed_opset(plugin) for _, plugin in work), default=0)
    entries += [changed(node, "it is written in standard nodes") for node, _ in work]
    if opset > graph.opset:
        raise_opset(graph, opset)
        work = _find_work(graph, for_tensorrt, release, in_main)
    for node, _ in work:
        graph.work_at(node)
        if not node.removed and node.op not in spared and (plugin := normalise(graph, node)):
            try:
                _lower_node(node, PluginCall(graph, plugin, for_tensorrt, node.scope is graph.main))
            except ModelError:
                if not partly:
                    raise
                if not node.is_plugin:
                    replace_node(graph, node, plugin)
    return entries


def _find_work(
    graph: Graph, for_tensorrt: bool, release: Release | None, in_main: bool
) -> list[tuple[Node, Plugin]]:
    work = []
    for node in graph.nodes():
        if node.scope is graph.main and not in_main:
            continue
        try:
            plugin = normalise(graph, node)
        except Refusal as refusal:
            if is_third_party(node):
                raise node.error(f"it cannot be lowered: {refusal}") from None
            continue
        if plugin and _must_go(graph, node, plugin, for_tensorrt, release):
            work.append((node, plugin))
    return work


def _must_go(
    graph: Graph, node: Node, plugin: Plugin, for_tensorrt: bool, release: Release | None
) -> bool:
    if for_tensorrt and node.op in LOWERINGS[plugin.op].left_to_tensorrt:
        return False
    if node.is_plugin or is_third_party(node):
        return True
    if for_tensorrt:
        # TensorRT 8.6's compiler of loops and branches has no Resize.
        if release and release.is_8_6 and node.scope is not graph.main and node.is_op("Resize"):
            return True
        return node_fault(graph, node, release) is not None
    return LOWERINGS[plugin.op].onnxruntime_lacks(node, plugin)


def _lower_node(node: Node, call: PluginCall) -> None:
    outputs = list(node.outputs)
    if any(tensor.dtype is not None and tensor.dtype.kind == "O" for tensor in node.inputs):
        raise node.error("it cannot be lowered: its input holds strings")
    try:
        results = LOWERINGS[call.plugin.op].write(call)
    except ModelError as error:
        raise node.error(f"it cannot be lowered: {error}") from None
    if finish := None if node.is_plugin else SPELLINGS[node.op].finish:
        finished = finish(call.graph, node, [result.tensor for result in results])
        results = [Expression(call.graph, tensor) for tensor in finished]
    for tensor, result in zip(outputs, results, strict=True):
        if tensor.name:
            call.graph.redefine(tensor, result.cast(tensor.dtype or result.dtype).tensor)
