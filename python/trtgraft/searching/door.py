"""The one door to an engine: the first build, the check, the repair and the tuning."""

from __future__ import annotations

import contextlib
import logging
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import onnx

from onnx_patch import ModelError
from trtgraft.building.builder import building_tensorrt
from trtgraft.building.options import BuildOptions
from trtgraft.building.progress import Progress, silent
from trtgraft.errors import BuildError, CheckError, CudaError, InputError
from trtgraft.inputs import Inputs
from trtgraft.quantising.study import Quantisation, Study
from trtgraft.runtime.engine import runnable_tensorrt
from trtgraft.searching.candidate import Candidate, Verdict
from trtgraft.searching.fixes import is_fixable
from trtgraft.searching.int8 import Int8Search
from trtgraft.searching.repairing import repair
from trtgraft.searching.search import Search
from trtgraft.searching.tuning import keep_faster, tune
from trtgraft.tensorrt import TensorRT

_log = logging.getLogger("trtgraft.build")


@dataclass(frozen=True)
class Found:
    """The best candidate, those that it was timed against, and the seconds of each phase."""

    best: Candidate
    trials: tuple[Candidate, ...]
    phases: Mapping[str, float]
    quantisation: Quantisation | None = None


def find_engine(
    model: onnx.ModelProto, inputs: Inputs, progress: Progress = silent, *, every_harm: bool = False
) -> Found:
    """Builds, checks, repairs and tunes, as far as `inputs.options` ask.

    With `every_harm`, each int8 layer's harm is measured even if the search does not need it.
    """
    options = inputs.options
    tensorrt = runnable_tensorrt() if options.tune else building_tensorrt()
    if options.check == "require" and (reason := tensorrt.can_run()):
        raise CheckError(f"An engine cannot be checked here: {reason}. None was built.")
    if options.precision == "int8" and options.ranges is None:
        return _find_in_int8(model, inputs, tensorrt, progress, every_harm)
    phases: dict[str, float] = {}

    @contextlib.contextmanager
    def phase(name: str) -> Iterator[None]:
        started = time.monotonic()
        yield
        phases[name] = time.monotonic() - started

    trials: tuple[Candidate, ...] = ()
    with contextlib.closing(Search(model, inputs, tensorrt, progress)) as search:
        with phase("build"):
            best = _first(search)
        if options.check == "off":
            best = replace(best, unchecked="the check is off")
        else:
            with phase("check"):
                best = _checked(search, best)
        may_repair = (best.check or not best.unchecked) and options.repair_seconds > 0
        if may_repair and (is_fixable(best.failure) if best.failure else best.is_wrong):
            with phase("repair"):
                best = repair(search, best, options.repair_seconds)
        if options.tune:
            with phase("tune"):
                best, trials = tune(search, best)
        elif options.tune is None and search.on_gpu and _has_speed_ups(best):
            with phase("tune"):
                best, trials = keep_faster(search, best)
    if best.failure and not best.plan:
        raise best.failure
    return Found(best, trials, phases)


def _find_in_int8(
    model: onnx.ModelProto, inputs: Inputs, tensorrt: TensorRT, progress: Progress, every_harm: bool
) -> Found:
    started = time.monotonic()
    study = Study(model, inputs, progress)
    if every_harm:
        study.harms(study.chosen())
    phases = {"calibrate": time.monotonic() - started}

    def in_fp16() -> Candidate:
        options = replace(inputs.options, precision="fp16", tune=bool(inputs.options.tune))
        found = find_engine(model, replace(inputs, options=options), progress)
        phases.update(found.phases)
        return found.best

    search = Search(model, replace(inputs, options=study.options), tensorrt, progress)
    with contextlib.closing(search):
        race = Int8Search(search, study, in_fp16)
        best = race.run()
    phases["int8"] = time.monotonic() - started - sum(phases.values())
    return Found(best, tuple(race.trials), phases, race.result(best))


def accept(verdict: Verdict, options: BuildOptions, otherwise: str) -> None:
    """Raises `CheckError`, which ends in `otherwise`, unless the options let the engine be used."""
    problem, inconclusive, unchecked = verdict
    if options.check == "off":
        return
    if problem and (options.check != "warn" or options.tune):
        raise CheckError(f"{problem} {otherwise}", inconclusive and options.check == "auto")
    if unchecked and options.check == "require":
        raise CheckError(f"The engine was not checked: {unchecked}. {otherwise}")
    if problem:
        _log.warning("%s", problem)
    if unchecked:
        _log.warning("The engine was not checked: %s.", unchecked.rstrip("."))


def _has_speed_ups(best: Candidate) -> bool:
    """Whether it is right, and `auto` chose something in it for speed alone."""
    is_right = best.check is not None and best.check.passed
    chose = best.options.plugins == "auto" and any(e.for_speed for e in best.report.entries)
    return is_right and chose


def _first(search: Search) -> Candidate:
    """Where it fails, a repair or another choice of plugins may still give an engine."""
    try:
        return search.build()
    except (BuildError, InputError, ModelError) as error:
        return Candidate(search.options, failure=error)


def _checked(search: Search, first: Candidate) -> Candidate:
    """With no reference, or an engine that does not open, there is no verdict and no repair."""
    try:
        if not first.failure:
            return search.check(first)
        if is_fixable(first.failure):
            search.expectations.wait()
    except (CudaError, InputError) as error:
        reasons = filter(None, (first.unchecked, str(error).rstrip(".")))
        return replace(first, unchecked="; nor was its graph, on the CPU: ".join(reasons))
    return first
