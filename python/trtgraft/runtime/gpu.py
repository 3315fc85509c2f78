"""The GPU back end of a Session."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onnx_patch.tensorrt.rewrites.passed_inputs import name_in_model
from trtgraft import cuda
from trtgraft._operator import TensorView
from trtgraft.building.profile import Shape
from trtgraft.cuda.dlpack import dense_strides
from trtgraft.cuda.memory import Stripes, copy_on_device
from trtgraft.cuda.streams import synchronize
from trtgraft.errors import CudaError, InputError, TrtgraftError
from trtgraft.runtime.engine import Engine, Port
from trtgraft.runtime.executor import Call, Executor
from trtgraft.runtime.in_flight import InFlight
from trtgraft.runtime.specs import host_array, with_masks_cut
from trtgraft.runtime.staging import ALIGNMENT, Downloads, Packing, Uploads

_MOST_LAYOUTS = 1024
_PROFILED_RUNS = 10
_FEWEST_SAMPLES = 5
# An event pair costs microseconds, so a sample of a fast engine averages several launches.
_SHORTEST_SAMPLE_MS = 0.5
_MOST_LAUNCHES_PER_SAMPLE = 50


@dataclass(frozen=True)
class _Layout:
    """What follows from one set of valid input shapes. None is a data-dependent output shape."""

    shapes: tuple[Shape, ...]
    output_shapes: list[Shape | None]
    inputs: Packing
    needed: list[Stripes]
    outputs: Packing
    masks: Packing


class GpuRunner:
    """One stream, one set of buffers and one executor on an engine."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.inputs = tuple(port.spec for port in engine.inputs)
        self.outputs, self._masks = with_masks_cut(
            (replace(p.spec, name=name_in_model(p.spec.name)) for p in engine.outputs), engine.job
        )
        self.built_with, self.job = engine.built_with, engine.job
        self._host_ports = any(port.on_host for port in (*engine.inputs, *engine.outputs))
        self._narrows = any(port.stored != port.spec.dtype for port in engine.inputs)
        self._layouts: dict[object, _Layout] = {}
        self._in_flight = InFlight()
        with engine.context:
            self._stream = cuda.Stream()
            self.executor = Executor(engine, self._stream)
            self._uploads, self._downloads = Uploads(), Downloads()
            self._mask_downloads = Downloads()

    @property
    def device_memory(self) -> int:
        staging = self._uploads, self._downloads, self._mask_downloads
        return self.executor.scratch.size + sum(each.device.size for each in staging)

    def fork(self) -> GpuRunner:
        return GpuRunner(self.engine)

    def close(self) -> None:
        """Wait for work in flight and release TensorRT's objects while their context is current."""
        with contextlib.suppress(CudaError), self.engine.context:
            with contextlib.suppress(CudaError):
                self._in_flight.wait()
                synchronize(self._stream.handle)
            del self.executor, self.engine

    def run(self, values: Sequence[Any], stream: Any) -> dict[str, Any]:
        with self.engine.context:
            results: Sequence[Any]
            if any(map(cuda.is_device_array, values)):
                results = self._run_on_device(values, cuda.stream_handle(stream))
            else:
                handle = self._stream.handle if stream is None else cuda.stream_handle(stream)
                results = self._start_from_host(values, handle)()
        return self._named(results)

    def start(self, values: Sequence[Any]) -> Callable[[], dict[str, Any]]:
        """Queues a run, after which the caller may overwrite `values`. The result waits for it."""
        if any(map(cuda.is_device_array, values)):
            raise InputError("stream takes NumPy arrays. For device arrays, run does not wait.")
        with self.engine.context:
            finish = self._start_from_host(values, self._stream.handle, returns_early=True)

        def named() -> dict[str, Any]:
            with self.engine.context:
                return self._named(finish())

        return named

    def _named(self, results: Sequence[Any]) -> dict[str, Any]:
        return {spec.name: result for spec, result in zip(self.outputs, results, strict=True)}

    def time(self, values: Sequence[Any], seconds: float) -> list[float]:
        stream = self._stream.handle
        with self.engine.context:
            _, call = self._stage(self._on_host(values, stream), stream)
            self.executor.warm_up(call, stream)
            start, end = cuda.Event(timing=True), cuda.Event(timing=True)

            def sample(launches: int) -> float:
                # The untimed launch keeps the device busy while the host queues the rest.
                self.executor.enqueue(call, stream)
                start.record(stream)
                for _ in range(launches):
                    self.executor.enqueue(call, stream)
                end.record(stream)
                end.synchronize()
                return end.milliseconds_since(start) / launches

            launches = 1 + int(_SHORTEST_SAMPLE_MS / max(sample(1), 1e-6))
            samples: list[float] = []
            deadline = time.monotonic() + seconds
            while len(samples) < _FEWEST_SAMPLES or time.monotonic() < deadline:
                samples.append(sample(min(launches, _MOST_LAUNCHES_PER_SAMPLE)))
            return samples

    def layer_times(self, values: Sequence[Any]) -> list[tuple[str, float]]:
        stream = self._stream.handle
        with self.engine.context:
            _, call = self._stage(self._on_host(values, stream), stream)
            return self.executor.profile(call, _PROFILED_RUNS)

    def _start_from_host(
        self, values: Sequence[Any], stream: int, returns_early: bool = False
    ) -> Callable[[], list[NDArray[Any]]]:
        try:
            layout, call = self._stage(values, stream, returns_early)
            host_outputs: dict[int, NDArray[Any]] = {}
            if self._host_ports:
                call, host_outputs = self._with_host_addresses(layout, call)
            self.executor.enqueue(call, stream)
            self._downloads.request(layout.outputs, stream)
        except BaseException:
            # The next run refills the pinned block, which this one may still be sending.
            synchronize(stream)
            raise
        return lambda: self._finish(layout, host_outputs, stream)

    def _finish(
        self, layout: _Layout, host_outputs: dict[int, NDArray[Any]], stream: int
    ) -> list[NDArray[Any]]:
        results = self._downloads.receive(layout.outputs, stream)
        if self._masks:
            counts = results[self._masks[0]].ravel().tolist()
            results[self._masks[1]] = self._mask_downloads.first_rows(layout.masks, counts, stream)
        for index, port in enumerate(self.engine.outputs):
            if index in host_outputs:
                results[index] = host_outputs[index]
            elif layout.output_shapes[index] is None:
                results[index] = self._late_output(port, stream).numpy()
            results[index] = results[index].astype(port.spec.dtype, copy=False)
        return results

    def _stage(
        self, values: Sequence[Any], stream: int, returns_early: bool = False
    ) -> tuple[_Layout, Call]:
        arrays = [host_array(v, spec) for v, spec in zip(values, self.inputs, strict=True)]
        self._in_flight.wait()
        layout = self._layout(arrays)
        if self._narrows:
            arrays = list(map(_narrowed, arrays, self.engine.inputs))
        if self._uploads.send(layout.inputs, arrays, layout.needed, stream) and returns_early:
            synchronize(stream)
        self._downloads.reserve(layout.outputs)
        outputs = layout.outputs.addresses(self._downloads.device.pointer)
        if self._masks:
            self._mask_downloads.reserve(layout.masks)
            index = self._masks[1]
            outputs = (*outputs[:index], self._mask_downloads.device.pointer, *outputs[index + 1 :])
        if None in layout.output_shapes:
            pairs = zip(outputs, layout.output_shapes, strict=True)
            outputs = tuple(0 if shape is None else address for address, shape in pairs)
        inputs = layout.inputs.addresses(self._uploads.device.pointer)
        return layout, Call(layout.shapes, inputs, outputs)

    def _with_host_addresses(
        self, layout: _Layout, call: Call
    ) -> tuple[Call, dict[int, NDArray[Any]]]:
        """TensorRT reads and writes the tensors that hold shapes in host memory."""
        inputs, outputs, arrays = list(call.inputs), list(call.outputs), {}
        staged = layout.inputs.addresses(self._uploads.host.pointer)
        for index, port in enumerate(self.engine.inputs):
            if port.on_host:
                inputs[index] = staged[index]
        for index, port in enumerate(self.engine.outputs):
            if port.on_host:
                arrays[index] = np.empty(layout.output_shapes[index] or (), port.stored)
                outputs[index] = arrays[index].ctypes.data
        return Call(call.shapes, tuple(inputs), tuple(outputs)), arrays

    def _layout(self, arrays: Sequence[Any]) -> _Layout:
        ports = self.engine.inputs
        key: object = tuple([(array.shape, array.dtype) for array in arrays])
        on_host = {}
        if self._host_ports:
            for port, array in zip(ports, arrays, strict=True):
                if port.on_host:
                    port.spec.check(array.dtype, array.shape)
                    on_host[port.spec.name] = np.ascontiguousarray(_narrowed(array, port))
            key = key, tuple(array.tobytes() for array in on_host.values())
        if layout := self._layouts.get(key):
            return layout
        for port, array in zip(ports, arrays, strict=True):
            port.spec.check(array.dtype, array.shape)
        shapes = tuple(array.shape for array in arrays)
        addresses = {name: array.ctypes.data for name, array in on_host.items()}
        outputs = self.executor.output_shapes(shapes, addresses)
        if len(self._layouts) >= _MOST_LAYOUTS:
            self._layouts.clear()
        packed, masks = [shape or () for shape in outputs], Packing([], [])
        if self._masks:
            index = self._masks[1]
            masks, packed[index] = Packing([packed[index]], [self.outputs[index].dtype]), ()
        layout = self._layouts[key] = _Layout(
            shapes,
            outputs,
            Packing(shapes, [port.stored for port in ports]),
            [p.fit.stripes(s) if p.fit else Stripes() for p, s in zip(ports, shapes, strict=True)],
            Packing(packed, [port.stored for port in self.engine.outputs]),
            masks,
        )
        return layout

    def _run_on_device(self, values: Sequence[Any], stream: int) -> list[cuda.DeviceArray]:
        if self._host_ports:
            results = self._start_from_host(self._on_host(values, stream), stream)()
            return [cuda.DeviceArray.from_numpy(result, stream) for result in results]
        ports = self.engine.inputs
        arrays = [self._borrow(v, port, stream) for v, port in zip(values, ports, strict=True)]
        layout = self._layout(arrays)
        arrays = [_bindable(a, port, stream) for a, port in zip(arrays, ports, strict=True)]
        outputs = [
            None if shape is None else cuda.DeviceArray.empty(shape, port.stored, None, stream)
            for port, shape in zip(self.engine.outputs, layout.output_shapes, strict=True)
        ]
        call = Call(
            layout.shapes,
            tuple([array.pointer for array in arrays]),
            tuple([0 if array is None else array.pointer for array in outputs]),
        )
        self._in_flight.begin(stream)
        self.executor.enqueue(call, stream)
        self._in_flight.end(stream, arrays)
        return [
            _widened(self._late_output(port, stream) if array is None else array, port)
            for port, array in zip(self.engine.outputs, outputs, strict=True)
        ]

    def _borrow(self, value: Any, port: Port, stream: int) -> cuda.DeviceArray:
        name, context = port.spec.name, self.engine.context
        if not cuda.is_device_array(value):
            host = host_array(value, port.spec)
            port.spec.check(host.dtype, host.shape)
            return cuda.DeviceArray.from_numpy(np.asarray(host, order="C"), stream)
        try:
            array = cuda.borrow(value, stream)
        except InputError as error:
            raise InputError(f"Input {name!r}: {error}") from error
        if array.context.device != context.device:
            raise InputError(
                f"Input {name!r} is on GPU {array.context.device}, and the session on GPU "
                f"{context.device}."
            )
        if array.context.handle != context.handle:
            raise InputError(
                f"Input {name!r} belongs to another CUDA context than the session. "
                "Make that context current before opening the session."
            )
        if not array.is_contiguous:
            raise InputError(f"Input {name!r} must be contiguous, and has strides {array.strides}.")
        return array

    def _on_host(self, values: Sequence[Any], stream: int) -> list[Any]:
        return [cuda.borrow(v, stream).numpy() if cuda.is_device_array(v) else v for v in values]

    def _late_output(self, port: Port, stream: int) -> cuda.DeviceArray:
        late, name = self.executor.late, port.spec.name
        shape = late.shapes.pop(name)
        if 0 in shape:
            return cuda.DeviceArray.empty(shape, port.stored, None, stream)
        # TensorRT may write to the same memory again without asking, so the caller gets a copy.
        memory = late.memory[name]
        if min(shape, default=0) < 0 or math.prod(shape) * port.stored.itemsize > memory.size:
            raise TrtgraftError(
                f"{self.engine.tensorrt} reported the shape {shape} for output {name!r}, which "
                f"depends on the data, but asked for only {memory.size} bytes."
            )
        view = TensorView(memory.pointer, port.stored, shape, dense_strides(shape))
        return _copied(cuda.DeviceArray(view, memory, memory.context, stream))


