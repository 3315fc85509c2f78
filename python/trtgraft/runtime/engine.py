"""Opening a serialised engine, and describing its inputs and outputs."""

from __future__ import annotations

import os
import re
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from onnx_patch.tensorrt.rewrites.passed_inputs import name_in_model
from trtgraft import cuda
from trtgraft.building.frame_rows import LinearFit
from trtgraft.building.job import job_of_plan
from trtgraft.building.metadata import EngineMetadata, read_metadata
from trtgraft.cuda.context import capture_lock
from trtgraft.errors import InputError, MissingError
from trtgraft.runtime.header import has_header, split_header
from trtgraft.runtime.specs import TensorSpec
from trtgraft.tensorrt import TensorRT, find_tensorrt, load_plugins

_DTYPES: dict[str, Any] = {
    "FLOAT": np.float32,
    "HALF": np.float16,
    "BF16": ml_dtypes.bfloat16,
    "FP8": ml_dtypes.float8_e4m3fn,
    "INT8": np.int8,
    "UINT8": np.uint8,
    "INT32": np.int32,
    "INT64": np.int64,
    "BOOL": np.bool_,
}
# A plan starts with a letter that differs by version, and then these.
_PLAN_MAGIC = b"trt"
_PLAN_SUFFIXES = (".engine", ".plan", ".trt")
# The header of a 64-bit shared library for x86-64 or AArch64. Kernels are ELF too, for no CPU.
_HOST_LIBRARY = re.compile(rb"\x7fELF\x02\x01\x01.{9}\x03\x00[\x3e\xb7]\x00", re.DOTALL)


@dataclass(frozen=True)
class Port:
    """An engine's input or output. `stored` is its type in there, which may be narrower."""

    spec: TensorSpec
    stored: np.dtype[Any]
    on_host: bool
    fit: LinearFit | None


def is_engine_file(path: str | os.PathLike[str]) -> bool:
    """Whether a file is a TensorRT engine rather than an ONNX model."""
    try:
        with Path(path).open("rb") as file:
            start = file.read(6)
        return start[1:4] == _PLAN_MAGIC or has_header(start) or Path(path).suffix in _PLAN_SUFFIXES
    except OSError as error:
        raise InputError(f"Cannot read {os.fspath(path)}: {error.strerror}.") from error


def refuse_other_files(plan: bytes, label: str) -> None:
    if split_header(plan)[1][1:4] != _PLAN_MAGIC:
        raise InputError(f"Cannot open {label}: it does not start as a TensorRT engine does.")


def holds_host_code(plan: bytes) -> bool:
    return _HOST_LIBRARY.search(plan) is not None


class Engine:
    """A deserialised engine, shared by a session and its forks."""

    def __init__(self, plan: bytes, label: str, allow_host_code: bool) -> None:
        header, plan = split_header(plan)
        if not allow_host_code and holds_host_code(plan):
            raise InputError(
                f"{label} holds a library that runs when the engine is opened. If you trust it, "
                "pass allow_host_code=True (--allow-host-code)."
            )
        self.tensorrt = runnable_tensorrt()
        self.context = cuda.current_context()
        load_plugins()
        trt = self.tensorrt.module
        started = time.monotonic()
        with self.context, capture_lock:
            runtime = trt.Runtime(self.tensorrt.log.logger)
            runtime.engine_host_code_allowed = allow_host_code
            if self.tensorrt.kind == "tensorrt":
                trt.init_libnvinfer_plugins(self.tensorrt.log.logger, "")
            self.native = runtime.deserialize_cuda_engine(plan)
        if self.native is None:
            raise InputError(
                f"{self.tensorrt} on the {cuda.device_info().name} cannot open {label}. An engine "
                "must be whole, and built by this TensorRT version for this kind of GPU: build it "
                f"again from its ONNX model.\n{self.tensorrt.log.errors_since(started)}"
            )
        metadata = read_metadata(self.native.name)
        self.built_with, self.job = metadata.options, job_of_plan(plan, header, metadata.job)
        names = [self.native.get_tensor_name(i) for i in range(self.native.num_io_tensors)]
        fed = [n for n in names if self.native.get_tensor_mode(n) == trt.TensorIOMode.INPUT]
        inputs = metadata.in_model_order("inputs", fed)
        outputs = metadata.in_model_order("outputs", [name for name in names if name not in fed])
        self.inputs = tuple(self._port(name, metadata, is_input=True) for name in inputs)
        self.outputs = tuple(self._port(name, metadata, is_input=False) for name in outputs)
        sizes = (getattr(self.native, f"device_memory_size{tail}", None) for tail in ("_v2", ""))
        self.scratch_size = next(int(size) for size in sizes if size is not None)

    def create_context(self, scratch: cuda.DeviceMemory) -> Any:
        """An execution context that works in `scratch`, or None if the engine allows no more."""
        with capture_lock:
            if self.tensorrt.release.is_8_6:
                context = self.native.create_execution_context_without_device_memory()
            else:
                strategy = self.tensorrt.module.ExecutionContextAllocationStrategy.USER_MANAGED
                context = self.native.create_execution_context(strategy)
        # Unless 8.6 was told to share profiles, only the first context of an engine gets one.
        if context is None or context.active_optimization_profile < 0:
            return None
        if hasattr(context, "set_device_memory"):
            context.set_device_memory(scratch.pointer, scratch.size)
        else:
            context.device_memory = scratch.pointer
        return context

    def _port(self, name: str, metadata: EngineMetadata, *, is_input: bool) -> Port:
        engine, trt = self.native, self.tensorrt.module
        kind = engine.get_tensor_dtype(name).name
        if kind not in _DTYPES:
            raise InputError(f"The engine's {name!r} is {kind}, which a Session cannot hold.")
        if hasattr(trt, "TensorFormat") and engine.get_tensor_format(name).name != "LINEAR":
            layout = engine.get_tensor_format(name).name
            raise InputError(f"The engine's {name!r} has the layout {layout}, not a linear one.")
        try:
            extents = tuple(engine.get_tensor_shape(name))
        except ValueError:
            raise InputError(
                f"{self.tensorrt} cannot tell the shape of the engine's {name!r}."
            ) from None
        declared = metadata.shapes.get(name_in_model(name), ())
        names = declared if len(declared) == len(extents) else (None,) * len(extents)
        shape = tuple(
            extent if extent >= 0 else (axis if isinstance(axis, str) else None)
            for extent, axis in zip(extents, names, strict=True)
        )
        bounds: list[Any] = [None] * 3
        if shape == extents:
            bounds = [extents] * 3
        elif is_input:
            bounds = [tuple(each) for each in engine.get_tensor_profile_shape(name, 0)]
        stored = np.dtype(_DTYPES[kind])
        spec = TensorSpec(name, metadata.dtypes.get(name_in_model(name), stored), shape, *bounds)
        spec = replace(spec, frame=self.job.frames.get(name))
        on_host = engine.get_tensor_location(name) == trt.TensorLocation.HOST
        return Port(spec, stored, on_host, metadata.fits.get(name))


def runnable_tensorrt() -> TensorRT:
    tensorrt = find_tensorrt()
    if reason := tensorrt.can_run():
        raise MissingError(
            f"{tensorrt} cannot run an engine here: {reason}. "
            'An ONNX model runs without a GPU with device="cpu" (--device cpu).'
        )
    return tensorrt
