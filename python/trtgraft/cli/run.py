"""``trtgraft run``."""

from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from trtgraft.cli.console import progress, say, say_aside, show_log
from trtgraft.cli.options import BUILDING, AllowHostCode, Device, ModelOrEngine, takes
from trtgraft.destination import check_destination
from trtgraft.errors import InputError

if TYPE_CHECKING:
    from trtgraft.runtime import BaseSession

    Opener = Callable[[Any, dict[str, Any]], BaseSession]


@takes(*BUILDING, "Checking")
def run(
    model: ModelOrEngine,
    output: Annotated[
        Path,
        typer.Option(
            "--output",
            "-o",
            metavar="OUT.npz|FOLDER",
            help="Arrays by output name, or a folder for the results of many pictures.",
        ),
    ],
    options: dict[str, Any],
    draw: Annotated[
        bool, typer.Option("--draw", help="Also write each picture with what was found in it.")
    ] = False,
    device: Annotated[Device, typer.Option(help="An ONNX file also runs on cpu.")] = "cuda",
    allow_host_code: AllowHostCode = False,
) -> None:
    """Run a model or an engine on one set of --inputs, or on a folder of pictures."""
    from trtgraft.api.session import Session
    from trtgraft.inputs.files import names_picture

    if not (inputs := options.pop("inputs", None)):
        raise InputError("give the inputs to run on with --inputs")
    if draw and output.suffix == ".npz":
        raise InputError("--draw writes pictures, so -o must name a folder")
    show_log("trtgraft.build", "trtgraft.run")
    has_pictures = any(p.is_dir() or (p.is_file() and names_picture(p)) for p in map(Path, inputs))
    with ExitStack() as stack:
        update = stack.enter_context(progress(f"Running {model.name}"))

        def open_session(source: Any, options: dict[str, Any]) -> Session:
            settings = {"allow_host_code": allow_host_code, "progress": update, **options}
            return stack.enter_context(Session(source, device, **settings))

        if draw or (has_pictures and output.suffix != ".npz"):
            lines = _on_pictures(open_session, model, inputs, output, options, draw, update)
        else:
            lines = _once(open_session, model, inputs, output, options)
    for line in lines:
        say(line)


def _once(
    open_session: "Opener", model: Path, inputs: list[str], output: Path, options: dict[str, Any]
) -> list[str]:
    import onnx

    import onnx_patch
    from trtgraft.building.job import job_of_model
    from trtgraft.building.options import BuildOptions
    from trtgraft.building.profile import format_shape
    from trtgraft.inputs import resolve_inputs
    from trtgraft.runtime import is_engine_file
    from trtgraft.viewing.files import write_arrays

    engine = open_session(model, options) if is_engine_file(model) else None
    source = engine.inputs if engine else onnx_patch.load(model)
    given = resolve_inputs(source, BuildOptions.from_keywords(options), inputs, fill=False)
    if len(given.sets) > 1:
        raise InputError(
            f"an .npz file holds the outputs for one set of inputs, and --inputs gives "
            f"{len(given.sets)}. For many pictures, name a folder for both"
        )
    check_destination(output, model, *given.files)
    # The feeds have been through --mean and --std already, unless the engine is to do that.
    has_frames = isinstance(source, onnx.ModelProto) and job_of_model(source).frames
    colours = {} if given.options.frame or has_frames else {"mean": None, "std": None, "bgr": False}
    session = engine or open_session(
        source, vars(given.options) | colours | {"inputs": given.usual}
    )
    write_arrays(output, outputs := session.run(given.usual))
    for text in given.notes:
        say_aside(text, "yellow")
    listed = (f"Output {n}: {format_shape(a.shape)} {a.dtype}" for n, a in outputs.items())
    return [*listed, f"Wrote {output}"]


def _on_pictures(
    open_session: "Opener",
    model: Path,
    inputs: list[str],
    output: Path,
    options: dict[str, Any],
    draw: bool,
    update: Callable[[str, float | None], None],
) -> list[str]:
    from trtgraft.inputs.fitting import Colours
    from trtgraft.viewing.folder import RESULTS, list_pictures, run_folder

    files = list_pictures(list(map(Path, inputs)), output)
    colours = Colours(options.get("mean"), options.get("std"), options.get("bgr", False))
    if options.get("precision") == "int8":
        options = options | {"inputs": inputs}
    answered = run_folder(open_session(model, options), files, output, colours, draw, update)
    if not answered:
        raise InputError(f"none of the {len(files)} pictures could be run")
    return [f"Wrote {output / RESULTS}, with answers for {answered} of {len(files)} pictures"]
