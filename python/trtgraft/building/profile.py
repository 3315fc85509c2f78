"""Shape flags, and the optimisation profile that they and the model imply."""

from __future__ import annotations

import operator
import re
from collections.abc import Collection, Mapping

import onnx

from onnx_patch.graph.protos import Dimension, declared_shape, fed_inputs, matching
from trtgraft.building.job import job_of_model
from trtgraft.building.options import BuildOptions, Shapes
from trtgraft.errors import InputError

Shape = tuple[int, ...]
Profile = dict[str, tuple[Shape, Shape, Shape]]

LARGEST_EXTENT = 2**31 - 1
_EXTENTS = r"\d+(?:\s*[xX,]\s*\d+)*"
# A bare name ends at the first colon that a whole shape and a separator follow.
_ENTRY = re.compile(
    rf"""(?: '(?P<single>[^']+)' | "(?P<double>[^"]+)" | (?P<bare>[^\s,;'"][^,;]*?) ) :\s*
    (?: [\[(]\s* (?P<listed>{_EXTENTS})? [\s,]*[\])] | (?P<plain>{_EXTENTS}) | scalar )
    (?: [\s,;]+ | $ )""",
    re.VERBOSE,
)


def parse_shapes(text: str) -> dict[str, Shape]:
    """Read shapes as trtexec ("a:1x3,'b:0':2") or Polygraphy ("a:[1,3] b:0:[2]") spells them."""
    shapes: dict[str, Shape] = {}
    rest = text.strip()
    while rest:
        entry = _ENTRY.match(rest)
        if entry is None:
            raise InputError(f"Cannot read the shape {rest!r}. Write it like image:1x3x224x224.")
        name = entry["single"] or entry["double"] or entry["bare"]
        if name in shapes:
            raise InputError(f"The shape of {name!r} is given twice in {text!r}.")
        shapes[name] = tuple(map(int, re.findall(r"\d+", entry["listed"] or entry["plain"] or "")))
        rest = rest[entry.end() :]
    return shapes


def format_shape(shape: tuple[Dimension, ...]) -> str:
    return "x".join("?" if extent is None else str(extent) for extent in shape) or "scalar"


def format_shapes(shapes: Mapping[str, Shape]) -> str:
    """Shapes as the shape flags spell them."""
    return ",".join(f"{name}:{format_shape(shape)}" for name, shape in shapes.items())


def resolve_profile(model: onnx.ModelProto, options: BuildOptions) -> Profile:
    """The smallest, usual and largest shape of every input.

    A missing usual shape is the largest, else the smallest; a missing bound is the usual shape.
    An input with no shape given takes named axes from the others, and a batch of 1.
    """
    for value in fed_inputs(model.graph):
        if value.type.WhichOneof("value") not in ("tensor_type", None):
            raise InputError(f"Input {value.name!r} is not a tensor, and an engine takes no other.")
    declared = {value.name: declared_shape(value) for value in fed_inputs(model.graph)}
    values = resolve_values(model, options)
    corners = [
        _complete({name: shape for name, shape in given.items() if name not in values}, declared)
        for given in _corners(model, options)
    ]
    return {name: _ordered(name, corners) for name in declared}


def resolve_values(model: onnx.ModelProto, options: BuildOptions) -> Profile:
    """The range of each integer input that holds a shape. As in trtexec, its "shape" gives it."""
    inputs = fed_inputs(model.graph)
    corners = _corners(model, options)
    return {
        value.name: _ordered(value.name, corners)
        for value in inputs
        if value.name in corners[1] and holds_integers(value, len(corners[1][value.name]))
    }


def holds_integers(value: onnx.ValueInfoProto, count: int) -> bool:
    """Whether an input is declared as a list of `count` integers, as a shape is."""
    types = (onnx.TensorProto.INT32, onnx.TensorProto.INT64)
    return value.type.tensor_type.elem_type in types and declared_shape(value) == (count,)


