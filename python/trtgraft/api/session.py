"""`trtgraft.Session`."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from trtgraft.building.options import BuildOptions
from trtgraft.building.preparation import ModelSource, as_model, prepare
from trtgraft.building.progress import Progress, silent
from trtgraft.errors import InputError
from trtgraft.inputs import InputSource, resolve_inputs
from trtgraft.runtime import BaseSession, is_engine_file
from trtgraft.runtime.cpu import CpuRunner
from trtgraft.runtime.engine import Engine, refuse_other_files, runnable_tensorrt
from trtgraft.runtime.gpu import GpuRunner
from trtgraft.searching.door import accept, find_engine

_UNCHECKED = 'To run it all the same, pass check="warn" or "off" (--check).'


class Session(BaseSession):
    """Runs an ONNX model, or an engine given as a path or as bytes.

    On "cuda" a model is built and checked first, with the keywords of `build`. On "cpu" plugin
    nodes run on the library's CPU path and all other nodes on ONNX Runtime. Calls from several
    threads take turns: give each thread a `fork()` to overlap them.
    """

    def __init__(
        self,
        source: ModelSource | bytes,
        device: str = "cuda",
        *,
        inputs: InputSource = None,
        allow_host_code: bool = False,
        progress: Progress | None = None,
        **options: Any,
    ) -> None:
        if device not in ("cuda", "cpu"):
            raise InputError(f"device must be 'cuda' or 'cpu', not {device!r}.")
        chosen = BuildOptions.from_keywords(options)
        is_built = isinstance(source, bytes | bytearray | memoryview) or (
            isinstance(source, str | os.PathLike) and is_engine_file(source)
        )
        if is_built and (inputs is not None or chosen.check == "require"):
            raise InputError("An engine is checked by `compare`, against its ONNX model.")
        if isinstance(source, bytes | bytearray | memoryview):
            super().__init__(_open(bytes(source), "the engine", device, chosen, allow_host_code))
        elif isinstance(source, str | os.PathLike) and is_built:
            plan, label = Path(source).read_bytes(), os.fspath(source)
            super().__init__(_open(plan, label, device, chosen, allow_host_code))
        elif device == "cpu":
            prepared = prepare(as_model(source), chosen, None)
            super().__init__(CpuRunner(prepared, chosen), prepared.report)
        else:
            model = as_model(source)
            runnable_tensorrt()
            best = find_engine(
                model, resolve_inputs(model, chosen, inputs), progress or silent
            ).best
            accept(best.verdict, best.options, _UNCHECKED)
            engine = Engine(best.plan, "the new engine", chosen.embed_plugins)
            super().__init__(GpuRunner(engine), best.report)


def _open(
    plan: bytes, label: str, device: str, options: BuildOptions, allow_host_code: bool
) -> GpuRunner:
    refuse_other_files(plan, label)
    if device == "cpu":
        raise InputError(f"Cannot run {label} on the CPU: only ONNX models run there.")
    defaults = BuildOptions(
        check=options.check, mean=options.mean, std=options.std, bgr=options.bgr
    )
    if changed := [name for name, value in vars(options).items() if value != vars(defaults)[name]]:
        raise InputError(f"{changed[0]} applies to an ONNX model, and {label} is already built.")
    engine = Engine(plan, label, allow_host_code)
    if engine.job.frames and (options.mean, options.std, options.bgr) != (None, None, False):
        raise InputError(f"{label} takes frames, and has its --mean, --std and --bgr built in.")
    return GpuRunner(engine)
