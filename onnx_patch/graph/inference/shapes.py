"""Corrects ONNX's inference: symbolic dims where it follows only numbers, and none where it errs.

An extent that is known gets folded into the model, so it must be the one that a runtime finds.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Sequence

from onnx_patch.graph import dims
from onnx_patch.graph.dims import Dim, Shape
from onnx_patch.graph.editing import Graph
from onnx_patch.graph.ir import Node
from onnx_patch.limits import MAX_SYMBOLIC_ELEMENTS

ENDLESS = 2**31 - 1
"""Exporters write "to the end" as the largest int32 or int64."""


def refine(graph: Graph, node: Node) -> None:
    rule, doubts = _RULES.get(node.op), _DOUBTS.get(node.op)
    # A malformed node keeps its unknown shape, and the host that runs it reports it.
    with contextlib.suppress(ArithmeticError, AttributeError, LookupError, TypeError, ValueError):
        if node.op == "If":
            _follow_known_branch(graph, node)
        if correction := _CORRECTIONS.get(node.op):
            node.outputs[0].shape = correction(graph, node)
        if rule and not dims.is_static(node.outputs[0].shape):
            shape = rule(graph, node)
            if shape is not None:
                node.outputs[0].shape = shape
        if doubts and (axes := doubts(graph, node)):
            for output in node.outputs:
                output.shape = output.shape and tuple(
                    dims.opaque(output.name, axis) if axis in axes else dim
                    for axis, dim in enumerate(output.shape)
                )


def _follow_known_branch(graph: Graph, node: Node) -> None:
    """PyTorch writes `squeeze` as an If, whose branches differ in rank."""
    (condition,) = graph.integers(node.input(0)) or ()
    if isinstance(condition, int):
        taken = node.attrs["then_branch" if condition else "else_branch"]
        for outer, inner in zip(node.outputs, taken.outputs, strict=True):
            outer.shape = inner.shape


def slice_arguments(graph: Graph, node: Node) -> list[tuple[int, Dim, Dim, int]] | None:
    """The axis, start, end and step of each cut, if all are known."""
    if "starts" in node.attrs:
        starts, ends = node.attrs["starts"], node.attrs["ends"]
        axes, steps = node.attrs.get("axes", range(len(starts))), [1] * len(starts)
    else:
        starts, ends = graph.integers(node.input(1)), graph.integers(node.input(2))
        if starts is None or ends is None:
            return None
        axes = range(len(starts)) if node.input(3) is None else graph.integers(node.input(3))
        steps = [1] * len(starts) if node.input(4) is None else graph.integers(node.input(4))  # type: ignore[assignment]
    if not dims.is_static(axes) or not dims.is_static(steps):
        return None
    return list(zip(axes, starts, ends, steps, strict=True))


def _inferred(node: Node) -> Shape | None:
    shape: Shape | None = node.outputs[0].shape
    return shape


def _unknown(node: Node, axis: int) -> Dim:
    return dims.opaque(node.outputs[0].name, axis)


def _clamp(index: Dim, extent: Dim) -> Dim | None:
    if isinstance(index, int) and abs(index) >= ENDLESS and not isinstance(extent, int):
        return extent if index > 0 else 0
    if dims.is_nonnegative(index):
        return dims.minimum(index, extent)
    if isinstance(index, int):
        return dims.maximum(extent + index, 0)
    return extent if index == extent else None


def _slice(graph: Graph, node: Node) -> Shape | None:
    source = node.inputs[0].shape
    if source is None:
        return None
    cuts = slice_arguments(graph, node)
    if cuts is None:
        return None
    shape = list(source)
    for axis, start, end, step in cuts:
        first, last = _clamp(start, source[axis]), _clamp(end, source[axis])
        if (start, step) == (-1, -1) and isinstance(end, int) and end <= -ENDLESS:
            continue
        if first is None or last is None or step < 0:
            shape[axis] = dims.opaque("slice", source[axis], start, end, step)
        else:
            length = last if first == 0 else dims.maximum(last - first, 0)
            shape[axis] = (length + step - 1) // step
    return tuple(shape)


def _target(graph: Graph, node: Node, index: int) -> list[Dim] | None:
    """The shape that input `index` asks for, with a new symbol for whatever is not known."""
    values = graph.integers(node.inputs[index])
    if values is not None:
        return list(values)
    length = node.inputs[index].shape
    if not dims.is_static(length) or length[0] > MAX_SYMBOLIC_ELEMENTS:
        return None
    return [_unknown(node, axis) for axis in range(length[0])]


def _reshape(graph: Graph, node: Node) -> Shape | None:
    source, shape = node.inputs[0].shape, _target(graph, node, 1)
    if shape is None:
        return None
    for axis, dim in enumerate(shape):
        if dim == 0 and not node.attrs.get("allowzero"):
            shape[axis] = _unknown(node, axis) if source is None else source[axis]
        elif dims.has_unknown_sign(dim):
            shape[axis] = _unknown(node, axis)
    if -1 in shape:
        axis = shape.index(-1)
        rest = dims.product(shape[:axis] + shape[axis + 1 :])
        shape[axis] = _unknown(node, axis) if source is None else dims.product(source) // rest
    return tuple(shape)


def _broadcast(node: Node, shapes: Sequence[Sequence[Dim] | None], first: int = 0) -> Shape | None:
    """The node's output from axis `first` on."""
    known = [shape for shape in shapes if shape is not None]
    if len(known) < len(shapes):
        return None
    rank = max(map(len, known))
    result: list[Dim] = []
    for axis in range(-rank, 0):
        extents = {shape[axis] for shape in known if len(shape) >= -axis} - {1}
        numbers = [extent for extent in extents if isinstance(extent, int)]
        if numbers or len(extents) <= 1:
            result.append(next(iter(numbers or extents), 1))
        else:
            result.append(_unknown(node, first + rank + axis))
    return tuple(result)


