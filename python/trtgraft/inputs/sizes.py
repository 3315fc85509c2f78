"""Tries a model's shapes without running it: whether it can take them, and at what cost."""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np
import onnx

from onnx_patch.catalogue import import_graph
from onnx_patch.graph.dims import is_static
from onnx_patch.graph.editing import Graph
from onnx_patch.graph.ir import Node, Tensor
from onnx_patch.graph.profile import Profile
from onnx_patch.graph.work import multiply_adds
from onnx_patch.ops.frame.spec import FRAME
from trtgraft.building.profile import Shape, format_shapes
from trtgraft.errors import InputError

Shapes = Mapping[str, Shape]

# For one made-up set of inputs. That is a minute or two of ONNX Runtime on a few cores.
_MOST_MULTIPLY_ADDS = 4e12
_MOST_BYTES = 4 << 30
LIMITS = f"{_MOST_MULTIPLY_ADDS:.0e} multiply-adds and {_MOST_BYTES >> 30} GiB of tensors"
# Judging an output takes its errors, their allowances and a few arrays more.
_COPIES_OF_AN_OUTPUT = 8
# The reference resizes a frame in a few copies of 32 and 64 bits.
_BYTES_PER_PIXEL = 60
_SHARES_OF_THE_RANGE = (1, 3 / 4, 1 / 2, 1 / 4, 1 / 8, 1 / 32, 0)
# Strides of pyramids, patches of 14 pixels, and windows of 7 at a stride of 32.
_MULTIPLES = (2, 4, 8, 14, 16, 32, 64, 128, 224, 256)
_BROADCASTING = ("Add", "Sub", "Mul", "Div", "Max", "Min", "Sum", "Where", "And", "Or", "Equal")


def corner(profile: Profile, index: int) -> dict[str, Shape]:
    return {name: shapes[index] for name, shapes in profile.items()}


def refuse_impossible(model: onnx.ModelProto, profile: Profile) -> None:
    """TensorRT would build an engine for such a profile, and fail only when it is given them."""
    low, high = corner(profile, 0), corner(profile, 2)
    for flag, shapes in (("--min-shapes", low), ("--max-shapes", high)) if low != high else ():
        if not (problem := _contradiction(_at(model, shapes))):
            continue

        def takes(multiple: int, steps: int, shapes: Shapes = shapes) -> bool:
            rounded = {n: _rounded(shapes[n], low[n], high[n], multiple, steps) for n in shapes}
            return not _contradiction(_at(model, rounded))

        needed = next((m for m in _MULTIPLES if takes(m, 0) and takes(m, 1)), None)
        # A contradiction that no size escapes is more likely the fault of the inference.
        if needed or not _contradiction(_at(model, corner(profile, 1))):
            advice = f" Its sizes must be multiples of {needed}." if needed else ""
            raise InputError(
                f"The model cannot run at {flag} {format_shapes(shapes)}: {problem}.{advice}"
            )


def within_limits(model: onnx.ModelProto, low: Shapes, high: Shapes) -> Shapes | None:
    """`high`, or shapes nearer to `low` that the reference can run within `LIMITS`."""
    for share in _SHARES_OF_THE_RANGE if low != high else (1,):
        shapes = {name: _between(low[name], high[name], share) for name in high}
        graph = _at(model, shapes)
        is_possible = share in (0, 1) or not _contradiction(graph)
        work = sum(map(multiply_adds, graph.main.nodes))
        if is_possible and work <= _MOST_MULTIPLY_ADDS and _peak_bytes(graph) <= _MOST_BYTES:
            return shapes
    return None


def _at(model: onnx.ModelProto, shapes: Shapes) -> Graph:
    return import_graph(model, profile={name: (s, s, s) for name, s in shapes.items()})


def _between(low: Shape, high: Shape, share: float) -> Shape:
    """Each size stays a multiple of whatever both bounds are."""
    steps = (math.gcd(a, b) or 1 for a, b in zip(low, high, strict=True))
    return tuple(
        a + int((b - a) * share) // step * step for a, b, step in zip(low, high, steps, strict=True)
    )


def _rounded(shape: Shape, low: Shape, high: Shape, multiple: int, steps: int) -> Shape:
    """The varying sizes but the batch, rounded up and then `steps` multiples more."""
    return tuple(
        (-(-size // multiple) + steps) * multiple if axis and low[axis] != high[axis] else size
        for axis, size in enumerate(shape)
    )


def _contradiction(graph: Graph) -> str | None:
    for node in graph.main.nodes:
        shapes = [tuple(t.shape) for t in node.inputs if t.name and is_static(t.shape)]
        if len(shapes) == sum(bool(t.name) for t in node.inputs) and not _fits(graph, node, shapes):
            listed = " and ".join(str(list(s)) for s in shapes[: 1 if node.op == "Reshape" else 4])
            return f"node '{node.name}' ({node.op}) cannot take {listed}"
    return None


def _fits(graph: Graph, node: Node, shapes: list[Shape]) -> bool:
    if node.is_op(*_BROADCASTING):
        return all(len(set(sizes) - {1}) < 2 for sizes in _aligned(shapes))
    if node.is_op("Concat") and shapes[0]:
        joined = node.attrs["axis"] % len(shapes[0])
        return all(len(set(s)) == 1 or axis == joined for axis, s in enumerate(_aligned(shapes)))
    if node.is_op("Reshape") and (wanted := graph.constant(node.input(1))) is not None:
        known, count = math.prod(int(size) for size in wanted if size > 0), math.prod(shapes[0])
        return count % known == 0 if (wanted < 1).any() else count == known
    if node.is_op("Conv", "MaxPool", "AveragePool") and is_static(node.outputs[0].shape):
        return 0 not in node.outputs[0].shape[2:]
    return (
        not node.is_op("SpaceToDepth") or not np.mod(shapes[0][2:], node.attrs["blocksize"]).any()
    )


def _aligned(shapes: list[Shape]) -> list[tuple[int, ...]]:
    rank = max(map(len, shapes))
    return list(zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True))


def _peak_bytes(graph: Graph) -> int:
    """Of the tensors that are alive at one time, without the weights."""
    last = {tensor.name: node for node in graph.main.nodes for tensor in node.inputs}
    alive = {tensor.name: _bytes(tensor) for tensor in graph.main.inputs}
    peak = total = sum(alive.values())
    for node in graph.main.nodes:
        alive.update((tensor.name, _bytes(tensor)) for tensor in node.outputs)
        total += sum(map(_bytes, node.outputs))
        frame = node.inputs[1].shape[:3] if node.op == FRAME else (0,)
        peak = max(peak, total + (_BYTES_PER_PIXEL * math.prod(frame) if is_static(frame) else 0))
        total -= sum(alive.pop(t.name, 0) for t in node.inputs if last[t.name] is node)
    return peak + _COPIES_OF_AN_OUTPUT * sum(map(_bytes, graph.main.outputs))


def _bytes(tensor: Tensor) -> int:
    is_known = is_static(tensor.shape) and tensor.dtype is not None
    return int(math.prod(tensor.shape) * tensor.dtype.itemsize) if is_known else 0
