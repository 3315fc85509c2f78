"""Runs the pipeline of rewrites for the installed TensorRT, or for the CPU path."""

from __future__ import annotations

import os
from collections.abc import Collection
from dataclasses import replace

import onnx

import onnx_patch
from onnx_patch import PatchResult, Report, pipeline
from onnx_patch.errors import OptionError
from onnx_patch.graph.profile import Profile
from onnx_patch.pipeline import Stage
from onnx_patch.target import Target
from trtgraft import cuda
from trtgraft.building.options import BuildOptions
from trtgraft.building.profile import resolve_profile
from trtgraft.errors import InputError, MissingError
from trtgraft.tensorrt import TensorRT

ModelSource = onnx.ModelProto | str | os.PathLike[str]


def as_model(source: ModelSource) -> onnx.ModelProto:
    if isinstance(source, onnx.ModelProto):
        return source
    if isinstance(source, str | os.PathLike):
        return onnx_patch.load(source)
    raise InputError(f"Expected an ONNX model or its path, not {type(source).__name__}.")


def prepare(
    model: onnx.ModelProto,
    options: BuildOptions,
    tensorrt: TensorRT | None,
    marked: Collection[str] = (),
    until: Stage = Stage.FINISH,
) -> PatchResult:
    """Without a TensorRT, it is for the CPU path. `marked` tensors become outputs too."""
    if options.precision == "bf16" and tensorrt and tensorrt.release.is_8_6:
        raise MissingError(f"{tensorrt} has no bfloat16. Use fp16, or TensorRT 10 or newer.")
    if options.precision == "int8" and options.ranges is None:
        raise InputError("int8 needs calibration. Run the file that `trtgraft quantize` writes.")
    return _run(model, *aim(model, options, tensorrt, marked), until)


def _run(model: onnx.ModelProto, target: Target, profile: Profile, until: Stage) -> PatchResult:
    try:
        result = pipeline.run(model, target, profile, until)
    except OptionError as error:
        raise InputError(str(error)) from None
    if not target.options.frame:
        return result
    # The frames have their own shapes, which the other inputs' batch may follow.
    low, usual, high = ({n: s[i] for n, s in result.profile.items()} for i in range(3))
    given = BuildOptions(min_shapes=low, opt_shapes=usual, max_shapes=high)
    return replace(result, profile=resolve_profile(result.model, given))


def with_new_ends(model: onnx.ModelProto, options: BuildOptions) -> PatchResult:
    """The model with the inputs and outputs that its engine has, and no other change."""
    target, profile = aim(model, options, None)
    if not options.changes_ends:
        return PatchResult(model, Report(), profile)
    return _run(model, target, profile, Stage.ENDS)


def aim(
    model: onnx.ModelProto,
    options: BuildOptions,
    tensorrt: TensorRT | None,
    marked: Collection[str] = (),
) -> tuple[Target, Profile]:
    """The CPU path runs what `patch` writes, or with no plugins the model as it is."""
    release = tensorrt.release if tensorrt else None
    runs_here = tensorrt and cuda.is_available() and tensorrt.can_run() is None
    capability = cuda.device_info().compute_capability if runs_here else None
    # The passes know int8 by its ranges.
    ranges = options.ranges if options.precision == "int8" else None
    options = replace(options, precision=options.floats, ranges=ranges)
    target = Target(
        options, release, bool(release) or options.plugins != "none", marked, capability
    )
    return target, resolve_profile(model, options) if options.has_shapes or (
        release and not options.frame
    ) else {}
