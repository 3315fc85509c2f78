"""conv(x, a) + conv(x, b) = conv(x, a + b), with the smaller kernel set into the larger.

Networks in the manner of RepVGG train with such branches, and are often exported with them.
RT-DETR R18 takes 5% longer without this.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass

import numpy as np

from onnx_patch.graph.editing import Graph
from onnx_patch.graph.expressions import Expression
from onnx_patch.graph.ir import Array, Node, Tensor
from onnx_patch.matching.constants import constant_value
from onnx_patch.matching.walking import written_by
from onnx_patch.passes.optimise.choosing import roots
from onnx_patch.report import Entry, changed
from onnx_patch.target import Target

# The kernels that one may be set into. Real blocks have one, and the limit keeps the time linear.
_MOST_TRIED = 8


@dataclass(eq=False)
class _Branch:
    node: Node
    weight: Array
    bias: Array
    taps: list[range]
    """For each axis, where the kernel reads, counted from the pixel that it is at."""

    def absorb(self, other: _Branch) -> bool:
        """Add the other's parameters to these, if this one reads all that the other does."""
        axes = list(zip(self.taps, other.taps, strict=True))
        if not all(tap in mine for mine, theirs in axes for tap in theirs):
            return False
        indices = ([mine.index(tap) for tap in theirs] for mine, theirs in axes)
        places = np.ix_(*map(range, self.weight.shape[:2]), *indices)
        weight = self.weight.copy()
        with np.errstate(all="ignore"):
            weight[places] += other.weight
            bias = self.bias + other.bias
        if fits := bool(np.isfinite(weight).all() and np.isfinite(bias).all()):
            self.weight, self.bias = weight, bias
        return fits


def merge(graph: Graph, target: Target) -> Iterator[Entry]:
    adds, allowed = roots(graph, target, "Add")
    for add in adds:
        entry = changed(
            add,
            "convolutions of one tensor are merged, with the sum of their kernels",
            for_speed=True,
        )
        if not add.removed and _merge_sum(graph, add, allowed):
            yield entry


def _merge_sum(graph: Graph, add: Node, allowed: Collection[Node]) -> bool:
    sums = _sums(graph, add, allowed)
    terms = (tensor for node in sums for tensor in node.inputs)
    convolutions = [node for term in terms if (node := _private(graph, term, "Conv", allowed))]
    # The weights are read only if two convolutions share an input.
    if len({node.inputs[0].name for node in convolutions}) == len(convolutions):
        return False
    branches = filter(None, (_read(graph, node) for node in convolutions))
    alike: dict[object, list[_Branch]] = {}
    absorbed: list[str] = []
    parts: dict[_Branch, list[Node]] = {}
    for branch in sorted(branches, key=lambda each: -math.prod(map(len, each.taps))):
        larger = alike.setdefault(_sweep(branch), [])
        if taker := next((each for each in larger[:_MOST_TRIED] if each.absorb(branch)), None):
            absorbed.append(branch.node.outputs[0].name)
            parts.setdefault(taker, [taker.node]).append(branch.node)
        else:
            larger.append(branch)
    if not absorbed:
        return False
    # The tensors that change, each with its new value or none. Other terms keep their grouping.
    values: dict[str, list[Expression]] = {name: [] for name in absorbed}
    for taker, nodes in parts.items():
        graph.work_at(add, *nodes)
        x = Expression(graph, taker.node.inputs[0])
        merged = x.op("Conv", x.constant(taker.weight), x.constant(taker.bias), **taker.node.attrs)
        values[taker.node.outputs[0].name] = [merged]
    for node in reversed(sums):
        if any(tensor.name in values for tensor in node.inputs):
            graph.work_at(add, node)
            left = [v for t in node.inputs for v in values.get(t.name, [Expression(graph, t)])]
            values[node.outputs[0].name] = [left[0] + left[1]] if len(left) == 2 else left
    graph.work_at(add, *sums)
    graph.redefine(add.outputs[0], values[add.outputs[0].name][0].tensor)
    return True


def _sums(graph: Graph, add: Node, allowed: Collection[Node]) -> list[Node]:
    """The tree of Adds that ends in this one, readers first. Empty inside a larger tree."""
    reader = graph.sole_consumer(add.outputs[0])
    is_summed = reader in allowed and reader and reader.is_op("Add")
    if is_summed and _private(graph, add.outputs[0], "Add", allowed):
        return []
    sums = [add]
    for node in sums:
        sums += filter(None, (_private(graph, tensor, "Add", allowed) for tensor in node.inputs))
    return sums


def _private(graph: Graph, tensor: Tensor, op: str, allowed: Collection[Node]) -> Node | None:
    """The node that writes the tensor, if the tensor is read just once."""
    node, reader = written_by(graph, tensor, op), graph.sole_consumer(tensor)
    is_private = reader and sum(each is tensor for each in reader.inputs) == 1
    return node if is_private and node in allowed else None


def _read(graph: Graph, conv: Node) -> _Branch | None:
    weight, given = constant_value(graph, conv.inputs[1]), conv.input(2)
    if weight is None or weight.ndim < 3 or conv.outputs[0].shape is None:
        return None
    bias = np.zeros(len(weight), weight.dtype) if given is None else constant_value(graph, given)
    kernel = weight.shape[2:]
    pads = conv.attrs.get("pads", [0] * 2 * len(kernel))
    dilations = conv.attrs.get("dilations", [1] * len(kernel))
    is_plain = conv.attrs.get("auto_pad", "NOTSET") in ("NOTSET", "VALID")
    is_valid = len(pads) == 2 * len(dilations) == 2 * len(kernel) and min(dilations) > 0
    if bias is None or bias.shape != weight.shape[:1] or not (is_plain and is_valid):
        return None
    axes = zip(kernel, pads, dilations, strict=False)
    return _Branch(conv, weight, bias, [range(-pad, n * step - pad, step) for n, pad, step in axes])


def _sweep(branch: _Branch) -> tuple[object, ...]:
    """What two convolutions must share: the input, the groups, and the pixels that they are at."""
    node, weight = branch.node, branch.weight
    strides = tuple(node.attrs.get("strides", [1] * len(branch.taps)))
    return node.inputs[0].name, weight.shape[:2], weight.ndim, strides, tuple(node.outputs[0].shape)
