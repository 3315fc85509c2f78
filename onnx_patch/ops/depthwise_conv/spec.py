"""v = each channel of x convolved with its own square kernel, plus its bias

y = inner(v), or with a norm, inner(layer_norm(v) * norm[0] + norm[1]) over each pixel's channels,
or with a gate, inner(the first half of v's channels) * the second half.
"""

from __future__ import annotations

from onnx_patch.errors import ModelError
from onnx_patch.plugin import checks
from onnx_patch.plugin.checks import Output
from onnx_patch.plugin.form import Plugin
from onnx_patch.plugin.spec import (
    FLAG,
    Choice,
    Integer,
    Integers,
    Number,
    Port,
    Presence,
    Role,
    Spec,
    optional,
)

DEPTHWISE_CONV = "GraftDepthwiseConv"
MOST_PAD = 255


def _outputs(plugin: Plugin) -> list[Output]:
    (x, weight, bias), attributes = plugin.inputs, plugin.attributes
    batch, channels, *extents = checks.shape_of(x, 4, "the input")
    size = checks.shape_of(weight, 3, "the weight")[0]
    checks.expect_shape(weight, (size, size, channels), "the weight")
    checks.expect_shape(bias, (channels,), "the bias")
    for norm in plugin.optional.values():
        checks.expect_shape(norm, (2, channels), "the norm")
        if attributes.get("gate") or attributes.get("mean"):
            raise ModelError("a norm goes with neither a gate nor a mean")
    if attributes.get("gate"):
        if isinstance(channels, int) and channels % 2:
            raise ModelError(f"a gate cannot halve its {channels} channels")
        channels //= 2
    pads = checks.integers(attributes, "pads", [0] * 4, 0)
    rooms = [extent + pads[i] + pads[2 + i] - size for i, extent in enumerate(extents)]
    if any(isinstance(room, int) and room < 0 for room in rooms):
        raise ModelError("its input is smaller than its kernel")
    shape = (batch, channels, *(room // attributes.get("stride", 1) + 1 for room in rooms))
    y, mean = (x.dtype, shape), (x.dtype, (batch, channels, 1, 1))
    return [y, mean] if attributes.get("mean") else [y]


SPECS = (
    Spec(
        DEPTHWISE_CONV,
        [
            Port("x"),
            Port("weight", Role.FLOAT32),
            Port("bias", Role.FLOAT32),
            optional("norm", Role.FLOAT32),
        ],
        [Port("y"), Port("mean", presence=Presence.OPTIONAL)],
        _outputs,
        {
            "pads": Integers((0, 0, 0, 0), most=MOST_PAD),
            "stride": Integer(1, least=1, most=2),
            "epsilon": Number(1e-5),
            "inner_activation": Choice(
                ("none", "relu", "relu6", "silu", "hard_swish", "gelu", "gelu_tanh")
            ),
            "gate": FLAG,
            "mean": FLAG,
        },
    ),
)
