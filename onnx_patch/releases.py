"""Versions of TensorRT, and ranges of them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypeAlias

Version: TypeAlias = tuple[int, int]

_OLDEST: Version = (8, 6)


@dataclass(frozen=True)
class Release:
    version: Version
    is_rtx: bool = False

    @property
    def is_8_6(self) -> bool:
        """Whether this is the generation with V2 plugins and without int64 or bfloat16."""
        return not self.is_rtx and self.version == _OLDEST

    @property
    def is_strongly_typed(self) -> bool:
        """Whether types come from the graph alone, and not from builder flags."""
        return self.is_rtx or self.version >= (11, 0)

    def __str__(self) -> str:
        return "TensorRT{} {}.{}".format("-RTX" * self.is_rtx, *self.version)


@dataclass(frozen=True)
class Releases:
    """TensorRT from `first` to `last`, both included, and perhaps TensorRT-RTX."""

    first: Version | None = _OLDEST
    """None for no TensorRT but RTX."""
    last: Version | None = None
    rtx: bool = False

    def __contains__(self, release: Release) -> bool:
        if release.is_rtx or self.first is None:
            return release.is_rtx and self.rtx
        return self.first <= release.version <= (self.last or release.version)

    @property
    def is_plural(self) -> bool:
        return self.first is not None and self != EVERY and (self.rtx or self.last != self.first)

    def __str__(self) -> str:
        if self.first is None:
            return "TensorRT-RTX"
        if self == EVERY:
            return "TensorRT"
        span = "{}.{}".format(*self.first)
        if self.last != self.first:
            span += " to {}.{}".format(*self.last) if self.last else " and later"
        return f"TensorRT {span}" + " and RTX" * self.rtx


EVERY = Releases(rtx=True)
ONLY_8_6 = Releases(last=_OLDEST)
AFTER_8_6 = Releases(first=(10, 0), rtx=True)
ONLY_RTX = Releases(first=None, rtx=True)
