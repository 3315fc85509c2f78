"""Finds which activation a few pointwise nodes compute, by running them on a range of numbers."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from onnx_patch.graph.editing import Graph
from onnx_patch.graph.ir import FLOAT32, Array, Node, Tensor
from onnx_patch.matching.validity import is_well_formed
from onnx_patch.matching.walking import has_shape, nodes_between, only_read_by, scalar

_MOST_NODES = 12
_MAGNITUDES = np.concatenate([np.linspace(0.02, 10, 250), np.logspace(-6, 38, 89)])
_PROBES = np.concatenate([_MAGNITUDES, -_MAGNITUDES])
_erf = np.vectorize(math.erf)


def _sigmoid(x: Array) -> Array:
    return np.asarray(0.5 + 0.5 * np.tanh(x / 2))


_CURVES: dict[str, Callable[[Array], Array]] = {
    "relu": lambda x: np.maximum(x, 0),
    "relu6": lambda x: np.clip(x, 0, 6),
    "silu": lambda x: x * _sigmoid(x),
    "hard_swish": lambda x: x * np.clip(x / 6 + 0.5, 0, 1),
    "gelu": lambda x: x * (1 + _erf(x / math.sqrt(2))) / 2,
    "gelu_tanh": lambda x: x * _sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3)),
}
# Each takes the node's inputs, with None for one that is left out, and its attributes.
_OPERATORS: dict[str, Callable[..., Array]] = {
    "Add": np.add,
    "Clip": lambda x, low=None, high=None, min=-np.inf, max=np.inf: np.clip(
        x, min if low is None else low, max if high is None else high
    ),
    "Div": np.divide,
    "Erf": _erf,
    "Gelu": lambda x, approximate="none": _CURVES[
        {"none": "gelu", "tanh": "gelu_tanh"}[approximate]
    ](x),
    "HardSigmoid": lambda x, alpha=0.2, beta=0.5: np.clip(alpha * x + beta, 0, 1),
    "HardSwish": _CURVES["hard_swish"],
    "Mul": np.multiply,
    "Pow": np.power,
    "Relu": _CURVES["relu"],
    "Sigmoid": _sigmoid,
    "Swish": lambda x, alpha=1: x * _sigmoid(alpha * x),
    "Tanh": np.tanh,
}


class Curve(NamedTuple):
    name: str
    nodes: list[Node]
    result: Tensor


def curve_after(graph: Graph, x: Tensor) -> Curve:
    """The activation that is all that reads `x`, or "none"."""
    # As a share of the input. A file's constants are rounded to its type.
    tolerance = 1e-6 if x.dtype == FLOAT32 else 1e-3
    with np.errstate(all="ignore"):
        for y, values in reversed(_evaluate(graph, x)):
            nodes = nodes_between(graph, [x], y)
            inner = [x, *(node.outputs[0] for node in nodes if node.outputs[0] is not y)]
            if has_shape(y, x.shape) and all(only_read_by(graph, t, nodes) for t in inner):
                errors = {
                    n: np.abs((f(_PROBES) - values) / _PROBES).max() for n, f in _CURVES.items()
                }
                if errors[name := min(errors, key=errors.__getitem__)] <= tolerance:
                    return Curve(name, nodes, y)
    return Curve("none", [], x)


def _evaluate(graph: Graph, x: Tensor) -> list[tuple[Tensor, Array]]:
    """The first few tensors that follow from `x` and single numbers, with their probes."""
    found, known = [(x, _PROBES)], {x.name: _PROBES}
    for tensor, _ in found:
        for node in graph.consumers(tensor):
            is_new = node.is_op(*_OPERATORS) and is_well_formed(graph, node)
            if not is_new or node.outputs[0].name in known or len(found) > _MOST_NODES:
                continue
            operands = [known[t.name] if t.name in known else scalar(graph, t) for t in node.inputs]
            if any(
                t.name and value is None for t, value in zip(node.inputs, operands, strict=True)
            ):
                continue
            try:
                known[node.outputs[0].name] = _OPERATORS[node.op](*operands, **node.attrs)
            except (KeyError, TypeError):
                continue
            found.append((node.outputs[0], known[node.outputs[0].name]))
    return found[1:]
