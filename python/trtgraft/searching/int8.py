"""Chooses the int8 layers by measurement: the fastest engine that keeps the budget."""

from __future__ import annotations

import contextlib
import logging
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from onnx_patch import ModelError
from onnx_patch.passes.int8.layers import CONVOLUTIONS, PRODUCTS
from trtgraft.errors import BuildError, CudaError, InputError
from trtgraft.quantising.judging import Loss
from trtgraft.quantising.study import Quantisation, Study
from trtgraft.searching.candidate import Candidate, Change, applied
from trtgraft.searching.search import Search
from trtgraft.searching.tuning import MARGIN, time_candidates

_log = logging.getLogger("trtgraft.build")

_MOST_BUILDS = 4
# So little of the work cannot make a difference that is worth a build.
_LEAST_SHARE = 0.05


class Int8Search:
    """`search` has the study's options. `in_fp16` gives the engine to beat, or to fall back on."""

    def __init__(self, search: Search, study: Study, in_fp16: Callable[[], Candidate]) -> None:
        self._search, self._study, self._in_fp16 = search, study, in_fp16
        self._losses: dict[tuple[Change, ...], tuple[Loss, ...]] = {}
        self._is_timed = search.on_gpu and search.options.tune is not False
        self.trials: list[Candidate] = []

    def run(self) -> Candidate:
        plain = self._in_fp16() if self._is_timed else None
        for alternative in self._alternatives():
            if self._is_timed or all(trial.problem for trial in self.trials):
                self._try(plain.repairs if plain else (), alternative)
        right = [trial for trial in self.trials if not trial.problem]
        if plain or not right:
            plain = plain or self._in_fp16()
            choices = (Change("fp16", "precision", "fp16"), *plain.choices)
            self.trials.insert(0, replace(plain, choices=choices))
        best = self._fastest() if right and self._is_timed else (right or self.trials)[0]
        self.trials = [replace(t, plan=b"", prepared=None, chosen=t is best) for t in self.trials]
        return best

    def result(self, best: Candidate) -> Quantisation:
        if best.options.precision != "int8":
            found = self._study.result([*CONVOLUTIONS, *PRODUCTS], ())
            return replace(found, notes=(*found.notes, f"The engine is fp16: {self._why_not()}."))
        spared = _spared(best.choices)
        losses = self._losses.get(best.choices) or self._study.simulated(spared)
        before, after = self.trials[0].milliseconds, best.milliseconds
        has_rival = self.trials[0].options.precision == "fp16"
        speedup = before / after if has_rival and before and after else None
        return replace(self._study.result(spared, losses), speedup=speedup)

    def _why_not(self) -> str:
        if any(not trial.problem for trial in self.trials[1:]):
            return "int8 is no faster on this GPU"
        if self.trials[1:]:
            return "no int8 engine was built and right"
        if self._study.share(()) >= _LEAST_SHARE:
            return "within --max-loss, too little of the work can be in int8"
        return "too little of the work is in layers that suit int8"

    def _alternatives(self) -> Iterator[list[Change]]:
        """In a transformer, int8 products may undo fusions that are worth more."""
        yield []
        if self._study.share(()) - self._study.share(PRODUCTS) >= _LEAST_SHARE:
            yield [Change("no products", "no_int8", PRODUCTS)]

    def _try(self, repairs: Sequence[Change], base: list[Change]) -> None:
        """Builds again for as long as sparing more layers may mend the result."""
        study, at_least = self._study, 0
        while len(self.trials) < _MOST_BUILDS and study.share(_spared(base)) >= _LEAST_SHARE:
            harmful = study.spare(_spared(base), at_least)
            choices = [Change("int8", "precision", "int8"), *base]
            choices += [Change(f"less {len(harmful)} harmful", "no_int8", harmful)] * bool(harmful)
            chosen = study.chosen(_spared(choices))
            is_old = any(study.chosen(_spared(trial.choices)) == chosen for trial in self.trials)
            if is_old or study.share(_spared(choices)) < _LEAST_SHARE:
                return
            _log.info("Building with %d layers in int8", len(chosen))
            self.trials.append(trial := self._attempt(repairs, choices))
            if trial.problem:
                _log.info("  %s", trial.problem.splitlines()[0])
            failure = trial.failure
            text = f"{failure} {failure.details}" if isinstance(failure, BuildError) else ""
            if unbuilt := tuple(filter(study.named_in(text).__contains__, chosen)):
                base = [*base, Change(f"less {len(unbuilt)} unbuilt", "no_int8", unbuilt)]
            elif trial.check and trial.check.failed and math.isfinite(trial.error[-1]):
                at_least = 2 * len(harmful) + 1
            else:
                return

    def _attempt(self, repairs: Sequence[Change], choices: Sequence[Change]) -> Candidate:
        search, study = self._search, self._study
        try:
            candidate = search.build(repairs, choices)
            if search.options.check == "off":
                return replace(candidate, unchecked="the check is off")
            search.progress("Measuring the loss", None)
            with search.open(candidate) as session:
                losses = self._losses[candidate.choices] = study.judge.losses(session.run)
        except (BuildError, CudaError, InputError, ModelError) as error:
            if isinstance(error, CudaError) and error.fatal:
                raise
            options = applied(search.options, [*repairs, *choices])
            return Candidate(options, tuple(repairs), tuple(choices), failure=error)
        subject = "The CPU path" if candidate.prepared else "The engine"
        check = study.judge.comparison(subject, losses, study.simulated(_spared(choices)))
        return replace(candidate, check=replace(check, entries=candidate.report.entries))

    def _fastest(self) -> Candidate:
        """int8 must beat fp16 by more than the timer's noise, as each must the one before."""
        places = [index for index, trial in enumerate(self.trials) if not trial.is_wrong]
        with contextlib.suppress(CudaError):
            times = time_candidates(self._search, [self.trials[index] for index in places])
            for index, milliseconds in zip(places, times, strict=True):
                self.trials[index] = replace(self.trials[index], milliseconds=milliseconds)
        best, *others = (trial for trial in self.trials if not trial.problem)
        for trial in others:
            if trial.milliseconds and trial.milliseconds < MARGIN * (best.milliseconds or 0):
                best = trial
        return best


def _spared(choices: Sequence[Change]) -> list[str]:
    lists = (change.value for change in choices if change.option == "no_int8")
    return [name for names in lists if isinstance(names, tuple) for name in names]
