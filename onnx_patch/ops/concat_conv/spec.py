"""y = activation(scale * (a 3x3 convolution of the maps, joined by their channels) + addend)"""

from __future__ import annotations

from onnx_patch.plugin import checks
from onnx_patch.plugin.checks import Output
from onnx_patch.plugin.form import Plugin
from onnx_patch.plugin.spec import ACTIVATION, Number, Port, Role, Spec, optional, repeated

CONCAT_CONV = "GraftConcatConv"
MOST_MAPS = 7
_FIRST, *_OTHERS = repeated("x", MOST_MAPS)


def _outputs(plugin: Plugin) -> list[Output]:
    first, weight, bias, *others = plugin.inputs
    batch, channels, *extents = checks.shape_of(first, 4, "the first map")
    for x in others:
        own = checks.shape_of(x, 4, "each map")[1]
        checks.expect_shape(x, (batch, own, *extents), "a map")
        channels += own
    filters = checks.shape_of(weight, 4, "the weight")[2]
    checks.expect_shape(weight, (3, 3, filters, channels), "the weight")
    checks.expect_shape(bias, (filters,), "the bias")
    shape, addends = (batch, filters, *extents), plugin.optional.values()
    for addend in addends:
        checks.expect_shape(addend, shape, "the addend")
    return [(checks.common_type([first, weight, *others, *addends]), shape)]


SPECS = (
    Spec(
        CONCAT_CONV,
        [_FIRST, Port("weight"), Port("bias", Role.FLOAT32), *_OTHERS, optional("addend")],
        [Port("y")],
        _outputs,
        {"scale": Number(1.0), **ACTIVATION},
    ),
)
