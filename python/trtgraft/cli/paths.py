"""``trtgraft paths``."""

from typing import Annotated

import typer

from trtgraft.cli.console import print_json
from trtgraft.cli.options import Json


def paths(
    library: Annotated[
        bool, typer.Option("--library", help="Only the library for load_library.")
    ] = False,
    autoload: Annotated[
        bool, typer.Option("--autoload", help="Only the library that registers itself.")
    ] = False,
    json: Json = False,
) -> None:
    """Print where the plugin libraries are, for trtexec, Polygraphy and Triton."""
    from trtgraft._library import autoload_library_path, library_path

    found = {}
    if library or not autoload:
        found["library"] = str(library_path())
    if autoload or not library:
        found["autoload"] = str(autoload_library_path())
    if json:
        print_json(found)
    else:
        print(*found.values(), sep="\n")
