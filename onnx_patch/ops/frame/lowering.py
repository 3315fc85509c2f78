"""A frame in standard nodes. As in the plugin, positions and levels are whole numbers."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from onnx_patch.graph.expressions import Expression
from onnx_patch.graph.ir import FLOAT32, FLOAT64, INT32, INT64
from onnx_patch.ops.frame.spec import FRAME
from onnx_patch.plugin.lowering import Lowering, PluginCall

_COLOUR_ONE, _LINEAR_ONE, _PILLOW_ONE = 1 << 14, 1 << 11, 1 << 22
_BRIGHTNESS = (4899, 9617, 1868)
# The shares of red and of blue in Y.
_MATRICES = {"bt601": (0.299, 0.114), "bt709": (0.2126, 0.0722)}


@dataclass(frozen=True)
class _Axis:
    """The first three are int64 scalars."""

    lead: Expression
    resized: Expression
    source: Expression
    size: int

    def pixels(self) -> Expression:
        """Which resized pixel each of the picture's is. Padding repeats the nearest."""
        return (self.lead.constant(np.arange(self.size)) - self.lead).clamp(0, self.resized - 1)

    def shown(self) -> Expression:
        return (self.pixels() + self.lead).op("Equal", self.lead.constant(np.arange(self.size)))

    def centers(self) -> Expression:
        """In the frame's pixels, times twice `resized`."""
        return (self.pixels() * 2 + 1) * self.source


def _nearest(a: Expression, b: Expression) -> Expression:
    """a / b, rounded half to even."""
    up, down = ((a * 2 + b - less) / (b * 2) for less in (0, 1))
    return up - (up - down) * (up - up / 2 * 2)


def _fit_axis(call: PluginCall, axis: int, source: Expression, other: Expression) -> _Axis:
    sizes = call.get("size")
    size = source.ints(sizes[axis])
    if call.get("fit") == "stretch":
        return _Axis(source.ints(0), size, source, sizes[axis])
    if call.get("fit") == "letterbox":
        resized = _nearest(source * sizes[1 - axis], other).clamp(1, size)
        return _Axis((size - resized) / 2, resized, source, sizes[axis])
    cover = list(map(max, call.get("cover"), sizes))
    resized = (source * cover[1 - axis] / other).op("Max", cover[axis])
    return _Axis(0 - _nearest(resized - size, size.ints(2)), resized, source, sizes[axis])


