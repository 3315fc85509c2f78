"""Judges outputs, and tells an error that the model makes of rounding from a wrong engine."""

import functools
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import replace

import numpy as np

from trtgraft.comparing.checks import Array, Check, Outcome, as_real
from trtgraft.comparing.kinds import Rules
from trtgraft.comparing.kinds.kind import Answers
from trtgraft.comparing.kinds.values import commonest
from trtgraft.comparing.tolerances import TOLERANCES

_PROVES_LITTLE = "which proves little: try other --inputs"
_AVOIDABLE = "rounding may be the cause, but float32 between the layers would avoid it"
# Rounding that decides something, as a rank or a quantised level, does so only in some runs.
_ROUNDED_RUNS = 4
# How many times the errors of simulated rounding an engine's may be. The worst element varies
# more from one run to the next than the errors as a whole.
_BULK_MARGIN = 3
_WORST_MARGIN = 6
# An engine still passes with errors up to this share of those of a constant output.
_STILL_TELLS = 0.1
_VALUES_OF_A_VARIED_OUTPUT = 8


class Yardstick:
    """Judges by one tolerance. What that needs measured is measured at its first use, and kept.

    `right` has the reference's results, and `rerun(step, least)` gives them with rounding.
    """

    def __init__(
        self, rules: Rules, right: Answers, rerun: Callable[[float, bool], dict[str, Array]]
    ) -> None:
        self._rules, self._right, self._rerun = rules, right, rerun
        self._results, self._tolerance = right.reference, right.tolerance
        self._constants: dict[str, Check] = {}
        self._rounded: list[dict[str, Check]] = []
        self._mishap = ""
        self._runs = _ROUNDED_RUNS if self._tolerance.rounding else 0

    def check(self, names: Collection[str], actual: Mapping[str, Array]) -> dict[str, Check]:
        checks = self._judge(names, actual)
        return {name: self._rule(check, actual.get(name)) for name, check in checks.items()}

    def _judge(self, names: Collection[str], actual: Mapping[str, Array]) -> dict[str, Check]:
        return self._rules.judge(replace(self._right, names=list(names), actual=actual))

    def _rule(self, check: Check, actual: Array | None) -> Check:
        name = check.output
        if check and math.prod(check.shape) == 0:
            return replace(check, summary=f"{check.summary}, {_PROVES_LITTLE}")
        if check and self._tolerance.unexplained < check.bulk <= 1 and self._is_unexplained(check):
            summary = f"{check.summary}; that is more than its quantisation accounts for"
            return replace(check, used=check.bulk / self._tolerance.unexplained, summary=summary)
        if check and check.worst and self._is_flat(name):
            summary = f"{check.summary}; a constant would pass too, {_PROVES_LITTLE}"
            return replace(check, summary=summary)
        if not check.failed or actual is None:
            return check
        if math.isfinite(check.used):
            ruled = _weigh_errors(check, self._constant(name), self._samples(name))
            if ruled.failed or (not ruled and _is_wiped(self._results[name], actual)):
                return replace(check, summary=check.summary + self._mishap)
            if not ruled and self._is_avoidable(name):
                return replace(check, summary=f"{check.summary}; {_AVOIDABLE}")
            return ruled
        if actual.shape != check.shape and not np.any(actual != actual):
            return _weigh_shape(check, actual.shape, (each.shape for each in self._samples(name)))
        return check

    def _is_unexplained(self, check: Check) -> bool:
        samples = self._samples(check.output)
        return all(check.bulk > _BULK_MARGIN * each.bulk for each in samples) and not self._mishap

    def _is_avoidable(self, name: str) -> bool:
        """Whether an engine of this precision can pass, by keeping more of its steps in float32."""
        return self._tolerance.rounding > TOLERANCES["fp32"].rounding and bool(
            self._least.get(name)
        )

    @functools.cached_property
    def _least(self) -> dict[str, Check]:
        return self._run_rounded(least=True)

    def _is_flat(self, name: str) -> bool:
        expected = self._results[name]
        if expected.size < 2:
            return False
        if expected.dtype.kind == "f":
            # Most outputs are settled by their range, without a second pass over the errors.
            low, high = float(expected.min()), float(expected.max())
            largest = max(-low, high)
            if high - low > 2 * self._tolerance.allowance(np.array(largest), largest):
                return False
        return bool(self._constant(name))

    def _constant(self, name: str) -> Check:
        """The check of an output that is the same everywhere, as when noise saturates a model."""
        if name not in self._constants:
            expected = self._results[name]
            reals = as_real(expected)
            whole = reals.size > 0 and np.array_equal(reals, np.floor(reals))
            value = commonest(expected) if whole else np.median(reals) if reals.size > 1 else 0
            constant = {name: np.full_like(expected, value)}
            answers = replace(self._right, names=[name], actual=constant, alternatives=None)
            self._constants |= self._rules.judge(answers)
        return self._constants[name]

    def _samples(self, name: str) -> Iterator[Check]:
        """The checks of runs with simulated rounding. Each has the shape that its run gave."""
        for index in range(self._runs):
            if index == len(self._rounded):
                self._rounded.append(self._run_rounded())
            if name in self._rounded[index]:
                yield self._rounded[index][name]

    def _run_rounded(self, least: bool = False) -> dict[str, Check]:
        try:
            results = self._rerun(self._tolerance.rounding, least)
        except Exception as error:  # A run that goes astray accounts for nothing.
            self._mishap = f"; rounding could not be simulated: {error}"
            return {}
        for name in self._right.names:
            expected, found = self._results[name], results[name]
            # Unlike real rounding, the simulation can take a probability past 1, and so make NaN.
            if found.dtype.kind == "f" and found.shape == expected.shape:
                results[name] = np.where(np.isfinite(found), found, expected)
        checks = self._judge(self._right.names, results)
        return {n: replace(check, shape=results[n].shape, heat=None) for n, check in checks.items()}


