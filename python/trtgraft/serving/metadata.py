"""Describes a model in the terms of KServe's metadata and of Triton's configuration."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from trtgraft.errors import InputError
from trtgraft.runtime import TensorSpec

VERSION = "1"

_DATATYPES = {
    "bool": "BOOL",
    "bfloat16": "BF16",
    **{f"float{bits}": f"FP{bits}" for bits in (16, 32, 64)},
    **{
        f"{kind}{bits}": f"{kind.upper()}{bits}"
        for kind in ("int", "uint")
        for bits in (8, 16, 32, 64)
    },
}


def datatype(spec: TensorSpec) -> str:
    name = np.dtype(spec.dtype).name
    if name not in _DATATYPES:
        raise InputError(f"tensor {spec.name!r} is {name}; only numbers and booleans can be served")
    return _DATATYPES[name]


def dims(spec: TensorSpec) -> list[int]:
    """The shape, with -1 for each axis that may vary. The protocol cannot say "any rank"."""
    if not spec.has_rank:
        return [-1]
    return [extent if isinstance(extent, int) and extent >= 0 else -1 for extent in spec.shape]


def _platform(device: str) -> str:
    return "tensorrt_plan" if device == "cuda" else "onnxruntime_onnx"


def model_metadata(
    name: str, inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec], device: str
) -> dict[str, Any]:
    def tensor(spec: TensorSpec) -> dict[str, Any]:
        return {"name": spec.name, "datatype": datatype(spec), "shape": dims(spec)}

    return {
        "name": name,
        "versions": [VERSION],
        "platform": _platform(device),
        "inputs": [tensor(spec) for spec in inputs],
        "outputs": [tensor(spec) for spec in outputs],
    }


def model_config(
    name: str,
    inputs: Sequence[TensorSpec],
    outputs: Sequence[TensorSpec],
    device: str,
    *,
    max_batch: int,
    contexts: int,
) -> dict[str, Any]:
    """Triton's ``ModelConfig``. ``max_batch`` is 0 when requests are never merged."""

    def tensor(spec: TensorSpec) -> dict[str, Any]:
        shape = dims(spec)[1:] if max_batch else dims(spec)
        return {"name": spec.name, "data_type": f"TYPE_{datatype(spec)}", "dims": shape}

    # Triton's own clients read these defaults without asking whether they are there.
    input_defaults = {"format": "FORMAT_NONE", "optional": False}
    return {
        "name": name,
        "platform": _platform(device),
        "max_batch_size": max_batch,
        "input": [tensor(spec) | input_defaults for spec in inputs],
        "output": [tensor(spec) for spec in outputs],
        "instance_group": [
            {"kind": "KIND_GPU" if device == "cuda" else "KIND_CPU", "count": contexts}
        ],
        **({"dynamic_batching": {}} if max_batch else {}),
    }
