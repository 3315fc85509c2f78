"""Proves that a block whose batch, height or width varies is window attention at every size.

The block is copied with symbolic sizes. Once it is known to treat all inner windows alike, the maps
of up to three windows each way stand for all others, and each of their sizes is run.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import operator
from collections.abc import Callable, Iterator
from dataclasses import replace

from onnx_patch.errors import Refusal
from onnx_patch.graph import dims
from onnx_patch.graph.dims import Dim, Shape, Symbol, is_static
from onnx_patch.graph.editing import Graph
from onnx_patch.graph.ir import Node, Tensor
from onnx_patch.matching.walking import nodes_between
from onnx_patch.ops.window_attention.block import Block, confirm, find_block
from onnx_patch.ops.window_attention.equalities import Equalities
from onnx_patch.ops.window_attention.excerpt import Excerpt
from onnx_patch.ops.window_attention.extents import Extent
from onnx_patch.ops.window_attention.outline import Outline
from onnx_patch.ops.window_attention.reading import Reader
from onnx_patch.ops.window_attention.uniformity import check_uniformity

_Same = Callable[[Dim, Dim], bool]

_BATCH = dims.named("batch")
# Images, rows and columns of windows. Each pair of these axes is unequal and above 1 somewhere.
_COUNTS = ((1, 3, 4), (2, 3, 1), (3, 1, 2), (1, 2, 3), (1, 1, 1))
_ENOUGH_WINDOWS = 3
_MAX_NODES = 300


def find_varying_block(graph: Graph, outline: Outline, source: Tensor) -> Block:
    """The block's tensors are those of `graph`, and its partitions have some size that it takes."""
    nodes = {n for end in outline.results for n in nodes_between(graph, [source], end)}
    if len(nodes) > _MAX_NODES:
        raise Refusal("it reads other tensors besides its map")

    def prove(same: _Same) -> Block:
        varying = _VaryingBlock(graph, outline, source, nodes, same, whole=False)
        if varying.takes_only_whole_windows():
            varying = _VaryingBlock(graph, outline, source, nodes, same, whole=True)
        return varying.prove()

    try:
        return prove(operator.eq)
    except Refusal:
        # This comes second, since it may take a padded extent for the unpadded one that it equals.
        with contextlib.suppress(Refusal):
            return prove(Equalities(graph, source).same)
        raise


def _window(outline: Outline, axis: int) -> int:
    if outline.cut is None:
        raise Refusal("its height or width varies, and it is not cut before its linear layers")
    shape = outline.cut.inputs[0].shape
    side = shape[2 * axis] if shape and len(shape) == 6 else None
    if not isinstance(side, int) or side < 1:
        raise Refusal("its height or width varies, and its windows are not of one known size")
    return side


