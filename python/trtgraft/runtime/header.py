"""The header of Ultralytics' engine files: a length of 4 bytes, that much JSON, then the plan."""

from __future__ import annotations

import contextlib
import json
from typing import Any

import onnx

from onnx_patch.passes.ends.metadata import value_of
from trtgraft.building.options import BuildOptions
from trtgraft.errors import InputError

_LENGTH_BYTES = 4
_NEEDED = ("task", "imgsz", "names")


def split_header(content: bytes) -> tuple[dict[str, Any], bytes]:
    """The metadata, which is empty if there is no header, and the plan."""
    end = _LENGTH_BYTES + int.from_bytes(content[:_LENGTH_BYTES], "little")
    if has_header(content) and end <= len(content):
        with contextlib.suppress(ValueError, RecursionError):
            return dict(json.loads(content[_LENGTH_BYTES:end])), content[end:]
    return {}, content


def has_header(start: bytes) -> bool:
    """Going by a file's first six bytes. A header is far shorter than 16 MiB."""
    return start[_LENGTH_BYTES - 1 : _LENGTH_BYTES + 2] in (b'\0{"', b"\0{}")


def header_for(model: onnx.ModelProto, options: BuildOptions) -> bytes:
    """Empty unless the options ask for one."""
    if options.header is None:
        return b""
    if options.changes_ends:
        raise InputError(
            "Ultralytics does its own steps around the network, so --header ultralytics goes "
            "with none of --frame, --nms and --outputs."
        )
    metadata = {entry.key: value_of(entry.value) for entry in model.metadata_props}
    if missing := [key for key in _NEEDED if key not in metadata]:
        raise InputError(
            f"--header ultralytics needs a file that Ultralytics exported: this one's metadata "
            f"has no {missing[0]!r}."
        )
    text = json.dumps(metadata, default=str).encode()
    return len(text).to_bytes(_LENGTH_BYTES, "little") + text
