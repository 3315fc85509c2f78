"""What a comparison found."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from onnx_patch import Entry
from trtgraft.building.profile import Shape
from trtgraft.comparing.checks import Check, Outcome
from trtgraft.comparing.tolerances import Tolerance


def format_share(used: float) -> str:
    if math.isinf(used):
        return "beyond"
    return f"{used:.1%}" if used < 10 else f"{used:.3g}x"


def _worst(outcomes: Iterable[Outcome]) -> Outcome:
    return max(outcomes, key=list(Outcome).index, default=Outcome.PASSED)


@dataclass(frozen=True)
class Case:
    """One set of inputs, and the verdict on each output."""

    name: str
    shapes: Mapping[str, Shape]
    checks: tuple[Check, ...]

    @property
    def passed(self) -> bool:
        return all(self.checks)

    @property
    def failed(self) -> bool:
        return any(check.failed for check in self.checks)


@dataclass(frozen=True)
class Culprit:
    """Where the values first go wrong. ``entry`` is None if no replaced node is to blame."""

    explanation: str
    entry: Entry | None = None
    check: Check | None = None
    node: str | None = None
    """Its name in the user's file, if one node is to blame, whether replaced or not."""


@dataclass(frozen=True)
class Layer:
    """`share` is of all multiply-adds. `harm` is the outputs' error with it alone in int8."""

    name: str
    op_type: str
    share: float
    is_int8: bool
    harm: float | None = None


@dataclass(frozen=True)
class Comparison:
    """What was found. `notes` say what was assumed, and what limits the result."""

    subject: str
    tolerance: Tolerance
    entries: tuple[Entry, ...]
    cases: tuple[Case, ...]
    culprit: Culprit | None
    notes: tuple[str, ...] = ()
    unmatched: tuple[str, ...] = ()
    """The names in `keep` that are neither a rule nor a node."""

    @property
    def outcome(self) -> Outcome:
        """Equal to "passed", "inconclusive" or "failed": the worst of any output."""
        return _worst(check.outcome for case in self.cases for check in case.checks)

    @property
    def passed(self) -> bool:
        return self.outcome is Outcome.PASSED

    @property
    def failed(self) -> bool:
        return self.outcome is Outcome.FAILED

    @property
    def smallest_failure(self) -> Case:
        """The failed case that is quickest to run again."""
        failed = (case for case in self.cases if case.failed)
        return min(failed, key=lambda case: sum(map(math.prod, case.shapes.values())))

    @property
    def verdict(self) -> str:
        relation = {
            Outcome.PASSED: "agrees with ONNX Runtime",
            Outcome.INCONCLUSIVE: "cannot be judged on these inputs, which is inconclusive",
            Outcome.FAILED: "differs from ONNX Runtime",
        }[self.outcome]
        return f"{self.subject} {relation} (tolerance: {self.tolerance.name})"

    def to_dict(self) -> dict[str, Any]:
        return {
            "passed": self.passed,
            "outcome": self.outcome.value,
            "notes": list(self.notes),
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
        "node": culprit.node,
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
        "outcome": check.outcome.value,
        "tolerance_used": _number(check.used),
        "summary": check.summary,
        "worst": worst,
    }


def _number(value: float) -> float | None:
    """JSON has no NaN and no infinity."""
    return value if math.isfinite(value) else None
