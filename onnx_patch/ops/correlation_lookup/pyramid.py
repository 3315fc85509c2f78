"""A pyramid that pools the products of all pairs of pixels, rewritten to pool the features.

    pool(scale * first' second) = (scale * first)' pool(second)

So each level is one MatMul, and nothing reads the large volume but the lookups. A volume that is
too large to store is never made: the plugin multiplies the features where it looks.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from onnx_patch.graph.dims import Shape, Valuation, differ, product
from onnx_patch.graph.editing import Graph
from onnx_patch.graph.expressions import Expression
from onnx_patch.graph.ir import Node, Tensor
from onnx_patch.matching.walking import permutation, scalar, scaling, views, written_by

# In elements of the first level. 1080x1920 frames are just within it: 2.8 GB in fp16.
_MOST_STORED = 1 << 30
_HALVING = {"kernel_shape": [2, 2], "strides": [2, 2]}
_PLAIN_POOL = {"pads": [0] * 4, "dilations": [1, 1], "ceil_mode": 0, "auto_pad": "NOTSET"}
_CHANNELS_LAST = [0, 2, 3, 1]


def all_pairs(query: Expression, features: Expression) -> Expression:
    """The maps [N * H * W, 1, h, w] of a query [N, H, W, C] and features [N, C, h, w]."""
    rows = query.op("Reshape", query.vector([0, -1, query.extent(3)]))
    products = rows @ features.op("Reshape", features.ints([0, 0, -1]))
    return products.reshape(-1, 1, features.extent(2), features.extent(3))


@dataclass(frozen=True)
class Pyramid:
    graph: Graph
    levels: Sequence[Tensor]
    first: Tensor
    second: Tensor
    """Both are [N, C, H, W]."""
    scale: float

    @property
    def is_too_large(self) -> bool:
        """At the profile's largest shapes. A size that is unknown is not."""
        largest = Valuation()
        for tensor in self.graph.main.inputs:
            if tensor.name in self.graph.profile:
                for dim, most in zip(tensor.shape, self.graph.profile[tensor.name][2], strict=True):
                    if not isinstance(dim, int):
                        largest.bind(dim, most)
        batch, _, *extents = self.first.shape
        return (largest(product([batch, *extents, *self.second.shape[2:]])) or 0) > _MOST_STORED

    def has_queries(self, image: Shape) -> bool:
        """Whether `first` has the pixels [N, H, W], and `second` as many images."""
        batch, _, *extents = self.first.shape
        return not any(map(differ, (batch, *extents, self.second.shape[0]), (*image, batch)))

    def query(self) -> Tensor:
        query = self._shared("Transpose", self.first, perm=_CHANNELS_LAST)
        for node in self.graph.consumers(query):
            if node.is_op("Mul") and scalar(self.graph, node.inputs[1]) == self.scale:
                return node.outputs[0]
        return (Expression(self.graph, query) * self.scale).tensor

    def features(self, level: int) -> Tensor:
        """Channels last."""
        return self._shared("Transpose", self._pooled(level), perm=_CHANNELS_LAST)

    def multiply_each_level(self) -> None:
        """The levels keep their values, for every lookup that reads them."""
        query = Expression(self.graph, self.query())
        for index, level in enumerate(self.levels):
            maps = all_pairs(query, Expression(self.graph, self._pooled(index)))
            self.graph.redefine(level, maps.tensor)

    def _pooled(self, times: int) -> Tensor:
        if times == 0:
            return self.second
        return self._shared("AveragePool", self._pooled(times - 1), **_HALVING)

    def _shared(self, op: str, x: Tensor, **attributes: Any) -> Tensor:
        """The node's output. It is added, beside the volume, unless an earlier lookup added it."""
        home = self.graph.producer(self.levels[0])
        assert home is not None
        self.graph.work_at(home)
        for node in self.graph.consumers(x):
            if node.is_op(op) and node.attrs == attributes and node.scope is home.scope:
                return node.outputs[0]
        return self.graph.add(op, [x], **attributes)


def find_pyramid(graph: Graph, levels: Sequence[Tensor]) -> Pyramid | None:
    pools = [written_by(graph, level, "AveragePool") for level in levels[1:]]
    if not all(map(_halves, pools, levels)):
        return None
    volume, scale = views(graph, levels[0])[-1], 1.0
    while (node := graph.producer(volume)) and (scaled := scaling(graph, node)):
        volume, scale = views(graph, scaled[0])[-1], scale * scaled[1]
    matmul = written_by(graph, volume, "MatMul")
    transpose = written_by(graph, matmul.inputs[0], "Transpose") if matmul else None
    if not matmul or not transpose or permutation(transpose) != (0, 2, 1):
        return None
    first, second = _image(graph, transpose.inputs[0]), _image(graph, matmul.inputs[1])
    if first is None or second is None or tuple(second.shape[2:]) != tuple(levels[0].shape[2:]):
        return None
    nodes = [graph.producer(level) for level in levels]
    if not all(a and b and a.scope is b.scope for a, b in pairwise(nodes)):
        return None
    return Pyramid(graph, levels, first, second, float(first.dtype.type(scale)))


def _halves(pool: Node | None, source: Tensor) -> bool:
    return (
        pool is not None
        and pool.inputs[0] is source
        and all(pool.attrs.get(name) == value for name, value in _HALVING.items())
        and all(pool.attrs.get(name, value) == value for name, value in _PLAIN_POOL.items())
    )


def _image(graph: Graph, flat: Tensor) -> Tensor | None:
    """The [N, C, H, W] tensor of which `flat` is the view [N, C, H * W]."""
    if flat.dtype is None or len(flat.shape or ()) != 3:
        return None
    images = (view for view in views(graph, flat) if len(view.shape or ()) == 4)
    return next((view for view in images if tuple(view.shape[:2]) == tuple(flat.shape[:2])), None)
