"""Upsampling as a strided ConvTranspose, in fp16.

conv(doubled(x), w) = conv_transpose(x, flip(w) * ones(2, 2)), where * is a full convolution. At 3x3
that is 4/9 of the multiplications, and the enlarged map is never stored.

depth_to_space(x) = conv_transpose(x, identity). TensorRT shuffles pixels only in the linear layout,
and slowly, so between convolutions the products cost less than the copies.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from onnx_patch.errors import ModelError, Refusal
from onnx_patch.graph.dims import product
from onnx_patch.graph.editing import Graph
from onnx_patch.graph.expressions import Expression
from onnx_patch.graph.ir import DATA_TYPES, Array, Node, Tensor
from onnx_patch.matching.convolution import is_plain_3x3, read_convolution
from onnx_patch.matching.walking import has_shape, sole_reader, written_by
from onnx_patch.passes.optimise.choosing import roots
from onnx_patch.passes.precision import kept_in_fp32
from onnx_patch.plugin.spellings import as_plugin
from onnx_patch.report import Entry, changed
from onnx_patch.target import Target

# The smallest enlarged map, and the widest shuffle, at which a gain was measured.
_LEAST_ELEMENTS = 1 << 23
_MOST_SHUFFLED_CHANNELS = 256
# The coordinates and roundings with which a doubled axis repeats each pixel.
_REPEATING = {("asymmetric", "floor"), ("tf_half_pixel_for_nn", "floor")} | {
    (coordinates, f"round_prefer_{side}")
    for coordinates in ("half_pixel", "pytorch_half_pixel")
    for side in ("floor", "ceil")
}


def transpose_convolutions(graph: Graph, target: Target) -> Iterator[Entry]:
    if target.options.precision != "fp16":
        return
    wide = set(kept_in_fp32(graph, target))

    def pays(enlarged: Tensor) -> bool:
        elements = graph.usual(product(enlarged.shape))
        return target.options.plugins == "all" or (elements or 0) >= _LEAST_ELEMENTS

    convolutions, allowed = roots(graph, target, "Conv")
    for node in convolutions:
        resize = written_by(graph, node.inputs[0], "Resize", "Upsample")
        if not resize or resize not in allowed or not wide.isdisjoint([node, resize]):
            continue
        layer = read_convolution(graph, node)
        if not layer or not is_plain_3x3(node) or not _doubles(graph, resize):
            continue
        if sole_reader(graph, node.inputs[0]) and pays(node.inputs[0]):
            yield changed(node, "it upsamples as it convolves", for_speed=True)
            graph.work_at(node, resize)
            _write(graph, resize.inputs[0], node, _spread(layer.weight), layer.bias, 2, 1)

    for node in roots(graph, target, "DepthToSpace")[0]:
        x, reader = node.inputs[0], sole_reader(graph, node.outputs[0])
        if node in wide or not written_by(graph, x, "Conv") or x.dtype not in DATA_TYPES:
            continue
        # Products spread an infinity to other channels, which a convolution would do anyway.
        if not (reader and reader.is_op("Conv") and reader.attrs.get("group", 1) == 1):
            continue
        channels = x.shape[1] if len(x.shape or ()) == 4 else None
        if isinstance(channels, int) and channels <= _MOST_SHUFFLED_CHANNELS and pays(x):
            yield changed(node, "it runs in the convolutions' layout", for_speed=True)
            graph.work_at(node)
            factor, identity = node.attrs["blocksize"], np.eye(channels)
            if node.attrs.get("mode", "DCR") == "DCR":
                weight = identity.reshape(channels, factor, factor, -1).transpose(0, 3, 1, 2)
            else:
                weight = identity.reshape(channels, -1, factor, factor)
            _write(graph, x, node, weight, np.zeros(weight.shape[1]), factor, 0)


def _doubles(graph: Graph, resize: Node) -> bool:
    try:
        x, plugin = resize.inputs[0], as_plugin(graph, resize)
    except (ModelError, Refusal):
        return False
    if plugin is None or x.shape is None or len(x.shape) != 4 or plugin.inputs[0] is not x:
        return False
    settings = plugin.attributes
    coordinates = settings.get("coordinate_transformation_mode", "half_pixel")
    return (
        settings["mode"] == "nearest"
        and (coordinates, settings.get("nearest_mode", "round_prefer_floor")) in _REPEATING
        and "scales" not in plugin.optional
        and settings.get("keep_aspect_ratio_policy", "stretch") == "stretch"
        and set(settings.get("scales", ())) <= {1, 2}
        and has_shape(resize.outputs[0], (*x.shape[:2], 2 * x.shape[2], 2 * x.shape[3]))
    )


def _spread(weight: Array) -> Array:
    flipped = weight.astype(np.float64).transpose(1, 0, 2, 3)[..., ::-1, ::-1]
    corners = ((0, 1), (1, 0))
    shifted = [np.pad(flipped, [(0, 0), (0, 0), y, x]) for y in corners for x in corners]
    return np.asarray(np.sum(shifted, 0))


def _write(
    graph: Graph, source: Tensor, node: Node, weight: Array, bias: Array, stride: int, pad: int
) -> None:
    x = Expression(graph, source)
    sizes = {"kernel_shape": list(weight.shape[2:]), "strides": [stride] * 2, "pads": [pad] * 4}
    y = x.op("ConvTranspose", x.constant(np.ascontiguousarray(weight)), x.constant(bias), **sizes)
    graph.redefine(node.outputs[0], y.tensor)
