"""Graphsurgeon's nodes and tensors, adjusted for large and unusual models."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt
import onnx
import onnx_graphsurgeon as gs
from onnx_graphsurgeon.ir.tensor import LazyValues

from onnx_patch.errors import ModelError

PLUGIN_DOMAIN = "trt.plugins"
FORMAT_KEY = "trtgraft.format_version"
FORMAT_VERSION = 1
RESHAPES = ("Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze")
"""Operators that keep the elements and their order."""
ELEMENTWISE = ("Add", "Div", "Erf", "Mul", "Relu", "Sigmoid", "Sub", "Tanh")
"""What activations and residual sums are made of."""

Array: TypeAlias = npt.NDArray[Any]
DType: TypeAlias = np.dtype[Any]
Tensor: TypeAlias = gs.Tensor
Scope: TypeAlias = gs.Graph


def numpy_type(element_type: int) -> DType | None:
    """None for an undefined type, or one newer than the installed onnx."""
    try:
        return np.dtype(onnx.helper.tensor_dtype_to_np_dtype(element_type))
    except KeyError:
        return None


def element_type(dtype: npt.DTypeLike) -> int:
    return int(onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))


FLOAT16: DType = np.dtype(np.float16)
BFLOAT16: DType = np.dtype(onnx.helper.tensor_dtype_to_np_dtype(onnx.TensorProto.BFLOAT16))
FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)
INT32: DType = np.dtype(np.int32)
INT64: DType = np.dtype(np.int64)
DATA_TYPES = frozenset({FLOAT32, FLOAT16, BFLOAT16})
FLOAT_TYPES = DATA_TYPES | {FLOAT64}


class Node(gs.Node):  # type: ignore[misc]
    """A node that compares by identity and remembers the message it was read from."""

    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def __init__(
        self,
        op: str,
        name: str,
        attributes: Mapping[str, Any],
        inputs: Sequence[Tensor],
        outputs: Sequence[Tensor],
        *,
        domain: str,
        scope: Scope,
        source: onnx.NodeProto | None = None,
    ) -> None:
        super().__init__(op, name, dict(attributes), list(inputs), list(outputs), domain)
        self.scope = scope
        self.source = source
        self.origins: frozenset[str] = frozenset()
        """The names of the user's nodes whose work this one does."""
        self.removed = False
        self.bodies: list[Scope] = [v for v in self.attrs.values() if isinstance(v, gs.Graph)]

    def is_op(self, *op_types: str) -> bool:
        """Whether this is one of the named standard operators."""
        return self.op in op_types and not self.domain

    @property
    def is_plugin(self) -> bool:
        return bool(self.domain == PLUGIN_DOMAIN and self.op.startswith("Graft"))

    def input(self, index: int) -> Tensor | None:
        """An optional input: None when it is left out."""
        present = index < len(self.inputs) and self.inputs[index].name
        return self.inputs[index] if present else None

    def error(self, message: str) -> ModelError:
        return ModelError(f"node '{self.name}' ({self.op}): {message}")


class StoredValues(LazyValues):  # type: ignore[misc]
    """A weight that stays in its message until something reads it."""

    def __init__(self, tensor: onnx.TensorProto) -> None:
        self.tensor = tensor
        self.shape = tuple(tensor.dims)
        self.dtype = numpy_type(tensor.data_type)

    @property
    def is_readable(self) -> bool:
        return self.dtype is not None and self.tensor.data_location != onnx.TensorProto.EXTERNAL

    def load(self) -> Array:
        try:
            return onnx.numpy_helper.to_array(self.tensor)
        except (ValueError, TypeError) as error:
            raise ModelError(
                f"the data of tensor '{self.tensor.name}' does not fit its shape "
                f"{list(self.shape)}: {error}"
            ) from error


def make_constant(tensor: Tensor, values: StoredValues | Array) -> Tensor:
    tensor.to_constant(values)
    # Graphsurgeon has no public way to ask for a constant's values without loading them.
    tensor.stored = values if isinstance(values, StoredValues) else None
    return tensor


def stored_values(tensor: Tensor | None) -> StoredValues | None:
    return getattr(tensor, "stored", None)
