"""Runs each piece of work in a process of its own, so that a crash or a hang costs only that."""

import multiprocessing
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass


@dataclass(frozen=True)
class Job:
    label: str
    work: Callable[[], None]


def run_chains(chains: Sequence[Sequence[Job]], workers: int, limit: float | None) -> bool:
    """Run chains side by side and each chain's jobs in order, for `limit` seconds in all."""
    deadline = None if limit is None else time.monotonic() + limit
    with ThreadPoolExecutor(workers) as pool:
        outcomes = list(pool.map(lambda chain: [_run(job, deadline) for job in chain], chains))
    return all(all(chain) for chain in outcomes)


def _run(job: Job, deadline: float | None) -> bool:
    start = time.monotonic()
    process = multiprocessing.get_context("spawn").Process(target=job.work)
    process.start()
    process.join(None if deadline is None else max(deadline - start, 0))
    if process.is_alive():
        process.kill()
        process.join()
        outcome = "ran out of time"
    else:
        outcome = "done" if process.exitcode == 0 else f"failed with status {process.exitcode}"
    print(f"{job.label}: {outcome} ({time.monotonic() - start:.0f} s)", file=sys.stderr, flush=True)
    return process.exitcode == 0
