"""``trtgraft lower``."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from trtgraft.cli.console import say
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
    onnx_patch.save(onnx_patch.lower(onnx_patch.load(model), target=target), output)
    say(f"Wrote {output}")
