"""The standard node, padded."""

from __future__ import annotations

from onnx_patch.graph.expressions import BOOL, Expression, concat
from onnx_patch.graph.ir import INT32
from onnx_patch.ops.non_zero.spec import NON_ZERO
from onnx_patch.plugin.lowering import Lowering, PluginCall


def non_zero(call: PluginCall) -> list[Expression]:
    (x,) = call.inputs(1)
    found, length = x.cast(BOOL).op("NonZero").pick(0), x.op("Shape")
    padded = concat([found, x.ints(-1).op("Expand", length)], 0)
    return [padded.op("Slice", x.ints([0]), length).cast(INT32), found.op("Shape").cast(INT32)]


LOWERINGS = {NON_ZERO: Lowering(non_zero)}
