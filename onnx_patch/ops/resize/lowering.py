"""The resize plugins as a Resize node where the host has a right one, and as gathers elsewhere."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from onnx_patch.graph.dims import is_static
from onnx_patch.graph.expressions import Expression, concat, one_hot
from onnx_patch.graph.ir import FLOAT32, FLOAT64, INT32, INT64, Node
from onnx_patch.ops.resize.faults import has_disputed_extent, has_fractional_extent, suits_tensorrt
from onnx_patch.ops.resize.scales import scaled_extent, simplest_fraction
from onnx_patch.ops.resize.spec import FILTER_SETTINGS, RESIZE, changed_axes, resized_shape
from onnx_patch.plugin.form import Plugin
from onnx_patch.plugin.lowering import Lowering, PluginCall

# Like the plugin, ONNX Runtime takes a fraction this close to a half for a tie.
_ROUNDS_UP_PAST = {"round_prefer_floor": 0.5 + 1e-6, "round_prefer_ceil": 0.5 - 1e-6, "ceil": 0.0}
# By mode and rank, the sets of axes that ONNX Runtime interpolates.
_ONNXRUNTIME_AXES = {
    ("linear", 2): [{0, 1}],
    ("linear", 3): [{0, 1, 2}],
    ("linear", 4): [{2, 3}, {1, 2}],
    ("linear", 5): [{2, 3, 4}],
    ("cubic", 2): [{0, 1}],
    ("cubic", 4): [{2, 3}],
}


def _onnxruntime_has(plugin: Plugin) -> bool:
    mode, shape = plugin.attributes.get("mode", "nearest"), plugin.inputs[0].shape
    if shape is None:
        return True
    # ONNX's inference multiplies in float64, and the runtime refuses the shape that it gives.
    if has_disputed_extent(plugin) or _crops_without_scaling(plugin):
        return False
    if mode == "nearest":
        return True
    axes = set(changed_axes(plugin))
    return any(axes <= allowed for allowed in _ONNXRUNTIME_AXES.get((mode, len(shape)), ()))


def _crops_without_scaling(plugin: Plugin) -> bool:
    """ONNX Runtime ignores the region on an axis that keeps its extent."""
    if "roi" not in plugin.attributes and "roi" not in plugin.optional:
        return False
    before, after = plugin.inputs[0].shape or (), resized_shape(plugin) or ()
    return any(before[axis] == after[axis] for axis in plugin.attributes["axes"])


def resize(call: PluginCall) -> list[Expression]:
    (x,), addend = call.inputs(), call.optional("addend")
    if addend is not None:
        call.graph.assume_rank(addend.tensor, x.rank)
    if has_disputed_extent(call.plugin) and not has_fractional_extent(call.plugin):
        shape = resized_shape(call.plugin) or ()
        sizes = [shape[axis] for axis in call.get("axes")]
        if is_static(sizes):
            by_sizes = call.plugin.updated(attributes={"sizes": sizes, "scales": None})
            call = replace(call, plugin=by_sizes)
    y = _resize_node(call, x) if _has_node(call) else _resize_by_gathers(call, x)
    return [y if addend is None else y + addend]


def resize_argmax(call: PluginCall) -> list[Expression]:
    (scores,) = resize(call)
    last = {"select_last_index": 1} if call.get("select_last_index") else {}
    return [scores.op("ArgMax", axis=1, keepdims=call.get("keepdims"), **last).cast(INT32)]


def resize_concat(call: PluginCall) -> list[Expression]:
    inputs = call.inputs(*[4] * len(call.plugin.inputs))
    extents = _requested(call, inputs[0], 2) or [inputs[0].extent(2), inputs[0].extent(3)]
    size = inputs[0].vector([0, *extents])
    wanted = tuple(call.graph.integers(size.tensor) or ())[1:]
    single = call.plugin.updated(op="GraftResize", attributes={"axes": [2, 3], "sizes": None})
    single = single.updated(optional={"size": size.op("ConstantOfShape").tensor})
    parts = [
        x
        if x.tensor.shape[2:] == wanted
        else resize(replace(call, plugin=single.updated(inputs=[x.tensor])))[0]
        for x in inputs
    ]
    return [concat(parts, 1)]


def resize_grad(call: PluginCall) -> list[Expression]:
    grad, x = call.inputs()
    call.graph.assume_rank(grad.tensor, x.rank)
    extents = [grad.extent(axis) for axis in call.get("axes")]
    result = grad
    for axis in _axes(call, x, extents, _given_scales(call, x)):
        indices, weights, inside = _taps(call, axis)
        matrix = one_hot(indices, x.extent(axis.index))
        matrix = (matrix if weights is None else matrix * weights.unsqueeze(2)).sum(1)
        if inside is not None:
            matrix = matrix.only_where(inside.unsqueeze(1))
        result = result.along(axis.index, matrix)
    return [result]


def _has_node(call: PluginCall) -> bool:
    plugin, shape = call.plugin, call.plugin.inputs[0].shape
    if "scales" in plugin.optional or shape is None:
        return False
    if scales := call.get("scales"):
        wanted = resized_shape(plugin) or ()
        pairs = zip(call.get("axes"), scales, strict=True)
        if any(scaled_extent(shape[axis], scale) != wanted[axis] for axis, scale in pairs):
            return False
    if call.for_tensorrt:
        return call.is_in_main and suits_tensorrt(plugin)
    return _onnxruntime_has(plugin) and suits_tensorrt(plugin.updated(attributes={"scales": None}))


def _resize_node(call: PluginCall, x: Expression) -> Expression:
    attributes = {
        name: call.get(name) for name in FILTER_SETTINGS if name in call.plugin.attributes
    }
    axes = call.get("axes")
    if call.get("scales"):
        given = dict(zip(axes, call.get("scales"), strict=True))
        scales = x.constant([given.get(axis, 1) for axis in range(x.rank)], FLOAT32)
        return x.op("Resize", _unused(x), scales, **attributes)
    changed = dict(zip(axes, _output_extents(call, x)[0], strict=True))
    sizes = x.vector([changed.get(axis) or x.extent(axis) for axis in range(x.rank)])
    return resize_to(x, sizes, **attributes)


def resize_to(x: Expression, sizes: Expression, **attributes: object) -> Expression:
    unused = _unused(x)
    return x.op("Resize", unused, unused, sizes, **attributes)


def _unused(x: Expression) -> Expression | None:
    """Before opset 13 an unused input of a Resize is an empty tensor."""
    return x.constant([], FLOAT32) if x.graph.opset < 13 else None


def _requested(call: PluginCall, x: Expression, count: int) -> list[Expression] | None:
    return call.carried("size", count) or [x.ints(size) for size in call.get("sizes") or ()] or None


def _given_scales(call: PluginCall, x: Expression) -> list[Expression] | None:
    scales = call.optional("scales")
    if scales is None and call.get("scales"):
        scales = x.constant(call.get("scales"), FLOAT32)
    return None if scales is None else [scales.pick(i) for i in range(len(call.get("axes")))]


def _output_extents(
    call: PluginCall, x: Expression
) -> tuple[list[Expression], list[Expression] | None]:
    """The output's extent on each axis, and the scales unless they are output over input."""
    axes, scales = call.get("axes"), _given_scales(call, x)
    extents = _requested(call, x, len(axes))
    policy = call.get("keep_aspect_ratio_policy")
    if extents is not None and policy != "stretch":
        before = [x.extent(axis).cast(FLOAT32) for axis in axes]
        first, *others = (b.cast(FLOAT32) / a for a, b in zip(before, extents, strict=True))
        scale = first.op("Min" if policy == "not_larger" else "Max", *others) if others else first
        return [(a * scale + 0.5).floor().cast(INT64) for a in before], [scale] * len(axes)
    if extents is None and (addend := call.optional("addend")) is not None:
        extents = [addend.extent(axis) for axis in axes]
    if extents is None:
        pairs = zip(axes, map(simplest_fraction, call.get("scales")), strict=True)
        extents = [x.extent(axis) * f.numerator / f.denominator for axis, f in pairs]
    return extents, scales