def _weigh_errors(check: Check, constant: Check, rounded: Iterable[Check]) -> Check:
    """Rules on a check that failed by a finite amount.

    `constant` judges an output that says nothing. `rounded` judge runs of the reference with
    simulated rounding, and are taken only until they account for the errors.
    """
    used = bulk = 0.0
    for sample in rounded:
        # Where rounding changes an output's shape, it may move any of its elements.
        if sample.shape != check.shape and not math.isfinite(sample.used):
            sample = constant
        if math.isfinite(sample.used):
            used, bulk = max(used, sample.used), max(bulk, sample.bulk)
        if check.used <= _WORST_MARGIN * used and check.bulk <= max(_BULK_MARGIN * bulk, 1):
            tells = check.bulk <= max(_STILL_TELLS * constant.bulk, 1)
            return replace(
                check,
                summary=f"{check.summary}; simulated rounding uses {used:.3g}x the tolerance",
                ruling=Outcome.PASSED if tells else Outcome.INCONCLUSIVE,
            )
    return check


def _is_wiped(expected: Array, actual: Array) -> bool:
    """Rounding may scramble a varied output, but does not make it a constant."""
    is_constant = bool((actual == actual.flat[:1]).all())
    return is_constant and np.unique(expected).size >= _VALUES_OF_A_VARIED_OUTPUT


def _weigh_shape(check: Check, shape: tuple[int, ...], rounded: Iterable[tuple[int, ...]]) -> Check:
    """Rules on an output of another `shape`, such as a list of all that passes a threshold."""
    expected = math.prod(check.shape)
    for sample in rounded:
        change = abs(math.prod(sample) - expected)
        if (
            len(shape) == len(sample)
            and 0 < abs(math.prod(shape) - expected) <= _BULK_MARGIN * change
        ):
            summary = f"{check.summary}; simulated rounding gives {list(sample)}"
            return replace(check, summary=summary, ruling=Outcome.INCONCLUSIVE)
    return check
