"""Converts a model to half precision for a strongly typed TensorRT, sparing what would go wrong."""

from __future__ import annotations

from collections.abc import Collection, Iterator

import ml_dtypes
import numpy as np

from onnx_patch.errors import ModelError, OptionError
from onnx_patch.graph.editing import Graph
from onnx_patch.graph.inference import folding
from onnx_patch.graph.ir import BFLOAT16, FLOAT16, FLOAT32, DType, Node, Tensor
from onnx_patch.graph.protos import matching
from onnx_patch.passes.exactness import guard_nodes, whole_number_nodes
from onnx_patch.passes.positions import find_position_nodes, inputs_in_role, upstream_arithmetic
from onnx_patch.passes.retyping import ANY_TYPE, data_edges, retype
from onnx_patch.plugin.spec import Role
from onnx_patch.report import Entry, changed
from onnx_patch.target import Target
from onnx_patch.tensorrt.sixteen_bits import NO_BFLOAT16

_PRECISIONS = {"fp16": FLOAT16, "bf16": BFLOAT16}
# These overflow, or lose small terms, in half precision.
_DELICATE = frozenset(
    {
        *("CumSum", "Exp", "Log", "Pow", "Reciprocal", "Sqrt", "ReduceL1", "ReduceL2"),
        *("ReduceLogSum", "ReduceLogSumExp", "ReduceMean", "ReduceProd", "ReduceSum"),
        *("ReduceSumSquare", "QuantizeLinear", "DequantizeLinear", "Multinomial", "RoiAlign"),
        *("NonMaxSuppression", "MaxRoiPool", "EyeLike", "BitCast"),
        *("GlobalLpPool", "LpNormalization", "LpPool", "OneHot", "Range"),
        *("Mean", "MeanVarianceNormalization", "Mod"),
    }
)
# Their results may be far beyond half precision's range until a Div brings them back.
_UNBOUNDED = ("CumSum", "Exp", "ReduceL1", "ReduceProd", "ReduceSum", "ReduceSumSquare")
# What stands between such a result and its Div: a change of shape, a guard against zero, a root.
_BEFORE_DIVISION = (
    *("Expand", "Identity", "Reshape", "Squeeze", "Unsqueeze"),
    *("Add", "Clip", "Max", "Sqrt"),
)
# What stands between a mask's huge constant and its Softmax.
_BEFORE_SOFTMAX = (*_BEFORE_DIVISION, "Cast", "Div", "Mul", "Slice", "Sub", "Where")


def convert(graph: Graph, target: Target) -> Iterator[Entry]:
    precision, kept = target.options.precision, kept_in_fp32(graph, target)
    for pattern in target.options.fp32:
        if not matching(pattern, graph.own_nodes.union(node.name for node in graph.nodes())):
            raise OptionError(f"--fp32 names {pattern!r}, but the model computes no such node.")
    if kept:
        yield changed(kept[0], f"{len(kept)} node(s) stay in fp32, as asked")
    if precision != "fp32" and not target.is_weakly_typed:
        if narrowed := narrow(graph, precision, kept):
            yield changed(narrowed[0], f"{len(narrowed)} node(s) compute in {precision}")
    elif kept:
        retype(graph, dict.fromkeys(kept, FLOAT32))


def kept_in_fp32(graph: Graph, target: Target) -> list[Node]:
    """The nodes that `--fp32` names, and those that now do their work."""
    nodes = graph.nodes() if target.options.fp32 else []
    names = graph.own_nodes.union(node.name for node in nodes)
    named = {name for pattern in target.options.fp32 for name in matching(pattern, names)}
    return [node for node in nodes if node.name in named or not named.isdisjoint(node.origins)]


def pinned_tensors(graph: Graph, target: Target) -> frozenset[str]:
    """The tensors that a weakly typed TensorRT must compute in float32."""
    if not target.is_weakly_typed:
        return frozenset()
    pinned = {tensor.name for node in kept_in_fp32(graph, target) for tensor in node.outputs}
    if target.options.precision == "fp32":
        # The flag that a model's own 16-bit part needs must not spread to the rest.
        tensors = (tensor for node in graph.nodes() for tensor in (*node.inputs, *node.outputs))
        return frozenset(pinned.union(t.name for t in tensors if t.dtype == FLOAT32))
    exact = _exact_nodes(graph, _PRECISIONS.get(target.options.precision, FLOAT16))
    return frozenset(pinned.union(tensor.name for node in exact for tensor in node.outputs))


def _exact_nodes(graph: Graph, half: DType) -> set[Node]:
    """These compute in float32 on every TensorRT."""
    return find_position_nodes(graph) | whole_number_nodes(graph, half) | guard_nodes(graph, half)


