"""Nodes that TensorRT refuses or misreads in one spelling, and takes in another valid one."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any

import ml_dtypes

from onnx_patch.errors import Refusal
from onnx_patch.fault import READ, READ_AND_SEEN, Fault, Workaround, input_rank
from onnx_patch.graph.dims import is_static
from onnx_patch.graph.editing import Graph
from onnx_patch.graph.expressions import Expression
from onnx_patch.graph.ir import FLOAT_TYPES, INT32, Node, Tensor
from onnx_patch.releases import EVERY, Releases
from onnx_patch.tensorrt.rewrites.writing import ranked, refuse_reading, replace, require_opset

# What each reduction does to an element when it has no axis to reduce.
REDUCTIONS = {
    "ReduceL1": "Abs",
    "ReduceL2": "Abs",
    "ReduceLogSum": "Log",
    "ReduceSumSquare": "Mul",
    **dict.fromkeys(
        ("ReduceLogSumExp", "ReduceMax", "ReduceMean", "ReduceMin", "ReduceProd", "ReduceSum"),
        "Identity",
    ),
}


def become(graph: Graph, node: Node, op: str, inputs: Sequence[Tensor], **attributes: Any) -> None:
    graph.add_node(op, inputs, list(node.outputs), attributes, name=node.name)


def first_input(graph: Graph, node: Node) -> Expression:
    require_opset(graph)
    return Expression(graph, node.inputs[0])


def _is_empty(tensor: Tensor | None) -> bool:
    return tensor is not None and tensor.shape is not None and 0 in tensor.shape


def _drop_statistics(graph: Graph, node: Node) -> None:
    refuse_reading(graph, node.outputs[1:], "them")
    while len(node.outputs) > 1:
        node.outputs.pop()


def _drop_reduction(graph: Graph, node: Node) -> None:
    del node.attrs["reduction"]


def _drop_sizes(graph: Graph, node: Node) -> None:
    node.inputs.pop()


def _copy_condition(graph: Graph, node: Node) -> None:
    node.inputs[1] = graph.add("Identity", [node.inputs[1]])


def _state_upper(graph: Graph, node: Node) -> None:
    node.attrs["upper"] = 1


def _reduces_nothing(graph: Graph, node: Node) -> bool:
    no_axes = node.input(1) is None or _is_empty(node.input(1))
    return bool(node.attrs.get("noop_with_empty_axes")) and no_axes


def _elementwise_reduction(graph: Graph, node: Node) -> None:
    op = REDUCTIONS[node.op]
    become(graph, node, op, node.inputs[:1] * (2 if op == "Mul" else 1))


def _reduce_integers(graph: Graph, node: Node) -> None:
    x = first_input(graph, node).cast(INT32)
    reduced = Expression(graph, graph.add(node.op, [x.tensor, *node.inputs[1:]], **node.attrs))
    replace(node, (reduced > 0))


def _vector_as_row(graph: Graph, node: Node) -> None:
    product = first_input(graph, node).unsqueeze(0) @ Expression(graph, node.inputs[1])
    replace(node, product.pick(0, -2))


def _place_in_a_row(graph: Graph, node: Node) -> None:
    place = first_input(graph, node).unsqueeze(0).op(node.op, **{**node.attrs, "axis": 1})
    replace(node, place.pick(0))


def _shift_by_maximum(graph: Graph, node: Node) -> None:
    """log(sum(exp(x))) = log(sum(exp(x - m))) + m, where m is the maximum, but finite."""
    x, listed = first_input(graph, node), node.input(1)
    axes: Any = node.attrs.get("axes", ()) if listed is None else graph.integers(listed)
    if not is_static(axes):
        raise Refusal("its axes are computed")

    def reduced(values: Expression, op: str, keep: int) -> Expression:
        if axes and graph.opset >= (13 if op == "ReduceSum" else 18):
            return values.op(op, x.ints(axes), keepdims=keep)
        return values.op(op, keepdims=keep, **({"axes": list(axes)} if axes else {}))

    most = float(ml_dtypes.finfo(x.dtype).max)  # type: ignore[no-untyped-call]
    shift, keep = reduced(x, "ReduceMax", 1).clamp(-most, most), node.attrs.get("keepdims", 1)
    logarithm = reduced((x - shift).op("Exp"), "ReduceSum", keep).op("Log")
    replace(node, logarithm + (shift if keep else reduced(shift, "ReduceMax", 0)))


def _state_sampling_ratio(graph: Graph, node: Node) -> None:
    node.attrs["sampling_ratio"] = 0


def _pool_magnitudes(graph: Graph, node: Node) -> None:
    node.inputs[0] = graph.add("Abs", node.inputs[:1])


def _may_pool_negatives(graph: Graph, node: Node) -> bool:
    source = graph.producer(node.inputs[0])
    return node.attrs.get("p", 2) % 2 == 1 and not (source and source.is_op("Abs"))


def _window(node: Node) -> list[tuple[int, int, int, int]]:
    """For each axis: the kernel's size, its stride, and the padding before and after."""
    kernel = node.attrs.get("kernel_shape", ())
    pads = node.attrs.get("pads", [0] * 2 * len(kernel))
    strides = node.attrs.get("strides", [1] * len(kernel))
    return list(zip(kernel, strides, pads, pads[len(kernel) :], strict=False))


