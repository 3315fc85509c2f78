"""The plugin as a Concat and a Conv."""

from __future__ import annotations

from onnx_patch.graph.expressions import Expression
from onnx_patch.ops.concat_conv.spec import CONCAT_CONV
from onnx_patch.plugin.lowering import Lowering, PluginCall


def concat_conv(call: PluginCall) -> list[Expression]:
    first, weight, bias, *others = call.inputs(4, 4, 1, *[4] * (len(call.plugin.inputs) - 3))
    joined = first.op("Concat", *others, axis=1)
    y = joined.op("Conv", weight.transpose(2, 3, 0, 1), bias.cast(first.dtype), pads=[1] * 4)
    y, addend = y * call.get("scale"), call.optional("addend")
    return [call.activate(y + addend if addend else y)]


LOWERINGS = {CONCAT_CONV: Lowering(concat_conv)}
