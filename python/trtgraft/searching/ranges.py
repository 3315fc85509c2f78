"""Finds the nodes whose values overflow or vanish in float16, from a run of the reference."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
import onnx

from onnx_patch.catalogue import import_graph
from onnx_patch.graph.exporting import export_model
from onnx_patch.graph.expressions import Expression
from onnx_patch.graph.ir import FLOAT32, Tensor
from trtgraft.comparing.reference import Reference
from trtgraft.inputs import Feeds
from trtgraft.searching.candidate import Change

# Other inputs give other values, so what comes within a factor of two counts too.
_LARGEST = float(np.finfo(np.float16).max) / 2
_SMALLEST = float(np.finfo(np.float16).smallest_normal) * 2


def keep_in_range(model: onnx.ModelProto, sets: Iterable[Feeds]) -> Change | None:
    """Keeps in fp32 whatever writes or reads a tensor that float16 cannot hold."""
    graph = import_graph(model)
    nodes = list(graph.main.nodes)
    gauges: dict[str, Tensor] = {}
    for node in nodes:
        graph.work_at(node)
        for tensor in node.outputs:
            if (
                tensor.dtype == FLOAT32
                and graph.is_read(tensor)
                and not graph.is_shape_derived(tensor)
            ):
                gauge = _largest_finite(Expression(graph, tensor)).tensor
                graph.expose(gauge)
                gauges[gauge.name] = tensor
    # Only one number of each tensor leaves ONNX Runtime, so this takes no more memory than a run.
    reference = Reference(export_model(graph), list(gauges))
    runs = [reference.expect(feeds).outputs for feeds in sets]
    sizes = {gauges[name].name: max(float(run[name]) for run in runs) for name in runs[0]}
    unfit = {name: size for name, size in sizes.items() if size > _LARGEST or 0 < size < _SMALLEST}
    if not unfit:
        return None
    touching = (
        node.name
        for node in nodes
        if not node.is_op("Shape", "Size")
        and any(tensor.name in unfit for tensor in (*node.inputs, *node.outputs))
    )
    name, size = next(iter(unfit.items()))
    others = f", and {len(unfit) - 1} more tensors do not fit either" if len(unfit) > 1 else ""
    fate = f"reaches {size:.3g}, too much" if size > 1 else f"stays under {size:.3g}, too little"
    return Change(f"'{name}' {fate} for float16{others}", "fp32", tuple(touching))


def _largest_finite(x: Expression) -> Expression:
    """A mask's infinities are the same in any type."""
    size = x.op("Abs")
    return size.only_where(size < float("inf")).op("ReduceMax", keepdims=0)
