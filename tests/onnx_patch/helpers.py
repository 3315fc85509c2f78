"""One-node models, and the checks that most tests share."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx.helper import make_node

import onnx_patch
from tests.support.onnx_models import Array, make_model, run_onnxruntime

TARGETS = ("onnxruntime", "tensorrt")


def one_node(
    op: str,
    feeds: Mapping[str, Array],
    constants: Mapping[str, Any] | None = None,
    *,
    order: Sequence[str] | None = None,
    outputs: Sequence[str] | Mapping[str, Any] = ("y",),
    opset: int = 19,
    domain: str = "",
    dynamic: bool = False,
    **attributes: Any,
) -> onnx.ModelProto:
    """The node reads `feeds`, then `constants`, unless `order` says otherwise."""
    inputs = [*feeds, *(constants or {})] if order is None else order
    if op.startswith("Graft"):
        domain = onnx_patch.PLUGIN_DOMAIN
        attributes |= {"plugin_version": "1", "plugin_namespace": ""}
    node = make_node(op, inputs, list(outputs), name="subject", domain=domain, **attributes)
    model = make_model([node], feeds, outputs, constants, opset)
    for info in model.graph.input if dynamic else ():
        for axis, dim in enumerate(info.type.tensor_type.shape.dim):
            dim.dim_param = f"{info.name}{axis}"
    return model


def check_valid(model: onnx.ModelProto) -> None:
    """ONNX's checker, which also wants a shape on every output."""
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    for output in copy.graph.output:
        if output.type.HasField("tensor_type"):
            output.type.tensor_type.shape.SetInParent()
    onnx.checker.check_model(copy)


def run_lowered(
    model: onnx.ModelProto, feeds: Mapping[str, Array], target: str = "onnxruntime"
) -> list[Array]:
    lowered = onnx_patch.lower(model, target=target)
    assert {node.domain for node in lowered.graph.node} <= {""}
    lowered.ir_version = min(lowered.ir_version, 10)
    check_valid(lowered)
    return run_onnxruntime(lowered, feeds)


def patch_all(model: onnx.ModelProto, **options: Any) -> onnx.ModelProto:
    """Patch, and check that all was taken, that the result is valid and that it is stable."""
    result = onnx_patch.patch(model, "all", **options)
    assert result.report.entries
    assert all(entry.replaced for entry in result.report.entries), result.report
    check_valid(result.model)
    assert onnx_patch.patch(result.model, "all", **options).model == result.model
    return result.model


def only_entry(model: onnx.ModelProto, plugins: str = "auto", **options: Any) -> onnx_patch.Entry:
    (entry,) = onnx_patch.patch(model, plugins, **options).report.entries
    return entry


def assert_close(actual: Sequence[Array], expected: Sequence[Any], tolerance: float = 2e-5) -> None:
    assert len(actual) == len(expected)
    for ours, theirs in zip(actual, map(np.asarray, expected), strict=True):
        assert ours.shape == theirs.shape
        np.testing.assert_allclose(ours, theirs, rtol=tolerance, atol=tolerance)
