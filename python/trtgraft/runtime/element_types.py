"""Element types by ONNX's own inference, and float64 where ONNX Runtime has no kernel for it."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Mapping
from typing import Any

import onnx
from onnx import TensorProto, helper

from onnx_patch.graph.protos import STANDARD_DOMAINS, all_graphs, opset


def element_types(model: onnx.ModelProto) -> dict[str, int]:
    """The type of each tensor, as far as it can be inferred."""
    weights = {tensor.name: tensor.data_type for tensor in model.graph.initializer}
    # Weights become inputs of no shape, so that the copy is small and no shape is in dispute.
    inputs = weights | {v.name: v.type.tensor_type.elem_type for v in model.graph.input}
    light = onnx.ModelProto(
        ir_version=model.ir_version, opset_import=model.opset_import, functions=model.functions
    )
    light.graph.node.extend(model.graph.node)
    light.graph.input.extend(helper.make_tensor_value_info(*each, None) for each in inputs.items())
    types: dict[str, int] = {}
    for graph in all_graphs(onnx.shape_inference.infer_shapes(light).graph):
        types |= {tensor.name: tensor.data_type for tensor in graph.initializer}
        for value in (*graph.input, *graph.value_info, *graph.output):
            types[value.name] = value.type.tensor_type.elem_type
    return types


def narrow_float64(model: onnx.ModelProto) -> list[onnx.NodeProto]:
    """Casts around each node that cannot take the float64 that it is given. Returns those nodes."""
    types, version = element_types(model), opset(model)
    names = (f"trtgraft.float32/{number}" for number in itertools.count())
    changed = []
    # Inner graphs come first, since rewriting a graph copies those inside it.
    for graph in reversed(list(all_graphs(model.graph))):
        nodes = []
        for node in graph.node:
            before, after = [], []
            if _lacks_float64(node, types, version):
                changed.append(helper.make_node(node.op_type, [], node.output, node.name))
                for index, name in enumerate(node.input):
                    if types.get(name) == TensorProto.DOUBLE:
                        node.input[index] = next(names)
                        before.append(_cast(name, node.input[index], TensorProto.FLOAT))
                for index, name in enumerate(node.output):
                    if types.get(name) == TensorProto.DOUBLE:
                        node.output[index] = next(names)
                        after.append(_cast(node.output[index], name, TensorProto.DOUBLE))
            nodes += [*before, node, *after]
        if len(nodes) > len(graph.node):
            rewritten = onnx.GraphProto(node=nodes)
            del graph.node[:]
            graph.node.extend(rewritten.node)
    return changed


def _cast(source: str, result: str, to: int) -> onnx.NodeProto:
    return helper.make_node("Cast", [source], [result], to=to)


def _lacks_float64(node: onnx.NodeProto, types: Mapping[str, int], version: int) -> bool:
    if TensorProto.DOUBLE not in map(types.get, node.input):
        return False
    if node.domain not in STANDARD_DOMAINS or not onnx.defs.has(node.op_type, version):
        return False
    schema = onnx.defs.get_schema(node.op_type, version)
    kernels = [
        kernel.type_constraints
        for kernel in _kernels().get(node.op_type, ())
        if kernel.version_range[0] <= schema.since_version <= kernel.version_range[1]
    ]
    formals = itertools.chain(schema.inputs, itertools.repeat(schema.inputs[-1]))
    given = [
        (formal.type_str, f"tensor({TensorProto.DataType.Name(types[name]).lower()})")
        for formal, name in zip(formals, node.input, strict=False)
        if name in types
    ]
    return bool(kernels) and not any(
        all(kind in allowed.get(parameter, [kind]) for parameter, kind in given)
        for allowed in kernels
    )


@functools.cache
def _kernels() -> dict[str, list[Any]]:
    from onnxruntime.capi.onnxruntime_pybind11_state import get_all_opkernel_def

    kernels: dict[str, list[Any]] = {}
    for kernel in get_all_opkernel_def():
        if kernel.provider == "CPUExecutionProvider" and kernel.domain in STANDARD_DOMAINS:
            kernels.setdefault(kernel.op_name, []).append(kernel)
    return kernels