@dataclass(frozen=True)
class _Axis:
    """One resized axis. All is float32, and the scale is `numerator / denominator`."""

    index: int
    before: Expression
    after: Expression
    outputs: Expression
    numerator: Expression
    denominator: Expression
    roi: tuple[Expression, Expression]


def _axes(
    call: PluginCall, x: Expression, extents: list[Expression], scales: list[Expression] | None
) -> list[_Axis]:
    count = len(extents)
    roi = call.optional("roi") or x.constant(call.get("roi") or [0] * count + [1] * count, FLOAT32)
    axes = []
    for i, index in enumerate(call.get("axes")):
        before, after = x.extent(index).cast(FLOAT32), extents[i].cast(FLOAT32)
        scale = (scales[i], before.constant(1)) if scales else (after, before)
        bounds = (roi.pick(i), roi.pick(count + i))
        axes.append(_Axis(index, before, after, extents[i].count_up(), *scale, bounds))
    return axes


def _coordinates(mode: str, axis: _Axis) -> Expression:
    def unscale(positions: Expression) -> Expression:
        return positions * axis.denominator / axis.numerator

    last, steps = axis.before - 1, (axis.after - 1).op("Max", 1)
    if mode == "align_corners":
        return axis.outputs * last / steps
    if mode == "tf_crop_and_resize":
        start, end = axis.roi
        spread = axis.outputs * (end - start) * last / steps + start * last
        return spread.only_where(axis.after > 1, (start + end) * last * 0.5)
    if mode == "asymmetric":
        return unscale(axis.outputs)
    if mode == "half_pixel_symmetric":
        # Rounding decides a tie, so these are ONNX Runtime's steps, in its types.
        scale = axis.numerator / axis.denominator
        offset = axis.before / 2 * (1 - axis.after / (scale * axis.before))
        centres = (axis.outputs + 0.5).cast(FLOAT64) / scale.cast(FLOAT64)
        return (offset.cast(FLOAT64) + centres - 0.5).cast(FLOAT32)
    centres = unscale(axis.outputs + 0.5)
    if mode == "tf_half_pixel_for_nn":
        return axis.outputs.only_where(axis.numerator.op("Equal", axis.denominator), centres)
    return (
        (centres - 0.5).only_where(axis.after > 1) if mode.startswith("pytorch") else centres - 0.5
    )


