"""One picture's outputs as plain values, with the classes named."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trtgraft.building.job import Job

Array = NDArray[Any]

_TOP_CLASSES = 5
# A larger output goes into an .npz file, not into the line.
_MOST_LISTED = 4096
_DETECTION_FIELDS = {"det_boxes": "box", "det_keypoints": "keypoints", "det_extras": "extras"}


@dataclass
class Answer:
    """`line` is ready for JSON. `arrays` are the outputs that are too large for it."""

    line: dict[str, Any] = field(default_factory=dict)
    arrays: dict[str, Array] = field(default_factory=dict)
    masks: Array | None = None
    """As `det_masks` holds them, for the detections in the line."""


def unpack_masks(masks: Array, width: int) -> NDArray[np.bool_]:
    """`det_masks`, or any part of it that has whole rows, with a boolean for each pixel."""
    bits = np.ascontiguousarray(masks, "<i4").view(np.uint8)
    return np.unpackbits(bits, axis=-1, count=width, bitorder="little").view(np.bool_)


def read_answer(outputs: Mapping[str, Array], job: Job, width: int) -> Answer:
    """Of the first picture in the batch."""
    rest, answer = dict(outputs), Answer()
    if {"num_dets", "det_classes", "det_scores"} <= rest.keys():
        count = int(rest.pop("num_dets").flat[0])
        found = {name: rest.pop(name)[0, :count] for name in list(rest) if name.startswith("det_")}
        answer.masks = found.get("det_masks")
        answer.line["detections"] = [_detection(found, row, job, width) for row in range(count)]
    elif len(rest) == 1 and _is_scores(scores := next(iter(rest.values())), job):
        best = np.argsort(-scores[0].astype(np.float32), kind="stable")[:_TOP_CLASSES]
        answer.line["top"] = [_class(int(index), scores[0, index], job) for index in best]
    listed = {name: _plain(array) for name, array in rest.items() if array.size <= _MOST_LISTED}
    answer.line |= {"outputs": listed} if listed else {}
    answer.arrays = {name: array for name, array in rest.items() if name not in listed}
    return answer


def _is_scores(array: Array, job: Job) -> bool:
    is_rows = array.ndim == 2 and array.dtype.kind in "fV" and array.shape[1] > 1
    return is_rows and job.task in (None, "classify")


def _class(index: int, score: Any, job: Job) -> dict[str, Any]:
    name = job.names[index] if 0 <= index < len(job.names) else str(index)
    return {"class": index, "name": name, "score": _plain(np.asarray(score))}


def _detection(found: Mapping[str, Array], row: int, job: Job, width: int) -> dict[str, Any]:
    fields = _class(int(found["det_classes"][row]), found["det_scores"][row], job)
    fields |= {key: _plain(found[n][row]) for n, key in _DETECTION_FIELDS.items() if n in found}
    if "det_masks" in found:
        fields["mask"] = _run_lengths(unpack_masks(found["det_masks"][row], width))
    return fields


def _run_lengths(mask: Array) -> dict[str, Any]:
    """COCO's uncompressed form: runs down the columns, starting with the background."""
    flat = mask.ravel("F")
    changes = np.flatnonzero(np.diff(flat, prepend=False))
    return {"size": list(mask.shape), "counts": np.diff([0, *changes, flat.size]).tolist()}


def _plain(array: Array) -> Any:
    """Floats get the fewest digits that tell them apart. JSON has no NaN, so that is null."""
    if array.dtype.kind not in "fV":
        return array.tolist()
    floats = np.asarray(array if array.dtype.kind == "f" else array.astype(np.float32))
    return np.where(np.isfinite(floats), floats.astype(str).astype(float), np.array(None)).tolist()
