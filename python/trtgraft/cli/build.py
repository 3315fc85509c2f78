"""``trtgraft build``."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from trtgraft.cli.compare import print_comparison
from trtgraft.cli.console import (
    mebibytes,
    plain,
    print_json,
    print_table,
    progress,
    say,
    say_aside,
    show_log,
    table,
)
from trtgraft.cli.options import BUILDING, Json, Model, takes
from trtgraft.cli.patch import print_report, warn_of_idle_keeps
from trtgraft.cli.quantize import print_quantisation, quantisation_to_dict

if TYPE_CHECKING:
    from trtgraft.api.build import BuildResult
    from trtgraft.searching.candidate import Candidate


@takes(*BUILDING, "Checking")
def build(
    model: Model,
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="OUT.engine", help="The engine.")
    ],
    options: dict[str, Any],
    report: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE.html", help="Write a page of the check, the repairs and int8's harm."
        ),
    ] = None,
    embed_plugins: Annotated[
        bool,
        typer.Option("--embed-plugins", help="Make an engine that opens without trtgraft."),
    ] = False,
    header: Annotated[
        Literal["ultralytics"] | None,
        typer.Option(help='Start the file with the header that YOLO("x.engine") reads.'),
    ] = None,
    json: Json = False,
) -> None:
    """Patch a model, build its TensorRT engine, check it, and repair it if it is wrong."""
    import trtgraft
    from trtgraft.tensorrt import find_tensorrt

    show_log("trtgraft.build")
    with progress(f"{'Tuning' if options.get('tune') else 'Building'} {model.name}") as update:
        result = trtgraft.build(
            model,
            output,
            report=report,
            progress=update,
            embed_plugins=embed_plugins,
            header=header,
            **options,
        )
    warn_of_idle_keeps(result.report.unmatched)
    if json:
        print_json({"engine": str(output), "host": str(find_tensorrt()), **_to_dict(result)})
        return
    _print_result(result)
    size, precision = mebibytes(output.stat().st_size), result.precision
    say(f"Wrote {output} ({size}, {precision}, {find_tensorrt()}) in {result.seconds:.1f} s")
    if result.speedup:
        say(f"It runs at {result.speedup:.2f}x the speed of an engine with no speed-ups.", "bold")
    if result.quantisation:
        print_quantisation(result.quantisation)
        where = "" if "int8" in result.precision else ", in place of the int8 flags"
        say(f"To repeat this choice with no search{where}: {result.flags} --no-tune")
    elif result.trials:
        say(f"To repeat this choice with no tuning: {result.flags} --no-tune".replace("  ", " "))


def _to_dict(result: "BuildResult") -> dict[str, Any]:
    fields = ("name", "milliseconds", "problem", "chosen")
    return {
        "seconds": result.seconds,
        "phases": result.phases,
        "profile": {
            name: dict(zip(("min", "opt", "max"), shapes, strict=True))
            for name, shapes in result.profile.items()
        },
        "report": result.report.to_dict(),
        "trials": [{name: getattr(each, name) for name in fields} for each in result.trials]
        or None,
        "check": result.check and result.check.to_dict(),
        "cpu_check": result.cpu_check and result.cpu_check.to_dict(),
        "unchecked": result.unchecked,
        "flags": result.flags,
        "speedup": result.speedup,
        "precision": result.precision,
        "quantisation": result.quantisation and quantisation_to_dict(result.quantisation),
        "repairs": [repair.to_dict() for repair in result.repairs],
    }


def _print_result(result: "BuildResult") -> None:
    from trtgraft.building.profile import format_shape

    if len(result.trials) > bool(result.quantisation):
        _print_trials(result.trials)
    if result.report.entries or result.report.mends:
        print_report(result.report)
    for name, (low, usual, high) in result.profile.items():
        span = "" if low == high else f", from {format_shape(low)} to {format_shape(high)}"
        say(f"Input {name}: {format_shape(usual)}{span}")
    for repair in result.repairs:
        say(f"Repair: {repair.reason}.", "yellow")
        say(f"  Next time, skip the search with: {repair.flags}")
    check = result.check or result.cpu_check
    if check and check.passed:
        for text in check.notes:
            say_aside(text, "yellow")
        say(f"{check.verdict}.", "green")
    elif check:
        print_comparison(check)


def _print_trials(trials: "Sequence[Candidate]") -> None:
    rows = table("Alternative", "ms", "Verdict", numeric=("ms",))
    for trial in trials:
        verdict = (
            plain(trial.problem, "red")
            if trial.problem
            else plain("right" if trial.check else "unchecked")
        )
        rows.add_row(
            trial.name,
            "" if trial.milliseconds is None else f"{trial.milliseconds:.4f}",
            plain("chosen", "green") if trial.chosen else verdict,
        )
    print_table(rows)
    say("")