def _may_overrun(graph: Graph, node: Node) -> bool:
    """ONNX drops such a window, and TensorRT keeps it."""
    is_explicit = node.attrs.get("auto_pad", "NOTSET") in ("NOTSET", "VALID")
    if not (node.attrs.get("ceil_mode") and is_explicit) or is_dilated(graph, node):
        return False
    extents = itertools.chain((node.inputs[0].shape or ())[2:], itertools.repeat(None))
    for (size, stride, before, after), extent in zip(_window(node), extents, strict=False):
        if not (isinstance(extent, int) and stride):
            overruns = after + stride > size
        else:
            last_start = math.ceil((before + extent + after - size) / stride) * stride
            overruns = last_start >= before + extent
        if overruns:
            return True
    return False


def _pad_for_ceiling(graph: Graph, node: Node) -> None:
    window = _window(node)
    starts = [before for _, _, before, _ in window]
    ends = [min(after + stride, size) - 1 for size, stride, _, after in window]
    if node.attrs.get("count_include_pad"):
        # The model's own padding counts towards the mean, and what is added here must not.
        margins = {2 + axis: (before, after) for axis, (_, _, before, after) in enumerate(window)}
        node.inputs[0] = ranked(graph, node.inputs[0]).grow(margins).tensor
        starts = [0] * len(window)
        ends = [max(end - after, 0) for end, (_, _, _, after) in zip(ends, window, strict=True)]
        node.attrs["count_include_pad"] = 0
    node.attrs.pop("auto_pad", None)
    node.attrs.update(ceil_mode=0, pads=starts + ends)


def is_dilated(graph: Graph, node: Node) -> bool:
    return any(dilation != 1 for dilation in node.attrs.get("dilations", ()))


def _has_crossed_bounds(graph: Graph, node: Node) -> bool:
    low, high = (graph.constant(node.input(index)) for index in (1, 2))
    return low is not None and high is not None and bool((low > high).any())


def _uncross_bounds(graph: Graph, node: Node) -> None:
    node.inputs[1] = node.inputs[2]


def _state_kernel_shape(graph: Graph, node: Node) -> None:
    if (shape := node.inputs[1].shape) is None or not is_static(shape[2:]):
        raise Refusal("the size of its kernel is not fixed")
    node.attrs["kernel_shape"] = list(shape[2:])


def _power_without_integers(graph: Graph, node: Node) -> None:
    base, exponent = (ranked(graph, tensor) for tensor in node.inputs)
    if base.dtype.kind != "i":
        replace(node, base.op("Pow", exponent.cast(base.dtype)))
    elif exponent.known is not None and not exponent.rank and exponent.known in range(1, 9):
        replace(node, functools.reduce(operator.mul, [base] * int(exponent.known)))
    else:
        raise Refusal("the workaround takes only a constant exponent from 1 to 8")


