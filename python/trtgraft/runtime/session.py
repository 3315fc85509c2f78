"""A model that is ready to run."""

from __future__ import annotations

import atexit
import copy
import functools
import itertools
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

from onnx_patch import PatchResult, Report
from trtgraft import cuda
from trtgraft.building.job import Job
from trtgraft.building.options import BuildOptions
from trtgraft.errors import InputError
from trtgraft.runtime.cpu import CpuRunner
from trtgraft.runtime.engine import Engine
from trtgraft.runtime.gpu import GpuRunner
from trtgraft.runtime.specs import TensorSpec, in_order

_SECONDS_TO_WAIT_AT_EXIT = 5.0
_Self = TypeVar("_Self", bound="BaseSession")


class BaseSession:
    """An engine, or a prepared model on the CPU path. `trtgraft.Session` can also build one."""

    def __init__(self, runner: CpuRunner | GpuRunner, report: Report | None = None) -> None:
        self.device = "cuda" if isinstance(runner, GpuRunner) else "cpu"
        self.report = report
        """What was replaced and why. None for an engine that was built earlier."""
        self._adopt(runner)

    @staticmethod
    def on_gpu(plan: bytes, label: str, allow_host_code: bool = False) -> BaseSession:
        return BaseSession(GpuRunner(Engine(plan, label, allow_host_code)))

    @staticmethod
    def on_cpu(prepared: PatchResult, options: BuildOptions) -> BaseSession:
        return BaseSession(CpuRunner(prepared, options), prepared.report)

    def _adopt(self, runner: CpuRunner | GpuRunner) -> None:
        self._runner: CpuRunner | GpuRunner | None = runner
        self._lock = threading.Lock()
        self.inputs: tuple[TensorSpec, ...] = runner.inputs
        self.outputs: tuple[TensorSpec, ...] = runner.outputs
        self.built_with: dict[str, Any] | None = runner.built_with
        self.job: Job = runner.job
        if isinstance(runner, GpuRunner):
            _closed_at_exit(runner.engine.context).add(self)

    def run(self, feeds: Mapping[str, Any], *, stream: Any = None) -> dict[str, Any]:
        """Run once and return the outputs by name. They are the caller's to keep.

        NumPy arrays give NumPy arrays. If any feed is a device array the outputs are
        DeviceArrays, and the call returns once the work is queued on `stream`.
        """
        values = in_order(feeds, self.inputs)
        with self._lock:
            return self._open().run(values, stream)

    def stream(self, items: Iterable[Any]) -> Iterator[dict[str, Any]]:
        """Yields each item's outputs in order, while the next item is copied and run.

        An item is feeds, or the array for a model's only input. It may be overwritten as soon as
        the next is asked for. Two forks do the work, so this takes their memory.
        """
        with self.fork() as first, self.fork() as second:
            started = map(BaseSession._start, itertools.cycle((first, second)), items)
            finish = next(started, None)
            while finish:
                try:
                    following = next(started, None)
                except Exception:
                    # The item before the bad one still gets its answer.
                    yield finish()
                    raise
                yield finish()
                finish = following

    def _start(self, item: Any) -> Callable[[], dict[str, Any]]:
        is_bare = len(self.inputs) == 1 and not isinstance(item, Mapping)
        return self._open().start([item] if is_bare else in_order(item, self.inputs))

    def fork(self: _Self) -> _Self:
        """Another session on the same weights, with its own stream and buffers."""
        with self._lock:
            twin = copy.copy(self)
            twin._runner = None
            twin._adopt(self._open().fork())
            return twin

    def time(self, feeds: Mapping[str, Any], seconds: float = 0.3) -> list[float]:
        """Samples of one run's milliseconds on the device, with no copies."""
        with self._lock:
            return self._gpu().time(in_order(feeds, self.inputs), seconds)

    def layer_times(self, feeds: Mapping[str, Any]) -> list[tuple[str, float]]:
        """The name and mean milliseconds of each of the engine's layers, in order."""
        with self._lock:
            return self._gpu().layer_times(in_order(feeds, self.inputs))

    @property
    def device_memory(self) -> int:
        """Bytes of scratch memory and buffers that this session holds, beside the weights."""
        return self._gpu().device_memory

    def close(self) -> None:
        """Release the session. Its forks and the arrays that it returned stay valid."""
        with self._lock:
            runner, self._runner = self._runner, None
            if runner is not None:
                runner.close()

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __del__(self) -> None:
        if getattr(self, "_runner", None) is not None and not cuda.Stream.exiting:
            self.close()

    def _open(self) -> CpuRunner | GpuRunner:
        if self._runner is None:
            raise InputError("The session is closed.")
        return self._runner

    def _gpu(self) -> GpuRunner:
        runner = self._open()
        if not isinstance(runner, GpuRunner):
            raise InputError("Device timings and memory need a session on 'cuda'.")
        return runner


@functools.cache
def _closed_at_exit(context: cuda.Context) -> weakref.WeakSet[BaseSession]:
    """Sessions must close before pycuda.autoinit's earlier exit handler destroys their context."""
    sessions: weakref.WeakSet[BaseSession] = weakref.WeakSet()

    @atexit.register
    def close_all() -> None:
        for session in list(sessions):
            # A daemon thread may be inside a run for good.
            if session._lock.acquire(timeout=_SECONDS_TO_WAIT_AT_EXIT):
                session._lock.release()
                session.close()

    return sessions
