"""`trtgraft.build`: from a model to an engine's file, tuned, checked and repaired."""

from __future__ import annotations

import logging
import os
import re
import time
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import onnx

from onnx_patch import Report, atomic_write
from onnx_patch.graph.profile import Profile
from onnx_patch.graph.protos import all_nodes
from trtgraft.building.options import BuildOptions
from trtgraft.building.preparation import ModelSource, as_model
from trtgraft.building.progress import Progress, silent
from trtgraft.comparing.page import render_page
from trtgraft.comparing.results import Comparison
from trtgraft.destination import check_destination
from trtgraft.errors import CheckError, InputError
from trtgraft.inputs import InputSource, resolve_inputs
from trtgraft.quantising.study import Quantisation
from trtgraft.runtime.header import header_for
from trtgraft.searching.candidate import Candidate, Change
from trtgraft.searching.door import accept, find_engine

_log = logging.getLogger("trtgraft.build")

_QUANTISED = re.compile("QuantizeLinear|QLinear|Integer")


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
    cpu_check: Comparison | None = None
    precision: str = ""
    quantisation: Quantisation | None = None

    @property
    def speedup(self) -> float | None:
        """Over TensorRT alone, or with only the plugins that it needs, if that was timed."""
        if self.quantisation:
            return None
        plain = [t for t in self.trials if t.options.plugins in ("none", "required")]
        times = [trial.milliseconds for trial in plain if trial.milliseconds]
        chosen = next((t.milliseconds for t in self.trials if t.chosen), None)
        return min(times) / chosen if times and chosen else None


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
    header = header_for(loaded, chosen)
    given = resolve_inputs(loaded, chosen, inputs)
    source = None if isinstance(model, onnx.ModelProto) else Path(model)
    for destination in (path, *([] if report is None else [Path(report)])):
        check_destination(destination, source, *given.files)

    found = find_engine(loaded, given, progress or silent, every_harm=report is not None)
    best = found.best
    if report is not None and best.check:
        title = source.name if source else loaded.graph.name
        repairs = [(repair.reason, repair.flags) for repair in best.repairs]
        harms = found.quantisation.layers if found.quantisation else ()
        with atomic_write(report) as file:
            file.write(render_page(title, best.check, {}, repairs, harms))
    elif report is not None:
        _log.warning("%s is not written, since there is no check to show.", report)
    is_quantised = any(_QUANTISED.search(node.op_type) for node in all_nodes(loaded.graph))
    if is_quantised and " and " not in best.precision and not found.quantisation:
        _log.warning(
            "The file is quantised in a way that TensorRT cannot run in int8, so its engine "
            "computes the same values in %s. --int8 with --inputs quantises it afresh.",
            best.precision,
        )
    _deliver(replace(best, plan=header + best.plan), path, source)
    return BuildResult(
        path,
        best.report,
        best.profile,
        time.monotonic() - started,
        check=None if best.unchecked else best.check,
        cpu_check=best.check if best.unchecked else None,
        unchecked=best.unchecked,
        repairs=best.repairs,
        trials=found.trials,
        phases=found.phases,
        flags=best.flags,
        precision=best.precision,
        quantisation=found.quantisation,
    )


def _deliver(best: Candidate, path: Path, source: Path | None) -> None:
    """An engine that `auto` rejects is kept under another name, since it took minutes."""
    rejected = path.with_name(f"{path.name}.rejected")
    keeps = best.options.check == "auto" and (path.is_file() or not path.exists())
    otherwise = f"{path} was not written. The engine is in {rejected}."
    try:
        accept(best.verdict, best.options, otherwise if keeps else "No engine was written.")
    except CheckError:
        if keeps:
            check_destination(rejected, source)
            with atomic_write(rejected) as file:
                file.write(best.plan)
        raise
    with atomic_write(path) as file:
        file.write(best.plan)
