"""The padded twin of each tensor, and the steps that the rules share."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TypeAlias

import numpy as np

from onnx_patch.errors import Refusal
from onnx_patch.graph import dims
from onnx_patch.graph.dims import Dim
from onnx_patch.graph.editing import Graph
from onnx_patch.graph.expressions import BOOL, Expression
from onnx_patch.graph.ir import INT32, INT64, DType, Node, Tensor
from onnx_patch.ops.non_zero.spec import NON_ZERO
from onnx_patch.passes.bounded.sizes import Sizes
from onnx_patch.plugin import checks
from onnx_patch.plugin.form import Plugin
from onnx_patch.plugin.nodes import add_results

Rule: TypeAlias = Callable[["Carrier", Node], Sequence[Expression]]
"""Adds the nodes that give the twins of a node's outputs. Raises `Refusal` if there are none."""

ACROSS = "it works across an axis whose length depends on values"
UNEQUAL = "it joins axes whose lengths depend on values, and may differ"


class Carrier:
    """New nodes go beside the model's own, which stay as they are until all have been carried."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self.sizes = graph, Sizes(graph)
        self.twins: dict[str, Expression] = {}
        self.speculative = 0
        """Above 0 in a branch that may not be taken, where any value may be nonsense."""
        self.exits: dict[str, list[Tensor]] = {}
        """What each output of a branch is outside it."""
        self.plugins: dict[Node, tuple[str, str]] = {}
        """The nodes that a plugin replaces, with its name and the reason."""
        self._orders: dict[object, tuple[Expression, Expression]] = {}
        self._indices: dict[object, Expression] = {}

    def twin(self, tensor: Tensor) -> Expression:
        return self.twins.get(tensor.name) or Expression(self.graph, tensor)

    def copy(self, node: Node, others: Mapping[int, Expression] | None = None) -> list[Expression]:
        """The same node on the twins of its inputs, or on `others` by their index."""
        inputs = [
            ((others or {}).get(index) or self.twin(tensor)).tensor if tensor.name else None
            for index, tensor in enumerate(node.inputs)
        ]
        results = self.graph.add_several(node.op, inputs, len(node.outputs), **node.attrs)
        return [Expression(self.graph, tensor) for tensor in results]

    def plugin(self, plugin: Plugin) -> list[Expression]:
        return [Expression(self.graph, tensor) for tensor in add_results(self.graph, plugin)]

    def only_vary(self, node: Node, allowed: Mapping[int, Collection[int]]) -> None:
        """Refuse a node whose inputs vary on other axes than these."""
        for index, tensor in enumerate(node.inputs):
            if tensor.name and not set(self.sizes.varying(tensor)) <= set(allowed.get(index, ())):
                raise Refusal(ACROSS)

    def match(self, first: Sequence[Dim], second: Sequence[Dim]) -> None:
        """Refuse shapes that are not known to agree wherever one of them varies."""
        for a, b in zip(first, second, strict=True):
            if a != b and (self.sizes.varies(a) or self.sizes.varies(b)):
                raise Refusal(UNEQUAL)

    def filled(
        self,
        tensor: Tensor,
        fill: float,
        among: Collection[int] | None = None,
        twin: Expression | None = None,
    ) -> Expression:
        """The twin, with this value in the padding of all axes, or of those `among` some."""
        axes = [a for a in self.sizes.varying(tensor) if among is None or a in among]
        twin = twin or self.twin(tensor)
        if not axes:
            return twin
        mask = self.sizes.mask(tensor.shape, axes)
        if twin.dtype == BOOL and not fill:
            return twin & mask
        if np.isinf(fill):
            return twin.only_where(mask, _minus_infinity(mask, twin.dtype) * -np.sign(fill))
        return choose(mask, twin, twin.constant(fill))

    def order(self, key: object, flags: Callable[[], Expression]) -> tuple[Expression, Expression]:
        """The places of a vector's true elements and then -1, and their count. Once for a key."""
        if key not in self._orders:
            places, count = self.plugin(Plugin(NON_ZERO, (flags().cast(INT32).tensor,)))
            self._orders[key] = places, count
        return self._orders[key]

    def pack(self, x: Expression, axis: int, places: Expression, length: Dim) -> Expression:
        """The rows of `x` that an `order` names, of which there are `length`."""
        places = self.window(places, 0, 0, 1, length)
        return x.op("Gather", places.only_where(places > -1), axis=axis)

    def indices(self, tensor: Tensor, extents: Sequence[Dim]) -> Expression:
        """The twin, counted from the start, and inside the bounds even where it is padding."""
        if (key := (tensor.name, *extents)) not in self._indices:
            given = self.twin(tensor).cast(INT64)
            counts, bounds = self.sizes.counts(extents), self.sizes.bounds(extents)
            if not given.rank:
                counts, bounds = counts.pick(0), bounds.pick(0)
            given = (given + counts).only_where(given < 0, given)
            self._indices[key] = given.only_where((given > -1) & (given < bounds))
        return self._indices[key]

    def window(self, x: Expression, axis: int, start: Dim, step: int, length: Dim) -> Expression:
        """Rows `start`, `start + step` and so on, up to the bound of `length`."""
        extent, bound = x.tensor.shape[axis], self.sizes.bound(length)
        if (start, step, extent) == (0, 1, bound):
            return x
        if isinstance(start, int) and start >= 0 and step > 0:
            end = start + (bound - 1) * step + 1
            if dims.is_nonnegative(extent - end) and dims.is_nonnegative(bound - 1):
                edges = (self.sizes.counts([each]) for each in (start, end, axis, step))
                return x.op("Slice", *edges)
        places = self.sizes.places(length) * step + self.sizes.count(start).cast(INT32)
        inside = (places > -1) & (places < self.sizes.count(extent).cast(INT32))
        return x.op("Gather", places.only_where(inside), axis=axis)


def _minus_infinity(mask: Expression, dtype: DType) -> Expression:
    """Where the mask is false. It is computed, since 8.6 let a constant one pass a threshold."""
    return mask.cast(dtype).op("Log")


def choose(condition: Expression, a: Expression, b: Expression) -> Expression:
    """ONNX Runtime has no Where of booleans."""
    if a.dtype != BOOL:
        return a.only_where(condition, b)
    return (condition & a).op("Or", condition.op("Not") & b)


def extreme(dtype: DType, sign: int) -> float:
    """The least value of a type for a sign of -1, and the greatest for 1."""
    if dtype == BOOL:
        return sign > 0
    if dtype.kind in "iu":
        return np.iinfo(dtype).max if sign > 0 else np.iinfo(dtype).min
    return sign * np.inf


def axis_of(node: Node, default: int) -> int:
    return checks.distinct_axes([node.attrs.get("axis", default)], len(node.inputs[0].shape))[0]
