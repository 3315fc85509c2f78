"""``trtgraft lower``."""

import warnings
from pathlib import Path
from typing import Annotated, Literal

import typer

from trtgraft.cli.console import say, say_aside
from trtgraft.cli.options import Model
from trtgraft.destination import check_destination


def lower(
    model: Model,
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="OUT.onnx", help="The standard model.")
    ],
    target: Annotated[
        Literal["onnxruntime", "tensorrt"],
        typer.Option(help="For tensorrt, also rewrite what it would refuse or compute wrongly."),
    ] = "onnxruntime",
) -> None:
    """Write plugin nodes and third-party nodes in standard ONNX, which needs no trtgraft."""
    import onnx_patch

    check_destination(output, model)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        lowered = onnx_patch.lower(onnx_patch.load(model), target=target)
    onnx_patch.save(lowered, output)
    for each in caught:
        say_aside(f"warning: {each.message}", "yellow")
    say(f"Wrote {output}")
