"""Precision on weakly typed hosts, where flags allow types and the builder chooses."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import onnx

import onnx_patch
from trtgraft.building.graphs import all_graphs, all_nodes, attributes
from trtgraft.building.options import BuildOptions
from trtgraft.hosts import Host

_FLAGS = {"fp16": "FP16", "bf16": "BF16"}
_FLAGS_OF_TYPES: dict[int, str] = {
    onnx.TensorProto.FLOAT16: "FP16",
    onnx.TensorProto.BFLOAT16: "BF16",
    onnx.TensorProto.FLOAT8E4M3FN: "FP8",
}


def set_weak_precision(
    host: Host, network: Any, config: Any, model: onnx.ModelProto, options: BuildOptions
) -> None:
    """Allow the types that were asked for or that the model uses, and protect what needs fp32."""
    trt = host.module
    types = _known_types(model)
    flags = {_FLAGS_OF_TYPES[each] for each in set(types.values()) & _FLAGS_OF_TYPES.keys()}
    if options.precision in _FLAGS:
        flags.add(_FLAGS[options.precision])
    lowers_floats = bool(flags & set(_FLAGS.values()))
    nodes = list(all_nodes(model.graph))
    if "FP8" not in flags and any(node.op_type.endswith("uantizeLinear") for node in nodes):
        flags.add("INT8")
    for flag in flags:
        if hasattr(trt.BuilderFlag, flag):
            config.set_flag(getattr(trt.BuilderFlag, flag))
    if not lowers_floats:
        return

    positions = onnx_patch.position_nodes(model)
    pinned = {name for node in nodes if node.name in positions for name in node.output}
    if options.precision == "fp32":
        # The flag that the model's own half-precision part needs must not spread to the rest.
        pinned |= {name for name, each in types.items() if each == onnx.TensorProto.FLOAT}
    named = {name for node in nodes for name in node.output}
    # All types are read first: after each change TensorRT infers them anew.
    layers = [
        (layer, [i for i in range(layer.num_outputs) if layer.get_output(i).dtype == trt.float32])
        for layer in _layers_behind(trt, network, pinned, named)
    ]
    for layer, float_outputs in layers:
        # A conversion from integers has no arithmetic type to set.
        if float_outputs and layer.type not in (trt.LayerType.CAST, trt.LayerType.IDENTITY):
            layer.precision = trt.float32
        for index in float_outputs:
            layer.set_output_type(index, trt.float32)
    if layers:
        config.set_flag(trt.BuilderFlag.OBEY_PRECISION_CONSTRAINTS)


def _known_types(model: onnx.ModelProto) -> dict[str, int]:
    types: dict[str, int] = {}
    for graph in all_graphs(model.graph):
        for value in (*graph.input, *graph.output, *graph.value_info):
            types[value.name] = value.type.tensor_type.elem_type
        types.update((tensor.name, tensor.data_type) for tensor in graph.initializer)
        for node in graph.node:
            if node.op_type == "Cast":
                types[node.output[0]] = attributes(node).get("to", 0)
    return types


def _layers_behind(trt: Any, network: Any, tensors: set[str], named: set[str]) -> Iterator[Any]:
    """Every layer that the parser made for the nodes that produce `tensors`.

    It names only one layer of each node, but it names every node's outputs. So walk back from
    those until another node's outputs.
    """
    layers = [network.get_layer(index) for index in range(network.num_layers)]
    producers = {
        layer.get_output(output).name: index
        for index, layer in enumerate(layers)
        for output in range(layer.num_outputs)
    }
    pending = [producers[name] for name in tensors if name in producers]
    seen = set(pending)
    while pending:
        layer = layers[pending.pop()]
        yield layer
        for tensor in map(layer.get_input, range(layer.num_inputs)):
            source = None if tensor is None else producers.get(tensor.name)
            if source is None or source in seen:
                continue
            if tensor.name not in named or layers[source].type == trt.LayerType.CONSTANT:
                seen.add(source)
                pending.append(source)
