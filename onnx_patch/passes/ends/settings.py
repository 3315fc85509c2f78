"""The NAME=VALUE parts of `--frame` and `--nms`."""

from __future__ import annotations

from typing import Any, TypeAlias

from onnx_patch.errors import ModelError
from onnx_patch.plugin.spec import Choice

Setting: TypeAlias = Choice | tuple[type, float, float]
"""Some words, or a type of number with its bounds."""


def read_setting(flag: str, name: str, text: str, setting: Setting) -> Any:
    if isinstance(setting, Choice):
        if text in setting.options:
            return text
        raise ModelError(f"{flag}: {name} is one of {', '.join(setting.options)}, not {text!r}")
    kind, least, most = setting
    is_switch = setting == (int, 0, 1)
    try:
        if least <= (value := kind(text or "1" * is_switch)) <= most:
            return value
    except ValueError:
        pass
    noun = "a whole number" if kind is int else "a number"
    raise ModelError(f"{flag}: {name} must be {noun} from {least} to {most}, not {text!r}")
