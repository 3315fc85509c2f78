"""What `lower` writes for TensorRT, given to TensorRT with no plugin."""

import pytest

import trtgraft
from tests.onnx_patch.helpers import assert_close, one_node, run_lowered
from tests.onnx_patch.samples import NAMES, sample
from tests.support.onnx_models import noise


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


@pytest.mark.rtx
@pytest.mark.parametrize("precision", ["fp16", "bf16"])
@pytest.mark.parametrize("op", ["Conv", "ConvTranspose", "HardSwish", "LpNormalization"])
def test_rtx_builds_converted_models(op, precision, tmp_path):
    constants = {"w": noise(4, 4, 2, 2)} if op.startswith("Conv") else None
    model = one_node(op, {"x": noise(1, 4, 6, 6)}, constants, opset=17)
    trtgraft.build(model, tmp_path / "m.engine", precision=precision, timing_cache=None)
    assert (tmp_path / "m.engine").read_bytes()[1:4] == b"trt"
