"""Times the kernels beside PyTorch: python -m benchmarks.operators [resize pad ...]."""

import argparse
import importlib
import json
import pkgutil
import re
from pathlib import Path
from typing import Any

import torch

from benchmarks.harness import Timer, measure


def describe(result: dict[str, Any]) -> str:
    ours = result["ms"]
    error = "" if result["error"] is None else f" error {result['error']:.1e}"
    peers = ", ".join(f"{name} {ms:.4f} ({ms / ours:.2f}x)" for name, ms in result["peers"].items())
    return (
        f"{result['label']} {result['type']} [{result['kernel']}]: {ours:.4f} ms, "
        f"{result['limit_ms'] / ours:.0%} of limit{error} | {peers}"
    )


def main() -> None:
    modules = pkgutil.iter_modules([str(Path(__file__).parent)])
    known = [module.name for module in modules if not module.name.startswith("_")]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("operators", nargs="*", default=known, help=", ".join(known))
    parser.add_argument("--only", default="", help="a regular expression for the labels")
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile")
    parser.add_argument("--json", type=Path, help="also write the results here")
    arguments = parser.parse_args()

    torch.manual_seed(0)
    timer = Timer()
    card, rate = torch.cuda.get_device_name(), timer.copy_rate / 1e9
    print(f"{card}, PyTorch {torch.__version__}, copy at {rate:.2f} TB/s")
    results = []
    for name in arguments.operators:
        for case in importlib.import_module(f"benchmarks.operators.{name}").cases():
            if re.search(arguments.only, case.label):
                results.append(measure(case, timer, compile_peers=not arguments.no_compile))
                print(describe(results[-1]), flush=True)
    if arguments.json:
        summary = {"card": card, "copy_tb_per_s": rate, "results": results}
        arguments.json.write_text(json.dumps(summary, indent=1))


if __name__ == "__main__":
    main()
