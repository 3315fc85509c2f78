"""The search for a right engine. Only an engine built as it ships proves a fix."""

from __future__ import annotations

import contextlib
import functools
import logging
import time
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace

from trtgraft.comparing.checks import Check
from trtgraft.comparing.results import Comparison, Culprit
from trtgraft.errors import BuildError, CudaError, InputError
from trtgraft.searching import fixes
from trtgraft.searching.candidate import Candidate, Change, applied
from trtgraft.searching.culprit import Site, explain, locate
from trtgraft.searching.ranges import keep_in_range
from trtgraft.searching.search import Search

_log = logging.getLogger("trtgraft.build")

# The rest of the time limit is kept for the last resorts.
_SHARE_FOR_SEARCHING = 0.75
# A fix is made smaller until the whole repair has taken so many times the first build, or so
# many seconds if that is longer.
_SHRINKING_BUILDS = 3
_SHRINKING_SECONDS = 30


def repair(search: Search, first: Candidate, seconds: float) -> Candidate:
    """The best candidate found. No build starts that would end after `seconds`."""
    _log.info("%s.", first.check.verdict if first.check else "TensorRT cannot compile a region")
    _log.info("Searching for a repair, for at most %.0f s. Ctrl-C stops it.", seconds)
    return _Repairer(search, first, seconds).run()


