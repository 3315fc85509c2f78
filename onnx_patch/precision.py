"""Converts a model to half precision for strongly typed hosts, sparing what would go wrong."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import ml_dtypes
import numpy as np
import onnx

from onnx_patch.errors import ModelError
from onnx_patch.exporting import export_model
from onnx_patch.graph import Graph
from onnx_patch.importing import import_model
from onnx_patch.inference import folding
from onnx_patch.inference.schemas import find_schema
from onnx_patch.ir import BFLOAT16, DATA_TYPES, FLOAT16, FLOAT32, DType, Node, Tensor, element_type
from onnx_patch.plugin import read_plugin
from onnx_patch.positions import find_position_nodes, sampling_grids, upstream_arithmetic

_PRECISIONS = {"fp16": FLOAT16, "bf16": BFLOAT16}
# These overflow, or lose small terms, in half precision.
_DELICATE = frozenset(
    {
        *("CumSum", "Exp", "Log", "Pow", "Reciprocal", "Sqrt", "ReduceL1", "ReduceL2"),
        *("ReduceLogSum", "ReduceLogSumExp", "ReduceMean", "ReduceProd", "ReduceSum"),
        *("ReduceSumSquare", "QuantizeLinear", "DequantizeLinear", "Multinomial", "RoiAlign"),
        *("NonMaxSuppression", "MaxRoiPool", "EyeLike", "BitCast"),
        *("GlobalLpPool", "LpNormalization", "LpPool"),
    }
)
# Their results may be far beyond half precision's range until a Div brings them back.
_UNBOUNDED = ("CumSum", "Exp", "ReduceL1", "ReduceProd", "ReduceSum", "ReduceSumSquare")
# What stands between such a result and its Div: a change of shape, or a guard against zero.
_BEFORE_DIVISION = ("Add", "Clip", "Expand", "Identity", "Max", "Reshape", "Squeeze", "Unsqueeze")
# TensorRT-RTX refuses to build these in bfloat16.
_NO_BFLOAT16 = ("ConvTranspose", "HardSwish")
_ANY_TYPE = ("Shape", "Size", "Cast")
_PLUGIN_DATA = ("addend", "value", "bias", "mask")


def convert_precision(model: onnx.ModelProto, precision: str) -> onnx.ModelProto:
    """A copy of `model` that computes in "fp16" or "bf16". Its inputs and outputs keep their types.

    Sampling positions, shape arithmetic, reductions, powers, quantised layers, unknown operators
    and nodes with a constant that does not fit stay float32, as does a division of or by a sum,
    a count or a guard against zero.
    """
    if precision not in _PRECISIONS:
        raise ModelError(f"precision must be fp16 or bf16, not {precision!r}")
    graph, half = import_model(model), _PRECISIONS[precision]
    types: dict[Node, DType] = dict.fromkeys(find_position_nodes(graph), FLOAT32)
    divisions = _delicate_divisions(graph, half)
    for node in graph.nodes():
        if node not in types and node not in divisions and _may_narrow(graph, node, half):
            types[node] = half
    _Retyper(graph).run(types)
    return export_model(graph)


def widen_positions(graph: Graph) -> None:
    """In a half-precision model, compute the plugins' grids in float32 from where they start."""
    grids = sampling_grids(node for node in graph.nodes() if node.is_plugin)
    nodes = upstream_arithmetic(graph, grids)
    if any(tensor.dtype in (FLOAT16, BFLOAT16) for node in nodes for tensor in node.outputs):
        _Retyper(graph).run(dict.fromkeys(nodes, FLOAT32))
        for node in graph.nodes():
            if node in nodes and not node.domain:
                folding.evaluate(graph, node, fold=True)


def _may_narrow(graph: Graph, node: Node, half: DType) -> bool:
    if node.op in _DELICATE or node.op in _ANY_TYPE or node.op.startswith("Random"):
        return False
    if node.op == "CastLike" and node.outputs[0].dtype != FLOAT32:
        return False
    if half == BFLOAT16 and node.op in _NO_BFLOAT16:
        return False
    inputs = [node.inputs[index] for index in _data_edges(graph, node)[0]]
    if not inputs or any(tensor.dtype != FLOAT32 for tensor in inputs):
        return False
    if any(map(graph.is_shape_derived, node.outputs)):
        return False
    sources = [graph.producer(tensor) for tensor in inputs if not graph.is_constant(tensor)]
    # A Cast after DequantizeLinear would hide the quantised layer from TensorRT.
    if any(source and source.op == "DequantizeLinear" for source in sources):
        return False
    # Such as the epsilon between a variance and its root.
    if all(source and source.op in _DELICATE for source in sources) and any(
        reader.op in _DELICATE for tensor in node.outputs for reader in graph.consumers(tensor)
    ):
        return False
    return all(_fits(graph, tensor, half) for tensor in inputs)


