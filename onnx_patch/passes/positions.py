"""Finds the arithmetic that makes sampling positions, which half precision cannot hold.

float16 tells whole pixels apart only up to 2048, and bfloat16 up to 256.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from onnx_patch.errors import Refusal
from onnx_patch.graph.editing import Graph
from onnx_patch.graph.ir import FLOAT32, FLOAT_TYPES, INT32, INT64, Node, Tensor
from onnx_patch.matching.linear import transforms_coordinates
from onnx_patch.plugin.form import Deferred
from onnx_patch.plugin.spec import SPECS, Role
from onnx_patch.plugin.spellings import is_third_party, normalise

# The search passes through these, and stops at anything else: a convolution, an activation or
# a normalisation belongs to the network that predicts a displacement.
_ARITHMETIC = frozenset(
    {
        *("Abs", "Add", "Ceil", "Clip", "CumSum", "Div", "Floor", "Max", "Min", "Mod", "Mul"),
        *("Neg", "Pow", "Reciprocal", "Round", "Sqrt", "Sub", "Sum", "Where", "ReduceSum"),
        *("Atan", "Cos", "Exp", "Log", "Sigmoid", "Sin", "Tan", "Tanh", "AffineGrid", "Range"),
        *("Cast", "CastLike", "Concat", "ConstantOfShape", "Expand", "Flatten", "Gather"),
        *("GatherElements", "GatherND", "Identity", "Pad", "Reshape", "Resize", "ScatterND"),
        *("Slice", "Split", "Squeeze", "Tile", "Transpose", "Unsqueeze"),
    }
)
_GEOMETRY = {
    "GridSample": slice(1, 2),
    "OneHot": slice(2),
    "Range": slice(3),
    "Resize": slice(1, 3),
    "Upsample": slice(1, 2),
}
COMPARISONS = frozenset({"Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"})


def find_position_nodes(graph: Graph) -> set[Node]:
    nodes = graph.nodes()
    indexing = [n for n in nodes if n.is_op("Cast") and _has_type(n.outputs[0], (INT32, INT64))]
    positions = [node.inputs[0] for node in indexing]
    positions += [tensor for node in nodes for tensor in geometry_inputs(graph, node)]
    found = upstream_arithmetic(graph, positions)
    found.update(node for node in nodes if _makes_index_real(graph, node))
    for boxes in (tensor for node in nodes for tensor in _position_outputs(node)):
        found.update(filter(_is_elementary, graph.consumers(boxes)))
    # What is computed from positions alone, such as interpolation weights, needs them whole.
    for node in nodes:
        if _is_elementary(node) or node.op in COMPARISONS:
            sources = [tensor for tensor in node.inputs if _is_real(tensor)]
            varying = [tensor for tensor in sources if not graph.is_shape_derived(tensor)]
            if any(graph.producer(tensor) in found for tensor in sources) and all(
                graph.producer(tensor) in found for tensor in varying
            ):
                found.add(node)
        # As a flow network's last update, which feeds no sampler and is subtracted again.
        if node.is_op("Add", "Sub") and any(
            graph.producer(tensor) in found and _holds_coordinates(tensor) for tensor in node.inputs
        ):
            found.add(node)
    return found | {node for node in nodes if node.is_op("GridSample")}


def inputs_in_role(graph: Graph, node: Node, *roles: Role) -> list[Tensor]:
    """What feeds the ports of these roles, in a plugin or a third-party node."""
    try:
        plugin = normalise(graph, node) if node.is_plugin or is_third_party(node) else None
    except Refusal:
        return []
    bound = SPECS[plugin.op].bind(plugin) if plugin else []
    inputs = [value for port, value in bound if port.role in roles]
    sources = [value.source if isinstance(value, Deferred) else value for value in inputs]
    return [tensor for tensor in sources if tensor is not None]


def geometry_inputs(graph: Graph, node: Node) -> Sequence[Tensor]:
    """The grids, scales, regions, bounds and indices that a node may take as real numbers."""
    if node.is_op(*_GEOMETRY):
        return list(node.inputs)[_GEOMETRY[node.op]]
    return inputs_in_role(graph, node, Role.POSITION, Role.FLOAT32)


def _position_outputs(node: Node) -> list[Tensor]:
    ports = SPECS[node.op].outputs if node.is_plugin else ()
    return [t for t, port in zip(node.outputs, ports, strict=False) if port.role is Role.POSITION]


def _makes_index_real(graph: Graph, node: Node) -> bool:
    """As a detector does, to turn the index of a peak into a row and a column."""
    return (
        node.is_op("Cast")
        and any(_has_type(t, (INT32, INT64)) and not graph.is_shape_derived(t) for t in node.inputs)
        and _has_type(node.outputs[0], (FLOAT32,))
    )


def upstream_arithmetic(graph: Graph, positions: Sequence[Tensor]) -> set[Node]:
    found: set[Node] = set()
    pending = list(positions)
    while pending:
        tensor = pending.pop()
        node = graph.producer(tensor)
        if node is not None and node not in found and _is_real(tensor) and _is_arithmetic(node):
            found.add(node)
            pending.extend(node.inputs[:1] if node.op == "CastLike" else node.inputs)
    return found


def _holds_coordinates(tensor: Tensor) -> bool:
    shape = list(tensor.shape or ())
    return len(shape) > 2 and not {shape[1], shape[-1]}.isdisjoint((2, 3))


def _has_type(tensor: Tensor, types: Iterable[object]) -> bool:
    return tensor.dtype is not None and tensor.dtype in types


def _is_real(tensor: Tensor) -> bool:
    """Whether the tensor may hold floating-point values. A carrier holds none."""
    if not tensor.name or (tensor.shape and tensor.shape[0] == 0):
        return False
    return tensor.dtype is None or tensor.dtype in FLOAT_TYPES


def _is_arithmetic(node: Node) -> bool:
    if node.op in ("MatMul", "Gemm", "Einsum"):
        return transforms_coordinates(node)
    return _is_elementary(node)


def _is_elementary(node: Node) -> bool:
    return SPECS[node.op].keeps_meaning if node.is_plugin else node.op in _ARITHMETIC