def _narrowed(array: NDArray[Any], port: Port) -> NDArray[Any]:
    if array.dtype.kind == "i" and array.dtype != port.stored and array.size:
        limits = np.iinfo(port.stored)
        if array.min() < limits.min or array.max() > limits.max:
            raise InputError(
                f"Input {port.spec.name!r} has values beyond {port.stored}, "
                f"which is all that this TensorRT holds of {array.dtype}."
            )
    return array.astype(port.stored, copy=False)


def _bindable(array: cuda.DeviceArray, port: Port, stream: int) -> cuda.DeviceArray:
    if array.dtype != port.stored:
        return cuda.DeviceArray.from_numpy(_narrowed(array.numpy(), port), stream)
    return array if array.pointer and array.pointer % ALIGNMENT == 0 else _copied(array)


def _copied(array: cuda.DeviceArray) -> cuda.DeviceArray:
    copy = cuda.DeviceArray.empty(array.shape, array.dtype, None, array.stream)
    copy_on_device(copy.pointer, array.pointer, array.nbytes, array.stream)
    return copy


def _widened(array: cuda.DeviceArray, port: Port) -> cuda.DeviceArray:
    if array.dtype == port.spec.dtype:
        return array
    return cuda.DeviceArray.from_numpy(array.numpy().astype(port.spec.dtype), array.stream)
