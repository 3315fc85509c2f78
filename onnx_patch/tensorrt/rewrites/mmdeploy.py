"""mmdeploy's TensorRT nodes that are standard ones under another name."""

from __future__ import annotations

from collections.abc import Callable

from onnx_patch.errors import ModelError
from onnx_patch.fault import Fault, Workaround
from onnx_patch.graph.editing import Graph
from onnx_patch.graph.expressions import Expression
from onnx_patch.graph.ir import FLOAT32, INT64, Node
from onnx_patch.plugin import checks
from onnx_patch.releases import EVERY
from onnx_patch.tensorrt.rewrites.writing import extents, ranked, replace, require_opset


def _instance_norm(graph: Graph, node: Node) -> None:
    inputs = checks.required_inputs(node, ["input", "scale", "bias"])
    epsilon = checks.number(node.attrs, "epsilon", 1e-5)
    replace(node, Expression(graph, graph.add("InstanceNormalization", inputs, epsilon=epsilon)))


def _scatter_nd(graph: Graph, node: Node) -> None:
    require_opset(graph)
    inputs = checks.required_inputs(node, ["data", "indices", "updates"])
    data, indices, updates = (Expression(graph, tensor) for tensor in inputs)
    replace(node, data.op("ScatterND", indices.cast(INT64), updates))


def _gather_top_k(graph: Graph, node: Node) -> None:
    """y[b..., k, ...] = x[b..., indices[b..., k], ...]"""
    x, indices = (ranked(graph, t) for t in checks.required_inputs(node, ["data", "indices"]))
    if not 1 <= indices.rank <= x.rank:
        raise ModelError(f"its indices are {indices.rank}-D, and its data {x.rank}-D")
    axis, leading = indices.rank - 1, extents(indices)
    spread = indices.cast(INT64).reshape(*leading, *[1] * (x.rank - indices.rank))
    spread = spread.op("Expand", x.vector([*leading, *extents(x)[indices.rank :]]))
    replace(node, x.op("GatherElements", spread, axis=axis))


def _grid_priors(graph: Graph, node: Node) -> None:
    """y[(row * W + column) * A + a] = base[a] + (column, row, column, row) * stride"""
    require_opset(graph)
    inputs = checks.required_inputs(node, ["base_anchors", "feat_h", "feat_w"])
    base, rows, columns = (Expression(graph, tensor) for tensor in inputs)
    stride_h, stride_w = (checks.integer(node.attrs, f"stride_{axis}", None) for axis in "hw")
    down = rows.extent(0).count_up().reshape(-1, 1, 1, 1)
    across = columns.extent(0).count_up().reshape(-1, 1, 1)
    shifts = across * down.constant([stride_w, 0] * 2) + down * down.constant([0, stride_h] * 2)
    replace(node, (base + shifts.cast(base.dtype)).reshape(-1, 4))


def _attention(graph: Graph, node: Node) -> None:
    """weights = softmax(q k' / sqrt(E) + mask), and y = weights v"""
    require_opset(graph)
    inputs = checks.required_inputs(node, ["query", "key", "value"], optional=1)
    query, key, value = (ranked(graph, tensor) for tensor in inputs)
    for tensor in inputs:
        checks.shape_of(tensor, 3, f"'{tensor.name}'")
    root = query.extent(2).cast(FLOAT32).op("Sqrt").cast(query.dtype)
    logits = (query / root) @ key.transpose(0, 2, 1)
    if (mask := node.input(3)) is not None:
        logits = logits + Expression(graph, mask)
    weights = logits.op("Softmax", axis=2)
    replace(node, weights @ value, weights)


def _row(op: str, how: str, write: Callable[[Graph, Node], None]) -> Fault:
    return Fault(
        [op],
        EVERY,
        f"mmdeploy's {op}",
        workaround=Workaround(how, write),
        evidence="it needs mmdeploy's own plugin library",
    )


FAULTS = (
    _row("TRTInstanceNormalization", "InstanceNormalization", _instance_norm),
    _row("mmdeploy::ScatterND", "ScatterND", _scatter_nd),
    _row("GatherTopk", "GatherElements", _gather_top_k),
    _row("GridPriorsTRT", "a sum of the anchors and a grid", _grid_priors),
    _row("ScaledDotProductAttentionTRT", "MatMul, Softmax and MatMul", _attention),
)
