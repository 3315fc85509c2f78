import gc
import weakref

import numpy as np
import pytest

from trtgraft import cuda


@pytest.mark.gpu
def test_a_stream_outlives_its_memory_when_both_are_in_one_cycle(monkeypatch):
    released = []

    class Watched(cuda.Stream):
        def _release(self):
            released.append("stream")
            super()._release()

    release = cuda.DeviceMemory._release
    monkeypatch.setattr(
        cuda.DeviceMemory, "_release", lambda memory: (released.append("memory"), release(memory))
    )
    gc.collect()
    released.clear()
    stream = Watched()
    cycle = [stream, cuda.DeviceArray.empty((8,), np.dtype(np.float32), stream=stream.handle)]
    cycle.append(cycle)
    alive = weakref.ref(stream)
    del stream, cycle
    gc.collect()
    gc.collect()
    assert released == ["memory", "stream"]
    assert alive() is None
