"""concat(a, b, c) = concat(concat(a, b), c), where the model has the inner one anyway.

TensorRT lets a layer write straight into one Concat's result, and copies its values into any other.
Nested, the Concats of a dense block are parts of one buffer.
"""

from __future__ import annotations

from collections.abc import Iterator

from onnx_patch.graph.dims import product
from onnx_patch.graph.editing import Graph
from onnx_patch.graph.ir import DATA_TYPES
from onnx_patch.passes.optimise.choosing import roots
from onnx_patch.report import Entry, changed
from onnx_patch.target import Target

# Of the result.
_LEAST_ELEMENTS = 1 << 22


def nest(graph: Graph, target: Target) -> Iterator[Entry]:
    nodes = [
        node
        for node in roots(graph, target, "Concat")[0]
        if len(node.outputs[0].shape or ()) == 4 and node.outputs[0].dtype in DATA_TYPES
        if node.attrs.get("axis") in (1, -3)
    ]
    results = {tuple(t.name for t in node.inputs): node.outputs[0] for node in nodes}
    for node in nodes:
        *earlier, last = node.inputs
        inner = results.get(tuple(tensor.name for tensor in earlier))
        elements = graph.usual(product(node.outputs[0].shape))
        is_large = elements is None or elements >= _LEAST_ELEMENTS
        if inner is not None and (is_large or target.options.plugins == "all"):
            yield changed(node, "it extends an earlier Concat's result", for_speed=True)
            graph.work_at(node)
            graph.add_node("Concat", [inner, last], list(node.outputs), {"axis": 1})
