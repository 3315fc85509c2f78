"""What follows from a decision and has no rows, as a count or the place of a peak.

Each element may lie anywhere between the values that the alternative answers give it.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from trtgraft.comparing.checks import Check
from trtgraft.comparing.kinds.kind import Answers, Judge, Kind, Producers


class Ranges(Kind):
    evidence = ()

    def __init__(self, producers: Producers, names: Sequence[str]) -> None:
        pass

    def judge(self, answers: Answers, rest: Judge) -> dict[str, Check]:
        checks, lineage = rest(answers), answers.lineage
        for name in answers.names:
            has_range = name in lineage.decided and name not in lineage.choosers
            if has_range and checks[name].failed and answers.comparable(name):
                checks[name] = _within_range(name, answers, checks[name])
        return checks


def _within_range(name: str, answers: Answers, check: Check) -> Check:
    if not answers.alternatives or name not in answers.alternatives.names:
        return check
    low = high = answers.reference[name]
    for runs, _ in answers.alternatives.rounds():
        for values in (run[name] for run in runs if run and run[name].shape == low.shape):
            low, high = np.fmin(low, values), np.fmax(high, values)
        nearest = np.fmin(np.fmax(answers.actual[name], low), high).astype(low.dtype)
        if check := answers.check(name, nearest):
            return replace(check, summary=f"{check.summary}, but for ties")
    return check
