"""What `lower` writes for TensorRT, given to TensorRT with no plugin."""

import pytest

import trtgraft
from tests.onnx_patch.helpers import assert_close, run_lowered
from tests.onnx_patch.samples import NAMES, sample


@pytest.mark.engine
@pytest.mark.parametrize("name", NAMES)
def test_tensorrt_alone_computes_lowered_models(name):
    model, feeds = sample(name)
    with trtgraft.Session(model, plugins="none", tf32=False, optimization_level=0) as session:
        assert_close(list(session.run(feeds).values()), run_lowered(model, feeds), 1e-4)


@pytest.mark.rtx
@pytest.mark.parametrize("name", NAMES)
def test_rtx_builds_lowered_models(name, tmp_path):
    trtgraft.build(sample(name)[0], tmp_path / "m.engine", plugins="none", timing_cache=None)
    assert (tmp_path / "m.engine").read_bytes()[1:4] == b"trt"
