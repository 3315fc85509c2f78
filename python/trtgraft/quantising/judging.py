"""Judges int8 with no labels: by the float model's confident answers that change."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import NormalDist

import numpy as np
import onnx

from onnx_patch.graph.ir import Array
from onnx_patch.graph.protos import attributes
from trtgraft.building.options import BuildOptions
from trtgraft.comparing.checks import Check
from trtgraft.comparing.reference import Reference
from trtgraft.comparing.results import Case, Comparison
from trtgraft.comparing.tolerances import Tolerance
from trtgraft.errors import InputError
from trtgraft.inputs import Feeds, shapes_of
from trtgraft.quantising.detections import Outputs, Reader, find_reader, of_detections
from trtgraft.quantising.tally import Tally, of_values

_KEPT_BYTES = 1 << 30
# An answer is confident if its logit leads by this, which makes it e times as likely as the next.
_LEAD = 1.0
_RIVALS, _MOST_ROWS = 4, 1024
# With no change among n answers, the true share is likely under 3 / n.
_RULE_OF_THREE = 3
_LEAST_CONFIDENT_SHARE = 0.1
# Fewer channels are more likely a picture or a flow than scores.
_FEWEST_PIXEL_CLASSES = 5
# An engine rounds otherwise than the simulation, so only the sizes of their errors are alike.
_TIMES_SIMULATED, _ERROR_OF_FP16 = 2.0, 0.03


@dataclass(frozen=True)
class Loss:
    """Of one output. `kind` is what it was taken for."""

    output: str
    shape: tuple[int, ...]
    kind: str
    tally: Tally

    @property
    def share(self) -> float:
        if self.kind == "values" or math.isinf(self.tally.error):
            return self.tally.error
        return self.tally.changed / max(self.tally.confident, 1)

    def __str__(self) -> str:
        if self.kind == "values":
            return f"taken for values: a relative error of {self.share:.2%}"
        counts = f"{self.tally.changed} of {self.tally.confident} confident answers change"
        return f"taken for {self.kind}: {counts} ({self.share:.2%})"

    def is_too_few_for(self, budget: float) -> bool:
        return 0 < self.tally.confident * budget < _RULE_OF_THREE

    def keeps(self, budget: float) -> bool:
        """If the answers are too few to tell, one that is barely confident must be safe enough."""
        tally = self.tally
        if self.is_too_few_for(budget) and tally.squared_drift:
            drift = math.sqrt(tally.squared_drift / tally.rows)
            if NormalDist().cdf(-_LEAD / drift) > budget:
                return False
        return self.share <= budget

    def is_beyond(self, simulated: Loss) -> bool:
        """Whether an engine errs by more than quantisation accounts for."""
        allowed = _TIMES_SIMULATED * simulated.tally.error + _ERROR_OF_FP16
        if self.kind == "detections":
            # One that tips to another class or box counts with its whole score.
            allowed += math.sqrt(1 / max(self.tally.confident, 1))
        return self.tally.error > allowed


def worst(losses: Iterable[Loss]) -> float:
    return max((loss.share for loss in losses), default=0.0)


@dataclass(frozen=True)
class _Measure:
    output: str
    kind: str
    count: Callable[[Outputs, Outputs], Tally]


class Judge:
    """Holds the float model's answers to as many of the sets as fit in a gigabyte."""

    def __init__(
        self, model: onnx.ModelProto, sets: Iterable[Feeds], options: BuildOptions
    ) -> None:
        self._options, self._names = options, [output.name for output in model.graph.output]
        self._choices = _choices(model)
        scores = [name for name, _ in self._choices.values()]
        reference = Reference(model, [*self._names, *scores] if scores else None)
        self.sets: list[Feeds] = []
        self._expected: list[Outputs] = []
        size = 0
        for feeds in sets:
            self.sets.append(feeds)
            self._expected.append(reference.expect(feeds).outputs)
            size += sum(
                np.asarray(a).nbytes for each in (feeds, self._expected[-1]) for a in each.values()
            )
            if size > _KEPT_BYTES:
                break
        self._measures = list(self._choose_measures())
        if not self._measures:
            raise InputError("--judge ignores every output, so nothing is left to judge int8 by.")
        counts = [sum(m.count(e, e).confident for m in self._measures) for e in self._expected]
        self._order = sorted(range(len(counts)), key=lambda index: -counts[index])

    def losses(self, run: Callable[[Feeds], Outputs], count: int | None = None) -> tuple[Loss, ...]:
        """On the `count` sets with the most confident answers, or on all."""
        tallies = [Tally()] * len(self._measures)
        for index in self._order[:count]:
            expected, actual = self._expected[index], run(self.sets[index])
            tallies = [
                t + m.count(expected, actual) for t, m in zip(tallies, self._measures, strict=True)
            ]
        return tuple(
            Loss(each.output, self._expected[0][each.output].shape, each.kind, tally)
            for each, tally in zip(self._measures, tallies, strict=True)
        )

    def comparison(
        self, subject: str, losses: Sequence[Loss], simulated: Sequence[Loss] = ()
    ) -> Comparison:
        budget, checks = self._options.max_loss, []
        for index, loss in enumerate(losses):
            used = loss.share / budget if budget else math.inf if loss.share else 0.0
            check = Check(loss.output, loss.shape, used, str(loss))
            if simulated and loss.is_beyond(simulated[index]):
                errors = f"{loss.tally.error:.1%}, and by {simulated[index].tally.error:.1%}"
                check = replace(check, used=math.inf, summary=f"errs by {errors} when simulated")
            checks.append(check)
        case = Case(f"{len(self.sets)} sets", shapes_of(self.sets[0]), tuple(checks))
        return Comparison(
            subject, Tolerance(f"a loss of {100 * budget:g}%", budget), (), (case,), None
        )

    def _choose_measures(self) -> Iterator[_Measure]:
        told = self._options.judge
        if unknown := [name for name in told if name not in self._names]:
            raise InputError(f"--judge names {unknown[0]!r}, but the outputs are {self._names}.")
        left = [name for name in self._names if told.get(name) != "ignore"]
        may_detect = [name for name in left if told.get(name, "detections") == "detections"]
        if found := find_reader({name: self._expected[0][name] for name in may_detect}):
            names, reader = found
            score = re.search(r"score=([^,]+)", self._options.nms or "")
            count = functools.partial(_of_pictures, reader, float(score[1]) if score else 0.0)
            if not any(count(each, each).confident for each in self._expected):
                raise InputError(
                    "The model detects nothing with confidence in the inputs that are held out, so "
                    "int8 cannot be judged. Give --inputs that show what it was trained on, or if "
                    f"it is no detector, --judge {names[0]}=values."
                )
            yield _Measure("det_boxes" if "det_boxes" in names else names[0], "detections", count)
            left = [name for name in left if name not in names]
        for name in left:
            if told.get(name) == "detections":
                raise InputError(f"--judge: no detections can be read from {name!r}.")
            yield self._measure(name, told.get(name))

    def _measure(self, name: str, told: str | None) -> _Measure:
        arrays = [each[name] for each in self._expected]
        values = _Measure(name, "values", lambda right, given: of_values(right[name], given[name]))
        if told == "values":
            return values
        if arrays[0].dtype.kind in "biu":
            return _Measure(
                name, "labels", functools.partial(_of_labels, name, self._choices.get(name))
            )
        if told and (arrays[0].ndim < 2 or arrays[0].shape[_class_axis(arrays[0])] < 2):
            raise InputError(
                f"--judge: {name!r} of {list(arrays[0].shape)} has no axis of classes."
            )
        if told and not any(_is_confident(a, _class_axis(a)).any() for a in arrays):
            raise InputError(f"--judge: {name!r} gives no confident answer to these --inputs.")
        if told or _looks_like_scores(arrays):
            return _Measure(name, "classes", functools.partial(_of_scores, name))
        return values


