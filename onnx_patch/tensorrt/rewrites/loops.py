"""A Loop that TensorRT refuses is unrolled, if its number of trips is known."""

from __future__ import annotations

import numpy as np
import onnx_graphsurgeon as gs

from onnx_patch.errors import ModelError, Refusal
from onnx_patch.fault import Fault, Workaround
from onnx_patch.graph.dims import opaque
from onnx_patch.graph.editing import Graph
from onnx_patch.graph.expressions import Expression, concat
from onnx_patch.graph.importing import infer_in_order
from onnx_patch.graph.ir import Node, Scope, Tensor
from onnx_patch.plugin.checks import INT32_MAX
from onnx_patch.releases import EVERY
from onnx_patch.tensorrt.rewrites.writing import known_integer, require_opset
from onnx_patch.tensorrt.shape_inputs import deciding_a_shape

CUT_BEFORE = "Cut the model before it with --outputs, and do the rest outside the engine."
MOST_TRIPS = 1024
_MOST_NODES = 50_000


def source_of(graph: Graph, tensor: Tensor) -> Tensor:
    while (node := graph.producer(tensor)) and node.is_op("Identity") and node.inputs:
        tensor = node.inputs[0]
    return tensor


def runs_every_trip(graph: Graph, loop: Node) -> bool:
    """Whether it has a number of trips, and no condition can end it sooner."""

    def is_true(tensor: Tensor) -> bool:
        return graph.integers(source_of(graph, tensor)) == (True,)

    counts = [(len(body.inputs), len(body.outputs) - 1) for body in loop.bodies]
    if (
        counts != [(len(loop.inputs), len(loop.outputs))]
        or len(loop.inputs) > len(loop.outputs) + 2
    ):
        raise ModelError("its body does not have its inputs and outputs")
    (body,) = loop.bodies
    goes_on = is_true(body.outputs[0]) or source_of(graph, body.outputs[0]) is body.inputs[1]
    return bool(loop.input(0)) and goes_on and (not loop.input(1) or is_true(loop.inputs[1]))


def _inner_nodes(body: Scope) -> list[Node]:
    own = [node for node in body.nodes if not node.removed]
    return own + [each for node in own for inner in node.bodies for each in _inner_nodes(inner)]


def _needs_unrolling(graph: Graph, loop: Node) -> bool:
    return len(loop.bodies) == 1 and (
        any("Sequence" in node.op for node in _inner_nodes(loop.bodies[0]))
        or any(tensor.name in deciding_a_shape(graph) for tensor in loop.bodies[0].inputs[:1])
    )


def _trips(graph: Graph, loop: Node) -> int:
    if not runs_every_trip(graph, loop):
        raise Refusal("a condition may end it")
    if (trips := known_integer(graph, loop.inputs[0])) is None:
        raise Refusal("its number of trips is not fixed")
    size = len(_inner_nodes(loop.bodies[0]))
    if not 1 <= trips <= min(MOST_TRIPS, _MOST_NODES // max(size, 1)):
        raise Refusal(f"{trips} trips of {size} nodes are not unrolled")
    return trips


def _unroll(graph: Graph, loop: Node) -> None:
    require_opset(graph)
    trips, (body,) = _trips(graph, loop), loop.bodies
    # This puts the nodes that other rewrites have added to the body in order.
    graph.nodes()
    first, states, scanned = len(loop.scope.nodes), list(loop.inputs)[2:], []
    for trip in range(trips):
        given = [
            graph.add_constant(np.reshape(value, [1] * len(tensor.shape or ())))
            for tensor, value in zip(body.inputs, (np.int64(trip), np.True_), strict=False)
        ]
        copies = {t.name: value for t, value in zip(body.inputs, given + states, strict=True)}
        _, *results = _copy(graph, body, loop.scope, copies)
        states, scans = results[: len(states)], results[len(states) :]
        scanned.append([Expression(graph, tensor).unsqueeze(0) for tensor in scans])
    stacks = [concat(rows, 0).tensor for rows in zip(*scanned, strict=True)]
    for tensor, value in zip(list(loop.outputs), states + stacks, strict=True):
        if tensor.name:
            graph.add_node("Identity", [value], [tensor], {})
    infer_in_order(graph, loop.scope.nodes[first:])


def _copy(graph: Graph, body: Scope, scope: Scope, copies: dict[str, Tensor]) -> list[Tensor]:
    """Repeat the body's nodes in `scope`, and return its outputs. `copies` is by original name."""

    def fresh(tensor: Tensor) -> Tensor:
        if not tensor.name:
            return gs.Variable.empty()
        copies[tensor.name] = copy = gs.Variable(graph.tensor_names.fresh(tensor.name))
        copy.dtype = tensor.dtype
        return copy

    for node in (node for node in body.nodes if not node.removed):
        attributes = dict(node.attrs)
        for key, inner in node.attrs.items():
            if isinstance(inner, gs.Graph):
                attributes[key] = twin = gs.Graph(name=inner.name)
                twin.inputs = list(map(fresh, inner.inputs))
                twin.outputs = _copy(graph, inner, twin, copies)
                graph.output_names.update(tensor.name for tensor in twin.outputs)
                for old, new in zip(inner.inputs, twin.inputs, strict=True):
                    new.shape = old.shape and tuple(
                        opaque(new.name, axis) for axis in range(len(old.shape))
                    )
        inputs = [copies.get(tensor.name, tensor) for tensor in node.inputs]
        name, outputs = graph.node_names.fresh(node.name), list(map(fresh, node.outputs))
        copy = Node(node.op, name, attributes, inputs, outputs, domain=node.domain, scope=scope)
        copy.origins = node.origins
        scope.nodes.append(copy)
    return [copies.get(tensor.name, tensor) for tensor in body.outputs]


def _scans_without_a_count(graph: Graph, loop: Node) -> bool:
    is_endless = loop.input(0) is None or (known_integer(graph, loop.inputs[0]) or 0) >= INT32_MAX
    return is_endless and any(map(graph.is_read, list(loop.outputs)[len(loop.inputs) - 2 :]))


FAULTS = (
    Fault(
        ["Loop"],
        EVERY,
        "a Loop that uses a sequence, or in which a shape depends on the number of the trip",
        meets=_needs_unrolling,
        workaround=Workaround("unrolled", _unroll, reveals_shapes=True),
        advice=CUT_BEFORE,
        evidence="seen on 8.6 and RTX",
    ),
    Fault(
        ["Loop"],
        EVERY,
        "the scan outputs of a Loop with no number of trips",
        meets=_scans_without_a_count,
        silent=True,
        advice="Export it with a number of trips.",
        evidence="read in 8.6, which makes up their length, and in 10.16, which refuses them",
    ),
)
