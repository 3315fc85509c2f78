"""Each plugin inside a real engine, against the library's CPU path."""

import functools
import re

import numpy as np
import onnx
import pytest

from onnx_patch import patch
from tests.engines.models import LARGEST, SMALLEST, USUAL, Together, assert_close, on_cpu
from tests.engines.plugin_cases import BETWEEN_CONVOLUTIONS, CASES, between_convolutions, written
from tests.support.node_cases import node_cases

pytestmark = pytest.mark.engine

TOLERANCES = {"float32": 1e-4, "float16": 4e-3}
# The repeats replay a CUDA graph.
SIZES = (USUAL, SMALLEST, LARGEST, USUAL, USUAL)


@pytest.fixture(scope="module", params=TOLERANCES)
def dynamic_runs(request):
    writers = {name: written(name, request.param) for name in CASES}
    models = {name: writer.model() for name, writer in writers.items()}
    together = Together(models, {name: writer.profile() for name, writer in writers.items()})
    feeds = [
        {name: writer.feeds(sizes, seed) for name, writer in writers.items()}
        for seed, sizes in enumerate(SIZES)
    ]
    return models, [(each, together.run(each)) for each in feeds], TOLERANCES[request.param]


@pytest.mark.parametrize("name", CASES)
def test_a_plugin_follows_dynamic_shapes(dynamic_runs, name):
    models, runs, tolerance = dynamic_runs
    for feeds, results in runs:
        expected = on_cpu(models[name], feeds[name])
        if name == "resize_and_argmax":
            # A weakly typed builder may choose fp32, which parts scores that tie in fp16.
            exact = on_cpu(written(name).model(), {"x": feeds[name]["x"].astype(np.float32)})
            (key,) = expected
            expected[key] = np.where(results[name][key] == exact[key], exact[key], expected[key])
        assert_close(results[name], expected, tolerance)


def test_carriers_work_in_a_static_engine():
    writers = {name: written(name) for name in ("resize_to_a_carrier", "pad_to_carriers")}
    models = {name: writer.model(USUAL) for name, writer in writers.items()}
    feeds = {name: writer.feeds() for name, writer in writers.items()}
    for name, results in Together(models).run(feeds).items():
        assert_close(results, on_cpu(models[name], feeds[name]))


@functools.cache
def node_results(opset):
    cases = [case.frozen() for case in node_cases() if case.model.opset_import[0].version == opset]
    together = Together({case.name: case.model for case in cases}, plugins="all")
    return together.run({case.name: case.feeds for case in cases})


@pytest.mark.parametrize("case", node_cases(), ids=lambda case: case.name)
def test_onnx_node_case(case):
    if onnx.__version__ < "1.24" and re.search("down.*scales.*align_corners", case.name):
        pytest.skip("before 1.24, ONNX aligned the corners of a fractional output size")
    patched = patch(case.frozen().model, "all").model
    assert case.plugin in [node.op_type for node in patched.graph.node]
    case.check(node_results(case.model.opset_import[0].version)[case.name])


@functools.cache
def between_convolutions_run(channels, side, precision):
    sizes = {"n": 2, "h": side, "w": side + 2}
    writers = {name: between_convolutions(name, channels) for name in BETWEEN_CONVOLUTIONS}
    models = {name: writer.model(sizes) for name, writer in writers.items()}
    feeds = {name: writer.feeds(sizes) for name, writer in writers.items()}
    together = Together(models, precision=precision, optimization_level=1)
    # Leaves NaN all over the scratch memory, where a plugin's padding channels will lie.
    together.run({name: {k: x * np.nan for k, x in each.items()} for name, each in feeds.items()})
    return models, feeds, together.run(feeds), together.layers(feeds)


@pytest.mark.parametrize("name", BETWEEN_CONVOLUTIONS)
def test_no_layout_copy_between_fp16_convolutions(name):
    models, feeds, results, layers = between_convolutions_run(64, 94, "fp16")
    assert_close(results[name], on_cpu(models[name], feeds[name], plugins="none"), 1e-2)
    beside = f"Tensor 0 to {name}/plugin|Output Tensor 0 to {name}/before|Input.* to {name}/after"
    assert f"{name}/plugin" in layers
    assert not [layer for layer in layers if re.search(f"Reformat.*({beside})", layer)]


@pytest.mark.parametrize("name", BETWEEN_CONVOLUTIONS)
@pytest.mark.parametrize(("precision", "tolerance"), [("fp16", 1e-2), ("fp32", 1e-4)])
def test_channel_counts_that_need_padding(name, precision, tolerance):
    models, feeds, results, _ = between_convolutions_run(21, 47, precision)
    assert_close(results[name], on_cpu(models[name], feeds[name], plugins="none"), tolerance)
