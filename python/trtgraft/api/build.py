"""`trtgraft.build`: from a model to an engine's file, tuned, checked and repaired."""

from __future__ import annotations

import logging
import os
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import onnx

from onnx_patch import Report, atomic_write
from trtgraft.building.options import BuildOptions
from trtgraft.building.preparation import ModelSource, as_model
from trtgraft.building.profile import Profile, resolve_profile
from trtgraft.building.progress import Progress, silent
from trtgraft.comparing.page import render_page
from trtgraft.comparing.results import Comparison
from trtgraft.destination import check_destination
from trtgraft.errors import InputError
from trtgraft.inputs import InputSource, resolve_inputs
from trtgraft.searching.candidate import Candidate, Change
from trtgraft.searching.door import accept, find_engine

_log = logging.getLogger("trtgraft.build")


@dataclass(frozen=True)
class BuildResult:
    """A finished build. docs/python.md describes each field."""

    path: Path
    report: Report
    profile: Profile
    seconds: float
    check: Comparison | None = None
    unchecked: str | None = None
    repairs: tuple[Change, ...] = ()
    trials: tuple[Candidate, ...] = ()
    phases: Mapping[str, float] = field(default_factory=dict)
    flags: str = ""


def build(
    model: ModelSource,
    output: str | os.PathLike[str],
    *,
    inputs: InputSource = None,
    report: str | os.PathLike[str] | None = None,
    progress: Progress | None = None,
    **options: Any,
) -> BuildResult:
    """Patch an ONNX model, build its engine, check it, and repair it if it is wrong.

    `report` is an HTML file to write, and `options` are the fields of BuildOptions.
    """
    started, path = time.monotonic(), Path(output)
    chosen, loaded = BuildOptions.from_keywords(options), as_model(model)
    if chosen.check == "off" and report is not None:
        raise InputError("--report shows the check; leave out --check off")
    if report is not None and Path(report).resolve() == path.resolve():
        raise InputError(f"--report and --output are both {path}")
    given = resolve_inputs(loaded, chosen, inputs)
    source = None if isinstance(model, onnx.ModelProto) else Path(model)
    for destination in (path, *([] if report is None else [Path(report)])):
        check_destination(destination, source, *given.files)
    profile = resolve_profile(loaded, given.options)

    found = find_engine(loaded, given, progress or silent)
    best = found.best
    if report is not None and best.check:
        title = source.name if source else loaded.graph.name
        repairs = [(repair.reason, repair.flags) for repair in best.repairs]
        with atomic_write(report) as file:
            file.write(render_page(title, best.check, {}, repairs))
    elif report is not None:
        _log.warning("%s is not written, since there is no check to show.", report)
    accept(best)
    with atomic_write(path) as file:
        file.write(best.plan)
    verdict = best.check, best.unchecked, best.repairs, found.trials, found.phases, best.flags
    return BuildResult(path, best.report, profile, time.monotonic() - started, *verdict)
