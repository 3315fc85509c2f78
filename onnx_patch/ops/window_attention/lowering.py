"""The window attention plugin as a gather into windows, attention, and a gather back."""

from __future__ import annotations

import math

import numpy as np

from onnx_patch.errors import ModelError
from onnx_patch.graph.dims import is_static
from onnx_patch.graph.expressions import Expression, concat
from onnx_patch.graph.ir import FLOAT32, INT64
from onnx_patch.ops.window_attention.spec import Windows
from onnx_patch.ops.window_attention.windows import masked_pairs
from onnx_patch.plugin.lowering import Lowering, PluginCall


def _below(limit: Expression) -> Expression:
    return limit.ints(0).op("Range", limit, 1)


class _Axis:
    def __init__(self, extent: Expression, windows: Windows, axis: int) -> None:
        self._extent, self._grid, self._pool = extent, windows.grid, windows.pool[axis]
        self._side = side = windows.window[axis]
        self.count = (extent + (side - 1)) / side
        self._period = self.count * side if windows.roll == "padded" else extent
        self._steps = extent.ints(windows.shift[axis])
        if windows.roll == "unpadded_clamped":
            self._steps = self._steps.only_where(self._steps < self._period)

    def sources(self, overlap: int) -> Expression:
        """The coordinate in each slot of each window. One past the last stands for padding."""
        extent, period = self._extent, self._period
        starts = _below(self.count).unsqueeze(1)
        slots = extent.ints(range(-overlap, self._side + overlap))
        places = starts + slots * self.count if self._grid else starts * self._side + slots
        places = (places.only_where(places > -1, period) if overlap else places).reshape(-1)
        sources = (places + self._steps).op("Mod", period).only_where(places < period, places)
        return sources.only_where(sources < extent, extent)

    def places(self) -> Expression:
        """Where among the windows each coordinate of the result is."""
        coordinates, period = _below(self._extent / self._pool), self._period
        if self._grid:
            return coordinates.op("Mod", self.count) * self._side + coordinates / self.count
        return (coordinates + period - self._steps.op("Mod", period)).op("Mod", period)

    def is_last(self) -> Expression:
        """1 for the last window, and 0 for the others."""
        return (_below(self.count) > self.count - 2).cast(INT64)


def _unit(vectors: Expression, epsilon: float) -> Expression:
    wide = vectors.cast(FLOAT32)
    length = (wide * wide).sum(wide.rank - 1, keep=True).op("Sqrt").op("Max", epsilon)
    return (wide / length).cast(vectors.dtype)


def _pooled(query: Expression, windows: Windows) -> Expression:
    slots, (tall, wide) = np.arange(math.prod(windows.window)).reshape(windows.window), windows.pool
    corners = (slots[i::tall, j::wide].ravel().tolist() for i, j in np.ndindex(tall, wide))
    first, *others = (query.pick(corner, axis=3) for corner in corners)
    return first.op("Max", *others)


def _relative_bias(query: Expression, vectors: Expression, window: tuple[int, ...]) -> Expression:
    slots, distances = math.prod(window), 2 * sum(window) - 2
    products = (query @ vectors.transpose(1, 0)).reshape(0, 0, 0, slots * distances)
    own, starts = np.indices(window).reshape(2, -1, 1), np.arange(slots)[:, None] * distances
    down = starts + own[0] - np.arange(window[0]) + window[0] - 1
    across = starts + own[1] - np.arange(window[1]) + distances - window[1]
    picks = (query.constant(index, INT64) for index in (down[:, :, None], across[:, None, :]))
    rows, columns = (products.op("Gather", index, axis=3) for index in picks)
    return (rows + columns).reshape(0, 0, 0, slots, slots)


def window_attention(call: PluginCall) -> list[Expression]:
    qkv, bias, fill = call.inputs(4, 4, 1)
    if not is_static((qkv.tensor.shape[3], *bias.tensor.shape)):
        raise ModelError("its channels and the shape of its bias must be static")
    channels, (tables, heads, _, pitch) = qkv.tensor.shape[3], bias.tensor.shape
    depth, batch, windows = channels // (3 * heads), qkv.extent(0), Windows.of(call.plugin)
    down, across = axes = [_Axis(qkv.extent(1 + axis), windows, axis) for axis in (0, 1)]
    count = down.count * across.count

    def in_windows(sides: tuple[int, ...], overlap: tuple[int, ...]) -> Expression:
        """[3, batch, windows, heads, slots, depth]"""
        cut = qkv
        for index, axis in enumerate(axes, 1):
            line = [1 if other == index else cut.extent(other) for other in range(4)]
            cut = concat([cut, fill.op("Expand", qkv.vector(line))], index)
            cut = cut.op("Gather", axis.sources(overlap[index - 1]), axis=index)
        cut = cut.reshape(batch, down.count, sides[0], across.count, sides[1], channels)
        cut = cut.transpose(0, 1, 3, 2, 4, 5)
        return cut.reshape(batch, count, math.prod(sides), 3, heads, depth).transpose(
            3, 0, 1, 4, 2, 5
        )

    parts = in_windows(windows.keys, windows.overlap)
    query = (in_windows(windows.window, (0, 0)) if any(windows.overlap) else parts).pick(0)
    key, value = parts.pick(1), parts.pick(2)
    if max(windows.pool) > 1:
        query = _pooled(query, windows)
    if call.get("cosine"):
        query, key = (_unit(vectors, float(call.get("epsilon"))) for vectors in (query, key))
    scaled = query * float(call.get("scale"))
    if scales := call.optional("scales"):
        scaled = scaled * scales.reshape(heads, 1, 1).cast(query.dtype)
    scores = scaled @ key.transpose(0, 1, 2, 4, 3)
    if vectors := call.optional("relative"):
        scores = scores + _relative_bias(query, vectors, windows.window)

    terms = [bias.crop({3: (0, pitch - math.prod(windows.keys))})] if pitch > 1 else []
    if (mask := float(call.get("mask"))) and any(windows.shift):
        masks = bias.constant(np.where(masked_pairs(windows.window, windows.shift), mask, 0))
        terms, tables = [sum(terms, masks)], 4
    if tables > 1:
        edges = (down.is_last().unsqueeze(1) * 2 + across.is_last()).reshape(count)
        terms = [term.op("Gather", edges) for term in terms]
    mixed = sum(terms, scores).op("Softmax", axis=4) @ value

    tall, wide = windows.queries
    mixed = mixed.reshape(batch, down.count, across.count, heads, tall, wide, depth)
    padded = (down.count * tall, across.count * wide)
    joined = mixed.transpose(0, 1, 4, 2, 5, 3, 6).reshape(batch, *padded, channels // 3)
    return [joined.op("Gather", down.places(), axis=1).op("Gather", across.places(), axis=2)]


LOWERINGS = {"GraftWindowAttention": Lowering(window_attention)}
