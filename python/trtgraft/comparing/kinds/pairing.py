"""Whether one image's rows are such as the alternative answers have.

Each row needs a partner among theirs. A row that they all have must be there, in such a place and
as often as they have it. Where they keep surprising each other, the answer may surprise as much.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from trtgraft.comparing.alternatives import LEVELS
from trtgraft.comparing.checks import Array

# Pairing takes the square of the rows, in memory and in time.
MOST_ROWS = 5000
_MOST_DISTINCT_ROWS = 8000
# Distances between rows, as shares of the worst element's limit.
_SAME = 0.02
_ROUNDED = 0.1
_NEAR = 0.3
_FAR = 1.0
# How many times an alternative's changes and surprises an engine's may be.
_MARGIN = 2
_SHARE_WITHOUT_A_PARTNER = 0.25
_FEWEST_COLUMNS_FOR_TWINS = 4
_COLUMNS_FOR_TWINS = 16


@dataclass(frozen=True)
class Pairing:
    """`partners` has a known row for each of the answer's, or -1 where it needs none."""

    partners: Array
    distinct: int
    moved: int
    new: int
    misfits: int


def pair(
    reals: Array, wholes: Array, lengths: Sequence[int], is_sorted: bool, may_surprise: bool
) -> Pairing:
    """The rows are the reference's, each alternative's and the answer's, so many of each."""
    *sides, answer = np.split(np.arange(len(reals)), np.cumsum(lengths)[:-1])
    pool = _Pool(reals, wholes, sides, is_sorted)
    distances = pool.distances(answer, pool.rows)
    # Between rows that are alike the reference's wins, since they may differ in other columns.
    found = (distances + _SAME * (pool.rows >= lengths[0])).argmin(1)
    errors = distances[np.arange(len(found)), found]
    partners = pool.rows[found]
    is_new = pool.is_new(found) | (errors > _FAR)
    strangers, misfits = pool.surprises(int(is_new.sum())) if may_surprise else (0, 0)
    worst = np.argsort(-errors)[:strangers]
    partners[worst[errors[worst] > _ROUNDED]] = -1
    # How far this answer's rounding moves a row.
    blur = _MARGIN * errors[errors <= _ROUNDED].max(initial=0) + _SAME
    unknown = np.flatnonzero(errors > _FAR)
    twins = pool.originals(answer[unknown], min(blur, _ROUNDED))
    partners[unknown[twins >= 0]] = twins[twins >= 0]
    misfits = max(pool.misfits(np.where(partners < 0, -1, found), errors) - misfits, 0)
    is_known = errors <= _ROUNDED
    misfits += pool.copies(answer[is_known], distances[is_known] <= blur)
    stayed = np.zeros(len(found), bool)
    shared = min(len(found), lengths[0])
    stayed[:shared] = found[:shared] == pool.runs[0][:shared]
    return Pairing(
        partners,
        len(pool.rows),
        moved=int(np.count_nonzero(~stayed & ~is_new)),
        new=int(np.count_nonzero(is_new)),
        misfits=misfits,
    )


