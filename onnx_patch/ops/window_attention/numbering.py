"""The numbers of a tensor's elements after it has been rearranged, without an array of them all.

An element's index is written in digits, such as image, row of windows, row, head and channel. Its
number is a sum of terms that each depend on a few digits, so a map costs its tokens plus its
channels, and not their product.
"""

from __future__ import annotations

import bisect
import itertools
import math
import operator
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from onnx_patch.errors import Refusal
from onnx_patch.graph.ir import Array

_MAX_TERM = 1 << 24
# Terms are float64, in which NaN marks padding through every sum.
_MAX_NUMBER = 1 << 53


@dataclass(frozen=True)
class Numbering:
    shape: tuple[int, ...]
    digits: tuple[int, ...]
    """Another shape for the same elements in the same order."""
    terms: tuple[Array, ...]
    """Each broadcasts to `digits`."""

    @staticmethod
    def of(shape: Sequence[int]) -> Numbering:
        """0, 1, 2 and so on."""
        _require(max(shape, default=1) <= _MAX_TERM and math.prod(shape) <= _MAX_NUMBER)
        indices = np.indices(shape, np.float64, sparse=True)
        terms = (index * math.prod(shape[axis + 1 :]) for axis, index in enumerate(indices))
        return Numbering(tuple(shape), tuple(shape), tuple(terms))

    def reshaped(self, *shape: int) -> Numbering:
        if math.prod(shape) != math.prod(self.shape):
            raise ValueError(f"{self.shape} cannot become {shape}")
        return replace(self, shape=shape)

    def transposed(self, *order: int) -> Numbering:
        digits, terms, axes = self._aligned()
        moved = [digit for axis in order for digit in axes[axis]]
        return Numbering(
            tuple(self.shape[axis] for axis in order),
            tuple(digits[digit] for digit in moved),
            tuple(term.transpose(moved) for term in terms),
        )

    def broadcast(self, shape: Sequence[int]) -> Numbering:
        result = self.reshaped(*[1] * (len(shape) - len(self.shape)), *self.shape)
        for axis, extent in enumerate(shape):
            if result.shape[axis] == 1 < extent:
                result = result.picked(axis, np.zeros(extent, np.int64))
        return result

    def picked(self, axis: int, indices: Array, *, padded: bool = False) -> Numbering:
        """As `np.take`. If `padded`, an index outside the axis gives padding."""
        axis, flat = range(len(self.shape))[axis], indices.ravel()
        digits, terms, axes = self._aligned([axis])
        digit, extent = axes[axis][0], self.shape[axis]
        if not padded and not -extent <= flat.min() <= flat.max() < extent:
            raise ValueError("an index is out of range")
        _require(
            all(t.shape[digit] == 1 or t.size // extent * flat.size <= _MAX_TERM for t in terms)
        )
        terms = [t.take(flat, digit, mode="wrap") if t.shape[digit] > 1 else t for t in terms]
        if padded:
            gaps = np.where((flat >= 0) & (flat < extent), 0, np.nan)
            terms.append(gaps.reshape([-1 if d == digit else 1 for d in range(len(digits))]))
        digits[digit] = flat.size
        shape = (*self.shape[:axis], *indices.shape, *self.shape[axis + 1 :])
        return Numbering(shape, tuple(digits), tuple(terms))

    @staticmethod
    def joined(parts: Sequence[Numbering], axis: int) -> Numbering:
        """As `np.concatenate`."""
        shape = list(parts[0].shape)
        axis = range(len(shape))[axis]
        for whole in ([axis], range(len(shape))):
            aligned = [part._aligned(whole) for part in parts]
            digits, first, axes = aligned[0]
            digit = axes[axis][0]
            if len({(*each[:digit], 0, *each[digit + 1 :]) for each, _, _ in aligned}) == 1:
                break
        else:
            raise ValueError("the parts differ on another axis")
        shared = [
            index
            for index, same in enumerate(zip(*(terms for _, terms, _ in aligned), strict=False))
            if same[0].shape[digit] == 1 and all(_equal(same[0], term) for term in same)
        ]
        own = [[t for i, t in enumerate(terms) if i not in shared] for _, terms, _ in aligned]
        unit = (1,) * len(digits)
        wide = [
            max(sizes) for sizes in zip(unit, *(t.shape for ts in own for t in ts), strict=True)
        ]
        shape[axis] = digits[digit] = wide[digit] = sum(part.shape[axis] for part in parts)
        _require(math.prod(wide) <= _MAX_TERM)
        sums = [
            sum(terms, np.zeros([*wide[:digit], part.shape[axis], *wide[digit + 1 :]]))
            for part, terms in zip(parts, own, strict=True)
        ]
        kept = (first[index] for index in shared)
        return Numbering(tuple(shape), tuple(digits), (*kept, np.concatenate(sums, digit)))

    def separated(self, *groups: Sequence[int]) -> list[Array] | None:
        """An array over each group of axes, if their sum gives the numbers.

        The groups cover all axes, each in rising order. All arrays but the first begin with 0.
        """
        digits, terms, axes = self._aligned()
        owned = [[digit for axis in group for digit in axes[axis]] for group in groups]
        shapes = [[n if d in own else 1 for d, n in enumerate(digits)] for own in owned]
        _require(max(map(math.prod, shapes)) <= _MAX_TERM)
        sums = [np.zeros(shape) for shape in shapes]
        for term in terms:
            origin = np.unravel_index(np.isnan(term).argmin(), term.shape)
            pieces = [
                term[
                    tuple(
                        slice(None) if d in own else slice(i, i + 1) for d, i in enumerate(origin)
                    )
                ]
                for own in owned
            ]
            pieces[1:] = [piece - term[origin] for piece in pieces[1:]]
            is_mixed = max(piece.size for piece in pieces) < term.size
            if is_mixed and not _equal(sum(pieces[1:], pieces[0]), term):
                return None
            for total, piece in zip(sums, pieces, strict=True):
                total += piece
        pairs = zip(sums, groups, strict=True)
        return [total.reshape([self.shape[axis] for axis in group]) for total, group in pairs]

    def equals(self, other: Numbering) -> bool:
        """`other` must have no padding, and be a sum of one term for each axis."""
        groups = [[axis] for axis in range(len(other.shape))]
        mine = self.separated(*groups) if self.shape == other.shape else None
        theirs = other.separated(*groups)
        return mine is not None and theirs is not None and all(map(np.array_equal, mine, theirs))

    def _aligned(self, whole: Collection[int] = ()) -> tuple[list[int], list[Array], list[range]]:
        """Digits that split the axes, the terms in them, and the digits of each axis.

        The `whole` axes get one digit each.
        """
        edges = [1, *_products(self.shape)]
        cuts = [c for c in _products(self.digits) if all(not c % e or not e % c for e in edges)]
        digits: list[int] = []
        axes = []
        for axis, (low, high) in enumerate(itertools.pairwise(edges)):
            inner = [] if axis in whole else sorted({cut for cut in cuts if low < cut < high})
            axes.append(range(len(digits), len(digits) + len(inner) + 1))
            digits += [b // a for a, b in itertools.pairwise([low, *inner, high])]
        return digits, _regrouped(self.terms, self.digits, digits), axes


def _regrouped(terms: Iterable[Array], old: Sequence[int], new: Sequence[int]) -> list[Array]:
    """Terms in other digits. One that depends on part of a run between common cuts spans it all."""
    if list(old) == list(new):
        return list(terms)
    common = sorted(set(_products(old)) & set(_products(new)))
    before, after = ([bisect.bisect_left(common, p) for p in _products(d)] for d in (old, new))
    result = []
    for term in terms:
        used = {run for run, extent in zip(before, term.shape, strict=True) if extent > 1}
        wide = tuple(n if run in used else 1 for n, run in zip(old, before, strict=True))
        _require(math.prod(wide) <= _MAX_TERM)
        spread = term if wide == term.shape else np.broadcast_to(term, wide)
        result.append(
            spread.reshape([n if r in used else 1 for n, r in zip(new, after, strict=True)])
        )
    return result


def _products(extents: Iterable[int]) -> list[int]:
    return list(itertools.accumulate(extents, operator.mul))


def _equal(a: Array, b: Array) -> bool:
    return a is b or np.array_equal(a, b, equal_nan=True)


def _require(is_small: bool) -> None:
    if not is_small:
        raise Refusal(f"it takes more than {_MAX_TERM} numbers to follow its tokens")
