"""DeviceArray against CuPy and PyTorch, on a GPU."""

import gc
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest

from trtgraft import CudaError, InputError, cuda
from trtgraft.cuda.memory import copy_on_device

pytestmark = pytest.mark.gpu

VALUES = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
# Long enough that the host runs ahead of the device, and an unordered read sees old values.
BUSY_CYCLES = 100_000_000


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")


@pytest.mark.parametrize(
    "array",
    [
        VALUES,
        VALUES.transpose(2, 0, 1),
        VALUES[:, ::-1, ::2],
        VALUES[:0],
        np.array(7),
        VALUES > 5,
        VALUES.astype(ml_dtypes.bfloat16),
    ],
    ids=["dense", "transposed", "sliced", "empty", "scalar", "bool", "bfloat16"],
)
def test_a_round_trip(array):
    back = cuda.DeviceArray.from_numpy(array).numpy()
    assert (back.dtype, back.shape) == (array.dtype, array.shape)
    assert back.tobytes() == array.tobytes()


def test_cupy_shares_memory_both_ways(cupy):
    ours = cuda.DeviceArray.from_numpy(VALUES.transpose(1, 2, 0))
    for theirs in (cupy.asarray(ours), cupy.from_dlpack(ours)):
        assert theirs.data.ptr == ours.pointer
        np.testing.assert_array_equal(theirs.get(), VALUES.transpose(1, 2, 0))
    sliced = cupy.asarray(VALUES)[1:, ::-1]
    borrowed = cuda.borrow(sliced, 0)
    assert borrowed.pointer == sliced.data.ptr
    np.testing.assert_array_equal(borrowed.numpy(), VALUES[1:, ::-1])


@pytest.mark.parametrize("name", ["float32", "bfloat16", "int64", "bool"])
def test_torch_shares_memory_both_ways(torch, name):
    tensor = torch.from_numpy(VALUES).cuda().to(getattr(torch, name)).permute(2, 0, 1)
    borrowed = cuda.borrow(tensor, 0)
    assert (borrowed.dtype.name, borrowed.strides) == (name, tensor.stride())
    back = torch.from_dlpack(borrowed)
    assert back.data_ptr() == tensor.data_ptr()
    assert back.dtype == tensor.dtype and torch.equal(back, tensor)


def test_what_counts_as_a_device_array(torch):
    assert cuda.is_device_array(torch.ones(2, device="cuda", requires_grad=True))
    assert not cuda.is_device_array(torch.ones(2))
    assert not cuda.is_device_array(torch.ones(2).pin_memory())
    assert cuda.borrow(torch.ones(2, device="cuda", requires_grad=True), 0).shape == (2,)


def test_a_consumer_keeps_the_memory(torch):
    tensor = torch.from_dlpack(cuda.DeviceArray.from_numpy(VALUES))
    gc.collect()
    others = [cuda.DeviceArray.from_numpy(-VALUES) for _ in range(4)]
    assert tensor.data_ptr() not in [other.pointer for other in others]
    np.testing.assert_array_equal(tensor.cpu().numpy(), VALUES)


def test_borrowing_waits_for_the_producer(torch):
    tensor, ours = torch.zeros(8, device="cuda"), cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(BUSY_CYCLES)
        borrowed = cuda.borrow(tensor.fill_(1), cuda.stream_handle(ours))
    np.testing.assert_array_equal(borrowed.numpy(), np.ones(8))


@pytest.mark.parametrize("protocol", ["dlpack", "array interface"])
def test_a_consumer_waits_for_the_values(torch, protocol):
    stream = torch.cuda.Stream()
    source = cuda.DeviceArray.from_numpy(VALUES)
    target = cuda.DeviceArray.from_numpy(0 * VALUES, stream)
    with torch.cuda.stream(stream):
        torch.cuda._sleep(BUSY_CYCLES)
    copy_on_device(target.pointer, source.pointer, source.nbytes, target.stream)
    take = (
        torch.from_dlpack if protocol == "dlpack" else lambda x: torch.as_tensor(x, device="cuda")
    )
    np.testing.assert_array_equal(take(target).cpu().numpy(), VALUES)


@pytest.mark.parametrize("side_stream", [False, True])
def test_memory_is_not_reused_under_a_consumer(torch, side_stream):
    ours = cuda.Stream()
    with torch.cuda.stream(torch.cuda.Stream() if side_stream else None):
        tensor = torch.from_dlpack(cuda.DeviceArray.from_numpy(VALUES, ours))
        torch.cuda._sleep(BUSY_CYCLES)
        kept = tensor.clone()
        del tensor
        cuda.DeviceArray.from_numpy(-VALUES, ours)
        np.testing.assert_array_equal(kept.cpu().numpy(), VALUES)


def test_stream_handles_of_other_libraries(torch, cupy):
    first, second = torch.cuda.Stream(), cupy.cuda.Stream(non_blocking=True)
    assert cuda.stream_handle(first) == first.cuda_stream
    assert cuda.stream_handle(second) == second.ptr


def test_a_host_address_is_refused():
    class Liar:
        __cuda_array_interface__ = VALUES.__array_interface__

    with pytest.raises(InputError, match="not GPU memory"):
        cuda.borrow(Liar(), 0)


def test_an_array_works_on_a_thread_with_no_context():
    array = cuda.DeviceArray.from_numpy(VALUES)
    with ThreadPoolExecutor(1) as thread:
        np.testing.assert_array_equal(thread.submit(array.numpy).result(), VALUES)


def test_running_out_of_memory_is_not_fatal():
    with pytest.raises(CudaError, match="OUT_OF_MEMORY") as raised:
        cuda.DeviceMemory(2 * cuda.device_info().memory)
    assert not raised.value.fatal
    np.testing.assert_array_equal(cuda.DeviceArray.from_numpy(VALUES).numpy(), VALUES)


def test_a_graph_replays_what_it_captured():
    stream = cuda.Stream()
    source, target = cuda.DeviceArray.from_numpy(VALUES), cuda.DeviceArray.from_numpy(0 * VALUES)

    def enqueue():
        copy_on_device(target.pointer, source.pointer, source.nbytes, stream.handle)
        return True

    graph = cuda.Graph.capture(stream.handle, enqueue)
    assert not target.numpy().any()
    graph.launch(0)
    np.testing.assert_array_equal(target.numpy(), VALUES)
