"""``trtgraft demo``."""

import functools
import shlex
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer

from trtgraft.cli.console import say
from trtgraft.errors import MissingError


def demo(
    context: typer.Context,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="DIR", help="Keep the model and the engine here."),
    ] = None,
) -> None:
    """Take a small segmentation model through every step. Needs no download and no GPU."""
    with tempfile.TemporaryDirectory(prefix="trtgraft-demo-") as scratch:
        folder = output or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        _walk_through(folder, functools.partial(_step, context))


def _walk_through(folder: Path, step: Callable[..., None]) -> None:
    import onnx_patch
    from trtgraft.demo import demo_model
    from trtgraft.tensorrt import find_tensorrt

    model, engine = folder / "demo.onnx", folder / "demo.engine"
    onnx_patch.save(demo_model(), model)
    try:
        tensorrt = find_tensorrt()
        cannot_build, cannot_run = tensorrt.can_build(), tensorrt.can_run()
    except MissingError as error:
        cannot_build = cannot_run = str(error)

    if cannot_build:
        step("patch", model, "-o", folder / "demo.patched.onnx")
        step("compare", model, "--device", "cpu")
        raise MissingError(
            f"no engine was built or run: {cannot_build.rstrip('.')}. See `trtgraft doctor`."
        )
    step("build", model, "-o", engine, "--fp16")
    if cannot_run:
        step("compare", model, "--device", "cpu")
        say(f"\nThe engine was built but not run: {cannot_run}.", "bold yellow")
        say("The values above come from the plugins' CPU path.")
        return
    step("compare", model, "--engine", engine)
    step("bench", model, "--fp16")


def _step(context: typer.Context, *arguments: str | Path) -> None:
    """Shows a command as a user would type it in the demo's folder, and runs it."""
    shown = (each.name if isinstance(each, Path) else each for each in arguments)
    say(f"\n$ trtgraft {shlex.join(shown)}", "bold")
    program = context.find_root().command
    if status := program.main(
        list(map(str, arguments)), prog_name="trtgraft", standalone_mode=False
    ):
        raise typer.Exit(status)
