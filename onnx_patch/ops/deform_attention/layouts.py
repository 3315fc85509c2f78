"""Follows named indices through reshapes, transposes and cuts, without knowing their extents.

A tensor's elements are numbered by a sequence of factors, the slowest first. A Reshape keeps that
sequence and a Transpose permutes it, so no array is made and the extents may be symbols.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias

from onnx_patch.graph.dims import Dim, Shape, product
from onnx_patch.graph.editing import Graph
from onnx_patch.graph.inference.shapes import slice_arguments
from onnx_patch.graph.ir import FLOAT_TYPES, RESHAPES, Node, Tensor
from onnx_patch.matching.walking import either_order, permutation, scalar, scaling, written_by


class Factor(NamedTuple):
    """`size` steps of `stride` along the named index."""

    name: str
    size: Dim
    stride: int = 1


Order: TypeAlias = tuple[Factor, ...]


def order_of(**sizes: Dim) -> Order:
    return tuple(Factor(name, size) for name, size in sizes.items() if size != 1)


def size_of(order: Order, name: str) -> Dim:
    return product(factor.size for factor in order if factor.name == name)


def is_ordered(order: Order, names: Sequence[str]) -> bool:
    ranks = [(names.index(factor.name), -factor.stride) for factor in order]
    return ranks == sorted(ranks)


def by_axis(order: Order, shape: Shape | None) -> list[Order] | None:
    """The factors of each axis, with the extents that `shape` gives them.

    One axis needs no proof of its extent: it holds whatever the others leave.
    """
    if shape is None or 0 in shape:
        return None
    front: list[Order] = []
    back: list[Order] = []
    rest = order
    while len(front) < len(shape) and (taken := _take(rest, shape[len(front)], 0)):
        front.append(taken[0])
        rest = taken[1]
    while len(front) + len(back) < len(shape) and (taken := _take(rest, shape[~len(back)], -1)):
        back.append(taken[0])
        rest = taken[1]
    if len(front) + len(back) == len(shape) - 1:
        return [*front, _resized(rest, shape[len(front)]), *reversed(back)]
    return None if rest or len(front) + len(back) < len(shape) else [*front, *reversed(back)]


def _take(order: Order, extent: Dim, end: int) -> tuple[Order, Order] | None:
    """Splits off the factors at one end, 0 or -1, whose sizes multiply to `extent`."""
    rest, taken = list(order), []
    while extent != 1:
        if not rest:
            return None
        name, size, stride = factor = rest.pop(end)
        if extent // size * size != extent:
            if not isinstance(size, int) or not isinstance(extent, int) or size % extent:
                return None
            inner = extent if end else size // extent
            parts = [Factor(name, size // inner, stride * inner), Factor(name, inner, stride)]
            factor = parts.pop(end)
            rest = [*rest, *parts] if end else [*parts, *rest]
        taken.append(factor)
        extent //= factor.size
    return tuple(taken[::-1] if end else taken), tuple(rest)


def _resized(factors: Order, extent: Dim) -> Order:
    """Where one size is unknown, `extent` is another name for it."""
    fixed = product(factor.size for factor in factors if isinstance(factor.size, int))
    unknown = [factor for factor in factors if not isinstance(factor.size, int)]
    if len(unknown) != 1 or extent // fixed * fixed != extent:
        return factors
    resized = (f._replace(size=extent // fixed) if f in unknown else f for f in factors)
    return tuple(factor for factor in resized if factor.size != 1)


def _flat(axes: Sequence[Order]) -> Order:
    """Parts of one index that are side by side again become one."""
    factors: list[Factor] = []
    for factor in (factor for axis in axes for factor in axis):
        name, size, stride = factor
        if factors and (factors[-1].name, factors[-1].stride) == (name, size * stride):
            factor = Factor(name, factors.pop().size * size, stride)
        factors.append(factor)
    return tuple(factors)


@dataclass(frozen=True)
class Layout:
    """What was traced is `scale * tensor + shift`, and `order` numbers the tensor's elements."""

    tensor: Tensor
    order: Order
    scale: float = 1
    shift: float = 0

    def moved(self, tensor: Tensor, axes: Sequence[int] | None = None) -> Layout | None:
        """In `tensor`, which is a reshape of this one, or else has its `axes` in that order."""
        if axes is None:
            grouped = by_axis(self.order, tensor.shape)
            return replace(self, tensor=tensor, order=_flat(grouped or [self.order]))
        grouped = by_axis(self.order, self.tensor.shape)
        if grouped is None or sorted(axes) != list(range(len(grouped))):
            return None
        return replace(self, tensor=tensor, order=_flat([grouped[axis] for axis in axes]))


