"""The runs that have been queued on the device and not waited for."""

from __future__ import annotations

import threading
from collections import deque
from weakref import WeakKeyDictionary

from trtgraft import cuda

_MOST_RUNS = 64


class InFlight:
    """Orders one session's runs, whatever their streams, and holds their inputs until they end."""

    def __init__(self) -> None:
        self._runs: deque[tuple[cuda.Event, threading.Thread, object]] = deque()
        self._idle_events: list[cuda.Event] = []
        # PyCUDA leaks an array that is dropped on another thread than its context's.
        self._finished: WeakKeyDictionary[threading.Thread, list[object]] = WeakKeyDictionary()

    def begin(self, stream: int) -> None:
        """Make `stream` wait for the previous run, which uses the same scratch memory."""
        if len(self._runs) >= _MOST_RUNS:
            self._runs[0][0].synchronize()
        self._retire()
        if self._runs:
            self._runs[-1][0].hold(stream)

    def end(self, stream: int, inputs: object) -> None:
        event = self._idle_events.pop() if self._idle_events else cuda.Event()
        event.record(stream)
        self._runs.append((event, threading.current_thread(), inputs))

    def wait(self) -> None:
        if self._runs:
            self._runs[-1][0].synchronize()
            self._retire()

    def _retire(self) -> None:
        while self._runs and self._runs[0][0].is_done():
            event, thread, inputs = self._runs.popleft()
            self._idle_events.append(event)
            self._finished.setdefault(thread, []).append(inputs)
        self._finished.pop(threading.current_thread(), None)
