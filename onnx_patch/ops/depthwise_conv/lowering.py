"""The plugin as a Conv with a group for each channel, and the nodes that follow it."""

from __future__ import annotations

import math
from collections.abc import Callable

from onnx_patch.errors import ModelError
from onnx_patch.graph.expressions import Expression
from onnx_patch.ops.depthwise_conv.spec import DEPTHWISE_CONV
from onnx_patch.ops.group_norm.lowering import normalise_pixels
from onnx_patch.plugin import checks
from onnx_patch.plugin.lowering import Lowering, PluginCall

_ACTIVATIONS: dict[str, Callable[[Expression], Expression]] = {
    "none": lambda x: x,
    "relu": lambda x: x.op("Relu"),
    "relu6": lambda x: x.op("Clip", 0, 6),
    "silu": lambda x: x * x.op("Sigmoid"),
    "hard_swish": lambda x: x * x.op("HardSigmoid", alpha=1 / 6, beta=0.5),
    "gelu": lambda x: x * ((x / math.sqrt(2)).op("Erf") + 1) * 0.5,
    "gelu_tanh": lambda x: x * (x * (x * x * 0.044715 + 1) * math.sqrt(8 / math.pi)).op("Sigmoid"),
}


def depthwise_conv(call: PluginCall) -> list[Expression]:
    x, weight, bias = call.inputs(4, 3, 1)
    channels = weight.tensor.shape[2]
    if not isinstance(channels, int):
        raise ModelError("its number of channels is unknown")
    y = x.op(
        "Conv",
        weight.transpose(2, 0, 1).unsqueeze(1).cast(x.dtype),
        bias.cast(x.dtype),
        group=channels,
        pads=checks.integers(call.plugin.attributes, "pads", [0] * 4, 0),
        strides=[call.get("stride")] * 2,
    )
    if norm := call.optional("norm"):
        scale, shift = (norm.pick(row).cast(x.dtype).reshape(-1, 1, 1) for row in (0, 1))
        y = normalise_pixels(y, call.get("epsilon")) * scale + shift
    activate = _ACTIVATIONS[call.get("inner_activation")]
    if call.get("gate"):
        y = activate(y.crop({1: (0, channels // 2)})) * y.crop({1: (channels // 2, 0)})
    else:
        y = activate(y)
    return [y, y.op("GlobalAveragePool")] if call.get("mean") else [y]


LOWERINGS = {DEPTHWISE_CONV: Lowering(depthwise_conv)}
