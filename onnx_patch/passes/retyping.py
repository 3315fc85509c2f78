"""Changes the floating-point type in which nodes compute, with a Cast wherever two types meet."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
import onnx

from onnx_patch.graph.editing import Graph
from onnx_patch.graph.inference.schemas import find_schema
from onnx_patch.graph.ir import BFLOAT16, DATA_TYPES, DType, Node, Tensor, element_type
from onnx_patch.plugin.nodes import read_plugin
from onnx_patch.plugin.spec import SPECS, Port, Presence, Role

ANY_TYPE = ("Shape", "Size", "Cast")


def retype(graph: Graph, types: Mapping[Node, DType]) -> None:
    """Give each node its type. The graph's inputs and outputs, and all other nodes, keep theirs."""
    _Retyper(graph).run(types)


def data_edges(graph: Graph, node: Node) -> tuple[list[int], list[int]]:
    """The inputs and outputs, by index, whose floating-point type may change together."""
    inputs, outputs = _plugin_edges(node) if node.is_plugin else _standard_edges(graph, node)
    edges = [node.inputs[i] for i in inputs] + [node.outputs[i] for i in outputs]
    unknown = any(tensor.name and tensor.dtype is None for tensor in (*node.inputs, *node.outputs))
    if unknown or node.bodies or not all(tensor.dtype in DATA_TYPES for tensor in edges):
        return [], []
    return inputs, outputs


def _plugin_edges(node: Node) -> tuple[list[int], list[int]]:
    spec = SPECS[node.op]
    # A tensor that is there for its shape goes with the data, but a carrier is always float32.
    inputs = [
        index
        for index, (port, _) in enumerate(spec.bind(read_plugin(node)))
        if port.role is Role.DATA
        or (port.role is Role.SHAPE_ONLY and not _is_carrier(port, node.inputs[index]))
    ]
    ports = spec.outputs[: len(node.outputs)]
    return inputs, [index for index, port in enumerate(ports) if port.role is Role.DATA]


def _is_carrier(port: Port, tensor: Tensor) -> bool:
    return port.presence is not Presence.REQUIRED or bool(tensor.shape and tensor.shape[0] == 0)


def _standard_edges(graph: Graph, node: Node) -> tuple[list[int], list[int]]:
    # TensorRT takes these in float16 at any opset.
    if node.is_op("QuantizeLinear"):
        return [0, 1], []
    if node.is_op("DequantizeLinear") and not node.attrs.get("output_dtype"):
        return [1], [0]
    schema = None if node.domain else find_schema(node.op, graph.opset)
    if schema is None or not schema.inputs:
        return [], []
    # float16 speaks for bfloat16, which TensorRT takes at any opset and ONNX mostly from 22.
    flexible = {
        constraint.type_param_str
        for constraint in schema.type_constraints
        if "tensor(float16)" in constraint.allowed_type_strs
    }

    def tied(
        tensors: list[Tensor], formals: Sequence[onnx.defs.OpSchema.FormalParameter]
    ) -> dict[int, str]:
        names = {i: formals[min(i, len(formals) - 1)].type_str for i in range(len(tensors))}
        return {i: n for i, n in names.items() if n in flexible and tensors[i].dtype in DATA_TYPES}

    inputs = tied(node.inputs[:1] if node.op == "Resize" else node.inputs, schema.inputs)
    outputs = tied(node.outputs, schema.outputs)
    # A result whose type is set in another way, as by an attribute, would not follow the inputs.
    if not set(outputs.values()) <= set(inputs.values()):
        return [], []
    return list(inputs), list(outputs)


def _casts_bfloat16_to_uint8(node: Node) -> bool:
    """TensorRT makes uint8 only from float32 or float16."""
    return [tensor.dtype for tensor in (*node.inputs, *node.outputs)] == [BFLOAT16, np.uint8]


class _Retyper:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.original: dict[str, DType] = {}
        self.copies: dict[tuple[str, DType, int], Tensor] = {}

    def run(self, types: Mapping[Node, DType]) -> None:
        graph = self.graph
        nodes = graph.nodes()
        edges = {node: data_edges(graph, node) for node in types}
        for node in nodes:
            graph.work_at(node)
            dtype = types.get(node)
            inputs, outputs = edges.get(node, ([], []))
            if node.is_op(*ANY_TYPE) and not _casts_bfloat16_to_uint8(node):
                if dtype and node.op == "Cast" and node.outputs[0].dtype in DATA_TYPES:
                    node.attrs["to"] = element_type(dtype)
                    self._retype_output(node, 0, dtype)
                continue
            for index, tensor in enumerate(node.inputs):
                wanted = dtype if index in inputs else self.original.get(tensor.name)
                if wanted is not None and wanted != tensor.dtype:
                    node.inputs[index] = self._as_type(tensor, wanted, node)
            for index in outputs if dtype else ():
                self._retype_output(node, index, types[node])

    def _retype_output(self, node: Node, index: int, dtype: DType) -> None:
        tensor = node.outputs[index]
        if tensor.dtype == dtype:
            return
        if not self.graph.is_output(tensor):
            self.original[tensor.name], tensor.dtype = tensor.dtype, dtype
            return
        inner = self.graph.detach(tensor)
        inner.dtype = dtype
        self.graph.add_node("Cast", [inner], [tensor], {"to": element_type(tensor.dtype)})
        self.copies[tensor.name, dtype, id(node.scope)] = inner

    def _as_type(self, tensor: Tensor, dtype: DType, reader: Node) -> Tensor:
        constant = self.graph.is_constant(tensor)
        key = (tensor.name, dtype, 0 if constant else id(reader.scope))
        if key not in self.copies:
            if constant:
                copy = self.graph.add_constant(np.asarray(self.graph.constant(tensor)), dtype)
            else:
                copy = self.graph.add("Cast", [tensor], to=element_type(dtype))
                copy.dtype, copy.shape = dtype, tensor.shape
            self.copies[key] = copy
        return self.copies[key]
