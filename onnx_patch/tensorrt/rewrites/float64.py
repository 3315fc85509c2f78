"""float64 inside a graph, as float32.

Exporters write it wherever Python or NumPy had a double, often in the arithmetic of sampling
positions. TensorRT has no such type, and the rules that find plugins follow float32 alone.
"""

from __future__ import annotations

import numpy as np
import onnx

from onnx_patch.errors import Refusal
from onnx_patch.fault import Fault, Workaround
from onnx_patch.graph.editing import Graph
from onnx_patch.graph.ir import FLOAT32, FLOAT64, Array, Node, Tensor, stored_values
from onnx_patch.releases import EVERY

_DOUBLE, _FLOAT = onnx.TensorProto.DOUBLE, onnx.TensorProto.FLOAT


def _is_double(tensor: Tensor) -> bool:
    # NumPy takes None for float64.
    return tensor.dtype is not None and tensor.dtype == FLOAT64


def _computes_in_float64(graph: Graph, node: Node) -> bool:
    """A model that is fed float64 asks for it, and stays as it is."""
    if not any(map(_is_double, (*node.inputs, *node.outputs))):
        return False
    is_edge = node.is_op("Cast") and any(t is node.outputs[0] for t in graph.main.outputs)
    return not is_edge and not any(map(_is_double, graph.main.inputs))


def _narrow_all(graph: Graph, first: Node) -> None:
    if graph.facts.containers:
        raise Refusal("the model has sequences or optionals, whose types cannot be changed")
    nodes = graph.nodes()
    if any(
        node.is_op("BitCast") and any(map(_is_double, (*node.inputs, *node.outputs)))
        for node in nodes
    ):
        raise Refusal("a BitCast needs all of its bits")
    weights = [t for node in nodes for t in node.inputs if _is_double(t) and stored_values(t)]
    if not all(map(graph.is_constant, weights)):
        raise Refusal("its weights are not loaded")
    stand_ins = {t.name: graph.detach(t) for t in graph.main.outputs if _is_double(t) and t.inputs}
    for node in nodes:
        graph.work_at(node)
        for index, tensor in enumerate(node.inputs):
            if _is_double(tensor) and tensor.name not in stand_ins and graph.is_constant(tensor):
                stand_ins[tensor.name] = graph.add_constant(_rounded(graph.constant(tensor)))
            if tensor.name in stand_ins:
                node.inputs[index] = stand_ins[tensor.name]
        for tensor in (*node.outputs, *(t for body in node.bodies for t in body.inputs)):
            if _is_double(tensor):
                tensor.dtype = FLOAT32
        _narrow_attributes(node)
    for tensor in graph.main.outputs:
        if tensor.name in stand_ins and not tensor.inputs and not graph.is_constant(tensor):
            graph.work_at(stand_ins[tensor.name].inputs[0])
            graph.add_node("Cast", [stand_ins[tensor.name]], [tensor], {"to": _DOUBLE})


def _narrow_attributes(node: Node) -> None:
    for name, value in node.attrs.items() if not node.domain else ():
        if name in ("to", "dtype") and value == _DOUBLE:
            node.attrs[name] = _FLOAT
        elif isinstance(value, onnx.TensorProto) and value.data_type == _DOUBLE:
            values = _rounded(onnx.numpy_helper.to_array(value))
            node.attrs[name] = onnx.numpy_helper.from_array(values)


def _rounded(values: Array | None) -> Array:
    """What is finite stays so."""
    exact, most = np.asarray(values), float(np.finfo(np.float32).max)
    return np.where(np.isfinite(exact), exact.clip(-most, most), exact).astype(FLOAT32)


FAULTS = (
    Fault(
        None,
        EVERY,
        "float64 as float32",
        meets=_computes_in_float64,
        silent=True,
        workaround=Workaround("float32 throughout the model", _narrow_all),
        advice="Export the model in float32.",
        evidence="read in 8.6 to 10.1",
    ),
)
