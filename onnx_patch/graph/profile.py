"""The sizes that a model's inputs will have, which are declared before anything is inferred."""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import TypeAlias

import onnx

from onnx_patch.errors import ModelError

Extents: TypeAlias = tuple[int, ...]
Profile: TypeAlias = Mapping[str, tuple[Extents, Extents, Extents]]
"""The smallest, usual and largest shape of each input."""

NAMELESS_AXES = ("", "?", "-1", "None", "unk")
"""What exporters write for an axis that they cannot name."""
_TIED = "trtgraft.tied_axis."


def declare_inputs(
    inputs: Iterable[onnx.ValueInfoProto], profile: Profile
) -> dict[str, onnx.ValueInfoProto]:
    """The inputs by name, in which an axis that the profile fixes is a number.

    TensorRT takes axes of one name to be equal, but exporters reuse names freely. So a name goes
    if the profile contradicts it, or one input has it twice. Axes that share their name and their
    range are marked as tied: the rewrites may take them as equal, and every run then checks it.
    """
    declared = _without_repeated_names(list(inputs))
    ranges: dict[str, set[Extents]] = {}
    axes = []
    for name, corners in profile.items():
        if name not in declared:
            raise ModelError(f"the profile names '{name}', which is not an input of the model")
        info = declared[name]
        for axis, extents in zip(
            _axes(info, len(corners[0])), zip(*corners, strict=True), strict=True
        ):
            ranges.setdefault(axis.dim_param, set()).add(extents)
            axes.append((name, axis, extents))
    for info in declared.values():
        if split := [name for name in tied_axes(info) if len(ranges.get(name, ())) > 1]:
            raise ModelError(
                f"the model was patched for inputs whose axes '{split[0]}' are equal, and the "
                "profile gives them different ranges: patch the original model for these shapes"
            )
    for name, axis, (low, _, high) in axes:
        if axis.HasField("dim_value") and axis.dim_value >= 0 and {low, high} != {axis.dim_value}:
            raise ModelError(f"the profile contradicts an extent of {axis.dim_value} in '{name}'")
        if low == high:
            axis.dim_value = low
        elif axis.dim_param in NAMELESS_AXES or len(ranges[axis.dim_param]) > 1:
            axis.ClearField("value")
    listed = [declared[name] for name in profile]
    counts = Counter(name for info in listed for name in _names(info))
    for info in listed:
        for name in _names(info):
            if counts[name] > 1 and name not in tied_axes(info):
                info.metadata_props.add(key=_TIED + name)
    return declared


def tied_axes(info: onnx.ValueInfoProto) -> list[str]:
    """The names of this input's axes that must equal their namesakes in other inputs."""
    return [e.key.removeprefix(_TIED) for e in info.metadata_props if e.key.startswith(_TIED)]


def told_apart(declared: Mapping[str, onnx.ValueInfoProto]) -> dict[str, onnx.ValueInfoProto]:
    """Copies for inference, in which axes have one name only if they are tied."""
    copies = copy.deepcopy(dict(declared))
    taken = {name for info in copies.values() for name in tied_axes(info)}
    for info in copies.values():
        for axis in info.type.tensor_type.shape.dim:
            if axis.dim_param in taken and axis.dim_param not in tied_axes(info):
                axis.ClearField("value")
        taken.update(_names(info))
    return copies


def _names(info: onnx.ValueInfoProto) -> list[str]:
    names = (axis.dim_param for axis in info.type.tensor_type.shape.dim)
    return [name for name in names if name not in NAMELESS_AXES]


def _without_repeated_names(inputs: list[onnx.ValueInfoProto]) -> dict[str, onnx.ValueInfoProto]:
    counts = [Counter(axis.dim_param for axis in i.type.tensor_type.shape.dim) for i in inputs]
    repeated = {name for count in counts for name in count if name and count[name] > 1}
    declared = {info.name: copy.deepcopy(info) for info in inputs}
    for axis in (axis for info in declared.values() for axis in info.type.tensor_type.shape.dim):
        if axis.dim_param in repeated:
            axis.ClearField("value")
    return declared


def _axes(info: onnx.ValueInfoProto, rank: int) -> list[onnx.TensorShapeProto.Dimension]:
    """TensorRT would read an input with no declared shape as a scalar."""
    shape = info.type.tensor_type.shape
    if not info.type.tensor_type.HasField("shape"):
        shape.SetInParent()
        shape.dim.extend([onnx.TensorShapeProto.Dimension()] * rank)
    if len(shape.dim) != rank:
        raise ModelError(f"the profile gives {rank} axes for the {len(shape.dim)} of '{info.name}'")
    return list(shape.dim)
