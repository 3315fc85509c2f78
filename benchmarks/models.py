"""Whole models in fp16, with TensorRT alone and with trtgraft, at the same builder settings.

    python -m benchmarks.models export     ONNX files; needs PyTorch
    python -m benchmarks.models build      engines, in parallel; needs TensorRT
    python -m benchmarks.models time       one model at a time, its engines taking turns
    python -m benchmarks.models measure    build, then time
    python -m benchmarks.models chart      the chart and the table; needs Matplotlib

A model's engines are built in order with one timing cache, so the layers that they share get
the same kernels, and the difference between them is the rewriting's.
"""

import argparse
import os
from functools import partial
from pathlib import Path

from benchmarks.whole_models import catalogue, figures
from benchmarks.whole_models.jobs import Job, run_chains


def export(arguments: argparse.Namespace) -> bool:
    chains = [
        [Job(f"export {model}", partial(catalogue.export, model, arguments.folder))]
        for model in arguments.models
    ]
    return run_chains(chains, arguments.jobs, arguments.limit)


def build(arguments: argparse.Namespace) -> bool:
    from benchmarks.whole_models import engines

    folder, caches = arguments.folder, arguments.caches or arguments.folder
    caches.mkdir(parents=True, exist_ok=True)
    chains = []
    for model in arguments.models:
        builds = [
            Job(
                f"build {model} {variant}",
                partial(engines.build, model, variant, folder, arguments.level, caches),
            )
            for variant in arguments.variants
        ]
        chains += [[job] for job in builds] if arguments.at_once else [builds]
        chains.append([Job(f"reference {model}", partial(engines.write_reference, model, folder))])
    return run_chains(chains, arguments.jobs, arguments.limit)


def time(arguments: argparse.Namespace) -> bool:
    from benchmarks.whole_models import engines

    arguments.results.mkdir(parents=True, exist_ok=True)
    chain = [
        Job(
            f"time {model}",
            partial(
                engines.measure, model, arguments.variants, arguments.folder, arguments.results
            ),
        )
        for model in arguments.models
    ]
    succeeded = run_chains([chain], 1, arguments.limit)
    print(figures.table(arguments.results))
    return succeeded


def measure(arguments: argparse.Namespace) -> bool:
    return all([build(arguments), time(arguments)])


def chart(arguments: argparse.Namespace) -> bool:
    figures.chart(arguments.results, arguments.chart)
    print(figures.table(arguments.results))
    return True


def main() -> int:
    steps = {step.__name__: step for step in (export, build, time, measure, chart)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("step", choices=steps)
    add("--models", nargs="+", choices=catalogue.TITLES, default=list(catalogue.TITLES))
    add(
        "--variants",
        nargs="+",
        default=["none", "auto"],
        help="policies, each with any rules to leave out after hyphens, as in auto-resize-pad",
    )
    add("--folder", type=Path, default=Path("build/models"), help="for ONNX files and engines")
    add("--results", type=Path, default=Path("build/models/results"), help="for the JSON files")
    add("--caches", type=Path, help="for the timing caches (default: --folder)")
    add("--chart", type=Path, default=Path("docs/images/models.svg"))
    add("--level", type=int, choices=range(6), help="TensorRT's builder optimisation level")
    add("--jobs", type=int, default=os.cpu_count() or 1, help="processes at a time")
    add("--at-once", action="store_true", help="build a model's engines side by side")
    add("--limit", type=float, help="seconds after which a step stops what is still running")
    arguments = parser.parse_args()
    return 0 if steps[arguments.step](arguments) else 1


if __name__ == "__main__":
    raise SystemExit(main())
