"""What one output has lost, in a form that adds up over sets of inputs."""

from __future__ import annotations

import math
from dataclasses import astuple, dataclass

import numpy as np

from onnx_patch.graph.ir import Array


@dataclass(frozen=True)
class Tally:
    changed: int = 0
    confident: int = 0
    squared_error: float = 0.0
    squared_size: float = 0.0
    rows: int = 0
    squared_drift: float = 0.0
    """Summed over all `rows` of scores: how far the best logit moves against its rivals."""

    def __add__(self, other: Tally) -> Tally:
        return Tally(*(a + b for a, b in zip(astuple(self), astuple(other), strict=True)))

    @property
    def error(self) -> float:
        """Relative, of the numbers behind the answers."""
        if not self.squared_size:
            return math.inf if self.squared_error else 0.0
        return math.sqrt(self.squared_error / self.squared_size)


def of_values(expected: Array, actual: Array) -> Tally:
    if expected.shape != actual.shape:
        return Tally(squared_error=math.inf)
    finite = np.isfinite(expected)
    right, given = expected[finite].astype(np.float64), actual[finite].astype(np.float64)
    error = float(np.square(given - right).sum())
    return Tally(0, 0, math.inf if math.isnan(error) else error, float(np.square(right).sum()))
