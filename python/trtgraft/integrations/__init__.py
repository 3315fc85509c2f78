"""What other tools need in order to use trtgraft."""

from pathlib import Path


def polygraphy_plugin_dir() -> Path:
    """The ``--plugin-dir`` for ``polygraphy plugin match``, ``list`` and ``replace``."""
    return Path(__file__).resolve().parent / "polygraphy_plugins"
