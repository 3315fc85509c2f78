"""Whole models in fp16, with TensorRT alone and with trtgraft, at the same builder settings.

    python -m benchmarks.models export    ONNX files, inputs and outputs; needs PyTorch
    python -m benchmarks.models build     engines, and their comparisons; needs TensorRT
    python -m benchmarks.models time      one model at a time, its engines taking turns
    python -m benchmarks.models peer      the same models under torch.compile; needs PyTorch
    python -m benchmarks.models report    a Markdown table, from the results of one or more runs

The stages share a folder, and each skips what it has already done there. A model's engines are
built in order with one timing cache, so the layers that they share get the same kernels, and the
difference between them is the rewriting's.
"""

import argparse
from functools import partial
from pathlib import Path

from benchmarks.whole_models import figures
from benchmarks.whole_models.catalogue import MODELS
from benchmarks.whole_models.jobs import Job, run_chains
from benchmarks.whole_models.records import BASELINE, FLOOR, PEER, Entry


def _entries(arguments: argparse.Namespace, model: str) -> list[Entry]:
    return [
        Entry(model, variant, arguments.folder, arguments.results[-1])
        for variant in arguments.variants
        if variant != FLOOR or MODELS[model].has_floor
    ]


def _export(entry: Entry, small: bool) -> None:
    # Imported here because the other stages need no PyTorch.
    from benchmarks.whole_models import exporting

    exporting.export(entry.model, entry.folder, small, floor=entry.variant == FLOOR)


def export(arguments: argparse.Namespace) -> bool:
    entries = {
        entry.source: entry for model in arguments.models for entry in _entries(arguments, model)
    }
    chains = [
        [Job(f"export {source.stem}", partial(_export, entry, arguments.small))]
        for source, entry in entries.items()
        if arguments.again or not source.exists()
    ]
    return run_chains(chains, arguments.jobs, arguments.limit)


def build(arguments: argparse.Namespace) -> bool:
    from benchmarks.whole_models import engines

    level, checked = arguments.level, not arguments.unchecked
    settings = level, arguments.caches or arguments.folder, checked, arguments.repair_seconds
    chains = []
    for model in arguments.models:
        entries = _entries(arguments, model)
        chain = [
            Job(
                f"build {model} {entry.variant}",
                partial(engines.build, entry, *settings),
                partial(entry.fail, "The process crashed."),
            )
            for entry in entries
            if arguments.again or not entry.was_tried(level)
        ]
        if checked:
            whole = [entry for entry in entries if entry.variant != FLOOR]
            chain.append(Job(f"compare {model}", partial(engines.compare, whole)))
        chains.append(chain)
    return run_chains(chains, arguments.jobs, arguments.limit)


def time(arguments: argparse.Namespace) -> bool:
    from benchmarks.whole_models import engines

    chain = []
    for model in arguments.models:
        built = [entry for entry in _entries(arguments, model) if entry.is_built]
        if any(arguments.again or "milliseconds" not in entry.read() for entry in built):
            chain.append(Job(f"time {model}", partial(engines.measure, built)))
    return run_chains([chain], 1, arguments.limit)


def peer(arguments: argparse.Namespace) -> bool:
    from benchmarks.whole_models import compiling

    entries = (Entry(m, PEER, arguments.folder, arguments.results[-1]) for m in arguments.models)
    chain = [
        Job(f"compile {entry.model}", partial(compiling.measure, entry, arguments.small))
        for entry in entries
        if arguments.again or "milliseconds" not in entry.read()
    ]
    return run_chains([chain], 1, arguments.limit)


def report(arguments: argparse.Namespace) -> bool:
    results = figures.load(arguments.results)
    results = {model: results[model] for model in arguments.models if model in results}
    print(figures.table(results))
    if arguments.chart:
        figures.chart(results, arguments.chart)
    return True


def main(words: list[str] | None = None) -> int:
    stages = {stage.__name__: stage for stage in (export, build, time, peer, report)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("stage", choices=stages)
    add("--models", nargs="+", choices=MODELS, default=list(MODELS))
    add(
        "--variants",
        nargs="+",
        default=[BASELINE, "auto"],
        help="floor, or policies with any rules to leave out after hyphens, as in auto-resize-pad",
    )
    add("--folder", type=Path, default=Path("build/models"), help="for ONNX files and engines")
    add(
        "--results",
        type=Path,
        nargs="+",
        help="for the JSON files (default: FOLDER/results); report takes several, oldest first",
    )
    add("--caches", type=Path, help="for the timing caches (default: --folder)")
    add("--level", type=int, choices=range(6), help="TensorRT's builder optimisation level")
    add("--jobs", type=int, default=3, help="processes at a time")
    add("--limit", type=float, help="seconds after which a stage stops what is still running")
    add("--again", action="store_true", help="repeat what is already done")
    add("--small", action="store_true", help="export the shrunken copies, for a trial run")
    add("--unchecked", action="store_true", help="build with no comparison and no repair")
    add("--repair-seconds", type=float, default=300, help="for each engine that fails its check")
    add("--chart", type=Path, help="an image for report to draw; needs Matplotlib")
    arguments = parser.parse_args(words)
    arguments.results = arguments.results or [arguments.folder / "results"]
    return 0 if stages[arguments.stage](arguments) else 1


if __name__ == "__main__":
    raise SystemExit(main())
