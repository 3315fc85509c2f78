"""Layers that an image puts its channels last for, as in ConvNeXt, with the channels left first.

Linear layers become 1x1 convolutions. This runs before the plugins are matched, which then find a
layer norm between two Transposes of its own, right after the convolution that led here.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator

import numpy as np

from onnx_patch.graph.dims import product
from onnx_patch.graph.editing import Graph
from onnx_patch.graph.expressions import Expression
from onnx_patch.graph.ir import ELEMENTWISE, Node, Tensor
from onnx_patch.matching.constants import constant_value
from onnx_patch.matching.linear import find_linear, transforms_coordinates
from onnx_patch.matching.validity import is_well_formed
from onnx_patch.matching.walking import (
    nodes_between,
    permutation,
    readers,
    reduced_axes,
    written_by,
)
from onnx_patch.ops.group_norm.channels import LEAST_ELEMENTS
from onnx_patch.passes.optimise import rows
from onnx_patch.passes.optimise.choosing import roots
from onnx_patch.report import Entry, changed
from onnx_patch.target import Target

_LAST, _FIRST = (0, 2, 3, 1), (0, 3, 1, 2)
_POINTWISE = (*ELEMENTWISE, "Gelu", "Pow", "Sqrt")


def convolve(graph: Graph, target: Target) -> Iterator[Entry]:
    transposes, allowed = roots(graph, target, "Transpose")
    for start in reversed(transposes):
        image = start.inputs[0]
        if permutation(start) != _LAST or not written_by(graph, image, "Conv") or not image.shape:
            continue
        elements = graph.usual(product(image.shape))
        if target.options.plugins == "auto" and elements is not None and elements < LEAST_ELEMENTS:
            continue
        layers = _layers(graph, start, allowed)
        products = [node for node in layers if node.is_op("MatMul")]
        reason = "it runs as a convolution, in the layout of the convolutions around it"
        yield from [changed(node, reason, for_speed=True) for node in products]
        if products:
            _write(graph, start, layers)


def _layers(graph: Graph, start: Node, allowed: Collection[Node]) -> list[Node]:
    """In order, all the nodes up to the Transposes back, if each acts on single pixels."""
    found, inside = [start], {start.outputs[0].name}
    waiting: set[Node] = set()
    for node in found:
        if node is not start and node.op == "Transpose":
            continue
        if node not in allowed or graph.is_output(node.outputs[0]):
            return []
        inside.add(node.outputs[0].name)
        for reader in readers(graph, node.outputs[0]):
            waiting.add(reader)
            if all(t.name in inside or graph.is_fixed(t) or not t.name for t in reader.inputs):
                if reader not in allowed or not _acts_on_pixels(graph, reader):
                    return []
                waiting.remove(reader)
                found.append(reader)
    return [] if waiting else found[1:]


def _acts_on_pixels(graph: Graph, node: Node) -> bool:
    if not is_well_formed(graph, node) or len(node.outputs) != 1:
        return False
    if len(node.outputs[0].shape or ()) != 4:
        return False
    if node.is_op(*_POINTWISE):
        return all(constant_value(graph, t) is not None for t in node.inputs if graph.is_fixed(t))
    if graph.is_fixed(node.inputs[0]) or not all(map(graph.is_fixed, node.inputs[1:])):
        return False
    if node.op == "MatMul":
        return bool(find_linear(graph, node.outputs[0])) and not transforms_coordinates(node)
    if node.op == "ReduceMean":
        return reduced_axes(graph, node) == [3]
    return node.op == "LayerNormalization" or (node.op, permutation(node)) == ("Transpose", _FIRST)


def _write(graph: Graph, start: Node, layers: list[Node]) -> None:
    images = {start.outputs[0].name: Expression(graph, start.inputs[0])}

    def operand(tensor: Tensor) -> Expression:
        if tensor.name in images:
            return images[tensor.name]
        values = np.array(constant_value(graph, tensor), ndmin=4).transpose(_FIRST)
        return Expression(graph, graph.add_constant(np.ascontiguousarray(values)))

    def result(node: Node) -> Expression:
        linear = find_linear(graph, node.outputs[0])
        if linear and linear.x.name in images:
            graph.work_at(node, *nodes_between(graph, [linear.x], linear.output))
            return rows.convolve(images[linear.x.name], linear.weight, linear.bias)
        x = operand(node.inputs[0])
        if node.op == "LayerNormalization":
            inputs = [x.transpose(*_LAST).tensor, *node.inputs[1:]]
            return Expression(graph, graph.add(node.op, inputs, **node.attrs)).transpose(*_FIRST)
        if node.op == "ReduceMean":
            return x.op(node.op, x.ints([1])) if node.input(1) else x.op(node.op, axes=[1])
        return x.op(node.op, *map(operand, node.inputs[1:]), **node.attrs)

    ends = [node for node in layers if node.op == "Transpose"]
    for node in (node for node in layers if node not in ends):
        graph.work_at(node)
        images[node.outputs[0].name] = result(node)
    for node in ends:
        name, y = node.inputs[0].name, node.outputs[0]
        graph.work_at(node)
        graph.redefine(y, images[name].tensor)
        images[name] = Expression(graph, y)
    graph.remove_unused(filter(None, (graph.producer(each.tensor) for each in images.values())))
