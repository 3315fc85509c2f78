"""Small ONNX models for tests, and ONNX Runtime as their reference."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import onnx
import onnxruntime

Array = npt.NDArray[Any]
Spec = Array | Sequence[int | str | None]


def make_model(
    nodes: Sequence[onnx.NodeProto],
    inputs: Mapping[str, Spec],
    outputs: Sequence[str] | Mapping[str, npt.DTypeLike] = ("y",),
    constants: Mapping[str, npt.ArrayLike] | None = None,
    opset: int = 19,
) -> onnx.ModelProto:
    """An input is an example array or a float32 shape. Outputs are float32 unless mapped."""
    helper = onnx.helper

    def info(name: str, dtype: npt.DTypeLike, shape: Any) -> onnx.ValueInfoProto:
        element = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        return helper.make_tensor_value_info(name, element, shape)

    types = outputs if isinstance(outputs, Mapping) else dict.fromkeys(outputs, np.float32)
    graph = helper.make_graph(
        nodes,
        "test",
        [
            info(name, spec.dtype, spec.shape)
            if isinstance(spec, np.ndarray)
            else info(name, np.float32, spec)
            for name, spec in inputs.items()
        ],
        [info(name, dtype, None) for name, dtype in types.items()],
        [onnx.numpy_helper.from_array(np.asarray(v), k) for k, v in (constants or {}).items()],
    )
    imports = [helper.make_opsetid("", opset)]
    imports += [helper.make_opsetid(d, 1) for d in sorted({n.domain for n in nodes} - {""})]
    return helper.make_model(graph, opset_imports=imports, ir_version=10)


def run_onnxruntime(model: onnx.ModelProto, feeds: Mapping[str, Array]) -> list[Array]:
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), options, providers=["CPUExecutionProvider"]
    )
    return list(session.run(None, dict(feeds)))


def noise(*shape: int, seed: int = 0) -> Array:
    """Unit normal float32 values."""
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def op_types(model: onnx.ModelProto) -> list[str]:
    return [node.op_type for node in model.graph.node]


def attributes_of(model: onnx.ModelProto, op_type: str) -> dict[str, Any]:
    """The attributes of the model's only node of this type."""
    (node,) = (node for node in model.graph.node if node.op_type == op_type)
    values = {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}
    return {k: v.decode() if isinstance(v, bytes) else v for k, v in values.items()}
