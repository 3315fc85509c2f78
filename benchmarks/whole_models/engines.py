"""Builds a model's engines, checks their outputs and times them in turn."""

import logging
import statistics
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import onnx_patch
import trtgraft
from benchmarks.whole_models.catalogue import MODELS
from benchmarks.whole_models.records import BASELINE, FLOOR, Entry
from trtgraft import cuda, tensorrt
from trtgraft.building.options import BuildOptions
from trtgraft.comparing.comparison import Expectations
from trtgraft.comparing.tolerances import choose_tolerance
from trtgraft.inputs import resolve_inputs

Arrays = Mapping[str, NDArray[Any]]

ROUNDS = 7
SECONDS_PER_ROUND = 0.05
SLOWEST_LAYERS = 12


def build(
    entry: Entry, level: int | None, caches: Path, checked: bool, repair_seconds: float
) -> None:
    """trtgraft's engine is checked and repaired, as a user's is. TensorRT's is left as it comes."""
    feeds = _feeds(entry)
    policy, *keep = (BASELINE if entry.variant == FLOOR else entry.variant).split("-")
    entry.start(shape=feeds["x0"].shape, level=level, tensorrt=str(tensorrt.find_tensorrt()))
    with _recording_failure(entry), _logging_to(entry.log):
        result = trtgraft.build(
            entry.source,
            entry.engine,
            check="warn" if checked and policy != BASELINE else "off",
            inputs=feeds,
            repair_seconds=repair_seconds,
            plugins=policy,
            tune=False,
            keep=keep,
            precision="fp16",
            optimization_level=level,
            timing_cache=caches / f"{entry.model}.cache",
            **MODELS[entry.model].profile(feeds),
        )
    entry.add(
        build_seconds=result.seconds,
        phase_seconds=dict(result.phases),
        rules=Counter(each.rule for each in result.report.entries if each.replaced),
        repairs=[repair.to_dict() for repair in result.repairs],
        comparison=result.check and result.check.to_dict(),
    )


def compare(entries: Sequence[Entry]) -> None:
    """`compare`'s verdict on each of a model's engines that its build did not check.

    `trtgraft.compare` would also run the reference for each, and build more to find a culprit.
    """
    waiting = [entry for entry in entries if entry.is_built and not entry.read()["comparison"]]
    if not waiting:
        return
    with _recording_failure(*waiting):
        model, feeds = onnx_patch.load(waiting[0].source), _feeds(waiting[0])
        expectations = Expectations(model, resolve_inputs(model, BuildOptions(), feeds))
        expectations.wait()
    tolerance = choose_tolerance(model, "fp16", tf32=True)
    for entry in waiting:
        with _recording_failure(entry), trtgraft.Session(entry.engine) as session:
            comparison = expectations.judge(session, tolerance, "The engine")
        entry.add(comparison=comparison.to_dict(), compare_failure=None)


def measure(entries: Sequence[Entry]) -> None:
    """Times engines of one model against each other."""
    feeds = _feeds(entries[0])
    turn = {"gpu": cuda.device_info().name, "timed_at": time.time()}
    with ExitStack() as stack:
        sessions = {entry: stack.enter_context(trtgraft.Session(entry.engine)) for entry in entries}
        # Short turns, so that a drifting clock or temperature touches every engine alike.
        medians: dict[Entry, list[float]] = {entry: [] for entry in entries}
        for _ in range(ROUNDS):
            for entry, session in sessions.items():
                medians[entry].append(statistics.median(session.time(feeds, SECONDS_PER_ROUND)))

        for entry, session in sessions.items():
            outputs, expected = session.run(feeds), entry.source.with_suffix(".expected.npz")
            layers = session.layer_times(feeds)
            entry.add(
                **turn,
                milliseconds=statistics.median(medians[entry]),
                round_milliseconds=medians[entry],
                device_memory=session.device_memory,
                engine_bytes=entry.engine.stat().st_size,
                error=None if entry.variant == FLOOR else error(outputs, np.load(expected)),
                slowest_layers=sorted(layers, key=lambda layer: -layer[1])[:SLOWEST_LAYERS],
                layers=layers,
            )


def error(actual: Arrays, expected: Arrays) -> float:
    """The worst output's relative L2 error or, for labels, the share that differs."""
    errors = []
    for name, wanted in expected.items():
        if wanted.dtype.kind == "f":
            exact = wanted.astype(np.float64)
            errors.append(np.linalg.norm(actual[name] - exact) / np.linalg.norm(exact))
        else:
            errors.append(np.mean(actual[name] != wanted))
    return float(np.max(errors))


def _feeds(entry: Entry) -> Arrays:
    return dict(np.load(entry.source.with_suffix(".npz")))


@contextmanager
def _recording_failure(*entries: Entry) -> Iterator[None]:
    try:
        yield
    except Exception as problem:
        for entry in entries:
            entry.fail(f"{type(problem).__name__}: {problem}")
        raise


@contextmanager
def _logging_to(path: Path) -> Iterator[None]:
    """Keeps the steps of the check and of the search for a repair."""
    log, handler = logging.getLogger("trtgraft.build"), logging.FileHandler(path, "w")
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
    log.setLevel(logging.INFO)
    log.addHandler(handler)
    try:
        yield
    finally:
        log.removeHandler(handler)
        handler.close()
