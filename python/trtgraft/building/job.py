"""What an engine is for: its task, its class names, and the frames that it takes."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import onnx

from onnx_patch.passes.ends.metadata import JOB_KEY

_IN_A_PLAN = re.compile(re.escape(JOB_KEY).encode() + rb":(\{[ -~]+)")


@dataclass(frozen=True)
class FrameFormat:
    """`matrix` and `range` describe NV12."""

    order: str
    matrix: str = "bt601"
    range: str = "limited"


@dataclass(frozen=True)
class Job:
    """`settings` are all that was stored, the thresholds and each frame's fit among them."""

    task: str | None = None
    names: tuple[str, ...] = ()
    frames: Mapping[str, FrameFormat] = field(default_factory=dict)
    settings: Mapping[str, Any] = field(default_factory=dict)


def job_of_model(model: onnx.ModelProto) -> Job:
    return _read(next((each.value for each in model.metadata_props if each.key == JOB_KEY), ""))


def job_of_plan(plan: bytes, header: Mapping[str, Any], stored: Mapping[str, Any]) -> Job:
    """An engine's name is too short for class names, so the frame's plugin holds the text."""
    found = _IN_A_PLAN.search(plan)
    if found:
        return _read(found[1].decode())
    names = header.get("names")
    listed = list(names.values()) if isinstance(names, dict) else None
    return _read(json.dumps({"task": header.get("task"), "names": listed, **stored}))


def _read(text: str) -> Job:
    try:
        stored, _ = json.JSONDecoder().raw_decode(text)
        frames = {
            name: FrameFormat(**{key: each[key] for key in vars(FrameFormat("")) if each.get(key)})
            for name, each in (stored.get("frames") or {}).items()
        }
        return Job(stored.get("task"), tuple(map(str, stored.get("names") or ())), frames, stored)
    except (ValueError, AttributeError, TypeError):
        return Job()
