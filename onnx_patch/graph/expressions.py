"""Array expressions that add standard nodes, for any opset from 11.

Whatever is constant folds as it is written, so one expression serves static and dynamic shapes.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

from onnx_patch.errors import ModelError
from onnx_patch.graph.editing import Graph
from onnx_patch.graph.inference.shapes import ENDLESS
from onnx_patch.graph.ir import FLOAT32, INT64, Array, DType, Tensor, element_type

Operand: TypeAlias = "Expression | float"
Extent: TypeAlias = "Expression | int"
BOOL: DType = np.dtype(bool)


@dataclass(frozen=True, eq=False)
class Expression:
    graph: Graph
    tensor: Tensor

    @property
    def dtype(self) -> DType:
        return FLOAT32 if self.tensor.dtype is None else self.tensor.dtype

    @property
    def rank(self) -> int:
        if self.tensor.shape is None:
            raise ModelError(f"the rank of '{self.tensor.name}' is unknown: declare its shape")
        return len(self.tensor.shape)

    @property
    def known(self) -> Array | None:
        return self.graph.constant(self.tensor)

    def constant(self, values: npt.ArrayLike, dtype: DType | None = None) -> Expression:
        return Expression(self.graph, self.graph.add_constant(values, dtype or self.dtype))

    def lift(self, operand: Operand, dtype: DType | None = None) -> Expression:
        return operand if isinstance(operand, Expression) else self.constant(operand, dtype)

    def op(self, op: str, *operands: Operand | None, **attributes: Any) -> Expression:
        """The node `op` with this as its first input. Plain numbers take this value's type."""
        others = [None if other is None else self.lift(other).tensor for other in operands]
        return Expression(self.graph, self.graph.add(op, [self.tensor, *others], **attributes))

    def __add__(self, other: Operand) -> Expression:
        return self if other == 0 else self.op("Add", other)

    def __sub__(self, other: Operand) -> Expression:
        return self if other == 0 else self.op("Sub", other)

    def __mul__(self, other: Operand) -> Expression:
        return self if other == 1 else self.op("Mul", other)

    def __truediv__(self, other: Operand) -> Expression:
        return self if other == 1 else self.op("Div", other)

    def __rsub__(self, other: float) -> Expression:
        return self.lift(other).op("Sub", self)

    def __lt__(self, other: Operand) -> Expression:
        return self.op("Less", other)

    def __gt__(self, other: Operand) -> Expression:
        return self.op("Greater", other)

    def __and__(self, other: Expression) -> Expression:
        return self.op("And", other)

    def __matmul__(self, other: Expression) -> Expression:
        return self.op("MatMul", other)

    def only_where(self, condition: Expression, otherwise: Operand = 0) -> Expression:
        return condition.op("Where", self, self.lift(otherwise))

    def floor(self) -> Expression:
        return self.op("Floor")

    def clamp(self, low: Operand, high: Operand) -> Expression:
        return self.op("Max", low).op("Min", high)

    def wrap(self, period: Expression) -> Expression:
        """Whole numbers modulo `period`. The half keeps an inexact division on the right side."""
        return self - ((self + 0.5) / period).floor() * period

    def cast(self, dtype: DType) -> Expression:
        return self if self.tensor.dtype is dtype else self.op("Cast", to=element_type(dtype))

    def ints(self, values: Sequence[int] | int) -> Expression:
        return self.constant(values, INT64)

    def vector(self, extents: Sequence[Extent]) -> Expression:
        """Integer scalars side by side."""
        return concat([self.lift(e, INT64).op("Reshape", self.ints([1])) for e in extents], 0)

    def extent(self, axis: int) -> Expression:
        return self.op("Shape").pick(axis)

    def pick(self, index: int | Sequence[int], axis: int = 0) -> Expression:
        return self.op("Gather", self.ints(index), axis=axis)

    def count_up(self) -> Expression:
        """0, 1, ... below this integer scalar, in float32."""
        return self.ints(0).op("Range", self, 1).cast(FLOAT32)

    def reshape(self, *extents: Extent) -> Expression:
        return self.op("Reshape", self.vector(extents))

    def transpose(self, *order: int) -> Expression:
        return self.op("Transpose", perm=list(order))

    def unsqueeze(self, *axes: int) -> Expression:
        if self.graph.opset < 13:
            return self.op("Unsqueeze", axes=list(axes))
        return self.op("Unsqueeze", self.ints(axes))

    def sum(self, axis: int, *, keep: bool = False) -> Expression:
        if self.graph.opset < 13:
            return self.op("ReduceSum", axes=[axis], keepdims=int(keep))
        return self.op("ReduceSum", self.ints([axis]), keepdims=int(keep))

    def crop(self, margins: Mapping[int, tuple[int, int]], step: int = 1) -> Expression:
        """Drop so many elements from the start and the end of each axis."""
        cuts = {axis: pair for axis, pair in margins.items() if any(pair) or step > 1}
        if not cuts:
            return self
        starts = [start for start, _ in cuts.values()]
        ends = [-end if end else ENDLESS for _, end in cuts.values()]
        return self.op("Slice", *map(self.ints, (starts, ends, list(cuts), [step] * len(cuts))))

    def grow(
        self, margins: Mapping[int, tuple[int, int]], fill: Expression | None = None
    ) -> Expression:
        """Add so many elements before and after each axis. Negative amounts crop."""
        pads = [max(margins.get(a, (0, 0))[side], 0) for side in (0, 1) for a in range(self.rank)]
        padded = self.op("Pad", self.ints(pads), *([fill] if fill else [])) if any(pads) else self
        return padded.crop({a: (max(-m[0], 0), max(-m[1], 0)) for a, m in margins.items()})

    def along(self, axis: int, matrix: Expression) -> Expression:
        """Multiply one axis by a matrix shaped [its extent, its new extent]."""
        order = list(range(self.rank))
        order[axis], order[-1] = order[-1], order[axis]
        if axis == self.rank - 1:
            return self @ matrix.cast(self.dtype)
        return (self.transpose(*order) @ matrix.cast(self.dtype)).transpose(*order)


def concat(values: Sequence[Expression], axis: int) -> Expression:
    return values[0] if len(values) == 1 else values[0].op("Concat", *values[1:], axis=axis)


def one_hot(indices: Expression, count: Expression) -> Expression:
    """A new last axis of `count` float32 values, 1 at each index."""
    places = count.ints(0).op("Range", count, 1)
    return indices.cast(INT64).unsqueeze(indices.rank).op("Equal", places).cast(FLOAT32)
