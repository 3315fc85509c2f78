"""What a build can be told."""

from __future__ import annotations

import dataclasses
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from onnx_patch.target import Options
from trtgraft.errors import InputError

Shapes = Mapping[str, Sequence[int]]

_CHOICES: dict[str, tuple[object, ...]] = {
    "plugins": ("auto", "all", "required", "none"),
    "precision": ("fp32", "fp16", "bf16", "int8"),
    "optimization_level": (None, 0, 1, 2, 3, 4, 5),
    "header": (None, "ultralytics"),
    "check": ("auto", "warn", "require", "off"),
}
_KINDS = ("classes", "detections", "values", "ignore")
_AUX_STREAMS = range(17)


def default_timing_cache() -> Path:
    """The timing cache that builds share unless told otherwise."""
    root = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(root, "trtgraft", "timing.cache")


@dataclass(frozen=True)
class BuildOptions(Options):
    """The keywords of `build` and `Session`. docs/cli.md describes each."""

    min_shapes: Shapes = field(default_factory=dict)
    opt_shapes: Shapes = field(default_factory=dict)
    max_shapes: Shapes = field(default_factory=dict)
    optimization_level: int | None = None
    timing_cache: str | os.PathLike[str] | None = field(default_factory=default_timing_cache)
    workspace: float | None = None
    aux_streams: int | None = None
    header: str | None = None
    embed_plugins: bool = False
    check: str = "auto"
    repair_seconds: float = 1800.0
    tune: bool | None = None
    max_loss: float = 0.02
    judge: Mapping[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            if (value := getattr(self, name)) not in choices:
                listed = ", ".join(map(repr, choices))
                raise InputError(f"{name} must be one of {listed}, not {value!r}.")
        if self.workspace is not None and not 0 <= self.workspace < 2**40:
            raise InputError(f"--workspace takes a number of MiB, not {self.workspace}")
        if self.aux_streams not in (None, *_AUX_STREAMS):
            raise InputError(f"--aux-streams takes 0 to {_AUX_STREAMS[-1]}, not {self.aux_streams}")
        if not 0 <= self.repair_seconds <= math.inf:
            raise InputError(f"--repair-seconds must not be negative, and is {self.repair_seconds}")
        if not 0 <= self.max_loss < math.inf:
            raise InputError(f"--max-loss takes a share, such as 0.02, not {self.max_loss}")
        if not isinstance(self.judge, Mapping) or not all(k in _KINDS for k in self.judge.values()):
            raise InputError(f"--judge takes OUTPUT=KIND, where KIND is {', '.join(_KINDS)}")
        for name in ("keep", "fp32", "barriers", "outputs", "no_int8"):
            if isinstance(names := getattr(self, name), str):
                raise InputError(f"{name} takes a list of names, such as [{names!r}].")
            # An iterator would be empty the second time that it is read.
            object.__setattr__(self, name, tuple(names or ()))

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any]) -> BuildOptions:
        """Like the constructor, with an error that lists the options."""
        known = [option.name for option in dataclasses.fields(cls)]
        if unknown := sorted(set(keywords) - set(known)):
            raise InputError(f"Unknown option {unknown[0]!r}. There are: {', '.join(known)}.")
        if keywords.get("tune") and keywords.get("plugins", "auto") != "auto":
            raise InputError("--tune chooses the plugins itself; leave out --plugins")
        options = cls(**keywords)
        is_budgeted = options.max_loss != cls.max_loss or options.judge or options.no_int8
        if is_budgeted and options.precision != "int8":
            raise InputError("--max-loss, --judge and --no-int8 apply only with --int8")
        return options

    @property
    def floats(self) -> str:
        """The precision of what is not in int8."""
        return "fp16" if self.precision == "int8" else self.precision

    @property
    def has_shapes(self) -> bool:
        """Whether any part of a profile was given."""
        return bool(self.min_shapes or self.opt_shapes or self.max_shapes)
