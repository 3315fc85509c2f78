"""What a dim comes to in a run, and what it can come to at most."""

from __future__ import annotations

from collections.abc import Iterable

from onnx_patch.errors import Refusal
from onnx_patch.graph import dims
from onnx_patch.graph.dims import Dim, Shape
from onnx_patch.graph.editing import Graph
from onnx_patch.graph.expressions import Expression, concat
from onnx_patch.graph.ir import INT32, INT64, Tensor

_UNKNOWN = "no bound is known for the shape of its result"
_INTEGER_MIN_OPSET = 12


class Sizes:
    """A dim varies if it depends on values, and is steady if the inputs' shapes decide it."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._bounds: dict[Dim, Dim] = {}
        self._counts: dict[Dim, Expression] = {}
        self._masks: dict[Dim, Expression] = {}
        self._steady: dict[Dim, tuple[Tensor, bool, int]] = {}
        """Where each was first seen: a tensor, whether in its shape or its values, and where."""
        self._smallest, self._largest = dims.Valuation(), dims.Valuation()
        for tensor in graph.main.inputs:
            for axis, dim in enumerate(tensor.shape or ()):
                if not isinstance(dim, int):
                    shapes = graph.profile.get(tensor.name)
                    self._largest.bind(dim, shapes[2][axis] if shapes else 1)
                    if shapes:
                        self._smallest.bind(dim, shapes[0][axis])

    def learn(self, tensor: Tensor) -> None:
        """The tensor's extents, and any sizes that it holds, are steady."""
        held = self._graph.facts.symbolic.get(tensor.name)
        for in_shape, found in ((True, tensor.shape), (False, None if held is None else held.flat)):
            for place, dim in enumerate(() if found is None else found):
                if not isinstance(dim, int):
                    self._steady.setdefault(dim, (tensor, in_shape, place))

    def declare(self, dim: Dim, count: Expression, bound: Dim) -> None:
        self._counts[dim], self._bounds[dim] = count.cast(INT64), bound

    def knows(self, values: Iterable[Dim]) -> bool:
        return all(
            isinstance(dim, int)
            or dim in self._steady
            or dim in self._bounds
            or ((parts := dims.split(dim)) is not None and self.knows(parts[1:]))
            for dim in values
        )

    def varies(self, dim: Dim) -> bool:
        if isinstance(dim, int) or dim in self._steady:
            return False
        if dim in self._bounds:
            return True
        if (parts := dims.split(dim)) is None:
            raise Refusal(_UNKNOWN)
        return self.varies(parts[1]) | self.varies(parts[2])

    def varying(self, tensor: Tensor) -> list[int]:
        if tensor.shape is None or tensor.dtype is None:
            raise Refusal(f"the shape of '{tensor.name}' is unknown")
        return [axis for axis, dim in enumerate(tensor.shape) if self.varies(dim)]

    def bound(self, dim: Dim) -> Dim:
        return self._range(dim)[1]

    def largest(self, dim: Dim) -> int:
        """The bound at the profile's largest shapes. What no profile gives counts as 1."""
        return self._largest(self.bound(dim)) or 1

    def may_vanish(self, dim: Dim) -> bool:
        """Whether the bound is 0 at the profile's smallest shapes. Padding needs a row to read."""
        return self._smallest(self.bound(dim)) == 0

    def count(self, dim: Dim) -> Expression:
        """The dim's value in a run, as a vector of one int64."""
        if dim not in self._counts:
            self._counts[dim] = self._compute(dim)
        return self._counts[dim]

    def counts(self, shape: Iterable[Dim]) -> Expression:
        return concat([self.count(dim) for dim in shape] or [self._constant([])], 0)

    def bounds(self, shape: Iterable[Dim]) -> Expression:
        return self.counts(map(self.bound, shape))

    def places(self, dim: Dim) -> Expression:
        """0, 1, ... below the dim's bound, in int32."""
        end = self.bounds([dim]).pick(0)
        places = end.ints(0).op("Range", end, 1).cast(INT32)
        if places.known is None:
            places.tensor.shape = (self.bound(dim),)
        return places

    def mask(self, shape: Shape, axes: Iterable[int]) -> Expression:
        """False in the padding of these axes. It has the shape's rank, and broadcasts."""
        result = None
        for axis in axes:
            if (dim := shape[axis]) not in self._masks:
                self._masks[dim] = self.places(dim) < self.count(dim).cast(INT32)
            others = [other for other in range(len(shape)) if other != axis]
            mask = self._masks[dim].unsqueeze(*others) if others else self._masks[dim]
            result = mask if result is None else result & mask
        assert result is not None
        return result

    def _constant(self, values: list[int]) -> Expression:
        return Expression(self._graph, self._graph.add_constant(values, INT64))

    def _compute(self, dim: Dim) -> Expression:
        if isinstance(dim, int):
            return self._constant([dim])
        if dim in self._steady:
            tensor, in_shape, place = self._steady[dim]
            source = Expression(self._graph, tensor)
            return (
                (source.op("Shape") if in_shape else source.reshape(-1)).pick([place]).cast(INT64)
            )
        if (parts := dims.split(dim)) is None:
            raise Refusal(_UNKNOWN)
        op, a, b = parts[0], self.count(parts[1]), self.count(parts[2])
        if op in ("Min", "Max") and self._graph.opset < _INTEGER_MIN_OPSET:
            return concat([a, b], 0).op(f"Reduce{op}")
        return a.op(op, b)

    def _range(self, dim: Dim) -> tuple[Dim, Dim]:
        if not self.varies(dim):
            return dim, dim
        if (parts := dims.split(dim)) is None:
            return 0, self._bounds[dim]
        op, (a, b), (c, d) = parts[0], self._range(parts[1]), self._range(parts[2])
        if op == "Add":
            return a + c, b + d
        if op in ("Min", "Max"):
            choose = dims.minimum if op == "Min" else dims.maximum
            return choose(a, c), choose(b, d)
        if op == "Mul" and isinstance(parts[2], int):
            return (a * c, b * c) if parts[2] > 0 else (b * c, a * c)
        if op == "Mul" and dims.is_nonnegative(a) and dims.is_nonnegative(c):
            return a * c, b * d
        if op == "Div" and isinstance(parts[2], int) and parts[2] > 0:
            return dims.truncating_divide(a, c), dims.truncating_divide(b, c)
        raise Refusal(_UNKNOWN)
