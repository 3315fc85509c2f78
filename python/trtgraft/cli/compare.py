"""``trtgraft compare``."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from trtgraft.cli.console import plain, print_json, print_table, progress, say, say_aside, table
from trtgraft.cli.failures import COMPARISON_FAILED, INCONCLUSIVE
from trtgraft.cli.options import (
    BUILDING,
    AllowHostCode,
    Device,
    Json,
    Model,
    takes,
)
from trtgraft.cli.patch import warn_of_idle_keeps

if TYPE_CHECKING:
    from trtgraft.comparing.results import Comparison

_STYLES = {"passed": "green", "inconclusive": "bold yellow", "failed": "bold red"}


@takes(*BUILDING)
def compare(
    model: Model,
    options: dict[str, Any],
    engine: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Check this engine, and build none.")
    ] = None,
    answers: Annotated[
        list[Path] | None,
        typer.Option(
            metavar="OUT.npz",
            help="Judge these outputs, made elsewhere from --inputs. Repeat it for each set.",
        ),
    ] = None,
    device: Annotated[
        Device | None, typer.Option(help="cuda if there is a GPU, and otherwise cpu.")
    ] = None,
    atol: Annotated[
        float | None, typer.Option(help="Allow atol + rtol * |expected|, whatever the precision.")
    ] = None,
    rtol: Annotated[float | None, typer.Option(help="See --atol.")] = None,
    report: Annotated[
        Path | None,
        typer.Option(metavar="FILE.html", help="Write a page of rewrites, errors and layer times."),
    ] = None,
    allow_host_code: AllowHostCode = False,
    json: Json = False,
) -> None:
    """Check an engine, or the CPU path, against ONNX Runtime on the unpatched model."""
    import trtgraft

    with progress(f"Comparing {model.name} with ONNX Runtime") as update:
        result = trtgraft.compare(
            model,
            engine,
            answers=answers or None,
            device=device,
            atol=atol,
            rtol=rtol,
            report=report,
            allow_host_code=allow_host_code,
            progress=update,
            **options,
        )
    warn_of_idle_keeps(result.unmatched)
    if json:
        print_json(result.to_dict())
    else:
        print_comparison(result)
    if report:
        say_aside(f"Wrote {report}")
    if not result.passed:
        raise typer.Exit(COMPARISON_FAILED if result.failed else INCONCLUSIVE)


def print_comparison(result: "Comparison") -> None:
    from trtgraft.building.profile import format_shapes
    from trtgraft.comparing.results import format_share

    rows = table(
        "Inputs", "Output", "Result", "Tolerance used", "Errors", numeric=("Tolerance used",)
    )
    for case in result.cases:
        for index, check in enumerate(case.checks):
            outcome = check.outcome.value
            rows.add_row(
                plain("" if index else f"{case.name} ({format_shapes(case.shapes)})"),
                plain(check.output),
                plain(outcome.upper() if check.failed else outcome, _STYLES[outcome]),
                format_share(check.used),
                plain(check.summary),
            )
    print_table(rows)
    failures = (check for case in result.cases for check in case.checks if check.failed)
    if (first := next(failures, None)) is not None and first.worst:
        say(f"Worst element of {first.output}: {first.worst}")
    if culprit := result.culprit:
        say(culprit.explanation)
        if culprit.check is not None:
            say(f"  {culprit.check.output}: {culprit.check.summary}")
            if culprit.check.worst:
                say(f"  worst element: {culprit.check.worst}")
    for text in result.notes:
        say_aside(text, "yellow")
    say(f"{result.verdict}.", _STYLES[result.outcome.value])
