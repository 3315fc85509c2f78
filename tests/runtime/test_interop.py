"""What can be checked of device arrays with no driver."""

import ctypes
import gc
import weakref
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest

from trtgraft import InputError, MissingError, cuda
from trtgraft._operator import TensorView
from trtgraft.cuda import dlpack


class Owner:
    pass


@pytest.mark.parametrize("dtype", ["f2", "f4", "i8", "u1", "?", "c16"])
def test_reading_a_capsule_of_numpy(dtype):
    array = np.zeros((4, 5, 6), dtype)[1:, ::2].transpose(2, 0, 1)
    view = dlpack.read(array.__dlpack__())
    assert view == TensorView(array.ctypes.data, array.dtype, (6, 3, 3), (1, 30, 12))


@pytest.mark.parametrize("dtype", [np.float32, np.bool_, np.complex128, ml_dtypes.bfloat16])
@pytest.mark.parametrize(("shape", "strides"), [((2, 3), (1, 2)), ((), ()), ((0, 3), (3, 1))])
def test_a_written_capsule_reads_back(dtype, shape, strides):
    view = TensorView(0 if 0 in shape else 4096, np.dtype(dtype), shape, strides)
    assert dlpack.read(dlpack.write(view, 0, None)) == view


def test_a_capsule_names_its_gpu_and_keeps_its_owner():
    owner = Owner()
    alive = weakref.ref(owner)
    capsule = dlpack.write(TensorView(4096, np.dtype("f4"), (2,), (1,)), 3, owner)
    device = (ctypes.c_int32 * 2).from_address(dlpack._capsule_pointer(capsule, b"dltensor") + 8)
    assert list(device) == [dlpack.CUDA, 3]
    del owner
    gc.collect()
    assert alive() is not None
    del capsule
    assert alive() is None


@pytest.mark.parametrize(
    ("stream", "handle"),
    [
        (None, 0),
        (1, 0),
        (4096, 4096),
        (SimpleNamespace(handle=4096), 4096),
        (SimpleNamespace(ptr=4096), 4096),
        (SimpleNamespace(cuda_stream=0), 0),
        (SimpleNamespace(__cuda_stream__=lambda: (0, 4096)), 4096),
    ],
)
def test_stream_handles(stream, handle):
    assert cuda.stream_handle(stream) == handle


def test_a_handle_keeps_its_stream():
    stream = Owner()
    stream.handle = 4096
    alive, handle = weakref.ref(stream), cuda.stream_handle(cuda.stream_handle(stream))
    del stream
    assert alive().handle == handle


@pytest.mark.parametrize("stream", ["default", -1, True, np.zeros(2)])
def test_what_is_not_a_stream(stream):
    with pytest.raises(InputError, match="stream must be"):
        cuda.stream_handle(stream)


def test_host_values_are_not_device_arrays():
    assert not any(map(cuda.is_device_array, (np.zeros(2), [1.0], 3, None)))
    assert cuda.is_device_array(SimpleNamespace(__cuda_array_interface__={}))


def test_a_missing_driver_is_said_plainly():
    if cuda.is_available():
        pytest.skip("this machine has a GPU")
    with pytest.raises(MissingError, match="needs a GPU"):
        cuda.DeviceArray.empty((2,), np.float32)
