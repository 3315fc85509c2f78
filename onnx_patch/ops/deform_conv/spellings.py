"""Deformable convolution as ONNX, mmdeploy, mmcv and NVIDIA spell it."""

from __future__ import annotations

from typing import Any

import numpy as np

from onnx_patch.errors import ModelError, Refusal
from onnx_patch.fault import READ_AND_SEEN, Fault
from onnx_patch.graph.editing import Graph
from onnx_patch.graph.ir import BFLOAT16, Node, Tensor
from onnx_patch.ops.deform_conv.spec import Geometry
from onnx_patch.plugin import checks
from onnx_patch.plugin.checks import Attributes
from onnx_patch.plugin.form import Deferred, Input, Plugin
from onnx_patch.plugin.spellings import Spelling
from onnx_patch.releases import Releases

_GROUP_NAMES = ("groups", "group")
_OFFSET_GROUP_NAMES = ("deform_groups", "deformable_groups", "deformable_group")


def deform_plugin(
    graph: Graph,
    x: Input,
    weight: Input,
    offset: Input,
    bias: Input | None,
    mask: Input | None,
    attributes: Attributes,
) -> Plugin:
    """The plugin for OIHW weights. Constant ones are laid out once, here, as its kernel reads."""
    out_channels, channels, *kernel = checks.shape_of(weight, 4, "the weight")
    plugin = Plugin("GraftDeformConv", (x, weight, offset), attributes)
    if graph.is_constant(weight):

        def repack() -> Tensor:
            values = np.asarray(graph.constant(weight))
            return graph.add_constant(np.ascontiguousarray(values.transpose(0, 2, 3, 1)))

        packed = Deferred(weight.dtype, (out_channels, *kernel, channels), repack)
        plugin = plugin.updated(inputs=(x, packed, offset), attributes={"weight_layout": "OHWI"})
    return plugin.updated(optional={"bias": bias, "mask": mask})


def _from_deform_conv(graph: Graph, node: Node) -> Plugin | None:
    if node.domain:
        return None
    x, weight, offset = checks.required_inputs(node, ["X", "W", "offset"], optional=2)
    rank = next((len(t.shape) for t in (x, weight, offset) if t.shape is not None), 4)
    if rank != 4:
        raise Refusal(f"its input is {rank}-D, and the plugin takes 2-D images")
    if "kernel_shape" in node.attrs:
        kernel = checks.integers(node.attrs, "kernel_shape", [1, 1], least=1)
        channels = checks.shape_of(weight, 4, "the weight")[:2]
        checks.expect_shape(weight, (*channels, *kernel), "the weight")
    attributes = vars(Geometry.read(node.attrs))
    return deform_plugin(graph, x, weight, offset, node.input(3), node.input(4), attributes)


def _from_mmcv(graph: Graph, node: Node) -> Plugin:
    x, offset, weight = checks.required_inputs(node, ["input", "offset", "weight"])
    return deform_plugin(graph, x, weight, offset, None, None, _third_party_attributes(node))


def _from_modulated(graph: Graph, node: Node) -> Plugin:
    names = ["input", "offset", "mask", "weight"]
    x, offset, mask, weight = checks.required_inputs(node, names, optional=1)
    return deform_plugin(
        graph, x, weight, offset, node.input(4), mask, _third_party_attributes(node)
    )


def _third_party_attributes(node: Node) -> dict[str, Any]:
    given = node.attrs
    if isinstance(given.get("padding"), list) and len(given["padding"]) == 4:
        top, bottom, left, right = checks.integers(given, "padding", [0] * 4, least=0)
        if (top, left) != (bottom, right):
            raise ModelError(f"padding is {given['padding']}, but must be [h, w] or [h, h, w, w]")
    else:
        top, left = checks.integers(given, "padding", [0, 0], least=0)
    group, offset_group = (
        checks.integer(given, next((name for name in names if name in given), ""), 1, least=1)
        for names in (_GROUP_NAMES, _OFFSET_GROUP_NAMES)
    )
    return {
        "strides": checks.integers(given, "stride", [1, 1], least=1),
        "pads": [top, left, top, left],
        "dilations": checks.integers(given, "dilation", [1, 1], least=1),
        "group": group,
        "offset_group": offset_group,
    }


def _exceeds_nvidias_plugin(graph: Graph, node: Node) -> bool:
    pads = list(node.attrs.get("pads", ()))
    return pads[: len(pads) // 2] != pads[len(pads) // 2 :] or node.inputs[0].dtype == BFLOAT16


SPELLING = Spelling(
    "deform_conv",
    {
        "DeformConv": _from_deform_conv,
        "MMCVDeformConv2d": _from_mmcv,
        "MMCVModulatedDeformConv2d": _from_modulated,
        "ModulatedDeformConv2d": _from_modulated,
    },
    faults=(
        Fault(
            ["DeformConv"],
            Releases(last=(10, 0), rtx=True),
            "this operator",
            evidence=READ_AND_SEEN,
        ),
        Fault(
            ["DeformConv"],
            Releases(first=(10, 1)),
            "a DeformConv with uneven pads, or in bfloat16",
            meets=_exceeds_nvidias_plugin,
            evidence="read in 10.10",
        ),
    ),
)
