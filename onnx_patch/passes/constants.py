"""Computes at build time what does not depend on the inputs.

A fixed-size export of a DETR keeps hundreds of nodes that turn a constant padding mask into
positions. TensorRT 8.6 fuses them with the layers that read them, and then fails to compile that.
"""

from __future__ import annotations

import logging
import math
from collections.abc import Iterator

import numpy as np
import onnx

from onnx_patch.catalogue import LOWERINGS
from onnx_patch.errors import Refusal
from onnx_patch.graph import dims
from onnx_patch.graph.editing import Graph
from onnx_patch.graph.ir import FLOAT32, RESHAPES, Node, Tensor, element_type
from onnx_patch.graph.messages import write_node
from onnx_patch.limits import MAX_FOLDED_BYTES
from onnx_patch.onnx_runtime import clamp_versions, open_onnxruntime
from onnx_patch.plugin.spellings import normalise
from onnx_patch.report import Entry, changed
from onnx_patch.target import Target

_log = logging.getLogger("trtgraft.build")

# Quantisation is for TensorRT to see, and random numbers are new at each run.
_NEVER = ("Quantize", "Dequantize", "DynamicQuantize", "Random", "Bernoulli", "Multinomial", "Drop")
# These repeat a small tensor, which costs an engine less than reading a large one.
_REPEATS = ("ConstantOfShape", "Expand", "Tile")
_MOVES = (*_REPEATS, *RESHAPES, "Transpose")


def precompute(graph: Graph, target: Target) -> Iterator[Entry]:
    if target.release is None:
        return
    graph.remove_unused(graph.nodes())
    # For each node, whether it only repeats or rearranges a weight, of which it would store a copy.
    nodes: dict[Node, bool] = {}
    for node in graph.nodes():
        given = (graph.is_constant(t) or graph.producer(t) in nodes for t in node.inputs if t.name)
        if all(given) and _is_computable(graph, node):
            sources = filter(None, map(graph.producer, node.inputs[:1]))
            moves = node.is_op(*_MOVES) and node.outputs[0].dtype == FLOAT32
            nodes[node] = moves and all(nodes[source] for source in sources)
    for node, is_copy in reversed(list(nodes.items())):
        is_last = nodes.keys().isdisjoint(graph.consumers(node.outputs[0]))
        if is_last and (is_copy or node.is_op(*_REPEATS)):
            del nodes[node]
    results = [t for n in nodes for t in n.outputs if not nodes.keys() >= set(graph.consumers(t))]
    if results and sum(map(_size, results)) <= MAX_FOLDED_BYTES:
        if values := _evaluate(graph, list(nodes), results):
            yield changed(next(iter(nodes)), f"{len(nodes)} nodes are computed once, beforehand")
        for tensor, value in zip(results, values, strict=False):
            if value.shape == tuple(tensor.shape):
                graph.work_at(tensor.inputs[0])
                graph.detach(tensor)
                tensor.to_constant(value)
    for node in graph.nodes():
        if node.is_op("Where"):
            _drop_idle_mask(graph, node)
    graph.remove_unused(graph.nodes())


def _is_computable(graph: Graph, node: Node) -> bool:
    """Half-precision arithmetic stays, since it may make positions, which are widened later."""
    if node.scope is not graph.main or node.domain or node.bodies or node.op.startswith(_NEVER):
        return False
    return not (_is_misread(graph, node) or _may_trap(graph, node)) and all(
        tensor.dtype is not None
        and (tensor.dtype == FLOAT32 or tensor.dtype.kind in "iub")
        and dims.is_static(tensor.shape)
        and 0 < _size(tensor) <= MAX_FOLDED_BYTES
        and not graph.is_output(tensor)
        for tensor in node.outputs
    )


def _is_misread(graph: Graph, node: Node) -> bool:
    """Whether ONNX Runtime would refuse the node, or compute something else."""
    try:
        plugin = normalise(graph, node)
    except Refusal:
        return False
    return plugin is not None and LOWERINGS[plugin.op].onnxruntime_lacks(node, plugin)


def _may_trap(graph: Graph, node: Node) -> bool:
    """The processor ends the process for an integer division that overflows."""
    if not node.is_op("Div", "Mod") or node.outputs[0].dtype == FLOAT32:
        return False
    divisor = graph.constant(node.input(1))
    return divisor is None or bool(np.isin(divisor, (0, -1)).any())


def _size(tensor: Tensor) -> int:
    return int(math.prod(tensor.shape) * tensor.dtype.itemsize)


def _evaluate(graph: Graph, nodes: list[Node], results: list[Tensor]) -> list[np.ndarray]:
    """Nothing if ONNX Runtime cannot run the nodes. They are then TensorRT's to compute."""
    model = onnx.ModelProto(ir_version=max(graph.model.ir_version, 4))
    model.opset_import.add(domain="", version=graph.opset)
    for node in nodes:
        write_node(node, model.graph.node.add())
    weights = {t.name: t for node in nodes for t in node.inputs if graph.is_constant(t)}
    for name, tensor in weights.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(tensor.values, name))
    for tensor in results:
        kind = element_type(tensor.dtype)
        model.graph.output.append(onnx.helper.make_tensor_value_info(tensor.name, kind, None))
    try:
        clamp_versions(model)
        return list(open_onnxruntime(model, optimised=False).run(None, {}))
    except Exception as error:  # ONNX Runtime's errors have no other base.
        _log.debug("Constants are left to TensorRT: %s", error)
        return []


def _drop_idle_mask(graph: Graph, node: Node) -> None:
    """A condition that is the same everywhere chooses one side."""
    condition, output = graph.constant(node.inputs[0]), node.outputs[0]
    if condition is None or condition.any() != condition.all():
        return
    chosen = node.inputs[1 if condition.all() else 2]
    if output.shape is not None and chosen.shape == output.shape:
        graph.work_at(node)
        graph.remove(node)
        graph.add_node("Identity", [chosen], [output], {})
