"""y = zeros; for each level: y[where(mask)] = RoiAlign(map, boxes[where(mask)]). As one plugin.

At their bounds, these nodes would pool every box from every level.
"""

from __future__ import annotations

import onnx

from onnx_patch.graph import dims
from onnx_patch.graph.editing import Graph
from onnx_patch.graph.expressions import BOOL, Expression, concat
from onnx_patch.graph.inference.shapes import slice_arguments
from onnx_patch.graph.ir import FLOAT32, RESHAPES, Node, Tensor
from onnx_patch.matching.walking import written_by
from onnx_patch.ops.roi_align.spec import MAX_LEVELS, ROI_ALIGN
from onnx_patch.passes.bounded.carrier import Carrier
from onnx_patch.passes.bounded.layers import check_images
from onnx_patch.plugin.form import Plugin
from onnx_patch.plugin.spellings import as_plugin

_VIEWS = ("Gather", "Split", "Transpose", *RESHAPES)


def pool_pyramid(carrier: Carrier, last: Node) -> Expression | None:
    graph, result = carrier.graph, last.outputs[0]
    levels: list[tuple[Node, Plugin, Tensor]] = []
    rest = result
    while scatter := written_by(graph, rest, "ScatterElements", "ScatterND"):
        if (level := _level(graph, scatter)) is None or len(levels) == MAX_LEVELS:
            return None
        levels.insert(0, level)
        rest = _uncast(graph, scatter.inputs[0])
    settings = [{**plugin.attributes, "scales": None} for _, plugin, _ in levels]
    maps = [pool.inputs[0] for pool, *_ in levels]
    if not _is_zero(graph, rest) or any(each != settings[0] for each in settings):
        return None
    if any(x.dtype != result.dtype or carrier.sizes.varying(x) for x in maps):
        return None
    if any(dims.differ(x.shape[0], maps[0].shape[0]) for x in maps):
        return None

    # Rows of image, box and level. A level of -1 gives zeros.
    rois = Expression(graph, graph.add_constant([[0, 0, 0, 0, 0, -1]], FLOAT32))
    for number, (pool, _, mask) in enumerate(levels):
        boxes, images = (_unpicked(carrier, tensor, mask) for tensor in pool.inputs[1:])
        if boxes is None or images is None or mask.shape != result.shape[:1]:
            return None
        column = rois.constant([[number]]).op("Expand", carrier.sizes.bounds((*mask.shape, 1)))
        own = concat([images.cast(FLOAT32).unsqueeze(1), boxes.cast(FLOAT32), column], 1)
        rois = own.only_where(carrier.filled(mask, 0).cast(BOOL).unsqueeze(1), rois)
    check_images(carrier, result.shape[0])
    first, *others = (carrier.twin(x).tensor for x in maps)
    scales = [plugin.attributes["scales"][0] for _, plugin, _ in levels]
    attributes = {**settings[0], "scales": scales, "given_levels": 1}
    for pool, *_ in levels:
        carrier.plugins[pool] = ROI_ALIGN, "one plugin pools each box from its own level"
    return carrier.plugin(Plugin(ROI_ALIGN, (first, rois.tensor, *others), attributes))[0]


def _level(graph: Graph, scatter: Node) -> tuple[Node, Plugin, Tensor] | None:
    """The RoiAlign whose rows are scattered, its plugin, and the mask that gives their places."""
    data, indices, updates = scatter.inputs
    pool = written_by(graph, _uncast(graph, updates), "RoiAlign")
    if (
        pool is None
        or scatter.attrs.get("axis")
        or scatter.attrs.get("reduction", "none") != "none"
    ):
        return None
    if scatter.op == "ScatterElements" and (spread := written_by(graph, indices, "Expand")):
        indices = spread.inputs[0]
    rank = len(updates.shape) if scatter.op == "ScatterElements" else 2
    if (
        indices.shape != (updates.shape[0], *[1] * (rank - 1))
        or data.shape[1:] != updates.shape[1:]
    ):
        return None
    if scatter.op == "ScatterElements" and scatter.inputs[1].shape != updates.shape:
        return None
    mask, plugin = _mask_of(graph, indices), as_plugin(graph, pool)
    return None if mask is None or plugin is None else (pool, plugin, mask)


def _uncast(graph: Graph, tensor: Tensor) -> Tensor:
    while (node := written_by(graph, tensor, "Cast", "Identity")) and (
        node.inputs[0].dtype == tensor.dtype
    ):
        tensor = node.inputs[0]
    return tensor


def _is_zero(graph: Graph, tensor: Tensor) -> bool:
    if node := written_by(graph, tensor, "ConstantOfShape"):
        return (
            "value" not in node.attrs or not onnx.numpy_helper.to_array(node.attrs["value"]).any()
        )
    node = written_by(graph, tensor, "Expand")
    values = graph.constant(node.inputs[0] if node else tensor)
    return values is not None and not values.any()


def _mask_of(graph: Graph, indices: Tensor) -> Tensor | None:
    """The vector whose NonZero these are, in any shape."""
    count = dims.product(indices.shape)
    while node := written_by(graph, _uncast(graph, indices), "NonZero", *_VIEWS):
        indices = node.inputs[0]
        if node.op == "NonZero":
            return indices if len(indices.shape) == 1 else None
        is_fixed = node.op != "Gather" or graph.is_constant(node.inputs[1])
        if not is_fixed or [dim for dim in indices.shape if dim != 1] != [count]:
            break
    return None


def _unpicked(carrier: Carrier, tensor: Tensor, mask: Tensor) -> Expression | None:
    """The twin that the tensor would have if the mask picked every row."""
    graph = carrier.graph
    if (
        node := written_by(graph, tensor, "Cast", "Gather", "GatherND", "Slice", *RESHAPES)
    ) is None:
        return None
    source, rank = node.inputs[0], len(node.inputs[0].shape)
    if node.op.startswith("Gather") and not graph.is_constant(node.inputs[1]):
        picks = not node.attrs.get("axis") and not node.attrs.get("batch_dims")
        picks &= len(tensor.shape) == rank and source.shape[:1] == mask.shape
        return carrier.twin(source) if picks and _mask_of(graph, node.inputs[1]) is mask else None
    cuts = (slice_arguments(graph, node) or [(0, 0, 0, 1)]) if node.op == "Slice" else ()
    if source.shape[:1] != tensor.shape[:1] or not all(cut[0] % rank for cut in cuts):
        return None
    if (whole := _unpicked(carrier, source, mask)) is None:
        return None
    if node.op in RESHAPES:
        return whole.op("Reshape", carrier.sizes.bounds((*mask.shape, *tensor.shape[1:])))
    return carrier.copy(node, {0: whole})[0]
