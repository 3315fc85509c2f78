"""What an operator provides so that `lower` can write it in standard ONNX."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from onnx_patch.graph.editing import Graph
from onnx_patch.graph.expressions import Expression
from onnx_patch.graph.ir import Node
from onnx_patch.plugin.form import Input, Plugin, materialise
from onnx_patch.plugin.spec import SPECS


@dataclass(frozen=True)
class PluginCall:
    """One plugin to be written in standard nodes."""

    graph: Graph
    plugin: Plugin
    for_tensorrt: bool
    is_in_main: bool = True

    def inputs(self, *ranks: int) -> list[Expression]:
        """The required inputs. The first few are given `ranks` where theirs are unknown."""
        values = [self.value(source) for source in self.plugin.inputs]
        for value, rank in zip(values, ranks, strict=False):
            self.graph.assume_rank(value.tensor, rank)
        return values

    def value(self, source: Input) -> Expression:
        return Expression(self.graph, materialise(source))

    def optional(self, name: str) -> Expression | None:
        return self.value(self.plugin.optional[name]) if name in self.plugin.optional else None

    def get(self, name: str) -> Any:
        """An attribute, or its default. None for a list that is left out."""
        return self.plugin.attributes.get(name, SPECS[self.plugin.op].defaults.get(name))

    def carried(self, name: str, count: int) -> list[Expression] | None:
        carrier = self.optional(name)
        return None if carrier is None else self.extents_in(carrier, count)

    def extents_in(self, carrier: Expression, count: int) -> list[Expression]:
        """The integers in a carrier, read from what made it where that can be seen."""
        maker = self.graph.producer(carrier.tensor)
        direct = maker is not None and maker.is_op("ConstantOfShape")
        shape = Expression(self.graph, maker.inputs[0]) if maker and direct else carrier.op("Shape")
        return [shape.pick(index + 1) for index in range(count)]

    def activate(self, value: Expression) -> Expression:
        activation = self.get("activation")
        if activation == "leaky_relu":
            return value.op("LeakyRelu", alpha=float(self.get("alpha")))
        return value.op("Relu") if activation == "relu" else value


@dataclass(frozen=True)
class Lowering:
    write: Callable[[PluginCall], list[Expression]]
    opset: int | Callable[[Plugin], int] = 11
    """The oldest that has the nodes which `write` adds."""
    onnxruntime_lacks: Callable[[Node, Plugin], bool] = lambda node, plugin: False
    """Whether ONNX Runtime refuses or misreads this standard node, which is then lowered too."""
    left_to_tensorrt: Collection[str] = ()
    """Op types that stay for TensorRT despite a fault, since `write` would give it no better."""

    def needed_opset(self, plugin: Plugin) -> int:
        return self.opset if isinstance(self.opset, int) else self.opset(plugin)
