"""Reads detections from a detector's outputs, and counts those that change."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from onnx_patch.graph.ir import Array
from trtgraft.quantising.tally import Tally

Outputs = Mapping[str, Array]

_CONFIDENT = 0.4
_SCORE_MAY_MOVE = 0.15
_LEAST_OVERLAP = 0.5
_DETAILS_MAY_MOVE = 0.35
_LIKELY = 0.05
_MOST = 300
_FEWEST_ROWS = 32
_DETAILS = ("det_extras", "det_keypoints", "det_masks")


@dataclass(frozen=True)
class Found:
    """In one picture. Each of `details` has a row for each detection, such as its mask."""

    corners: Array
    scores: Array
    classes: Array
    details: tuple[Array, ...] = ()


Reader = Callable[[Outputs], Iterator[Found]]


def find_reader(outputs: Outputs) -> tuple[tuple[str, ...], Reader] | None:
    """The outputs that hold detections, and how to read them."""
    if {"num_dets", "det_boxes", "det_scores", "det_classes"} <= outputs.keys():
        return tuple(n for n in outputs if n.startswith(("det_", "num_dets"))), _after_nms
    heads = {name: a for name, a in outputs.items() if a.ndim == 3 and a.dtype.kind == "f"}
    for boxes in (name for name, a in heads.items() if a.shape[2] == 4 and _is_unit(a)):
        for scores, array in heads.items():
            if array.shape[:2] == heads[boxes].shape[:2] and not _is_unit(array):
                return (scores, boxes), _queries(scores, boxes, array)
    for name, array in heads.items():
        if reader := _rows(name, array):
            return (name,), reader
    return None


def _is_unit(values: Array) -> bool:
    return bool(values.size and values.min() >= 0 and values.max() <= 1)


def _corners(centred: Array) -> Array:
    centre, half = centred[:, :2], centred[:, 2:4] / 2
    return np.concatenate([centre - half, centre + half], axis=1)


def _after_nms(outputs: Outputs) -> Iterator[Found]:
    for index, count in enumerate(outputs["num_dets"].reshape(-1)):
        own = {n: a[index, : int(count)] for n, a in outputs.items() if n.startswith("det_")}
        boxes = own["det_boxes"]
        corners = boxes if boxes.shape[-1] == 4 else _corners(boxes)
        if "det_keypoints" in own:
            own["det_keypoints"] = own["det_keypoints"][..., :2] - corners[:, None, :2]
        details = tuple(own[name] for name in _DETAILS if name in own)
        yield Found(corners, own["det_scores"], own["det_classes"], details)


def _queries(scores: str, boxes: str, example: Array) -> Reader:
    """DETR's last class is "nothing", and wins most queries. Its successors have sigmoids."""
    has_nothing = (example.argmax(-1) == example.shape[-1] - 1).mean() > 0.5

    def read(outputs: Outputs) -> Iterator[Found]:
        for logits, centred in zip(outputs[scores].astype(np.float64), outputs[boxes], strict=True):
            total = (
                np.logaddexp.reduce(logits, 1)[:, None] if has_nothing else np.logaddexp(logits, 0)
            )
            shares = np.exp(logits - total)[:, : -1 if has_nothing else None]
            yield Found(_corners(centred), shares.max(1), shares.argmax(1))

    return read


def _rows(name: str, example: Array) -> Reader | None:
    """Many rows of a box in pixels, then scores or a score and a class, and then anything."""
    axes = (0, 2, 1) if example.shape[1] < example.shape[2] else (0, 1, 2)
    columns = example.transpose(axes).T
    if len(columns) < 5 or columns.shape[1] < _FEWEST_ROWS or not _is_unit(columns[4]):
        return None
    if not np.median(columns[2:4]) > 1:
        return None
    is_final = len(columns) > 5 and np.array_equal(columns[5], np.rint(columns[5]))
    end = next((i for i in range(5, len(columns)) if not _is_unit(columns[i])), len(columns))
    # Behind a score of being an object at all, even the background has a likely class.
    has_objectness = end > 5 and np.median(columns[5:end].max(0)) > max(
        _LIKELY, 2 * np.median(columns[4])
    )

    def read(outputs: Outputs) -> Iterator[Found]:
        for rows in outputs[name].transpose(axes):
            if is_final:
                yield Found(rows[:, :4], rows[:, 4], rows[:, 5], (rows[:, 6:],))
            else:
                scores = rows[:, 4:5] * rows[:, 5:end] if has_objectness else rows[:, 4:end]
                yield Found(_corners(rows), scores.max(1), scores.argmax(1), (rows[:, end:],))

    return read


def of_detections(expected: Found, actual: Found, threshold: float) -> Tally:
    """A confident detection has changed if it is gone, or new. `threshold` is that of the NMS."""
    least = max(_CONFIDENT, threshold + _SCORE_MAY_MOVE)
    lost, new = _missed(expected, actual, least), _missed(actual, expected, least)
    is_spoilt = not np.isfinite(actual.scores).all() and np.isfinite(expected.scores).all()
    return Tally(
        max(lost.changed, new.changed),
        lost.confident,
        np.inf if is_spoilt else lost.squared_error + new.squared_error,
        lost.squared_size + new.squared_size,
    )


def _missed(wanted: Found, offered: Found, least: float) -> Tally:
    tally = Tally()
    best = np.argsort(-wanted.scores)[:_MOST]
    for row in best[wanted.scores[best] >= least]:
        score = float(wanted.scores[row])
        is_near = _overlaps(wanted.corners[row], offered.corners) >= _LEAST_OVERLAP
        rivals = np.flatnonzero(is_near & (offered.classes == wanted.classes[row]))
        gaps = np.abs(offered.scores[rivals] - score)
        pairs = list(zip(wanted.details, offered.details, strict=True))
        is_kept = any(
            all(_is_alike(ours[row], theirs[rival]) for ours, theirs in pairs)
            for rival in rivals[gaps <= _SCORE_MAY_MOVE]
        )
        tally += Tally(int(not is_kept), 1, float(gaps.min(initial=score)) ** 2, score**2)
    return tally


def _overlaps(box: Array, boxes: Array) -> Array:
    box, boxes = box.astype(np.float64), boxes.astype(np.float64)
    sides = np.minimum(box[2:], boxes[:, 2:]) - np.maximum(box[:2], boxes[:, :2])
    shared = sides.clip(0).prod(1)
    union = (box[2:] - box[:2]).prod() + (boxes[:, 2:] - boxes[:, :2]).prod(1) - shared
    return np.where((boxes == box).all(1), 1, shared / np.maximum(union, np.finfo(float).tiny))


def _is_alike(expected: Array, actual: Array) -> bool:
    if expected.dtype.kind in "iu":
        # A mask holds a pixel in each bit.
        expected, actual = (np.unpackbits(a.copy().view(np.uint8)) for a in (expected, actual))
    right = expected.astype(np.float64)
    return bool(np.linalg.norm(actual - right) <= _DETAILS_MAY_MOVE * np.linalg.norm(right))
