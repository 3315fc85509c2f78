"""Finds where a window attention would begin and end, from the kinds of its nodes alone."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

from onnx_patch.errors import Refusal
from onnx_patch.graph.dims import is_static, product
from onnx_patch.graph.editing import Graph
from onnx_patch.graph.ir import RESHAPES, Node, Tensor
from onnx_patch.matching.walking import permutation, written_by
from onnx_patch.ops.window_attention.tracing import MOVES

# Far more than any library's attention has between its input and its softmax, or after that.
_MAX_NODES = 100


@dataclass(frozen=True)
class Outline:
    softmax: Node
    cut: Node | None
    """It gathers the tokens of each window, if that comes before the linear layers."""
    tokens: Tensor
    """What the cut gives, or else what the linear layers read."""
    sources: list[Tensor]
    """The map on its way there, with its channels last. The earliest comes first."""
    results: list[Tensor]
    """The attention weights, and all that leads from them to where the block might end."""


def find_outline(graph: Graph, softmax: Node) -> Outline | None:
    """None for a softmax that is not attention in windows, or among all the pixels of a map."""
    before = list(_ancestors(graph, softmax))
    if not any(node.is_op("MatMul") and len(_data(graph, node)) == 2 for node, _ in before):
        return None
    cuts = [(node, early) for node, early in before if _is_cut(graph, node, early)]
    if cut := next((node for node, early in reversed(cuts) if early), None):
        tokens, sources = cut.outputs[0], _sources(graph, cut.inputs[0])
    elif layer := next((n for n, _ in before if _is_layer(graph, n) and n.op != "Conv"), None):
        tokens, sources = layer.inputs[0], _sources(graph, layer.inputs[0])
        maps = (t.shape[1:3] for t in sources if len(t.shape) == 4 and 1 not in t.shape[1:3])
        if not cuts and (softmax.outputs[0].shape or [0])[-1] not in map(product, maps):
            return None
    else:
        return None
    if not sources or not tokens.shape or not is_static(tokens.shape[-1:]):
        raise Refusal("the shape of its input is unknown")
    return Outline(softmax, cut, tokens, sources, _results(graph, softmax))


def _data(graph: Graph, node: Node) -> list[Tensor]:
    return [tensor for tensor in node.inputs if tensor.name and not graph.is_shape_derived(tensor)]


def _is_layer(graph: Graph, node: Node) -> bool:
    return node.is_op("Conv", "Gemm", "MatMul") and len(_data(graph, node)) == 1


def _ancestors(graph: Graph, softmax: Node) -> Iterator[tuple[Node, bool]]:
    """Each node, nearest first, and whether it comes before the linear layers."""
    found = {softmax: False}
    pending = [softmax]
    for node in pending:
        early = found[node] or _is_layer(graph, node)
        for tensor in _data(graph, node):
            earlier = graph.producer(tensor)
            if earlier is None or earlier in found or len(found) > _MAX_NODES:
                continue
            if not early or (len(_data(graph, earlier)) == 1 and not _is_layer(graph, earlier)):
                found[earlier] = early
                yield earlier, early
                if not (early and _is_cut(graph, earlier, early)):
                    pending.append(earlier)


def _is_cut(graph: Graph, node: Node, early: bool) -> bool:
    if not node.outputs or not written_by(graph, node.outputs[0], "Gather", "Transpose"):
        return False
    if node.op == "Gather":
        indices = node.inputs[1]
        return early and graph.is_constant(indices) and math.prod(indices.shape) > 1
    order = permutation(node) or ()
    # Heads are split by transposes of up to five axes.
    return len(order) >= 6 or (early and len(order) >= 4 and order[-1] == len(order) - 1)


def _sources(graph: Graph, last: Tensor) -> list[Tensor]:
    chain = [last]
    while len(chain) < _MAX_NODES and (earlier := _before(graph, chain[-1])):
        chain.append(earlier)
    return [tensor for tensor in reversed(chain) if tensor.shape]


def _before(graph: Graph, tensor: Tensor) -> Tensor | None:
    """What was reshaped, padded or rolled to make the tensor."""
    if node := written_by(graph, tensor, *RESHAPES, "Cast", "Gather", "Pad"):
        return node.inputs[0]
    if not (node := written_by(graph, tensor, "Concat")):
        return None
    wholes = [
        cut.inputs[0] if (cut := written_by(graph, part, "Slice", "Split")) else part
        for part in node.inputs
        # A roll by zero is written with an empty slice.
        if 0 not in (part.shape or ())
    ]
    return wholes[0] if wholes and all(whole is wholes[0] for whole in wholes) else None


def _results(graph: Graph, softmax: Node) -> list[Tensor]:
    results = list(softmax.outputs)
    products = {tensor.name: 0 for tensor in results}
    for tensor in results:
        for node in graph.consumers(tensor):
            count = products[tensor.name] + node.is_op("Gemm", "MatMul")
            is_mix = node.is_op("MatMul") and count == 1
            is_own = all(operand.name in products for operand in _data(graph, node))
            goes_on = is_mix or (is_own and node.is_op(*MOVES, "Add", "Gemm", "MatMul"))
            for output in node.outputs if goes_on and count <= 2 else ():
                if output.name not in products and len(results) < _MAX_NODES:
                    products[output.name] = count
                    results.append(output)
    return results
