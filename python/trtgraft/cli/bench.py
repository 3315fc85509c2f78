"""``trtgraft bench``."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

import typer

from trtgraft.cli.console import mebibytes, print_json, print_table, progress, say, say_aside, table
from trtgraft.cli.options import (
    BUILDING,
    AllowHostCode,
    Json,
    ModelOrEngine,
    takes,
)

if TYPE_CHECKING:
    from trtgraft.runtime.timing import Timing


@takes(*BUILDING)
def bench(
    model: ModelOrEngine,
    options: dict[str, Any],
    seconds: Annotated[float, typer.Option(help="How long to time each engine.")] = 1.0,
    allow_host_code: AllowHostCode = False,
    json: Json = False,
) -> None:
    """Time a model on TensorRT alone and with trtgraft's plugins, or time an engine."""
    import trtgraft
    from trtgraft.building.profile import format_shapes
    from trtgraft.runtime.timing import ALONE, GRAFTED

    with progress(f"Building and timing {model.name}") as update:
        result = trtgraft.bench(
            model,
            seconds=seconds,
            allow_host_code=allow_host_code,
            progress=update,
            **options,
        )
    for text in result.notes:
        say_aside(text, "yellow")
    if result.no_baseline:
        say_aside(f"There is no baseline: {result.no_baseline}", "yellow")
    if json:
        engines = {name: asdict(timing) for name, timing in result.timings.items()}
        place = {"gpu": result.gpu, "host": result.host, "shapes": result.shapes}
        print_json({**place, "engines": engines, "speedup": result.speedup})
        return
    _print_timings(result.timings)
    say(
        f"{format_shapes(result.shapes)} on the {result.gpu}, {result.host}; "
        "time on the device, without copies."
    )
    if result.speedup:
        say(f"{GRAFTED} runs at {result.speedup:.2f}x the speed of {ALONE}.", "bold")


def _print_timings(timings: "Mapping[str, Timing]") -> None:
    figures = ("Median ms", "10% to 90%", "Device memory")
    rows = table("Engine", *figures, numeric=figures)
    for name, timing in timings.items():
        spread = f"{timing.low:.4f} to {timing.high:.4f}"
        rows.add_row(name, f"{timing.median:.4f}", spread, mebibytes(timing.memory))
    print_table(rows)
