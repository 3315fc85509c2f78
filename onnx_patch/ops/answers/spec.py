"""Each takes the `placement` that GraftFrame gives, and undoes it."""

from __future__ import annotations

from onnx_patch.graph.dims import Shape
from onnx_patch.graph.ir import INT32
from onnx_patch.plugin import checks
from onnx_patch.plugin.checks import Output
from onnx_patch.plugin.form import Input, Plugin
from onnx_patch.plugin.spec import Choice, Integer, Port, Role, Spec

POINTS, MASKS = "GraftFramePoints", "GraftFrameMasks"
MAP, LABELS = "GraftFrameMap", "GraftFrameLabels"
WORD_BITS = 32

_POINT_WIDTH = Integer(3, 2, 3)
_INDICES, _PLACEMENT = Port("indices", Role.INT32), Port("placement", Role.FLOAT32)
_SIZE = Port("size", Role.SHAPE_ONLY)


def _points(plugin: Plugin) -> list[Output]:
    values, indices, placement = plugin.inputs
    checks.expect_shape(placement, (4, 2), "the placement")
    batch, places = checks.shape_of(indices, 2, "the indices")
    if (kind := plugin.attributes.get("kind")) != "keypoints":
        shape = (batch, places, 5 if kind == "rotated" else 4)
        checks.expect_shape(values, shape, "the boxes")
        return [(values.dtype, shape)]
    width = plugin.attributes.get("point_width", _POINT_WIDTH.default)
    _, channels, count = checks.shape_of(values, 3, "the key points")
    checks.expect_shape(values, (batch, channels // width * width, count), "the key points")
    return [(values.dtype, (batch, places, channels // width, width))]


def _enlarged(values: Input, placement: Input, size: Input) -> Shape:
    checks.expect_shape(placement, (4, 2), "the placement")
    return (*checks.shape_of(values, 4, "the map")[:2], *checks.shape_of(size, 3, "the size")[1:])


def _masks(plugin: Plugin) -> list[Output]:
    prototypes, coefficients, boxes, indices, placement, size = plugin.inputs
    batch, channels, height, width = _enlarged(prototypes, placement, size)
    checks.common_type([prototypes, coefficients])
    count = checks.shape_of(coefficients, 3, "the coefficients")[2]
    checks.expect_shape(coefficients, (batch, channels, count), "the coefficients")
    places = checks.shape_of(indices, 2, "the indices")[1]
    checks.expect_shape(boxes, (batch, places, 4), "the boxes")
    return [(INT32, (batch, places, height, (width + WORD_BITS - 1) // WORD_BITS))]


def _map(plugin: Plugin) -> list[Output]:
    return [(plugin.inputs[0].dtype, _enlarged(*plugin.inputs))]


def _labels(plugin: Plugin) -> list[Output]:
    batch, _, height, width = _enlarged(*plugin.inputs)
    return [(INT32, (batch, height, width))]


SPECS = (
    Spec(
        POINTS,
        [Port("values", Role.POSITION), _INDICES, _PLACEMENT],
        [Port("mapped", Role.POSITION)],
        _points,
        {"kind": Choice(("corners", "rotated", "keypoints")), "point_width": _POINT_WIDTH},
    ),
    Spec(
        MASKS,
        [
            Port("prototypes"),
            Port("coefficients"),
            Port("boxes", Role.FLOAT32),
            _INDICES,
            _PLACEMENT,
            _SIZE,
        ],
        [Port("masks", Role.INT32)],
        _masks,
    ),
    Spec(MAP, [Port("map"), _PLACEMENT, _SIZE], [Port("enlarged")], _map),
    Spec(LABELS, [Port("scores"), _PLACEMENT, _SIZE], [Port("labels", Role.INT32)], _labels),
)
