"""y = (x - mean) / sqrt(variance + epsilon) * scale + bias, over the channels of each pixel.

It is written as arithmetic along axis 1, or between Transposes that put the channels last and back,
as arithmetic or as a LayerNormalization.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from onnx_patch.errors import Refusal
from onnx_patch.graph.dims import product
from onnx_patch.graph.editing import Graph
from onnx_patch.graph.ir import DATA_TYPES, FLOAT32, RESHAPES, Array, Node, Tensor
from onnx_patch.limits import MAX_PLUGIN_RANK
from onnx_patch.matching.rule import Match, Rule
from onnx_patch.matching.validity import is_well_formed, on_well_formed
from onnx_patch.matching.walking import (
    along_axis,
    either_order,
    has_shape,
    nodes_between,
    permutation,
    reduced_axes,
    scalar,
    scaling,
    sole_reader,
    views,
    written_by,
)
from onnx_patch.ops.group_norm.spec import EPSILON, GROUP_NORM
from onnx_patch.plugin.form import Plugin, deferred_constant

LEAST_ELEMENTS = 1 << 18


class _Norm(NamedTuple):
    x: Tensor
    axis: int
    epsilon: float
    scale: Array = np.ones(1, FLOAT32)
    bias: Array = np.zeros(1, FLOAT32)


@on_well_formed
def _check(graph: Graph, node: Node) -> Match | None:
    norm = _layer_norm(graph, node) if node.op == "LayerNormalization" else _arithmetic(graph, node)
    if not norm or not isinstance(channels := norm.x.shape[norm.axis], int) or channels < 2:
        return None
    norm, y = _with_affine(graph, norm, node.outputs[0])
    ends = (norm.x, y) if norm.axis == 1 else None
    if norm.axis == len(norm.x.shape) - 1:
        ends = _channels_first(graph, norm.x, y)
    if not ends or len(ends[0].shape) > MAX_PLUGIN_RANK:
        return None
    x, y = ends
    if x.dtype not in DATA_TYPES or y.dtype != x.dtype:
        return None
    affine = (deferred_constant(graph, np.full(channels, v)) for v in (norm.scale, norm.bias))
    plugin = Plugin(GROUP_NORM, (x, *affine), {"per_pixel": 1, "epsilon": norm.epsilon})
    return Match(plugin, nodes_between(graph, [x], y), [y])


def _layer_norm(graph: Graph, node: Node) -> _Norm | None:
    x, last = node.inputs[0], len(node.inputs[0].shape or ()) - 1
    if last < 1 or node.attrs.get("axis", -1) not in (-1, last):
        return None
    affine = [along_axis(graph, tensor, x, last) for tensor in node.inputs[1:] if tensor.name]
    given = [values for values in affine if values is not None]
    is_plain = node.input(1) and len(given) == len(affine)
    return _Norm(x, last, node.attrs.get("epsilon", EPSILON), *given) if is_plain else None


def _arithmetic(graph: Graph, node: Node) -> _Norm | None:
    for centred, other in either_order(node) if node.op == "Mul" else [tuple(node.inputs)]:
        if not (found := _centred(graph, centred)):
            continue
        base, exponent = _power(graph, other)
        add = written_by(graph, base, "Add")
        if not add or exponent != (-0.5 if node.op == "Mul" else 0.5):
            continue
        for variance, term in either_order(add):
            epsilon = scalar(graph, term)
            if epsilon is not None and _is_variance(graph, variance, *found):
                return (
                    _Norm(*found, epsilon) if has_shape(node.outputs[0], found[0].shape) else None
                )
    return None


def _power(graph: Graph, tensor: Tensor) -> tuple[Tensor, float]:
    """The base and the exponent, through a square, or through a root and its reciprocal."""
    node = written_by(graph, tensor, "Div", "Mul", "Pow", "Reciprocal", "Sqrt")
    if not node:
        return tensor, 1
    first, last = node.inputs[0], node.inputs[-1]
    if node.op == "Reciprocal" or (node.op == "Div" and scalar(graph, first) == 1):
        root = written_by(graph, last, "Sqrt")
        return (root.inputs[0], -0.5) if root else (last, -1)
    if node.op == "Pow":
        return (first, exponent) if (exponent := scalar(graph, last)) else (tensor, 1)
    return (first, {"Mul": 2, "Sqrt": 0.5}.get(node.op, 0)) if first is last else (tensor, 1)


def _averaged(graph: Graph, mean: Tensor) -> tuple[Tensor, int] | None:
    """What this is the mean of, and along which axis. That axis must be kept."""
    tensor, factor = mean, 1.0
    while node := written_by(graph, tensor, *RESHAPES, "Div", "Expand", "Mul"):
        step = scaling(graph, node) if node.is_op("Div", "Mul") else (node.inputs[0], 1)
        if not step or (node.op == "Expand" and not has_shape(step[0], tensor.shape or ())):
            return None
        tensor, factor = step[0], factor * step[1]
    node = written_by(graph, tensor, "ReduceMean", "ReduceSum")
    if not node or len(axes := reduced_axes(graph, node)) != 1:
        return None
    shape = list(node.inputs[0].shape)
    count, shape[axes[0]] = shape[axes[0]], 1
    if not isinstance(count, int) or not has_shape(mean, shape):
        return None
    is_mean = math.isclose(factor * (count if node.op == "ReduceSum" else 1), 1, rel_tol=1e-6)
    return (node.inputs[0], axes[0]) if is_mean else None


def _is_mean(graph: Graph, mean: Tensor, x: Tensor, axis: int) -> bool:
    found = _averaged(graph, mean)
    return found is not None and found[0] is x and found[1] == axis


def _centred(graph: Graph, tensor: Tensor) -> tuple[Tensor, int] | None:
    """The x and the axis of x - mean(x)."""
    node = written_by(graph, tensor, "Sub")
    found = _averaged(graph, node.inputs[1]) if node else None
    return found if node and found and found[0] is node.inputs[0] else None


def _is_variance(graph: Graph, tensor: Tensor, x: Tensor, axis: int) -> bool:
    """mean((x - mean(x))^2) or mean(x^2) - mean(x)^2, which may be kept from falling below zero."""

    def mean_square_of(mean: Tensor) -> Tensor | None:
        found = _averaged(graph, mean)
        base, exponent = _power(graph, found[0]) if found and found[1] == axis else (None, 0)
        return base if exponent == 2 else None

    guard = written_by(graph, tensor, "Clip", "Max")
    if guard and scalar(graph, guard.input(1)) == 0 and not any(t.name for t in guard.inputs[2:]):
        tensor = guard.inputs[0]
    if difference := written_by(graph, tensor, "Sub"):
        mean, exponent = _power(graph, difference.inputs[1])
        is_square = exponent == 2 and _is_mean(graph, mean, x, axis)
        return is_square and mean_square_of(difference.inputs[0]) is x
    centred = mean_square_of(tensor)
    node = None if centred is None else written_by(graph, centred, "Sub")
    return bool(node and node.inputs[0] is x and _is_mean(graph, node.inputs[1], x, axis))


def _with_affine(graph: Graph, norm: _Norm, y: Tensor) -> tuple[_Norm, Tensor]:
    while (node := sole_reader(graph, y)) and node.is_op("Mul", "Add"):
        others = (other for own, other in either_order(node) if own is y)
        values = along_axis(graph, next(others, y), y, norm.axis)
        if values is None or not is_well_formed(graph, node) or not np.isfinite(values).all():
            break
        if node.op == "Mul":
            norm = norm._replace(scale=norm.scale * values, bias=norm.bias * values)
        else:
            norm = norm._replace(bias=norm.bias + values)
        y = node.outputs[0]
    return norm, y


def _channels_first(graph: Graph, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor] | None:
    """The image from before the channels went last, and the result once it has that shape again."""
    before = [x]
    while node := written_by(graph, before[-1], *RESHAPES, "Cast"):
        before.append(node.inputs[0])
    there, after = written_by(graph, before[-1], "Transpose"), _later(graph, y, *RESHAPES, "Cast")
    back = sole_reader(graph, after[-1])
    if not there or not back or not back.is_op("Transpose") or not is_well_formed(graph, back):
        return None
    image, result = there.inputs[0], back.outputs[0]
    first, last = (len(tensor.shape or ()) for tensor in (image, result))
    if min(first, last) < 3 or not (image.shape[1] == result.shape[1] == x.shape[-1]):
        return None
    orders = (0, *range(2, first), 1), (0, last - 1, *range(1, last - 1))
    is_exact = all(tensor.dtype in (image.dtype, FLOAT32) for tensor in (*before, *after))
    if (permutation(there), permutation(back)) != orders or not is_exact:
        return None
    pairs = (
        (source, each)
        for source in reversed(views(graph, image))
        if len({tuple(t.shape or ())[:2] for t in (source, image, result)}) == 1
        for each in reversed(_later(graph, result, *RESHAPES))
        if has_shape(each, source.shape)
    )
    return next(pairs, None)


def _later(graph: Graph, tensor: Tensor, *ops: str) -> list[Tensor]:
    """`tensor`, then each that one of `ops` makes of the one before, as its only reader."""
    chain = [tensor]
    while (node := sole_reader(graph, chain[-1])) and node.is_op(*ops):
        if not is_well_formed(graph, node) or node.inputs[0] is not chain[-1]:
            break
        chain.append(node.outputs[0])
    return chain


def _worth(graph: Graph, match: Match) -> str:
    x, y = match.plugin.inputs[0], match.outputs[0]
    is_convolved = written_by(graph, x, "Conv") or any(n.is_op("Conv") for n in graph.consumers(y))
    if len(y.shape) not in (4, 5) or not is_convolved:
        raise Refusal("it is not beside a convolution of images, and TensorRT fuses it with others")
    elements = graph.usual(product(y.shape))
    if elements is not None and elements < LEAST_ELEMENTS:
        raise Refusal(f"its {elements} elements are too few to pay for the plugin's launches")
    return "the plugin normalises in one pass, in the layout of its neighbours"


RULE = Rule("channel_norm", ("LayerNormalization", "Div", "Mul"), _check, worth=_worth)
