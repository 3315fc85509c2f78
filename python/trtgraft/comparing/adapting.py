"""The forms of a model to try on ONNX Runtime, the least changed first.

A lowered copy has been through trtgraft's own constant folding, and so shares the faults of the
engine that it is to judge. It is the last resort.
"""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import onnx
from onnx import version_converter

from onnx_patch import ModelError
from onnx_patch.catalogue import import_graph
from onnx_patch.graph.exporting import export_model
from onnx_patch.graph.protos import all_nodes, attributes, is_plugin, opset
from onnx_patch.onnx_runtime import clamp_versions
from onnx_patch.ops.answers.spec import MASKS
from onnx_patch.passes.lower import lower_graph
from onnx_patch.passes.workarounds import rewrite_operator
from trtgraft.comparing.parts import needs_numpy
from trtgraft.runtime.element_types import narrow_float64

_NODES_NAMED = 3
# ONNX's converter changes the coordinates of an older Resize.
_OLDEST_CONVERTED_OPSET = 11


@dataclass(frozen=True)
class Adaptation:
    """A copy of the model. `notes` say what was changed."""

    model: onnx.ModelProto
    notes: tuple[str, ...] = ()

    @property
    def all_notes(self) -> tuple[str, ...]:
        return (*self.notes, *_told(list(filter(needs_numpy, self.model.graph.node)), "in NumPy"))


def adaptations(model: onnx.ModelProto) -> Iterator[Adaptation]:
    inner = list(all_nodes(model.graph))[len(model.graph.node) :]
    inner += [node for function in model.functions for node in function.node]
    nodes = (*model.graph.node, *inner)
    # Only a node of the main graph can be left to NumPy.
    hidden = {node.op_type for node in inner if needs_numpy(node)}
    if not hidden and not any(is_plugin(node) or _may_be_misread(node) for node in nodes):
        with contextlib.suppress(ModelError):
            yield Adaptation(_clamped(_copy(model)))
            if (narrowed := _finished(_copy(model), ())).notes:
                yield narrowed
    graph = import_graph(model)
    if any(map(_pads_without_dilation, nodes)):
        rewrite_operator(graph, "MaxPool")
    if "Col2Im" in hidden:
        rewrite_operator(graph, "Col2Im")
    lower_graph(graph, for_tensorrt=False, partly=True, spared=[MASKS])
    lowered = export_model(graph)
    if ours := [n for n in all_nodes(lowered.graph) if is_plugin(n) and not needs_numpy(n)]:
        note = (
            f"No standard operator computes {_named(ours)}. There the reference is trtgraft's own "
            "CPU path, so it shares any fault in that operator's meaning."
        )
        yield _finished(lowered, (note,))
        return
    own = _at_opset(model, opset(lowered))
    if own is not None and not hidden and not any(map(_may_be_misread, inner)):
        spliced, replaced = _splice(own, lowered)
        with contextlib.suppress(ModelError):
            yield _finished(spliced, _told(replaced, "in other standard nodes"))
    note = (
        "The reference is trtgraft's lowered copy of the model, so it shares any fault in folding."
    )
    yield _finished(lowered, (note,))


def producers_of(model: onnx.ModelProto) -> dict[str, onnx.NodeProto]:
    return {output: node for node in model.graph.node for output in node.output if output}


def _may_be_misread(node: onnx.NodeProto) -> bool:
    """Whether ONNX Runtime might run the node and get it wrong. `lower` knows the exact cases."""
    if node.op_type not in ("Pad", "Resize"):
        return _pads_without_dilation(node)
    settings = attributes(node)
    return (
        settings.get("mode") == "reflect"
        or settings.get("coordinate_transformation_mode") == "tf_crop_and_resize"
        or settings.get("keep_aspect_ratio_policy", "stretch") != "stretch"
    )


def _pads_without_dilation(node: onnx.NodeProto) -> bool:
    """ONNX Runtime leaves a pool's dilations out of its SAME padding."""
    settings = attributes(node) if node.op_type == "MaxPool" else {}
    return "SAME" in settings.get("auto_pad", "") and max(settings.get("dilations", [1])) > 1


def _at_opset(model: onnx.ModelProto, version: int) -> onnx.ModelProto | None:
    if opset(model) == version:
        return model
    if opset(model) < _OLDEST_CONVERTED_OPSET:
        return None
    try:
        return version_converter.convert_version(model, version)
    except Exception:  # Its exceptions, and protobuf's past 2 GB, share no narrower base.
        return None


def _splice(
    model: onnx.ModelProto, lowered: onnx.ModelProto
) -> tuple[onnx.ModelProto, list[onnx.NodeProto]]:
    """A copy with only the nodes that `lowered` spells otherwise taken from it, and those nodes."""
    spliced = _copy(model)
    producers = producers_of(lowered)
    places = {name: place for place, name in enumerate(producers)}
    weights = {tensor.name: tensor for tensor in lowered.graph.initializer}
    known = {
        "",
        *producers_of(model),
        *(v.name for v in (*model.graph.input, *model.graph.initializer)),
    }
    replaced = []
    del spliced.graph.node[:]
    del spliced.graph.value_info[:]
    for node in model.graph.node:
        pending = [name for name in node.output if name in producers]
        if not pending or _is_same(node, producers[pending[0]], known):
            spliced.graph.node.append(node)
            continue
        replaced.append(node)
        taken = {}
        while pending:
            if (name := pending.pop()) in weights:
                spliced.graph.initializer.append(weights[name])
                continue
            source = producers[name]
            taken[places[next(filter(None, source.output))]] = source
            pending += set(source.input) - known
            known.update(source.input, source.output)
        spliced.graph.node.extend(taken[place] for place in sorted(taken))
    spliced.ir_version = lowered.ir_version
    return spliced, replaced


def _is_same(node: onnx.NodeProto, lowered: onnx.NodeProto, known: set[str]) -> bool:
    if node.op_type == "Constant":
        return True
    return node.op_type == lowered.op_type and known.issuperset(lowered.input)


def _finished(model: onnx.ModelProto, notes: tuple[str, ...]) -> Adaptation:
    narrowed = narrow_float64(_clamped(model))
    return Adaptation(model, (*notes, *_told(narrowed, "in float32, not float64")))


def _told(nodes: Sequence[onnx.NodeProto], how: str) -> tuple[str, ...]:
    if not nodes:
        return ()
    return (f"The reference computes {_named(nodes)} {how}, for ONNX Runtime's sake.",)


def _named(nodes: Sequence[onnx.NodeProto]) -> str:
    named = ", ".join(f"'{n.name or n.output[0]}' ({n.op_type})" for n in nodes[:_NODES_NAMED])
    more = len(nodes) - _NODES_NAMED
    return f"{named} and {more} more" if more > 0 else named


def _copy(model: onnx.ModelProto) -> onnx.ModelProto:
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    return copy


def _clamped(model: onnx.ModelProto) -> onnx.ModelProto:
    clamp_versions(model)
    return model
