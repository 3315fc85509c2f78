"""float64 inside a graph, as float32.

Exporters write it wherever Python or NumPy had a double, often in the arithmetic of sampling
positions. TensorRT has no such type, and the rules that find plugins follow float32 alone.
A model in which float32 would do more than round is left as it is, and gets no engine.
"""

from __future__ import annotations

import numpy as np
import onnx

from onnx_patch.errors import Refusal
from onnx_patch.fault import Fault, Workaround
from onnx_patch.graph.editing import Graph
from onnx_patch.graph.ir import FLOAT32, FLOAT64, Array, Node, Tensor, stored_values
from onnx_patch.releases import EVERY
from onnx_patch.tensorrt.rewrites.float64_sizes import check_sizes

_DOUBLE, _FLOAT = onnx.TensorProto.DOUBLE, onnx.TensorProto.FLOAT
_LEAST, _MOST = float(np.finfo(np.float32).smallest_normal), float(np.finfo(np.float32).max)
# With the least float32 as its guard, TensorRT 8.6 still gives NaN for 0 / (0 + guard).
_TINY = 2.0**-100
# To these a constant beyond float32's range is only a bound, or a stand-in for zero or infinity.
_BOUNDING = (
    "Clip",
    "Greater",
    "GreaterOrEqual",
    "Less",
    "LessOrEqual",
    "Max",
    "Min",
    "Pad",
    "Where",
)


def _is_double(tensor: Tensor) -> bool:
    # NumPy takes None for float64.
    return tensor.dtype is not None and tensor.dtype == FLOAT64


def _computes_in_float64(graph: Graph, node: Node) -> bool:
    """A model that is fed float64 asks for it, and stays as it is."""
    if not any(map(_is_double, (*node.inputs, *node.outputs))):
        return False
    is_edge = node.is_op("Cast") and any(t is node.outputs[0] for t in graph.main.outputs)
    return not is_edge and not _is_fed_float64(graph)


def _is_fed_float64(graph: Graph) -> bool:
    return any(map(_is_double, graph.main.inputs))


def _narrow_all(graph: Graph, first: Node) -> None:
    if earlier := [why for (_, fault), why in graph.facts.refusals.items() if fault is _NARROWING]:
        raise Refusal(earlier[0])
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
    for node in nodes:
        _check_range(graph, node)
    check_sizes(graph)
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
    """What is finite stays so, and what is not zero does not become it."""
    exact = np.asarray(values)
    held = np.sign(exact) * np.where(np.abs(exact) < _LEAST, _TINY, np.abs(exact).clip(0, _MOST))
    return np.where(np.isfinite(exact), held, exact).astype(FLOAT32)


def _out_of_range(graph: Graph, node: Node) -> dict[int, float]:
    """The largest magnitude of each constant input that float32 cannot hold, by its index."""
    found = {}
    for index, tensor in enumerate(node.inputs):
        if _is_double(tensor) and (values := graph.constant(tensor)) is not None:
            largest = float(np.abs(values).max(initial=0, where=np.isfinite(values)))
            if largest and not _LEAST <= largest <= _MOST:
                found[index] = largest
    return found


def _check_range(graph: Graph, node: Node) -> None:
    for value in _out_of_range(graph, node).values():
        if value < _LEAST:
            only_guards = node.is_op(*_BOUNDING, "Add", "Sub") and not _is_magnified(graph, node)
        else:
            only_guards = node.is_op(*_BOUNDING) or value == np.finfo(FLOAT64).max
        if not only_guards:
            raise Refusal(f"float32 cannot hold the {value:g} of node '{node.name}'")


def _is_magnified(graph: Graph, guard: Node) -> bool:
    """Whether the size of a tiny result matters, as to a logarithm. To a division it does not."""
    pending, seen = [guard], set()
    while pending:
        for tensor in filter(_is_double, pending.pop().outputs):
            readers = {n for n in graph.consumers(tensor) if n not in seen}
            seen |= readers
            pending += [n for n in readers if not (n.is_op("Div") and n.input(1) is tensor)]
    return any(node.is_op("Log", "Pow") for node in seen)


def _bring_into_range(graph: Graph, node: Node) -> None:
    _check_range(graph, node)
    for index in _out_of_range(graph, node):
        values = _rounded(graph.constant(node.inputs[index]))
        node.inputs[index] = graph.add_constant(values, FLOAT64)


_NARROWING = Fault(
    None,
    EVERY,
    "float64 as float32",
    meets=_computes_in_float64,
    silent=True,
    workaround=Workaround("float32 throughout the model", _narrow_all),
    advice="Export the model in float32.",
    evidence="read in 8.6 to 10.16",
)
FAULTS = (
    _NARROWING,
    Fault(
        None,
        EVERY,
        "a constant beyond float32's range, in a model that is fed float64",
        meets=lambda graph, node: _is_fed_float64(graph) and _out_of_range(graph, node),
        silent=True,
        workaround=Workaround("the nearest within it, if it is only a bound", _bring_into_range),
        advice="Export the model in float32.",
        evidence="read in 8.6 to 10.16",
    ),
)
