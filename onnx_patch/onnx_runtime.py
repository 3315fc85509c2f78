"""Opening a model in the installed ONNX Runtime, whose versions may lag behind ONNX's."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import onnx
from onnx import helper

from onnx_patch.errors import ModelError
from onnx_patch.graph.protos import STANDARD_DOMAINS, all_nodes, opset, serialised

_OLD_IR_VERSION = 8
_OLD_OPSET = 17
# ONNX Runtime has no kernel for the RoiAlign of opset 22, which only added bfloat16.
_LAST_ROI_ALIGN_OPSET = 21
_FATAL_ONLY = 4


def clamp_versions(model: onnx.ModelProto) -> None:
    """Lower the IR version, and the opset where no operator in the model changed meanwhile."""
    newest_ir, newest_opset = _newest_versions()
    model.ir_version = min(model.ir_version, newest_ir)
    version = opset(model)
    nodes = [*all_nodes(model.graph), *(n for function in model.functions for n in function.node)]
    if any(node.op_type == "RoiAlign" for node in nodes):
        newest_opset = min(newest_opset, _LAST_ROI_ALIGN_OPSET)
    if version <= newest_opset:
        return
    for node in nodes:
        if node.domain in STANDARD_DOMAINS and not _means_the_same(node, version, newest_opset):
            raise ModelError(
                f"The model's {node.op_type} is of opset {version}, and this ONNX Runtime stops "
                f"at {newest_opset}: pip install --upgrade onnxruntime"
            )
    for imports in (model.opset_import, *(function.opset_import for function in model.functions)):
        for each in imports:
            if each.domain in STANDARD_DOMAINS:
                each.version = newest_opset


def _means_the_same(node: onnx.NodeProto, new: int, old: int) -> bool:
    """Recent revisions add types, attributes and inputs, and keep the meaning of what was there."""
    if not onnx.defs.has(node.op_type, new):
        return True
    if not onnx.defs.has(node.op_type, old):
        return False
    schema = onnx.defs.get_schema(node.op_type, old)
    return len(node.input) <= schema.max_input and all(
        attribute.name in schema.attributes for attribute in node.attribute
    )


def open_onnxruntime(
    model: onnx.ModelProto, *, threaded: bool = True, optimised: bool = True
) -> Any:
    """An ONNX Runtime session on the CPU. Its errors are left to the caller to report."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = _FATAL_ONLY
    if not threaded:
        options.intra_op_num_threads = 1
    if not optimised:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    # A patched model is many sessions, whose idle threads must not spin against each other.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    # Fused into integer kernels, Q and DQ nodes round otherwise, and on some CPUs saturate.
    options.add_session_config_entry("session.disable_quant_qdq", "1")
    options.enable_cpu_mem_arena = False
    # The file's order. By default it computes all the terms of a long chain before it joins any.
    options.execution_order = onnxruntime.ExecutionOrder.PRIORITY_BASED
    with _shapes_hidden(model.graph), serialised(model) as source:
        return onnxruntime.InferenceSession(
            source, options, providers=["CPUExecutionProvider"], enable_fallback=0
        )


@contextlib.contextmanager
def _shapes_hidden(graph: onnx.GraphProto) -> Iterator[None]:
    """ONNX Runtime folds the shapes that ONNX infers, and some are wrong, as for Einsum."""
    weights = {tensor.name for tensor in graph.initializer}
    types = [
        value.type.tensor_type
        for value in (*graph.input, *graph.value_info, *graph.output)
        if value.name not in weights and value.type.tensor_type.HasField("shape")
    ]
    declared = [each.SerializeToString() for each in types]
    for each in types:
        each.ClearField("shape")
    try:
        yield
    finally:
        for each, content in zip(types, declared, strict=True):
            each.ParseFromString(content)


@functools.cache
def _newest_versions() -> tuple[int, int]:
    """ONNX Runtime does not publish the IR version and opset that it stops at, so try them."""
    ir_versions = range(onnx.IR_VERSION, _OLD_IR_VERSION, -1)
    opsets = range(onnx.defs.onnx_opset_version(), _OLD_OPSET, -1)
    return (
        next((each for each in ir_versions if _loads(each, _OLD_OPSET)), _OLD_IR_VERSION),
        next((each for each in opsets if _loads(_OLD_IR_VERSION, each)), _OLD_OPSET),
    )


def _loads(ir_version: int, opset_version: int) -> bool:
    x, y = (helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [1]) for name in "xy")
    graph = helper.make_graph([helper.make_node("Identity", ["x"], ["y"])], "probe", [x], [y])
    imports = [helper.make_opsetid("", opset_version)]
    try:
        open_onnxruntime(helper.make_model(graph, ir_version=ir_version, opset_imports=imports))
    except ImportError:
        raise
    except Exception:  # ONNX Runtime's exceptions share no narrower base.
        return False
    return True
