"""The norm as an InstanceNormalization with one channel for each group, or as arithmetic."""

from __future__ import annotations

import numpy as np

from onnx_patch.graph.expressions import Expression
from onnx_patch.graph.ir import FLOAT32, FLOAT64
from onnx_patch.ops.group_norm.spec import GROUP_NORM
from onnx_patch.plugin.lowering import Lowering, PluginCall


def normalise_pixels(x: Expression, epsilon: float) -> Expression:
    """Over the channels. Sums of squares overflow in 16 bits."""
    wide = x if x.dtype == FLOAT64 else x.cast(FLOAT32)
    count = x.extent(1).cast(wide.dtype)
    centred = wide - wide.sum(1, keep=True) / count
    variance = (centred * centred).sum(1, keep=True) / count
    return (centred / (variance + epsilon).op("Sqrt")).cast(x.dtype)


def _normalise_groups(x: Expression, groups: int, epsilon: float) -> Expression:
    ones, zeros = x.constant(np.ones(groups)), x.constant(np.zeros(groups))
    grouped = x.op("Reshape", x.ints([0, groups, -1, 1]))
    normal = grouped.op("InstanceNormalization", ones, zeros, epsilon=epsilon)
    return normal.op("Reshape", x.op("Shape"))


def group_norm(call: PluginCall) -> list[Expression]:
    x, *affine = call.inputs()
    epsilon = float(call.get("epsilon"))
    if call.get("per_pixel"):
        normal = normalise_pixels(x, epsilon)
    else:
        normal = _normalise_groups(x, call.get("groups"), epsilon)
    scale, bias = (each.cast(x.dtype).reshape(-1, *[1] * (x.rank - 2)) for each in affine)
    y = normal * scale + bias
    if call.get("inner_activation") == "relu":
        y = y.op("Relu")
    elif call.get("inner_activation") == "silu":
        y = y * y.op("Sigmoid")
    addend = call.optional("addend")
    return [call.activate(y if addend is None else y + addend)]


LOWERINGS = {GROUP_NORM: Lowering(group_norm)}
