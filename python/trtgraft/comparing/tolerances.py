"""How far a right answer may lie from the reference."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from onnx_patch.graph.protos import all_nodes
from trtgraft.comparing.checks import excess_of
from trtgraft.errors import InputError


@dataclass(frozen=True)
class Tolerance:
    """Each element may be off by ``relative * (|expected| + the output's typical magnitude)``.

    Rounding spoils a few elements badly and a wrong operator spoils most of them a little, so
    the root mean square of the errors must also stay within ``spread`` of that allowance.
    ``absolute``, when given, takes the place of the typical magnitude's term. ``rounding`` is
    the relative error of one operation, with which a model's amplification is measured.
    Beyond ``unexplained`` of the root mean square's limit, that measurement must show like errors.
    """

    name: str
    relative: float
    spread: float = 0.1
    absolute: float | None = None
    rounding: float = 0.0
    unexplained: float = 1.0

    def allowance(self, expected: NDArray[Any], magnitude: float | NDArray[Any]) -> NDArray[Any]:
        floor = self.relative * magnitude if self.absolute is None else self.absolute
        allowance: NDArray[Any] = self.relative * np.abs(expected) + floor
        return allowance

    def excess(self, error: NDArray[Any], expected: NDArray[Any]) -> NDArray[Any]:
        """Errors as shares of their allowance, for values of one magnitude."""
        return excess_of(error, self.allowance(expected, typical_magnitude(expected)))

    @property
    def share_of_integers(self) -> float:
        """The share of a mask or an index that may differ, as rounding crosses a threshold."""
        return self.relative * self.spread if self.absolute is None else 0.0


TOLERANCES = {
    tolerance.name: tolerance
    for tolerance in (
        # A few of float32's steps, since libraries differ by that much in Exp, Erf and the like.
        Tolerance("fp32", 1e-3, rounding=2**-21),
        Tolerance("tf32", 3e-2, rounding=2**-11),
        Tolerance("fp16", 1e-1, rounding=2**-11),
        Tolerance("bf16", 3e-1, rounding=2**-8),
        Tolerance("quantised", 5e-1, rounding=2**-11, unexplained=0.2),
    )
}

_TYPES: dict[int, str] = {onnx.TensorProto.FLOAT16: "fp16", onnx.TensorProto.BFLOAT16: "bf16"}
_PRODUCTS = ("Conv", "MatMul", "Gemm", "Einsum", "Attention", "LSTM", "GRU", "RNN")


def sums_products(node: onnx.NodeProto) -> bool:
    return any(product in node.op_type for product in _PRODUCTS)


def fixed_tolerance(absolute: float, relative: float) -> Tolerance:
    """The rule of ``numpy.allclose``, which no measurement widens."""
    if not (0 <= absolute < math.inf and 0 <= relative < math.inf):
        raise InputError("--atol and --rtol take finite numbers that are not negative")
    return Tolerance(f"atol {absolute:g}, rtol {relative:g}", relative, 1.0, absolute)


def choose_tolerance(model: onnx.ModelProto, precision: str, tf32: bool) -> Tolerance:
    """The tolerance of the coarsest arithmetic that the builder or the model itself asks for."""
    names = {"quantised" if precision == "int8" else precision}
    types = {value.type.tensor_type.elem_type for value in model.graph.input}
    types |= {tensor.data_type for tensor in model.graph.initializer}
    for node in (*all_nodes(model.graph), *(n for body in model.functions for n in body.node)):
        if node.op_type == "Cast":
            types |= {field.i for field in node.attribute if field.name == "to"}
        elif node.op_type.endswith("QuantizeLinear"):
            names.add("quantised")
        elif tf32 and sums_products(node):
            names.add("tf32")
    names |= {_TYPES[kind] for kind in types if kind in _TYPES}
    coarsest = max((TOLERANCES[name] for name in names), key=lambda tolerance: tolerance.relative)
    return replace(coarsest, rounding=max(TOLERANCES[name].rounding for name in names))


def typical_magnitude(values: NDArray[Any]) -> float:
    """The root mean square, capped so that a few huge values (a mask's -1e9) hide nothing."""
    sizes = np.abs(values[np.isfinite(values)])
    nonzero = sizes[sizes > 0]
    if nonzero.size == 0:
        return float(np.finfo(np.float32).eps)
    rms = float(np.sqrt(np.mean(np.square(sizes, dtype=np.float64))))
    median = float(np.median(nonzero[:: nonzero.size // 100_000 + 1]))
    return min(rms, max(10 * median, 1.0))
