"""Hands waiting requests to execution contexts, merged where they can be."""

import asyncio
import contextlib
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from trtgraft.errors import CudaError
from trtgraft.runtime import BaseSession
from trtgraft.serving.batching import BatchPlan, run_merged
from trtgraft.serving.metrics import ModelMetrics
from trtgraft.serving.tensors import Tensors

_Outcome = Tensors | Exception


@dataclass(slots=True, eq=False)
class _Job:
    feeds: Tensors
    rows: int
    row_shapes: dict[str, tuple[int, ...]] | None
    """None for a request that runs alone."""
    answer: asyncio.Future[Tensors]
    queued_at: float


class Scheduler:
    """One thread for each context.

    No request waits for company: batches form from what queued up while every context was busy.
    """

    def __init__(
        self,
        sessions: Sequence[BaseSession],
        plan: BatchPlan,
        metrics: ModelMetrics,
        on_fatal: Callable[[CudaError], None],
    ) -> None:
        self._plan = plan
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

    async def run(self, feeds: Tensors) -> Tensors:
        """Cancelling this takes the request out of the queue, unless it is already running."""
        job = _Job(feeds, 0, None, asyncio.get_running_loop().create_future(), time.perf_counter())
        if self._plan.merges(feeds):
            rows = {len(array) for array in feeds.values()}
            if len(rows) == 1 and 0 not in rows:
                job.rows = rows.pop()
                job.row_shapes = {name: array.shape[1:] for name, array in feeds.items()}
        with self._changed:
            self._waiting.append(job)
            self._changed.notify()
        try:
            return await job.answer
        except asyncio.CancelledError:
            with self._changed, contextlib.suppress(ValueError):
                self._waiting.remove(job)
            raise

    def close(self) -> None:
        """Waits for the runs in progress, and drops requests that nobody awaits any more."""
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        for thread in self._threads:
            thread.join()

    def _work(self, session: BaseSession) -> None:
        while self._serve_batch(session):
            pass

    def _serve_batch(self, session: BaseSession) -> bool:
        jobs = self._take()
        if not jobs:
            return False
        started = time.perf_counter()
        outcomes = self._run(session, [job.feeds for job in jobs])
        waits = [started - job.queued_at for job in jobs]
        self._metrics.record_batch(waits, time.perf_counter() - started)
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

    def _run(self, session: BaseSession, requests: list[Tensors]) -> Sequence[_Outcome]:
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
        if job.answer.cancelled():
            continue
        if isinstance(outcome, Exception):
            job.answer.set_exception(outcome)
        else:
            job.answer.set_result(outcome)
