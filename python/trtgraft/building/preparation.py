"""The one way from a user's model to what a host is given.

import -> profile -> mend -> match -> constants -> savings -> precision -> barriers -> regions
-> adapt -> export
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import NamedTuple

import onnx

from onnx_patch import Report
from onnx_patch.catalogue import import_graph
from onnx_patch.graph.editing import Graph
from onnx_patch.graph.exporting import export_model
from onnx_patch.graph.ir import FLOAT32, DType, Node
from onnx_patch.ops.barrier.rules import add_barrier
from onnx_patch.passes.adapt import adapt
from onnx_patch.passes.append_nms import NmsRequest, append_nms_to
from onnx_patch.passes.lower import lower_graph
from onnx_patch.passes.mend import mend_graph, mend_rest
from onnx_patch.passes.patch import patch_graph
from onnx_patch.passes.positions import find_position_nodes
from onnx_patch.passes.precision import narrow
from onnx_patch.passes.regions import Respelling
from onnx_patch.passes.retyping import retype
from onnx_patch.passes.savings import save_work
from onnx_patch.plugin.spec import SPECS
from onnx_patch.report import Obstacle
from onnx_patch.tensorrt.releases import Release
from trtgraft.building.constants import precompute
from trtgraft.building.options import BuildOptions
from trtgraft.building.origins import Origins
from trtgraft.building.profile import Profile, resolve_profile
from trtgraft.errors import InputError, MissingError
from trtgraft.hosts import Host


@dataclass(frozen=True)
class Preparation:
    original: onnx.ModelProto
    options: BuildOptions
    profile: Profile
    """Empty on the CPU if no shape was given."""
    model: onnx.ModelProto
    report: Report
    types: frozenset[DType]
    """Of all the tensors in `model`."""
    fp32_tensors: frozenset[str]
    """For a weakly typed host, the outputs of the nodes that it must compute in float32."""
    obstacles: tuple[Obstacle, ...] = ()
    """What the host is known to refuse or misread in `model`."""


def prepare(
    model: onnx.ModelProto, options: BuildOptions, host: Host | None, watched: Collection[str] = ()
) -> Preparation:
    """Without a host, it is for the CPU path. `watched` tensors become outputs too."""
    if options.precision == "bf16" and host and host.is_8_6:
        raise MissingError(f"{host} has no bfloat16. Use fp16, or TensorRT 10 or newer.")
    graph, report, kept, respelling = graft(model, options, host)
    for tensor in (t for node in graph.main.nodes for t in node.outputs if t.name in watched):
        graph.expose(tensor)
    weakly_typed = host is not None and not host.strongly_typed
    if options.precision != "fp32" and not weakly_typed:
        narrow(graph, options.precision, kept)
    elif kept:
        retype(graph, dict.fromkeys(kept, FLOAT32))
    # A barrier takes over the name of its tensor, and stays float32 if that does.
    pinned = {tensor.name for node in kept for tensor in node.outputs}
    _add_barriers(graph, options.barriers)
    pinned.update(tensor.name for node in kept for tensor in node.outputs)
    if respelling:
        respelling.write()
    obstacles: tuple[Obstacle, ...] = ()
    if release := _release(host):
        mends, obstacles = adapt(graph, release)
        report = replace(report, mends=report.mends + mends)
    prepared = export_model(graph)

    tensors = [tensor for node in graph.nodes() for tensor in (*node.inputs, *node.outputs)]
    types = frozenset(tensor.dtype for tensor in tensors if tensor.dtype is not None)
    if weakly_typed and options.precision == "fp32":
        # The flag that a model's own 16-bit part needs must not spread to the rest.
        pinned.update(tensor.name for tensor in tensors if tensor.dtype == FLOAT32)
    elif weakly_typed:
        pinned.update(t.name for node in find_position_nodes(graph) for t in node.outputs)
    return Preparation(
        model, options, dict(graph.profile), prepared, report, types, frozenset(pinned), obstacles
    )


class Grafted(NamedTuple):
    graph: Graph
    report: Report
    kept: list[Node]
    """The nodes that the options keep in fp32."""
    respelling: Respelling | None
    """Reported, but not yet written, so that the graph still has the model's own tensors."""


def graft(model: onnx.ModelProto, options: BuildOptions, host: Host | None) -> Grafted:
    """The graph with the plugins that the options choose."""
    profile = resolve_profile(model, options) if host or options.has_shapes else {}
    release = _release(host)
    graph, report = import_graph(model, profile=profile), Report()
    if options.nms is not None:
        append_nms_to(graph, NmsRequest.parse(options.nms))
    origins = Origins(graph)
    # The CPU path runs what `patch` writes, or with no plugins the model as it is.
    is_mended = release is not None or options.plugins != "none"
    mends = mend_graph(graph, release) if is_mended else ()
    if options.plugins != "none":
        report = patch_graph(
            graph,
            options.plugins,
            keep=options.keep,
            fuse=options.fuse,
            legacy_half_pixel=options.legacy_half_pixel,
            release=release,
        )
    else:
        if options.legacy_half_pixel:
            patch_graph(graph, "required", keep=options.keep, legacy_half_pixel=True)
        graph = lower_graph(graph, "tensorrt" if release else "onnxruntime", release)
    mends += mend_rest(graph, release).mends if is_mended else ()
    report = replace(report, mends=mends)
    if release:
        precompute(graph)
    for node in graph.nodes():
        if node.is_plugin and "tf32" in SPECS[node.op].attributes:
            node.attrs["tf32"] = int(options.tf32)
    origins.add_parts()
    is_fused = options.fuse and options.plugins in ("auto", "all")
    if release and is_fused:
        origins.add_heirs(save_work(graph, options.keep, options.barriers))
    wide = origins.nodes_for(options.fp32)
    respelling = None
    if is_fused and host and host.is_8_6 and options.precision == "fp16":
        respelling = Respelling(graph, options.keep, set(wide))
        report = replace(report, entries=report.entries + respelling.entries)
    return Grafted(graph, report, wide, respelling)


def _release(host: Host | None) -> Release | None:
    return Release(host.release, is_rtx=host.kind == "rtx") if host else None


def _add_barriers(graph: Graph, names: Collection[str]) -> None:
    tensors = {t.name: t for node in graph.nodes() for t in node.outputs} if names else {}
    for name in dict.fromkeys(names):
        if name not in tensors:
            raise InputError(
                f"--barrier names {name!r}, but no node writes that tensor once constants are "
                "folded and plugins grafted. If a plugin took its node, add --keep."
            )
        add_barrier(graph, tensors[name])