def descendants(graph: Graph, layout: Layout) -> Iterator[Layout]:
    """`layout`, and each rearrangement that is the only use of the one before."""
    step: Layout | None = layout
    while step:
        yield step
        readers = [node for node in graph.consumers(step.tensor) if not node.is_op("Shape")]
        if len(readers) != 1 or graph.is_output(step.tensor) or not readers[0].outputs:
            return
        output = readers[0].outputs[0]
        if written_by(graph, output, *RESHAPES, "Cast") and output.dtype in FLOAT_TYPES:
            step = step.moved(output)
        elif written_by(graph, output, "Transpose"):
            step = step.moved(output, permutation(readers[0]) or ())
        else:
            return


def ancestors(graph: Graph, layout: Layout, *, arithmetic: bool) -> list[Layout]:
    """`layout`, and each tensor that it was rearranged from. `arithmetic` lets values change."""
    chain = [layout]
    while step := _before(graph, chain[-1]) or (
        arithmetic and _before_arithmetic(graph, chain[-1])
    ):
        chain.append(step)
    return chain


def _before(graph: Graph, layout: Layout) -> Layout | None:
    node = written_by(graph, layout.tensor, *RESHAPES, "Cast", "Slice", "Transpose")
    if node is None:
        return None
    source = node.inputs[0]
    if node.op == "Transpose":
        axes = permutation(node) or ()
        return layout.moved(source, sorted(range(len(axes)), key=axes.__getitem__))
    if node.op == "Slice":
        cuts = slice_arguments(graph, node)
        if not cuts or any(cut[3] != 1 for cut in cuts) or source.shape != layout.tensor.shape:
            return None
    return layout.moved(source) if source.dtype in FLOAT_TYPES else None


def _before_arithmetic(graph: Graph, layout: Layout) -> Layout | None:
    node = written_by(graph, layout.tensor, "Add", "Div", "Mul", "Sub")
    step = None
    if node and (scaled := scaling(graph, node)):
        step = replace(layout, tensor=scaled[0], scale=layout.scale * scaled[1])
    elif node and node.op in ("Add", "Sub"):
        for operand, other in either_order(node):
            term = scalar(graph, other)
            if term is not None and (node.op == "Add" or other is node.inputs[1]):
                shift = layout.shift + layout.scale * (term if node.op == "Add" else -term)
                step = replace(layout, tensor=operand, shift=shift)
    return step


class _Cut(NamedTuple):
    whole: Layout
    axis: int
    start: Dim
    end: Dim


def rejoined(graph: Graph, parts: Sequence[Layout], name: str) -> Layout | None:
    """The tensor whose first cuts along the named index, one after another, are `parts`."""
    cuts = [cut for part in parts if (cut := _cut(graph, part, name))]
    if len(cuts) < len(parts):
        return None

    def identity(cut: _Cut) -> object:
        steps = [(factor.name, factor.stride) for factor in cut.whole.order]
        return cut.whole.tensor.name, cut.axis, cut.whole.scale, cut.whole.shift, steps

    alike = all(identity(cut) == identity(cuts[0]) for cut in cuts)
    adjoining = [cut.start for cut in cuts] == [0, *(cut.end for cut in cuts[:-1])]
    return cuts[0].whole if alike and adjoining else None


def _cut(graph: Graph, part: Layout, name: str) -> _Cut | None:
    node = written_by(graph, part.tensor, "Gather", "Slice", "Split")
    axes = by_axis(part.order, part.tensor.shape)
    if node is None or axes is None or not (shape := node.inputs[0].shape):
        return None
    bounds = _bounds(graph, node, part.tensor)
    if bounds is None or not -len(shape) <= bounds[0] < len(shape):
        return None
    axis, size = bounds[0] % len(shape), size_of(part.order, name)
    if node.op == "Gather":
        axes.insert(axis, ())
    if len(axes) != len(shape) or 0 in shape:
        return None
    if axes[axis] == (Factor(name, size),):
        whole = Factor(name, shape[axis])
    elif not axes[axis] and isinstance(size, int):
        whole = Factor(name, shape[axis], size)
    else:
        return None
    axes[axis] = () if whole.size == 1 else (whole,)
    return _Cut(replace(part, tensor=node.inputs[0], order=_flat(axes)), axis, *bounds[1:])


def _bounds(graph: Graph, node: Node, part: Tensor) -> tuple[int, Dim, Dim] | None:
    """The axis, and the start and the end of `part` on it."""
    axis = node.attrs.get("axis", 0)
    if node.op == "Slice":
        cuts = slice_arguments(graph, node) or ()
        return cuts[0][:3] if len(cuts) == 1 and cuts[0][3] == 1 else None
    if node.op == "Gather":
        index = graph.integers(node.inputs[1]) if node.inputs[1].shape == () else None
        return (axis, index[0], index[0] + 1) if index else None
    start: Dim = 0
    for output in node.outputs:
        if output.shape is None or not -len(output.shape) <= axis < len(output.shape):
            break
        if output is part:
            return axis, start, start + output.shape[axis]
        start += output.shape[axis]
    return None
