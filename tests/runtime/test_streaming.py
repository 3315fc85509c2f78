"""`Session.stream`, and the copy on several threads."""

import ctypes
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from cuda.bindings.driver import CUDA_MEMCPY2D
from onnx.helper import make_node

import trtgraft
from tests.support.onnx_models import make_model, noise
from trtgraft._library import library


@pytest.fixture
def session():
    return trtgraft.Session(make_model([make_node("Neg", ["x"], ["y"])], {"x": (2,)}), "cpu")


def test_feeds_and_bare_arrays_are_answered_in_order(session):
    items = [noise(2, seed=seed) for seed in range(5)]
    given = [{"x": x} if index % 2 else x for index, x in enumerate(items)]
    np.testing.assert_array_equal([each["y"] for each in session.stream(given)], np.negative(items))
    assert list(session.stream([])) == []


def failing_camera():
    yield from (noise(2), noise(2))
    raise OSError("unplugged")


@pytest.mark.parametrize(
    ("items", "error"),
    [([noise(2), noise(2), noise(3), noise(2)], trtgraft.InputError), (failing_camera(), OSError)],
)
def test_what_came_before_an_error_is_answered(items, error, session):
    answers = []
    with pytest.raises(error):
        answers.extend(session.stream(items))
    assert len(answers) == 2


def uploaded(source, width=1 << 17, pitch=1 << 17, fails_at=None, is_pinned=False):
    """The status, and the sum of all that a stand-in for the driver was given, by place."""
    device, status = np.zeros_like(source), ctypes.c_int32()
    pinned = source if is_pinned else np.zeros_like(source)

    @ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_size_t, ctypes.c_size_t)
    def send(address, stream):
        copy = CUDA_MEMCPY2D(address)
        for row in range(copy.Height):
            given = ctypes.string_at(copy.srcHost + row * copy.srcPitch, copy.WidthInBytes)
            start = int(copy.dstDevice) + row * copy.dstPitch
            device[start : start + len(given)] += np.frombuffer(given, np.uint8)
        return 700 if int(copy.dstDevice) == fails_at else 0

    sizes, addresses = (source.size, width, pitch), (pinned.ctypes.data, source.ctypes.data)
    assert library().trtgraft_upload(0, *addresses, *sizes, None, send, status) == 0
    return status.value, device


def test_each_byte_is_sent_once_and_only_when_it_is_there_whoever_else_uploads():
    random = np.random.default_rng(0)
    sizes = [0, 1, 1 << 20, (1 << 20) + 1, *random.integers(1 << 23, size=20)]
    sources = [random.integers(1, 256, size, np.uint8) for size in sizes]
    with ThreadPoolExecutor(3) as pool:
        for source, (status, device) in zip(sources, pool.map(uploaded, sources), strict=True):
            assert status == 0
            np.testing.assert_array_equal(device, source)


@pytest.mark.parametrize("is_pinned", [False, True])
@pytest.mark.parametrize(("width", "pitch"), [(5760, 17280), (1001, 1003), (200_000, 500_001)])
def test_stripes_are_sent_and_nothing_between_them(width, pitch, is_pinned):
    for rest in (0, 1, width, width + 1):
        source = np.random.default_rng(0).integers(1, 256, 2**21 // pitch * pitch + rest, np.uint8)
        _, device = uploaded(source, width, pitch, is_pinned=is_pinned)
        np.testing.assert_array_equal(device, source * (np.arange(source.size) % pitch < width))


def test_the_drivers_first_error_is_kept():
    assert uploaded(np.ones(1 << 24, np.uint8), fails_at=0)[0] == 700
