"""From a `Graph` back to an ONNX message, copying each weight once."""

from __future__ import annotations

import onnx
import onnx_graphsurgeon as gs

from onnx_patch.graph.editing import Graph
from onnx_patch.graph.ir import (
    FORMAT_KEY,
    FORMAT_VERSION,
    PLUGIN_DOMAIN,
    Scope,
    Tensor,
    element_type,
    numpy_type,
    stored_values,
)
from onnx_patch.graph.messages import copy_fields, tensor_type, write_node

# Older files must list every weight as an input too.
_OLDEST_IR_VERSION = 4
_REWRITTEN = ("node", "initializer", "sparse_initializer", "input", "output", "value_info")


def export_model(graph: Graph) -> onnx.ModelProto:
    graph.remove_unused(graph.nodes())
    nodes = graph.nodes()
    source, model = graph.model, onnx.ModelProto()
    copy_fields(source, model, skip=("graph", "functions", "opset_import", "metadata_props"))
    copy_fields(source.graph, model.graph, skip=_REWRITTEN)
    model.ir_version = max(source.ir_version, _OLDEST_IR_VERSION)

    domains = {""} | {node.domain for node in nodes}
    for domain in sorted(domains):
        version = 1 if domain == PLUGIN_DOMAIN else graph.opsets.get(domain, 1)
        model.opset_import.add(domain=domain, version=version)
    onnx.helper.set_model_props(model, {k: v for k, v in graph.metadata.items() if k != FORMAT_KEY})
    if any(node.is_plugin for node in nodes):
        model.metadata_props.add(key=FORMAT_KEY, value=str(FORMAT_VERSION))

    # Hosts cannot infer types through a plugin, so those at its edges are written down.
    edges = {t.name for node in nodes if node.is_plugin for t in node.inputs + node.outputs}
    _write_scope(graph, graph.main, model.graph, edges)
    used = {tensor.name: tensor for node in nodes for tensor in node.inputs}
    used.update((tensor.name, tensor) for tensor in graph.main.outputs)
    for tensor in used.values():
        if isinstance(tensor, gs.Constant):
            _write_weight(tensor, model.graph.initializer.add())
    return model


def _write_weight(tensor: Tensor, proto: onnx.TensorProto) -> None:
    stored = stored_values(tensor)
    proto.CopyFrom(stored.tensor if stored else onnx.numpy_helper.from_array(tensor.values))
    proto.name = tensor.name


def _write_scope(graph: Graph, scope: Scope, proto: onnx.GraphProto, edges: set[str]) -> None:
    proto.name = scope.name
    for tensor in scope.inputs:
        if scope is graph.main and graph.is_output(tensor):
            # What is declared of it is the output's description, which may say less.
            proto.input.append(graph.declared_inputs[tensor.name])
        else:
            _write_info(graph, tensor, proto.input.add())
    for tensor in scope.outputs:
        _write_info(graph, tensor, proto.output.add())
    for node in scope.nodes:
        message = proto.node.add()
        write_node(node, message)
        if node.source is not None:
            if node.source.doc_string:
                message.doc_string = node.source.doc_string
            message.metadata_props.extend(node.source.metadata_props)
        for key, body in node.attrs.items():
            if isinstance(body, gs.Graph):
                attribute = message.attribute.add(name=key, type=onnx.AttributeProto.GRAPH)
                _write_scope(graph, body, attribute.g, edges)
        for tensor in node.outputs:
            known = tensor.name in edges and tensor.dtype is not None
            if (known or tensor.name in graph.facts.declared) and not graph.is_output(tensor):
                _write_info(graph, tensor, proto.value_info.add())
                if known and _contradicts(proto.value_info[-1], tensor):
                    proto.value_info[-1].type.CopyFrom(_inferred_type(tensor))


def _write_info(graph: Graph, tensor: Tensor, proto: onnx.ValueInfoProto) -> None:
    if declared := graph.facts.declared.get(tensor.name):
        proto.CopyFrom(declared)
    proto.name = tensor.name
    if tensor.dtype is None:
        return
    if not proto.type.tensor_type.HasField("shape") and not graph.is_output(tensor):
        proto.type.CopyFrom(_inferred_type(tensor))
    elif numpy_type(proto.type.tensor_type.elem_type) is not tensor.dtype:
        proto.type.tensor_type.elem_type = element_type(tensor.dtype)


def _inferred_type(tensor: Tensor) -> onnx.TypeProto:
    return tensor_type(tensor, lambda symbol: symbol.name)


def _contradicts(info: onnx.ValueInfoProto, tensor: Tensor) -> bool:
    """Whether the declared shape has a number that inference does not bear out."""
    pairs = zip(info.type.tensor_type.shape.dim, tensor.shape or (), strict=False)
    return any(dim.HasField("dim_value") and dim.dim_value != extent for dim, extent in pairs)
