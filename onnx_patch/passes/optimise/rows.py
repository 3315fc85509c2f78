"""Tokens as a batch of images of one pixel, [tokens, channels, 1, 1].

TensorRT's convolutions take them with no copy, and are not part of any fused region.
"""

from __future__ import annotations

import numpy as np

from onnx_patch.graph.editing import Graph
from onnx_patch.graph.expressions import Expression
from onnx_patch.graph.ir import FLOAT16, FLOAT32, Array, Tensor


def has_rows(tensor: Tensor) -> bool:
    """Whether Reshapes to constant shapes lead there and back."""
    shape = tuple(tensor.shape or ())
    varying = [dim for dim in shape if not isinstance(dim, int)]
    fits = len(shape) > 1 and isinstance(shape[-1], int) and len(varying) < 2 and 0 not in shape
    return fits and tensor.dtype in (FLOAT16, FLOAT32)


def as_rows(graph: Graph, tensor: Tensor) -> Expression:
    return Expression(graph, tensor).reshape(-1, tensor.shape[-1], 1, 1)


def redefine_from_rows(tensor: Tensor, rows: Expression) -> None:
    extents = [dim if isinstance(dim, int) else -1 for dim in tensor.shape]
    rows.graph.redefine(tensor, rows.reshape(*extents).tensor)


def convolve(rows: Expression, weight: Array, bias: Array | None = None) -> Expression:
    """`rows @ weight + bias`"""
    kernel = np.ascontiguousarray(weight.T)[..., None, None]
    return rows.op("Conv", *(rows.constant(each) for each in (kernel, bias) if each is not None))
