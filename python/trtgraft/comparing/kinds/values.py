"""Outputs that are judged element by element, knowing nothing of what computes them."""

import math
from collections.abc import Iterator
from typing import Literal

import numpy as np

from trtgraft.comparing.checks import (
    Array,
    Check,
    as_real,
    distance,
    excess_of,
    measured,
    rms,
    unjudged,
)
from trtgraft.comparing.tolerances import Tolerance, typical_magnitude

# A small slice, or a sparse foreground, may err as if it were this many times its size.
_LENIENCY = 10
# A 16-bit Sigmoid may be computed through Tanh, in steps of 2**-12 however small the score.
_SMALLEST_SLICE_MAGNITUDE = 0.02
_FEWEST_IN_A_SLICE = 8
# Shorter slices are taken for scores if they lie in 0 to 1 this many times as often as by chance.
_BEYOND_CHANCE = 20
_LONGEST_PERIOD = 128
# Whole by accident are zeros, the bounds of a Clip, and the larger numbers of 16 bits.
_VALUES_OF_A_WHOLE_SLICE = 4
_WHOLE_IN_16_BITS = 256
# The share of the tolerance that a wrong class or index takes.
ANOTHER_NUMBER = 100.0

Wholeness = Literal["rounded", "exact", "unknown"]
"""Whether whole numbers come from rounding reals, or are labels and indices."""


def check_values(
    name: str,
    expected: Array,
    actual: Array | None,
    tolerance: Tolerance,
    wholeness: Wholeness = "unknown",
) -> Check:
    if actual is None:
        return Check(name, expected.shape, math.inf, "the output is missing")
    if actual.shape != expected.shape:
        problem = f"shape {list(actual.shape)}, expected {list(expected.shape)}"
        return Check(name, expected.shape, math.inf, problem)
    if expected.size == 0:
        return Check(name, expected.shape, 0.0, "empty", bulk=0.0)
    if expected.dtype.kind in "OSU":
        used = 0.0 if np.array_equal(expected, actual) else math.inf
        return Check(name, expected.shape, used, "text, compared exactly", bulk=used)
    with np.errstate(all="ignore"):
        if expected.dtype.kind in "biu":
            share = 0 if wholeness == "exact" else tolerance.share_of_integers
            return _check_integers(name, expected, actual, share)
        return _check_reals(name, as_real(expected), as_real(actual), tolerance, wholeness)


def _check_reals(
    name: str, expected: Array, actual: Array, tolerance: Tolerance, wholeness: Wholeness
) -> Check:
    unknown = np.isnan(expected)
    if count := int(np.count_nonzero(unknown)):
        known, found = (np.where(unknown, 0, values) for values in (expected, actual))
        check = _check_reals(name, known, found, tolerance, wholeness)
        # Where the reference has numbers, they still tell a wrong engine.
        return check if check.failed else unjudged(name, expected, count)
    error = distance(expected, actual)
    sizes = magnitudes(expected)
    excess = excess_of(error, tolerance.allowance(expected, sizes))
    if count := int(np.count_nonzero(np.isnan(actual))):
        return measured(name, expected, actual, excess, math.inf, f"{count} NaN")
    summary = f"largest error {error.max():.3g}, root mean square {rms(error):.3g}"
    if wholeness != "rounded" and tolerance.absolute is None and error.max() >= 0.5:
        wrong = _other_numbers(expected, actual, tolerance, wholeness)
        if count := int(np.count_nonzero(wrong)):
            excess = np.where(wrong, np.maximum(excess, ANOTHER_NUMBER), excess)
            summary += f"; {count} whole numbers differ"
    bulk = rms(excess) / tolerance.spread
    if sizes.ndim:
        small = np.broadcast_to(sizes < typical_magnitude(expected), excess.shape)
        bulk = max(bulk, rms(excess[small]) / tolerance.spread)
    return measured(name, expected, actual, excess, bulk, summary)


