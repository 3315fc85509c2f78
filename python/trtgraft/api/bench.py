"""`trtgraft.bench`: a model on TensorRT alone beside trtgraft, or an engine."""

import math
import os
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import onnx

from onnx_patch import ModelError
from trtgraft import cuda
from trtgraft.api.session import Session
from trtgraft.building.options import BuildOptions
from trtgraft.building.preparation import ModelSource, as_model
from trtgraft.building.profile import Shape
from trtgraft.building.progress import Progress, silent
from trtgraft.errors import BuildError, InputError
from trtgraft.inputs import Inputs, InputSource, resolve_inputs, shapes_of
from trtgraft.quantising.study import calibrated
from trtgraft.runtime import BaseSession, is_engine_file
from trtgraft.runtime.engine import runnable_tensorrt
from trtgraft.runtime.timing import ALONE, GRAFTED, Timing, time_in_turns
from trtgraft.searching.door import find_engine
from trtgraft.tensorrt import find_tensorrt


def open_unchecked(
    model: onnx.ModelProto, options: BuildOptions, progress: Progress
) -> BaseSession:
    runnable_tensorrt()
    best = find_engine(model, Inputs({}, replace(options, check="off", tune=False)), progress).best
    return BaseSession.on_gpu(best.plan, "the new engine", options.embed_plugins)


def open_baseline(
    model: onnx.ModelProto, options: BuildOptions, progress: Progress
) -> BaseSession | str:
    """The model on TensorRT alone at the same settings, or why TensorRT refuses it."""
    alone = replace(options, plugins="none", barriers=(), fp32=())
    try:
        return open_unchecked(model, alone, progress)
    except (BuildError, ModelError) as error:
        return str(error)


@dataclass(frozen=True)
class Benchmark:
    """`timings` are by engine. `no_baseline` says why TensorRT alone has none.

    `notes` say what was assumed of the inputs.
    """

    gpu: str
    host: str
    shapes: Mapping[str, Shape]
    timings: Mapping[str, Timing]
    no_baseline: str | None = None
    notes: tuple[str, ...] = ()

    @property
    def speedup(self) -> float | None:
        timings = self.timings
        return timings[ALONE].median / timings[GRAFTED].median if ALONE in timings else None


def bench(
    model: ModelSource,
    *,
    inputs: InputSource = None,
    seconds: float = 1.0,
    allow_host_code: bool = False,
    progress: Progress | None = None,
    **options: Any,
) -> Benchmark:
    """Time a model on TensorRT alone and with plugins, or time an engine. No value is checked."""
    if not 0 < seconds < math.inf:
        raise InputError(f"--seconds must be a positive number, not {seconds}")
    sessions: dict[str, BaseSession] = {}
    no_baseline, chosen = None, replace(BuildOptions.from_keywords(options), check="off")
    with ExitStack() as stack:
        if isinstance(model, str | os.PathLike) and is_engine_file(model):
            engine = stack.enter_context(Session(model, allow_host_code=allow_host_code, **options))
            given = resolve_inputs(engine.inputs, chosen, inputs)
            sessions["engine"] = engine
        else:
            loaded = as_model(model)
            given = calibrated(loaded, resolve_inputs(loaded, chosen, inputs), progress or silent)
            grafted = stack.enter_context(open_unchecked(loaded, given.options, progress or silent))
            baseline = open_baseline(loaded, given.options, progress or silent)
            if isinstance(baseline, str):
                no_baseline = baseline
            else:
                sessions[ALONE] = stack.enter_context(baseline)
            sessions[GRAFTED] = grafted
        measured = time_in_turns(list(sessions.values()), given.usual, seconds)
    timings = dict(zip(sessions, measured, strict=True))
    gpu, version = cuda.device_info().name, str(find_tensorrt())
    return Benchmark(gpu, version, shapes_of(given.usual), timings, no_baseline, given.notes)
