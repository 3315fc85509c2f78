"""Merges requests along their first axis, and finds out whether a model allows it."""

import timeit
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np

from trtgraft.errors import CudaError, InputError
from trtgraft.runtime import BaseSession
from trtgraft.serving.metadata import dims
from trtgraft.serving.samples import sample_request
from trtgraft.serving.settings import Batching
from trtgraft.serving.tensors import Array, Tensors

_ROWS_WITHOUT_A_PROFILE = 8
_SAMPLES = 3

# Merging copies every input once more, which from this size on can cost more than it saves.
_LARGE_BYTES = 1 << 20
_WORTHWHILE_SPEEDUP = 1.1
_TIMED_RUNS = 3

# Another batch size may take other kernels, which round differently and so break ties differently.
_TOLERANCE_BETWEEN_SIZES = 2e-3
_SHARE_OF_INTEGERS_THAT_MAY_DIFFER = 1e-3
# Another place takes the same kernel, though perhaps its scalar tail and not its vector loop.
_TOLERANCE_BETWEEN_PLACES = 1e-5
# A value near zero carries the rounding of the larger ones that cancelled in it. The cap keeps a
# huge value elsewhere in the output from excusing a wrong index or score.
_ROUNDING_OF_LARGEST_VALUE = 1e-5
_MOST_ROUNDING = 1e-3


@dataclass(frozen=True)
class BatchPlan:
    sizes: range
    """The rows that a batch may have. Empty when requests are never merged."""
    summary: str
    merges_large: bool = True

    @property
    def max_rows(self) -> int:
        return self.sizes[-1] if self.sizes else 0

    def merges(self, feeds: Tensors) -> bool:
        return bool(self.sizes) and (self.merges_large or not _is_large(feeds))


class NotRowwiseError(Exception):
    """The model's outputs cannot be shown to be one independent row for each row of input."""


def run_merged(session: BaseSession, requests: Sequence[Tensors]) -> list[Tensors]:
    """Runs the requests as one batch. Each gets views of its own rows."""
    ends = np.cumsum([len(next(iter(feeds.values()))) for feeds in requests]).tolist()
    merged = {name: np.concatenate([feeds[name] for feeds in requests]) for name in requests[0]}
    results = session.run(merged)
    for name, array in results.items():
        if array.shape[:1] != (ends[-1],):
            raise NotRowwiseError(f"output {name!r} does not have a row for each row of input")
    return [
        {name: array[start:end] for name, array in results.items()}
        for start, end in zip([0, *ends], ends, strict=False)
    ]


def plan_batching(session: BaseSession, mode: Batching, max_batch: int | None) -> BatchPlan:
    if mode == "off":
        return BatchPlan(range(0), "no batching")
    try:
        least, most = _row_range(session, max_batch)
        if mode == "auto":
            _check_independence(session, least, most)
    except NotRowwiseError as reason:
        return BatchPlan(range(0), f"no batching: {reason}")
    return BatchPlan(range(least, most + 1), f"batches of up to {most}")