FAULTS = (
    Fault(
        ["Trilu"],
        EVERY,
        "Trilu without `upper`",
        meets=lambda graph, node: "upper" not in node.attrs,
        silent=True,
        workaround=Workaround("`upper=1`", _state_upper),
        evidence=READ_AND_SEEN,
    ),
    Fault(
        ["ScatterND"],
        Releases((10, 0), (10, 8)),
        '`reduction="none"` written out',
        meets=lambda graph, node: node.attrs.get("reduction") == "none",
        workaround=Workaround("left out", _drop_reduction),
        evidence=READ,
    ),
    Fault(
        ["Resize"],
        EVERY,
        "a Resize with scales beside an empty `sizes`",
        meets=lambda graph, node: _is_empty(node.input(3)),
        workaround=Workaround("left out", _drop_sizes),
        evidence="read in 10.10 and 10.16; seen on 8.6 and RTX",
    ),
    Fault(
        REDUCTIONS,
        EVERY,
        "a reduction over no axes",
        meets=_reduces_nothing,
        silent=True,
        workaround=Workaround("what it does to each element", _elementwise_reduction),
        evidence=READ,
    ),
    Fault(
        ["ReduceMax", "ReduceMin"],
        EVERY,
        "a reduction of booleans",
        meets=lambda graph, node: node.inputs[0].dtype == bool,
        workaround=Workaround("one of integers", _reduce_integers),
        evidence="read in 10.10; seen on RTX",
    ),
    Fault(
        ["LayerNormalization"],
        EVERY,
        "a LayerNormalization that lists unused outputs",
        meets=lambda graph, node: len(node.outputs) > 1,
        workaround=Workaround("left out", _drop_statistics),
        evidence="seen on RTX",
    ),
    Fault(
        ["MatMul"],
        EVERY,
        "the product of a vector and a batch of matrices",
        meets=lambda graph, node: input_rank(node) == 1 and (input_rank(node, 1) or 0) > 2,
        workaround=Workaround("that of a row", _vector_as_row),
        evidence="seen on RTX",
    ),
    Fault(
        ["ArgMax", "ArgMin", "Hardmax"],
        EVERY,
        "this operator on a vector",
        meets=lambda graph, node: input_rank(node) == 1,
        workaround=Workaround("that of a row", _place_in_a_row),
        evidence="seen on RTX",
    ),
    Fault(
        ["ReduceLogSumExp"],
        EVERY,
        "ReduceLogSumExp of values whose exponentials overflow or vanish",
        meets=lambda graph, node: node.inputs[0].dtype in FLOAT_TYPES,
        is_doubt=True,
        workaround=Workaround("that of their distances from the maximum", _shift_by_maximum),
        evidence="read in 8.6 and 10.16",
    ),
    Fault(
        ["RoiAlign"],
        EVERY,
        "RoiAlign without `sampling_ratio`",
        meets=lambda graph, node: "sampling_ratio" not in node.attrs,
        silent=True,
        workaround=Workaround("`sampling_ratio=0`", _state_sampling_ratio),
        evidence=READ,
    ),
    Fault(
        ["GlobalLpPool"],
        EVERY,
        "negative values under an odd `p`",
        meets=_may_pool_negatives,
        silent=True,
        workaround=Workaround("an Abs first", _pool_magnitudes),
        evidence="read in 10.16",
    ),
    Fault(
        ["Loop"],
        EVERY,
        "a Loop whose condition is an input of the model, which it renames",
        meets=lambda graph, node: any(node.input(1) is tensor for tensor in graph.main.inputs),
        workaround=Workaround("a copy of that input", _copy_condition),
        evidence="read in 10.10; seen on RTX",
    ),
    Fault(
        ["AveragePool", "MaxPool"],
        EVERY,
        "a `ceil_mode` whose last window may start in the padding",
        meets=_may_overrun,
        silent=True,
        workaround=Workaround("more padding at the end, with no `ceil_mode`", _pad_for_ceiling),
        evidence="seen on 8.6 and RTX",
    ),
    Fault(
        ["Clip"],
        EVERY,
        "a Clip whose minimum is above its maximum",
        meets=_has_crossed_bounds,
        is_doubt=True,
        workaround=Workaround("both at the maximum", _uncross_bounds),
        evidence="seen on 8.6",
    ),
    Fault(
        ["Conv"],
        Releases(last=(10, 3)),
        "a Conv with computed weights and no `kernel_shape`",
        meets=lambda graph, node: (
            not ("kernel_shape" in node.attrs or graph.is_constant(node.inputs[1]))
        ),
        workaround=Workaround("one that states it", _state_kernel_shape),
        evidence="seen on 8.6; in the changelog of 10.4",
    ),
    Fault(
        ["Pow"],
        Releases(last=(10, 11)),
        "a Pow of integers",
        meets=lambda graph, node: any(
            t.dtype is not None and t.dtype.kind == "i" for t in node.inputs
        ),
        workaround=Workaround("one of floats, or a product", _power_without_integers),
        advice="Cast its inputs to float32.",
        evidence="seen on 8.6; in the changelogs of 10.8 and 10.12",
    ),
)
