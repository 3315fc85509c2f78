"""The one order in which a model is rewritten, for `patch`, `lower` and `build` alike."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import NamedTuple

import onnx

from onnx_patch.catalogue import RULE_NAMES, import_graph
from onnx_patch.graph.editing import Graph
from onnx_patch.graph.exporting import export_model
from onnx_patch.graph.ir import DType
from onnx_patch.graph.profile import Profile
from onnx_patch.passes import barriers, constants, lower, plugins, precision, workarounds
from onnx_patch.passes.bounded import walk as bounded
from onnx_patch.passes.ends import answers, frame, nms, outputs
from onnx_patch.passes.int8 import halves, placing, restoring
from onnx_patch.passes.optimise import (
    branches,
    decoders,
    linear_layers,
    picked_rows,
    token_layers,
    upsampling,
)
from onnx_patch.report import Entry, Obstacle, Report
from onnx_patch.target import Target

_WORKAROUND = "workaround"


class Stage(IntEnum):
    ENDS = 1
    """The model's own inputs and outputs change. The result is the model for all that follows."""
    QUANTISE = 2
    """Before any plugin is chosen, so that none goes between int8 layers for speed alone."""
    NORMALISE = 3
    MATCH = 4
    OPTIMISE = 5
    """Up to here, the tensors that remain have the names and the types that the file gave them."""
    PRECISION = 6
    FINISH = 7


class Pass(NamedTuple):
    """`run` changes the graph, and yields what it did. `--keep RULE` leaves the pass out.

    A pass with no rule only serves the search for a fault, or the report.
    """

    stage: Stage
    rule: str
    run: Callable[[Graph, Target], Iterable[Entry | Obstacle]]


PASSES = (
    Pass(Stage.ENDS, "outputs", outputs.cut),
    Pass(Stage.ENDS, "frame", frame.prepend),
    Pass(Stage.ENDS, "append_nms", nms.append),
    Pass(Stage.ENDS, "answers", answers.enlarge_maps),
    Pass(Stage.QUANTISE, "int8", restoring.restore),
    Pass(Stage.QUANTISE, "int8", placing.place),
    Pass(Stage.NORMALISE, _WORKAROUND, workarounds.before_matching),
    Pass(Stage.NORMALISE, bounded.RULE, bounded.carry),
    Pass(Stage.MATCH, "linear_layers", linear_layers.convolve),
    Pass(Stage.MATCH, "plugins", plugins.graft),
    Pass(Stage.MATCH, "lower", lower.lower),
    Pass(Stage.MATCH, "constants", constants.precompute),
    Pass(Stage.MATCH, _WORKAROUND, workarounds.after_matching),
    Pass(Stage.OPTIMISE, "merge_convolutions", branches.merge),
    Pass(Stage.OPTIMISE, "upsampling", upsampling.transpose_convolutions),
    Pass(Stage.OPTIMISE, "pick_rows", picked_rows.pick_first),
    Pass(Stage.PRECISION, "", barriers.mark_outputs),
    Pass(Stage.PRECISION, "precision", precision.convert),
    Pass(Stage.FINISH, "precision", halves.narrow_pairs),
    Pass(Stage.FINISH, "barrier", barriers.insert),
    Pass(Stage.FINISH, "layer_norm", token_layers.convolve_tokens),
    Pass(Stage.FINISH, "decoder_layers", decoders.simplify),
    Pass(Stage.FINISH, _WORKAROUND, workarounds.for_the_parser),
    Pass(Stage.FINISH, "", workarounds.obstacles),
)


@dataclass(frozen=True)
class PatchResult:
    model: onnx.ModelProto
    report: Report
    profile: Profile = field(default_factory=dict)
    """Of the inputs of `model`."""
    types: frozenset[DType] = frozenset()
    """Of all its tensors."""
    fp32_tensors: frozenset[str] = frozenset()
    """For a weakly typed TensorRT, the outputs of the nodes that it must compute in float32."""


def run(
    model: onnx.ModelProto,
    target: Target,
    profile: Profile | None = None,
    until: Stage = Stage.FINISH,
) -> PatchResult:
    """A rewritten copy of the model, which is imported and exported once."""
    graph, report = rewrite(model, target, profile, until)
    exported = export_model(graph)
    tensors = (tensor for node in graph.nodes() for tensor in (*node.inputs, *node.outputs))
    types = frozenset(tensor.dtype for tensor in tensors if tensor.dtype is not None)
    pinned = precision.pinned_tensors(graph, target)
    return PatchResult(exported, report, graph.profile, types, pinned)


def rewrite(
    model: onnx.ModelProto, target: Target, profile: Profile | None, until: Stage
) -> tuple[Graph, Report]:
    frame.refuse_second_frames(model, target.options)
    if target.options.frame:
        profile = frame.with_fixed_pictures(model, target.options, profile or {})
    # A model with new ends alone is what the reference runs, so it shares no fault in folding.
    graph = import_graph(model, fold=until > Stage.ENDS, profile=profile)
    graph.capability = target.capability
    keep = target.options.keep
    found = [
        replace(item, rule=item.rule or each.rule) if isinstance(item, Entry) else item
        for each in PASSES
        if each.stage <= until and not (each.rule and each.rule in keep)
        for item in each.run(graph, target)
    ]
    entries = [item for item in found if isinstance(item, Entry)]
    known = {*RULE_NAMES, *(each.rule for each in PASSES), *graph.own_nodes}
    known.update(entry.node for entry in entries)
    return graph, Report(
        entries=tuple(entry for entry in entries if entry.rule != _WORKAROUND),
        mends=tuple(entry for entry in entries if entry.rule == _WORKAROUND),
        obstacles=tuple(item for item in found if isinstance(item, Obstacle)),
        unmatched=tuple(name for name in keep if name not in known),
    )
