"""Rows that TopK's indices gathered, as a detector's queries are.

Where the reference's scores tie, rows may change places, and at the cut a row may give way to one
that the reference left out. The outputs of one TopK are paired up together, so that a box cannot
move without its label, and are then judged as any others.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx

from onnx_patch.graph.protos import attributes
from trtgraft.comparing.checks import Array, Check, as_real, distance
from trtgraft.comparing.kinds.kind import Answers, Judge, Kind, Producers
from trtgraft.comparing.tolerances import Tolerance, typical_magnitude

# Scores tie within this many of the root mean square errors that the tolerance allows.
_TIE = 3
# Rows are different rows, and not two roundings of one, beyond this share of the tolerance.
_ANOTHER_ROW = 0.5
# A row that replaces another has no reference, so only these bound it: how many, and how large.
_SHARE_REPLACED = 0.25
_RANGE_OF_A_REPLACEMENT = 4
# Pairing takes the square of the rows in memory, and in time for each column.
_MOST_ROWS = 5000
_COLUMNS_FOR_PAIRING = 48


class Rows(Kind):
    def __init__(self, producers: Producers, names: Sequence[str]) -> None:
        # For each tensor, the last TopK upstream of it, as its place in the graph and its indices.
        last: dict[str, tuple[int, str]] = {}
        for place, (tensor, node) in enumerate(producers.items()):
            if node.op_type == "TopK" and tensor == node.output[1]:
                last[tensor] = place, tensor
            elif node.op_type != "Shape" and (found := [last[n] for n in node.input if n in last]):
                last[tensor] = max(found)
        self._members: dict[str, list[str]] = {}
        for name in names:
            if name in last:
                self._members.setdefault(last[name][1], []).append(name)
        self._nodes = {indices: producers[indices] for indices in self._members}
        self.evidence = [n for key, node in self._nodes.items() for n in (key, node.input[0])]

    def judge(self, answers: Answers, rest: Judge) -> dict[str, Check]:
        checks = rest(answers)
        for indices, members in self._members.items():
            if any(checks[name].failed for name in members if name in checks):
                members = [name for name in members if answers.comparable(name)]
                checks |= _judge_paired(self._nodes[indices], members, answers, rest)
        return checks


@dataclass(frozen=True)
class _Pairing:
    """For each expected row: the actual row, and whether that one replaces it."""

    partners: Array
    replaced: Array
    bulk: float


def _judge_paired(
    node: onnx.NodeProto, members: list[str], answers: Answers, rest: Judge
) -> dict[str, Check]:
    settings, tolerance = attributes(node), answers.tolerance
    indices = answers.reference[node.output[1]]
    axis = settings.get("axis", -1) % indices.ndim
    count = indices.shape[axis]
    if not 0 < count <= _MOST_ROWS:
        return {}
    axes = {name: _row_axis(answers.reference[name].shape, indices.shape, axis) for name in members}
    places = {
        name: _as_rows(answers.reference[name].shape, indices.size // count, row_axis)
        for name, row_axis in axes.items()
        if row_axis is not None
    }
    if not places:
        return {}
    expected, actual = (
        {name: as_real(side[name]).ravel()[place] for name, place in places.items()}
        for side in (answers.reference, answers.actual)
    )
    scores = as_real(np.moveaxis(answers.reference[node.input[0]], axis, -1))
    scores = scores.reshape(-1, scores.shape[-1]) * (1 if settings.get("largest", 1) else -1)
    exact = {name for name in places if answers.reference[name].dtype.kind in "biu"}

    pairings = []
    for group, chosen in enumerate(np.moveaxis(indices, axis, -1).reshape(-1, count)):
        costs = [
            _costs(expected[name][group], actual[name][group], tolerance, name in exact)
            for name in places
        ]
        cost = np.sum(costs, axis=0)
        pairings.append(_pair(cost, scores[group], chosen, settings.get("sorted", 1), tolerance))
    partners = np.stack([each.partners for each in pairings])[..., None]
    replaced = np.stack([each.replaced for each in pairings])[..., None]

    paired = dict(answers.actual)
    for name, place in places.items():
        rows = np.take_along_axis(actual[name], partners, 1)
        largest = np.abs(expected[name]).max()
        plausible = (np.abs(rows) <= _RANGE_OF_A_REPLACEMENT * largest) | (name in exact)
        paired[name] = np.empty(answers.actual[name].shape, answers.actual[name].dtype)
        paired[name].flat[place] = np.where(replaced & plausible, expected[name], rows)
    moved = np.count_nonzero((partners[..., 0] != np.arange(count)) & ~replaced[..., 0])
    if not moved and not replaced.any():
        return {}
    bulk = max(each.bulk for each in pairings)
    told = f"; at ties in TopK, {moved} rows moved and {np.count_nonzero(replaced)} were replaced"
    names = [name for name in answers.names if name in places]
    return {
        name: replace(
            check,
            used=max(check.used, bulk),
            bulk=max(check.bulk, bulk),
            summary=check.summary + told,
        )
        for name, check in rest(replace(answers, names=names, actual=paired)).items()
    }


def _row_axis(shape: tuple[int, ...], ranked: tuple[int, ...], axis: int) -> int | None:
    """The axis of an output that has TopK's rows, if one has."""
    if shape == ranked:
        return axis
    groups = math.prod(ranked) // ranked[axis]
    axes = [index for index, extent in enumerate(shape) if extent == ranked[axis]]
    batched = [index for index in axes if math.prod(shape[:index]) == groups]
    return next(iter(batched or (axes if groups == 1 else ())), None)


