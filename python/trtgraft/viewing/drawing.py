"""Draws an answer over its picture."""

from __future__ import annotations

import colorsys
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from trtgraft.viewing.answers import Answer, unpack_masks

_OPACITY = 110
_LEAST_VISIBILITY = 0.5
_LONGEST_LABEL = 60
_GOLDEN_RATIO = 0.618034


def draw(picture: Image.Image, answer: Answer) -> Image.Image:
    canvas = picture.convert("RGB")
    pen, stroke = ImageDraw.Draw(canvas), max(2, round(max(canvas.size) / 400))
    font = ImageFont.load_default(7 * stroke)

    def label(found: dict[str, Any], x: float, y: float) -> None:
        text = f"{' '.join(found['name'].split())[:_LONGEST_LABEL]} {found['score'] or 0:.2f}"
        place = (max(x, 0) + stroke, max(y - 9 * stroke, 0) + stroke)
        left, top, right, bottom = pen.textbbox(place, text, font)
        box = (left - stroke, top - stroke, right + stroke, bottom + stroke)
        pen.rectangle(box, _colour(found["class"]))
        pen.text(place, text, "black", font)

    for labels in (each.squeeze() for each in answer.arrays.values() if each.dtype.kind in "iu"):
        for index in np.unique(labels) if labels.shape == canvas.size[::-1] else ():
            _tint(canvas, labels == index, int(index))
    detections = answer.line.get("detections", [])
    for found, mask in zip(detections, () if answer.masks is None else answer.masks, strict=False):
        _tint(canvas, unpack_masks(mask, canvas.width), found["class"])
    # The best are drawn last, and so lie on top.
    for found in (each for each in reversed(detections) if None not in each["box"]):
        colour, corners = _colour(found["class"]), _corners(found["box"])
        pen.line([*corners, *corners[:2]], colour, stroke, "curve")
        for x, y, *visibility in (
            point for point in found.get("keypoints", ()) if None not in point
        ):
            if min(visibility, default=1) >= _LEAST_VISIBILITY:
                reach = 1.5 * stroke
                pen.ellipse((x - reach, y - reach, x + reach, y + reach), colour, "black")
        label(found, *min(corners, key=lambda corner: corner[::-1]))
    for found in answer.line.get("top", [])[:1]:
        label(found, 0, 0)
    return canvas


def _tint(canvas: Image.Image, mask: Any, index: int) -> None:
    canvas.paste(_colour(index), mask=Image.fromarray(mask * np.uint8(_OPACITY)))


def _colour(index: int) -> tuple[int, ...]:
    """Neighbouring classes get hues that lie far apart."""
    return tuple(
        round(255 * part) for part in colorsys.hsv_to_rgb(index * _GOLDEN_RATIO % 1, 0.7, 1)
    )


def _corners(box: Sequence[float]) -> list[tuple[float, float]]:
    """Of x1, y1, x2, y2, or of a centre, a size and an angle."""
    if len(box) == 4:
        return [(box[0], box[1]), (box[2], box[1]), (box[2], box[3]), (box[0], box[3])]
    x, y, width, height, angle = box
    offsets = (complex(a * width, b * height) / 2 for a, b in ((-1, -1), (1, -1), (1, 1), (-1, 1)))
    turned = (offset * complex(math.cos(angle), math.sin(angle)) for offset in offsets)
    return [(x + offset.real, y + offset.imag) for offset in turned]