def _slicings(shape: tuple[int, ...]) -> Iterator[tuple[int, int, int]]:
    """Shapes whose middle axis counts slices: each axis, and columns interleaved along the last."""
    size = math.prod(shape)
    axes = [axis for axis, extent in enumerate(shape) if extent > 1]
    for axis in axes:
        yield math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])
    # Only a flat list, or one for each image, hides its columns so.
    if len(axes) in (1, 2):
        for period in range(2, min(_LONGEST_PERIOD, shape[axes[-1]] // 2) + 1):
            if shape[axes[-1]] % period == 0:
                yield size // period, period, 1


def _spread(slices: Array, slicing: tuple[int, int, int], shape: tuple[int, ...]) -> Array:
    return np.broadcast_to(slices[:, None], slicing).reshape(shape)


def magnitudes(expected: Array) -> Array:
    """The output's magnitude, or less in slices that are far smaller, as scores beside boxes.

    A slice that is mostly zero is what a ReLU left of larger values, and has their errors. Rows
    of nothing but zeros are padding, and do not count.
    """
    overall = typical_magnitude(expected)
    result = np.asarray(overall, expected.dtype)
    if overall <= _SMALLEST_SLICE_MAGNITUDE:
        return result
    squares, nonzero = np.square(expected), expected != 0
    # Padding makes an output's root mean square smaller than its values are.
    filled = typical_magnitude(expected[nonzero])
    for slicing in _slicings(expected.shape):
        sums = squares.reshape(slicing).sum((0, 2))
        if not (_LENIENCY * np.sqrt(sums * slicing[1] / expected.size) < filled).any():
            continue
        values, present = expected.reshape(slicing), nonzero.reshape(slicing)
        count = np.count_nonzero(present.any(1))
        sizes = _LENIENCY * np.sqrt(sums / count)
        own = (sizes < filled) & (2 * present.sum((0, 2)) > count)
        scores = (values.min((0, 2)) >= 0) & (values.max((0, 2)) <= 1)
        if count < _FEWEST_IN_A_SLICE:
            own &= scores
            own &= own.mean() >= _BEYOND_CHANCE * max(filled, 1) ** -float(count)
        if own.any():
            sizes = np.clip(sizes, _SMALLEST_SLICE_MAGNITUDE, np.where(scores, 1, np.inf))
            sizes = np.where(own, sizes, overall).astype(expected.dtype)
            result = np.minimum(result, _spread(sizes, slicing, expected.shape))
    return result


def _other_numbers(
    expected: Array, actual: Array, tolerance: Tolerance, wholeness: Wholeness
) -> Array:
    """Where a slice of whole numbers, as classes beside boxes, has another number."""
    whole, wrong = expected == np.round(expected), np.zeros(expected.shape, bool)
    # An output that is whole all over may be a picture, or sums of one.
    if wholeness != "exact" and whole.all():
        return wrong
    error = distance(expected, actual)
    beyond_rounding = error > tolerance.relative * tolerance.spread * np.abs(expected)
    for slicing in (*_slicings(expected.shape), (expected.size, 1, 1)):
        differs = error.reshape(slicing) >= 0.5
        for index in np.flatnonzero(whole.reshape(slicing).all((0, 2)) & differs.any((0, 2))):
            values, found = (each.reshape(slicing)[:, index] for each in (expected, actual))
            telling = (np.abs(values) < _WHOLE_IN_16_BITS) | (values != values.astype(np.float16))
            if np.unique(values[telling]).size >= _VALUES_OF_A_WHOLE_SLICE:
                wrong.reshape(slicing)[:, index] |= differs[:, index]
            elif (found == np.round(found)).all() and slicing[1] <= _LONGEST_PERIOD:
                wrong.reshape(slicing)[:, index] |= beyond_rounding.reshape(slicing)[:, index]
    return wrong


def _check_integers(name: str, expected: Array, actual: Array, share: float) -> Check:
    """A share may differ. The background does not count, or a sparse mask could lose all."""
    differs = np.asarray(expected != actual)
    count = int(np.count_nonzero(differs))
    foreground = int(np.count_nonzero(expected != commonest(expected)))
    allowed = share * min(expected.size, _LENIENCY * foreground)
    used = count / max(allowed, 0.5) if share else ANOTHER_NUMBER * math.sqrt(count)
    summary = f"{count} of {expected.size} differ"
    return measured(name, expected, actual, np.where(differs, used, 0.0), used, summary)


def commonest(values: Array) -> Array:
    distinct, counts = np.unique(values.ravel()[:: values.size // 100_000 | 1], return_counts=True)
    return np.asarray(distinct[counts.argmax()])
