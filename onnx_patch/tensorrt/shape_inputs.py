"""Finds the tensors whose values decide a shape."""

from __future__ import annotations

import math

from onnx_patch.fault import Fault
from onnx_patch.graph.dims import is_static
from onnx_patch.graph.editing import Graph
from onnx_patch.graph.inference.folding import EVALUATORS
from onnx_patch.graph.ir import FLOAT_TYPES, Tensor
from onnx_patch.limits import MAX_SYMBOLIC_ELEMENTS
from onnx_patch.releases import EVERY

FLOAT_SHAPE_INPUT = Fault(
    (),
    EVERY,
    "a float input whose values decide a shape",
    advice="Make it a constant, or an int64 input whose range the shape flags give.",
    evidence="seen on RTX",
)

_SHAPE_OPERANDS = {
    **dict.fromkeys(("Expand", "OneHot", "Pad", "Reshape", "Split", "Tile", "TopK"), slice(1, 2)),
    **dict.fromkeys(("ConstantOfShape", "Range"), slice(None)),
    **dict.fromkeys(("Slice", "Upsample"), slice(1, None)),
    "Resize": slice(2, None),
}


def float_shape_inputs(graph: Graph) -> list[Tensor]:
    deciding = deciding_a_shape(graph)
    return [t for t in graph.main.inputs if t.name in deciding and t.dtype in FLOAT_TYPES]


def deciding_a_shape(graph: Graph) -> set[str]:
    """Only arithmetic on small tensors counts: TensorRT can take a shape from other work."""
    pending = [
        tensor
        for node in graph.nodes()
        if node.is_op(*_SHAPE_OPERANDS)
        for tensor in node.inputs[_SHAPE_OPERANDS[node.op]]
    ]
    reached: set[str] = set()
    while pending:
        tensor = pending.pop()
        if tensor.name in reached or not is_static(tensor.shape):
            continue
        if math.prod(tensor.shape) <= MAX_SYMBOLIC_ELEMENTS:
            reached.add(tensor.name)
            if (node := graph.producer(tensor)) and node.is_op(*EVALUATORS):
                pending.extend(node.inputs)
    return reached
