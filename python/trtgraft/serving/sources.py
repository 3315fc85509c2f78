"""From the files on the command line to sessions, by model name."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import onnx_patch
from onnx_patch.graph.protos import fed_inputs, matching
from trtgraft.api.session import Session
from trtgraft.errors import InputError
from trtgraft.runtime import is_engine_file
from trtgraft.serving.engine_cache import open_cached
from trtgraft.serving.models import Opener

_SHAPE_OPTIONS = ("min_shapes", "opt_shapes", "max_shapes")


def openers(
    paths: Sequence[Path], device: str, options: dict[str, Any], allow_host_code: bool
) -> dict[str, Opener]:
    """``options`` are for the ONNX files. If there are none, an engine refuses them."""
    onnx_options = _options_by_model([p for p in paths if not is_engine_file(p)], options)
    found: dict[str, Opener] = {}
    for path in paths:
        if path.stem in found:
            raise InputError(f"two models would be named {path.stem!r}: rename {path}")
        if path in onnx_options and device == "cuda":
            found[path.stem] = partial(open_cached, path, onnx_options[path])
        else:
            own = onnx_options.get(path, {}) if onnx_options else options
            found[path.stem] = partial(
                Session, path, device, allow_host_code=allow_host_code, **own
            )
    return found


def _options_by_model(paths: list[Path], options: dict[str, Any]) -> dict[Path, dict[str, Any]]:
    """Each of several models gets the shapes that name its own inputs."""
    by_model = {path: dict(options) for path in paths}
    given = [option for option in _SHAPE_OPTIONS if option in options]
    if len(paths) < 2 or not given:
        return by_model
    unused = {pattern for option in given for pattern in options[option]}
    for path, own in by_model.items():
        names = [value.name for value in fed_inputs(onnx_patch.load(path).graph)]
        for option in given:
            own[option] = {p: shape for p, shape in options[option].items() if matching(p, names)}
            unused -= set(own[option])
    if unused:
        raise InputError(f"a shape is given for {min(unused)!r}, which is no model's input")
    return by_model
