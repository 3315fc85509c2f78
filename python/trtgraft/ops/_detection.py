"""The operators of detectors."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from trtgraft.ops._call import call


class Detections(NamedTuple):
    """Each image's results, best first. Empty places hold zeros, and -1 as class and index."""

    counts: Any  # [N, 1]
    boxes: Any  # [N, K, 4 or 5]
    scores: Any  # [N, K]
    classes: Any  # [N, K]
    indices: Any  # [N, K]: which of the B boxes


def nms(
    boxes: Any,
    scores: Any,
    *,
    iou_threshold: float = 0.5,
    score_threshold: float = 0.0,
    max_detections: int = 100,
    box_format: Literal["corners", "any_corners", "center", "rotated", "gaussian"] = "corners",
    class_agnostic: bool = False,
    best_class: bool = False,
    stream: Any = None,
) -> Detections:
    """Non-maximum suppression of boxes [N, B, 4] or [N, B, C, 4] with scores [N, B, C].

    A box and class whose score exceeds `score_threshold` is kept, unless its IoU with a better one
    that was kept exceeds `iou_threshold`. With `best_class`, a box competes in one class only.
    """
    attributes = {
        "iou_threshold": iou_threshold,
        "score_threshold": score_threshold,
        "max_detections": max_detections,
        "box_format": box_format,
        "class_agnostic": class_agnostic,
        "best_class": best_class,
    }
    return Detections(*call("GraftNms", [scores, boxes], attributes, stream=stream))


def roi_align(
    x: Any,
    rois: Any,
    output_size: int | Sequence[int],
    *,
    spatial_scale: float | Sequence[float] = 1.0,
    sampling_ratio: int = 0,
    aligned: bool = False,
    mode: Literal["avg", "max"] = "avg",
    rotated: bool = False,
    finest_scale: float = 56.0,
    stream: Any = None,
) -> Any:
    """Pools each of `rois`, [R, 5] as (image, x1, y1, x2, y2), from NCHW `x` into [R, C, h, w].

    `x` may be a list of a pyramid's maps, finest first, with a `spatial_scale` for each. A box then
    reads level log2(sqrt(area) / finest_scale), rounded down. Rotated boxes are [R, 6], as (image,
    cx, cy, w, h, radians).
    """
    first, *others = x if isinstance(x, list | tuple) and x else [x]
    attributes = {
        "output_size": [output_size] * 2 if isinstance(output_size, int) else output_size,
        "scales": spatial_scale,
        "sampling_ratio": sampling_ratio,
        "aligned": aligned,
        "mode": mode,
        "rotated": rotated,
        "finest_scale": finest_scale,
    }
    return call("GraftRoiAlign", [first, rois, *others], attributes, stream=stream)[0]
