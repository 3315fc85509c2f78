"""Keeps malformed nodes away from the rules. The host that runs such a node reports it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx

from onnx_patch.graph.editing import Graph
from onnx_patch.graph.inference.schemas import find_schema
from onnx_patch.graph.ir import Node
from onnx_patch.matching.rule import Match

Check = Callable[[Graph, Node], Match | None]

_Kind = onnx.defs.OpSchema.AttrType
_OPTIONAL = onnx.defs.OpSchema.FormalParameterOption.Optional
_TEXT = np.dtype(object)


def is_well_formed(graph: Graph, node: Node) -> bool:
    """Whether it is a standard node with the inputs and the kinds of attributes of its schema."""
    schema = None if node.domain else _schema(node.op, graph.opset)
    if schema is None:
        return False
    counts, required, takes_text, kinds = schema
    return (
        len(node.inputs) in counts
        and all(map(node.input, required))
        and (takes_text or all(tensor.dtype != _TEXT for tensor in node.inputs))
        and bool(node.outputs)
        and all(_fits(value, kinds.get(name)) for name, value in node.attrs.items())
    )


def on_well_formed(check: Check) -> Check:
    return lambda graph, node: check(graph, node) if is_well_formed(graph, node) else None


@functools.lru_cache(maxsize=256)
def _schema(op: str, opset: int) -> tuple[range, list[int], bool, dict[str, Any]] | None:
    if (schema := find_schema(op, opset)) is None:
        return None
    kinds = {name: attribute.type for name, attribute in schema.attributes.items()}
    # Exporters leave out a Resize's `roi` and `scales` even where the opset requires them.
    formals = schema.inputs[: 1 if op == "Resize" else schema.min_input]
    required = [i for i, formal in enumerate(formals) if formal.option != _OPTIONAL]
    takes_text = any("tensor(string)" in formal.types for formal in schema.inputs)
    return range(schema.min_input, schema.max_input + 1), required, takes_text, kinds


def _fits(value: Any, kind: Any) -> bool:
    if kind == _Kind.INTS:
        return isinstance(value, list | tuple) and all(isinstance(item, int) for item in value)
    types = {_Kind.INT: int, _Kind.FLOAT: float, _Kind.STRING: str}
    return isinstance(value, types.get(kind, object))
