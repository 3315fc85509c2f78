"""`trtgraft.compare`: from files and keywords to a comparison, and its page."""

import contextlib
import functools
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx

import onnx_patch
from onnx_patch.graph.protos import all_nodes, fed_inputs, is_plugin
from trtgraft import cuda
from trtgraft.api.bench import open_baseline
from trtgraft.api.session import Session
from trtgraft.building.options import BuildOptions
from trtgraft.building.preparation import ModelSource, as_model, prepare
from trtgraft.building.progress import Progress, silent
from trtgraft.comparing.answers import judge_answers
from trtgraft.comparing.page import LayerTimes, render_page
from trtgraft.comparing.results import Comparison, Culprit
from trtgraft.comparing.tolerances import fixed_tolerance
from trtgraft.destination import check_destination
from trtgraft.errors import InputError, MissingError
from trtgraft.inputs import Inputs, InputSource, resolve_inputs
from trtgraft.quantising.study import calibrated
from trtgraft.runtime import BaseSession, is_engine_file
from trtgraft.runtime.engine import runnable_tensorrt
from trtgraft.runtime.timing import ALONE, GRAFTED
from trtgraft.searching.candidate import Candidate
from trtgraft.searching.culprit import explain, locate
from trtgraft.searching.search import Search

EngineSource = str | os.PathLike[str] | bytes

_ONLY_ITSELF = (
    "No plugin ran, so this only compared ONNX Runtime with itself. It checks trtgraft's "
    "rewriting of the graph, and says nothing of TensorRT."
)


def compare(
    model: ModelSource,
    engine: EngineSource | None = None,
    *,
    inputs: InputSource = None,
    answers: InputSource = None,
    device: str | None = None,
    atol: float | None = None,
    rtol: float | None = None,
    report: str | os.PathLike[str] | None = None,
    allow_host_code: bool = False,
    progress: Progress | None = None,
    **options: Any,
) -> Comparison:
    """Compares an engine with ONNX Runtime on the model. docs/checking.md has the rules.

    With no `engine`, one is built with the keywords of BuildOptions. With no GPU either, or with
    `device="cpu"`, the patched model runs on the CPU. `answers` are outputs for the `inputs` that
    were made elsewhere, and are judged in place of any engine's. `report` is an HTML file to write.
    """
    progress = progress or silent
    tolerance = None if atol is rtol is None else fixed_tolerance(atol or 0.0, rtol or 0.0)
    loaded, chosen = as_model(model), BuildOptions.from_keywords(options)
    if answers is not None and (inputs is None or engine is not None or device is not None):
        raise InputError(
            "--answers needs the --inputs that they answer, and no --engine or --device"
        )
    notes = []
    if engine is device is answers is None and (reason := cuda.why_unavailable()):
        device = "cpu"
        notes.append(f"No engine is built or run, since {reason}. The plugins run on the CPU.")
    device = device or "cuda"
    if device not in ("cuda", "cpu"):
        raise InputError(f"device must be 'cuda' or 'cpu', not {device!r}.")

    with contextlib.ExitStack() as stack:
        session: BaseSession
        if engine is not None:
            session = stack.enter_context(_open_engine(engine, chosen, device, allow_host_code))
            chosen = _options_of(session, loaded, options)
            if session.built_with is None and "precision" not in options:
                notes.append("The engine records no precision. Unless fp32, pass --fp16 or --bf16.")
        given = resolve_inputs(loaded, replace(chosen, check="auto"), inputs, fill=answers is None)
        if engine is answers is None:
            given = calibrated(loaded, given, progress)
        elif chosen.precision == "int8":
            given = replace(given, options=replace(given.options, ranges={}))
        if not given.sets:
            given = replace(given, sets={"opt shapes": given.usual}, notes=())
        given = replace(given, notes=(*notes, *given.notes))
        if report is not None:
            others = answers if isinstance(answers, list | tuple) else [answers]
            sources = (
                Path(each)
                for each in (model, engine, *others)
                if isinstance(each, str | os.PathLike)
            )
            check_destination(Path(report), *sources, *given.files)
        times: dict[str, LayerTimes | str] = {}
        if answers is not None:
            comparison = judge_answers(loaded, given, answers, tolerance)
        else:
            tensorrt = runnable_tensorrt() if device == "cuda" else None
            search = Search(loaded, given, tensorrt, progress, tolerance)
            stack.callback(search.close)
            if engine is None:
                candidate = search.build()
                session = stack.enter_context(search.open(candidate))
            else:
                candidate = Candidate(
                    given.options, report=prepare(loaded, given.options, tensorrt).report
                )
            comparison = _examine(search, candidate, session)
            times = {} if report is None else _layer_times(loaded, session, given, progress)
        if report is not None:
            title = loaded.graph.name if isinstance(model, onnx.ModelProto) else Path(model).name
            page = render_page(title, comparison, times)
            with onnx_patch.atomic_write(report) as file:
                file.write(page)
    return comparison


