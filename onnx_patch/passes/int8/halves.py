"""On a strongly typed TensorRT, gives int8 layers float16 edges, like the nodes around them.

A Cast between a layer and its activation would keep TensorRT from fusing them. This comes last,
since before opset 19 the result is no valid ONNX, though TensorRT's parser reads it.
"""

from __future__ import annotations

import numpy as np

from onnx_patch.graph.editing import Graph
from onnx_patch.graph.ir import FLOAT16, FLOAT32, Node, Tensor
from onnx_patch.passes.int8.layers import CONVOLUTIONS, PRODUCTS
from onnx_patch.passes.int8.placing import MOVES
from onnx_patch.passes.precision import kept_in_fp32
from onnx_patch.passes.retyping import retype
from onnx_patch.report import Entry
from onnx_patch.target import Target

_LIMITS = np.finfo(np.float16)


def narrow_pairs(graph: Graph, target: Target) -> list[Entry]:
    """All of them or none, since the inputs of one layer must agree."""
    if not (target.release and target.release.is_strongly_typed):
        return []
    pairs = [node for node in graph.nodes() if node.is_op("QuantizeLinear", "DequantizeLinear")]
    results = (node.outputs[0] for node in pairs if node.op == "DequantizeLinear")
    readers = {n for tensor in results for n in graph.consumers(tensor) if not n.is_op("Shape")}
    nodes = [*pairs, *(readers - set(pairs))]
    if (
        pairs
        and target.options.precision == "fp16"
        and all(_has_half_scale(graph, node) for node in pairs)
        and all(n in pairs or n.is_op(*CONVOLUTIONS, *PRODUCTS, *MOVES, "Add") for n in readers)
        and all(_fits(graph, tensor) for node in nodes for tensor in node.inputs)
        and set(nodes).isdisjoint(kept_in_fp32(graph, target))
    ):
        retype(graph, dict.fromkeys(nodes, FLOAT16))
        for node in graph.nodes():
            for index, tensor in enumerate(node.inputs):
                if tensor.dtype == FLOAT16:
                    node.inputs[index] = _before_casts(graph, tensor)
    return []


def _has_half_scale(graph: Graph, node: Node) -> bool:
    scale = graph.constant(node.input(1))
    if scale is None or scale.dtype != FLOAT32 or node.attrs.keys() - {"axis", "saturate"}:
        return False
    with np.errstate(over="ignore"):
        return bool(np.allclose(scale.astype(np.float16), scale, rtol=float(_LIMITS.eps), atol=0))


def _fits(graph: Graph, tensor: Tensor) -> bool:
    values = graph.constant(tensor) if tensor.dtype == FLOAT32 else None
    return values is None or bool(np.abs(values).max(initial=0) <= _LIMITS.max)


def _before_casts(graph: Graph, tensor: Tensor) -> Tensor:
    """The same float16 values, from before any way through float32 and back."""
    earlier = tensor
    while (node := graph.producer(earlier)) and node.is_op("Cast"):
        earlier = node.inputs[0]
        if earlier.dtype not in (FLOAT16, FLOAT32):
            break
        tensor = earlier if earlier.dtype == FLOAT16 else tensor
    return tensor
