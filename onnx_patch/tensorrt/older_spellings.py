"""Workarounds for older parsers, chiefly 8.6's, which stops at opset 17 and ignores the rest."""

from __future__ import annotations

import string

import numpy as np

from onnx_patch.errors import Refusal
from onnx_patch.fault import Fault, Workaround, input_rank
from onnx_patch.graph.dims import is_static
from onnx_patch.graph.editing import Graph
from onnx_patch.graph.expressions import Expression
from onnx_patch.graph.ir import Node, element_type
from onnx_patch.releases import AFTER_8_6, ONLY_8_6, Releases
from onnx_patch.tensorrt.refusals import drops_out
from onnx_patch.tensorrt.rewrites.writing import ranked, replace
from onnx_patch.tensorrt.spellings import REDUCTIONS, become, first_input

_MOST_AXES = 8
_BEFORE_FULL_EINSUM = Releases(last=(10, 11))


def _omits_the_last_input(graph: Graph, node: Node) -> bool:
    """A Loop must list its condition even so."""
    return bool(node.inputs) and not node.inputs[-1].name and node.op != "Loop"


def _drop_omitted_inputs(graph: Graph, node: Node) -> None:
    while node.inputs and not node.inputs[-1].name:
        node.inputs.pop()


def _triangle_by_mask(graph: Graph, node: Node) -> None:
    x = first_input(graph, node)
    rows, columns = (x.ints(0).op("Range", x.extent(axis), 1) for axis in (-2, -1))
    if (shift := node.input(1)) is not None:
        rows += Expression(graph, shift)
    kept = "GreaterOrEqual" if node.attrs.get("upper", 1) else "LessOrEqual"
    mask = columns.op(kept, rows.unsqueeze(1))
    replace(node, (x & mask if x.dtype == bool else x.only_where(mask)))


def _shape_bounds(node: Node) -> tuple[int, int]:
    return node.attrs.get("start", 0), min(node.attrs.get("end", _MOST_AXES), _MOST_AXES)


def _slice_shape(graph: Graph, node: Node) -> None:
    whole = first_input(graph, node).op("Shape")
    bounds = [whole.ints([bound]).tensor for bound in _shape_bounds(node)]
    become(graph, node, "Slice", [whole.tensor, *bounds])


def _splits_unevenly(graph: Graph, node: Node) -> bool:
    if "num_outputs" not in node.attrs:
        return False
    shape, axis = node.inputs[0].shape, node.attrs.get("axis", 0)
    if shape is None or not -len(shape) <= axis < len(shape):
        return True
    return bool(shape[axis] % len(node.outputs) != 0)


def _list_split_sizes(graph: Graph, node: Node) -> None:
    x, axis, parts = first_input(graph, node), node.attrs.get("axis", 0), len(node.outputs)
    total = x.extent(axis)
    full = (total + (parts - 1)) / parts
    sizes = x.vector([*[full] * (parts - 1), total - full * (parts - 1)])
    become(graph, node, "Split", [x.tensor, sizes.tensor], axis=axis)


def _cast_to_type(graph: Graph, node: Node) -> None:
    source, like = node.inputs
    if like.dtype is None:
        raise Refusal("the type to cast to is unknown")
    if (values := graph.constant(source)) is not None:
        become(graph, node, "Identity", [graph.add_constant(values.astype(like.dtype))])
    else:
        become(graph, node, "Cast", [source], to=element_type(like.dtype), **node.attrs)


def _give_bias(graph: Graph, node: Node) -> None:
    scale = node.inputs[1]
    if scale.dtype is None or not is_static(scale.shape):
        raise Refusal("the shape of its scale is unknown")
    _drop_omitted_inputs(graph, node)
    node.inputs.append(graph.add_constant(np.zeros(scale.shape, scale.dtype)))


def _hardmax_by_argmax(graph: Graph, node: Node) -> None:
    x = first_input(graph, node)
    if graph.opset < 13 or x.tensor.shape is None:
        raise Refusal("the workaround needs opset 13 or newer, and a known rank")
    axis = node.attrs.get("axis", -1) % x.rank
    places = x.ints(0).op("Range", x.extent(axis), 1)
    if axis < x.rank - 1:
        places = places.unsqueeze(*range(1, x.rank - axis))
    replace(node, x.op("ArgMax", axis=axis).op("Equal", places).cast(x.dtype))


def _without_mask(graph: Graph, node: Node) -> None:
    x = first_input(graph, node)
    replace(node, x.op("Identity"), x.constant(True, np.dtype(bool)).op("Expand", x.op("Shape")))


def _name_ellipsis(graph: Graph, node: Node) -> None:
    equation = node.attrs["equation"].replace(" ", "")
    terms, arrow, _ = equation.partition("->")
    spans = set()
    for term, tensor in zip(terms.split(","), node.inputs, strict=False):
        before, ellipsis, after = term.partition("...")
        if ellipsis:
            shape = ranked(graph, tensor).tensor.shape
            spans.add(tuple(shape[len(before) : len(shape) - len(after)]))
    if len(spans) != 1 or not arrow:
        raise Refusal("the workaround needs `->`, and the same axes under every ellipsis")
    letters = [letter for letter in string.ascii_lowercase if letter not in equation]
    node.attrs["equation"] = equation.replace("...", "".join(letters[: len(spans.pop())]))


def _broadcast_axes(graph: Graph, node: Node) -> list[tuple[int, int]]:
    """Each input and axis of extent 1 whose letter has another extent elsewhere."""
    terms, arrow, _ = node.attrs.get("equation", "").replace(" ", "").partition("->")
    axes = [
        (index, axis, letter, extent)
        for index, (term, tensor) in enumerate(zip(terms.split(","), node.inputs, strict=False))
        if arrow and "." not in term
        for axis, (letter, extent) in enumerate(zip(term, tensor.shape or (), strict=False))
    ]
    long = {letter for _, _, letter, extent in axes if extent != 1}
    return [(index, axis) for index, axis, letter, extent in axes if extent == 1 and letter in long]