def _expand(graph: Graph, node: Node) -> Shape | None:
    return _broadcast(node, [node.inputs[0].shape, _target(graph, node, 1)])


def _constant_of_shape(graph: Graph, node: Node) -> Shape | None:
    shape = _target(graph, node, 0)
    return None if shape is None else tuple(shape)


def _tile(graph: Graph, node: Node) -> Shape | None:
    source, repeats = node.inputs[0].shape, _target(graph, node, 1)
    if source is None or repeats is None:
        return None
    return tuple(dim * count for dim, count in zip(source, repeats, strict=True))


def _concat(graph: Graph, node: Node) -> Shape | None:
    """ONNX Runtime lets an empty operand have any extents on the other axes."""
    shapes = [tensor.shape for tensor in node.inputs]
    if None in shapes:
        return _inferred(node)
    axis, filled = node.attrs["axis"], [shape for shape in shapes if 0 not in shape]
    shape: list[Dim] = []
    for index, column in enumerate(zip(*(filled or shapes), strict=True)):
        known = next((dim for dim in column if isinstance(dim, int)), column[0])
        shape.append(known if filled or len(set(column)) == 1 else _unknown(node, index))
    shape[axis] = sum(each[axis] for each in shapes)
    return tuple(shape)


def _einsum(graph: Graph, node: Node) -> Shape | None:
    """ONNX takes each letter's first extent, although an extent of 1 broadcasts."""
    shapes = [tensor.shape for tensor in node.inputs]
    if None in shapes:
        return None
    left, arrow, right = node.attrs["equation"].replace(" ", "").partition("->")
    extents: dict[str, list[Shape]] = {".": [()]}
    for term, shape in zip(left.replace("...", ".").split(","), shapes, strict=True):
        start = 0
        for letter in term:
            end = start + (len(shape) - len(term) + 1 if letter == "." else 1)
            extents.setdefault(letter, []).append(shape[start:end])
            start = end
    once = sorted(letter for letter in extents if letter != "." and left.count(letter) == 1)
    result: Shape = ()
    for letter in right.replace("...", ".") if arrow else [".", *once]:
        result += _broadcast(node, extents[letter], len(result)) or ()
    return result


def _prelu(graph: Graph, node: Node) -> Shape | None:
    """ONNX broadcasts only the slope, and runtimes the input too."""
    source, slope = (tensor.shape for tensor in node.inputs)
    return _broadcast(node, [source, slope])


def _squeeze(graph: Graph, node: Node) -> Shape | None:
    """ONNX squeezes nothing for an empty list of axes, and ONNX Runtime every axis of 1."""
    source, axes = node.inputs[0].shape, node.input(1)
    if node.attrs.get("axes") != [] and (axes is None or axes.shape != (0,)):
        return _inferred(node)
    return tuple(extent for extent in source if extent != 1) if dims.is_static(source) else None


def _conv_transpose(graph: Graph, node: Node) -> Shape | None:
    """ONNX drops the axes on which `output_shape` is below the input's extent."""
    inferred, source = _inferred(node), node.inputs[0].shape
    if inferred is None or "output_shape" not in node.attrs:
        return inferred
    return (*inferred[:2], *node.attrs["output_shape"][2 - len(source) :])


def _flatten(graph: Graph, node: Node) -> Shape | None:
    source, axis = node.inputs[0].shape, node.attrs.get("axis", 1)
    return None if source is None else (dims.product(source[:axis]), dims.product(source[axis:]))


