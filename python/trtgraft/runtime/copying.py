"""Copies a large array on several threads, since one core moves a fraction of what PCIe does."""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any

from numpy.typing import NDArray

# On 16 cores, more threads and more than one piece for each were slower.
_MOST_THREADS = 6
# Waking a thread costs about as much as copying this.
_LEAST_PIECE_BYTES = 1 << 19
_SECONDS_FOR_A_PIECE = 10

_Task = tuple[NDArray[Any], NDArray[Any], "SimpleQueue[NDArray[Any]]"]


def copy_in_pieces(
    target: NDArray[Any], source: NDArray[Any], on_piece: Callable[[NDArray[Any]], None]
) -> None:
    """Calls `on_piece`, on this thread, with each finished stretch of the contiguous `target`."""
    tasks, threads = _workers()
    if source.flags.c_contiguous:
        target, source = target.reshape(-1), source.reshape(-1)
    while source.ndim > 1 and len(source) == 1:
        target, source = target[0], source[0]
    count = min(target.nbytes // _LEAST_PIECE_BYTES, threads + 1)
    step = -(-len(source) // max(count, 1))
    pairs = [(target[i : i + step], source[i : i + step]) for i in range(0, len(source), step)]
    done: SimpleQueue[NDArray[Any]] = SimpleQueue()
    own, waiting = len(pairs) if not threads else 1, 0
    try:
        for pair in pairs[own:]:
            tasks.put((*pair, done))
            waiting += 1
        for piece, values in pairs[:own]:
            piece[...] = values
            on_piece(piece)
        while waiting:
            piece, waiting = done.get(), waiting - 1
            on_piece(piece)
    finally:
        # A piece that came late would land in the next run's input.
        for _ in range(waiting):
            done.get(timeout=_SECONDS_FOR_A_PIECE)


@functools.cache
def _workers() -> tuple[SimpleQueue[_Task], int]:
    """Daemons, since a ThreadPoolExecutor takes no work once the main thread has ended."""
    tasks: SimpleQueue[_Task] = SimpleQueue()

    def work() -> None:
        while True:
            target, source, done = tasks.get()
            target[...] = source
            done.put(target)
            del target, source

    threads = min(len(os.sched_getaffinity(0)) - 1, _MOST_THREADS)
    for _ in range(threads):
        threading.Thread(target=work, name="trtgraft-copy", daemon=True).start()
    return tasks, threads