def without_slow_merges(session: BaseSession, plan: BatchPlan) -> BatchPlan:
    """Leaves large requests unmerged, unless a full batch of them is faster on a warm session."""
    if not plan.sizes:
        return plan
    feeds = sample_request(session.inputs, plan.sizes[0])
    if not _is_large(feeds):
        return plan
    batch = [feeds] * (plan.max_rows // plan.sizes[0])
    apart = len(batch) * _best_seconds(lambda: session.run(feeds))
    if apart >= _WORTHWHILE_SPEEDUP * _best_seconds(lambda: run_merged(session, batch)):
        return plan
    summary = f"{plan.summary}, but not of requests of 1 MiB or more, which gain nothing by it"
    return replace(plan, summary=summary, merges_large=False)


def _is_large(feeds: Tensors) -> bool:
    return sum(array.nbytes for array in feeds.values()) >= _LARGE_BYTES


def _best_seconds(run: Callable[[], object]) -> float:
    return min(timeit.repeat(run, number=1, repeat=_TIMED_RUNS))


def _row_range(session: BaseSession, max_batch: int | None) -> tuple[int, int]:
    if not session.inputs:
        raise NotRowwiseError("the model has no input")
    for spec in session.inputs:
        if not spec.has_rank:
            raise NotRowwiseError(f"{spec.name!r} has no declared shape")
    for spec in (*session.inputs, *session.outputs):
        if dims(spec)[:1] != [-1]:
            raise NotRowwiseError(f"{spec.name!r} has no dynamic first axis")
    limits = [spec.max_shape[0] for spec in session.inputs if spec.max_shape]
    least = max([1, *(spec.min_shape[0] for spec in session.inputs if spec.min_shape)])
    most = min([*limits, max_batch] if max_batch else limits, default=_ROWS_WITHOUT_A_PROFILE)
    if most < 2 * least:
        raise NotRowwiseError(
            f"two requests do not fit in batches of {least} to {most} "
            "(--min-shapes, --max-shapes, --max-batch)"
        )
    return least, most


def _check_independence(session: BaseSession, least: int, most: int) -> None:
    try:
        samples = [sample_request(session.inputs, least, seed) for seed in range(_SAMPLES)]
        alone = [session.run(feeds) for feeds in samples]
        for count in sorted({2, most // least}):
            _check_batch(session, samples, alone, count)
        _check_neighbours(session, samples[0], samples[1])
    except (InputError, CudaError) as error:
        if isinstance(error, CudaError) and error.fatal:
            raise
        raise NotRowwiseError(f"a trial batch failed: {error}") from None


def _check_batch(
    session: BaseSession, samples: list[Tensors], alone: list[Tensors], count: int
) -> None:
    """Puts every sample in every place of a batch of ``count``."""
    shapes = {name: array.shape for name, array in alone[0].items()}

    def require_shapes(results: Tensors) -> None:
        for name, array in results.items():
            if array.shape != shapes[name]:
                raise NotRowwiseError(f"the shape of output {name!r} depends on the input's values")

    for results in alone:
        require_shapes(results)
    scales = {name: _Scale([results[name] for results in alone]) for name in shapes}
    first_seen: dict[int, Tensors] = {}
    for shift in range(_SAMPLES):
        order = [(place + shift) % _SAMPLES for place in range(count)]
        merged = run_merged(session, [samples[index] for index in order])
        for index, results in zip(order, merged, strict=True):
            require_shapes(results)
            for name, array in first_seen.setdefault(index, results).items():
                if scales[name].differs(results[name], array, _TOLERANCE_BETWEEN_PLACES).any():
                    raise NotRowwiseError(
                        f"a row of output {name!r} changes with its place or its neighbours"
                    )
    for name, scale in scales.items():
        wrong = [
            scale.differs(results[name], alone[index][name], _TOLERANCE_BETWEEN_SIZES)
            for index, results in first_seen.items()
        ]
        ties = scale.is_exact and not np.all(wrong, axis=0).any()
        allowed = _SHARE_OF_INTEGERS_THAT_MAY_DIFFER if ties else 0
        if any(mask.sum() > allowed * mask.size for mask in wrong):
            raise NotRowwiseError(f"output {name!r} differs between a batch and its rows")


class _Scale:
    """Judges each value of an output by the largest that this same value is in any sample."""

    def __init__(self, samples: list[Array]) -> None:
        self.is_exact = samples[0].dtype.kind in "biu"
        sizes = (np.nan_to_num(np.abs(array.astype(np.float64)), posinf=0) for array in samples)
        self._own = reduce(np.maximum, sizes)
        self._rounding = min(_ROUNDING_OF_LARGEST_VALUE * self._own.max(initial=0), _MOST_ROUNDING)

    def differs(self, first: Array, second: Array, tolerance: float) -> Array:
        unequal: Array = first != second
        if not self.is_exact:
            one, other = (array[unequal].astype(np.float64) for array in (first, second))
            allowed = tolerance * self._own[unequal] + self._rounding
            close = (np.abs(one - other) <= allowed) | (np.isnan(one) & np.isnan(other))
            unequal[unequal.copy()] = ~close
        return unequal


def _check_neighbours(session: BaseSession, witness: Tensors, other: Tensors) -> None:
    """A row must not change by one bit, whatever is beside it.

    The batch size stays the same, and so do the kernels. This finds what a tolerance hides:
    rows of noise have nearly the same mean and maximum, so sharing those changes little.
    """
    expected = run_merged(session, [witness, witness])
    unmoved = set(expected[0])
    for neighbour in _neighbours(other):
        for place in (0, 1):
            try:
                pair = run_merged(session, [neighbour, witness] if place else [witness, neighbour])
            except InputError:
                # A batch that fails while serving is run again request by request.
                continue
            for name, array in expected[place].items():
                if not _identical(pair[place][name], array):
                    raise NotRowwiseError(f"a row of output {name!r} changes with the other rows")
                if not _identical(pair[1 - place][name], expected[1 - place][name]):
                    unmoved.discard(name)
    if unmoved:
        raise NotRowwiseError(
            f"output {min(unmoved)!r} is the same for every trial input, which proves nothing "
            "(--batching on skips the trial)"
        )


def _neighbours(feeds: Tensors) -> Iterator[Tensors]:
    def extreme(array: Array, value: float) -> Array:
        if array.dtype == np.uint8:
            return np.full_like(array, 255)
        # Other integers are likely to be indices, so they stay small.
        if array.dtype.kind in "biu":
            return (array + 1).astype(array.dtype)
        return (np.abs(array.astype(np.float32)) * value).astype(array.dtype)

    yield feeds
    yield {name: np.zeros_like(array) for name, array in feeds.items()}
    for value in (300.0, -300.0, np.nan):
        yield {name: extreme(array, value) for name, array in feeds.items()}


def _identical(first: Array, second: Array) -> bool:
    if first.dtype.kind in "biu":
        return np.array_equal(first, second)
    return np.array_equal(first.astype(np.float64), second.astype(np.float64), equal_nan=True)
