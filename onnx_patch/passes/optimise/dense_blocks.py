"""conv(concat(a, b), w) = conv(a, w[:, :n]) + conv(b, w[:, n:])

In a dense block, as ESRGAN's, each convolution reads all that the one before it did, and one tensor
more. Regrouped, each tensor is read once, by one wide convolution, and nothing is concatenated.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence

import numpy as np

from onnx_patch.graph.dims import product
from onnx_patch.graph.editing import Graph
from onnx_patch.graph.expressions import Expression
from onnx_patch.graph.ir import Node, Tensor
from onnx_patch.matching.convolution import Convolution, read_convolution
from onnx_patch.matching.walking import written_by
from onnx_patch.passes.optimise.choosing import roots
from onnx_patch.report import Entry, changed
from onnx_patch.target import Target

_LEAST_CONVOLUTIONS = 3
# Wider convolutions fill the GPU's tiles as they are.
_MOST_CHANNELS = 32
# Of the block's last Concat.
_LEAST_ELEMENTS = 1 << 23


def regroup(graph: Graph, target: Target) -> Iterator[Entry]:
    nodes, allowed = roots(graph, target, "Conv")
    parts = {
        node: _parts(graph, node, allowed) for node in nodes if node.attrs.get("group", 1) == 1
    }
    by_parts = {tuple(t.name for t in tensors): node for node, tensors in parts.items()}
    for last, tensors in parts.items():
        if last.removed or len(tensors) < _LEAST_CONVOLUTIONS:
            continue
        keys = (tuple(t.name for t in tensors[: count + 1]) for count in range(len(tensors) - 1))
        block = [node for key in keys if (node := by_parts.get(key))] + [last]
        if len(block) < len(tensors) or any(n.removed or n.attrs != last.attrs for n in block):
            continue
        layers = [layer for node in block if (layer := read_convolution(graph, node))]
        if len(layers) < len(block) or len({each.weight.shape[2:] for each in layers}) > 1:
            continue
        elements = graph.usual(product(last.inputs[0].shape))
        is_narrow = all(len(each.weight) <= _MOST_CHANNELS for each in layers[:-1])
        is_large = elements is None or elements >= _LEAST_ELEMENTS
        if target.options.plugins == "all" or (is_narrow and is_large):
            reason = "its block's convolutions are regrouped by what they read, with no Concat"
            yield changed(last, reason, for_speed=True)
            _write(graph, tensors, block, layers)


def _parts(graph: Graph, node: Node, allowed: Collection[Node]) -> list[Tensor]:
    """What the convolution reads, from before a Concat of channels that only it reads."""
    x = node.inputs[0]
    concat = written_by(graph, x, "Concat")
    is_private = concat in allowed and graph.sole_consumer(x)
    return (
        list(concat.inputs)
        if concat and is_private and concat.attrs.get("axis") in (1, -3)
        else [x]
    )


def _write(
    graph: Graph, parts: Sequence[Tensor], block: Sequence[Node], layers: Sequence[Convolution]
) -> None:
    """Each step finishes one result, and passes on the partial sums of the later ones."""
    start, sums = 0, None
    for step, (part, node) in enumerate(zip(parts, block, strict=True)):
        graph.work_at(*block[step:])
        x, (own, end) = Expression(graph, part), layers[step].weight.shape[:2]
        weight = np.concatenate([each.weight[:, start:end] for each in layers[step:]])
        bias = [] if sums else [np.concatenate([each.bias for each in layers])]
        total = x.op("Conv", *map(x.constant, [weight, *bias]), **node.attrs)
        total = total + sums if sums else total
        later = len(weight) - own
        start, sums = end, total.crop({1: (own, 0)}) if later else None
        graph.redefine(node.outputs[0], total.crop({1: (0, later)}).tensor)
