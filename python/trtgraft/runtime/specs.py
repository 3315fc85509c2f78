"""What a model takes and returns, and the checks that follow from it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from onnx_patch.graph.profile import Profile
from onnx_patch.graph.protos import Dimension, declared_dtype, declared_shape, fed_inputs
from trtgraft.building.job import FrameFormat, Job, job_of_model
from trtgraft.building.profile import Shape, fits, format_shape
from trtgraft.errors import InputError

COUNTS, MASKS = "num_dets", "det_masks"


@dataclass(frozen=True)
class TensorSpec:
    """An input or output. Each axis of `shape` is a number, a name, or None when unknown.

    The three bounds are the engine's profile, and None where there is none. `has_rank` is false
    for a tensor whose model declares no shape at all; its `shape` is then empty.
    """

    name: str
    dtype: np.dtype[Any]
    shape: tuple[Dimension, ...]
    min_shape: Shape | None = None
    opt_shape: Shape | None = None
    max_shape: Shape | None = None
    has_rank: bool = True
    frame: FrameFormat | None = None
    """Set for an input that takes a camera's frame."""

    def check(self, dtype: np.dtype[Any], shape: Shape) -> None:
        """Raise InputError unless an array of this type and shape can be fed here."""
        if dtype != self.dtype:
            raise InputError(f"Input {self.name!r} must be {self.dtype}, not {dtype}.")
        if self.frame and (problem := self._misfit(self.frame.order, shape)):
            raise InputError(f"Input {self.name!r} {problem}.")
        if self.has_rank and not fits(shape, self.shape):
            raise InputError(
                f"Input {self.name!r} must have the shape {format_shape(self.shape)}, "
                f"not {format_shape(shape)}."
            )
        low, high = self.min_shape, self.max_shape
        if low is None or high is None:
            return
        if not all(a <= b <= c for a, b, c in zip(low, shape, high, strict=True)):
            raise InputError(
                f"Input {self.name!r} has the shape {format_shape(shape)}, outside the profile "
                f"{format_shape(low)} to {format_shape(high)}. Build with a wider one."
            )

    def _misfit(self, order: str, shape: Shape) -> str | None:
        if order == "nv12":
            if len(shape) != 3 or shape[1] % 3 or shape[2] % 2:
                return (
                    f"takes NV12 as [N, H * 3 / 2, W] with H and W even, not {format_shape(shape)}"
                )
        elif len(shape) != 4 or shape[3] != self.shape[3]:
            return f"takes {order} frames as [N, H, W, {self.shape[3]}], not {format_shape(shape)}"
        self.check_frame_size(shape[2], shape[1] * 2 // 3 if order == "nv12" else shape[1])
        return None

    def check_frame_size(self, width: int, height: int) -> None:
        if self.frame and self.max_shape and max(width, height) > self.max_shape[2]:
            raise InputError(
                f"Input {self.name!r} takes frames whose longer side is at most "
                f"{self.max_shape[2]}, not {width}x{height}. Build with a larger --frame."
            )


def input_specs(model: onnx.ModelProto, profile: Profile) -> tuple[TensorSpec, ...]:
    frames = job_of_model(model).frames
    return tuple(
        replace(spec_of(value, profile.get(value.name)), frame=frames.get(value.name))
        for value in fed_inputs(model.graph)
    )


def spec_of(
    value: onnx.ValueInfoProto, bounds: tuple[Shape, Shape, Shape] | None = None
) -> TensorSpec:
    dtype, shape = declared_dtype(value), declared_shape(value)
    if dtype is None:
        raise InputError(f"The model's {value.name!r} is not a tensor of a declared type.")
    if shape is None and bounds is not None:
        shape = (None,) * len(bounds[0])
    if shape is None:
        return TensorSpec(value.name, dtype, (), has_rank=False)
    fixed = tuple(axis for axis in shape if isinstance(axis, int))
    if bounds is None and fixed == shape:
        bounds = fixed, fixed, fixed
    return TensorSpec(value.name, dtype, shape, *(bounds or (None, None, None)))


def with_masks_cut(
    outputs: Iterable[TensorSpec], job: Job
) -> tuple[tuple[TensorSpec, ...], tuple[int, int] | None]:
    """The outputs as a run returns them, and the places of the counts and masks, if any.

    300 masks of a 1080p frame take 78 MB, so only those of the detections found are returned.
    """
    specs = list(outputs)
    names = [spec.name for spec in specs]
    if not (job.frames and COUNTS in names and MASKS in names):
        return tuple(specs), None
    batch, _, *rest = (masks := specs[index := names.index(MASKS)]).shape
    specs[index] = TensorSpec(MASKS, masks.dtype, (batch, None, *rest))
    return tuple(specs), (names.index(COUNTS), index)


def in_order(feeds: Mapping[str, Any], specs: Sequence[TensorSpec]) -> list[Any]:
    """The feeds in the order of `specs`, with none missing and none unknown."""
    if not isinstance(feeds, Mapping):
        raise InputError(f"Feeds map input names to arrays; a {type(feeds).__name__} does not.")
    values = [feeds[spec.name] for spec in specs if spec.name in feeds]
    if len(values) == len(specs) == len(feeds):
        return values
    names = [spec.name for spec in specs]
    problems = [f"{name!r} is not an input" for name in feeds if name not in names]
    problems += [f"input {name!r} is missing" for name in names if name not in feeds]
    raise InputError(f"The model takes {', '.join(map(repr, names))}: {'; '.join(problems)}.")


def host_array(value: Any, spec: TensorSpec) -> NDArray[Any]:
    """Python numbers and lists have no type of their own, so they take the input's."""
    try:
        array = np.asarray(value)
        if type(value) in (list, tuple, int, float, bool) and array.dtype != spec.dtype:
            converted = array.astype(spec.dtype)
            if spec.dtype.kind in "fV" or np.array_equal(converted, array):
                return converted
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"Input {spec.name!r} is not an array: {error}") from error
    return array


