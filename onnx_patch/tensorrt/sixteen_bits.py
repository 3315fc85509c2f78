"""Operators that the parser takes in float32, and refuses or misreads in a 16-bit type."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from onnx_patch.fault import Fault, Test, Workaround
from onnx_patch.graph.editing import Graph
from onnx_patch.graph.expressions import Expression
from onnx_patch.graph.ir import BFLOAT16, FLOAT16, FLOAT32, DType, Node, element_type
from onnx_patch.releases import AFTER_8_6, EVERY, Releases

NO_BFLOAT16 = ("ConvTranspose", "GRU", "HardSwish", "Mish", "Shrink")


def _in_float32(graph: Graph, node: Node) -> None:
    half = node.inputs[0].dtype
    for index, tensor in enumerate(node.inputs):
        if tensor.dtype is not None and tensor.dtype == half:
            node.inputs[index] = Expression(graph, tensor).cast(FLOAT32).tensor
    for tensor in [tensor for tensor in node.outputs if tensor.name]:
        wide = graph.detach(tensor)
        wide.dtype = FLOAT32
        graph.add_node("Cast", [wide], [tensor], {"to": element_type(half)})


def _row(
    op_types: Collection[str],
    releases: Releases,
    what: str,
    types: Collection[DType] = (FLOAT16, BFLOAT16),
    meets: Test = lambda graph, node: True,
    **fields: Any,
) -> Fault:
    return Fault(
        op_types,
        releases,
        what,
        meets=lambda graph, node: node.inputs[0].dtype in types and meets(graph, node),
        is_about_precision=True,
        workaround=Workaround("in float32", _in_float32),
        **fields,
    )


FAULTS = (
    _row(
        NO_BFLOAT16,
        AFTER_8_6,
        "this operator in bfloat16",
        [BFLOAT16],
        evidence="seen on RTX",
    ),
    _row(
        ["Celu", "MeanVarianceNormalization"],
        EVERY,
        "this operator in 16 bits",
        evidence="read in 10.16; seen on RTX",
    ),
    _row(
        ["GRU", "LSTM", "RNN"],
        AFTER_8_6,
        "`sequence_lens` in 16 bits",
        meets=lambda graph, node: node.input(4) is not None,
        evidence="seen on RTX",
    ),
    _row(["Mean"], EVERY, "a Mean of 16-bit floats", silent=True, evidence="read in 8.6 to 10.16"),
)
