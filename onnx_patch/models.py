"""The pipeline, and single passes, as functions of a whole model."""

from __future__ import annotations

import warnings
from collections.abc import Collection

import onnx

from onnx_patch import pipeline
from onnx_patch.catalogue import import_graph
from onnx_patch.errors import ModelError
from onnx_patch.graph.exporting import export_model
from onnx_patch.graph.profile import Profile
from onnx_patch.graph.protos import STANDARD_DOMAINS, all_nodes
from onnx_patch.passes.policy import POLICIES
from onnx_patch.passes.positions import find_position_nodes
from onnx_patch.passes.precision import narrow
from onnx_patch.pipeline import PatchResult, Stage
from onnx_patch.report import Obstacle, describe_obstacles
from onnx_patch.target import Options, Target

_RUNTIMES = ("onnxruntime", "tensorrt")


def patch(
    model: onnx.ModelProto,
    plugins: str = "auto",
    *,
    keep: Collection[str] = (),
    fuse: bool = True,
    legacy_half_pixel: bool = False,
    profile: Profile | None = None,
) -> PatchResult:
    """Graft plugin nodes into a copy of `model`.

    Args:
        model: It is not changed.
        plugins: "required" replaces what TensorRT would refuse or compute wrongly, "auto" also
            what a plugin does faster, and "all" whatever a plugin can take.
        keep: Names of rules or of nodes to leave alone.
        fuse: Whether a plugin may absorb its neighbours.
        legacy_half_pixel: Read linear resizes of opsets 7 to 10 as half-pixel, as PyTorch meant.
        profile: The smallest, usual and largest shape of inputs, by name. An axis that it fixes
            is static in the result.

    Raises:
        ModelError: The model is malformed, or a node's shapes contradict its attributes.
    """
    if plugins not in POLICIES:
        raise ModelError(f"plugins must be one of {', '.join(POLICIES)}, not {plugins!r}")
    names = (keep,) if isinstance(keep, str) else tuple(keep)
    options = Options(plugins, keep=names, fuse=fuse, legacy_half_pixel=legacy_half_pixel)
    return pipeline.run(model, Target(options), profile)


def append_nms(
    model: onnx.ModelProto, nms: str = "auto", *, profile: Profile | None = None
) -> onnx.ModelProto:
    """A copy of a detector that ends in the NMS plugin. `nms` is such as "yolov8,score=0.3".

    Raises:
        ModelError: The model's outputs do not have that layout, or could have several.
    """
    return pipeline.run(model, Target(Options(nms=nms)), profile, Stage.ENDS).model


def lower(model: onnx.ModelProto, *, target: str = "onnxruntime") -> onnx.ModelProto:
    """A copy of `model` in standard ONNX, at a newer opset only if that is needed.

    Standard nodes that `target` ("onnxruntime" or "tensorrt") would refuse or compute wrongly
    are rewritten too. A warning names the third-party nodes that have no known standard form.

    Raises:
        ModelError: The model is malformed, or a node cannot be written in standard ONNX.
    """
    if target not in _RUNTIMES:
        raise ModelError(f"target must be one of {', '.join(_RUNTIMES)}, not {target!r}")
    lowered = pipeline.run(model, Target(Options("none"), for_tensorrt=target == "tensorrt")).model
    left = [
        Obstacle(node.name, node.op_type, "It could not be rewritten", "")
        for node in all_nodes(lowered.graph)
        if not onnx.defs.has(node.op_type, "" if node.domain in STANDARD_DOMAINS else node.domain)
    ]
    if left:
        warnings.warn(f"these are not standard ONNX:\n{describe_obstacles(left)}", stacklevel=2)
    return lowered


def convert_precision(model: onnx.ModelProto, precision: str) -> onnx.ModelProto:
    """A copy of `model` that computes in "fp16" or "bf16". Its inputs and outputs keep their types.

    Sampling positions, shape arithmetic, reductions, powers, quantised layers, unknown operators
    and nodes with a constant that does not fit stay float32, as does a division of or by a sum,
    a count or a guard against zero, and a Softmax whose mask does not fit.
    """
    graph = import_graph(model)
    narrow(graph, precision)
    return export_model(graph)


def position_nodes(model: onnx.ModelProto) -> set[str]:
    """Names of the nodes that must stay float32 for sampling positions to be right.

    TensorRT's own GridSample is among them, since it reads its grid in the type of its data.
    """
    graph = import_graph(model, fold=False)
    return {node.name for node in find_position_nodes(graph)}