def cubic_weight(distance: Expression, a: float) -> Expression:
    """Keys' cubic convolution kernel, for distances that are not negative."""
    near = (distance * (a + 2) - (a + 3)) * distance * distance + 1
    far = (((distance - 5) * distance + 8) * distance - 4) * a
    return near.only_where(distance < 1, far.only_where(distance < 2))


def _taps(call: PluginCall, axis: _Axis) -> tuple[Expression, Expression | None, Expression | None]:
    """Source indices and weights, shaped [output, tap], and which outputs lie in the input."""
    settings = RESIZE.defaults | dict(call.plugin.attributes)
    mode, last = settings["mode"], axis.before - 1
    positions = _coordinates(settings["coordinate_transformation_mode"], axis)
    inside = None
    if settings["coordinate_transformation_mode"] == "tf_crop_and_resize":
        inside = (positions < 0).op("Or", positions > last).op("Not")
    positions = positions.unsqueeze(1)
    if mode == "nearest":
        below = positions.floor()
        if (threshold := _ROUNDS_UP_PAST.get(settings["nearest_mode"])) is not None:
            below = below + (positions - below > threshold).cast(FLOAT32)
        return below.clamp(0, last), None, inside

    stretch = last.constant(1)
    if settings["antialias"]:
        stretch = (axis.denominator / axis.numerator).op("Max", 1)
    reach = (stretch * (1 if mode == "linear" else 2)).op("Ceil")
    indices = positions.floor() + ((reach * 2).cast(INT64).count_up() - reach + 1)
    distance = (indices - positions).op("Abs") / stretch
    if mode == "linear":
        weights = (1 - distance).op("Max", 0)
    else:
        weights = cubic_weight(distance, settings["cubic_coeff_a"])
    if settings["exclude_outside"]:
        weights = weights.only_where((indices > -1) & (indices < axis.before))
    if settings["exclude_outside"] or settings["antialias"]:
        weights = weights / weights.sum(1, keep=True)
    return indices.clamp(0, last), weights, inside


def _resize_by_gathers(call: PluginCall, x: Expression) -> Expression:
    nearest = call.get("mode") == "nearest"
    y = x if nearest or x.dtype == FLOAT64 else x.cast(FLOAT32)
    masks = []
    for axis in _axes(call, x, *_output_extents(call, x)):
        indices, weights, inside = _taps(call, axis)
        trailing = [1] * (x.rank - axis.index - 1)
        if weights is None:
            y = y.op("Gather", indices.cast(INT64).reshape(-1), axis=axis.index)
        else:
            weights = weights.cast(y.dtype).reshape(0, 0, *trailing)
            y = (y.op("Gather", indices.cast(INT64), axis=axis.index) * weights).sum(axis.index + 1)
        masks += [] if inside is None else [inside.reshape(-1, *trailing)]
    for mask in masks:
        y = y.only_where(mask, call.get("extrapolation_value"))
    if not nearest and x.dtype.kind in "iu":
        # ONNX Runtime rounds an antialiased result, and truncates any other.
        y = y.op("Round") if call.get("antialias") else y
        if x.dtype.itemsize < INT32.itemsize:
            y = y.clamp(np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)
    return y.cast(x.dtype)


def _onnxruntime_lacks(node: Node, plugin: Plugin) -> bool:
    # It keeps the aspect ratio on no axis that is counted from the end.
    from_end = any(axis < 0 for axis in node.attrs.get("axes", ()))
    keeps_ratio = "keep_aspect_ratio_policy" in plugin.attributes
    return (from_end and keeps_ratio) or not _onnxruntime_has(plugin)


LOWERINGS = {
    "GraftResize": Lowering(resize, onnxruntime_lacks=_onnxruntime_lacks),
    "GraftResizeArgMax": Lowering(
        resize_argmax, lambda plugin: 12 if plugin.attributes.get("select_last_index") else 11
    ),
    "GraftResizeConcat": Lowering(resize_concat),
    "GraftResizeGrad": Lowering(resize_grad),
}
