"""The inputs that a comparison runs on."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import onnx
from numpy.typing import NDArray

from trtgraft.building import BuildOptions
from trtgraft.building.graphs import fed_inputs
from trtgraft.building.profile import Shape
from trtgraft.runtime.specs import TensorSpec, in_order, random_inputs, spec_of

Feeds = Mapping[str, NDArray[Any]]


def shapes_of(feeds: Feeds) -> dict[str, Shape]:
    return {name: array.shape for name, array in feeds.items()}


def sized_for(model: onnx.ModelProto, options: BuildOptions, feeds: Feeds | None) -> BuildOptions:
    """Checks `feeds` before a long build, and makes their shapes the profile if there is none."""
    if feeds is None:
        return options
    specs = [spec_of(value) for value in fed_inputs(model.graph)]
    for spec, array in zip(specs, in_order(feeds, specs), strict=True):
        spec.check(array.dtype, array.shape)
    return options if options.has_shapes else replace(options, opt_shapes=shapes_of(feeds))


def make_cases(specs: Sequence[TensorSpec], feeds: Feeds | None) -> dict[str, Feeds]:
    """The given inputs, or noise at the usual, smallest and largest shapes where these differ."""
    if feeds is not None:
        return {"given inputs": feeds}
    corners = {
        "usual shapes": {spec.name: spec.opt_shape for spec in specs if spec.opt_shape},
        "smallest shapes": {spec.name: spec.min_shape for spec in specs if spec.min_shape},
        "largest shapes": {spec.name: spec.max_shape for spec in specs if spec.max_shape},
    }
    cases: dict[str, Feeds] = {}
    for name, shapes in corners.items():
        if all(shapes != corners[earlier] for earlier in cases):
            cases[name] = random_inputs(specs, shapes, seed=len(cases))
    return cases
