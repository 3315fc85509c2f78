"""What becomes of each case."""

import functools
import json
import os
import re
import traceback
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

import trtgraft
from benchmarks.node_tests.cases import Case, merged
from onnx_patch import ModelError, PatchResult
from trtgraft.building.builder import build_plan, building_tensorrt
from trtgraft.building.network import parse
from trtgraft.building.options import BuildOptions
from trtgraft.building.preparation import prepare

BUILT = ("as it is", "rewritten", "plugin")
FALSE_ALARM = "false alarm"
REFUSED = "refused"
"""The error names what is in the way, from the table. Any other outcome is a fault of ours."""

OPTIONS = BuildOptions(plugins="required", optimization_level=0, tf32=False, timing_cache=None)
_ABOUT_THE_FILE = re.compile("Input|The values of input|the model has opset")


@dataclass(frozen=True)
class Result:
    name: str
    op_type: str
    outcome: str
    remark: str = ""


def record(path: Path, results: Iterable[Result]) -> None:
    for result in results:
        with path.open("a") as file:
            file.write(json.dumps(asdict(result)) + "\n")


def read(path: Path) -> dict[str, Result]:
    """The first result of each case: a crash is recorded for all the cases of its job."""
    lines = path.read_text().splitlines() if path.exists() else []
    return {each.name: each for each in (Result(**json.loads(line)) for line in reversed(lines))}


def work(path: Path, cases: Sequence[Case], run: bool, options: BuildOptions) -> None:
    record(path, try_cases(cases, run, options))


def try_cases(
    cases: Sequence[Case], run: bool = False, options: BuildOptions = OPTIONS
) -> Iterator[Result]:
    """The cases that parse share an engine, so they need one opset. `run` checks its values."""
    parsed = []
    for case in cases:
        try:
            prepared = prepare(case.model, options, building_tensorrt())
            parse(building_tensorrt(), _builder(), prepared)
        except Exception as error:
            yield _failed(case, error)
        else:
            parsed.append((case, prepared))
    for alone in (each for each in parsed if each[1].report.obstacles):
        yield from _build([alone], run, options)
    yield from _build([each for each in parsed if not each[1].report.obstacles], run, options)


@functools.cache
def _builder() -> Any:
    trtgraft.load_plugins()
    return building_tensorrt().module.Builder(building_tensorrt().log.logger)


def _build(
    parsed: Sequence[tuple[Case, PatchResult]], run: bool, options: BuildOptions
) -> Iterator[Result]:
    if not parsed:
        return
    # ONNX's renaming misses a weight that a subgraph reads, so a case alone keeps its names.
    is_alone = len(parsed) == 1
    whole = parsed[0][0] if is_alone else merged([case for case, _ in parsed])
    try:
        plan = build_plan(whole.model, prepare(whole.model, options, building_tensorrt()), options)
        outputs = _run(whole, plan) if run else None
    except Exception as error:
        if isinstance(error, trtgraft.CudaError) and error.fatal:
            # The process can use the GPU no more, and its end is recorded as a crash.
            os._exit(1)
        if is_alone:
            yield _failed(parsed[0][0], error)
        else:
            yield from _build(parsed[::2], run, options)
            yield from _build(parsed[1::2], run, options)
        return
    for case, prepared in parsed:
        wrong = outputs and difference(case if is_alone else merged([case]), outputs)
        outcome = ("wrong", wrong) if wrong else _way(prepared)
        yield Result(case.name, case.op_type, *outcome)


def _run(case: Case, plan: bytes) -> dict[str, Any]:
    with trtgraft.Session(plan) as session:
        return session.run({spec.name: case.feeds[spec.name] for spec in session.inputs})


def _way(prepared: PatchResult) -> tuple[str, str]:
    if prepared.report.obstacles:
        return FALSE_ALARM, prepared.report.obstacles[0].reason
    if any(entry.plugin for entry in prepared.report.entries):
        return "plugin", ""
    return "rewritten" if prepared.report.mends else "as it is", ""


def _failed(case: Case, error: Exception) -> Result:
    outcome, remark = "unexplained", str(error)
    if isinstance(error, trtgraft.BuildError) and error.obstacles:
        outcome, remark = REFUSED, "\n".join(dict.fromkeys(o.reason for o in error.obstacles))
    elif isinstance(error, trtgraft.BuildError):
        remark += f"\n{error.details}"
    elif not isinstance(error, ModelError | trtgraft.TrtgraftError):
        outcome, remark = "traceback", "".join(traceback.format_exception(error, limit=-3))
    elif _ABOUT_THE_FILE.match(remark):
        outcome = REFUSED
    return Result(case.name, case.op_type, outcome, remark)


def difference(case: Case, outputs: dict[str, Any]) -> str:
    for name, expected in case.expected.items():
        actual = outputs.get(name, np.array("missing"))
        if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
            return f"{name} is {actual.dtype}{actual.shape}, not {expected.dtype}{expected.shape}"
        if expected.dtype.kind in "iub":
            close = actual == expected
        else:
            # Some expected values are typed in with four decimals.
            tolerance = 2e-4 if expected.itemsize > 2 else 1e-2
            values = (each.astype(np.float64) for each in (actual, expected))
            close = np.isclose(*values, 5 * tolerance, tolerance, equal_nan=True)
        if not close.all():
            return (
                f"{name} differs in {np.sum(~close)} of {close.size} values: "
                f"{actual[~close][:4]} for {expected[~close][:4]}"
            )
    return ""
