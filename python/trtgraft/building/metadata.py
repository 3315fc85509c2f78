"""What a plan cannot hold by itself, kept in the engine's name: options and ONNX's I/O types."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx

from onnx_patch.graph.protos import Dimension, declared_dtype, declared_shape, fed_inputs
from onnx_patch.tensorrt.rewrites.passed_inputs import name_in_model
from trtgraft.building.frame_rows import LinearFit, linear_fits
from trtgraft.building.job import job_of_model
from trtgraft.building.options import BuildOptions, Shapes

_PREFIX = "trtgraft "
_LONGEST_NAME = 4000
_RECORDED_OPTIONS = ("plugins", "precision", "tf32", "fuse", "legacy_half_pixel")
_SHAPE_OPTIONS = ("min_shapes", "opt_shapes", "max_shapes")
_RECORDED_LISTS = ("keep", "fp32", "barriers")
# TensorRT narrows these at an engine's edge: int64 on 8.6, float64 everywhere.
_NARROWED = ("int64", "float64")


@dataclass(frozen=True)
class EngineMetadata:
    """Empty for an engine that another tool built."""

    options: dict[str, Any] | None = None
    dtypes: dict[str, np.dtype[Any]] = field(default_factory=dict)
    shapes: dict[str, tuple[Dimension, ...]] = field(default_factory=dict)
    order: dict[str, list[int]] = field(default_factory=dict)
    """For "inputs" and for "outputs", each one's place in the model, with the names sorted."""
    job: dict[str, Any] = field(default_factory=dict)
    """But for the class names, which are too long. An engine with no plugin has no other copy."""
    fits: dict[str, LinearFit] = field(default_factory=dict)

    def in_model_order(self, side: str, names: list[str]) -> list[str]:
        """TensorRT lists outputs in the order in which it computes them."""
        places = self.order.get(side, ())
        if len(places) != len(names):
            return names
        listed = sorted(names, key=name_in_model)
        return [name for _, name in sorted(zip(places, listed, strict=True))]


def recorded_options(options: BuildOptions) -> dict[str, Any]:
    recorded = {name: getattr(options, name) for name in _RECORDED_OPTIONS}
    ends = ["outputs", "nms", *(("frame", "mean", "std", "bgr") if options.frame else ())]
    given = {name: np.asarray(getattr(options, name)).tolist() for name in ends}
    recorded |= {name: value for name, value in given.items() if value not in (None, [])}
    if options.precision == "int8":
        recorded |= {"max_loss": options.max_loss, "judge": dict(options.judge)}
    if options.frame:
        # The engine's own profile is the frame's, and no longer shows the network's.
        recorded |= {name: _plain(getattr(options, name)) for name in _SHAPE_OPTIONS}
    return recorded | {name: sorted(getattr(options, name)) for name in _RECORDED_LISTS}


def _plain(shapes: Shapes | str | None) -> object:
    if isinstance(shapes, Mapping):
        return {name: list(map(int, shape)) for name, shape in shapes.items()}
    return shapes


def write_metadata(model: onnx.ModelProto, options: BuildOptions) -> str:
    sides = {"inputs": fed_inputs(model.graph), "outputs": list(model.graph.output)}
    values = [*sides["inputs"], *sides["outputs"]]
    dtypes = {value.name: str(declared_dtype(value)) for value in values}
    shapes = {value.name: declared_shape(value) or () for value in values}
    parts: dict[str, dict[str, Any]] = {
        "dtypes": {name: dtype for name, dtype in dtypes.items() if dtype in _NARROWED},
        "job": {
            key: value for key, value in job_of_model(model).settings.items() if key != "names"
        },
        "options": recorded_options(options),
        "order": {
            side: _places([name_in_model(value.name) for value in each])
            for side, each in sides.items()
        },
        "shapes": {n: s for n, s in shapes.items() if any(isinstance(a, str) for a in s)},
        "fits": linear_fits(model),
    }
    # When it does not fit, the least needed parts go first.
    for name in reversed(_RECORDED_LISTS):
        if len(_spelt(parts)) > _LONGEST_NAME:
            del parts["options"][name]
    while len(_spelt(parts)) > _LONGEST_NAME:
        parts.popitem()
    return _spelt(parts)


def _places(names: list[str]) -> list[int]:
    return sorted(range(len(names)), key=names.__getitem__)


def _spelt(parts: dict[str, Any]) -> str:
    return _PREFIX + json.dumps(parts, separators=(",", ":"))


def read_metadata(name: str) -> EngineMetadata:
    if not name.startswith(_PREFIX):
        return EngineMetadata()
    try:
        parts = json.loads(name.removeprefix(_PREFIX))
        return EngineMetadata(
            parts.get("options"),
            {n: np.dtype(t) for n, t in parts.get("dtypes", {}).items() if t in _NARROWED},
            {n: tuple(shape) for n, shape in parts.get("shapes", {}).items()},
            {side: list(map(int, places)) for side, places in parts.get("order", {}).items()},
            dict(parts.get("job", {})),
            {name: LinearFit(*fit) for name, fit in parts.get("fits", {}).items()},
        )
    except (ValueError, AttributeError, TypeError):
        return EngineMetadata()
