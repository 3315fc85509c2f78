"""Steps through a graph, for the recognisers."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence

import numpy as np

from onnx_patch.graph.dims import Dim, is_static
from onnx_patch.graph.editing import Graph
from onnx_patch.graph.ir import FLOAT32, RESHAPES, Array, Node, Tensor
from onnx_patch.matching.constants import constant_value
from onnx_patch.matching.validity import is_well_formed
from onnx_patch.plugin.spellings import as_plugin


def written_by(graph: Graph, tensor: Tensor, *op_types: str) -> Node | None:
    node = graph.producer(tensor)
    return node if node and node.is_op(*op_types) and is_well_formed(graph, node) else None


def readers(graph: Graph, tensor: Tensor) -> list[Node]:
    """The nodes that read its values, and not only its shape."""
    return [node for node in graph.consumers(tensor) if not node.is_op("Shape")]


def only_read_by(graph: Graph, tensor: Tensor, nodes: Collection[Node]) -> bool:
    return not graph.is_output(tensor) and all(node in nodes for node in readers(graph, tensor))


def sole_reader(graph: Graph, tensor: Tensor) -> Node | None:
    nodes = readers(graph, tensor)
    return nodes[0] if len(nodes) == 1 and not graph.is_output(tensor) else None


def views(graph: Graph, tensor: Tensor) -> list[Tensor]:
    """`tensor`, then each earlier one that holds the same elements in the same order."""
    chain = [tensor]
    while node := written_by(graph, chain[-1], *RESHAPES):
        chain.append(node.inputs[0])
    return chain


def either_order(node: Node) -> Iterator[tuple[Tensor, Tensor]]:
    if len(node.inputs) == 2:
        first, second = node.inputs
        yield first, second
        yield second, first


def scalar(graph: Graph, tensor: Tensor | None) -> float | None:
    """The value of a constant with one element."""
    if tensor is None or not is_static(tensor.shape) or any(dim != 1 for dim in tensor.shape):
        return None
    values = constant_value(graph, tensor)
    is_number = values is not None and values.dtype.kind not in "OSUc"
    return float(np.asarray(values, np.float64).item()) if is_number else None


def along_axis(graph: Graph, tensor: Tensor, like: Tensor, axis: int) -> Array | None:
    """In float32, the values of a constant that varies along no other axis of `like`."""
    if tensor.dtype != like.dtype or tensor.shape is None or like.shape is None:
        return None
    shape = [1] * (len(like.shape) - len(tensor.shape)) + list(tensor.shape)
    fits = len(shape) == len(like.shape) and shape.pop(axis) in (1, like.shape[axis])
    values = constant_value(graph, tensor) if fits and all(dim == 1 for dim in shape) else None
    return None if values is None else values.astype(FLOAT32).ravel()


def reduced_axes(graph: Graph, node: Node) -> list[int]:
    """The axes that a reduction names, in order. Empty if it names none, or they are not known."""
    axes, rank = (
        node.attrs.get("axes", graph.integers(node.input(1))),
        len(node.inputs[0].shape or ()),
    )
    is_valid = isinstance(axes, Sequence) and all(axis in range(-rank, rank) for axis in axes)
    return sorted(axis % rank for axis in axes) if is_valid else []


def has_shape(tensor: Tensor, shape: Sequence[Dim]) -> bool:
    return tensor.shape is not None and tuple(tensor.shape) == tuple(shape)


def permutation(node: Node) -> tuple[int, ...] | None:
    """A Transpose's order of axes."""
    if "perm" in node.attrs:
        return tuple(node.attrs["perm"])
    shape = node.inputs[0].shape
    return None if shape is None else tuple(reversed(range(len(shape))))


def zero_padding(graph: Graph, node: Node) -> list[tuple[int, int]] | None:
    """The zeros that a Pad adds before and after each axis, if that is all it does."""
    shape = node.inputs[0].shape
    plugin = as_plugin(graph, node) if node.is_op("Pad") else None
    if shape is None or plugin is None or plugin.optional:
        return None
    if plugin.attributes.get("mode", "constant") != "constant" or plugin.attributes.get("value"):
        return None
    axes, pads = plugin.attributes["axes"], plugin.attributes["pads"]
    sides = {axis: (pads[i], pads[len(axes) + i]) for i, axis in enumerate(axes)}
    return [sides.get(axis, (0, 0)) for axis in range(len(shape))] if min(pads) >= 0 else None


def nodes_between(graph: Graph, inputs: Sequence[Tensor], output: Tensor) -> list[Node]:
    """The nodes that compute `output` from `inputs`, the one that writes it last."""
    seen = {tensor.name for tensor in inputs}
    nodes: dict[Node, None] = {}
    pending = [output]
    while pending:
        tensor = pending.pop()
        node = graph.producer(tensor)
        if node and tensor.name not in seen and not graph.is_shape_derived(tensor):
            seen.add(tensor.name)
            nodes[node] = None
            pending.extend(node.inputs)
    return list(reversed(nodes))


def read_by(node: Node) -> list[Tensor]:
    """Its inputs, and what its subgraphs take from outside."""
    inner = [each for body in node.bodies for each in body.nodes if not each.removed]
    own = {tensor.name for each in inner for tensor in each.outputs}
    own.update(tensor.name for body in node.bodies for tensor in body.inputs)
    passed = (tensor for body in node.bodies for tensor in body.outputs)
    found = (*node.inputs, *passed, *(tensor for each in inner for tensor in read_by(each)))
    return [tensor for tensor in found if tensor.name and tensor.name not in own]


def scaling(graph: Graph, node: Node) -> tuple[Tensor, float] | None:
    """The operand of a multiplication or division by a constant number, and the factor."""
    if node.is_op("Mul", "Div") and (value := scalar(graph, node.inputs[1])):
        return node.inputs[0], value if node.op == "Mul" else 1 / value
    if node.is_op("Mul") and (value := scalar(graph, node.inputs[0])):
        return node.inputs[1], value
    return None
