"""picture = levels[frame, resized and then padded or cropped], and where the frame came to lie."""

from __future__ import annotations

from onnx_patch.errors import ModelError
from onnx_patch.graph.ir import FLOAT32
from onnx_patch.plugin import checks
from onnx_patch.plugin.checks import Output
from onnx_patch.plugin.form import Plugin
from onnx_patch.plugin.spec import FLAG, Choice, Integer, Integers, Port, Role, Spec, Text

FRAME = "GraftFrame"
MAX_SIDE = 16384
CHOICES = {
    "order": Choice(("rgb", "bgr", "gray", "nv12")),
    "fit": Choice(("stretch", "letterbox", "crop")),
    "filter": Choice(("linear", "pil-bilinear", "pil-bicubic")),
    "matrix": Choice(("bt601", "bt709")),
    "range": Choice(("limited", "full")),
}
FILL = Integer(114, most=255)
LEAD, RESIZED, SOURCE, SIZE = range(4)
"""The rows of a placement, whose columns are x and y. The frame's SOURCE pixels became RESIZED, and
the first of those lies at LEAD among the picture's SIZE."""
_SIDES = Integers((1, 1), 1, MAX_SIDE)


def _outputs(plugin: Plugin) -> list[Output]:
    levels, frame = plugin.inputs
    channels = checks.shape_of(levels, 4, "the levels")[1]
    checks.expect_shape(levels, (1, 1 if channels == 1 else 3, 1, 256), "the levels")
    order = plugin.attributes.get("order")
    batch, rows, width, *_ = checks.shape_of(frame, 3 if order == "nv12" else 4, "the frame")
    if order != "nv12":
        checks.expect_shape(frame, (batch, rows, width, 1 if order == "gray" else 3), "the frame")
    elif any(isinstance(side, int) and side % step for side, step in ((rows, 3), (width, 2))):
        raise ModelError(f"an NV12 frame has even sides, which {rows} rows of {width} are not")
    size = checks.integers(plugin.attributes, "size", _SIDES.default, 1)
    return [(levels.dtype, (batch, channels, *size)), (FLOAT32, (4, 2))]


SPECS = (
    Spec(
        FRAME,
        [Port("levels"), Port("frame", Role.BYTES)],
        [Port("picture"), Port("placement", Role.FLOAT32)],
        _outputs,
        {**CHOICES, "size": _SIDES, "cover": _SIDES, "fill": FILL, "bgr": FLAG, "job": Text()},
    ),
)
