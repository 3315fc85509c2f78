"""Brings what a network says about its picture back to the pixels of the frame."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import onnx

from onnx_patch.errors import ModelError
from onnx_patch.graph.editing import Graph
from onnx_patch.graph.expressions import Expression
from onnx_patch.graph.ir import DATA_TYPES, FLOAT32, INT32, Node, Tensor
from onnx_patch.graph.messages import tensor_type
from onnx_patch.ops.answers.spec import LABELS, MAP, MASKS, POINTS
from onnx_patch.ops.frame.spec import FRAME, LEAD, RESIZED, SIZE
from onnx_patch.passes.ends.metadata import job_of
from onnx_patch.plugin.form import Input, Plugin, carrier
from onnx_patch.plugin.nodes import add_results
from onnx_patch.report import Entry
from onnx_patch.target import Target

_OPSET = 11


@dataclass(frozen=True)
class Frame:
    """One of the graph's frames, by the plugin that fits it."""

    graph: Graph
    node: Node

    @classmethod
    def all_of(cls, graph: Graph) -> list[Frame]:
        return [cls(graph, n) for n in graph.main.nodes if n.op == FRAME and not n.removed]

    @property
    def input(self) -> Tensor:
        cast = self.graph.producer(self.node.inputs[1])
        return cast.inputs[0] if cast else self.node.inputs[1]

    def points(self, values: Expression, indices: Expression, **attributes: Any) -> Expression:
        inputs = (values.cast(FLOAT32).tensor, indices.tensor, self.node.outputs[1])
        return self._add(POINTS, inputs, attributes)

    def masks(
        self, prototypes: Expression, weights: Expression, boxes: Expression, indices: Expression
    ) -> Expression:
        given = (prototypes, weights.cast(prototypes.dtype), boxes, indices)
        return self._enlarge(MASKS, *given)

    def map(self, values: Expression, kind: str) -> Expression:
        """Of [N, C, h, w]. Labels lose the axis of channels."""
        if values.dtype not in DATA_TYPES:
            return self._nearest(values)
        if kind == "values":
            return self._enlarge(MAP, values)
        if values.tensor.shape[1] == 1:
            return _squeezed((self._enlarge(MAP, values) > 0).cast(INT32))
        return self._enlarge(LABELS, values)

    def _sides(self) -> list[Expression]:
        frame = Expression(self.graph, self.node.inputs[1])
        rows, columns = frame.extent(1), frame.extent(2)
        return [rows / 3 * 2 if self.node.attrs.get("order") == "nv12" else rows, columns]

    def _enlarge(self, op: str, *values: Expression) -> Expression:
        sides = values[0].vector(self._sides()).tensor
        size = carrier(self.graph, self.graph.integers(sides) or (), lambda: sides)
        return self._add(op, (*(each.tensor for each in values), self.node.outputs[1], size), {})

    def _nearest(self, values: Expression) -> Expression:
        """Whole numbers cannot be blended. The pixels are those of PyTorch's `nearest`."""
        placement = Expression(self.graph, self.node.outputs[1]).cast(INT32)
        for axis, side in zip((2, 3), self._sides(), strict=True):
            lead, resized, size = (
                placement.pick(row).pick(3 - axis) for row in (LEAD, RESIZED, SIZE)
            )
            pixels = side.ints(0).op("Range", side, 1).cast(INT32) * resized / side.cast(INT32)
            cells = (pixels + lead) * values.extent(axis).cast(INT32) / size
            values = values.op("Gather", cells, axis=axis)
        return values

    def _add(self, op: str, inputs: Sequence[Input], attributes: Mapping[str, Any]) -> Expression:
        (result,) = add_results(self.graph, Plugin(op, tuple(inputs), attributes))
        return Expression(self.graph, result)


def _squeezed(values: Expression) -> Expression:
    if values.graph.opset < 13:
        return values.op("Squeeze", axes=[1])
    return values.op("Squeeze", values.ints([1]))


def require_opset(graph: Graph, flag: str) -> None:
    if graph.opset < _OPSET:
        raise ModelError(f"{flag} needs opset {_OPSET} or newer, and the model has {graph.opset}")


def replace_outputs(graph: Graph, old: Sequence[Tensor], new: Mapping[str, Expression]) -> None:
    """The new ones take the place of the first of the old, and may take over their names."""
    freed = {tensor.name for tensor in old}
    place = min(i for i, tensor in enumerate(graph.main.outputs) if tensor.name in freed)
    outputs = [tensor for tensor in graph.main.outputs if tensor.name not in freed]
    graph.output_names -= freed
    for tensor in old:
        if tensor.name in new:
            graph.facts.declared.pop(tensor.name, None)
            tensor.name = graph.tensor_names.fresh(tensor.name)
    for name, value in new.items():
        tensor = value.tensor
        tensor.name = name if name in freed else graph.tensor_names.fresh(name)
        declared = tensor_type(tensor, lambda symbol: symbol.name)
        graph.facts.declared[tensor.name] = onnx.helper.make_value_info(tensor.name, declared)
        graph.output_names.add(tensor.name)
    graph.main.outputs = [*outputs[:place], *(v.tensor for v in new.values()), *outputs[place:]]
    graph.remove_unused(graph.nodes())


def enlarge_maps(graph: Graph, target: Target) -> Iterator[Entry]:
    frames = Frame.all_of(graph) if target.options.frame else []
    stored = job_of(graph.metadata).get("frames", {})
    asking = [each for each in frames if stored[each.input.name].get("maps", "none") != "none"]
    if not asking:
        if frames and target.options.nms is None:
            reason = "any positions in it are the network's, not the frame's: see --nms and maps="
            spatial = (tensor for tensor in graph.main.outputs if len(tensor.shape or ()) > 2)
            yield from (Entry(t.name, "output", "", False, reason, None, ()) for t in spatial)
        return
    require_opset(graph, "--frame with maps")
    if len(asking) > 1:
        raise ModelError("--frame: maps come back at one frame's size, so give maps=none to others")
    (frame,), settings = asking, stored[asking[0].input.name]
    if settings["fit"] == "crop":
        raise ModelError("--frame: with fit=crop a map does not cover the frame. Give maps=none")
    maps = [tensor for tensor in graph.main.outputs if _is_map(frame, tensor)]
    if not maps:
        outputs = ", ".join(f"'{t.name}' {list(t.shape or ())}" for t in graph.main.outputs)
        raise ModelError(
            "--frame: maps needs an output [N, C, h, w] or [N, h, w] in the proportions of the "
            f"picture, and the model gives {outputs}"
        )
    for tensor in maps:
        graph.work_in_main("answers")
        name, values = tensor.name, Expression(graph, tensor)
        enlarged = frame.map(values if values.rank == 4 else values.unsqueeze(1), settings["maps"])
        enlarged = _squeezed(enlarged) if enlarged.rank > values.rank else enlarged
        replace_outputs(graph, [tensor], {name: enlarged})
        reason = f"its {settings['maps']} come back at the size of '{frame.input.name}'"
        yield Entry(name, "output", "", True, reason, None, ())


def _is_map(frame: Frame, tensor: Tensor) -> bool:
    """Whether the last two axes are the picture's at one stride, rounded either way."""
    shape, (height, width) = tensor.shape or (), frame.node.attrs["size"]
    if len(shape) not in (3, 4) or tensor.name.startswith("det_"):
        return False
    h, w = tensor.shape[-2:]
    if not isinstance(h, int) or not isinstance(w, int):
        return False
    return min(h, w) > 1 and bool(abs(h * width - w * height) <= height + width)
