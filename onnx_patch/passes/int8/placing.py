"""Puts Q/DQ pairs where TensorRT fuses them with the layers, and copies little.

A pair goes on a layer's input and on its weight, on the skip input of a residual sum, and around
the nodes that only move values between such readers. Any other reader keeps the float tensor.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from onnx_patch.graph.editing import Graph
from onnx_patch.graph.ir import FLOAT32, Array, Node, Tensor
from onnx_patch.passes.int8.layers import FEWEST_CHANNELS, choose_layers, output_axis, owners
from onnx_patch.passes.opsets import raise_opset
from onnx_patch.report import Entry, changed
from onnx_patch.target import Target

LEVELS = 127

_PER_CHANNEL_OPSET = 13
MOVES = ("Concat", "MaxPool", "Resize", "Slice", "Split")
_SMALLEST_SCALE = 2.0**-20

Port = tuple[Node, int]


def place(graph: Graph, target: Target) -> Iterator[Entry]:
    ranges = target.options.ranges
    if not ranges or not (layers := choose_layers(graph, target)):
        return
    if graph.opset < _PER_CHANNEL_OPSET:
        # The conversion forgets the names of nodes that were inlined, but not those of tensors.
        results = {layer.outputs[0].name for layer in layers}
        graph.legacy_half_pixel = target.options.legacy_half_pixel
        raise_opset(graph, _PER_CHANNEL_OPSET)
        layers = [n for n in graph.main.nodes if n.outputs and n.outputs[0].name in results]
    layers = [layer for layer in layers if layer.inputs[0].name in ranges]
    ports, groups = find_ports(graph, layers)
    pairs: dict[str, Tensor] = {}
    for node, index in ports:
        tensor = node.inputs[index]
        if tensor.name not in pairs:
            graph.work_at(node)
            largest = max(ranges.get(name, 0) for name in groups.get(tensor.name, [tensor.name]))
            pairs[tensor.name] = _pair(graph, tensor, largest)
        node.inputs[index] = pairs[tensor.name]
    for split in (node for node, _ in ports if node.op == "Split"):
        _rejoin(graph, split, [pairs[tensor.name] for tensor in split.outputs])
    for layer in layers:
        graph.work_at(layer)
        weight, axis = np.abs(np.asarray(graph.constant(layer.inputs[1]))), output_axis(layer)
        sizes = np.moveaxis(weight, axis, 0).reshape(weight.shape[axis], -1).max(axis=1)
        layer.inputs[1] = _pair(graph, layer.inputs[1], sizes, axis=axis)
        yield changed(layer, "it computes in int8")


def _rejoin(graph: Graph, split: Node, parts: list[Tensor]) -> None:
    """A Concat that takes all of a Split's parts in order takes its input: one copy for several."""
    for concat in (node for node in graph.consumers(parts[0]) if node.is_op("Concat")):
        start = concat.inputs.index(parts[0])
        end = start + len(parts)
        is_along = concat.attrs.get("axis", 0) % 4 == split.attrs.get("axis", 0) % 4
        if is_along and concat.inputs[start:end] == parts:
            concat.inputs = [*concat.inputs[:start], split.inputs[0], *concat.inputs[end:]]


def find_ports(graph: Graph, layers: Sequence[Node]) -> tuple[list[Port], dict[str, set[str]]]:
    """The inputs that get a pair, and for a tensor that is moved, all that share its scale."""
    ports = dict.fromkeys([*((layer, 0) for layer in layers), *_skips(graph, layers)])
    groups: dict[str, set[str]] = {}

    def is_only_read_in_int8(tensor: Tensor) -> bool:
        readers = [node for node in graph.consumers(tensor) if not node.is_op("Shape")]
        reads = [(n, i) for n in readers for i, each in enumerate(n.inputs) if each is tensor]
        return bool(reads) and not graph.is_output(tensor) and all(r in ports for r in reads)

    for node in reversed(graph.main.nodes):
        moved = node.inputs if node.op == "Concat" else node.inputs[:1]
        if not node.is_op(*MOVES) or node.attrs.get("mode") == "cubic":
            continue
        if all(_is_map(graph, t) for t in moved) and all(map(is_only_read_in_int8, node.outputs)):
            ports.update(dict.fromkeys((node, index) for index in range(len(moved))))
            names = [tensor.name for tensor in (*moved, *node.outputs)]
            group = set(names).union(*(groups.get(name, ()) for name in names))
            groups.update(dict.fromkeys(group, group))
    return list(ports), groups


def _is_map(graph: Graph, tensor: Tensor) -> bool:
    shape = list(tensor.shape or ())
    is_wide = len(shape) == 4 and isinstance(shape[1], int) and shape[1] >= FEWEST_CHANNELS
    return is_wide and tensor.dtype == FLOAT32 and not graph.is_shape_derived(tensor)


def _skips(graph: Graph, layers: Sequence[Node]) -> Iterator[Port]:
    """TensorRT adds them inside the convolution, if they are in int8 and its result is not.

    After an activation it cannot, and without a pair of its own the convolution would write floats.
    """
    owner = owners(graph)
    convolutions = {n for n in layers if n.op == "Conv" and n.attrs.get("group", 1) == 1}
    read = {layer.inputs[0].name for layer in layers}
    for node in graph.main.nodes:
        if not node.is_op("Add") or node.outputs[0].name in owner or len(node.inputs) != 2:
            continue
        for index, (skip, main) in ((1, node.inputs[::-1]), (0, node.inputs[:])):
            is_fused = owner.get(main.name) in convolutions and graph.sole_consumer(main) is node
            is_at_hand = skip.name in read or owner.get(skip.name) in convolutions
            if is_fused and is_at_hand and _is_map(graph, skip) and skip.shape == main.shape:
                yield node, index
                if _is_activated(graph, main):
                    yield node, 1 - index
                break


def _is_activated(graph: Graph, tensor: Tensor) -> bool:
    """Whether more than a scale and a shift lie between it and its convolution."""
    while (node := graph.producer(tensor)) and node.is_op("Add", "BatchNormalization", "Mul"):
        tensor, *others = (each for each in node.inputs if not graph.is_fixed(each))
        if others:
            return True
    return not (node and node.is_op("Conv"))


def _pair(graph: Graph, tensor: Tensor, largest: npt.ArrayLike, **attributes: Any) -> Tensor:
    scale = graph.add_constant(_scale(largest), FLOAT32)
    zero = graph.add_constant(np.zeros(scale.shape, np.int8))
    levels = graph.add("QuantizeLinear", [tensor, scale, zero], **attributes)
    return graph.add("DequantizeLinear", [levels, scale, zero], **attributes)


def _scale(largest: npt.ArrayLike) -> Array:
    """One that float16 holds exactly, so that every TensorRT rounds to the same levels."""
    wanted = np.clip(np.asarray(largest) / LEVELS, _SMALLEST_SCALE, np.finfo(np.float16).max)
    near = np.asarray(wanted, np.float16)
    return np.where(near < wanted, np.nextafter(near, np.float16(np.inf)), near)
