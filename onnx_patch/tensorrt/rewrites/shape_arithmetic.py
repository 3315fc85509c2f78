"""Pad and OneHot of shapes, as Gather.

TensorRT computes shapes on the host, with few operators. PyTorch's older exporter writes
`repeat_interleave` with OneHot.
"""

from __future__ import annotations

import math

import numpy as np

from onnx_patch.errors import Refusal
from onnx_patch.fault import Fault, Workaround
from onnx_patch.graph.dims import is_static
from onnx_patch.graph.editing import Graph
from onnx_patch.graph.expressions import Expression, concat
from onnx_patch.graph.ir import INT32, INT64, Node
from onnx_patch.limits import MAX_SYMBOLIC_ELEMENTS
from onnx_patch.ops.pad.spec import padded_axes
from onnx_patch.plugin.spellings import normalise
from onnx_patch.releases import EVERY, Releases
from onnx_patch.tensorrt.rewrites.writing import ranked, replace


def _is_shape(graph: Graph, node: Node) -> bool:
    """Whether it makes a short list of integers from shapes and constants."""
    return len(node.outputs) == 1 and all(
        tensor.dtype in (INT32, INT64)
        and graph.is_shape_derived(tensor)
        and is_static(tensor.shape)
        and 0 < math.prod(tensor.shape) <= MAX_SYMBOLIC_ELEMENTS
        for tensor in (*node.outputs, *(node.inputs[:1] if node.op == "Pad" else ()))
    )


def _pad(graph: Graph, node: Node) -> None:
    x, plugin = ranked(graph, node.inputs[0]), normalise(graph, node)
    if plugin is None or "size" in plugin.optional:
        raise Refusal("its amounts are not constant")
    (axes, pads), mode = padded_axes(plugin, x.rank), plugin.attributes["mode"]
    size = math.prod(x.tensor.shape)
    sources = np.arange(size).reshape(x.tensor.shape)
    for axis, begin, end in zip(axes, pads, pads[len(axes) :], strict=False):
        kept = range(max(-begin, 0), sources.shape[axis] + min(end, 0))
        widths = [(max(begin, 0), max(end, 0)) if a == axis else (0, 0) for a in range(x.rank)]
        fill = {"constant_values": size} if mode == "constant" else {}
        sources = np.pad(sources.take(kept, axis), widths, mode, **fill)
    value = x.constant(0) if node.input(2) is None else Expression(graph, node.inputs[2])
    values = concat([x.reshape(-1), value.reshape(1)], 0)
    replace(node, values.pick(sources.ravel().tolist()).reshape(*sources.shape))


def _one_hot(graph: Graph, node: Node) -> None:
    indices, values = ranked(graph, node.inputs[0]).cast(INT64), Expression(graph, node.inputs[2])
    shape = node.outputs[0].shape
    axis = node.attrs.get("axis", -1) % len(shape)
    places = indices.ints(range(shape[axis])).reshape(-1, *[1] * (len(shape) - 1 - axis))
    indices = indices.only_where(indices > -1, indices + shape[axis])
    is_on = indices.unsqueeze(axis).op("Equal", places).cast(INT64)
    replace(node, values.op("Gather", is_on.reshape(-1)).reshape(*shape))


FAULTS = (
    Fault(
        ["Pad"],
        EVERY,
        "Pad of a shape",
        meets=_is_shape,
        workaround=Workaround("a Gather", _pad),
        evidence="seen on 8.6 and RTX",
    ),
    Fault(
        ["OneHot"],
        Releases(),
        "OneHot that computes a shape",
        meets=_is_shape,
        workaround=Workaround("a Gather", _one_hot),
        evidence="seen on 8.6",
    ),
)
