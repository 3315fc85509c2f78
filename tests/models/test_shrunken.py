"""A shrunken copy of each model of the benchmark is patched, checked on the CPU and built."""

import numpy as np
import onnx
import pytest

import trtgraft
from benchmarks.whole_models.catalogue import MODELS
from benchmarks.whole_models.engines import error
from tests.models.shrunken import inputs_of, outputs_of, shrunken
from tests.runtime.test_rtx_builds import in_rtx, plan_of  # noqa: F401
from tests.support.onnx_models import noise, run_onnxruntime

FLOORS = [name for name, model in MODELS.items() if model.has_floor]


def in_float32(model):
    """ONNX Runtime has no GridSample for the float64 positions that the exporter leaks."""
    for attribute in (attribute for node in model.graph.node for attribute in node.attribute):
        if attribute.name == "to" and attribute.i == onnx.TensorProto.DOUBLE:
            attribute.i = onnx.TensorProto.FLOAT
        elif attribute.t.data_type == onnx.TensorProto.DOUBLE:
            values = onnx.numpy_helper.to_array(attribute.t).astype(np.float32)
            attribute.t.CopyFrom(onnx.numpy_helper.from_array(values))
    return model


def allowed(name, error):
    """A value that rounds to the next int8 tips many more, whatever made it do so."""
    return 0.06 if name.endswith("_int8") else error


@pytest.mark.parametrize("name", MODELS)
def test_outputs_follow_the_input_and_do_not_amplify_rounding(name):
    model, feeds, expected = (
        in_float32(onnx.load(shrunken(name))),
        inputs_of(name),
        outputs_of(name),
    )

    def change(alter):
        altered = {key: alter(array, seed) for seed, (key, array) in enumerate(feeds.items())}
        return error(dict(zip(expected, run_onnxruntime(model, altered), strict=True)), expected)

    # Four times the most that fp16 rounds by.
    nudge = 2e-3
    nudged = change(lambda array, seed: array * (1 + nudge * noise(*array.shape, seed=seed)))
    assert nudged < allowed(name, 4 * nudge)
    assert change(lambda array, seed: noise(*array.shape, seed=seed)) > 0.05


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(("precision", "most"), [("fp32", 1e-4), ("fp16", 5e-3)])
def test_patched_on_the_cpu_as_in_pytorch(name, precision, most):
    with trtgraft.Session(shrunken(name), "cpu", plugins="all", precision=precision) as session:
        assert error(session.run(inputs_of(name)), outputs_of(name)) < allowed(name, most)


@pytest.mark.parametrize("name", MODELS)
def test_compare_passes_on_the_cpu(name):
    comparison = trtgraft.compare(
        shrunken(name), inputs=inputs_of(name), device="cpu", plugins="all"
    )
    assert comparison.passed, comparison.to_dict()


@pytest.mark.rtx
@pytest.mark.parametrize("name", MODELS)
def test_builds_with_its_plugins(in_rtx, name):  # noqa: F811
    profile = MODELS[name].profile(inputs_of(name))
    plan = in_rtx(plan_of, shrunken(name), plugins="all", precision="fp16", **profile)
    assert (b"Graft" in plan) == (name != "vit")


@pytest.mark.parametrize("name", FLOORS)
def test_a_floor_lacks_only_the_sampling(name):
    whole, floor = (onnx.load(shrunken(name, floor)) for floor in (False, True))
    sampling = {"GridSample", "GatherND"}
    assert sampling & {node.op_type for node in whole.graph.node}
    assert not sampling & {node.op_type for node in floor.graph.node}
    assert [each.type for each in floor.graph.input] == [each.type for each in whole.graph.input]
    assert len(floor.graph.output) == len(whole.graph.output)
