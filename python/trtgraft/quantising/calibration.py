"""Measures each tensor's range. Only a sample of its values leaves ONNX Runtime."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Iterable

import numpy as np

from onnx_patch.graph.editing import Graph
from onnx_patch.graph.exporting import export_model
from onnx_patch.graph.expressions import Expression
from onnx_patch.graph.inference.shapes import ENDLESS
from onnx_patch.graph.ir import Array, Tensor
from onnx_patch.passes.int8.placing import LEVELS
from onnx_patch.passes.opsets import raise_opset
from trtgraft.comparing.reference import Reference
from trtgraft.errors import InputError
from trtgraft.inputs import Feeds

_GAUGE_OPSET = 11
_SAMPLED = 1 << 16
_UNKNOWN_DIMENSION = 16
# A bin is a float32 less its last bits, so 32 bins span a factor of two, whatever the range.
_SHIFT = 18
_BINS = 0x7F800000 >> _SHIFT
_TOPS = (np.arange(1, _BINS + 1, dtype=np.uint32) << _SHIFT).view(np.float32).astype(np.float64)
_MOST_BINS_CLIPPED = 64
# Errors are summed to this power. Above 2, it spares the rare large values that carry a signal.
_POWER = 3


def measure_ranges(graph: Graph, names: Collection[str], sets: Iterable[Feeds]) -> dict[str, float]:
    """It adds outputs to the graph."""
    if graph.opset < _GAUGE_OPSET:
        raise_opset(graph, _GAUGE_OPSET)
    tensors = {t.name: t for node in graph.main.nodes for t in node.inputs if t.name in names}
    gauges = {name: _gauge(graph, tensor) for name, tensor in tensors.items()}
    reference = Reference(export_model(graph), [name for name, _ in gauges.values()])
    counts = {name: np.zeros(_BINS) for name in gauges}
    for feeds in sets:
        outputs = reference.expect(feeds).outputs
        for name, (output, stride) in gauges.items():
            sizes = outputs[output]
            if not np.isfinite(sizes).all():
                raise InputError(f"On these --inputs, tensor {name!r} holds NaN or infinity.")
            bins = np.abs(sizes).view(np.uint32) >> _SHIFT
            counts[name][bins[0]] += 1
            counts[name] += stride * np.bincount(bins[1:], minlength=_BINS)
    return {name: _best_range(each) for name, each in counts.items()}


def _gauge(graph: Graph, tensor: Tensor) -> tuple[str, int]:
    """An output with the largest magnitude and then every so many values, and that stride."""
    graph.work_in_main("calibration")
    size = math.prod(graph.usual(dim) or _UNKNOWN_DIMENSION for dim in tensor.shape or ())
    # A stride that shared a factor with an axis would skip whole channels or columns.
    stride = next(n for n in itertools.count(size // _SAMPLED + 1) if math.gcd(n, size) == 1)
    flat = Expression(graph, tensor).reshape(-1)
    sample = flat.op("Slice", *(flat.ints([each]) for each in (0, ENDLESS, 0, stride)))
    largest = flat.op("Abs").op("Concat", flat.constant([0]), axis=0).op("ReduceMax")
    gauge = largest.op("Concat", sample, axis=0).tensor
    graph.expose(gauge)
    return gauge.name, stride


def _best_range(counts: Array) -> float:
    """The one with the least error of clipping and rounding together. Zeros have neither."""
    filled = np.flatnonzero(counts[1:]) + 1
    if not filled.size:
        return 0.0
    limits = _TOPS[max(filled[-1] - _MOST_BINS_CLIPPED, 0) : filled[-1] + 1, None]
    sizes, half_step = _TOPS[filled], limits / LEVELS / 2
    rounding = np.minimum(sizes**_POWER, half_step**_POWER / (_POWER + 1))
    errors = np.where(sizes > limits, np.abs(sizes - limits) ** _POWER, rounding)
    return float(limits[np.argmin(errors @ counts[filled]), 0])
