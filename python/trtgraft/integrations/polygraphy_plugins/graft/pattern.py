"""Polygraphy finds a plugin's rules in a file of this name."""

from trtgraft.integrations.polygraphy import (
    get_matching_subgraphs,
    get_plugin_metadata,
    replace_with_plugin,
)

__all__ = ["get_matching_subgraphs", "get_plugin_metadata", "replace_with_plugin"]
