"""Reads an attention block of one size, by running its rearrangements on element numbers.

weights = softmax(scale * query @ key^T + bias)
result = (weights @ value) @ projection

The linear layers act on each token alone, so tokens may move before them or after them.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from onnx_patch.errors import Refusal
from onnx_patch.graph.editing import Graph
from onnx_patch.graph.ir import FLOAT_TYPES, Array, Node, Tensor
from onnx_patch.matching.linear import Linear, find_linear
from onnx_patch.matching.walking import scalar, written_by
from onnx_patch.ops.window_attention.numbering import Numbering
from onnx_patch.ops.window_attention.relative import read_axis_term
from onnx_patch.ops.window_attention.scores import NOT_SCORES, Scores, read_scores
from onnx_patch.ops.window_attention.tracing import Tracer, fixed_shape, is_traceable
from onnx_patch.ops.window_attention.windows import PADDING

# The floor of a length that has none. Only a vector of zeros is shorter, and it then has no result.
_LEAST_LENGTH = 1e-30
_MAX_POOL = 64
_NOT_HEADS = "its queries, keys and values are not the heads of linear layers"
_NOT_PROJECTED = "its heads are not merged and then projected by a linear layer"


@dataclass(frozen=True)
class Operand:
    """Queries, keys or values: `factor * (source[tokens] @ weight + bias)`, head after head."""

    source: Tensor
    tokens: Array
    """[windows, slots]"""
    is_padded_late: bool
    """The padding follows the linear layer, and so lacks its bias."""
    linear: Linear
    columns: Array
    """[heads, depth]: those of the linear layer."""
    factor: float
    epsilon: float | None
    """If each head's vector is divided by its length before the factor, that length's floor."""

    @property
    def weight(self) -> Array:
        return self.linear.weight[:, self.columns.ravel()]

    @property
    def bias(self) -> Array:
        return self.linear.bias[self.columns.ravel()]

    def is_like(self, first: Operand) -> bool:
        """Whether it is `first` at another size, but for its tokens."""
        return (
            self.linear is first.linear
            and np.array_equal(self.columns, first.columns)
            and (self.factor, self.epsilon) == (first.factor, first.epsilon)
            and (self.is_padded_late == first.is_padded_late or PADDING not in self.tokens)
        )


@dataclass(frozen=True)
class Reading:
    operands: list[Operand]
    pool: tuple[int, ...]
    queries: Array
    """[members of a pool, windows, slots]: each query is the maximum of those of these tokens."""
    relative: list[Array]
    """Nothing, or the vectors for the distances down and across."""
    scores: Scores
    scales: Array
    """[heads]"""
    projection: Linear
    slots: Array
    """For each row of the projection, its place among the slots of all windows."""


class Reader:
    """Reads one block, again whenever the graph has been given another size."""

    def __init__(self, graph: Graph, softmax: Node, source: Tensor) -> None:
        self.graph, self._softmax, self._source = graph, softmax, source
        self._tracer = Tracer(graph, source)
        self._linears: dict[str, Linear | None] = {}

    def read(self) -> Reading:
        graph, weights = self.graph, self._softmax.outputs[0]
        self._tracer = Tracer(graph, self._source)
        *batches, queries, keys = fixed_shape(weights)
        axis = self._softmax.attrs.get("axis", -1 if graph.opset >= 13 else 1)
        if axis not in (len(batches) + 1, -1):
            raise Refusal("its softmax is not over the last axis")
        scores = read_scores(graph, self._softmax.inputs[0])
        mix = self._mix(weights)
        for product in (scores.product, mix):
            if len({fixed_shape(t)[:-2] for t in (*product.inputs, *product.outputs)}) > 1:
                raise Refusal("its heads or its windows share their keys or values")
        projection, slots, heads = self._projection(mix.outputs[0])
        windows, depth = math.prod(batches) // heads, mix.outputs[0].shape[-1]
        if scores.product.inputs[0].shape[-1] != depth:
            raise Refusal("its queries, keys and values differ in their channels")
        shape = (windows, heads, queries, depth)
        pool, members = self._queries(scores.product.inputs[0], shape)
        query, key, value = operands = [
            members[0],
            self._operand(scores.product.inputs[1], (windows, heads, depth, keys), (0, 1, 3, 2)),
            self._operand(mix.inputs[1], (windows, heads, keys, depth)),
        ]
        if value.factor != 1 or value.epsilon:
            raise Refusal("its values are scaled")
        if query.epsilon != key.epsilon:
            raise Refusal("its queries and keys are not normalised alike")
        same = query.source is key.source is value.source
        if not same or not np.array_equal(key.tokens, value.tokens):
            raise Refusal("its queries, keys and values come from different tokens")
        scales = scores.scales.reshape(windows, heads) * query.factor * key.factor
        if not np.isfinite(scales).all():
            raise Refusal("its scale is not finite")
        if (scales != scales[0]).any():
            raise Refusal(NOT_SCORES)
        tokens = np.stack([member.tokens for member in members])
        relative = self._relative(scores, query, shape) if scores.repeated else []
        return Reading(operands, pool, tokens, relative, scores, scales[0], projection, slots)

    def maps(self, query: Operand) -> list[tuple[int, int, int]]:
        """The batches, heights and widths that the tokens have had."""
        found = []
        for tensor in (query.source, query.linear.output):
            for shape in self._tracer.shapes_seen(tensor):
                if len(shape) == 4:
                    found.append((shape[0], shape[1], shape[2]))
                elif len(shape) == 6:
                    found.append((shape[0], shape[1] * shape[2], shape[3] * shape[4]))
        count = math.prod(query.source.shape[:-1])
        return [shape for shape in dict.fromkeys(found) if math.prod(shape) == count]

    def restored(self, reading: Reading, wanted: Array) -> Iterator[Tensor]:
        """The tensors that hold the results of these slots in turn, nearest first."""
        channels = len(reading.projection.bias)
        for tensor, numbers in self._tracer.descendants(reading.projection.output):
            if math.prod(numbers.shape) == len(wanted) * channels:
                rows = _whole_rows(numbers, channels)
                is_whole = rows is not None and PADDING not in rows
                if is_whole and np.array_equal(reading.slots[rows], wanted):
                    yield tensor

    def _linear(self, output: Tensor) -> Linear | None:
        if output.name not in self._linears:
            self._linears[output.name] = find_linear(self.graph, output)
        return self._linears[output.name]

    def _mix(self, weights: Tensor) -> Node:
        graph, shape = self.graph, fixed_shape(weights)
        count = math.prod(shape)
        # A model in 16 bits may widen its softmax alone.
        while (cast := graph.sole_consumer(weights)) and cast.is_op("Cast"):
            if cast.outputs[0].dtype not in FLOAT_TYPES:
                break
            weights = cast.outputs[0]
        for tensor, numbers in self._tracer.descendants(self._tracer.trace(weights).source):
            for node in graph.consumers(tensor):
                reads = node.is_op("MatMul") and len(node.inputs) == 2 and node.inputs[0] is tensor
                fits = numbers.shape[-2:] == shape[-2:] and math.prod(numbers.shape) == count
                if reads and fits and numbers.equals(Numbering.of(numbers.shape)):
                    return node
        raise Refusal("its attention weights do not go straight into a product with the values")

    def _queries(
        self, tensor: Tensor, shape: tuple[int, ...]
    ) -> tuple[tuple[int, ...], list[Operand]]:
        """The size of their pools, and each member of those."""
        if not written_by(self.graph, self._tracer.trace(tensor).source, "MaxPool"):
            return (1, 1), [self._operand(tensor, shape)]
        tracer = Tracer(self.graph, self._source, member=0)
        first = self._operand(tensor, shape, tracer=tracer)
        if len(tracer.pools) != 1 or (count := math.prod(tracer.pools[0])) > _MAX_POOL:
            raise Refusal(_NOT_HEADS)
        tracers = (Tracer(self.graph, self._source, member) for member in range(1, count))
        others = [self._operand(tensor, shape, tracer=each) for each in tracers]
        if not all(other.is_like(first) for other in others):
            raise Refusal(_NOT_HEADS)
        return tracer.pools[0], [first, *others]

    def _relative(self, scores: Scores, query: Operand, shape: tuple[int, ...]) -> list[Array]:
        terms = [read_axis_term(self.graph, self._tracer, term) for term in scores.repeated]
        terms.sort(key=lambda term: term.axis)
        if [term.axis for term in terms] != [0, 1] or query.epsilon:
            raise Refusal(NOT_SCORES)
        vectors, window = [], tuple((len(term.vectors) + 1) // 2 for term in terms)
        for term in terms:
            own = self._operand(term.queries, shape)
            same = replace(own, factor=query.factor).is_like(query)
            if not same or not np.array_equal(own.tokens, query.tokens):
                raise Refusal("its relative positions are not multiplied by its queries")
            if tuple(term.queries.shape[1:]) != (*window, shape[-1]):
                raise Refusal(NOT_SCORES)
            vectors.append(term.vectors * own.factor)
        return vectors

    def _operand(
        self,
        tensor: Tensor,
        shape: tuple[int, ...],
        order: tuple[int, ...] = (0, 1, 2, 3),
        tracer: Tracer | None = None,
    ) -> Operand:
        """`order` turns `shape` into [windows, heads, slots, depth]."""
        split = traced = (tracer or self._tracer).trace(tensor)
        numbers, epsilon = split.numbers.reshaped(*shape).transposed(*order), None
        if normalised := _normalised(self.graph, split.source):
            traced, epsilon = self._tracer.trace(normalised[0]), normalised[1]
            fits = traced.factor == 1 and split.source.shape[-1] == numbers.shape[-1]
            if not fits or not numbers.equals(Numbering.of(numbers.shape)):
                raise Refusal(_NOT_HEADS)
            numbers = traced.numbers.reshaped(*numbers.shape)
        linear = self._linear(traced.source)
        found = linear and _rows_and_columns(numbers, len(linear.bias), [0, 2], [1, 3])
        if not linear or not found or not 0 <= found[1].min() <= found[1].max() < len(linear.bias):
            raise Refusal(_NOT_HEADS)
        (rows, columns), gathered = found, self._tracer.trace(linear.x)
        tokens = _whole_rows(gathered.numbers, len(linear.weight))
        if (
            tokens is None
            or gathered.factor != 1
            or gathered.source.shape[-1] != len(linear.weight)
        ):
            raise Refusal("its tokens' channels are scaled or moved on their way to the windows")
        is_late = PADDING in rows
        if is_late and PADDING in tokens:
            raise Refusal("it is padded both before and after its linear layers")
        tokens = np.where(rows == PADDING, PADDING, tokens[rows])
        return Operand(gathered.source, tokens, is_late, linear, columns, split.factor, epsilon)

    def _projection(self, mixed: Tensor) -> tuple[Linear, Array, int]:
        """The linear layer, the slot in each of its rows, and the count of heads."""
        graph, (*batches, slots, depth) = self.graph, fixed_shape(mixed)
        for tensor, numbers in self._tracer.descendants(mixed):
            for node in graph.consumers(tensor):
                if not node.is_op("MatMul", "Gemm") or not is_traceable(node.outputs[0]):
                    continue
                add = graph.sole_consumer(node.outputs[0])
                linear = self._linear(add.outputs[0]) if add and add.is_op("Add") else None
                linear = linear or self._linear(node.outputs[0])
                if not linear or linear.x is not tensor or len(linear.weight) % depth:
                    continue
                heads = len(linear.weight) // depth
                merged = numbers.reshaped(math.prod(tensor.shape[:-1]), heads, depth)
                found = _rows_and_columns(merged, depth, [0], [1, 2])
                within = np.arange(heads)[:, None] * slots * depth + np.arange(depth)
                if found and math.prod(batches) % heads == 0 and np.array_equal(found[1], within):
                    window, slot = np.divmod(found[0], heads * slots)
                    if PADDING not in found[0] and slot.max() < slots:
                        return linear, window * slots + slot, heads
        raise Refusal(_NOT_PROJECTED)


def _rows_and_columns(
    numbers: Numbering, pitch: int, down: list[int], across: list[int]
) -> tuple[Array, Array] | None:
    """`numbers` as `pitch * rows + columns`, which vary along different axes."""
    if not (parts := numbers.separated(down, across)):
        return None
    is_padding = np.isnan(parts[0])
    rows, rest = np.divmod(np.where(is_padding, 0, parts[0]).astype(np.int64), pitch)
    starts = rest[~is_padding]
    if not starts.size or (starts != starts[0]).any() or np.isnan(parts[1]).any():
        return None
    return np.where(is_padding, PADDING, rows), parts[1].astype(np.int64) + starts[0]


def _whole_rows(numbers: Numbering, channels: int) -> Array | None:
    """The row of the source in each run of so many elements."""
    rows = numbers.reshaped(math.prod(numbers.shape) // channels, channels)
    found = _rows_and_columns(rows, channels, [0], [1])
    return found[0] if found and np.array_equal(found[1], np.arange(channels)) else None


def _normalised(graph: Graph, tensor: Tensor) -> tuple[Tensor, float] | None:
    """The x and the floor of `tensor = x / max(|x|, floor)`, with lengths along the last axis."""
    last = ([-1], [len(tensor.shape) - 1])
    if node := written_by(graph, tensor, "LpNormalization"):
        fits = node.attrs.get("p", 2) == 2 and [node.attrs.get("axis", -1)] in last
        return (node.inputs[0], _LEAST_LENGTH) if fits else None
    if not (node := written_by(graph, tensor, "Div")):
        return None
    (x, length), floor = node.inputs, _LEAST_LENGTH
    if expand := written_by(graph, length, "Expand"):
        length = expand.inputs[0]
    if clip := written_by(graph, length, "Clip", "Max"):
        least = scalar(graph, clip.input(1)) if clip.input(1) else clip.attrs.get("min")
        if least is None or not least < math.inf or clip.input(2) or "max" in clip.attrs:
            return None
        length, floor = clip.inputs[0], max(least, floor)
    norm = written_by(graph, length, "ReduceL2")
    if not norm or norm.inputs[0] is not x or x.shape != tensor.shape:
        return None
    axes = list(norm.attrs.get("axes") or graph.integers(norm.input(1)) or ())
    return (x, floor) if axes in last and norm.attrs.get("keepdims", 1) else None
