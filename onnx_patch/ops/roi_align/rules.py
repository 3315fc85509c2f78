"""ONNX's RoiAlign, and the plain, multi-level and rotated nodes of mmcv and mmdeploy."""

from __future__ import annotations

from typing import Any

from onnx_patch.errors import ModelError
from onnx_patch.fault import Fault
from onnx_patch.graph.editing import Graph
from onnx_patch.graph.expressions import Expression, concat
from onnx_patch.graph.ir import FLOAT32, Node
from onnx_patch.ops.roi_align.spec import ROI_ALIGN
from onnx_patch.plugin import checks
from onnx_patch.plugin.form import Plugin, as_positions, derived
from onnx_patch.plugin.spellings import Spelling
from onnx_patch.releases import Releases

_HALF_PIXEL_OPSET = 16


def _bins(node: Node, default: int | None = None) -> dict[str, Any]:
    sides = ("output_height", "output_width")
    ratio = checks.integer(node.attrs, "sampling_ratio", 0, least=-checks.INT32_MAX)
    return {
        "output_size": [checks.integer(node.attrs, side, default, least=1) for side in sides],
        "sampling_ratio": max(ratio, 0),
    }


def _from_standard(graph: Graph, node: Node) -> Plugin | None:
    if node.domain:
        return None
    x, boxes, images = checks.required_inputs(node, ["X", "rois", "batch_indices"])
    count, _ = checks.shape_of(boxes, 2, "the boxes")
    checks.expect_shape(boxes, (count, 4), "the boxes")
    checks.expect_shape(images, (count,), "the batch indices")
    coordinates = checks.choice(
        node.attrs, "coordinate_transformation_mode", ("half_pixel", "output_half_pixel")
    )
    attributes = {
        **_bins(node, 1),
        "scales": [checks.number(node.attrs, "spatial_scale", 1)],
        "mode": "avg"
        if checks.choice(node.attrs, "mode", ("avg", "max")) == "avg"
        else "max_corner",
        "aligned": int(graph.opset >= _HALF_PIXEL_OPSET and coordinates == "half_pixel"),
    }

    def numbered(corners: Expression) -> Expression:
        numbers = Expression(graph, images).cast(FLOAT32).unsqueeze(1)
        return concat([numbers, corners.cast(FLOAT32)], 1)

    return Plugin(ROI_ALIGN, (x, derived(graph, boxes, FLOAT32, (count, 5), numbered)), attributes)


def _from_mmcv(graph: Graph, node: Node) -> Plugin:
    x, rois = checks.required_inputs(node, ["input", "rois"])
    attributes = {
        **_bins(node),
        "scales": [checks.number(node.attrs, "spatial_scale", 1)],
        "aligned": checks.flag(node.attrs, "aligned", 1),
    }
    if node.op == "MMCVRoIAlignRotated":
        attributes |= {"rotated": 1, "clockwise": checks.flag(node.attrs, "clockwise")}
    else:
        attributes["mode"] = checks.choice(node.attrs, "mode", ("avg", "max"))
    return Plugin(ROI_ALIGN, (x, as_positions(graph, rois)), attributes)


def _from_multi_level(graph: Graph, node: Node) -> Plugin:
    rois, first = checks.required_inputs(node, ["rois", "a map"], optional=len(node.inputs))
    others = node.inputs[2:]
    strides = checks.numbers(node.attrs.get("featmap_strides"), "featmap_strides", 1 + len(others))
    if min(strides) <= 0:
        raise ModelError(f"featmap_strides {strides} must be positive")
    attributes = {
        **_bins(node),
        "scales": [1 / stride for stride in strides],
        "aligned": checks.flag(node.attrs, "aligned"),
        "finest_scale": checks.number(node.attrs, "finest_scale", 56),
        "box_scale": checks.number(node.attrs, "roi_scale_factor", 0),
    }
    if node.op == "MMCVMultiLevelRotatedRoiAlign":
        attributes |= {
            "rotated": 1,
            "clockwise": checks.flag(node.attrs, "clockwise"),
            "min_size": 1.0,
        }
    else:
        attributes |= {
            "mode": "avg" if checks.flag(node.attrs, "pool_mode") else "max",
            "min_size": 0.0,
        }
    return Plugin(ROI_ALIGN, (first, as_positions(graph, rois), *others), attributes)


_FAULT = Fault(
    ["RoiAlign"],
    Releases(last=(8, 6), rtx=True),
    "this operator where NVIDIA's plugin does not load: from pip, or with no driver",
    evidence="seen on 8.6 and RTX",
)

SPELLINGS = (
    Spelling(
        "roi_align",
        {
            "RoiAlign": _from_standard,
            "MMCVRoiAlign": _from_mmcv,
            "MMCVRoIAlignRotated": _from_mmcv,
            "MMCVMultiLevelRoiAlign": _from_multi_level,
            "MMCVMultiLevelRotatedRoiAlign": _from_multi_level,
        },
        faults=[_FAULT],
    ),
)