def _range(graph: Graph, node: Node) -> Shape | None:
    start, limit, step = (graph.integers(tensor) for tensor in node.inputs)
    if start is None or limit is None or step != (1,):
        return None
    return (dims.maximum(limit[0] - start[0], 0),)


def _window(graph: Graph, node: Node) -> Shape | None:
    """Conv, ConvTranspose and the pooling operators."""
    source, inferred, attributes = node.inputs[0].shape, node.outputs[0].shape, node.attrs
    plain = attributes.get("auto_pad", "NOTSET") in ("NOTSET", "VALID")
    if source is None or inferred is None or not plain:
        return None
    if "output_shape" in attributes or attributes.get("ceil_mode"):
        return None
    count = len(source) - 2
    kernel = attributes.get("kernel_shape") or node.inputs[1].shape[2:]
    pads = attributes.get("pads", [0] * 2 * count)
    shape = list(inferred[:2])
    for i, extent in enumerate(source[2:]):
        stride = attributes.get("strides", [1] * count)[i]
        reach = attributes.get("dilations", [1] * count)[i] * (kernel[i] - 1) + 1
        padding = pads[i] + pads[count + i]
        if node.op == "ConvTranspose":
            extra = attributes.get("output_padding", [0] * count)[i]
            shape.append((extent - 1) * stride + reach + extra - padding)
        else:
            shape.append((extent + padding - reach) // stride + 1)
    return tuple(shape)


def _doubt_window(graph: Graph, node: Node) -> Sequence[int]:
    attributes, shape = node.attrs, node.outputs[0].shape
    if attributes.get("auto_pad") in ("SAME_UPPER", "SAME_LOWER"):
        dilated = node.op != "ConvTranspose" and max(attributes.get("dilations", [1])) > 1
        if dilated or any(attributes.get("output_padding", ())):
            return range(2, len(shape))
    if not attributes.get("ceil_mode"):
        return ()
    # Before opset 22 ONNX counts a last window that starts past the input. Runtimes may not.
    source = node.inputs[0].shape
    strides = attributes.get("strides", [1] * len(shape))
    pads = attributes.get("pads", [0] * len(shape))
    return [
        2 + i
        for i, (extent, count) in enumerate(zip(source[2:], shape[2:], strict=True))
        if dims.is_nonnegative((count - 1) * strides[i] - pads[i] - extent)
    ]


def _doubt_range(graph: Graph, node: Node) -> Sequence[int]:
    """Rounding decides whether a last step falls short of the limit."""
    values = [graph.constant(tensor) for tensor in node.inputs]
    start, limit, step = (value.item() for value in values if value is not None)
    return () if node.outputs[0].shape == (max(math.ceil((limit - start) / step), 0),) else [0]


def _doubt_slice(graph: Graph, node: Node) -> Sequence[int]:
    """ONNX Runtime reads "to the end" backwards too, where ONNX gives nothing."""
    return [
        axis % len(node.outputs[0].shape)
        for axis, _, end, step in slice_arguments(graph, node) or ()
        if step < 0 and isinstance(end, int) and end >= ENDLESS
    ]


def _doubt_attention(graph: Graph, node: Node) -> Sequence[int]:
    """ONNX computes with a symbolic extent as if it were zero."""
    static = all(dims.is_static(tensor.shape) for tensor in node.inputs if tensor.name)
    return () if static else range(2, 4)


# The axes of the outputs on which ONNX and a runtime may disagree.
_DOUBTS: dict[str, Callable[[Graph, Node], Sequence[int]]] = {
    "Attention": _doubt_attention,
    "Range": _doubt_range,
    "Slice": _doubt_slice,
    **dict.fromkeys(("AveragePool", "ConvTranspose", "LpPool", "MaxPool"), _doubt_window),
}

# These replace ONNX's shape even where it is all numbers, since it may be wrong.
_CORRECTIONS: dict[str, Callable[[Graph, Node], Shape | None]] = {
    "Concat": _concat,
    "ConvTranspose": _conv_transpose,
    "Einsum": _einsum,
    "PRelu": _prelu,
    "Squeeze": _squeeze,
}

# These find symbolic extents where ONNX finds none.
_RULES: dict[str, Callable[[Graph, Node], Shape | None]] = {
    "AveragePool": _window,
    "ConstantOfShape": _constant_of_shape,
    "Conv": _window,
    "ConvTranspose": _window,
    "Expand": _expand,
    "Flatten": _flatten,
    "MaxPool": _window,
    "Range": _range,
    "Reshape": _reshape,
    "Slice": _slice,
    "Tile": _tile,
}
