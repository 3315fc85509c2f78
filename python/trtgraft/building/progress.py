"""Reporting a build's progress, and stopping it."""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from trtgraft.tensorrt import TensorRT

# Takes what is being done, and the finished fraction when that is known.
Progress = Callable[[str, float | None], None]

_Result = TypeVar("_Result")
_SECONDS_BETWEEN_REPORTS = 0.1
_SECONDS_TO_STOP = 5.0


def silent(description: str, fraction: float | None) -> None:
    """The `Progress` that shows nothing."""


class Monitor:
    """Runs TensorRT's builder on a thread, so that the caller sees progress and Ctrl-C."""

    def __init__(self, tensorrt: TensorRT, config: Any) -> None:
        self._phases: dict[str, list[int]] = {}
        self._stop = threading.Event()
        self._can_stop = hasattr(tensorrt.module, "IProgressMonitor")
        if self._can_stop:
            config.progress_monitor = _monitor(tensorrt, self._phases, self._stop)

    def run(self, work: Callable[[], _Result], progress: Progress) -> _Result:
        outcome: Future[_Result] = Future()
        finished = threading.Event()

        def target() -> None:
            try:
                outcome.set_result(work())
            except BaseException as error:
                outcome.set_exception(error)
            finished.set()

        # Not a daemon: a builder that outlives the interpreter aborts the process when it logs.
        threading.Thread(target=target, name="trtgraft-build", daemon=False).start()
        try:
            progress(*self._state())
            while not finished.wait(_SECONDS_BETWEEN_REPORTS):
                progress(*self._state())
        except BaseException:
            self._stop.set()
            finished.wait(_SECONDS_TO_STOP if self._can_stop else 0)
            raise
        return outcome.result()

    def _state(self) -> tuple[str, float | None]:
        phases = list(self._phases.items())
        if not phases:
            return "Building the engine", None
        fraction = 0.0
        for _, (done, steps) in reversed(phases):
            fraction = min((done + fraction) / max(steps, 1), 1.0)
        return phases[:2][-1][0], fraction


def _monitor(tensorrt: TensorRT, phases: dict[str, list[int]], stop: threading.Event) -> object:
    class Phases(tensorrt.module.IProgressMonitor):  # type: ignore[misc, name-defined]
        def phase_start(self, name: str, parent: str | None, steps: int) -> None:
            phases[name] = [0, steps]

        def step_complete(self, name: str, step: int) -> bool:
            if name in phases:
                phases[name][0] = step + 1
            return not stop.is_set()

        def phase_finish(self, name: str) -> None:
            phases.pop(name, None)

    return Phases()
