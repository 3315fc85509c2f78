"""Chooses the plugins by measurement: the fastest engine whose values are right."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace

from onnx_patch import ModelError
from onnx_patch.graph.protos import all_nodes
from trtgraft.building.preparation import prepare
from trtgraft.errors import CudaError, InputError
from trtgraft.runtime.timing import ALONE, time_in_turns
from trtgraft.searching.candidate import Candidate, Change, applied
from trtgraft.searching.search import Search

_log = logging.getLogger("trtgraft.build")

# A later alternative must win by more than the timer's noise, so ties go to the earlier one.
MARGIN = 0.99
_SECONDS_PER_TIMING = 0.6
# On a detector, 7 were no faster and took more memory.
_AUX_STREAMS = 3


def tune(search: Search, first: Candidate) -> tuple[Candidate, tuple[Candidate, ...]]:
    """The winner, or `first` if no alternative is right, and all that were tried."""
    race = _Race(search, first)
    for choices in _alternatives(race.trials):
        race.enter(choices)
    if search.options.aux_streams is None:
        race.enter([*race.best.choices, Change("side by side", "aux_streams", _AUX_STREAMS)])
    return race.result()


def keep_faster(search: Search, first: Candidate) -> tuple[Candidate, tuple[Candidate, ...]]:
    """Our thresholds were measured on one GPU with one TensorRT, so this one gets its say."""
    race = _Race(search, first)
    # The engine in hand is right, whatever becomes of the GPU.
    with contextlib.suppress(CudaError):
        race.enter([])
        race.enter([Change("no speed-ups", "plugins", "required")])
    return race.result()


def time_candidates(search: Search, rivals: Sequence[Candidate]) -> list[float]:
    """The median milliseconds of each."""
    search.progress("Timing", None)
    with contextlib.ExitStack() as stack:
        sessions = [stack.enter_context(search.open(each)) for each in rivals]
        timings = time_in_turns(sessions, search.inputs.usual, _SECONDS_PER_TIMING)
    return [timing.median for timing in timings]


def _alternatives(trials: list[Candidate]) -> Iterator[Sequence[Change]]:
    """The policies, then the fastest of them less one rule at a time. `trials` grows meanwhile."""
    yield [Change(ALONE, "plugins", "none")]
    for policy in ("required", "auto", "all"):
        yield [Change(f"--plugins {policy}", "plugins", policy)]

    def leader() -> Candidate:
        grafted = [trial for trial in trials if trial.options.plugins in ("auto", "all")]
        return min(grafted or trials, key=lambda trial: trial.milliseconds or float("inf"))

    # A node that TensorRT computes wrongly is never handed back: its error might pass as rounding.
    entries = leader().report.entries
    for rule in dict.fromkeys(entry.rule for entry in entries if entry.for_speed):
        own = [entry for entry in entries if entry.rule == rule and entry.replaced]
        nodes = tuple(entry.node for entry in own if entry.for_speed)
        is_whole = len(nodes) == len(own)
        yield [*leader().choices, Change(f"less {rule}", "keep", (rule,) if is_whole else nodes)]
    yield [*leader().choices, Change("unfused", "fuse", False)]


class _Race:
    """Times each newcomer beside the best so far. All keep the repairs that `first` needed."""

    def __init__(self, search: Search, first: Candidate) -> None:
        self.trials: list[Candidate] = []
        self.best = first
        self._search, self._first = search, first
        self._seen: set[tuple[int | None, frozenset[tuple[str, ...]]]] = set()

    def enter(self, choices: Sequence[Change]) -> None:
        search, first = self._search, self._first
        options = applied(search.options, [*first.repairs, *choices])
        # Different options often give the same graph. One that gives none fails again below.
        with contextlib.suppress(InputError, ModelError):
            graph = prepare(search.model, options, search.tensorrt).model.graph
            nodes = frozenset((node.op_type, *node.output) for node in all_nodes(graph))
            if (options.aux_streams, nodes) in self._seen:
                return
            self._seen.add((options.aux_streams, nodes))
        if options == first.options:
            candidate = replace(first, choices=tuple(choices))
        else:
            _log.info("Trying %s", " ".join(change.flags for change in choices))
            candidate = replace(search.attempt(first.repairs, choices), unchecked=first.unchecked)
        if not candidate.problem:
            candidate = self._timed(candidate)
        self.trials.append(replace(candidate, plan=b"", prepared=None))

    def result(self) -> tuple[Candidate, tuple[Candidate, ...]]:
        trials = (replace(each, chosen=each.choices == self.best.choices) for each in self.trials)
        return self.best, tuple(trials)

    def _timed(self, candidate: Candidate) -> Candidate:
        rivals = [candidate, *([self.best] if self.best.milliseconds else [])]
        mine, *others = time_candidates(self._search, rivals)
        candidate = replace(candidate, milliseconds=mine)
        for index, trial in enumerate(self.trials):
            # Times that were taken in turns give the fairest ratio.
            if others and trial.choices == self.best.choices:
                self.trials[index] = replace(trial, milliseconds=others[0])
        if all(mine < MARGIN * other for other in others):
            self.best = candidate
        return candidate
