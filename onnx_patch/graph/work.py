"""How much arithmetic a node does."""

from __future__ import annotations

import math

from onnx_patch.graph.dims import is_static
from onnx_patch.graph.ir import Node


def multiply_adds(node: Node) -> int:
    """Of a convolution or a matrix product with static shapes, and else 0."""
    shapes = [tensor.shape for tensor in (*node.inputs[:2], *node.outputs[:1])]
    if node.domain or len(shapes) < 3 or not all(s and is_static(s) for s in shapes):
        return 0
    x, weight, y = shapes
    if node.op in ("Conv", "ConvTranspose", "DeformConv"):
        return int(math.prod(x if node.op == "ConvTranspose" else y) * math.prod(weight[1:]))
    if node.op in ("MatMul", "Gemm"):
        return int(math.prod(y) * x[0 if node.attrs.get("transA") else -1])
    # In a product of two tensors, each axis is in two of the three.
    return math.isqrt(math.prod((*x, *weight, *y))) if node.op == "Einsum" else 0
