"""Precision on a weakly typed TensorRT, where flags allow types and the builder chooses."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Iterator
from typing import Any

from onnx import TensorProto

from onnx_patch import PatchResult
from onnx_patch.graph.protos import all_nodes
from trtgraft.tensorrt import TensorRT

_FLOATS: dict[int, str] = {
    TensorProto.FLOAT: "fp32",
    TensorProto.FLOAT16: "fp16",
    TensorProto.BFLOAT16: "bf16",
}
_FLAGS = {"fp16": "FP16", "bf16": "BF16"}
_FLAGS_OF_TYPES = {"float16": "FP16", "bfloat16": "BF16", "float8_e4m3fn": "FP8"}


def precision_of(prepared: PatchResult, floats: str) -> str:
    """What an engine computes in, which the file's own types decide as much as the flags."""
    graph = prepared.model.graph
    if floats == "fp32":
        sizes = Counter[str]()
        for weight in (each for each in graph.initializer if each.data_type in _FLOATS):
            sizes[_FLOATS[weight.data_type]] += math.prod(weight.dims)
        floats = max(sizes, key=sizes.__getitem__, default=floats)
    if not any(node.op_type == "QuantizeLinear" for node in all_nodes(graph)):
        return floats
    is_fp8 = any(each.name.startswith("float8") for each in prepared.types)
    return f"{'fp8' if is_fp8 else 'int8'} and {floats}"


def set_weak_precision(
    tensorrt: TensorRT, network: Any, config: Any, prepared: PatchResult, precision: str
) -> None:
    """Allow the types that were asked for or that the model uses, and protect what needs fp32."""
    trt = tensorrt.module
    flags = {_FLAGS_OF_TYPES[each.name] for each in prepared.types if each.name in _FLAGS_OF_TYPES}
    if precision in _FLAGS:
        flags.add(_FLAGS[precision])
    lowers_floats = bool(flags & set(_FLAGS.values()))
    nodes = list(all_nodes(prepared.model.graph))
    if "FP8" not in flags and any(node.op_type.endswith("uantizeLinear") for node in nodes):
        flags.add("INT8")
    for flag in flags:
        if hasattr(trt.BuilderFlag, flag):
            config.set_flag(getattr(trt.BuilderFlag, flag))
    if not lowers_floats:
        return

    named = {name for node in nodes for name in node.output}
    # All types are read first: after each change TensorRT infers them anew.
    layers = [
        (layer, [i for i in range(layer.num_outputs) if layer.get_output(i).dtype == trt.float32])
        for layer in _layers_behind(trt, network, prepared.fp32_tensors, named)
    ]
    for layer, float_outputs in layers:
        if float_outputs and _has_arithmetic_type(trt, layer):
            layer.precision = trt.float32
        for index in float_outputs:
            layer.set_output_type(index, trt.float32)
    if layers:
        config.set_flag(trt.BuilderFlag.OBEY_PRECISION_CONSTRAINTS)


def _has_arithmetic_type(trt: Any, layer: Any) -> bool:
    """A conversion has none. A plugin's would be asked of its integer inputs too."""
    if "PLUGIN" in layer.type.name:
        return all(layer.get_input(i).dtype != trt.int32 for i in range(layer.num_inputs))
    return layer.type not in (trt.LayerType.CAST, trt.LayerType.IDENTITY)


def _layers_behind(
    trt: Any, network: Any, tensors: Collection[str], named: set[str]
) -> Iterator[Any]:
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
