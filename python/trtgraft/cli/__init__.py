"""The command line: one module per command.

Commands import what they need inside their function, so that ``--help`` loads
neither ONNX nor TensorRT.
"""

import sys
from collections.abc import Sequence

__all__ = ["main"]

# What shells report for SIGINT, and Typer for a Ctrl-C while it reads the arguments.
_INTERRUPTED_AT_START = 130


def main(arguments: Sequence[str] | None = None) -> None:
    """Runs the command line, and exits with its status."""
    try:
        # These imports are most of the start-up, so they too are guarded against Ctrl-C.
        from trtgraft.cli.app import app
        from trtgraft.cli.spellings import rewrite

        app(rewrite(sys.argv[1:] if arguments is None else arguments), prog_name="trtgraft")
    except KeyboardInterrupt:
        sys.exit(_INTERRUPTED_AT_START)
    except RuntimeError as error:
        # Before 3.12, Python wraps whatever is raised while an enum or a class names its members.
        if not isinstance(error.__cause__, KeyboardInterrupt):
            raise
        sys.exit(_INTERRUPTED_AT_START)