def _from_nv12(call: PluginCall, frame: Expression, height: Expression) -> Expression:
    rows, columns = (height.ints(0).op("Range", end, 1) for end in (height, frame.extent(2)))
    chroma = frame.op("Gather", rows / 2 + height, axis=1)
    u, v = (chroma.op("Gather", columns / 2 * 2 + k, axis=2).unsqueeze(1) - 128 for k in (0, 1))
    black, luma, scale = (0, 1, 2) if call.get("range") == "full" else (16, 255 / 219, 510 / 224)
    y = (frame.op("Gather", rows, axis=1).unsqueeze(1) - black).op("Max", 0)
    red, blue = _MATRICES[call.get("matrix")]
    green = 1 - red - blue

    def weights(*shares: float) -> Expression:
        return y.constant(np.rint(np.reshape(shares, (1, 3, 1, 1)) * scale * _COLOUR_ONE))

    colours = y * round(luma * _COLOUR_ONE) + u * weights(0, (blue - 1) * blue / green, 1 - blue)
    colours += v * weights(1 - red, (red - 1) * red / green, 0)
    return ((colours + _COLOUR_ONE // 2) / _COLOUR_ONE).clamp(0, 255)


def _linear(colours: Expression, y: _Axis, x: _Axis) -> Expression:
    """With the bits that OpenCV drops."""

    def taps(values: Expression, axis: _Axis, along: int) -> list[tuple[Expression, Expression]]:
        position, step = (axis.centers() - axis.resized).op("Max", 0), axis.resized * 2
        low = position / step
        weight = (((position - low * step) * _LINEAR_ONE + axis.resized) / step).cast(INT32)
        weight = weight.reshape(1, 1, *((-1, 1) if along == 2 else (1, -1)))
        pairs = ((low, _LINEAR_ONE - weight), ((low + 1).op("Min", axis.source - 1), weight))
        return [(values.op("Gather", index, axis=along), share) for index, share in pairs]

    left, right = (values * share for values, share in taps(colours, x, 3))
    top, bottom = (values * share / (1 << 16) for values, share in taps((left + right) / 16, y, 2))
    return (top + bottom + 2) / 4


def _pillow(call: PluginCall, colours: Expression, y: _Axis, x: _Axis) -> Expression:
    # Only float64 holds Pillow's sums exactly, and TensorRT has none.
    real = FLOAT32 if call.for_tensorrt else FLOAT64
    one = 1 if call.for_tensorrt else _PILLOW_ONE

    def matrix(axis: _Axis, summed: int) -> Expression:
        """With the frame's pixels on the axis `summed`."""
        pixels = axis.source.ints(0).op("Range", axis.source, 1).unsqueeze(1 - summed)
        offsets = (pixels * 2 + 1) * axis.resized - axis.centers().unsqueeze(summed)
        t = offsets.cast(real).op("Abs") / (axis.source.op("Max", axis.resized) * 2).cast(real)
        if call.get("filter") == "pil-bilinear":
            weights = (1 - t).op("Max", 0)
        else:
            t = t.op("Min", 2)
            outer = ((2.5 - t * 0.5) * t - 4) * t + 2
            weights = ((t * 1.5 - 2.5) * t * t + 1).only_where(t < 1, outer)
        weights /= weights.sum(summed, keep=True)
        return weights if call.for_tensorrt else (weights * one + 0.5).floor()

    def rounded(sums: Expression) -> Expression:
        return ((sums + one / 2) / one).floor().clamp(0, 255)

    # ONNX Runtime 1.23 fuses a Transpose or a scale into a MatMul, and then has no float64 kernel.
    values = rounded(matrix(y, 1) @ rounded(colours.cast(real) @ matrix(x, 0)))
    return values.cast(INT32)


def frame(call: PluginCall) -> list[Expression]:
    order = call.get("order")
    levels, given = call.inputs(4, 3 if order == "nv12" else 4)
    channels = 1 if levels.tensor.shape[1] == 1 else 3
    height = given.extent(1) / 3 * 2 if order == "nv12" else given.extent(1)
    width = given.extent(2)
    y, x = _fit_axis(call, 0, height, width), _fit_axis(call, 1, width, height)

    colours = given.cast(INT32)
    colours = (
        _from_nv12(call, colours, height) if order == "nv12" else colours.transpose(0, 3, 1, 2)
    )
    if channels == 1 and order != "gray":
        shares = np.reshape(_BRIGHTNESS[:: -1 if order == "bgr" else 1], (1, 3, 1, 1))
        weighted = (colours * colours.constant(shares)).sum(1, keep=True)
        colours = (weighted + _COLOUR_ONE // 2) / _COLOUR_ONE
    linear = call.get("filter") == "linear"
    colours = _linear(colours, y, x) if linear else _pillow(call, colours, y, x)
    if channels == 3 and order != "gray" and (order == "bgr") != bool(call.get("bgr")):
        colours = colours.pick([2, 1, 0], 1)
    if call.get("fit") == "letterbox":
        shown = y.shown().reshape(1, 1, -1, 1) & x.shown().reshape(1, 1, 1, -1)
        colours = colours.only_where(shown, call.get("fill"))
    starts = colours.constant(256 * np.arange(channels).reshape(1, -1, 1, 1))
    picture = levels.reshape(-1).op("Gather", (colours + starts).cast(INT64), axis=0)
    placement = y.lead.vector(
        [x.lead, y.lead, x.resized, y.resized, x.source, y.source, x.size, y.size]
    )
    return [picture, placement.cast(FLOAT32).reshape(4, 2)]


# Before 12, Max and Min take no integers.
LOWERINGS = {FRAME: Lowering(frame, opset=12)}
