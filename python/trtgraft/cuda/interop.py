"""Using other libraries' device arrays in place."""

from __future__ import annotations

from typing import Any

import ml_dtypes
import numpy as np

from trtgraft._operator import TensorView
from trtgraft.cuda import dlpack
from trtgraft.cuda.array import DeviceArray
from trtgraft.cuda.context import Context, current_context, primary_context
from trtgraft.cuda.driver import cu, require_driver
from trtgraft.cuda.streams import DEFAULT_STREAM_ALIAS, order_after, stream_handle
from trtgraft.errors import InputError


def _speaks_dlpack(value: Any) -> bool:
    return hasattr(value, "__dlpack_device__") and value.__dlpack_device__()[0] in (
        dlpack.CUDA,
        dlpack.CUDA_MANAGED,
    )


def is_device_array(value: object) -> bool:
    """Whether `value` is an array in GPU memory, of any library."""
    if isinstance(value, np.ndarray):
        return False
    return _speaks_dlpack(value) or hasattr(value, "__cuda_array_interface__")


def borrow(value: Any, stream: int) -> DeviceArray:
    """View a device array in place, keeping it alive. Work on `stream` waits for its values."""
    if isinstance(value, DeviceArray):
        value.hand_to(stream)
        return DeviceArray(value.view, value, value.context, stream)
    require_driver()
    # DLPack comes first: it has bfloat16, and PyTorch orders streams only there.
    if _speaks_dlpack(value):
        if getattr(value, "requires_grad", False):
            value = value.detach()
        try:
            capsule = value.__dlpack__(stream=int(stream) or DEFAULT_STREAM_ALIAS)
        except BufferError as error:
            raise InputError(f"The array cannot be shared: {error}") from error
        view = dlpack.read(capsule)
        return DeviceArray(view, (value, capsule), _owning_context(view), stream)
    interface = getattr(value, "__cuda_array_interface__", None)
    if interface is None:
        raise InputError(f"A {type(value).__name__} is not an array on the GPU.")
    view = _read_interface(interface)
    context = _owning_context(view)
    with context:
        # PyCUDA names no stream although its work may be queued on the default one.
        order_after(stream, stream_handle(interface.get("stream")))
    return DeviceArray(view, value, context, stream)


def context_of(array: Any) -> Context:
    """The context that can use a device array. Enter it with `with`."""
    return (array if isinstance(array, DeviceArray) else borrow(array, 0)).context


def _read_interface(interface: dict[str, Any]) -> TensorView:
    if interface.get("mask") is not None:
        raise InputError("Masked device arrays are not supported.")
    # The interface has no name for bfloat16, and its exporters write two raw bytes.
    typestr = interface["typestr"]
    dtype = np.dtype(ml_dtypes.bfloat16 if typestr[1:] == "V2" else typestr)
    shape = tuple(map(int, interface["shape"]))
    byte_strides = interface.get("strides")
    if byte_strides is None:
        strides = dlpack.dense_strides(shape)
    elif any(stride % dtype.itemsize for stride in byte_strides):
        raise InputError(f"Strides of {byte_strides} bytes are not whole {dtype} elements.")
    else:
        strides = tuple(int(stride) // dtype.itemsize for stride in byte_strides)
    return TensorView(int(interface["data"][0] or 0), dtype, shape, strides)


def _owning_context(view: TensorView) -> Context:
    current = current_context()
    if 0 in view.shape:
        return current
    kinds = cu.CUpointer_attribute
    with current:
        status, owner = cu.cuPointerGetAttribute(kinds.CU_POINTER_ATTRIBUTE_CONTEXT, view.pointer)
        handle = 0 if int(status) else int(owner or 0)
        if handle == current.handle:
            return current
        status, device = cu.cuPointerGetAttribute(
            kinds.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, view.pointer
        )
    if int(status):
        raise InputError(f"The array's address {view.pointer:#x} is not GPU memory.")
    if handle:
        return Context(handle, int(device))
    # Pooled and mapped memory belongs to a device, not to a context.
    return current if int(device) == current.device else primary_context(int(device))