def random_inputs(
    specs: Iterable[TensorSpec], shapes: Mapping[str, Sequence[int]] | None = None, seed: int = 0
) -> dict[str, NDArray[Any]]:
    """Seeded feeds: unit normal floats, and zeros and ones for integers, which may be indices.

    Bytes in the shape of an image take every value, or it would be black.
    An input missing from `shapes` takes its usual shape, or its declared one with a batch of 1.
    """
    specs, shapes = list(specs), shapes or {}
    if unknown := set(shapes) - {spec.name for spec in specs}:
        names = ", ".join(repr(spec.name) for spec in specs)
        raise InputError(f"{min(unknown)!r} is not an input. The model takes {names}.")
    generator = np.random.default_rng(seed)
    feeds = {}
    for spec in specs:
        shape = tuple(shapes[spec.name]) if spec.name in shapes else _usual_shape(spec)
        values: NDArray[Any]
        if spec.dtype in (np.uint8, np.int8) and (len(shape) > 3 or shape[2:] == (3,)):
            values = generator.integers(0, 256, shape, np.uint8)
        elif spec.dtype.kind in "iub":
            values = generator.integers(0, 2, shape, np.uint8)
        else:
            values = generator.standard_normal(shape, np.float32)
        feeds[spec.name] = values.astype(spec.dtype, copy=False)
    return feeds


def _usual_shape(spec: TensorSpec) -> Shape:
    if spec.opt_shape is not None:
        return spec.opt_shape
    if not spec.has_rank or not all(isinstance(axis, int) for axis in spec.shape[1:]):
        described = f"the shape {format_shape(spec.shape)}" if spec.has_rank else "no shape"
        raise InputError(f"Input {spec.name!r} has {described}: give its size with --opt-shapes.")
    return tuple(axis if isinstance(axis, int) else 1 for axis in spec.shape)
