"""Writes one ONNX node, under either of PyTorch's exporters."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.onnx
from torch import Tensor

from trtgraft.errors import InputError

_Result = TypeVar("_Result")

_PLUGIN_DOMAIN = "trt.plugins"
_ATTRIBUTE_SUFFIXES = {int: "i", float: "f", str: "s"}


@dataclass(frozen=True)
class Node:
    """`opset` is the first version of `domain` that has the operator in this form."""

    op_type: str
    attributes: Mapping[str, Any]
    opset: int
    domain: str = ""
    channel_axis: int = 1


def plugin_node(op_type: str, attributes: Mapping[str, Any], channel_axis: int = 1) -> Node:
    bookkeeping = {"plugin_version": "1", "plugin_namespace": ""}
    return Node(op_type, {**attributes, **bookkeeping}, 1, _PLUGIN_DOMAIN, channel_axis)


def exporting() -> bool:
    return torch.onnx.is_in_onnx_export()


def tracing() -> bool:
    """Whether TorchScript's tracer is running, as it is under the older exporter."""
    return bool(torch.jit.is_tracing())  # type: ignore[attr-defined, no-untyped-call]


def untraced(function: Callable[..., _Result], *arguments: Any) -> _Result:
    """Hides a call from the TorchScript tracer, which warns of every look at a shape."""
    if not tracing():
        return function(*arguments)
    state = torch._C._get_tracing_state()
    torch._C._set_tracing_state(None)  # type: ignore[attr-defined]
    try:
        return function(*arguments)
    finally:
        torch._C._set_tracing_state(state)  # type: ignore[attr-defined]


def emit(
    node: Node, inputs: Sequence[Tensor | None], shape: Sequence[int], compute: Callable[[], Tensor]
) -> Tensor:
    """The node's output, of the first input's type. Only the TorchScript exporter needs values."""
    while inputs[-1] is None:
        inputs = inputs[:-1]
    assert inputs[0] is not None
    if tracing():
        traced: Tensor = _Traced.apply(_Call(node, shape, compute), *inputs)
        return traced
    output = torch.onnx.ops.symbolic(
        f"{node.domain}::{node.op_type}",
        inputs,
        dict(node.attributes),
        dtype=inputs[0].dtype,
        shape=shape,
        version=node.opset if node.domain else None,
    )
    return output.to(inputs[0].device)


@dataclass(frozen=True)
class _Call:
    node: Node
    shape: Sequence[int]
    compute: Callable[[], Tensor]


class _Traced(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, *inputs: Tensor | None) -> Tensor:
        # To the tracer the result is a constant, which must not be what autograd marks.
        return untraced(call.compute).clone()

    @staticmethod
    def symbolic(graph: Any, call: _Call, *inputs: Any) -> Any:
        node = call.node
        if not node.domain and graph.opset < node.opset:
            raise InputError(
                f"'opset_version' must be {node.opset} or more for this {node.op_type}"
            )
        attributes = {}
        for name, value in node.attributes.items():
            kind = type(value[0] if isinstance(value, list) else value)
            attributes[f"{name}_{_ATTRIBUTE_SUFFIXES[kind]}"] = value
        operands = [_absent(graph) if value is None else value for value in inputs]
        output = graph.op(f"{node.domain or 'onnx'}::{node.op_type}", *operands, **attributes)
        # Later layers ask for the rank and the channels, which ONNX cannot infer for a plugin.
        sizes: list[int | None] = [None] * len(call.shape)
        sizes[node.channel_axis] = call.shape[node.channel_axis]
        if node.op_type != "Resize":
            output.setType(inputs[0].type().with_sizes(sizes))
        return output


def _absent(graph: Any) -> Any:
    value = graph.op("prim::Constant")
    value.setType(torch._C.OptionalType.ofTensor())
    return value
