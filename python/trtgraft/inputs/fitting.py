"""Fits pictures and unnamed arrays to an input's size, layout and type, and says how."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from onnx_patch.graph.protos import Dimension
from onnx_patch.target import PerChannel
from trtgraft.building.profile import fits, format_shape
from trtgraft.errors import InputError
from trtgraft.inputs.files import Sample
from trtgraft.runtime.specs import TensorSpec

Array = NDArray[Any]

_MODES: dict[Dimension, str] = {1: "L", 3: "RGB"}


@dataclass(frozen=True)
class Colours:
    """How pixels become a model's values. `mean` and `std` are in the model's channel order."""

    mean: PerChannel = None
    std: PerChannel = None
    bgr: bool = False

    @property
    def normalises(self) -> bool:
        return self.mean is not None or self.std is not None

    def apply(self, pixels: Array, spec: TensorSpec) -> tuple[Array, str]:
        """The values for HxWxC bytes, and what was done."""
        channels = pixels.shape[-1]
        order = "grey" if channels == 1 else "BGR" if self.bgr else "RGB"
        pixels = pixels[..., ::-1] if self.bgr else pixels
        if spec.dtype.kind in "biu":
            if self.normalises:
                raise InputError(
                    f"Input {spec.name!r} is {spec.dtype}: leave out --mean and --std."
                )
            return pixels, f"{order}, 0 to 255"
        mean = _per_channel("--mean", self.mean, 0, channels)
        std = _per_channel("--std", self.std, 1, channels)
        if (std <= 0).any():
            raise InputError("--std must be positive.")
        # Both conventions are common: 0.485 of a unit range, and 123.675 of a byte's.
        top = 255 if max(mean.max(), std.max()) > 1 else 1
        values = (pixels * np.float32(top / 255) - mean) / std
        then = "then --mean and --std" if self.normalises else "with no --mean or --std"
        return values, f"{order}, 0 to {top}, {then}"


def _per_channel(flag: str, given: PerChannel, default: float, channels: int) -> Array:
    values = np.ravel(np.asarray(default if given is None else given, np.float32))
    if values.size not in (1, channels) or not np.isfinite(values).all():
        raise InputError(
            f"{flag} takes one finite number for all {channels} channels, or for each."
        )
    return values


def could_take(spec: TensorSpec, sample: Sample) -> bool:
    """Whether the sample has a shape that may be meant for this input."""
    if isinstance(sample, np.ndarray) and _arranged(sample, spec) is not None:
        return True
    return _is_picture(sample) and bool(_channel_axes(spec))


class Fitter:
    """Fits samples to one input. `notes` gathers what it assumed."""

    def __init__(self, spec: TensorSpec, colours: Colours) -> None:
        self.notes: dict[str, None] = {}
        self.saw_pictures = False
        self._spec, self._colours = spec, colours
        self._first_size: tuple[int, int] | None = None

    def fit(self, samples: Sequence[tuple[str, Sample]]) -> list[tuple[str, Array]]:
        """Labelled values of the input. Single samples fill a batch, repeated if they are few."""
        whole, singles = [], []
        for label, sample in samples:
            array = self._typed(self._shaped(sample, label), label)
            is_single = self._spec.has_rank and array.ndim < len(self._spec.shape)
            if is_single:
                singles.append((label, array))
            else:
                whole.append((label, array))
        extent = _extents(self._spec)[0] if singles else 1
        size = max(extent, 1) if isinstance(extent, int) else 1
        if len(singles) % size:
            self._note(f"samples are repeated to fill its batch of {size}")
        for start in range(0, len(singles), size):
            batch = [singles[(start + index) % len(singles)][1] for index in range(size)]
            more = min(size, len(singles) - start) - 1
            label = singles[start][0] + (f" and {more} more" if more else "")
            if len({array.shape for array in batch}) > 1:
                raise InputError(f"{label} differ in shape, so they cannot share a batch.")
            whole.append((label, np.stack(batch)))
        return whole

    def _shaped(self, sample: Sample, label: str) -> Array:
        spec = self._spec
        if isinstance(sample, Image.Image):
            return self._picture(sample, label)
        is_pixels = _is_picture(sample) and bool(_channel_axes(spec))
        arranged = _arranged(sample, spec)
        if is_pixels and (arranged is None or spec.dtype != np.uint8):
            return self._picture(Image.fromarray(sample), label)
        if arranged is None:
            raise InputError(
                f"{label} has the shape {format_shape(sample.shape)}, which does not fit input "
                f"{spec.name!r} of {format_shape(spec.shape)}."
            )
        if arranged is not sample:
            self._note("the channels of arrays are moved to its layout")
        return arranged

    def _picture(self, picture: Image.Image, label: str) -> Array:
        spec, extents = self._spec, _extents(self._spec)
        axes = _channel_axes(spec)
        if len(axes) != 1:
            cause = "both its layouts fit one" if axes else "it has no axis of 1 or 3 channels"
            raise InputError(
                f"Cannot tell how {label} fits input {spec.name!r} of {format_shape(extents)}: "
                f"{cause}. Give open axes with --opt-shapes, or an array of the input's shape."
            )
        # Pillow would clip these to a byte.
        if picture.mode[0] in "IF":
            raise InputError(f"{label} has more than 8 bits to a pixel. Give it as an .npy file.")
        channels_last = axes == [-1]
        height, width = extents[-3:-1] if channels_last else extents[-2:]
        self._first_size = self._first_size or picture.size
        size = (
            width if isinstance(width, int) else self._first_size[0],
            height if isinstance(height, int) else self._first_size[1],
        )
        resized = picture.convert(_MODES[extents[axes[0]]]).resize(size, Image.Resampling.BILINEAR)
        values, colours = self._colours.apply(np.atleast_3d(np.asarray(resized)), spec)
        layout = "channels last" if channels_last else "channels first"
        self._note(f"pictures are resized to {size[1]}x{size[0]}, {layout}, {colours}")
        self.saw_pictures = True
        values = values if channels_last else np.moveaxis(values, -1, 0)
        return values if spec.dtype.kind in "biu" else values.astype(spec.dtype)

    def _typed(self, array: Array, label: str) -> Array:
        dtype = self._spec.dtype
        if array.dtype == dtype:
            return np.asarray(array, order="C")
        problem = (
            f"{label} holds {array.dtype} values that input {self._spec.name!r}, {dtype}, cannot."
        )
        if array.dtype.kind not in "biufV" or array.dtype.names:
            raise InputError(problem)
        with np.errstate(all="ignore"):
            converted = array.astype(dtype, order="C")
        if dtype.kind in "biu":
            kept = np.array_equal(converted, array)
        else:
            kept = np.array_equal(np.isfinite(converted), np.isfinite(array))
        if not kept:
            raise InputError(problem)
        self._note(f"{array.dtype} is converted to {dtype}")
        return converted

    def _note(self, text: str) -> None:
        self.notes[f"Input {self._spec.name!r}: {text}."] = None


def _extents(spec: TensorSpec) -> tuple[Dimension, ...]:
    return spec.shape if spec.opt_shape is None else spec.opt_shape


def _channel_axes(spec: TensorSpec) -> list[int]:
    """The axes, from the end, that could hold a picture's channels. Three beats one."""
    extents = _extents(spec)
    if len(extents) not in (3, 4):
        return []
    colour, grey = ([axis for axis in (-3, -1) if extents[axis] == count] for count in (3, 1))
    return colour or grey


def _is_picture(sample: Sample) -> bool:
    return isinstance(sample, Image.Image) or (
        sample.dtype == np.uint8 and sample.shape[2:] == (3,)
    )


def _arranged(array: Array, spec: TensorSpec) -> Array | None:
    """The array as the input, or as one sample of it, with its channels moved if need be."""
    if not spec.has_rank:
        return array
    layouts = [array]
    if array.ndim >= 3 and len(axes := _channel_axes(spec)) == 1:
        layouts.append(np.moveaxis(array, -1 if axes == [-3] else -3, axes[0]))
    shapes = (spec.shape, spec.shape[1:])
    return next((each for each in layouts if any(fits(each.shape, s) for s in shapes)), None)
