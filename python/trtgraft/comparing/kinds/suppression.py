"""Whether NMS, on one image's boxes and scores a little disturbed, could keep a given set."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from onnx_patch.ops.nms.spec import NMS
from onnx_patch.plugin.spec import SPECS
from trtgraft.comparing.checks import Array, as_real
from trtgraft.comparing.tolerances import Tolerance, typical_magnitude
from trtgraft.ops._call import call

# The columns of a row. Its box follows.
CLASS, INDEX, SCORE = range(3)
# Scores and overlaps tie within this many of the root mean square errors that are allowed.
_TIE = 3
# The multiples of a tie that are tried. Those beyond 1 measure how wrong an answer is.
_DOUBTS = (0, 1 / 16, 1 / 8, 1 / 4, 3 / 8, 1 / 2, 3 / 4, 1, 2, 4, 8, 16, 64, 256, 4096)


class Candidates:
    """Every (box, class) of the reference, numbered as `box * classes + class`."""

    def __init__(
        self, scores: Array, boxes: Array, settings: Mapping[str, Any], tolerance: Tolerance
    ) -> None:
        self._settings = {**SPECS[NMS].defaults, **settings}
        self._tolerance, self._classes = tolerance, scores.shape[1]
        self._scores = np.nan_to_num(as_real(scores), nan=-np.inf, neginf=-np.inf)
        if 0 <= (background := self._settings["background_class"]) < self._classes:
            self._scores[:, background] = -np.inf
        boxes = as_real(boxes).reshape(len(scores), -1, boxes.shape[-1])
        if self._settings["box_format"] == "center":
            centers, halves = boxes[..., :2], boxes[..., 2:] / 2
            boxes = np.concatenate([centers - halves, centers + halves], -1)
            self._settings["box_format"] = "corners"
        self._boxes = np.broadcast_to(boxes, (*scores.shape, boxes.shape[-1]))

    def numbers(self, indices: Array, classes: Array) -> list[int]:
        return [int(number) for number in (indices * self._classes + classes)[classes >= 0]]

    def rows(self, numbers: Sequence[int], places: int) -> Array:
        """As the plugin gives them, with its padding."""
        rows = np.zeros((places, 3 + self._boxes.shape[2]))
        rows[:, :SCORE] = -1
        at = np.divmod(np.array(numbers, np.int64), self._classes)
        rows[: len(numbers)] = np.column_stack([at[1], at[0], self._scores[at], self._boxes[at]])
        return rows

    def identify(self, rows: Array, looks: Array | None) -> list[int]:
        """The nearest candidate to each row that is not empty. NaN is a column that is unknown.

        `looks` has a further cost for each row and box.
        """
        filled = np.flatnonzero(np.nan_to_num(rows[:, SCORE:]).any(1))[: self._scores.size]
        rows = rows[filled]
        sizes = [typical_magnitude(rows[:, SCORE]), typical_magnitude(rows[:, SCORE + 1 :])]
        numbers = np.arange(self._scores.size).reshape(self._scores.shape)
        free, taken = np.ones(self._scores.shape, bool), []
        for place, (label, index, score, *box) in zip(filled, rows, strict=True):
            among = slice(int(label), int(label) + 1) if 0 <= label < self._classes else slice(None)
            cost = self._cost(self._scores[:, among], score, sizes[0])
            cost += self._cost(self._boxes[:, among], np.array(box), sizes[1]).sum(2)
            cost += 0 if looks is None else looks[place, :, None]
            # Where an output names the box, that decides between boxes that are nearly alike.
            cost[np.arange(len(cost)) == index] -= 1
            taken.append(
                int(numbers[:, among].flat[np.where(free[:, among], cost, np.inf).argmin()])
            )
            free.flat[taken[-1]] = False
        return taken

    def _cost(self, candidates: Array, found: Array, size: float) -> Array:
        allowance = np.maximum(self._tolerance.allowance(found, size), 1e-12)
        shares = np.fmin(np.abs(candidates - found) / allowance, 1e9)
        return np.where(np.isnan(found), 0, np.square(shares))

    def doubt_needed(self, kept: Sequence[int], taken: Sequence[int]) -> float:
        """How many ties' worth of rounding would turn the reference's `kept` into `taken`."""
        scores = self._scores.flat[[*kept, *taken]]
        share, size = min(_TIE * self._tolerance.spread, 1), typical_magnitude(scores)
        ties = share * self._tolerance.allowance(np.nan_to_num(self._scores, neginf=0), size)
        slack = share * float(self._tolerance.allowance(np.array(0.5), 1.0))
        possible = (d for d in _DOUBTS if self._could_keep(kept, taken, d * ties, d * slack))
        return next(possible, math.inf)

    def _could_keep(
        self, kept: Sequence[int], taken: Sequence[int], ties: Array, slack: float
    ) -> bool:
        settings, scores, chosen = self._settings, self._scores, np.array(taken, np.int64)
        low, high = (scores - ties).ravel(), (scores + ties).ravel()
        if (low[chosen] > np.minimum.accumulate(high[chosen])).any():
            return False
        for number in set(taken) - set(kept):
            best = scores[number // self._classes].max() if settings["best_class"] else -np.inf
            if high[number] <= settings["score_threshold"] or high[number] < best:
                return False
            if self._overlaps(number, chosen[chosen != number], slack):
                return False
        full = len(taken) == settings["max_detections"]
        cut = max(settings["score_threshold"], high[chosen].min() if full else -np.inf)
        suppressors = chosen
        if settings["box_format"] == "gaussian":
            # There a box that fell still suppresses others.
            suppressors = np.flatnonzero(high > settings["score_threshold"])
        return all(
            low[number] <= max(cut, self._rival_score(number))
            or self._overlaps(
                number,
                suppressors[(high[suppressors] >= low[number]) & (suppressors != number)],
                -slack,
            )
            for number in set(kept) - set(taken)
        )

    def _rival_score(self, number: int) -> float:
        """The best score that lost its place among the candidates to this one."""
        box, label = divmod(number, self._classes)
        contests = (
            (self._scores.ravel(), self._settings["max_candidates"]),
            (self._scores[:, label], self._settings["max_class_candidates"]),
            (self._scores[box], self._settings["best_class"]),
        )
        losers = (-np.partition(-all_, n)[n] for all_, n in contests if 0 < n < len(all_))
        return float(max(losers, default=-np.inf))

    def _overlaps(self, number: int, others: Array, slack: float) -> bool:
        """Each of the others meets the box in a class of their own, and must leave it standing."""
        if not self._settings["class_agnostic"]:
            others = others[others % self._classes == number % self._classes]
        pairs = np.stack([others, np.full_like(others, number)])
        boxes = self._boxes[np.divmod(pairs, self._classes)].astype(np.float32)
        settings = {name: self._settings[name] for name in ("box_format", "inclusive_corners")}
        settings["iou_threshold"] = max(self._settings["iou_threshold"] + slack, 0.0)
        inputs = [np.ones((1, *pairs.shape), np.float32), boxes[None]]
        return bool(call(NMS, inputs, {**settings, "max_detections": 0})[0].item() < pairs.size)
