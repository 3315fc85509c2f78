"""Offers the rewrite rules to ``polygraphy plugin match`` and ``replace``.

Both patch the whole model aside. ``match`` lists what changed, and ``replace`` carries each
change that is still in the list over to Polygraphy's graph.
"""

import os
from collections.abc import Sequence
from typing import Any

import onnx_graphsurgeon as gs
from polygraphy.logger import G_LOGGER

import onnx_patch

# `replace` calls once for each match, with the same graph.
_latest: tuple[gs.Graph, str, dict[str, gs.Tensor]] | None = None


def get_plugin_metadata() -> dict[str, str]:
    return {"name": "graft", "op": "Graft*"}


def get_matching_subgraphs(graph: gs.Graph) -> list[dict[str, Any]]:
    policy = os.environ.get("TRTGRAFT_PLUGINS", "auto")
    result = _patch(graph, policy)
    original, patched = graph.tensors(), gs.import_onnx(result.model).tensors()
    matches: dict[tuple[str, ...], dict[str, Any]] = {}
    for entry in result.report.entries:
        if not entry.replaced:
            continue
        if not entry.outputs:
            G_LOGGER.warning(
                f"'{entry.node}' could become {entry.plugin}, but it lies in a subgraph or a "
                "function. Use `trtgraft patch` for this model."
            )
            continue
        nodes = _producers(entry.outputs, patched, original)
        read = dict.fromkeys(tensor.name for node in nodes for tensor in node.inputs)
        matches[entry.outputs] = {
            "inputs": [name for name in read if name in original],
            "outputs": list(entry.outputs),
            "attributes": {"plugin": entry.plugin, "reason": entry.reason, "plugins": policy},
        }
    return list(matches.values())


def replace_with_plugin(
    graph: gs.Graph,
    input_tensors: list[gs.Tensor],
    output_tensors: list[gs.Tensor],
    attrs: dict[str, Any] | None = None,
    op: str | None = None,
) -> bool:
    patched = _patched_tensors(graph, (attrs or {}).get("plugins", "auto"))
    tensors = graph.tensors()
    outputs = [tensor.name for tensor in output_tensors]
    if not all(name in patched and name in tensors for name in outputs):
        return False
    nodes = _producers(outputs, patched, tensors)
    if not any(node.domain == onnx_patch.PLUGIN_DOMAIN for node in nodes):
        return False

    def local(tensor: gs.Tensor) -> gs.Tensor:
        if tensor.name not in tensors:
            tensors[tensor.name] = tensor.copy()
        return tensors[tensor.name]

    for node in nodes:
        results = [local(tensor) for tensor in node.outputs]
        for result, source in zip(results, node.outputs, strict=True):
            result.inputs.clear()
            # Hosts cannot infer a type through a plugin.
            if result.dtype is None:
                result.dtype, result.shape = source.dtype, source.shape
        graph.nodes.append(node.copy(inputs=[local(t) for t in node.inputs], outputs=results))
    graph.cleanup().toposort()
    return True


def _patch(graph: gs.Graph, policy: str) -> onnx_patch.PatchResult:
    return onnx_patch.patch(gs.export_onnx(graph, do_type_check=False), policy)


def _patched_tensors(graph: gs.Graph, policy: str) -> dict[str, gs.Tensor]:
    global _latest
    if _latest is None or _latest[0] is not graph or _latest[1] != policy:
        _latest = graph, policy, gs.import_onnx(_patch(graph, policy).model).tensors()
    return _latest[2]


def _producers(
    outputs: Sequence[str], patched: dict[str, gs.Tensor], present: dict[str, gs.Tensor]
) -> list[gs.Node]:
    """The patched model's nodes that compute ``outputs`` from tensors that are present."""
    nodes: dict[int, gs.Node] = {}
    wanted = [patched[name] for name in outputs]
    while wanted:
        for node in wanted.pop().inputs:
            if id(node) not in nodes:
                nodes[id(node)] = node
                wanted += [tensor for tensor in node.inputs if tensor.name not in present]
    return list(nodes.values())
