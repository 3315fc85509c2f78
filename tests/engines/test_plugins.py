"""Each plugin inside a real engine, against the library's CPU path."""

import re

import numpy as np
import onnx
import pytest

from onnx_patch import patch
from tests.engines.models import LARGEST, SMALLEST, USUAL, assert_close, engine, on_cpu
from tests.engines.plugin_cases import BETWEEN_CONVOLUTIONS, CASES, between_convolutions, written
from tests.support.node_cases import node_cases

pytestmark = pytest.mark.engine

TOLERANCES = {"float32": 1e-4, "float16": 4e-3}
COPY_BESIDE_THE_PLUGIN = re.compile(
    r"Reformat.* (Tensor 0 to plugin|Output Tensor 0 to before|Input Tensor 0 to after)"
)


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("name", CASES)
def test_a_plugin_follows_dynamic_shapes(name, dtype):
    writer = written(name, dtype)
    with engine(writer.model(), **writer.profile()) as session:
        for sizes in (USUAL, SMALLEST, LARGEST, USUAL, USUAL):
            feeds = writer.feeds(sizes)
            assert_close(session.run(feeds), on_cpu(writer.model(), feeds), TOLERANCES[dtype])


@pytest.mark.parametrize("name", ["resize_to_a_carrier", "pad_to_carriers"])
def test_carriers_work_in_a_static_engine(name):
    writer = written(name)
    model, feeds = writer.model(USUAL), writer.feeds()
    with engine(model) as session:
        assert_close(session.run(feeds), on_cpu(model, feeds))


@pytest.mark.parametrize("case", node_cases(), ids=lambda case: case.name)
def test_onnx_node_case(case):
    if onnx.__version__ < "1.24" and re.search("down.*scales.*align_corners", case.name):
        pytest.skip("before 1.24, ONNX aligned the corners of a fractional output size")
    case = case.frozen()
    assert case.plugin in [node.op_type for node in patch(case.model, "all").model.graph.node]
    with engine(case.model, plugins="all") as session:
        case.check(session.run(case.feeds))


@pytest.fixture(scope="module")
def timings(tmp_path_factory):
    return tmp_path_factory.mktemp("timings") / "timing.cache"


@pytest.mark.parametrize("name", BETWEEN_CONVOLUTIONS)
def test_no_layout_copy_between_fp16_convolutions(name, timings):
    writer, sizes = between_convolutions(name, 64), {"n": 2, "h": 96, "w": 96}
    model, feeds = writer.model(sizes), writer.feeds(sizes)
    with engine(model, precision="fp16", optimization_level=2, timing_cache=timings) as session:
        assert_close(session.run(feeds), on_cpu(model, feeds, plugins="none"), 1e-2)
        layers = [layer for layer, _ in session.layer_times(feeds)]
    assert any("plugin" in layer for layer in layers)
    assert not list(filter(COPY_BESIDE_THE_PLUGIN.search, layers)), layers


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-4), ("fp16", 1e-2)])
@pytest.mark.parametrize("name", BETWEEN_CONVOLUTIONS)
def test_channel_counts_that_need_padding(name, precision, tolerance, timings):
    writer, sizes = between_convolutions(name, 21), {"n": 2, "h": 47, "w": 50}
    model, feeds = writer.model(sizes), writer.feeds(sizes)
    with engine(model, precision=precision, optimization_level=1, timing_cache=timings) as session:
        # Leaves NaN all over the scratch memory, where a plugin's padding channels will lie.
        session.run({key: np.full_like(x, np.nan) for key, x in feeds.items()})
        assert_close(session.run(feeds), on_cpu(model, feeds, plugins="none"), tolerance)