class _Pool:
    """The distinct `rows` of the reference and the alternatives, and `runs` of indices to them."""

    def __init__(self, reals: Array, wholes: Array, sides: list[Array], is_sorted: bool) -> None:
        self._reals, self._wholes, self._is_sorted = reals, wholes, is_sorted
        self.rows = np.empty(0, np.int64)
        self.runs: list[Array] = []
        seen: dict[bytes, int] = {}
        for side in sides:
            if len(self.rows) > _MOST_DISTINCT_ROWS:
                break
            keys = [row.tobytes() for row in np.hstack([reals[side], wholes[side]])]
            fresh = {key: row for key, row in zip(keys, side, strict=True) if key not in seen}
            rows = np.fromiter(fresh.values(), np.int64)
            indices = np.full(len(rows), -1)
            if len(self.rows) and len(rows):
                distances = self.distances(rows, self.rows)
                indices = np.where(distances.min(1) <= _SAME, distances.argmin(1), -1)
            unlike = indices < 0
            indices[unlike] = len(self.rows) + np.arange(np.count_nonzero(unlike))
            self.rows = np.concatenate([self.rows, rows[unlike]])
            seen.update(zip(fresh, indices.tolist(), strict=True))
            self.runs.append(np.array([seen[key] for key in keys], np.int64))
        self._between = self.distances(self.rows, self.rows)
        self._own = np.unique(self.runs[0])
        # For each run and each of the reference's rows: how far its nearest row is, and where.
        self._reach, self._places = map(np.array, zip(*map(self._nearest, self.runs), strict=True))
        self._counts = np.array(
            [np.bincount(run, minlength=len(self.rows)) for run in self.runs], np.float32
        )
        # How many of each run's rows are near each distinct row, and how many twice as far.
        self._near, self._around = (self._counts @ (self._between <= n * _NEAR) for n in (1, 2))

    def distances(self, these: Array, those: Array) -> Array:
        a, b = self._reals[these], self._reals[those]
        # |a - b|^2 as one product, in float64 since its terms nearly cancel.
        left = np.column_stack([a, (a**2).sum(1), np.ones(len(a))])
        right = np.column_stack([-2 * b, np.ones(len(b)), (b**2).sum(1)]).T
        squares = np.empty((len(a), len(b)), np.float32)
        for start in range(0, len(a), 256):
            squares[start : start + 256] = left[start : start + 256] @ right
        for column in self._wholes.T:
            squares += (column[these, None] != column[those]) * np.float32((2 * _FAR) ** 2)
        return np.sqrt(np.maximum(squares, 0, out=squares), out=squares)

    def is_new(self, run: Array) -> Array:
        return np.asarray(self._between[np.ix_(run, self._own)].min(1, initial=np.inf) > _ROUNDED)

    def originals(self, rows: Array, blur: float) -> Array:
        """The known row that each is but for one column, or -1.

        Where known rows differ in no more than that, it says nothing.
        """
        twins = self._twins(rows, blur)
        if not twins.any() or self._twins(self.rows[self._own], _ROUNDED).any():
            return np.full(len(rows), -1)
        return np.where(twins.any(1), self.rows[twins.argmax(1)], -1)

    def _twins(self, rows: Array, blur: float) -> Array:
        width = self._reals.shape[1]
        reals = self._reals.T[:: width // _COLUMNS_FOR_TWINS + 1] * np.sqrt(width)
        apart = np.zeros((len(rows), len(self.rows)), np.uint8)
        for column in (*reals, *self._wholes.T):
            apart += np.abs(column[rows, None] - column[self.rows]) > blur
        is_telling = len(reals) + self._wholes.shape[1] >= _FEWEST_COLUMNS_FOR_TWINS
        return np.asarray(is_telling & (apart == 1) & (self.distances(rows, self.rows) > _FAR))

    def copies(self, rows: Array, sources: Array) -> int:
        """How many rows repeat another exactly, beyond the `sources` that could round to it."""
        features = np.hstack([self._reals[rows], self._wholes[rows]])
        _, first, counts = np.unique(features, return_index=True, return_counts=True, axis=0)
        _, most = _widened(self._counts @ sources[first[counts > 1]].T)
        return int(np.maximum(counts[counts > 1] - most, 0).sum())

    def misfits(self, run: Array, errors: Array, without: int = -1) -> int:
        """How many rows are missing, doubled or out of order, by the runs but one."""
        others = np.arange(len(self.runs)) != without
        places = np.flatnonzero(run >= 0)
        reach = self._reach[others].max(0)
        distances = self._between[np.ix_(self._own, run[places])]
        fits = distances <= _MARGIN * (reach[:, None] + errors[places] + _SAME)
        if self._is_sorted:
            first, last = _widened(self._places[others])
            fits &= (first[:, None] <= places) & (places <= last[:, None])
        missing = (reach <= _FAR) & ~fits.any(1)
        around = np.count_nonzero(distances <= 2 * _NEAR, 1)
        missing |= around < _widened(self._near[np.ix_(others, self._own)])[0]
        held = np.unique(run[places])
        near = np.count_nonzero(self._between[np.ix_(held, run[places])] <= _NEAR, 1)
        doubled = near > _widened(self._around[np.ix_(others, held)])[1]
        fewest, most = _widened(np.array([len(each) for each in self.runs])[others])
        surplus = max(int(fewest) - len(run), len(run) - int(most), 0)
        return max(int(missing.sum() + doubled.sum()), surplus)

    def surprises(self, new: int) -> tuple[int, int]:
        """How many rows without a partner, and misfits, an answer with `new` rows may have."""
        holders = np.count_nonzero(self._counts, 0)
        strangers = among_equals = misfits = 0
        for index, run in enumerate(self.runs[1:], 1):
            if np.count_nonzero(self.is_new(run)) > _MARGIN * new:
                continue
            elsewhere = np.flatnonzero(holders > (self._counts[index] > 0))
            alone = run[holders[run] == 1]
            gaps = self._between[np.ix_(alone, elsewhere)].min(1, initial=np.inf)
            count = _MARGIN * int(np.count_nonzero(gaps > _ROUNDED))
            strangers = max(strangers, count)
            # Among equal scores any choice is right, however many there are.
            if LEVELS[(index - 1) % len(LEVELS)] == 0:
                among_equals = max(among_equals, count)
            misfits = max(misfits, self.misfits(run, np.zeros(len(run)), index))
        most = max(int(_SHARE_WITHOUT_A_PARTNER * len(self.runs[0])), 1)
        return max(min(strangers, most), among_equals), misfits

    def _nearest(self, run: Array) -> tuple[Array, Array]:
        if not len(run):
            return np.full(len(self._own), np.inf), np.zeros(len(self._own), np.int64)
        distances = self._between[np.ix_(self._own, run)]
        return distances.min(1), distances.argmin(1)


def _widened(samples: Array) -> tuple[Array, Array]:
    """The range of a few samples, and as much again on each side."""
    low, high = samples.min(0), samples.max(0)
    return 2 * low - high, 2 * high - low