def _corners(model: onnx.ModelProto, options: BuildOptions) -> list[dict[str, Shape]]:
    declared = [value.name for value in fed_inputs(model.graph)]
    low, usual, high = (
        _given(label, getattr(options, label), declared)
        for label in ("min_shapes", "opt_shapes", "max_shapes")
    )
    usual = low | high | usual
    # A file that was written with --frame keeps its frames' shapes.
    job = job_of_model(model)
    for name in job.frames.keys() & declared - usual.keys():
        stored = job.settings["frames"][name].get("shapes")
        stored = stored if isinstance(stored, list) else []
        for corner, shape in zip((low, usual, high), stored, strict=False):
            corner |= _given("The stored shape", {name: shape}, declared)
    return [usual | low, usual, usual | high]


def _ordered(name: str, corners: list[dict[str, Shape]]) -> tuple[Shape, Shape, Shape]:
    low, usual, high = (corner[name] for corner in corners)
    if not len(low) == len(usual) == len(high) or not all(
        a <= b <= c for a, b, c in zip(low, usual, high, strict=True)
    ):
        raise InputError(
            f"The shapes of {name!r} must have one rank and min <= opt <= max on every axis, "
            f"but are {', '.join(map(format_shape, (low, usual, high)))}."
        )
    return low, usual, high


def _given(label: str, shapes: Shapes | str | None, declared: Collection[str]) -> dict[str, Shape]:
    entries = parse_shapes(shapes) if isinstance(shapes, str) else shapes or {}
    if not isinstance(entries, Mapping):
        raise InputError(f"{label} maps input names to shapes, and {shapes!r} does not.")
    given: dict[str, Shape] = {}
    for pattern, extents in entries.items():
        try:
            shape = tuple(map(operator.index, extents))
        except TypeError:
            raise InputError(f"{label} of {pattern!r} must be integers, not {extents!r}.") from None
        if not all(0 <= extent <= LARGEST_EXTENT for extent in shape):
            raise InputError(f"{label} of {pattern!r} has an impossible extent: {shape}.")
        if pattern in declared:
            given[pattern] = shape
            continue
        matches = matching(str(pattern), declared)
        if not matches:
            names = ", ".join(map(repr, declared))
            raise InputError(f"{label} names {pattern!r}, but the model's inputs are: {names}.")
        given = dict.fromkeys(matches, shape) | given
    return given


def fits(shape: Shape, declared: tuple[Dimension, ...]) -> bool:
    return len(shape) == len(declared) and all(
        extent == wanted or not isinstance(wanted, int)
        for extent, wanted in zip(shape, declared, strict=True)
    )


def _complete(
    given: dict[str, Shape], declared: Mapping[str, tuple[Dimension, ...] | None]
) -> dict[str, Shape]:
    named: dict[Dimension, int] = {}
    for name, shape in given.items():
        if (wanted := declared[name]) is not None and not fits(shape, wanted):
            raise InputError(
                f"Input {name!r} is given the shape {format_shape(shape)}, "
                f"but the model declares {format_shape(wanted)}."
            )
        for axis, extent in zip(wanted or (), shape, strict=False):
            if isinstance(axis, str):
                named.setdefault(axis, extent)
    shapes = dict(given)
    for name, axes in declared.items():
        if name in given:
            continue
        extents = [axis if isinstance(axis, int) else named.get(axis) for axis in axes or ()]
        if axes is None or None in extents[1:]:
            described = "no declared shape" if axes is None else f"the shape {format_shape(axes)}"
            guess = tuple(e or (256 if axis else 1) for axis, e in enumerate(extents))
            example = format_shape(guess or (1, 3, 256))
            raise InputError(
                f"Input {name!r} has {described}, so its size must be given: for example "
                f"--opt-shapes {name}:{example}, with --min-shapes and --max-shapes for a range."
            )
        shapes[name] = tuple(1 if extent is None else extent for extent in extents)
    return shapes
