"""Seeded inputs for a model that is given none: pictures, masks and noise."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from trtgraft.building.profile import Shape
from trtgraft.inputs.fitting import Colours, channel_axes, frame_of, is_mask
from trtgraft.runtime.specs import TensorSpec, random_inputs

Feeds = Mapping[str, NDArray[Any]]

# With a shorter side, a tensor of three channels is more likely points or features.
_SMALLEST_PICTURE = 16
_SHAPES_IN_A_SCENE = 400
# In levels of 255. Without it, a result that is shifted by a pixel would be nearly right.
_GRAIN = 10
# Pixels by which each further picture sees the scene moved, as the second of a stereo pair does.
_PARALLAX = 3


def shapes_of(feeds: Feeds) -> dict[str, Shape]:
    return {name: array.shape for name, array in feeds.items()}


def make_up(
    specs: Sequence[TensorSpec],
    shapes: Mapping[str, Shape],
    held: Mapping[str, Shape],
    colours: Colours,
    seed: int = 0,
) -> Feeds:
    """`held` are the values of the inputs that hold shapes. Unit noise overflows real networks."""
    feeds = random_inputs(specs, {name: shape for name, shape in shapes.items() if shape}, seed)
    pictures = [spec for spec in specs if looks_like_picture(spec)]
    for view, spec in enumerate(pictures):
        feeds[spec.name] = _pictures(spec, feeds[spec.name].shape, colours, seed, view)
    sizes = {feeds[spec.name].shape[-2:] for spec in pictures}
    for spec in specs:
        covers_picture = spec.dtype.kind in "biu" and feeds[spec.name].shape[-2:] in sizes
        if spec.name in held:
            feeds[spec.name] = np.array(held[spec.name], spec.dtype)
        elif spec not in pictures and (is_mask(spec) or covers_picture):
            feeds[spec.name] = np.ones_like(feeds[spec.name])
    return feeds


def looks_like_picture(spec: TensorSpec) -> bool:
    if spec.frame or is_mask(spec) or len(axes := channel_axes(spec)) != 1:
        return bool(spec.frame)
    shape = spec.opt_shape or tuple(size if isinstance(size, int) else 1 for size in spec.shape)
    # One channel of three axes is more likely a batch of one.
    if len(shape) == 3 and shape[axes[0]] == 1:
        return False
    sides = shape[-3:-1] if axes == [-1] else shape[-2:]
    return (spec.dtype.kind in "fV" or spec.dtype == np.uint8) and min(sides) >= _SMALLEST_PICTURE


def _pictures(
    spec: TensorSpec, shape: Shape, colours: Colours, seed: int, view: int
) -> NDArray[Any]:
    if 0 in shape:
        return np.empty(shape, spec.dtype)
    if spec.frame:
        height = shape[1] * 2 // 3 if spec.frame.order == "nv12" else shape[1]
        scenes = (_scene(shape[2], height, (seed, n), view) for n in range(shape[0]))
        return np.stack([frame_of(scene, spec) for scene in scenes])
    (axis,) = channel_axes(spec)
    height, width = shape[-3:-1] if axis == -1 else shape[-2:]
    batch = []
    for index in range(shape[0] if len(shape) == 4 else 1):
        scene = _scene(width, height, (seed, index), view)
        pixels = np.atleast_3d(np.asarray(scene.convert("L") if shape[axis] == 1 else scene))
        batch.append(np.moveaxis(colours.apply(pixels, spec)[0], -1, axis))
    return np.stack(batch).astype(spec.dtype).reshape(shape)


def _scene(width: int, height: int, seed: tuple[int, int], view: int) -> Image.Image:
    """Shapes that hide each other, many small and few large, which has a photograph's spectrum."""
    generator, side = np.random.default_rng(seed), max(width, height)
    picture = Image.new("RGB", (width, height), "gray")
    canvas = ImageDraw.Draw(picture)
    for index in range(_SHAPES_IN_A_SCENE):
        centre = generator.uniform(0, 1, 2) * (width, height) - (_PARALLAX * view, 0)
        reach = side / 2 / np.sqrt(index + 1) * generator.uniform(0.3, 1, 2)
        colour = (generator.uniform(20, 235) + generator.normal(0, 30, 3)).clip(0, 255)
        draw = canvas.ellipse if index % 2 else canvas.rectangle
        draw([*(centre - reach), *(centre + reach)], tuple(map(int, colour)))
    grain = np.random.default_rng((*seed, view)).standard_normal((height, width, 3), np.float32)
    return Image.fromarray((np.asarray(picture) + _GRAIN * grain).clip(0, 255).astype(np.uint8))
