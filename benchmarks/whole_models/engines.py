"""Builds a model's engines, times them in turn and checks their outputs."""

import json
import statistics
import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from numpy.typing import NDArray

import trtgraft
from trtgraft import cuda, hosts

Arrays = Mapping[str, NDArray[Any]]

BASELINE = "none"
ROUNDS = 7
SECONDS_PER_ROUND = 0.08
# Random weights leave many scores nearly tied, and fp16 rounding flips a few of their labels.
MOST_ERROR = 0.02


def write_reference(model: str, folder: Path) -> None:
    """Seeded inputs, and ONNX Runtime's outputs for the untouched model."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 4
    session = onnxruntime.InferenceSession(
        folder / f"{model}.onnx", options, providers=["CPUExecutionProvider"]
    )
    generator = np.random.default_rng(0)
    feeds: dict[str, Any] = {
        tensor.name: generator.standard_normal(tensor.shape, dtype=np.float32)
        for tensor in session.get_inputs()
    }
    names = [tensor.name for tensor in session.get_outputs()]
    outputs = dict(zip(names, session.run(names, feeds), strict=True))
    np.savez(folder / f"{model}.inputs.npz", **feeds)
    np.savez(folder / f"{model}.outputs.npz", **outputs)


def build(model: str, variant: str, folder: Path, level: int | None, caches: Path) -> None:
    """A variant is a policy, then any rules to leave out: `auto`, `all`, `auto-resize-pad`."""
    policy, *keep = variant.split("-")
    engine = folder / f"{model}.{variant}.engine"
    engine.unlink(missing_ok=True)
    result = trtgraft.build(
        folder / f"{model}.onnx",
        engine,
        plugins=policy,
        keep=tuple(keep),
        precision="fp16",
        optimization_level=level,
        timing_cache=caches / f"{model}.cache",
    )
    entries = result.report.entries if result.report else ()
    facts = {
        "optimization_level": level,
        "build_seconds": round(result.seconds, 1),
        "rules": Counter(entry.rule for entry in entries if entry.replaced),
    }
    engine.with_suffix(".json").write_text(json.dumps(facts))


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


def measure(model: str, variants: Sequence[str], folder: Path, results: Path) -> None:
    feeds = dict(np.load(folder / f"{model}.inputs.npz"))
    expected = dict(np.load(folder / f"{model}.outputs.npz"))
    records: dict[str, Any] = {}
    with ExitStack() as stack:
        sessions, outputs = {}, {}
        for variant in variants:
            engine = folder / f"{model}.{variant}.engine"
            if engine.exists():
                sessions[variant] = stack.enter_context(trtgraft.Session(engine))
                outputs[variant] = sessions[variant].run(feeds)

        # Short turns, so that a drifting clock or temperature touches every engine alike.
        medians: dict[str, list[float]] = {variant: [] for variant in sessions}
        for _ in range(ROUNDS):
            for variant, session in sessions.items():
                medians[variant].append(statistics.median(session.time(feeds, SECONDS_PER_ROUND)))

        for variant, session in sessions.items():
            engine = folder / f"{model}.{variant}.engine"
            errors = {"onnxruntime": error(outputs[variant], expected)}
            if variant != BASELINE and BASELINE in outputs:
                errors[BASELINE] = error(outputs[variant], outputs[BASELINE])
            records[variant] = {
                **json.loads(engine.with_suffix(".json").read_text()),
                "milliseconds": statistics.median(medians[variant]),
                "round_milliseconds": medians[variant],
                "device_memory": session.device_memory,
                "engine_bytes": engine.stat().st_size,
                "error_against": errors,
                "agrees": all(value <= MOST_ERROR for value in errors.values()),
                "layers": session.layer_times(feeds),
            }

    host = hosts.find_host()
    machine = {"gpu": cuda.device_info().name, "tensorrt": f"{host.name} {host.version}"}
    document = {"model": model, **machine, "variants": records}
    (results / f"{model}.json").write_text(json.dumps(document, indent=1))
    if not records or not all(record["agrees"] for record in records.values()):
        sys.exit(f"{model}: no engine was built, or an engine's outputs are wrong")
