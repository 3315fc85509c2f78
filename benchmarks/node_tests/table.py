"""Writes the tables of README.md, beside this file.

python -m benchmarks.node_tests.table BUILT.jsonl RUN.jsonl
"""

import sys
from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import Path

from benchmarks.node_tests.trial import BUILT, REFUSED, Result, read

_PAGE = Path(__file__).with_name("README.md")
_MARK = "<!-- benchmarks.node_tests.table writes the rest of this page. -->"


def _counts(results: Iterable[Result]) -> str:
    counts = Counter(result.outcome for result in results)
    order = dict.fromkeys((*BUILT, REFUSED, *counts))
    return ", ".join(f"{counts[outcome]} {outcome}" for outcome in order if counts[outcome])


def tables(built: Iterable[Result], run: Iterable[Result]) -> str:
    totals: dict[bool, tuple[list[Result], list[Result]]] = {False: ([], []), True: ([], [])}
    operators: dict[str, tuple[list[Result], list[Result]]] = defaultdict(lambda: ([], []))
    for side, results in enumerate((built, run)):
        for result in results:
            totals[is_expanded := "_expanded" in result.name][side].append(result)
            if not is_expanded:
                operators[result.op_type][side].append(result)

    def table(title: str, rows: dict[str, tuple[list[Result], list[Result]]]) -> list[str]:
        return [
            f"| {title} | TensorRT-RTX, built | TensorRT 8.6, run |\n| --- | --- | --- |",
            *(
                f"| {name} | {' | '.join(_counts(side) or 'not tried' for side in sides)} |"
                for name, sides in rows.items()
            ),
        ]

    plain = [
        name
        for name, sides in sorted(operators.items())
        if all({result.outcome for result in side} == {BUILT[0]} for side in sides)
    ]
    lines = [
        *table("Cases", {"One node": totals[False], "Written out": totals[True]}),
        f"\nEvery case of these goes to both as it is: {', '.join(plain)}.\n",
        *table("Operator", {name: operators[name] for name in sorted(operators.keys() - plain)}),
    ]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    built, run = (read(Path(name)).values() for name in sys.argv[1:])
    _PAGE.write_text(f"{_PAGE.read_text().partition(_MARK)[0]}{_MARK}\n\n{tables(built, run)}")
