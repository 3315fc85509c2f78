"""Whether float32 finds the same whole numbers as float64, in arithmetic on shapes.

floor(90 * 0.7) is 62 in float64 and 63 in float32. So the arithmetic is tried in both, on many
sizes at once: each tensor gets a last axis, along which the sizes of the model's inputs vary.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from onnx_patch.errors import Refusal
from onnx_patch.graph.dims import Dim, Valuation, is_static
from onnx_patch.graph.editing import Graph
from onnx_patch.graph.inference.folding import ARITHMETIC, FAILURES, MOVES
from onnx_patch.graph.ir import FLOAT32, FLOAT64, Array, Node, Tensor
from onnx_patch.limits import MAX_SYMBOLIC_ELEMENTS
from onnx_patch.tensorrt.shape_inputs import deciding_a_shape

# Every size of an axis is tried if it has no more, and with no profile those up to this.
_TRIALS = 8192
_ROUNDINGS = ("Ceil", "Floor", "Round")
_REDUCTIONS: dict[str, Callable[..., Any]] = {
    "ReduceMax": np.max,
    "ReduceMin": np.min,
    "ReduceProd": np.prod,
    "ReduceSum": np.sum,
}


def check_sizes(graph: Graph) -> None:
    """Raises `Refusal` if float32 gives another size, or may."""
    deciding = [node for node in graph.nodes() if _decides(graph, node)]
    if not deciding:
        return
    trials = _Trials(graph)
    for node in deciding:
        try:
            with np.errstate(all="ignore"):
                wide, narrow = (trials.result(node, is_wide) for is_wide in (True, False))
        except (*FAILURES, RecursionError):
            if node.outputs[0].name in deciding_a_shape(graph):
                raise Refusal(f"node '{node.name}' may then give another size") from None
            continue
        if (places := np.argwhere((wide != narrow) & (wide == wide))).size:
            place = min(map(tuple, places), key=lambda place: abs(wide[place]))
            raise Refusal(
                f"node '{node.name}' would give {narrow[place]:.0f} for {wide[place]:.0f}"
                f"{trials.describe(place[-1])}"
            )


def _decides(graph: Graph, node: Node) -> bool:
    """Whether it makes a few whole numbers, or flags, of float64 that follows from shapes."""
    if not any(t.dtype is not None and t.dtype == FLOAT64 for t in node.inputs):
        return False
    return not node.is_op("Shape", "Size") and any(
        graph.is_shape_derived(t)
        and t.dtype is not None
        and (t.dtype.kind in "iub" or node.is_op(*_ROUNDINGS))
        and is_static(t.shape)
        and math.prod(t.shape) <= MAX_SYMBOLIC_ELEMENTS
        for t in node.outputs[:1]
    )


class _Trials:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.random = np.random.default_rng(0)
        self.values: dict[tuple[str, bool], Array] = {}
        self.extents: dict[Dim, Array] = {}
        self.sizes = [Valuation() for _ in range(_TRIALS)]
        for tensor in graph.main.inputs:
            corners = graph.profile.get(tensor.name)
            for axis, dim in enumerate(tensor.shape or ()):
                if not isinstance(dim, int) and dim not in self.extents:
                    low, high = (corners[0][axis], corners[2][axis]) if corners else (1, _TRIALS)
                    self.extents[dim] = self._spread(low, high)
                    for size, extent in zip(self.sizes, self.extents[dim].tolist(), strict=True):
                        size.bind(dim, extent)

    def describe(self, trial: int) -> str:
        shapes = [
            f"'{t.name}' of " + "x".join(str(self.sizes[trial](dim)) for dim in t.shape)
            for t in self.graph.main.inputs
            if t.shape is not None and not is_static(t.shape)
        ]
        return f", with {' and '.join(shapes)}" if shapes else ""

    def result(self, node: Node, is_wide: bool) -> Array:
        graph, output = self.graph, node.outputs[0]
        if node.op in MOVES and node.op != "ConstantOfShape":
            result = self._moved(node, is_wide)
        elif node.op in _REDUCTIONS and math.prod(output.shape) == 1:
            values = self._value(node.inputs[0], is_wide).reshape(-1, _TRIALS)
            result = _REDUCTIONS[node.op](values, axis=0)
        else:
            arrays = [self._value(tensor, is_wide) for tensor in node.inputs]
            result = (
                np.power(*arrays) if node.op == "Pow" else ARITHMETIC[node.op](graph, node, arrays)
            )
        return self._shaped(result, output, is_wide)

    def _moved(self, node: Node, is_wide: bool) -> Array:
        """The node is given the numbers of its elements, which then pick their values."""
        count = len(node.inputs) if node.op == "Concat" else 1
        arrays, rows = [], list[Array]()
        for tensor in node.inputs[:count]:
            arrays.append(len(rows) + np.arange(math.prod(tensor.shape)).reshape(tensor.shape))
            rows.extend(self._value(tensor, is_wide).reshape(-1, _TRIALS))
        arrays += [np.asarray(self.graph.constant(tensor)) for tensor in node.inputs[count:]]
        return np.asarray(np.array(rows)[MOVES[node.op](self.graph, node, arrays)])

    def _value(self, tensor: Tensor, is_wide: bool) -> Array:
        if math.prod(tensor.shape) > MAX_SYMBOLIC_ELEMENTS:
            raise ValueError("it is too large to be a shape")
        if (tensor.name, is_wide) not in self.values:
            if (constant := self.graph.constant(tensor)) is not None:
                values = constant[..., None]
            elif tensor.dtype.kind == "i" and (dims := self.graph.integers(tensor)) is not None:
                values = np.array([self._extent(dim) for dim in dims]).reshape(*tensor.shape, -1)
            else:
                values = self.result(tensor.inputs[0], is_wide)
            self.values[tensor.name, is_wide] = self._shaped(values, tensor, is_wide)
        return self.values[tensor.name, is_wide]

    def _extent(self, dim: Dim) -> Array:
        if dim not in self.extents:
            found = [size(dim) for size in self.sizes]
            self.extents[dim] = self._spread(1, _TRIALS) if None in found else np.array(found)
        return self.extents[dim]

    def _spread(self, low: int, high: int) -> Array:
        return self.random.permutation(np.linspace(low, high, _TRIALS).round().astype(int))

    def _shaped(self, values: Array, tensor: Tensor, is_wide: bool) -> Array:
        dtype = FLOAT32 if tensor.dtype == FLOAT64 and not is_wide else tensor.dtype
        return np.broadcast_to(values.astype(dtype), (*tensor.shape, _TRIALS))
