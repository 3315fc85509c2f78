"""Assembles the commands."""

from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup

import trtgraft
from trtgraft.cli.bench import bench
from trtgraft.cli.build import build
from trtgraft.cli.compare import compare
from trtgraft.cli.console import show_log
from trtgraft.cli.demo import demo
from trtgraft.cli.doctor import doctor
from trtgraft.cli.failures import TENSORRT_LOG, guarded
from trtgraft.cli.lower import lower
from trtgraft.cli.patch import patch
from trtgraft.cli.paths import paths
from trtgraft.cli.quantize import quantize
from trtgraft.cli.run import run
from trtgraft.cli.serve import serve
from trtgraft.cli.triton import triton


class _BareSwitches:
    """Typer would show <bool> beside a flag that takes no value."""

    def get_params(self, ctx: Any) -> Any:
        parameters = super().get_params(ctx)  # type: ignore[misc]
        for parameter in parameters:
            if getattr(parameter, "is_flag", False):
                parameter.metavar = ""
        return parameters


class _Command(_BareSwitches, TyperCommand): ...


class _Group(_BareSwitches, TyperGroup): ...


app = typer.Typer(
    cls=_Group,
    help="Graft fast, exact CUDA operators into an ONNX model, then build, check and serve "
    "its TensorRT engine.",
    epilog="Exit status: 0 done, 1 wrong values, 2 bad input or something missing, 3 inconclusive.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

for _command in (
    patch,
    lower,
    quantize,
    build,
    run,
    compare,
    bench,
    serve,
    triton,
    doctor,
    demo,
    paths,
):
    app.command(cls=_Command)(guarded(_command))


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"trtgraft {trtgraft.__version__}")
        raise typer.Exit


@app.callback()
def _global_options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
    verbose: Annotated[bool, typer.Option("--verbose", help="Show TensorRT's own log.")] = False,
) -> None:
    if verbose:
        show_log(TENSORRT_LOG)
