"""Small questions about ONNX messages, for code that needs no `Graph`."""

from __future__ import annotations

import contextlib
import re
import tempfile
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import EncodeError

from onnx_patch.graph.files import save
from onnx_patch.graph.ir import PLUGIN_DOMAIN
from onnx_patch.graph.profile import NAMELESS_AXES

Dimension = int | str | None

STANDARD_DOMAINS = ("", "ai.onnx")
_LARGEST_MESSAGE = 2**31 - 1


def subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    for attribute in node.attribute:
        if attribute.type == onnx.AttributeProto.GRAPH:
            yield attribute.g
        yield from attribute.graphs


def all_graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    yield graph
    for node in graph.node:
        for subgraph in subgraphs(node):
            yield from all_graphs(subgraph)


def all_nodes(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    for each in all_graphs(graph):
        yield from each.node


def is_plugin(node: onnx.NodeProto) -> bool:
    return node.domain == PLUGIN_DOMAIN and node.op_type.startswith("Graft")


def attributes(node: onnx.NodeProto) -> dict[str, Any]:
    """A node's attributes as Python values, with text decoded."""
    values = {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}
    return {
        name: value.decode(errors="replace") if isinstance(value, bytes) else value
        for name, value in values.items()
    }


def matching(pattern: str, names: Collection[str]) -> list[str]:
    """The name that is `pattern`, or else those that fit it, where `*` stands for any text."""
    if pattern in names:
        return [pattern]
    wildcard = re.compile(".*".join(map(re.escape, pattern.split("*"))))
    return [name for name in names if wildcard.fullmatch(name)]


def opset(model: onnx.ModelProto) -> int:
    versions = [each.version for each in model.opset_import if each.domain in STANDARD_DOMAINS]
    return max(versions, default=0)


def fed_inputs(graph: onnx.GraphProto) -> list[onnx.ValueInfoProto]:
    """The inputs that a caller feeds. Older exporters list the weights as inputs too."""
    weights = {tensor.name for tensor in graph.initializer}
    weights.update(sparse.values.name for sparse in graph.sparse_initializer)
    return [value for value in graph.input if value.name not in weights]


def declared_dtype(value: onnx.ValueInfoProto) -> np.dtype[Any] | None:
    element = value.type.tensor_type.elem_type
    if element not in onnx.helper.get_all_tensor_dtypes():
        return None
    return np.dtype(onnx.helper.tensor_dtype_to_np_dtype(element))


def declared_shape(value: onnx.ValueInfoProto) -> tuple[Dimension, ...] | None:
    """A number, a name or None for each axis. None when even the rank is unknown."""
    if not value.type.tensor_type.HasField("shape"):
        return None
    return tuple(
        axis.dim_value
        if axis.HasField("dim_value") and axis.dim_value >= 0
        else (axis.dim_param if axis.dim_param not in NAMELESS_AXES else None)
        for axis in value.type.tensor_type.shape.dim
    )


@contextlib.contextmanager
def serialised(model: onnx.ModelProto) -> Iterator[bytes | str]:
    """The model's bytes, or past protobuf's 2 GB the path of a copy with external data."""
    try:
        content = model.SerializeToString()
    except (EncodeError, ValueError):
        content = b""
    if 0 < len(content) <= _LARGEST_MESSAGE:
        yield content
        return
    del content
    with tempfile.TemporaryDirectory(prefix="trtgraft-") as folder:
        path = Path(folder, "model.onnx")
        save(model, path)
        yield str(path)