class _VaryingBlock:
    def __init__(
        self,
        graph: Graph,
        outline: Outline,
        source: Tensor,
        nodes: set[Node],
        same: _Same,
        *,
        whole: bool,
    ) -> None:
        self.extents: dict[int, Extent] = {}
        """By the axis of the map."""
        symbols: dict[Dim, Dim] = {}
        for axis, dim in enumerate(source.shape):
            if isinstance(dim, int):
                continue
            if axis == 0:
                symbols[dim] = _BATCH
            elif axis < 3 and len(source.shape) == 4:
                self.extents[axis] = Extent(f"axis {axis}", _window(outline, axis), whole=whole)
                symbols[dim] = self.extents[axis].length
            else:
                raise Refusal("its height and width vary, and are not axes of its input")

        @functools.cache
        def rename(dim: Dim) -> Dim | None:
            if isinstance(dim, int) or dim in symbols:
                return symbols.get(dim, dim)
            return next((own for other, own in symbols.items() if same(dim, other)), None)

        self.excerpt = Excerpt(graph, nodes, rename, functools.cache(self._simplify))
        self.source = self.excerpt.copy(source)
        self.shape: Shape = self.source.shape
        self.results = [self.excerpt.copy(tensor) for tensor in outline.results]
        self.softmax = self.excerpt.graph.producer(self.results[0])
        self.reshapes = [node for node in nodes if node.is_op("Reshape")]

    def _simplify(self, dim: Dim) -> Dim:
        for extent in self.extents.values():
            dim = dim if isinstance(dim, int) else extent.simplify(dim)
        return dim

    def takes_only_whole_windows(self) -> bool:
        """Whether any other size makes a Reshape fail, as it does with no padding or no crop."""
        extents, shapes = self.extents.values(), self.excerpt.shapes
        exact = dims.product(extent.length for extent in extents)
        more = dims.product(extent.windows * extent.window for extent in extents)
        fewer = dims.product(extent.length // extent.window * extent.window for extent in extents)
        for node in self.reshapes if extents else ():
            names = (node.inputs[0].name, node.outputs[0].name)
            before, after = (dims.product(shapes.get(name, [dims.opaque(name)])) for name in names)
            if before != 0 and (before * exact == after * more or before * fewer == after * exact):
                return True
        return False

    def prove(self) -> Block:
        graph = self.excerpt.graph
        assert self.softmax
        reader = Reader(graph, self.softmax, self.source)
        # The last windows are not full, so that the padding and the crop show.
        sizes = [self._size(counts, [-2, -2]) for counts in _COUNTS]
        first, *others = [size for index, size in enumerate(sizes) if size not in sizes[:index]]
        self.excerpt.resize(first)
        block = find_block(reader, self._may_end)
        found = block.partitions[0].shape
        if block.source is not self.source or found != self._map(first, found):
            raise Refusal("its input's axes are not the batch, height and width of its windows")
        windows = block.partitions[0].windows
        if self.extents and (windows.grid or windows.queries != windows.keys):
            raise Refusal("its height or width varies, and it has a grid, an overlap or a pool")
        self.excerpt.resize({})
        check_uniformity(graph, block.output, first, list(self.extents.values()))
        for size in itertools.chain(others, self._small_sizes()):
            self.excerpt.resize(size)
            extents = self._map(size, found)
            try:
                block = confirm(reader, block, extents, bias=size in others)
            except Refusal as refusal:
                raise Refusal(f"{refusal}, with a map of {'x'.join(map(str, extents))}") from None
        source, output = (self.excerpt.originals[t.name] for t in (block.source, block.output))
        shape = self.excerpt.shapes[output.name]
        return replace(block, source=source, output=output, output_shape=shape)

    def _may_end(self, tensor: Tensor) -> bool:
        """Whether it is a map or a list of tokens, which the rewrite knows how to shape."""
        batch, *rest = self.excerpt.shapes[tensor.name]
        if batch != self.shape[0] or len(rest) > 3 or not is_static(rest[-1:]):
            return False
        return is_static(rest) or rest[:-1] in (
            list(self.shape[1:-1]),
            [dims.product(self.shape[1:-1])],
        )

    def _size(self, counts: tuple[int, ...], remainders: list[int]) -> dict[Symbol, Dim]:
        size: dict[Symbol, Dim] = {_BATCH: counts[0]} if self.shape[0] == _BATCH else {}
        for axis, extent in self.extents.items():
            last = extent.remainders[remainders[axis - 1] % len(extent.remainders)]
            size |= extent.at(counts[axis], last)
        return size

    def _small_sizes(self) -> Iterator[dict[Symbol, Dim]]:
        """Every height and every width of up to three windows, one rising as the other falls."""
        most = max((len(extent.remainders) for extent in self.extents.values()), default=0)
        for count, last in itertools.product(range(_ENOUGH_WINDOWS), range(most)):
            yield self._size((1, 1 + count, _ENOUGH_WINDOWS - count), [last, -1 - last])

    def _map(self, size: dict[Symbol, Dim], found: tuple[int, int, int]) -> tuple[int, int, int]:
        given = [dims.substitute(dim, size) for dim in self.shape[:3]]
        batch, height, width = given if self.extents else (given[0], *found[1:])
        assert isinstance(batch, int) and isinstance(height, int) and isinstance(width, int)
        return batch, height, width
