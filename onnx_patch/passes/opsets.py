"""Raising a model's opset without changing what it computes."""

from __future__ import annotations

import math

import numpy as np
import onnx
from onnx import version_converter

from onnx_patch.catalogue import import_graph
from onnx_patch.errors import ModelError, Refusal
from onnx_patch.graph.editing import Graph
from onnx_patch.graph.exporting import export_model
from onnx_patch.graph.ir import Node
from onnx_patch.graph.messages import copy_fields
from onnx_patch.ops.resize.spellings import is_legacy
from onnx_patch.plugin.spellings import is_third_party, normalise, replace_node

_LARGEST_INLINE_WEIGHT = 1024


def raise_opset(graph: Graph, opset: int) -> None:
    """Third-party nodes and old resizes come back as plugin nodes.

    ONNX's converter knows nothing of the first, and changes the coordinates of the second.
    """
    for node in graph.nodes():
        if not node.removed and (is_third_party(node) or _is_old_resize(graph, node)):
            graph.work_at(node)
            try:
                plugin = normalise(graph, node)
            except Refusal as refusal:
                raise node.error(f"it cannot be moved to opset {opset}: {refusal}") from None
            if plugin is not None:
                replace_node(graph, node, plugin)
    model = export_model(graph)
    large = [w for w in model.graph.initializer if math.prod(w.dims) > _LARGEST_INLINE_WEIGHT]
    try:
        converted = version_converter.convert_version(_without(model, large), opset).graph
    except (RuntimeError, version_converter.ConvertError, onnx.shape_inference.InferenceError) as e:
        raise ModelError(
            f"lowering needs opset {opset}, and ONNX cannot convert the model from {graph.opset}: "
            f"{str(e).strip()}. Export it at opset {opset} or newer"
        ) from None
    present = {weight.name for weight in model.graph.initializer}
    model.graph.initializer.extend(w for w in converted.initializer if w.name not in present)
    del model.graph.node[:]
    model.graph.node.extend(converted.node)
    next(entry for entry in model.opset_import if not entry.domain).version = opset
    raised = import_graph(model, profile=graph.profile)
    _retype_former_attributes(raised)
    graph.take_over(raised)


def _is_old_resize(graph: Graph, node: Node) -> bool:
    dropped_in_13 = node.attrs.get("coordinate_transformation_mode") == "tf_half_pixel_for_nn"
    return is_legacy(graph, node) or (node.is_op("Resize") and dropped_in_13)


def _retype_former_attributes(graph: Graph) -> None:
    """The converter makes float32 inputs of Clip's bounds and Pad's value, whatever the data."""
    for node in graph.nodes():
        if not node.is_op("Clip", "Pad") or (dtype := node.inputs[0].dtype) is None:
            continue
        graph.work_at(node)
        for index in range(1 if node.op == "Clip" else 2, 3):
            values = graph.constant(node.input(index))
            if values is not None and values.dtype != dtype:
                with np.errstate(over="ignore"):
                    node.inputs[index] = graph.add_constant(values, dtype)


def _without(model: onnx.ModelProto, weights: list[onnx.TensorProto]) -> onnx.ModelProto:
    """A copy in which `weights` are inputs, so that it is quick to pass and under 2 GiB."""
    light, names = onnx.ModelProto(), {weight.name for weight in weights}
    copy_fields(model, light, skip=("graph",))
    copy_fields(model.graph, light.graph, skip=("initializer",))
    light.graph.initializer.extend(w for w in model.graph.initializer if w.name not in names)
    light.graph.input.extend(
        onnx.helper.make_tensor_value_info(w.name, w.data_type, list(w.dims)) for w in weights
    )
    return light
