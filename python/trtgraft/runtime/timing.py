"""Times engines against each other on the GPU."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from trtgraft.runtime.session import BaseSession

ALONE = "TensorRT alone"
GRAFTED = "trtgraft"

_TURNS = 4


@dataclass(frozen=True)
class Timing:
    """Milliseconds on the device, without copies. `memory` is bytes beside the weights."""

    median: float
    low: float
    high: float
    memory: int


def time_in_turns(
    sessions: Sequence[BaseSession], feeds: Mapping[str, Any], seconds: float
) -> list[Timing]:
    """Gives each session `seconds`, in turns, so that a drifting clock favours none."""
    samples: list[list[float]] = [[] for _ in sessions]
    for _ in range(_TURNS):
        for session, taken in zip(sessions, samples, strict=True):
            taken += session.time(feeds, seconds / _TURNS)
    timings = []
    for session, taken in zip(sessions, samples, strict=True):
        deciles = statistics.quantiles(taken, n=10, method="inclusive")
        timings.append(Timing(deciles[4], deciles[0], deciles[-1], session.device_memory))
    return timings
