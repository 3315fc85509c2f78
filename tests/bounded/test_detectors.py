"""Detectors as their libraries export them, on the CPU path and in TensorRT-RTX's builder."""

import re
import shlex

import onnx
import pytest

pytest.importorskip("torchvision")

import onnx_patch
import trtgraft
from tests.bounded import graphs
from tests.bounded.test_graphs import assert_static_inside
from tests.engines.models import Writer
from tests.onnx_patch.helpers import assert_close
from tests.runtime.test_rtx_builds import in_rtx, plan_of  # noqa: F401
from tests.support import detectors
from tests.support.onnx_models import op_types
from trtgraft import BuildError


def loaded(name):
    if name in detectors.ULTRALYTICS:
        pytest.importorskip("ultralytics")
    return detectors.buildable(name)


@pytest.mark.parametrize("name", detectors.ALL)
def test_values(name):
    model = loaded(name)
    with trtgraft.Session(model, "cpu") as session:
        for feeds, expected in detectors.cases(name):
            assert_close(detectors.found(name, session.run(feeds).values()), expected, 1e-4)
    patched = onnx_patch.patch(model)
    assert not patched.report.obstacles
    assert_static_inside(patched.model)


@pytest.mark.parametrize(("name", "count"), [("faster_rcnn", 1), ("mask_rcnn", 2)])
def test_a_pyramid_is_pooled_by_one_plugin(name, count):
    ops = op_types(onnx_patch.patch(loaded(name)).model)
    assert ops.count("GraftRoiAlign") == count and "ScatterElements" not in ops


@pytest.mark.rtx
@pytest.mark.parametrize("name", detectors.ALL)
def test_rtx_builds(in_rtx, name):  # noqa: F811
    assert b"GraftNonZero" in in_rtx(plan_of, loaded(name), precision="fp16")


@pytest.mark.rtx
@pytest.mark.parametrize("step", graphs.STEPS, ids=lambda step: step.__name__)
def test_rtx_builds_each_step(in_rtx, step):  # noqa: F811
    assert b"GraftNonZero" in in_rtx(plan_of, graphs.Random(1, steps=[step]).model())


@pytest.mark.rtx
def test_a_failure_suggests_outputs_that_build(in_rtx):  # noqa: F811
    model = onnx.load(detectors.exported("mask_rcnn"))
    with pytest.raises(BuildError, match="Loop node") as failure:
        in_rtx(plan_of, model)
    message = str(failure.value)
    assert not re.search("NonZero|Trace the model", message)
    names = shlex.split(message.rpartition("add: ")[2])[1::2]
    assert names == [output.name for output in loaded("mask_rcnn").graph.output]
    assert in_rtx(plan_of, model, outputs=names)


@pytest.mark.rtx
@pytest.mark.parametrize(("before", "after", "is_suggested"), [(3, 1, True), (1, 3, False)])
def test_a_cut_is_suggested_if_it_keeps_most_of_the_model(in_rtx, before, after, is_suggested):  # noqa: F811
    w = Writer()
    x = w.input("x", (3, 3))
    for op in ["Sin"] * before + ["Det"] + ["Cos"] * after:
        x = w.node(op, x)
    with pytest.raises(BuildError, match="Det node") as failure:
        in_rtx(plan_of, w.output(x).model())
    assert str(failure.value).endswith(f"add: --outputs Sin{before - 1}_0") == is_suggested