def _examine(search: Search, candidate: Candidate, session: BaseSession) -> Comparison:
    """Judges the session, and if it fails looks for the node that diverges."""
    comparison = search.judge(session, candidate.report)
    if candidate.prepared and not any(map(is_plugin, all_nodes(candidate.prepared.model.graph))):
        comparison = replace(comparison, notes=(*comparison.notes, _ONLY_ITSELF))
    if not comparison.failed or search.options.precision == "int8":
        return comparison
    search.progress("Looking for the node that diverges", None)
    case = comparison.smallest_failure
    failed = [check for check in case.checks if check.failed]
    try:
        flow = search.dataflow(candidate)
        culprit = explain(flow, locate(flow, failed, functools.partial(search.look, (), case.name)))
    except (InputError, MissingError) as error:
        culprit = Culprit(f"The search for the node that diverges failed: {error}")
    return replace(comparison, culprit=culprit)


def _open_engine(
    engine: EngineSource, options: BuildOptions, device: str, allow_host_code: bool
) -> Session:
    if options.has_shapes:
        raise InputError("an engine has its own shapes; leave out the shape flags, or --engine")
    if not isinstance(engine, bytes) and not is_engine_file(engine):
        raise InputError(f"--engine {engine} is not a TensorRT engine")
    return Session(engine, device, allow_host_code=allow_host_code)


def _options_of(
    session: BaseSession, model: onnx.ModelProto, given: Mapping[str, Any]
) -> BuildOptions:
    """The options that the session's engine was built with, as far as they are known."""
    if (session.built_with or {}).get("frame"):
        return BuildOptions.from_keywords({**(session.built_with or {}), **given})
    takes = sorted(spec.name for spec in session.inputs)
    if takes != (wanted := sorted(value.name for value in fed_inputs(model.graph))):
        raise InputError(f"the engine takes {takes}, but the model takes {wanted}")
    profile = {
        f"{corner}_shapes": {spec.name: getattr(spec, f"{corner}_shape") for spec in session.inputs}
        for corner in ("min", "opt", "max")
    }
    return BuildOptions.from_keywords({**(session.built_with or {}), **given, **profile})


def _layer_times(
    model: onnx.ModelProto, session: BaseSession, inputs: Inputs, progress: Progress
) -> dict[str, LayerTimes | str]:
    if session.device != "cuda":
        return dict.fromkeys((ALONE, GRAFTED), "Not measured: no engine was run.")
    progress(f"Building on {ALONE}, for the report", None)
    baseline = open_baseline(model, inputs.options, progress)
    grafted = session.layer_times(inputs.usual)
    if isinstance(baseline, str):
        return {ALONE: baseline, GRAFTED: grafted}
    with baseline:
        return {ALONE: baseline.layer_times(inputs.usual), GRAFTED: grafted}
