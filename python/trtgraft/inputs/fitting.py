"""Fits pictures and unnamed arrays to an input's size, layout and type, and says how."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from onnx_patch.colours import levels
from onnx_patch.errors import ModelError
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
        try:
            table, told = levels(spec.name, spec.dtype, channels, self.mean, self.std)
        except ModelError as error:
            raise InputError(f"{error}.") from None
        values = pixels if spec.dtype.kind in "biu" else table[np.arange(channels), pixels]
        return values, f"{order}, {told}"


def could_take(spec: TensorSpec, sample: Sample) -> bool:
    """Whether the sample has a shape that may be meant for this input."""
    if isinstance(sample, np.ndarray) and _arranged(sample, spec) is not None:
        return True
    return _pictures_in(sample, spec) is not None and bool(spec.frame or channel_axes(spec))


def is_mask(spec: TensorSpec) -> bool:
    return "mask" in spec.name.lower()


def frame_of(picture: Image.Image, spec: TensorSpec) -> Array:
    """The picture at its own size, as a camera of the input's format would give it."""
    assert spec.frame is not None
    order = spec.frame.order
    pixels = np.atleast_3d(np.asarray(picture.convert("L" if order == "gray" else "RGB")))
    if order != "nv12":
        return np.ascontiguousarray(pixels[..., ::-1] if order == "bgr" else pixels)
    height, width, _ = pixels.shape
    if height % 2 or width % 2:
        raise InputError(f"Input {spec.name!r} is NV12, which cannot hold {width}x{height} pixels.")
    red, blue = (0.2126, 0.0722) if spec.frame.matrix == "bt709" else (0.299, 0.114)
    luma = pixels @ np.array([red, 1 - red - blue, blue])
    chroma = (pixels[..., 2::-2] - luma[..., None]) / np.array([2 - 2 * blue, 2 - 2 * red])
    chroma = chroma.reshape(height // 2, 2, width // 2, 2, 2).mean((1, 3)).reshape(-1, width)
    if spec.frame.range != "full":
        luma, chroma = 16 + luma * (219 / 255), chroma * (224 / 255)
    return np.asarray(np.rint(np.concatenate([luma, chroma + 128])).clip(0, 255), np.uint8)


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
        usual = _sizes(self._spec)[0] if singles else 1
        size = max(usual, 1) if isinstance(usual, int) else 1
        if self._spec.frame and len({array.shape for _, array in singles}) > 1:
            # Frames keep their sizes, so each fills a batch by itself.
            return whole + [(label, np.stack([array] * size)) for label, array in singles]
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
        arranged = _arranged(sample, spec)
        is_raw = spec.frame or (arranged is not None and spec.dtype == np.uint8)
        if channel_axes(spec) and not is_raw and (pictures := _pictures_in(sample, spec)):
            fitted = [self._picture(picture, label) for picture in pictures]
            return fitted[0] if len(fitted) == 1 else np.stack(fitted)
        if arranged is None:
            raise InputError(
                f"{label} has the shape {format_shape(sample.shape)}, which does not fit input "
                f"{spec.name!r} of {format_shape(spec.shape)}."
            )
        if arranged is not sample:
            self._note("the channels of arrays are moved to its layout")
        return arranged

    def _picture(self, picture: Image.Image, label: str) -> Array:
        spec, sizes = self._spec, _sizes(self._spec)
        self.saw_pictures = True
        if spec.frame:
            return frame_of(picture, spec)
        axes = channel_axes(spec)
        if len(axes) != 1:
            cause = "both its layouts fit one" if axes else "it has no axis of 1 or 3 channels"
            raise InputError(
                f"Cannot tell how {label} fits input {spec.name!r} of {format_shape(sizes)}: "
                f"{cause}. Give open axes with --opt-shapes, or an array of the input's shape."
            )
        channels_last = axes == [-1]
        height, width = sizes[-3:-1] if channels_last else sizes[-2:]
        self._first_size = self._first_size or picture.size
        size = (
            width if isinstance(width, int) else self._first_size[0],
            height if isinstance(height, int) else self._first_size[1],
        )
        resized = picture.convert(_MODES[sizes[axes[0]]]).resize(size, Image.Resampling.BILINEAR)
        values, colours = self._colours.apply(np.atleast_3d(np.asarray(resized)), spec)
        layout = "channels last" if channels_last else "channels first"
        self._note(f"pictures are resized to {size[1]}x{size[0]}, {layout}, {colours}")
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


def _sizes(spec: TensorSpec) -> tuple[Dimension, ...]:
    return spec.shape if spec.opt_shape is None else spec.opt_shape


def channel_axes(spec: TensorSpec) -> list[int]:
    """The axes, from the end, that could hold a picture's channels. Three beats one."""
    sizes = _sizes(spec)
    if len(sizes) not in (3, 4):
        return []
    colour, grey = ([axis for axis in (-3, -1) if sizes[axis] == count] for count in (3, 1))
    return colour or grey


def _pictures_in(sample: Sample, spec: TensorSpec) -> list[Image.Image] | None:
    """Bytes are pictures if they have an axis of three channels, or of one for a grey input."""
    if isinstance(sample, Image.Image):
        return [sample]
    if sample.dtype != np.uint8 or sample.ndim not in (3, 4) or not sample.size:
        return None
    is_grey = any(_sizes(spec)[axis] == 1 for axis in channel_axes(spec)) and not is_mask(spec)
    for count, axis in itertools.product((3, 1) if is_grey else (3,), (-1, -3)):
        if sample.shape[axis] == count:
            batch = np.moveaxis(sample, axis, -1)
            batch = batch.reshape(-1, *batch.shape[-3:])
            return [Image.fromarray(each if count == 3 else each[..., 0]) for each in batch]
    return None


def _arranged(array: Array, spec: TensorSpec) -> Array | None:
    """The array as the input, or as one sample of it, with its channels moved if need be."""
    if not spec.has_rank:
        return array
    layouts = [array]
    if array.ndim >= 3 and len(axes := channel_axes(spec)) == 1:
        layouts.append(np.moveaxis(array, -1 if axes == [-3] else -3, axes[0]))
    shapes = (spec.shape, spec.shape[1:])
    return next((each for each in layouts if any(fits(each.shape, s) for s in shapes)), None)