class _Repairer:
    def __init__(self, search: Search, first: Candidate, seconds: float) -> None:
        self._search, self._best = search, first
        self._started, self._limit = time.monotonic(), seconds
        self._tried: set[str] = set()
        self._ran_out = False
        self._culprit: Culprit | None = None

    def run(self) -> Candidate:
        notes = []
        try:
            self._find_fixes()
            if not self._best.is_wrong:
                self._shrink()
            elif self._ran_out:
                limit = f"{self._limit:.0f} s: see --repair-seconds"
                notes.append(f"The search stopped at its limit of {limit}.")
        except CudaError as error:
            # The GPU is lost to this process, but the engines that it built are not.
            notes.append(f"The search stopped since a trial crashed the GPU: {error}")
        if check := self._best.check:
            check = replace(check, culprit=self._culprit, notes=(*check.notes, *notes))
        return replace(self._best, check=check)

    def _find_fixes(self) -> None:
        search = self._search
        current = self._make_it_build(self._best) if self._best.failure else self._best
        if current and current.is_wrong:
            current = self._keep_in_range(current) or current
        while current and current.check and current.is_wrong and self._may_search():
            flow, case = search.dataflow(current), current.check.smallest_failure
            failed = [check for check in case.checks if check.failed]
            look = functools.partial(self._look, current.repairs, case.name)
            site = locate(flow, failed, look, self._may_search)
            self._culprit = self._culprit or explain(flow, site)
            _log.info("%s", explain(flow, site).explanation)
            changes = fixes.for_site(flow, site, current.options) if site.wrong else ()
            current = self._fix(current, case.name, site, changes)
        for resort in fixes.last_resorts(search.options, search.on_gpu):
            if self._best.is_wrong and self._has_time(self._limit):
                self._attempt([*self._best.repairs, resort])

    def _make_it_build(self, first: Candidate) -> Candidate | None:
        for change in fixes.for_failed_build(self._search.dataflow(first), first.failure):
            if self._may_search() and (candidate := self._attempt([change])):
                return candidate
        return None

    def _keep_in_range(self, base: Candidate) -> Candidate | None:
        search = self._search
        if search.options.precision != "fp16" or not self._may_search():
            return None
        search.progress("Measuring the ranges of the values", None)
        try:
            change = keep_in_range(search.expectations.model, search.inputs.sets.values())
        except InputError:
            return None
        return self._attempt([*base.repairs, change]) if change else None

    def _fix(
        self, base: Candidate, case: str, site: Site, changes: Iterable[Change]
    ) -> Candidate | None:
        """The first candidate in which the site is right. The model may have another fault too."""
        for change in changes:
            if not self._may_search():
                break
            repairs = [*base.repairs, change]
            is_new = repr(applied(self._search.options, repairs)) not in self._tried
            if not (is_new and (candidate := self._attempt(repairs))):
                continue
            if not candidate.is_wrong:
                return candidate
            checks = _checks_on(candidate.check, case)
            if site.marked and self._may_search():
                with contextlib.suppress(BuildError):
                    checks.update(self._look(repairs, case, site.marked))
            if any(checks.get(check.output) for check in site.wrong):
                return candidate
        return None

    def _shrink(self) -> None:
        """Tries to do without half of the repairs, then without quarters, and so on."""
        allowed = max(_SHRINKING_BUILDS * self._search.seconds[0], _SHRINKING_SECONDS)
        best = self._best
        pending = [_taken_apart(best.repairs)]
        while pending and self._has_time(min(allowed, self._limit)):
            dropped = pending.pop(0)
            rest = [part for part in _taken_apart(best.repairs) if part not in dropped]
            candidate = self._attempt(_put_together(rest)) if rest else None
            if candidate and candidate.error <= best.error:
                best = self._best = candidate
            elif len(dropped) > 1:
                pending += [dropped[: len(dropped) // 2], dropped[len(dropped) // 2 :]]

    def _attempt(self, repairs: Sequence[Change]) -> Candidate | None:
        """None if it does not build or run."""
        self._announce(f"trying {_summary(repairs)}")
        candidate = self._search.attempt(repairs)
        self._tried.add(repr(candidate.options))
        if candidate.error < self._best.error:
            self._best = candidate
        return None if candidate.failure else candidate

    def _look(
        self, repairs: Sequence[Change], case: str, names: Collection[str]
    ) -> Mapping[str, Check]:
        self._announce(f"marking {len(names)} tensors as outputs")
        checks = self._search.look(repairs, case, names)
        wrong = [name for name in names if name in checks and checks[name].failed]
        _log.info("  Wrong: %s", ", ".join(wrong) or "none")
        return checks

    def _announce(self, step: str) -> None:
        elapsed = time.monotonic() - self._started
        _log.info("Build %d, after %.0f s: %s", len(self._search.seconds) + 1, elapsed, step)

    def _may_search(self) -> bool:
        return self._has_time(_SHARE_FOR_SEARCHING * self._limit)

    def _has_time(self, limit: float) -> bool:
        """The next build is taken to last as long as the latest."""
        fits = time.monotonic() - self._started + self._search.seconds[-1] < limit
        self._ran_out |= not fits
        return fits


def _checks_on(comparison: Comparison | None, case: str) -> dict[str, Check]:
    cases = comparison.cases if comparison else ()
    return {check.output: check for each in cases if each.name == case for check in each.checks}


def _taken_apart(repairs: Iterable[Change]) -> list[Change]:
    """Each barrier alone, since each costs time. Nodes stay fp32 together or not at all."""
    parts = []
    for change in repairs:
        if change.option == "barriers" and isinstance(change.value, tuple):
            parts += [replace(change, value=(name,)) for name in change.value]
        else:
            parts.append(change)
    return parts


def _put_together(parts: Iterable[Change]) -> list[Change]:
    """The inverse of `_taken_apart`."""
    repairs: dict[tuple[str, str], Change] = {}
    for part in parts:
        earlier = repairs.get((part.reason, part.option))
        if earlier and isinstance(earlier.value, tuple) and isinstance(part.value, tuple):
            part = replace(part, value=earlier.value + part.value)
        repairs[part.reason, part.option] = part
    return list(repairs.values())


def _summary(repairs: Sequence[Change]) -> str:
    """Short enough for one line."""
    parts = []
    for change in repairs:
        names = change.value if isinstance(change.value, tuple) else ()
        more = f" and {len(names) - 1} more" if len(names) > 1 else ""
        parts.append(replace(change, value=names[:1] or change.value).flags + more)
    return ", ".join(parts)
