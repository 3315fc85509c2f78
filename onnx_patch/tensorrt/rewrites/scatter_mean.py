"""A scatter's mean, as (data + the sum of its updates) / (1 + their number)."""

from __future__ import annotations

from onnx_patch.errors import Refusal
from onnx_patch.fault import Fault, Workaround
from onnx_patch.graph.editing import Graph
from onnx_patch.graph.expressions import Expression
from onnx_patch.graph.ir import DATA_TYPES, FLOAT32, Node
from onnx_patch.releases import EVERY
from onnx_patch.tensorrt.rewrites.writing import replace


def _as_two_sums(graph: Graph, node: Node) -> None:
    given, indices, updates = (Expression(graph, tensor) for tensor in node.inputs)
    if given.tensor.dtype not in DATA_TYPES:
        raise Refusal(f"its data is {given.tensor.dtype}")
    data, updates = given.cast(FLOAT32), updates.cast(FLOAT32)
    summing = node.attrs | {"reduction": "add"}
    first, others = (x.constant(1).op("Expand", x.op("Shape")) for x in (data, updates))
    total = data.op(node.op, indices, updates, **summing)
    replace(node, (total / first.op(node.op, indices, others, **summing)).cast(given.dtype))


FAULTS = (
    Fault(
        ["ScatterElements", "ScatterND"],
        EVERY,
        "a scatter that takes the mean",
        meets=lambda graph, node: node.attrs.get("reduction") == "mean",
        workaround=Workaround("one sum divided by another", _as_two_sums),
        advice="Cast the data to float32.",
        evidence="read in 8.6 to 10.1; seen on RTX",
    ),
)
