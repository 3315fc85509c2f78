"""Brings a file that is quantised already, or in float16, back to float32 for a new calibration."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from onnx_patch.graph.editing import Graph
from onnx_patch.graph.expressions import Expression
from onnx_patch.graph.ir import FLOAT16, FLOAT32, Node
from onnx_patch.matching.walking import scalar, written_by
from onnx_patch.passes.int8.layers import CONVOLUTIONS, PRODUCTS, weighted_layers
from onnx_patch.passes.retyping import retype
from onnx_patch.passes.workarounds import rewrite_faults
from onnx_patch.report import Entry, changed
from onnx_patch.target import Target
from onnx_patch.tensorrt.rewrites import quantised_operators
from onnx_patch.tensorrt.rewrites.quantisation import fold_weight


def restore(graph: Graph, target: Target) -> Iterator[Entry]:
    if target.options.ranges is None:
        return
    rewrite_faults(graph, quantised_operators.AS_PAIRS)
    for node in graph.nodes():
        if node.is_op("DequantizeLinear") and not node.removed:
            entry = changed(node, "the file's own quantisation is undone")
            graph.work_at(node)
            if fold_weight(graph, node) or _drop_pair(graph, node):
                yield entry
    if any(layer.inputs[1].dtype == FLOAT16 for layer in weighted_layers(graph)):
        halves = [n for n in graph.nodes() if any(tensor.dtype == FLOAT16 for tensor in n.outputs)]
        retype(graph, dict.fromkeys(halves, FLOAT32))
    graph.remove_unused(graph.nodes())


def _drop_pair(graph: Graph, node: Node) -> bool:
    source = written_by(graph, node.inputs[0], "QuantizeLinear", "DynamicQuantizeLinear")
    if source is None or graph.opset < 11:
        return False
    x, result = Expression(graph, source.inputs[0]), node.outputs[0]
    scale, dtype = scalar(graph, source.input(1)), source.outputs[0].dtype
    # ONNX Runtime leaves out a Relu or a ReLU6 where the levels begin at 0.
    if (
        scale
        and dtype.kind in "iu"
        and written_by(graph, x.tensor, *CONVOLUTIONS, *PRODUCTS, "Add")
    ):
        limits = np.iinfo(dtype)
        if (scalar(graph, source.input(2)) or 0) == limits.min:
            x = x.op("Clip", 0, scale * (limits.max - limits.min))
    if graph.is_output(result):
        graph.add_node("Identity", [x.tensor], [result], {})
    for reader in [] if graph.is_output(result) else graph.consumers(result):
        for index, tensor in enumerate(reader.inputs):
            if tensor is result:
                reader.inputs[index] = x.tensor
    return True
