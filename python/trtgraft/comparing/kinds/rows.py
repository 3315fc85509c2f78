"""Rows that thresholds, TopK or NonMaxSuppression selected, as a detector's are.

Rounding may reorder them, replace some and change their number. The outputs of one selection are
paired with the rows of the alternative answers together, so that a box cannot move without its
label, and are then judged as any others.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from onnx_patch.graph.protos import attributes
from trtgraft.comparing.alternatives import Run
from trtgraft.comparing.checks import Array, Check, as_real
from trtgraft.comparing.kinds.kind import Answers, Judge, Kind, Producers
from trtgraft.comparing.kinds.pairing import MOST_ROWS, Pairing, pair
from trtgraft.comparing.kinds.values import ANOTHER_NUMBER, magnitudes

_COLUMNS_FOR_PAIRING = 256
_MOST_WHOLE_COLUMNS = 8
# A row with no reference may lie beyond the range of the known rows, by so many mean gaps.
_GAPS_BEYOND = 10


class Rows(Kind):
    def __init__(self, producers: Producers, names: Sequence[str]) -> None:
        self.evidence = [node.output[1] for node in producers.values() if node.op_type == "TopK"]

    def judge(self, answers: Answers, rest: Judge) -> dict[str, Check]:
        checks = rest(answers)
        if not answers.alternatives:
            return checks
        families: dict[str, list[str]] = {}
        for name, chooser in answers.lineage.choosers.items():
            found = answers.actual.get(name) if name in answers.reference else None
            if found is not None and found.dtype.kind not in "OSU":
                families.setdefault(chooser, []).append(name)
        for chooser, members in families.items():
            failed = {name for name in members if name in checks and checks[name].failed}
            paired: dict[str, Check] = {}
            for runs, is_last in answers.alternatives.rounds() if failed else ():
                paired = {}
                for layouts in _tables(chooser, sorted(members), answers, runs):
                    if failed.intersection(layouts):
                        paired |= _judge_table(layouts, answers, runs, is_last)
                if failed <= paired.keys() and all(paired.values()):
                    break
            checks |= {name: check for name, check in paired.items() if name in checks}
        return checks


@dataclass(frozen=True)
class _Layout:
    """An output has rows along `axis`, for each of `groups` images."""

    axis: int
    groups: int

    def others(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (*shape[: self.axis], *shape[self.axis + 1 :])

    def rows(self, values: Array) -> Array:
        """By group, row and column."""
        columns = math.prod(self.others(values.shape)) // self.groups
        rows = np.moveaxis(values, self.axis, 0)
        return rows.reshape(len(rows), self.groups, columns).swapaxes(0, 1)

    def restore(self, rows: Array, shape: tuple[int, ...]) -> Array:
        values = rows.swapaxes(0, 1).reshape(shape[self.axis], *self.others(shape))
        return np.moveaxis(values, 0, self.axis)


def _tables(
    chooser: str, members: list[str], answers: Answers, runs: Sequence[Run]
) -> list[dict[str, _Layout]]:
    """The outputs that have the same rows, and where they have them."""
    tables: dict[tuple[int, int], dict[str, _Layout]] = {}
    for name in sorted(members, key=lambda name: name not in answers.lineage.picked):
        shape = answers.reference[name].shape
        shapes = {answers.actual[name].shape, *(run[name].shape for run in runs if name in run)}
        if not shape or any(len(each) != len(shape) for each in shapes):
            continue
        layout = _layout(chooser, name, answers, runs, [*tables])
        if not layout or any(layout.others(each) != layout.others(shape) for each in shapes):
            continue
        if 0 not in layout.others(shape) and max(s[layout.axis] for s in shapes) <= MOST_ROWS:
            tables.setdefault((layout.groups, shape[layout.axis]), {})[name] = layout
    return list(tables.values())


def _layout(
    chooser: str, name: str, answers: Answers, runs: Sequence[Run], known: list[tuple[int, int]]
) -> _Layout | None:
    """`known` are the numbers of groups and of rows in the selection's other outputs."""
    shape, node = answers.reference[name].shape, answers.lineage.decisions[chooser]
    for run in runs:
        if name in run and run[name].shape != shape:
            return _Layout(int(np.argmax(np.not_equal(run[name].shape, shape))), 1)
    if node.op_type == "TopK" and (indices := answers.reference.get(chooser, np.empty(0))).size:
        axis = attributes(node).get("axis", -1) % indices.ndim
        known = [(indices.size // indices.shape[axis], indices.shape[axis]), *known]
        if shape == indices.shape:
            return _Layout(axis, known[0][0])
    for groups, count in known:
        axes = [axis for axis, extent in enumerate(shape) if extent == count]
        batched = [axis for axis in axes if math.prod(shape[:axis]) == groups]
        if axes := batched or (axes if groups == 1 else []):
            return _Layout(axes[0], groups)
    if name not in answers.lineage.picked or not answers.alternatives:
        return None
    has_batch = len(shape) > 1 and shape[0] in answers.alternatives.batches
    return _Layout(1, shape[0]) if has_batch else _Layout(0, 1)


def _judge_table(
    layouts: Mapping[str, _Layout], answers: Answers, runs: Sequence[Run], is_last: bool
) -> dict[str, Check]:
    sides = [answers.reference, *(run or answers.reference for run in runs), answers.actual]
    # For each output: the reference's rows, each alternative's, and the answer's.
    tables = {
        name: [layout.rows(side[name]) for side in sides if name in side]
        for name, layout in layouts.items()
    }
    full = {name: table for name, table in tables.items() if len(table) == len(sides)}
    counts = {tuple(rows.shape[1] for rows in table) for table in full.values()}
    if len(counts) != 1 or len({table[-1].shape[1] for table in tables.values()}) != 1:
        return {}
    (lengths,) = counts
    if not sum(lengths[:-1]):
        return {}
    is_sorted = all(attributes(n).get("sorted", 1) for n in answers.lineage.decisions.values())
    pairings = []
    expected: dict[str, list[Array]] = {name: [] for name in tables}
    for group in range(next(iter(layouts.values())).groups):
        stacks = {n: np.concatenate([rows[group] for rows in t]) for n, t in full.items()}
        features = _features(stacks, sum(lengths[:-1]), answers)
        pairings.append(pairing := pair(*features, lengths, is_sorted, is_last))
        for name, table in tables.items():
            known = stacks[name][: sum(lengths[:-1])] if name in full else table[0][group]
            expected[name].append(_partners(known, table[-1][group], pairing))
    moved, new = (sum(getattr(each, count) for each in pairings) for count in ("moved", "new"))
    told = f"; at ties, {moved} rows moved and {new} were replaced"
    if lengths[0] != lengths[-1]:
        told += f" or added, giving {lengths[-1]} for {lengths[0]}"
    misfits = sum(each.misfits for each in pairings)
    told += f"; {misfits} are missing, doubled or out of order" if misfits else ""
    used, checks = ANOTHER_NUMBER * math.sqrt(misfits), {}
    for name, layout in layouts.items():
        actual = answers.actual[name]
        values = layout.restore(np.stack(expected[name]), actual.shape)
        kind = answers.reference[name].dtype
        if name in answers.lineage.rounded:
            values = np.where(np.abs(as_real(values) - actual) == 1, actual, values)
        check = answers.check(name, values.astype(kind), is_picked=True)
        checks[name] = replace(
            check,
            used=max(check.used, used),
            bulk=max(check.bulk, used),
            summary=check.summary + told,
        )
    return checks


def _features(stacks: Mapping[str, Array], known: int, answers: Answers) -> tuple[Array, Array]:
    """Reals, scaled so that distances are shares of the tolerance, and whole numbers."""
    reals, wholes, tolerance = [], [], answers.tolerance
    for name, stack in stacks.items():
        values = as_real(stack[:, :: -(-stack.shape[1] // _COLUMNS_FOR_PAIRING)])
        values = np.nan_to_num(values.astype(np.float64), nan=1e30, posinf=1e30, neginf=-1e30)
        whole = (values[:known] == np.round(values[:known])).all(0) & values[:known].any(0)
        if name in answers.lineage.rounded or np.count_nonzero(whole) > _MOST_WHOLE_COLUMNS:
            whole[:] = False
        wholes.append(np.round(values[:, whole]))
        sizes = np.broadcast_to(magnitudes(values[:known]), values[:known].shape).max(0)
        relative = max(tolerance.relative, 1e-7)
        floor = np.maximum(tolerance.allowance(np.zeros(1), sizes), 1e-12) / relative
        scaled = (np.sign(values) * np.log1p(np.abs(values) / floor) / relative)[:, ~whole]
        reals.append(scaled / math.sqrt(max(scaled.shape[1], 1)))
    return np.hstack(reals), np.hstack(wholes)


def _partners(known: Array, found: Array, pairing: Pairing) -> Array:
    """What each of the rows `found` should be. For one that has no partner, only a range tells."""
    has_partner = (pairing.partners >= 0) & (pairing.partners < len(known))
    expected = np.nan_to_num(as_real(found)) if len(known) else as_real(found)
    if len(known) and not has_partner.all():
        axis = 0 if known.shape[1] <= _COLUMNS_FOR_PAIRING else None
        low, high = as_real(known.min(axis)), as_real(known.max(axis))
        beyond = (high - low) * _GAPS_BEYOND / min(len(known), pairing.distinct)
        lowest = np.where(low >= 0, np.maximum(low - beyond, 0), low - beyond)
        expected = np.clip(expected, lowest, high + beyond)
        expected = np.where((known == np.round(as_real(known))).all(axis), expected // 1, expected)
    expected = expected.astype(np.result_type(expected, as_real(known[:0])))
    expected[has_partner] = known[pairing.partners[has_partner]]
    return expected
