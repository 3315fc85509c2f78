"""ONNX's node tests through `trtgraft.build`, on the installed TensorRT.

    python -m benchmarks.node_tests RESULTS.jsonl          build each case
    python -m benchmarks.node_tests RESULTS.jsonl --run    and check its values, on a GPU

Results are appended as they come, and a case that has one is skipped. The exit status is 1 if a
case neither builds nor is refused by name.
"""

import argparse
import re
from collections import Counter
from dataclasses import replace
from functools import partial
from pathlib import Path

from benchmarks.node_tests.cases import all_cases, in_groups
from benchmarks.node_tests.trial import (
    BUILT,
    FALSE_ALARM,
    OPTIONS,
    REFUSED,
    Result,
    read,
    record,
    work,
)
from benchmarks.whole_models.jobs import Job, run_chains


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("results", type=Path)
    parser.add_argument("--run", action="store_true", help="run the engines")
    parser.add_argument("--precision", choices=("fp32", "fp16", "bf16"), default="fp32")
    parser.add_argument("--only", default="", help="a regular expression for the cases' names")
    parser.add_argument("--merge", type=int, default=1, help="cases that share an engine")
    parser.add_argument("--jobs", type=int, default=1, help="processes")
    parser.add_argument("--limit", type=float, help="seconds for all")
    arguments = parser.parse_args()
    if arguments.run and arguments.precision != "fp32":
        parser.error("--run holds values to float32's tolerance")
    options = replace(OPTIONS, precision=arguments.precision)

    path, known = arguments.results, read(arguments.results)
    cases = [c for c in all_cases() if c.name not in known and re.search(arguments.only, c.name)]
    jobs = [
        Job(
            f"{group[0].name} and {len(group) - 1} more",
            partial(work, path, group, arguments.run, options),
            partial(record, path, [Result(case.name, case.op_type, "crash") for case in group]),
        )
        for group in in_groups(cases, arguments.merge)
    ]
    finished = run_chains([[job] for job in jobs], arguments.jobs, arguments.limit)
    results = list(read(path).values())
    faults = [result for result in results if result.outcome not in (*BUILT, REFUSED)]
    for result in faults:
        print(f"{result.name}: {result.outcome}: {result.remark}")
    print(dict(Counter(result.outcome for result in results)))
    return int(any(result.outcome != FALSE_ALARM for result in faults) or not finished)


if __name__ == "__main__":
    raise SystemExit(main())
