"""Rewrites ONNX models to use trtgraft's plugins, and back to standard ONNX."""

from onnx_patch.errors import ModelError
from onnx_patch.graph.files import atomic_write, load, save
from onnx_patch.graph.ir import PLUGIN_DOMAIN
from onnx_patch.models import (
    append_nms,
    convert_precision,
    lower,
    patch,
    position_nodes,
)
from onnx_patch.pipeline import PatchResult
from onnx_patch.report import Entry, Report

__all__ = [
    "PLUGIN_DOMAIN",
    "Entry",
    "ModelError",
    "PatchResult",
    "Report",
    "append_nms",
    "atomic_write",
    "convert_precision",
    "load",
    "lower",
    "patch",
    "position_nodes",
    "save",
]
