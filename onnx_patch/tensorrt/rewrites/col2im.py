"""Col2Im, one axis at a time.

Along an axis, tap i of block b lands on pixel b * stride + i * dilation - pad. Write
i * dilation as shift * stride + phase: the taps of one shift fill different phases of block
b + shift. So the result is a sum of a few shifted slices, with the phases interleaved.
"""

from __future__ import annotations

import itertools
import math

from onnx_patch.errors import ModelError, Refusal
from onnx_patch.fault import Fault, Workaround
from onnx_patch.graph.dims import is_static
from onnx_patch.graph.editing import Graph
from onnx_patch.graph.expressions import Expression
from onnx_patch.graph.ir import Node
from onnx_patch.limits import MAX_LOWERED_TERMS
from onnx_patch.plugin import checks
from onnx_patch.releases import EVERY
from onnx_patch.tensorrt.rewrites.writing import extents, product, ranked, replace

# Of the tensor [planes, taps, later taps, finished pixels, blocks, later blocks].
_TAPS, _BLOCKS = 1, 4


def _fold(graph: Graph, node: Node) -> None:
    x, image = (ranked(graph, tensor) for tensor in node.inputs[:2])
    block = graph.integers(node.inputs[2])
    if block is None or not is_static(block):
        raise Refusal("its block_shape is not constant")
    count = len(block)
    kernel = checks.integers({"block_shape": block}, "block_shape", [1] * count, 1)
    strides = checks.integers(node.attrs, "strides", [1] * count, 1)
    dilations = checks.integers(node.attrs, "dilations", [1] * count, 1)
    pads = checks.integers(node.attrs, "pads", [0] * 2 * count, 0)
    if max(kernel + strides) > MAX_LOWERED_TERMS:
        raise Refusal(f"a block or a stride is longer than {MAX_LOWERED_TERMS}")
    checks.shape_of(x.tensor, 3, "the input")
    checks.expect_shape(image.tensor, (count,), "image_shape")

    sizes = [image.pick(axis) for axis in range(count)]
    blocks = [
        (size + (pads[a] + pads[count + a] - dilations[a] * (kernel[a] - 1) - 1)) / strides[a] + 1
        for a, size in enumerate(sizes)
    ]
    batch, rows, columns = extents(x)
    channels = rows / math.prod(kernel)
    given, needed = columns.known, columns.lift(product(blocks)).known
    if given is not None and needed is not None and given != needed:
        raise ModelError(f"its input has {given} blocks, but its image has {needed}")
    for a in range(count):
        taps, later = math.prod(kernel[a + 1 :]), product(blocks[a + 1 :])
        x = x.reshape(batch * channels, kernel[a], taps, product(sizes[:a]), blocks[a], later)
        x = _overlap(x, kernel[a], strides[a], dilations[a]).transpose(0, 2, 3, 4, 1, 5)
        x = x.reshape(0, 0, 0, -1, later)
        x = x.op("Slice", x.ints([pads[a]]), x.vector([sizes[a] + pads[a]]), x.ints([3]))
    replace(node, x.reshape(batch, channels, *sizes))


def _overlap(x: Expression, kernel: int, stride: int, dilation: int) -> Expression:
    """Sum the taps into `stride` phases, with blocks enough for any image that has these."""
    last = math.ceil((kernel - 1) * dilation / stride)
    parts = []
    for shift, group in itertools.groupby(range(kernel), lambda tap: tap * dilation // stride):
        taps = list(group)
        part = x.crop({_TAPS: (taps[0], kernel - 1 - taps[-1])})
        phases = {tap * dilation % stride: index for index, tap in enumerate(taps)}
        spare = stride - len(taps)
        part = part.grow({_TAPS: (0, spare), _BLOCKS: (shift, last - shift)})
        order = [phases.get(phase, len(taps)) for phase in range(stride)]
        if order[: len(taps)] != list(range(len(taps))):
            part = part.pick(order, _TAPS)
        parts.append(part)
    return sum(parts[1:], parts[0])


FAULTS = (
    Fault(
        ["Col2Im"],
        EVERY,
        "Col2Im",
        workaround=Workaround("a sum of shifted slices", _fold),
        evidence="read in 8.6 to 10.1; seen on 8.6 and RTX",
    ),
)
