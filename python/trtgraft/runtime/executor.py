"""Enqueues an engine, and replays a CUDA graph for a call that repeats."""

from __future__ import annotations

import time
from collections import OrderedDict
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from trtgraft import cuda
from trtgraft.building.profile import Shape, format_shape
from trtgraft.cuda.streams import synchronize
from trtgraft.errors import CudaError, RunError, TrtgraftError
from trtgraft.runtime.engine import Engine

_MOST_GRAPHS = 16
_RUNS_BEFORE_CAPTURE = 2
# Taking another call's graph away must be rare, or a cycle of many shapes would only capture.
_RUNS_BEFORE_EVICTION = 32
_MOST_COUNTED_CALLS = 1024
# Another thread can spoil one capture by synchronising the device.
_MOST_FAILED_CAPTURES = 3


class Call(NamedTuple):
    """Everything that a graph fixes: the inputs' shapes, and the address of every tensor.

    An output whose shape depends on the data has the address 0, and is allocated as it runs.
    """

    shapes: tuple[Shape, ...]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]


@dataclass
class LateOutputs:
    """The outputs whose shapes are known only once the engine has run."""

    memory: dict[str, cuda.DeviceMemory] = field(default_factory=dict)
    shapes: dict[str, Shape] = field(default_factory=dict)