def _as_rows(shape: tuple[int, ...], groups: int, axis: int) -> Array:
    """The flat place of each element, by group, row and column."""
    places = np.moveaxis(np.arange(math.prod(shape)).reshape(shape), axis, 0)
    return places.reshape(shape[axis], groups, -1).swapaxes(0, 1)


def _costs(expected: Array, actual: Array, tolerance: Tolerance, exact: bool) -> Array:
    """The mean square excess of each actual row, if it is taken for each expected row."""
    magnitude = typical_magnitude(expected)
    columns = range(0, expected.shape[1], -(-expected.shape[1] // _COLUMNS_FOR_PAIRING))
    total = np.zeros((len(expected), len(actual)), np.float32)
    for column in columns:
        mine, theirs = expected[:, column, None], actual[None, :, column]
        allowance = 1 if exact else np.maximum(tolerance.allowance(mine, magnitude), 1e-12)
        total += np.square(np.fmin(distance(mine, theirs) / allowance, 1 if exact else 1e6))
    return total / len(columns)


def _pair(
    cost: Array, scores: Array, chosen: Array, is_sorted: bool, tolerance: Tolerance
) -> _Pairing:
    kept, left_out = scores[chosen], np.delete(scores, chosen)
    tie = min(_TIE * tolerance.spread, 1) * tolerance.allowance(kept, typical_magnitude(kept))
    may_move = (distance(kept[:, None], kept) <= tie[:, None]) | (not is_sorted)
    partners = _nearest(np.where(may_move, cost, np.inf))
    costs = cost[np.arange(len(kept)), partners]

    lead = distance(kept, left_out.max(initial=-np.inf))
    candidates = np.flatnonzero((lead <= tie) & (costs > _ANOTHER_ROW**2))
    rivals = np.count_nonzero(distance(left_out, kept.min()) <= tie[kept.argmin()])
    replaced = np.zeros(len(kept), bool)
    replaced[candidates[np.argsort(-costs[candidates])][:rivals]] = True
    # Among equal scores any choice is right, however many there are.
    unequal = replaced & (lead > 0)
    share = np.count_nonzero(unequal) / max(_SHARE_REPLACED * len(kept), 1)
    return _Pairing(partners, replaced, share)


def _nearest(cost: Array) -> Array:
    """Pairs rows with columns that are each other's cheapest, until none is left."""
    rows = columns = np.arange(len(cost))
    # Among equal rows, each stays in its place.
    cost = cost + 1e-12 * np.abs(rows[:, None] - columns)
    partners = np.empty(len(cost), np.int64)
    while rows.size:
        best = cost.argmin(1)
        mutual = cost.argmin(0)[best] == np.arange(rows.size)
        partners[rows[mutual]] = columns[best[mutual]]
        rows, columns = rows[~mutual], np.delete(columns, best[mutual])
        cost = np.delete(cost[~mutual], best[mutual], axis=1)
    return partners
