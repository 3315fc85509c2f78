"""Holds an attention block against what the plugin does, at one size and then at others."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from onnx_patch.errors import Refusal
from onnx_patch.graph.dims import Shape
from onnx_patch.graph.ir import Array, Tensor
from onnx_patch.ops.window_attention.reading import Reader, Reading
from onnx_patch.ops.window_attention.windows import Partition, find_partitions

_NOT_SWINS = "its tokens are not padded, rolled and cut into windows as in Swin, or into grids"
_OTHER_MASK = "its mask differs between windows in other ways than Swin's"
_NOT_RESTORED = "its tokens do not return to where they came from"


@dataclass(frozen=True)
class Block:
    source: Tensor
    output: Tensor
    output_shape: Shape
    """Its numbers are those that the output has at every size."""
    reading: Reading
    partitions: list[Partition]
    """Each fits every size that was tried."""
    tables: Array
    """[4 edges, heads, queries or 1, keys or 1]: the bias. An edge that no window has is NaN."""

    @property
    def has_bias(self) -> bool:
        return bool(np.nan_to_num(self.tables).any())

    @property
    def depth(self) -> int:
        return int(self.reading.operands[0].columns.shape[1])


def find_block(reader: Reader, may_end: Callable[[Tensor], bool] = lambda tensor: True) -> Block:
    """The block at the size that the graph has."""
    reading = reader.read()
    query, key, _ = reading.operands
    partitions = find_partitions(reading.queries, key.tokens, reading.pool, reader.maps(query))
    if not partitions:
        raise Refusal(_NOT_SWINS)
    windows, sides = partitions[0].windows, tuple((len(v) + 1) // 2 for v in reading.relative)
    if sides and not sides == windows.window == windows.keys == windows.queries:
        raise Refusal("its relative positions are not along the sides of its windows")
    output = next(filter(may_end, reader.restored(reading, partitions[0].result_slots())), None)
    if output is None:
        raise Refusal(_NOT_RESTORED)
    tables = _tables(reader, reading, partitions[0])
    return Block(query.source, output, output.shape, reading, partitions, tables)


def confirm(reader: Reader, block: Block, shape: tuple[int, int, int], *, bias: bool) -> Block:
    """The graph now has a map of this shape, and must still do what the plugin does."""
    reading = reader.read()
    query, key, _ = reading.operands
    resized = (replace(partition, shape=shape) for partition in block.partitions)
    partitions = [each for each in resized if each.fits(reading.queries, key.tokens)]
    if query.source is not block.source or not partitions:
        raise Refusal(_NOT_SWINS)
    if not any(t is block.output for t in reader.restored(reading, partitions[0].result_slots())):
        raise Refusal(_NOT_RESTORED)
    pairs = zip(reading.operands, block.reading.operands, strict=True)
    same = all(a.is_like(b) for a, b in pairs) and reading.projection is block.reading.projection
    now, before = ([each.scales, *each.relative] for each in (reading, block.reading))
    if not same or len(now) != len(before) or not all(map(np.array_equal, now, before)):
        raise Refusal("its heads differ from one size to another")
    if bias:
        tables = _tables(reader, reading, partitions[0])
        if not ((tables == block.tables) | np.isnan(tables)).all():
            raise Refusal(_OTHER_MASK)
    return replace(block, partitions=partitions)


def _tables(reader: Reader, reading: Reading, partition: Partition) -> Array:
    bias, edges = reading.scores.bias(reader.graph), partition.edges()
    index = bias.index.reshape(len(edges), -1)
    picks = np.full((4, index.shape[1]), -1)
    picks[edges] = index
    if not np.array_equal(picks[edges], index) or np.isnan(bias.matrices).any():
        raise Refusal(_OTHER_MASK)
    return np.where(picks[..., None, None] < 0, np.nan, bias.matrices[picks])
