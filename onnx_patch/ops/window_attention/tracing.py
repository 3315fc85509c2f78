"""Finds what a chain of reshapes, slices and pads does, by running it on element numbers."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from onnx_patch.errors import Refusal
from onnx_patch.graph.dims import is_static
from onnx_patch.graph.editing import Graph
from onnx_patch.graph.inference.shapes import slice_arguments
from onnx_patch.graph.ir import RESHAPES, Node, Tensor
from onnx_patch.matching.constants import constant_value
from onnx_patch.matching.walking import permutation, scaling, zero_padding
from onnx_patch.ops.window_attention.numbering import Numbering

_MAX_DEPTH = 48
MOVES = (*RESHAPES, "Cast", "Concat", "Gather", "Pad", "Slice", "Split", "Transpose")


@dataclass(frozen=True)
class Rearranged:
    """A tensor that is `factor * source.flat[numbers]`, and zero where there is padding."""

    source: Tensor
    numbers: Numbering
    factor: float = 1.0


def is_traceable(tensor: Tensor) -> bool:
    return is_static(tensor.shape) and min(tensor.shape, default=1) > 0


def fixed_shape(tensor: Tensor) -> tuple[int, ...]:
    if not is_traceable(tensor):
        raise Refusal(f"the shape of '{tensor.name}' does not follow from that of its input")
    return tuple(tensor.shape)


class Tracer:
    """It never goes back past `stop`. Given `member`, a MaxPool picks that one of each pool."""

    def __init__(self, graph: Graph, stop: Tensor, member: int | None = None) -> None:
        self._graph, self._stop, self._member = graph, stop, member
        self.pools: list[tuple[int, ...]] = []
        """The sizes of those that it has passed."""
        self._known: dict[str, Rearranged] = {}

    def trace(self, tensor: Tensor, depth: int = _MAX_DEPTH) -> Rearranged:
        """Goes back as far as elements are only moved or scaled."""
        if tensor.name not in self._known:
            shape = fixed_shape(tensor)
            node = None if tensor is self._stop else self._graph.producer(tensor)
            moved = self._through(node, tensor, depth - 1) if node and depth else None
            self._known[tensor.name] = moved or Rearranged(tensor, Numbering.of(shape))
        return self._known[tensor.name]

    def shapes_seen(self, source: Tensor) -> Iterator[tuple[int, ...]]:
        """The shapes that the elements of `source` have taken so far."""
        return (r.numbers.shape for r in self._known.values() if r.source is source)

    def descendants(self, source: Tensor) -> Iterator[tuple[Tensor, Numbering]]:
        """`source` and each rearrangement of it, nearest first."""
        queue = {source.name: source}
        pending = [source]
        for tensor in pending:
            traced = self.trace(tensor)
            if traced.source is not source or traced.factor != 1:
                continue
            yield tensor, traced.numbers
            for node in self._graph.consumers(tensor):
                for output in node.outputs if node.is_op(*MOVES) else ():
                    if output.name not in queue and is_traceable(output):
                        queue[output.name] = output
                        pending.append(output)

    def _through(self, node: Node, output: Tensor, depth: int) -> Rearranged | None:
        if node.is_op("MaxPool") and output is node.outputs[0] and self._member is not None:
            return self._through_pool(node, self.trace(node.inputs[0], depth), self._member)
        scaled = scaling(self._graph, node)
        if not scaled and not node.is_op(*MOVES):
            return None
        operands = [scaled[0] if scaled else node.inputs[0]]
        if node.op == "Concat":
            # A roll by zero is written with an empty slice.
            operands = [t for t in node.inputs if 0 not in (t.shape or ())]
        if not operands or not all(t.dtype == output.dtype for t in operands):
            return None
        first, *others = traced = [self.trace(operand, depth) for operand in operands]
        if any(r.source is not first.source or r.factor != first.factor for r in others):
            return None
        moved = self._move(node, output, [r.numbers for r in traced])
        if moved is None or moved.shape != tuple(output.shape):
            return None
        return Rearranged(first.source, moved, first.factor * (scaled[1] if scaled else 1))

    def _through_pool(self, node: Node, given: Rearranged, member: int) -> Rearranged | None:
        size, attributes = tuple(node.attrs["kernel_shape"]), node.attrs
        plain = set(attributes.get("dilations", [1])) == {1} and not any(attributes.get("pads", []))
        plain = plain and attributes.get("auto_pad", "NOTSET") in ("NOTSET", "VALID")
        if not plain or len(size) != 2 or tuple(attributes.get("strides", (1, 1))) != size:
            return None
        numbers = given.numbers
        if given.factor != 1 or any(map(operator.mod, numbers.shape[2:], size)):
            return None
        for axis, first in enumerate(divmod(member, size[1]), 2):
            numbers = numbers.picked(axis, np.arange(first, numbers.shape[axis], size[axis - 2]))
        self.pools.append(size)
        return Rearranged(given.source, numbers)

    def _move(self, node: Node, output: Tensor, operands: list[Numbering]) -> Numbering | None:
        numbers, axis = operands[0], node.attrs.get("axis", 0)
        if node.op == "Concat":
            return Numbering.joined(operands, axis)
        if node.op == "Transpose":
            return numbers.transposed(*permutation(node) or ())
        if node.op == "Gather":
            indices = constant_value(self._graph, node.inputs[1])
            return None if indices is None else numbers.picked(axis, indices)
        if node.op == "Split":
            index = [tensor.name for tensor in node.outputs].index(output.name)
            start = sum(tensor.shape[axis] for tensor in node.outputs[:index])
            return numbers.picked(axis, np.arange(start, start + output.shape[axis]))
        if node.op == "Slice":
            cuts = slice_arguments(self._graph, node)
            if cuts is None or not all(map(is_static, cuts)):
                return None
            for axis, start, end, step in cuts:
                # Going backwards, ONNX clamps a start before the first element to it.
                extent = numbers.shape[axis]
                cut = slice(max(start, -extent), end, step)  # type: ignore[type-var]
                numbers = numbers.picked(axis, np.arange(*cut.indices(extent)))
            return numbers
        if node.op == "Pad":
            if (widths := zero_padding(self._graph, node)) is None:
                return None
            for axis, (before, after) in enumerate(widths):
                if before or after:
                    places = np.arange(-before, numbers.shape[axis] + after)
                    numbers = numbers.picked(axis, places, padded=True)
            return numbers
        return numbers.reshaped(*output.shape)
