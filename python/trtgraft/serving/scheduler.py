"""Hands waiting requests to execution contexts, merged where they can be."""

import asyncio
import contextlib
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from trtgraft.errors import CudaError
from trtgraft.runtime import Session
from trtgraft.serving.batching import BatchPlan, run_merged
from trtgraft.serving.metrics import ModelMetrics
from trtgraft.serving.tensors import Tensors

_Outcome = Tensors | Exception
_Shapes = tuple[tuple[int, ...], ...]

# Waking a thread and being woken by it can cost as much as a run this short.
_QUICK_SECONDS = 0.0005
_QUICK_RUNS_TO_TRUST = 8
_MOST_TIMED_SHAPES = 1024


@dataclass(slots=True)
class _Job:
    feeds: Tensors
    rows: int
    row_shapes: dict[str, tuple[int, ...]] | None
    """None for a request that runs alone."""
    answer: asyncio.Future[_Outcome]
    queued_at: float
    alone: bool


class Scheduler:
    """One thread for each context.

    No request waits for company: batches form from what queued up while every context was busy.
    A request that has the server to itself, in shapes that have been quick, runs on the event loop.
    """

    def __init__(
        self,
        sessions: Sequence[Session],
        plan: BatchPlan,
        metrics: ModelMetrics,
        on_fatal: Callable[[CudaError], None],
    ) -> None:
        self._plan = plan
        self._first_session = sessions[0]
        self._quick_runs: dict[_Shapes, int] = {}
        self._metrics = metrics
        self._on_fatal = on_fatal
        self._waiting: deque[_Job] = deque()
        self._changed = threading.Condition(threading.Lock())
        self._closed = False
        self._threads = [
            threading.Thread(target=self._work, args=(session,), name="context", daemon=True)
            for session in sessions
        ]
        for thread in self._threads:
            thread.start()

    def submit(self, feeds: Tensors, *, alone: bool) -> asyncio.Future[_Outcome]:
        """The future's result is the outputs, or the error that this request caused.

        ``alone`` says that the server holds no other request, so that every context is free.
        """
        answer: asyncio.Future[_Outcome] = asyncio.get_running_loop().create_future()
        job = _Job(feeds, 0, None, answer, time.perf_counter(), alone)
        if alone and self._quick_runs.get(self._shapes(feeds), 0) >= _QUICK_RUNS_TO_TRUST:
            _deliver([job], self._run_timed(self._first_session, [job]))
            return answer
        if self._plan.merges(feeds):
            rows = {len(array) for array in feeds.values()}
            if len(rows) == 1 and 0 not in rows:
                job.rows = rows.pop()
                job.row_shapes = {name: array.shape[1:] for name, array in feeds.items()}
        with self._changed:
            self._waiting.append(job)
            self._changed.notify()
        return answer

    def close(self) -> None:
        """Waits for the runs in progress, and drops requests that nobody awaits any more."""
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        for thread in self._threads:
            thread.join()

    def _work(self, session: Session) -> None:
        while self._serve_batch(session):
            pass

    def _serve_batch(self, session: Session) -> bool:
        jobs = self._take()
        if not jobs:
            return False
        outcomes = self._run_timed(session, jobs)
        # The loop is closed by now only if the shutdown was forced.
        with contextlib.suppress(RuntimeError):
            jobs[0].answer.get_loop().call_soon_threadsafe(_deliver, jobs, outcomes)
        return True

    def _take(self) -> list[_Job]:
        """The oldest request, and the later ones that fit beside it."""
        with self._changed:
            while not self._waiting and not self._closed:
                self._changed.wait()
            if self._closed:
                return []
            first = self._waiting.popleft()
            jobs, room = [first], self._plan.max_rows - first.rows
            if first.row_shapes is not None:
                for _ in range(len(self._waiting)):
                    job = self._waiting.popleft()
                    if job.rows <= room and job.row_shapes == first.row_shapes:
                        jobs.append(job)
                        room -= job.rows
                    else:
                        self._waiting.append(job)
            return jobs

    def _run_timed(self, session: Session, jobs: list[_Job]) -> Sequence[_Outcome]:
        started = time.perf_counter()
        outcomes = self._run(session, [job.feeds for job in jobs])
        seconds = time.perf_counter() - started
        self._metrics.record_batch([started - job.queued_at for job in jobs], seconds)
        # A run that fails early says nothing about how long the model takes.
        if jobs[0].alone and len(jobs) == 1 and not isinstance(outcomes[0], Exception):
            self._note_time(self._shapes(jobs[0].feeds), seconds)
        return outcomes

    def _shapes(self, feeds: Tensors) -> _Shapes:
        return tuple([feeds[spec.name].shape for spec in self._first_session.inputs])

    def _note_time(self, shapes: _Shapes, seconds: float) -> None:
        earlier = self._quick_runs.pop(shapes, 0)
        if seconds < _QUICK_SECONDS:
            if len(self._quick_runs) >= _MOST_TIMED_SHAPES:
                self._quick_runs.clear()
            self._quick_runs[shapes] = earlier + 1

    def _run(self, session: Session, requests: list[Tensors]) -> Sequence[_Outcome]:
        try:
            if len(requests) == 1:
                return [session.run(requests[0])]
            return run_merged(session, requests)
        except Exception as error:
            if isinstance(error, CudaError) and error.fatal:
                self._on_fatal(error)
                return [error] * len(requests)
            if len(requests) == 1:
                return [error]
        # Only the request that is at fault may fail.
        return [self._run(session, [feeds])[0] for feeds in requests]


def _deliver(jobs: list[_Job], outcomes: Sequence[_Outcome]) -> None:
    for job, outcome in zip(jobs, outcomes, strict=True):
        if not job.answer.cancelled():
            job.answer.set_result(outcome)
