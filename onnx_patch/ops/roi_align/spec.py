"""y[r, c, i, j] = the mean, or the largest, of bilinear samples of x in bin (i, j) of box r."""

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
    Numbers,
    Port,
    Role,
    Spec,
    repeated,
)

ROI_ALIGN = "GraftRoiAlign"
MAX_LEVELS = 8
_OUTPUT_SIZE = Integers((1, 1), least=1, most=1 << 22)


def scales_of(plugin: Plugin) -> list[float]:
    """One for each map."""
    scales = plugin.attributes.get("scales") or [1.0]
    return checks.numbers(scales, "scales", len(plugin.inputs) - 1)


def _outputs(plugin: Plugin) -> list[Output]:
    x, rois, *others = plugin.inputs
    batch, channels, *_ = checks.shape_of(x, 4, "the map")
    for level in others:
        extents = checks.shape_of(level, 4, "each map")[2:]
        checks.expect_shape(level, (batch, channels, *extents), "a map")
    count, _ = checks.shape_of(rois, 2, "the boxes")
    more = sum(bool(plugin.attributes.get(name)) for name in ("rotated", "given_levels"))
    checks.expect_shape(rois, (count, 5 + more), "the boxes")
    scales_of(plugin)
    if checks.number(plugin.attributes, "finest_scale", 1) <= 0:
        raise ModelError("finest_scale must be positive")
    size = checks.integers(plugin.attributes, "output_size", _OUTPUT_SIZE.default, 1)
    return [(checks.common_type([x, *others]), (count, channels, *size))]


SPECS = (
    Spec(
        ROI_ALIGN,
        [Port("x"), Port("rois", Role.POSITION), *repeated("x", MAX_LEVELS)[1:]],
        [Port("y")],
        _outputs,
        {
            "output_size": _OUTPUT_SIZE,
            "scales": Numbers(),
            "mode": Choice(("avg", "max", "max_corner")),
            "sampling_ratio": Integer(0, most=64),
            "aligned": FLAG,
            "min_size": Number(-1.0),
            "rotated": FLAG,
            "clockwise": FLAG,
            "given_levels": FLAG,
            "finest_scale": Number(56.0),
            "box_scale": Number(0.0),
        },
    ),
)
