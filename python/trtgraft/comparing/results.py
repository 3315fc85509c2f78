"""What a comparison found."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from onnx_patch import Entry
from trtgraft.building.profile import Shape, format_shape
from trtgraft.comparing.checks import Check
from trtgraft.comparing.tolerances import Tolerance


def format_shapes(shapes: Mapping[str, Shape]) -> str:
    """Shapes as the shape flags spell them."""
    return ",".join(f"{name}:{format_shape(shape)}" for name, shape in shapes.items())


def format_share(used: float) -> str:
    if math.isinf(used):
        return "beyond"
    return f"{used:.1%}" if used < 10 else f"{used:.3g}x"


@dataclass(frozen=True)
class Case:
    """One set of inputs, and the verdict on each output."""

    name: str
    shapes: Mapping[str, Shape]
    checks: tuple[Check, ...]

    @property
    def passed(self) -> bool:
        return all(self.checks)


@dataclass(frozen=True)
class Culprit:
    """Where the values first go wrong. ``entry`` is None if no replaced node is to blame."""

    explanation: str
    entry: Entry | None = None
    check: Check | None = None


@dataclass(frozen=True)
class Comparison:
    subject: str
    tolerance: Tolerance
    entries: tuple[Entry, ...]
    cases: tuple[Case, ...]
    culprit: Culprit | None

    @property
    def passed(self) -> bool:
        return all(case.passed for case in self.cases)

    @property
    def verdict(self) -> str:
        relation = "agrees with" if self.passed else "differs from"
        return f"{self.subject} {relation} ONNX Runtime (tolerance: {self.tolerance.name})"

    def to_dict(self) -> dict[str, Any]:
        return {
            "passed": self.passed,
            "subject": self.subject,
            "tolerance": self.tolerance.name,
            "replaced": sum(entry.replaced for entry in self.entries),
            "cases": [
                {
                    "name": case.name,
                    "shapes": case.shapes,
                    "passed": case.passed,
                    "outputs": [_check_to_dict(check) for check in case.checks],
                }
                for case in self.cases
            ],
            "culprit": self.culprit and _culprit_to_dict(self.culprit),
        }


def _culprit_to_dict(culprit: Culprit) -> dict[str, Any]:
    return {
        "explanation": culprit.explanation,
        "node": culprit.entry and culprit.entry.node,
        "plugin": culprit.entry and culprit.entry.plugin,
        "output": None if culprit.check is None else _check_to_dict(culprit.check),
    }


def _check_to_dict(check: Check) -> dict[str, Any]:
    worst = check.worst and {
        "index": check.worst.index,
        "expected": _number(check.worst.expected),
        "actual": _number(check.worst.actual),
    }
    return {
        "name": check.output,
        "shape": check.shape,
        "passed": bool(check),
        "tolerance_used": _number(check.used),
        "summary": check.summary,
        "worst": worst,
    }


def _number(value: float) -> float | None:
    """JSON has no NaN and no infinity."""
    return value if math.isfinite(value) else None
