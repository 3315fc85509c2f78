"""A 3x3 Conv of concatenated, enlarged maps, with its products taken before the enlarging.

Mixing channels commutes with resizing. So each small map goes through a 1x1 Conv that gives the
nine taps' results, and the plugin enlarges, shifts and sums them. A map that is enlarged s times
then costs 1/s^2 of the multiplications, and the concatenation is never stored.
"""

from __future__ import annotations

import numpy as np

from onnx_patch.errors import Refusal
from onnx_patch.graph.editing import Graph
from onnx_patch.graph.ir import Array, Node, Tensor
from onnx_patch.matching.convolution import is_plain_3x3
from onnx_patch.matching.rule import Match, Rule
from onnx_patch.matching.sources import plugin_behind, require_private
from onnx_patch.matching.validity import on_well_formed
from onnx_patch.ops.resize_taps.spec import TAPS
from onnx_patch.plugin.form import Deferred, Input, Plugin, materialise

_ALIGN_CORNERS = {"half_pixel": 0, "pytorch_half_pixel": 0, "align_corners": 1}
# Multiplications that the rewrite must save: for each result, to pay for summing its taps, and
# for each image, to pay for the launches.
_TAPS_SAVING_PER_RESULT = 4_096
_TAPS_SAVING = 15 * 10**9


@on_well_formed
def _check(graph: Graph, conv: Node) -> Match | None:
    joined, output = conv.inputs[0], conv.outputs[0]
    found = plugin_behind(graph, joined, "GraftResizeConcat")
    if not found or not graph.is_constant(conv.inputs[1]) or not is_plain_3x3(conv):
        return None
    concat, resize = found
    coordinates = resize.attributes.get("coordinate_transformation_mode", "half_pixel")
    if resize.attributes.get("mode") != "linear" or coordinates not in _ALIGN_CORNERS:
        return None
    full, *images = (_image(x) for x in (joined, *resize.inputs))
    # pytorch_half_pixel is half_pixel except on an axis of one pixel.
    if not full or not all(images) or min(full[1:]) < 2:
        return None

    weight = np.asarray(graph.constant(conv.inputs[1]))
    ends = np.cumsum([image[0] for image in images])
    parts = list(zip(resize.inputs, np.split(weight, ends[:-1], axis=1), strict=True))
    whole = [(x, part) for x, part in parts if _image(x)[1:] == full[1:]]
    small = [(x, part) for x, part in parts if _image(x)[1:] != full[1:]]
    if not whole or not small or ends[-1] != weight.shape[1]:
        return None
    require_private(graph, joined)

    inputs = (_base(graph, conv, whole), *(_taps(graph, x, part) for x, part in small))
    plugin = Plugin("GraftResizeTaps", inputs, {"align_corners": _ALIGN_CORNERS[coordinates]})
    return Match(plugin, [concat, conv], [output])


def _image(x: Input) -> tuple[int, ...]:
    """Channels, height and width, or nothing unless all are static."""
    extents = tuple(dim for dim in (x.shape or ())[1:] if isinstance(dim, int))
    return extents if len(extents) == 3 else ()


def _base(graph: Graph, conv: Node, parts: list[tuple[Input, Array]]) -> Deferred:
    """The Conv, with its bias, of the maps that have the full size already."""

    def build() -> Tensor:
        maps = [materialise(x) for x, _ in parts]
        x = graph.add("Concat", maps, axis=1) if len(maps) > 1 else maps[0]
        weight = np.ascontiguousarray(np.concatenate([part for _, part in parts], axis=1))
        return graph.add("Conv", [x, graph.add_constant(weight), *conv.inputs[2:]], **conv.attrs)

    return Deferred(conv.outputs[0].dtype, conv.outputs[0].shape, build)


def _taps(graph: Graph, x: Input, weight: Array) -> Deferred:
    outputs, inputs = weight.shape[:2]

    def build() -> Tensor:
        by_tap = weight.transpose(2, 3, 0, 1).reshape(TAPS * outputs, inputs, 1, 1)
        pointwise = graph.add_constant(np.ascontiguousarray(by_tap))
        return graph.add("Conv", [materialise(x), pointwise], kernel_shape=[1, 1])

    assert x.shape is not None
    return Deferred(x.dtype, (x.shape[0], TAPS * outputs, *x.shape[2:]), build)


def _worth(graph: Graph, match: Match) -> str:
    concat, conv = match.nodes
    _, channels, height, width = conv.inputs[0].shape
    filters, pixels = conv.inputs[1].shape[0], height * width
    maps = [(x.shape[1], x.shape[2] * x.shape[3]) for x in concat.inputs if len(x.shape) == 4]
    saved = sum(TAPS * depth * (pixels - area) for depth, area in maps)
    if saved < _TAPS_SAVING_PER_RESULT * pixels or saved * filters < _TAPS_SAVING:
        raise Refusal("it would save too few multiplications to pay for more kernels")
    stored = sum(TAPS * filters * area for _, area in maps if area != pixels)
    if stored > (channels - filters) * pixels:
        raise Refusal("its taps would take more memory than the concatenation")
    return f"it saves {saved / (TAPS * channels * pixels):.0%} of the Conv's multiplications"


FUSIONS = (Rule("resize_conv", ("Conv",), _check, worth=_worth),)
