"""The resizes that TensorRT refuses, or computes wrongly."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from onnx_patch.errors import Refusal
from onnx_patch.fault import READ, READ_AND_SEEN, Fault
from onnx_patch.graph.dims import Dim, is_static
from onnx_patch.graph.editing import Graph
from onnx_patch.graph.ir import Node
from onnx_patch.ops.resize.scales import scaled_extent, simplest_fraction
from onnx_patch.ops.resize.spec import RESIZE, changed_axes
from onnx_patch.ops.resize.spellings import is_legacy
from onnx_patch.plugin.form import Plugin
from onnx_patch.plugin.spellings import in_normal_form, normalise
from onnx_patch.releases import AFTER_8_6, EVERY, ONLY_8_6, Releases

_OP_TYPES = ("Resize", "Upsample")
_KNOWN_COORDINATES = ("half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric")
_INNERMOST_AXES = {"nearest": 8, "linear": 3, "cubic": 2}


def has_fractional_extent(plugin: Plugin) -> bool:
    """Whether a resize's scales may differ from the ratio of its output and input extents."""
    shape, attributes = plugin.inputs[0].shape, plugin.attributes
    # Sizes stand beside scales where float32 falls short, as 90 * 1.3 gives 116.
    given = {*attributes, *plugin.optional}
    if "scales" in given and not given.isdisjoint(("size", "sizes")):
        return True
    for axis, scale in zip(attributes["axes"], attributes.get("scales", ()), strict=False):
        fraction = simplest_fraction(scale)
        extent: Dim = 1 if shape is None else shape[axis]
        if extent * fraction.numerator % fraction.denominator != 0:
            return True
    return False


def has_disputed_extent(plugin: Plugin) -> bool:
    """Whether extent times scale reaches a whole number only in float32, as 6 * (14 / 6) does."""
    shape, attributes = plugin.inputs[0].shape, plugin.attributes
    return shape is not None and any(
        isinstance(extent := shape[axis], int)
        and math.floor(extent * scale) != scaled_extent(extent, scale)
        for axis, scale in zip(attributes["axes"], attributes.get("scales", ()), strict=False)
    )


def _setting(plugin: Plugin, name: str) -> Any:
    return plugin.attributes.get(name, RESIZE.defaults[name])


def _antialiases(plugin: Plugin) -> bool:
    return bool(_setting(plugin, "antialias"))


def _keeps_aspect_ratio(plugin: Plugin) -> bool:
    return bool(_setting(plugin, "keep_aspect_ratio_policy") != "stretch")


def _has_unknown_coordinates(plugin: Plugin) -> bool:
    return _setting(plugin, "coordinate_transformation_mode") not in _KNOWN_COORDINATES


def _resizes_outer_axes(plugin: Plugin) -> bool:
    shape, limit = plugin.inputs[0].shape, _INNERMOST_AXES.get(_setting(plugin, "mode"), 0)
    return shape is not None and any(axis < len(shape) - limit for axis in changed_axes(plugin))


def _follows_scales(plugin: Plugin) -> bool:
    aligned = _setting(plugin, "coordinate_transformation_mode") == "align_corners"
    return not aligned and has_fractional_extent(plugin)


def suits_tensorrt(plugin: Plugin) -> bool:
    """Whether some spelling of this resize suits every TensorRT's own layer."""
    tests = (
        *(_antialiases, _keeps_aspect_ratio, _has_unknown_coordinates),
        *(_resizes_outer_axes, _follows_scales, has_disputed_extent),
    )
    return not any(test(plugin) for test in tests)


def _fault(releases: Releases, what: str, test: Callable[[Plugin], object], **fields: Any) -> Fault:
    def meets(graph: Graph, node: Node) -> object:
        try:
            plugin = normalise(graph, node)
        except Refusal:
            # The attributes alone must show it.
            plugin = Plugin("GraftResize", (node.inputs[0],), {**node.attrs, "axes": []})
        return plugin is not None and test(plugin)

    return Fault(_OP_TYPES, releases, what, meets=meets, **fields)


def _rounds_up(graph: Graph, node: Node) -> bool:
    if not is_legacy(graph, node):
        return False
    try:
        plugin = normalise(graph, node)
    except Refusal:
        return bool(node.attrs.get("mode", "nearest") == "nearest")
    return plugin is not None and (
        plugin.inputs[0] is not node.inputs[0] or plugin.attributes.get("nearest_mode") == "ceil"
    )


_is_not_asymmetric = in_normal_form(
    lambda plugin: _setting(plugin, "coordinate_transformation_mode") != "asymmetric"
)

FAULTS = (
    _fault(ONLY_8_6, "`antialias`", _antialiases, silent=True, evidence="seen on 8.6"),
    _fault(AFTER_8_6, "`antialias`", _antialiases, evidence=READ_AND_SEEN),
    _fault(ONLY_8_6, "`keep_aspect_ratio_policy`", _keeps_aspect_ratio, silent=True, evidence=READ),
    _fault(AFTER_8_6, "`keep_aspect_ratio_policy`", _keeps_aspect_ratio, evidence=READ_AND_SEEN),
    _fault(
        EVERY,
        "the coordinate modes `half_pixel_symmetric` and `tf_*`",
        _has_unknown_coordinates,
        evidence=READ_AND_SEEN,
    ),
    _fault(
        EVERY,
        "a linear resize of any but the last three axes, and a cubic one of any but the last two",
        _resizes_outer_axes,
        evidence=READ_AND_SEEN,
    ),
    _fault(
        EVERY,
        "scales that give a fractional extent",
        _follows_scales,
        is_doubt=True,
        evidence="8.6 follows the scales, but NVIDIA's guide says otherwise",
    ),
    _fault(
        EVERY,
        "a scale that gives a whole extent only in float32",
        has_disputed_extent,
        is_doubt=True,
        evidence="ONNX leaves the rounding open",
    ),
    Fault(
        ["Resize"],
        ONLY_8_6,
        "the `axes` of a Resize",
        meets=lambda graph, node: "axes" in node.attrs,
        silent=True,
        evidence="read in 8.6",
    ),
    Fault(
        ["Resize"],
        AFTER_8_6,
        "the `axes` of a Resize whose input is dynamic",
        meets=lambda graph, node: "axes" in node.attrs and not is_static(node.inputs[0].shape),
        evidence="read in 10.16; seen on RTX, with constant sizes",
    ),
    Fault(
        _OP_TYPES,
        EVERY,
        "a resize of opset 10 or older that was meant as half-pixel",
        meets=lambda graph, node: is_legacy(graph, node) and _is_not_asymmetric(graph, node),
        is_doubt=True,
        evidence=READ,
    ),
    Fault(
        ["Resize"],
        EVERY,
        "a nearest Resize of opset 10 that shrinks, which rounds up",
        meets=_rounds_up,
        is_doubt=True,
        evidence=READ,
    ),
)
