"""Every box pooled from every level, by RoiAlign or GridSample, and then its own level chosen."""

from __future__ import annotations

import numpy as np

from onnx_patch.errors import ModelError
from onnx_patch.graph.expressions import Expression, concat
from onnx_patch.graph.ir import FLOAT32, INT64
from onnx_patch.ops.roi_align.spec import ROI_ALIGN, scales_of
from onnx_patch.plugin.form import Plugin
from onnx_patch.plugin.lowering import Lowering, PluginCall

# GridSample and RoiAlign's half_pixel both came with this opset.
_OPSET = 16


def _is_standard(plugin: Plugin) -> bool:
    return not plugin.attributes.get("rotated") and plugin.attributes.get("mode") != "max"


def _by_roi_align(
    call: PluginCall, x: Expression, images: Expression, first: Expression, last: Expression
) -> Expression:
    if call.get("min_size") >= 0:
        last = last.op("Max", first + call.get("min_size"))
    height, width = call.get("output_size")
    attributes = {
        "output_height": height,
        "output_width": width,
        "sampling_ratio": call.get("sampling_ratio"),
        "mode": "avg" if call.get("mode") == "avg" else "max",
    }
    if call.graph.opset >= _OPSET:
        mode = "half_pixel" if call.get("aligned") else "output_half_pixel"
        attributes["coordinate_transformation_mode"] = mode
    return x.op("RoiAlign", concat([first, last], 1), images.cast(INT64), **attributes)


def _by_grid_sample(
    call: PluginCall,
    x: Expression,
    images: Expression,
    center: Expression,
    size: Expression,
    angle: Expression,
) -> Expression:
    """The images are stacked into one, so that each box reads its own."""
    if not (ratio := call.get("sampling_ratio")) or call.get("mode") == "max_corner":
        raise ModelError(
            "rotated boxes and mode 'max' have a standard form only with a sampling_ratio"
        )
    least = call.get("min_size") if call.get("aligned") else max(call.get("min_size"), 1)
    if least >= 0:
        given, size = size, size.op("Max", least)
        # An upright box grows from its first corner.
        center = center if call.get("rotated") else center + (size - given) / 2
    center = center - 0.5 * call.get("aligned")
    rows, columns = (side * ratio for side in call.get("output_size"))
    down, across = (x.constant((np.arange(n) + 0.5) / n - 0.5) for n in (rows, columns))
    cx, cy, w, h = (pair.pick(i, 1).unsqueeze(1, 2) for pair in (center, size) for i in (0, 1))
    cos, sin = (angle.op(op).unsqueeze(1, 2) for op in ("Cos", "Sin"))
    u, v = w * across, h * down.unsqueeze(1)
    at_x, at_y = cx + u * cos + v * sin, cy - u * sin + v * cos

    batch, height, width = (x.extent(axis).cast(FLOAT32) for axis in (0, 2, 3))
    inside = _between(at_x, -1, width) & _between(at_y, -1, height)
    at_y = at_y.clamp(0, height - 1) + images.unsqueeze(1, 2) * height
    pairs = ((at_x, width), (at_y, batch * height))
    grid = concat([((at * 2 + 1) / extent - 1).unsqueeze(3) for at, extent in pairs], 3)
    stacked = x.transpose(1, 0, 2, 3).reshape(1, x.extent(1), -1, x.extent(3))
    samples = stacked.op("GridSample", grid.reshape(1, -1, columns, 2), padding_mode="border")
    samples = (
        samples.reshape(x.extent(1), -1, rows, columns).only_where(inside).transpose(1, 0, 2, 3)
    )
    pooling = "AveragePool" if call.get("mode") == "avg" else "MaxPool"
    return samples.op(pooling, kernel_shape=[ratio] * 2, strides=[ratio] * 2)


def _between(value: Expression, low: float, high: Expression) -> Expression:
    return value.clamp(low, high).op("Equal", value)


def roi_align(call: PluginCall) -> list[Expression]:
    first_map, rois, *others = call.inputs(4, 2, *[4] * (len(call.plugin.inputs) - 2))
    rois, rotated = rois.cast(FLOAT32), call.get("rotated")
    numbers, a, b = rois.pick(0, 1), rois.pick([1, 2], 1), rois.pick([3, 4], 1)
    images = numbers.floor().clamp(0, first_map.extent(0).cast(FLOAT32) - 1)
    center, size = (a, b) if rotated else ((a + b) / 2, b - a)
    ratio = (size.pick(0, 1) * size.pick(1, 1)).op("Sqrt") / call.get("finest_scale") + 1e-6
    if (growth := call.get("box_scale")) > 0:
        size = size * growth if rotated else (size + 1) * growth - 1
        a, b = center - size / 2, center + size / 2
    angle = rois.pick(5, 1) * (-1 if call.get("clockwise") else 1) if rotated else images * 0

    given = rois.pick(5 + rotated, 1).floor() if call.get("given_levels") else None
    y = None
    for level, (x, scale) in enumerate(
        zip([first_map, *others], scales_of(call.plugin), strict=True)
    ):
        if _is_standard(call.plugin):
            pooled = _by_roi_align(call, x.cast(FLOAT32), images, a * scale, b * scale)
        else:
            pooled = _by_grid_sample(
                call, x.cast(FLOAT32), images, center * scale, size * scale, angle
            )
        reaches = ratio > float(np.nextafter(np.float32(2**level), np.float32(0)))
        reaches = reaches if given is None else given > level - 0.5
        y = pooled if y is None else pooled.only_where(reaches.unsqueeze(1, 2, 3), y)
    assert y is not None
    exists = images.op("Equal", numbers.floor())
    if given is not None:
        exists &= given.clamp(0, len(others)).op("Equal", given)
    return [y.only_where(exists.unsqueeze(1, 2, 3)).cast(first_map.dtype)]


def _opset(plugin: Plugin) -> int:
    return 11 if _is_standard(plugin) and not plugin.attributes.get("aligned") else _OPSET


LOWERINGS = {ROI_ALIGN: Lowering(roi_align, _opset, left_to_tensorrt=("RoiAlign",))}