def narrow(graph: Graph, precision: str, kept: Collection[Node] = ()) -> list[Node]:
    """Compute in "fp16" or "bf16", but for the nodes that are `kept` or need float32."""
    if precision not in _PRECISIONS:
        raise ModelError(f"precision must be fp16 or bf16, not {precision!r}")
    half = _PRECISIONS[precision]
    types: dict[Node, DType] = dict.fromkeys([*_exact_nodes(graph, half), *kept], FLOAT32)
    spared = _delicate_divisions(graph, half) | _masked_softmaxes(graph, half)
    # TensorRT-RTX cannot build a Scan with Casts in it.
    spared.update(
        n for scan in graph.nodes() if scan.is_op("Scan") for b in scan.bodies for n in b.nodes
    )
    for node in graph.nodes():
        if node not in types and node not in spared and _may_narrow(graph, node, half):
            types[node] = half
    retype(graph, types)
    return [node for node, dtype in types.items() if dtype == half]


def widen_positions(graph: Graph) -> None:
    """In a half-precision model, compute the plugins' grids in float32 from where they start."""
    plugins = (node for node in graph.nodes() if node.is_plugin)
    grids = [grid for node in plugins for grid in inputs_in_role(graph, node, Role.POSITION)]
    nodes = upstream_arithmetic(graph, grids)
    if any(tensor.dtype in (FLOAT16, BFLOAT16) for node in nodes for tensor in node.outputs):
        retype(graph, dict.fromkeys(nodes, FLOAT32))
        for node in graph.nodes():
            if node in nodes and not node.domain:
                folding.evaluate(graph, node, fold=True)


def _may_narrow(graph: Graph, node: Node, half: DType) -> bool:
    if node.op in _DELICATE or node.op in ANY_TYPE or node.op.startswith("Random"):
        return False
    if _is_square(node) or _has_tiny_divisor(graph, node, half):
        return False
    # The parser adds it to the variance in the node's type.
    if node.op == "BatchNormalization" and not np.all(half.type(node.attrs.get("epsilon", 1e-5))):
        return False
    # It writes into its input, which must be one of the model's.
    if node.op == "TensorScatter":
        return False
    if node.op == "CastLike" and node.outputs[0].dtype != FLOAT32:
        return False
    if half == BFLOAT16 and node.op in NO_BFLOAT16:
        return False
    inputs = [node.inputs[index] for index in data_edges(graph, node)[0]]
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


def _is_square(node: Node) -> bool:
    """tf2onnx writes Pow(x, 2) so."""
    return node.is_op("Mul") and len(node.inputs) == 2 and node.inputs[0] is node.inputs[1]


def _has_tiny_divisor(graph: Graph, node: Node, half: DType) -> bool:
    """A small element among large ones may vanish from a weight, but not from a divisor."""
    values = graph.constant(node.input(1)) if node.is_op("Div") else None
    if values is None or values.dtype != FLOAT32:
        return False
    least = float(ml_dtypes.finfo(half).smallest_normal)  # type: ignore[no-untyped-call]
    return bool((np.abs(values[values != 0]) < least).any())


def _masked_softmaxes(graph: Graph, half: DType) -> set[Node]:
    """Each Softmax that a huge constant reaches, and its way there: a row of infinities is NaN."""
    nodes = graph.nodes()
    limit = float(ml_dtypes.finfo(half).max)  # type: ignore[no-untyped-call]
    huge: set[Node] = set()
    for node in nodes:
        if node.is_op(*_BEFORE_SOFTMAX) and any(
            graph.producer(tensor) in huge or _largest(graph, tensor) > limit
            for tensor in node.inputs
        ):
            huge.add(node)
    found: set[Node] = set()
    for node in reversed(nodes):
        if node in found or node.is_op("Softmax", "LogSoftmax"):
            sources = [n for n in map(graph.producer, node.inputs) if n and n in huge]
            found.update([node, *sources] if sources else ())
    return found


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


def _largest(graph: Graph, tensor: Tensor) -> float:
    """The largest finite magnitude in a float32 constant, and 0 for any other tensor."""
    values = graph.constant(tensor) if tensor.dtype == FLOAT32 else None
    return 0 if values is None else float(np.abs(values).max(initial=0, where=np.isfinite(values)))


def _fits(graph: Graph, tensor: Tensor, half: DType) -> bool:
    largest = _largest(graph, tensor)
    limits = ml_dtypes.finfo(half)  # type: ignore[no-untyped-call]
    return largest == 0 or float(limits.smallest_normal) <= largest <= float(limits.max)
