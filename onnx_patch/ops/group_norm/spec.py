"""y = activation(addend + inner_activation(normalised x * scale + bias)), by groups of channels."""

from __future__ import annotations

from onnx_patch.errors import ModelError
from onnx_patch.plugin import checks
from onnx_patch.plugin.checks import Output
from onnx_patch.plugin.form import Plugin
from onnx_patch.plugin.spec import (
    ACTIVATION,
    FLAG,
    Choice,
    Integer,
    Number,
    Port,
    Role,
    Spec,
    optional,
)

GROUP_NORM = "GraftGroupNorm"
EPSILON = 1e-5


def _outputs(plugin: Plugin) -> list[Output]:
    x, scale, bias = plugin.inputs
    dtype = checks.common_type([x, *plugin.optional.values()])
    if plugin.attributes.get("per_pixel") and plugin.attributes.get("groups", 1) != 1:
        raise ModelError("per_pixel takes one group")
    if x.shape is None:
        return [(dtype, None)]
    if len(x.shape) < 2:
        raise ModelError(f"its input has shape {list(x.shape)}, and no channels")
    channels, groups = x.shape[1], plugin.attributes.get("groups", 1)
    if isinstance(channels, int) and channels % groups:
        raise ModelError(f"its {channels} channels do not divide into {groups} groups")
    checks.expect_shape(scale, (channels,), "the scale")
    checks.expect_shape(bias, (channels,), "the bias")
    for addend in plugin.optional.values():
        checks.expect_shape(addend, tuple(x.shape), "the addend")
    return [(dtype, tuple(x.shape))]


SPECS = (
    Spec(
        GROUP_NORM,
        [Port("x"), Port("scale", Role.FLOAT32), Port("bias", Role.FLOAT32), optional("addend")],
        [Port("y")],
        _outputs,
        {
            "groups": Integer(1, least=1),
            "per_pixel": FLAG,
            "epsilon": Number(EPSILON),
            "inner_activation": Choice(("none", "relu", "silu")),
            **ACTIVATION,
        },
    ),
)
