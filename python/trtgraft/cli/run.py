"""``trtgraft run``."""

from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Any

import typer

from trtgraft.cli.console import progress, say, say_aside
from trtgraft.cli.files import write_arrays
from trtgraft.cli.options import (
    BUILDING,
    AllowHostCode,
    Device,
    ModelOrEngine,
    takes,
)
from trtgraft.destination import check_destination
from trtgraft.errors import InputError


@takes(*BUILDING, "Checking")
def run(
    model: ModelOrEngine,
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="OUT.npz", help="Arrays by output name.")
    ],
    options: dict[str, Any],
    device: Annotated[Device, typer.Option(help="An ONNX file also runs on cpu.")] = "cuda",
    allow_host_code: AllowHostCode = False,
) -> None:
    """Run a model or an engine once, on --inputs, and write its outputs to an .npz file."""
    import onnx_patch
    from trtgraft.api.session import Session
    from trtgraft.building.options import BuildOptions
    from trtgraft.building.profile import format_shape
    from trtgraft.inputs import resolve_inputs
    from trtgraft.runtime import is_engine_file

    if not (inputs := options.pop("inputs", None)):
        raise InputError("give the inputs to run on with --inputs")
    with ExitStack() as stack:
        update = stack.enter_context(progress(f"Running {model.name}"))

        def open_session(source: Any, options: dict[str, Any]) -> Session:
            settings = {"allow_host_code": allow_host_code, "progress": update, **options}
            return stack.enter_context(Session(source, device, **settings))

        engine = open_session(model, options) if is_engine_file(model) else None
        source = engine.inputs if engine else onnx_patch.load(model)
        given = resolve_inputs(source, BuildOptions(**options), inputs, fill=False)
        if len(given.sets) > 1:
            raise InputError(f"run takes one set of inputs, and --inputs gives {len(given.sets)}")
        check_destination(output, model, *given.files)
        outputs = (
            engine or open_session(source, vars(given.options) | {"inputs": dict(given.usual)})
        ).run(given.usual)
    for text in given.notes:
        say_aside(text, "yellow")
    write_arrays(output, outputs)
    for name, array in outputs.items():
        say(f"Output {name}: {format_shape(array.shape)} {array.dtype}")
    say(f"Wrote {output}")