def _choices(model: onnx.ModelProto) -> Mapping[str, tuple[str, int]]:
    """For each output that an ArgMax makes, the scores that it chose among, and their axis."""
    producers = {name: node for node in model.graph.node for name in node.output}
    found = {}
    for output in model.graph.output:
        node = producers.get(output.name)
        while node and node.op_type in ("Cast", "Identity", "Reshape", "Squeeze", "Unsqueeze"):
            node = producers.get(node.input[0])
        if node and node.op_type == "ArgMax" and node.input[0] in producers:
            found[output.name] = node.input[0], attributes(node).get("axis", 0)
    return found


def _class_axis(scores: Array) -> int:
    return 1 if scores.ndim > 3 else -1


def _is_shares(scores: Array, axis: int) -> bool:
    return bool(scores.size and scores.min() >= 0 and np.allclose(scores.sum(axis), 1, atol=0.01))


def _is_confident(scores: Array, axis: int) -> Array:
    ranked = np.moveaxis(np.partition(scores.astype(np.float32), -2, axis), axis, 0)
    second, first = ranked[-2], ranked[-1]
    is_shares = _is_shares(scores, axis)
    return np.asarray(first > second * math.exp(_LEAD) if is_shares else first > second + _LEAD)


def _looks_like_scores(arrays: Sequence[Array]) -> bool:
    """In doubt it says no, since a relative error is the stricter measure."""
    first, axis = arrays[0], _class_axis(arrays[0])
    if first.ndim < 2 or first.shape[axis] < 2:
        return False
    is_plain = first.ndim == 2 or (first.ndim > 3 and first.shape[1] >= _FEWEST_PIXEL_CLASSES)
    # Features that follow a Relu, and sizes, have no negative values.
    if not (_is_shares(first, axis) or (is_plain and first.min(initial=0) < 0)):
        return False
    answers = np.concatenate([a.argmax(axis)[_is_confident(a, axis)] for a in arrays])
    total = sum(a.size // a.shape[axis] for a in arrays)
    return answers.size >= _LEAST_CONFIDENT_SHARE * total and np.unique(answers).size > 1


def _of_scores(name: str, expected: Outputs, actual: Outputs) -> Tally:
    right, given = expected[name], actual[name]
    tally, axis = of_values(right, given), _class_axis(right)
    if right.shape != given.shape:
        return tally
    confident = _is_confident(right, axis)
    changed = confident & (right.argmax(axis) != given.argmax(axis))
    drift = (
        _squared_drift(right, given, axis)
        if confident.size <= _MOST_ROWS and math.isfinite(tally.error)
        else np.empty(0)
    )
    counts = int(changed.sum()), int(confident.sum())
    return tally + Tally(*counts, rows=drift.size, squared_drift=float(drift.sum()))


def _squared_drift(expected: Array, actual: Array, axis: int) -> Array:
    both = np.stack([np.moveaxis(each, axis, -1) for each in (expected, actual)]).astype(float)
    logits = np.log(both.clip(np.finfo(np.float16).tiny)) if _is_shares(expected, axis) else both
    best = np.argsort(-logits[0])[..., : _RIVALS + 1]
    with np.errstate(invalid="ignore"):
        moved = np.take_along_axis(logits[1] - logits[0], best, -1)
        return np.asarray(np.square(moved[..., 1:] - moved[..., :1]).mean(-1))


def _of_labels(
    name: str, choice: tuple[str, int] | None, expected: Outputs, actual: Outputs
) -> Tally:
    right, given = expected[name], actual[name]
    if right.shape != given.shape:
        return Tally(squared_error=math.inf)
    confident = np.ones(right.shape, bool)
    if choice and expected[choice[0]].shape[choice[1]] > 1:
        clear = _is_confident(expected[choice[0]], choice[1]).reshape(right.shape)
        confident = clear if clear.any() else confident
    differs = right != given
    return Tally(
        int((differs & confident).sum()), int(confident.sum()), float(differs.sum()), right.size
    )


def _of_pictures(read: Reader, threshold: float, expected: Outputs, actual: Outputs) -> Tally:
    pairs = zip(read(expected), read(actual), strict=True)
    return sum((of_detections(right, given, threshold) for right, given in pairs), Tally())
