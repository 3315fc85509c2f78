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
    polygraphy: Annotated[
        bool, typer.Option("--polygraphy", help="Only the folder for `polygraphy plugin`.")
    ] = False,
    json: Json = False,
) -> None:
    """Print where the plugin libraries are, for trtexec, Polygraphy and Triton."""
    from trtgraft._library import autoload_library_path, library_path
    from trtgraft.integrations import polygraphy_plugin_dir

    if not (library or autoload or polygraphy):
        library = autoload = True
    choices = (
        ("library", library, library_path),
        ("autoload", autoload, autoload_library_path),
        ("polygraphy", polygraphy, polygraphy_plugin_dir),
    )
    found = {name: str(locate()) for name, wanted, locate in choices if wanted}
    if json:
        print_json(found)
    else:
        print(*found.values(), sep="\n")