class Executor:
    """Runs one call at a time. The caller makes the engine's CUDA context current.

    TensorRT leaves a graph undefined once its execution context has other shapes or addresses.
    So a graph keeps the context that it was captured from, and a spare context runs all other
    calls. They share one block of scratch memory, which makes a context cheap.
    """

    def __init__(self, engine: Engine, stream: cuda.Stream) -> None:
        self.scratch = cuda.DeviceMemory(engine.scratch_size)
        self.late = LateOutputs()
        self._late_outputs: set[int] = set()
        self._engine = engine
        self._stream = stream
        self._graphs: OrderedDict[Call, tuple[cuda.Graph, Any]] = OrderedDict()
        self._runs: dict[Call, int] = {}
        self._most_graphs = _MOST_GRAPHS
        uses_host = any(port.on_host for port in (*engine.inputs, *engine.outputs))
        self._captures_may_fail = 0 if uses_host else _MOST_FAILED_CAPTURES
        self._allocator = _output_allocator(engine, self.late)
        started = time.monotonic()
        self._spare = engine.create_context(self.scratch)
        if self._spare is None:
            raise TrtgraftError(
                "The engine gives no further execution context. On TensorRT 8.6, build it with "
                "trtgraft or with trtexec --preview=+profileSharing0806.\n"
                + engine.tensorrt.log.errors_since(started)
            )

    @property
    def graph_count(self) -> int:
        return len(self._graphs)

    def output_shapes(
        self, shapes: tuple[Shape, ...], host_inputs: dict[str, int]
    ) -> list[Shape | None]:
        """None stands for a shape that depends on the data. `host_inputs` are addresses."""
        context, started = self._spare_context(), time.monotonic()
        for name, address in host_inputs.items():
            context.set_tensor_address(name, address)
        try:
            accepted = self._set_shapes(context, shapes)
            # Not `infer_shapes`: on failure its binding raises without the GIL, and crashes.
            found = [tuple(context.get_tensor_shape(p.spec.name)) for p in self._engine.outputs]
        except (RuntimeError, ValueError):
            accepted = False
        if not accepted or self._engine.tensorrt.log.failed_since(started):
            given = ", ".join(
                f"{port.spec.name!r} {format_shape(shape)}"
                for port, shape in zip(self._engine.inputs, shapes, strict=True)
            )
            reason = self._engine.tensorrt.log.errors_since(started)
            raise RunError(f"The model cannot take the shapes {given}:\n{reason}")
        # On TensorRT 8.6, a context that has run reports that run's shape for such an output.
        self._late_outputs.update(i for i, shape in enumerate(found) if min(shape, default=0) < 0)
        return [None if i in self._late_outputs else shape for i, shape in enumerate(found)]

    def enqueue(self, call: Call, stream: int) -> None:
        if recorded := self._graphs.get(call):
            self._graphs.move_to_end(call)
            recorded[0].launch(stream)
            return
        context = self._enqueue_plainly(call, stream)
        if not self._captures_may_fail or 0 in call.outputs:
            return
        if len(self._runs) >= _MOST_COUNTED_CALLS:
            self._runs.clear()
        runs = self._runs[call] = self._runs.get(call, 0) + 1
        full = len(self._graphs) >= self._most_graphs
        if runs >= (_RUNS_BEFORE_EVICTION if full else _RUNS_BEFORE_CAPTURE):
            self._capture(call, context, stream)

    def warm_up(self, call: Call, stream: int) -> None:
        """Run a call until it has a graph, if it can have one."""
        self._runs[call] = _RUNS_BEFORE_EVICTION
        self.enqueue(call, stream)

    def profile(self, call: Call, runs: int) -> list[tuple[str, float]]:
        """Each layer's mean time. A context cannot lose its profiler, so this one is dropped."""
        totals: dict[str, float] = {}

        class Profiler(self._engine.tensorrt.module.IProfiler):  # type: ignore[misc, name-defined]
            def report_layer_time(self, name: str, milliseconds: float) -> None:
                totals[name] = totals.get(name, 0.0) + milliseconds

        stream = self._stream.handle
        context = self._enqueue_plainly(call, stream)
        synchronize(stream)
        context.profiler = Profiler()
        try:
            for _ in range(runs):
                self._enqueue_plainly(call, stream)
                synchronize(stream)
        finally:
            self._spare = None
        return [(name, total / runs) for name, total in totals.items()]

    def _spare_context(self) -> Any:
        if self._spare is None and len(self._graphs) <= self._most_graphs:
            self._spare = self._engine.create_context(self.scratch)
            if self._spare is None:
                self._most_graphs = len(self._graphs) - 1
        if self._spare is None:
            if not self._graphs:
                raise CudaError("TensorRT could not create an execution context.", fatal=False)
            # The graph may still be running, on any stream.
            self._engine.context.synchronize()
            _, (_, self._spare) = self._graphs.popitem(last=False)
            self._runs.clear()
        return self._spare

    def _set_shapes(self, context: Any, shapes: tuple[Shape, ...]) -> bool:
        return all(
            context.set_input_shape(port.spec.name, shape)
            for port, shape in zip(self._engine.inputs, shapes, strict=True)
            if port.spec.shape != shape
        )

    def _enqueue_plainly(self, call: Call, stream: int) -> Any:
        context, engine, started = self._spare_context(), self._engine, time.monotonic()
        bound = self._set_shapes(context, call.shapes)
        ports = (*engine.inputs, *engine.outputs)
        for port, address in zip(ports, call.inputs + call.outputs, strict=True):
            if address:
                bound &= context.set_tensor_address(port.spec.name, address)
            elif context.get_output_allocator(port.spec.name) is None:
                bound &= context.set_output_allocator(port.spec.name, self._allocator)
        if not (bound and context.execute_async_v3(stream)):
            # If the device has failed for good, this raises the error that says so.
            synchronize(stream)
            reason = engine.tensorrt.log.errors_since(started)
            raise RunError(f"{engine.tensorrt} could not run the engine on these inputs:\n{reason}")
        return context

    def _capture(self, call: Call, context: Any, running_on: int) -> None:
        own = self._stream.handle
        # TensorRT's deferred work for these shapes must be over before the context is reused.
        synchronize(running_on)
        if hasattr(context, "is_stream_capturable") and not context.is_stream_capturable(own):
            return
        graph = cuda.Graph.capture(own, lambda: bool(context.execute_async_v3(own)))
        self._spare = None
        if graph is None:
            # Loops and data-dependent shapes wait for the device, which a graph cannot.
            self._captures_may_fail -= 1
        else:
            self._graphs[call] = graph, context
            del self._runs[call]


def _output_allocator(engine: Engine, late: LateOutputs) -> object:
    class Allocator(engine.tensorrt.module.IOutputAllocator):  # type: ignore[misc, name-defined]
        def reallocate_output(self, name: str, memory: int, size: int, alignment: int) -> int:
            if name not in late.memory or late.memory[name].size < size:
                late.memory[name] = cuda.DeviceMemory(size)
            return late.memory[name].pointer

        def notify_shape(self, name: str, shape: Any) -> None:
            late.shapes[name] = tuple(shape)

    return Allocator()
