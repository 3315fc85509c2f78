"""The ways to judge an output, by what computes it. A new way is one file and one line here."""

import functools
from collections.abc import Sequence

import numpy as np

from trtgraft.comparing.checks import Check
from trtgraft.comparing.kinds.detections import Detections
from trtgraft.comparing.kinds.kind import Answers, Judge, Kind, Producers
from trtgraft.comparing.kinds.labels import Labels
from trtgraft.comparing.kinds.ranges import Ranges
from trtgraft.comparing.kinds.ranks import Ranks
from trtgraft.comparing.kinds.roundings import Roundings
from trtgraft.comparing.kinds.rows import Rows
from trtgraft.comparing.kinds.thresholds import Thresholds

# Each hands on to the next what it does not judge. Those that reorder rows come before those
# that judge elements.
_KINDS: tuple[type[Kind], ...] = (
    Ranks,
    Rows,
    Labels,
    Roundings,
    Thresholds,
    Ranges,
)


class Rules:
    """How the tensors `names` of one graph are judged. `evidence` is what the reference adds."""

    def __init__(self, producers: Producers, names: Sequence[str], detections: Detections) -> None:
        kinds: list[Kind | Detections] = [detections, *(kind(producers, names) for kind in _KINDS)]
        self.evidence = {name for kind in kinds for name in kind.evidence}
        self._judge: Judge = _judge_values
        for kind in reversed(kinds):
            self._judge = functools.partial(kind.judge, rest=self._judge)

    def judge(self, answers: Answers) -> dict[str, Check]:
        with np.errstate(all="ignore"):
            checks = self._judge(answers)
        return {name: checks[name] for name in answers.names}


def _judge_values(answers: Answers) -> dict[str, Check]:
    return {name: answers.check(name, answers.reference[name]) for name in answers.names}
