"""Operators that ONNX defines in terms of others, written out for the releases that need it."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import onnx

from onnx_patch.errors import Refusal
from onnx_patch.fault import READ, READ_AND_SEEN, Fault, Workaround, differs, input_rank
from onnx_patch.graph.editing import Graph
from onnx_patch.graph.expressions import Expression
from onnx_patch.graph.importing import inline
from onnx_patch.graph.inference.schemas import find_schema
from onnx_patch.graph.ir import FLOAT32, Node
from onnx_patch.graph.messages import tensor_type, write_node
from onnx_patch.releases import AFTER_8_6, EVERY, ONLY_8_6, Releases


def _definition(graph: Graph, node: Node) -> onnx.FunctionProto:
    schema: Any = find_schema(node.op, graph.opset)
    if any(tensor.name and tensor.dtype is None for tensor in node.inputs):
        raise Refusal("writing it out needs its inputs' types")
    opsets = (*schema.function_opset_versions, *schema.context_dependent_function_opset_versions)
    opset = max((each for each in opsets if each <= graph.opset), default=None)
    if opset is None:
        raise Refusal(f"ONNX has no definition of it at opset {graph.opset}")
    if opset in schema.function_opset_versions:
        body = schema.get_function_with_opset_version(opset)
    else:
        call = onnx.NodeProto()
        write_node(node, call)
        types = [
            tensor_type(tensor, lambda symbol: None) if tensor.name else onnx.TypeProto()
            for tensor in node.inputs
        ]
        body = schema.get_context_dependent_function_with_opset_version(
            opset, call.SerializeToString(), [each.SerializeToString() for each in types]
        )
    function: onnx.FunctionProto = onnx.FunctionProto.FromString(body)
    if not function.node:
        raise Refusal("ONNX has no definition of it for these inputs")
    defaults = (each.default_value for each in schema.attributes.values())
    function.attribute_proto.extend(default for default in defaults if default.name)
    return function


EXPANSION = Workaround(
    "written out as ONNX defines it",
    lambda graph, node: inline(graph, node, _definition(graph, node)),
)


def _affine_grid(graph: Graph, node: Node) -> None:
    """ONNX's definition branches on the rank, and a MatMul would round positions to TF32."""
    theta, size = (Expression(graph, tensor) for tensor in node.inputs)
    counts = [(size.tensor.shape or [None])[0], (theta.tensor.shape or [None] * 3)[-1]]
    if isinstance(counts[0], int):
        axes = counts[0] - 2
    elif isinstance(counts[1], int):
        axes = counts[1] - 1
    else:
        raise Refusal("the length of its size is unknown")
    graph.assume_rank(theta.tensor, 3)

    def column(index: int) -> Expression:
        return theta.cast(FLOAT32).pick(index, 2).unsqueeze(*range(1, axes + 1))

    grid = column(axes)
    for axis in range(axes):
        count = size.pick(2 + axis)
        steps, extent = count.count_up(), count.cast(FLOAT32)
        if node.attrs.get("align_corners"):
            places = steps * 2 / (extent - 1).op("Max", 1) - 1
        else:
            places = (steps * 2 + 1) / extent - 1
        grid += places.unsqueeze(*range(1, axes - axis + 1)) * column(axes - 1 - axis)
    graph.redefine(node.outputs[0], grid.cast(theta.dtype).tensor)


def _reads_statistics(graph: Graph, node: Node) -> bool:
    return any(tensor.name and graph.is_read(tensor) for tensor in node.outputs[1:])


def _written_out(
    op_types: Collection[str], releases: Releases, what: str = "this operator", **fields: Any
) -> Fault:
    return Fault(op_types, releases, what, workaround=EXPANSION, **fields)


AFFINE_GRID = Fault(
    ["AffineGrid"],
    EVERY,
    "this operator",
    workaround=Workaround("products and sums in float32", _affine_grid),
    evidence=READ_AND_SEEN,
)

FAULTS = (
    _written_out(["Gelu", "Mish"], ONLY_8_6, evidence="read in 8.6"),
    _written_out(
        ["BlackmanWindow", "HammingWindow", "HannWindow"], Releases(last=(10, 3)), evidence=READ
    ),
    _written_out(
        ["GroupNormalization"],
        Releases(last=(10, 8)),
        "a GroupNormalization that scales each channel, as from opset 21",
        meets=lambda graph, node: node.inputs[1].shape != (node.attrs.get("num_groups"),),
        evidence=READ,
    ),
    _written_out(
        ["RMSNormalization", "RotaryEmbedding"],
        Releases(last=(10, 14)),
        evidence=f"{READ}; in the operator list of 10.15",
    ),
    _written_out(["Swish"], Releases(last=(10, 16)), evidence="not in the operator list of 10.15"),
    _written_out(
        ["Attention"], ONLY_8_6, meets=lambda graph, node: node.input(6) is None, evidence=READ
    ),
    _written_out(
        ["Attention"],
        AFTER_8_6,
        "Attention, or from 10.15 one that has no fused kernel",
        evidence=READ_AND_SEEN,
    ),
    _written_out(
        [
            *("CausalConvWithState", "CenterCropPad", "GeGLU", "GroupedMatMul"),
            *("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss", "SwiGLU"),
        ],
        EVERY,
        evidence=READ_AND_SEEN,
    ),
    _written_out(
        ["LayerNormalization"],
        EVERY,
        "the mean and deviation outputs of LayerNormalization",
        meets=_reads_statistics,
        evidence=READ_AND_SEEN,
    ),
    _written_out(
        ["Gemm"],
        EVERY,
        "a Gemm of anything but matrices",
        meets=lambda graph, node: input_rank(node) not in (2, None),
        evidence=READ_AND_SEEN,
    ),
    _written_out(
        ["SpaceToDepth"],
        EVERY,
        "SpaceToDepth in `CRD` mode",
        meets=differs("mode", "DCR"),
        silent=True,
        evidence=READ,
    ),
    _written_out(
        ["MeanVarianceNormalization"],
        EVERY,
        "the `epsilon` of MeanVarianceNormalization",
        meets=lambda graph, node: "epsilon" in node.attrs,
        silent=True,
        evidence=READ,
    ),
)