def _delicate_divisions(graph: Graph, half: DType) -> set[Node]:
    """Each Div with an operand that half precision may make infinite or zero, and its way there."""
    nodes = graph.nodes()
    # For each node whose result may not fit, the node that it has this from, if any.
    causes: dict[Node, Node | None] = {}
    for node in nodes:
        passes_on = node.is_op(*_BEFORE_DIVISION)
        reals = [tensor for tensor in node.inputs if tensor.dtype == FLOAT32]
        varying = [tensor for tensor in reals if not graph.is_constant(tensor)]
        is_count = node.is_op("Cast", "Mul") and all(map(graph.is_shape_derived, node.outputs))
        if node.is_op(*_UNBOUNDED) or is_count:
            causes[node] = None
        elif passes_on and len(varying) == 1 and graph.producer(varying[0]) in causes:
            causes[node] = graph.producer(varying[0])
        elif passes_on and not all(_fits(graph, tensor, half) for tensor in reals):
            causes[node] = None
    found: set[Node] = set()
    for division in (node for node in nodes if node.is_op("Div")):
        for source in map(graph.producer, division.inputs):
            if source in causes:
                found.add(division)
            while source is not None and source in causes and source not in found:
                found.add(source)
                source = causes[source]
    return found


def _fits(graph: Graph, tensor: Tensor, half: DType) -> bool:
    values = graph.constant(tensor)
    if values is None:
        return True
    largest = np.abs(values).max(initial=0, where=np.isfinite(values))
    limits = ml_dtypes.finfo(half)  # type: ignore[no-untyped-call]
    return bool(largest == 0 or float(limits.smallest_normal) <= largest <= float(limits.max))


def _data_edges(graph: Graph, node: Node) -> tuple[list[int], list[int]]:
    """The inputs and outputs, by index, whose floating-point type may change together."""
    inputs, outputs = _plugin_edges(node) if node.is_plugin else _standard_edges(graph, node)
    edges = [node.inputs[i] for i in inputs] + [node.outputs[i] for i in outputs]
    unknown = any(tensor.name and tensor.dtype is None for tensor in (*node.inputs, *node.outputs))
    if unknown or node.bodies or not all(tensor.dtype in DATA_TYPES for tensor in edges):
        return [], []
    return inputs, outputs


def _plugin_edges(node: Node) -> tuple[list[int], list[int]]:
    plugin = read_plugin(node)
    required = len(plugin.inputs)
    inputs = list(range(required))
    inputs += [required + i for i, name in enumerate(plugin.optional) if name in _PLUGIN_DATA]
    if sampling_grids([node]):
        return [index for index in inputs if index != 1], [0]
    return inputs, [] if node.op == "GraftResizeArgMax" else list(range(len(node.outputs)))


def _standard_edges(graph: Graph, node: Node) -> tuple[list[int], list[int]]:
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
    return list(inputs), [index for index, name in outputs.items() if name in inputs.values()]


class _Retyper:
    """Gives each node the type it is assigned, with a Cast wherever two types meet."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.original: dict[str, DType] = {}
        self.copies: dict[tuple[str, DType, int], Tensor] = {}

    def run(self, types: Mapping[Node, DType]) -> None:
        graph = self.graph
        nodes = graph.nodes()
        edges = {node: _data_edges(graph, node) for node in types}
        for node in nodes:
            graph.work_at(node)
            dtype = types.get(node)
            inputs, outputs = edges.get(node, ([], []))
            if node.is_op(*_ANY_TYPE):
                if dtype and node.op == "Cast" and node.outputs[0].dtype in DATA_TYPES:
                    node.attrs["to"] = element_type(dtype)
                    self._retype_output(node, 0, dtype)
                continue
            for index, tensor in enumerate(node.inputs):
                wanted = dtype if index in inputs else self.original.get(tensor.name)
                if wanted is not None and wanted != tensor.dtype:
                    graph.set_input(node, index, self._as_type(tensor, wanted, node))
            for index in outputs if dtype else ():
                self._retype_output(node, index, types[node])

    def _retype_output(self, node: Node, index: int, dtype: DType) -> None:
        tensor = node.outputs[index]
        if tensor.dtype == dtype:
            return
        if not self.graph.is_output(tensor):
            self.original[tensor.name], tensor.dtype = tensor.dtype, dtype
            return
        inner = node.outputs[index] = self.graph.add_variable("result")
        inner.dtype, inner.shape = dtype, tensor.shape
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
