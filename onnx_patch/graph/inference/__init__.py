"""Types, symbolic shapes and constant values, found in one pass over the nodes.

Only the shapes of the model's inputs are trusted. Those declared for inner tensors are often
stale, so they fill in only what cannot be inferred.
"""

from __future__ import annotations

import onnx

from onnx_patch.errors import ModelError
from onnx_patch.graph.dims import Dim, Shape, named, opaque
from onnx_patch.graph.editing import Graph
from onnx_patch.graph.inference import folding, schemas, shapes
from onnx_patch.graph.ir import Node, Tensor, numpy_type
from onnx_patch.graph.profile import NAMELESS_AXES
from onnx_patch.limits import MAX_RANK


def infer_graph(graph: Graph, *, fold: bool) -> None:
    for tensor in graph.main.inputs:
        _adopt(graph, tensor, graph.declared_inputs[tensor.name].type, trust_extents=True)
        _check_rank(tensor)
        if tensor.name in graph.profile:
            for dim, usual in zip(tensor.shape, graph.profile[tensor.name][1], strict=True):
                if not isinstance(dim, int):
                    graph.usual.bind(dim, usual)
    nodes = graph.nodes()
    for body in (body for node in nodes for body in node.bodies):
        for tensor in body.inputs:
            # A loop's variables may change shape from one trip to the next.
            _adopt_declared(graph, tensor, trust_extents=False)
    for node in nodes:
        if not (fold and node.is_op("If") and _inline_known_branch(graph, node)):
            infer_node(graph, node, fold=fold)


def _inline_known_branch(graph: Graph, node: Node) -> bool:
    """Exporters leave an If on sizes that turn out to be fixed, which would hide what it gives."""
    condition, outputs = graph.constant(node.input(0)), list(node.outputs)
    if condition is None or condition.size != 1:
        return False
    taken = node.attrs.get("then_branch" if condition.any() else "else_branch")
    if not any(taken is body for body in node.bodies) or len(taken.outputs) != len(outputs):
        return False
    if taken.inputs or any(t.dtype is None or not t.name for t in taken.outputs):
        return False
    moved, taken.nodes = [inner for inner in taken.nodes if not inner.removed], []
    for inner in moved:
        inner.scope = node.scope
    node.scope.nodes.extend(moved)
    graph.work_at(node)
    pairs = zip(taken.outputs, outputs, strict=True)
    moved += [graph.add_node("Identity", [inner], [outer], {}) for inner, outer in pairs]
    # The branch's results could not be folded while they were its outputs.
    for inner in moved:
        infer_node(graph, inner)
    return True


def infer_node(graph: Graph, node: Node, *, fold: bool = True) -> None:
    """Describe the node's outputs. With `fold`, constant ones take the node's place."""
    understood = graph.infer_own(graph, node) or schemas.infer(graph, node)
    if not node.domain:
        shapes.refine(graph, node)
    for tensor in node.outputs:
        if tensor.dtype is None or tensor.shape is None:
            _adopt_declared(graph, tensor, trust_extents=not understood)
        _check_rank(tensor)
    if not node.domain and not node.bodies:
        folding.evaluate(graph, node, fold=fold)


def _check_rank(tensor: Tensor) -> None:
    if tensor.shape is not None and len(tensor.shape) > MAX_RANK:
        raise ModelError(
            f"tensor '{tensor.name}' has {len(tensor.shape)} dimensions; the limit is {MAX_RANK}"
        )


def _adopt_declared(graph: Graph, tensor: Tensor, *, trust_extents: bool) -> None:
    if declared := graph.facts.declared.get(tensor.name):
        _adopt(graph, tensor, declared.type, trust_extents=trust_extents)


def _adopt(graph: Graph, tensor: Tensor, proto: onnx.TypeProto, *, trust_extents: bool) -> None:
    if not proto.HasField("tensor_type"):
        if proto.WhichOneof("value"):
            graph.facts.containers.setdefault(tensor.name, proto)
        return
    if tensor.dtype is None:
        tensor.dtype = numpy_type(proto.tensor_type.elem_type)
    if tensor.shape is None and proto.tensor_type.HasField("shape"):
        tensor.shape = _declared_shape(tensor, proto.tensor_type.shape, trust_extents)


def _declared_shape(tensor: Tensor, shape: onnx.TensorShapeProto, trust_extents: bool) -> Shape:
    dims: list[Dim] = []
    for axis, dim in enumerate(shape.dim):
        if trust_extents and dim.HasField("dim_value") and dim.dim_value >= 0:
            dims.append(dim.dim_value)
        elif trust_extents and dim.dim_param not in NAMELESS_AXES:
            dims.append(named(dim.dim_param))
        else:
            dims.append(opaque(tensor.name, axis))
    return tuple(dims)
