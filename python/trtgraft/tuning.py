"""Chooses the plugins by measurement: the fastest engine whose values are right."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, replace

import onnx

from onnx_patch import ModelError, Report
from trtgraft.building import BuildOptions, Progress
from trtgraft.building.builder import build_plan, building_host
from trtgraft.building.graphs import all_nodes
from trtgraft.building.preparation import Preparation, prepare
from trtgraft.comparing.comparison import expect, judge
from trtgraft.comparing.tolerances import choose_tolerance
from trtgraft.errors import BuildError, CheckError, InputError
from trtgraft.inputs import Inputs
from trtgraft.repairing.checking import Checked
from trtgraft.runtime import Session
from trtgraft.runtime.engine import runnable_host
from trtgraft.timing import ALONE, time_in_turns

# A later alternative must win by more than the timer's noise, so ties go to TensorRT alone.
_MARGIN = 0.99
_SECONDS_PER_TIMING = 0.6


@dataclass(frozen=True)
class Trial:
    """One alternative, with its time or with why it is out."""

    name: str
    options: BuildOptions
    report: Report
    milliseconds: float | None = None
    problem: str | None = None
    chosen: bool = False


def tune(
    model: onnx.ModelProto, inputs: Inputs, progress: Progress
) -> tuple[Checked, tuple[Trial, ...]]:
    """Builds each alternative, checks it as `compare` does, and times it at the usual shapes."""
    runnable_host()
    with contextlib.closing(_Contest(model, inputs, progress)) as contest:
        for name, alternative in _alternatives(model, inputs.options, contest.trials):
            contest.enter(name, alternative)
    if contest.best is None:
        problems = "".join(f"\n  {trial.name}: {trial.problem}" for trial in contest.trials)
        raise CheckError(
            "No alternative builds and agrees with ONNX Runtime, so no engine was written. "
            f"Build without --tune to find a repair, and then tune with its flags.{problems}"
        )
    winner, engine = contest.best
    return engine, tuple(replace(trial, chosen=trial is winner) for trial in contest.trials)


def _alternatives(
    model: onnx.ModelProto, options: BuildOptions, trials: list[Trial]
) -> Iterator[tuple[str, BuildOptions]]:
    """The policies, then the fastest of them less one rule at a time. `trials` grows meanwhile."""
    yield ALONE, replace(options, plugins="none")
    for policy in ("required", "auto", "all"):
        yield f"--plugins {policy}", replace(options, plugins=policy)

    def leader() -> Trial:
        grafted = [trial for trial in trials if trial.options.plugins in ("auto", "all")]
        return min(grafted or trials, key=lambda trial: trial.milliseconds or float("inf"))

    # A node that TensorRT computes wrongly is never handed back: its error might pass as rounding.
    required = prepare(model, replace(options, plugins="required"), None).report
    needed = {entry.node for entry in required.entries if entry.replaced}
    optional: dict[str, list[str]] = {}
    for entry in leader().report.entries:
        if entry.replaced and entry.node not in needed:
            optional.setdefault(entry.rule, []).append(entry.node)
    for rule, nodes in optional.items():
        base = leader()
        yield f"{base.name}, less {rule}", replace(base.options, keep=(*base.options.keep, *nodes))
    base = leader()
    yield f"{base.name}, unfused", replace(base.options, fuse=False)


class _Contest:
    """Holds one engine open, the best so far, and times each newcomer beside it."""

    def __init__(self, model: onnx.ModelProto, inputs: Inputs, progress: Progress) -> None:
        self.trials: list[Trial] = []
        self.best: tuple[Trial, Checked] | None = None
        self._model, self._inputs, self._progress = model, inputs, progress
        self._host = building_host()
        self._champion: Session | None = None
        self._expectations = expect(model, inputs)
        self._seen: set[frozenset[tuple[str, ...]]] = set()

    def enter(self, name: str, options: BuildOptions) -> None:
        def progress(step: str, fraction: float | None) -> None:
            self._progress(f"{name}: {step}", fraction)

        try:
            progress("Patching the model", None)
            prepared = prepare(self._model, options, self._host)
            if not self._is_new(prepared):
                return
            plan, report = build_plan(prepared, progress), prepared.report
        # A node may have no standard form, or a plugin may take in the tensor of a barrier.
        except (BuildError, InputError, ModelError) as error:
            self.trials.append(Trial(name, options, Report(), problem=str(error)))
            return
        progress("Checking and timing", None)
        tolerance = choose_tolerance(self._model, options.precision, options.tf32)
        with Session(plan, allow_host_code=options.embed_plugins) as session:
            check = judge(
                self._expectations,
                session,
                tolerance,
                entries=report.entries,
                notes=self._inputs.notes,
            )
            engine = Checked(plan, report, check)
            if check.failed:
                self.trials.append(Trial(name, options, report, problem=engine.problem))
                return
            rivals = [session, self._champion] if self._champion else [session]
            mine, *others = time_in_turns(rivals, self._inputs.usual, _SECONDS_PER_TIMING)
            self.trials.append(Trial(name, options, report, mine.median))
            if all(mine.median < _MARGIN * other.median for other in others):
                self.close()
                self._champion = Session(plan, allow_host_code=options.embed_plugins)
                self.best = self.trials[-1], engine

    def close(self) -> None:
        if self._champion:
            self._champion.close()

    def _is_new(self, prepared: Preparation) -> bool:
        """Different options often give the same graph."""
        nodes = frozenset((node.op_type, *node.output) for node in all_nodes(prepared.model.graph))
        known = nodes in self._seen
        self._seen.add(nodes)
        return not known