def _drop_broadcast_axes(graph: Graph, node: Node) -> None:
    inputs, _, output = node.attrs["equation"].replace(" ", "").partition("->")
    terms = [list(term) for term in inputs.split(",")]
    for index, axis in reversed(_broadcast_axes(graph, node)):
        node.inputs[index] = Expression(graph, node.inputs[index]).pick(0, axis).tensor
        del terms[index][axis]
    node.attrs["equation"] = f"{','.join(map(''.join, terms))}->{output}"


def _has_unread_axes(graph: Graph, node: Node) -> bool:
    """Only a ReduceSum's are read, and an empty list is then taken for no axis."""
    if (axes := node.input(1)) is None:
        return False
    return node.op != "ReduceSum" or not graph.is_constant(axes) or 0 in axes.shape


def _axes_as_attribute(graph: Graph, node: Node) -> None:
    axes = graph.integers(node.inputs[1])
    if axes is None or not is_static(axes):
        raise Refusal("they are computed")
    listed = {"axes": list(axes)} if axes else {}
    become(graph, node, node.op, node.inputs[:1], keepdims=node.attrs.get("keepdims", 1), **listed)


def _as_group_norm(graph: Graph, node: Node) -> None:
    """One group for each channel is a native layer."""
    if not is_static(node.inputs[1].shape):
        raise Refusal("its number of channels is unknown")
    (channels,) = node.inputs[1].shape
    become(graph, node, "GroupNormalization", node.inputs, num_groups=channels, **node.attrs)


FAULTS = (
    Fault(
        ["Trilu"],
        ONLY_8_6,
        "a Trilu of more than three axes",
        meets=lambda graph, node: (input_rank(node) or 0) > 3,
        workaround=Workaround("a Where", _triangle_by_mask),
        evidence="read in 8.6.0",
    ),
    Fault(
        ["Conv", "Gemm", "RotaryEmbedding", "Slice", "Split", "Squeeze", "Trilu"],
        AFTER_8_6,
        "an omitted last input",
        meets=_omits_the_last_input,
        workaround=Workaround("left out", _drop_omitted_inputs),
        evidence="read in 10.16",
    ),
    Fault(
        None,
        ONLY_8_6,
        "an omitted last input",
        meets=_omits_the_last_input,
        workaround=Workaround("left out", _drop_omitted_inputs),
        evidence="read in 8.6",
    ),
    Fault(
        ["CastLike"],
        ONLY_8_6,
        "this operator",
        workaround=Workaround("a Cast", _cast_to_type),
        evidence="read in 8.6",
    ),
    Fault(
        ["Hardmax"],
        ONLY_8_6,
        "this operator",
        workaround=Workaround("an ArgMax and an Equal", _hardmax_by_argmax),
        evidence="read in 8.6",
    ),
    Fault(
        ["LayerNormalization"],
        ONLY_8_6,
        "a LayerNormalization with no bias",
        meets=lambda graph, node: node.input(2) is None,
        workaround=Workaround("a bias of zeros", _give_bias),
        evidence="seen on 8.6",
    ),
    Fault(
        ["Shape"],
        ONLY_8_6,
        "the `start` and `end` of a Shape",
        meets=lambda graph, node: _shape_bounds(node) != (0, _MOST_AXES),
        silent=True,
        workaround=Workaround("a Slice of the whole shape", _slice_shape),
        evidence="read in 8.6",
    ),
    Fault(
        ["Split"],
        ONLY_8_6,
        "a Split whose `num_outputs` may leave a remainder",
        meets=_splits_unevenly,
        silent=True,
        workaround=Workaround("a list of sizes", _list_split_sizes),
        evidence="read in 8.6",
    ),
    Fault(
        ["Dropout"],
        ONLY_8_6,
        "a Dropout with a mask, whose input it renames",
        meets=lambda graph, node: len(node.outputs) > 1 and not drops_out(graph, node),
        workaround=Workaround("an Identity", _without_mask),
        evidence="seen on 8.6",
    ),
    Fault(
        ["Einsum"],
        _BEFORE_FULL_EINSUM,
        "an ellipsis in an Einsum",
        meets=lambda graph, node: "..." in node.attrs.get("equation", ""),
        workaround=Workaround("a letter for each axis", _name_ellipsis),
        advice="Name every axis.",
        evidence="seen on 8.6; in the changelog of 10.12",
    ),
    Fault(
        ["Einsum"],
        _BEFORE_FULL_EINSUM,
        "an Einsum that broadcasts",
        meets=_broadcast_axes,
        workaround=Workaround("one without those axes", _drop_broadcast_axes),
        evidence="in the operator list of 8.6 and the changelog of 10.12",
    ),
    Fault(
        REDUCTIONS,
        ONLY_8_6,
        "the axes of a reduction as an input",
        meets=_has_unread_axes,
        silent=True,
        workaround=Workaround("an attribute", _axes_as_attribute, is_standard=False),
        advice="Make the axes constant.",
        evidence="read in 8.6",
    ),
    Fault(
        ["InstanceNormalization"],
        ONLY_8_6,
        "InstanceNormalization unless cuDNN 8 is installed",
        meets=lambda graph, node: input_rank(node) in (4, 5, None),
        workaround=Workaround("a GroupNormalization", _as_group_norm, is_standard=False),
        evidence="seen on 8.6",
    ),
)
