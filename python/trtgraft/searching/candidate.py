"""One way to build a model, with what is known of it so far."""

from __future__ import annotations

import shlex
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from onnx_patch import PatchResult, Report
from onnx_patch.graph.profile import Profile
from trtgraft.building.options import BuildOptions
from trtgraft.comparing.results import Comparison

_FLAGS = {
    "aux_streams": "--aux-streams",
    "barriers": "--barrier",
    "fp32": "--fp32",
    "fuse": "--no-fuse",
    "keep": "--keep",
    "no_int8": "--no-int8",
    "optimization_level": "--optimization-level",
    "plugins": "--plugins",
}


@dataclass(frozen=True)
class Change:
    """`option` is a keyword of `build`. A tuple of names adds to its list, and else it is set."""

    reason: str
    option: str
    value: tuple[str, ...] | int | str

    @property
    def flags(self) -> str:
        if self.option == "precision":
            return f"--{self.value}"
        if isinstance(self.value, bool):
            return _FLAGS[self.option]
        values = self.value if isinstance(self.value, tuple) else (str(self.value),)
        return shlex.join(word for value in values for word in (_FLAGS[self.option], value))

    def to_dict(self) -> dict[str, Any]:
        return vars(self) | {"flags": self.flags}


def applied(options: BuildOptions, changes: Iterable[Change]) -> BuildOptions:
    for change in changes:
        value: Any = change.value
        if isinstance(value, tuple):
            value = tuple(dict.fromkeys((*getattr(options, change.option), *value)))
        options = replace(options, **{change.option: value})
    return options


class Verdict(NamedTuple):
    """What decides whether an engine is used. It is plain data, to be cached beside the engine."""

    problem: str | None
    inconclusive: bool
    unchecked: str | None


@dataclass(frozen=True)
class Candidate:
    """`options` are the user's, after the `repairs` and then the `choices` that tuning made."""

    options: BuildOptions
    repairs: tuple[Change, ...] = ()
    choices: tuple[Change, ...] = ()
    report: Report = field(default_factory=Report)
    profile: Profile = field(default_factory=dict)
    precision: str = ""
    """What the engine really computes in, such as "int8 and fp16"."""
    prepared: PatchResult | None = field(default=None, repr=False)
    """Kept where no engine can run, to run on the CPU path in its place."""
    plan: bytes = field(default=b"", repr=False)
    failure: Exception | None = None
    """Why there is no engine."""
    check: Comparison | None = None
    unchecked: str | None = None
    """Why the engine itself was not checked."""
    milliseconds: float | None = None
    chosen: bool = False

    @property
    def name(self) -> str:
        return ", ".join(change.reason for change in self.choices) or "trtgraft"

    @property
    def flags(self) -> str:
        """With the user's own, these repeat the candidate."""
        return " ".join(change.flags for change in (*self.repairs, *self.choices))

    @property
    def is_wrong(self) -> bool:
        return self.failure is not None or (self.check is not None and self.check.failed)

    @property
    def problem(self) -> str | None:
        """Why it has no engine, or what its check found."""
        if self.check is None or self.check.passed:
            return str(self.failure) if self.failure else None
        checks = [check for case in self.check.cases for check in case.checks if not check]
        worst = next((check for check in checks if check.failed), checks[0])
        return f"{self.check.verdict}. '{worst.output}': {worst.summary}"

    @property
    def verdict(self) -> Verdict:
        if not (self.check and self.problem):
            return Verdict(self.problem, False, self.unchecked)
        if not self.check.failed:
            advice = "Give real data with --inputs"
            advice += ", or build in fp32." if self.options.precision != "fp32" else "."
        else:
            advice = f"{self.check.culprit.explanation} " if self.check.culprit else ""
            advice += "Try --plugins none, another --optimization-level, or more --repair-seconds."
        return Verdict(f"{self.problem}. {advice}", not self.check.failed, self.unchecked)

    @property
    def error(self) -> tuple[bool, bool, int, float]:
        """Less is better."""
        cases = self.check.cases if self.check else ()
        failed = [check.used for case in cases for check in case.checks if check.failed]
        return bool(self.failure), bool(self.problem), len(failed), max(failed, default=0)
