"""``trtgraft quantize``."""

import dataclasses
import math
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from trtgraft.cli.console import print_json, progress, say, say_aside, show_log
from trtgraft.cli.options import Json, Model, takes

if TYPE_CHECKING:
    from trtgraft.quantising.study import Quantisation


@takes("Inputs", "Int8", "Rewriting", "Pictures", "Shapes")
def quantize(
    model: Model,
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="OUT.onnx", help="The quantised model.")
    ],
    options: dict[str, Any],
    report: Annotated[
        Path | None, typer.Option(metavar="FILE.html", help="Write a page of each layer's harm.")
    ] = None,
    json: Json = False,
) -> None:
    """Calibrate a model on --inputs, and write it with int8 layers. It needs no GPU."""
    import trtgraft

    show_log("trtgraft.build")
    with progress(f"Quantising {model.name}") as update:
        result = trtgraft.quantize(model, output, report=report, progress=update, **options)
    if json:
        print_json({"model": str(output), **quantisation_to_dict(result)})
        return
    print_quantisation(result)
    if spared := [layer.name for layer in result.layers if not layer.is_int8]:
        flags = shlex.join(word for name in spared for word in ("--no-int8", name))
        say(f"To repeat this choice with no search: {flags}")
    say(f"Wrote {output}. Build it with --fp16, for the layers that are not in int8.")


def print_quantisation(result: "Quantisation") -> None:
    for text in result.notes:
        say_aside(text, "yellow")
    for loss in result.losses:
        say(f"Output {loss.output} is {loss}")
    if count := sum(layer.is_int8 for layer in result.layers):
        say(f"{count} layers are in int8, with {result.share:.0%} of the work.", "bold")
    if result.speedup:
        say(f"It runs at {result.speedup:.2f}x the speed of the fp16 engine.", "bold")


def quantisation_to_dict(result: "Quantisation") -> dict[str, Any]:
    def number(value: float | None) -> float | None:
        return value if value is not None and math.isfinite(value) else None

    return {
        "loss": number(result.loss),
        "share": result.share,
        "speedup": result.speedup,
        "notes": result.notes,
        "outputs": [
            {"name": each.output, "kind": each.kind, "loss": number(each.share)}
            for each in result.losses
        ],
        "layers": [
            dataclasses.asdict(each) | {"harm": number(each.harm)} for each in result.layers
        ],
    }
