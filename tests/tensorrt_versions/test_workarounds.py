"""A rewritten model is valid ONNX with the same values, and TensorRT takes it."""

import contextlib
import copy
import functools
import itertools
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

import onnx_patch
from benchmarks.node_tests.cases import Case, all_cases, in_groups
from benchmarks.node_tests.trial import BUILT, REFUSED, difference, try_cases
from onnx_patch import pipeline
from onnx_patch.catalogue import import_graph
from onnx_patch.releases import Release, Releases
from onnx_patch.target import Options, Target
from onnx_patch.tensorrt import composites, older_spellings, spellings
from tests.onnx_patch.helpers import assert_close, check_valid, one_node
from tests.onnx_patch.test_damaged_models import damage
from tests.runtime.test_rtx_builds import in_rtx, plan_of  # noqa: F401
from tests.support.onnx_models import attributes_of, noise, op_types, run_onnxruntime
from tests.support.workarounds import work_around
from tests.tensorrt_versions.models import CASES

OWN_FAULTS = (
    composites.AFFINE_GRID,
    *composites.FAULTS,
    # A plugin takes every RoiAlign here.
    *(fault for fault in spellings.FAULTS if fault.op_types != ["RoiAlign"]),
    *(fault for fault in older_spellings.FAULTS if fault.workaround.is_standard),
)


def expected(model, feeds):
    # ONNX Runtime refuses an empty `sizes` too.
    if op_types(model) == ["Resize"]:
        return [feeds["x"].repeat(2, 2).repeat(2, 3)]
    # Over no axes, ONNX Runtime 1.23 skips the step that is no reduction, such as L1's Abs.
    if op_types(model)[0].startswith("Reduce"):
        return ReferenceEvaluator(model).run(None, feeds)
    return run_onnxruntime(model, feeds)


def shapes_of(feeds):
    return {name: value.shape for name, value in feeds.items()}


@pytest.mark.parametrize("name", CASES)
def test_the_workaround_keeps_the_values(name):
    reason, model, feeds = CASES[name]
    result = onnx_patch.patch(model, "required")
    assert any(reason in entry.reason for entry in result.report.mends), result.report
    assert not result.report.obstacles
    check_valid(result.model)
    assert_close(run_onnxruntime(result.model, feeds), expected(model, feeds))
    assert not onnx_patch.patch(result.model, "required").report.mends


@pytest.mark.parametrize("name", CASES)
def test_a_damaged_node_raises_only_a_model_error(name):
    chance = random.Random(name)
    for _ in range(30):
        damage(model := copy.deepcopy(CASES[name][1]), chance)
        with contextlib.suppress(onnx_patch.ModelError):
            pipeline.run(model, Target(Options(precision="fp16")))


@pytest.mark.parametrize("scale", ["", "text"])
def test_a_norm_with_no_usable_scale_is_left_for_tensorrt(scale):
    feeds, constants = {"x": noise(2, 1)}, {"text": np.array(["a"], object)}
    model = one_node("LayerNormalization", feeds, constants, order=["x", scale])
    assert op_types(onnx_patch.patch(model).model) == ["LayerNormalization"]


@pytest.mark.rtx
@pytest.mark.parametrize("name", CASES)
def test_rtx_builds_the_model(in_rtx, name):  # noqa: F811
    _, model, feeds = CASES[name]
    assert in_rtx(plan_of, model, plugins="none", opt_shapes=shapes_of(feeds))


@pytest.mark.rtx
def test_rtx_builds_a_resize_of_some_axes_of_a_dynamic_input(in_rtx):  # noqa: F811
    feeds, order = {"x": noise(1, 2, 4, 4)}, ["x", "", "", "sizes"]
    model = one_node("Resize", feeds, {"sizes": [8, 8]}, order=order, axes=[2, 3], dynamic=True)
    assert in_rtx(plan_of, model, min_shapes="x:1x2x4x4", max_shapes="x:2x2x6x6")


def in_few_engines():
    cases = []
    for index, (_, dynamic, feeds) in enumerate(CASES.values()):
        model = copy.deepcopy(dynamic)
        for info in model.graph.input:
            for dim, extent in zip(
                info.type.tensor_type.shape.dim, feeds[info.name].shape, strict=True
            ):
                dim.dim_value = extent
        names = [info.name for info in model.graph.output]
        outputs = dict(zip(names, expected(model, feeds), strict=True))
        cases.append(Case(f"case{index}", op_types(model)[-1], model, feeds, outputs, False))
    return in_groups(cases, len(cases))


@pytest.mark.engine
def test_engines_give_the_values():
    results = [result for group in in_few_engines() for result in try_cases(group, run=True)]
    assert len(results) == len(CASES)
    assert [result for result in results if result.outcome not in BUILT] == []


def builds(report):
    return all("`trtgraft build`" in obstacle.advice for obstacle in report.obstacles)


@functools.cache
def sample_of_node_tests():
    """The first case of each operator, and of each workaround and obstacle that it meets."""
    chosen = {}
    for case in all_cases():
        if case.is_expanded or case.op_type == "Not":
            continue
        report = onnx_patch.patch(case.model, "required").report
        for reason in ("", *(each.reason for each in (*report.mends, *report.obstacles))):
            chosen.setdefault((case.op_type, reason, builds(report)), case)
    return list({case.name: case for case in chosen.values()}.values())


def test_onnxs_node_tests_keep_their_values_and_reach_every_mend():
    reasons = [e.reason for _, m, _ in CASES.values() for e in onnx_patch.patch(m).report.mends]
    for case in sample_of_node_tests():
        result = onnx_patch.patch(case.model, "required")
        if (
            builds(result.report)
            and result.report.mends
            and not any(e.replaced for e in result.report.entries)
        ):
            reasons += [entry.reason for entry in result.report.mends]
            outputs = map(np.asarray, ReferenceEvaluator(result.model).run(None, case.feeds))
            assert not difference(case, dict(zip(case.expected, outputs, strict=True)))
    assert {f"{fault.reason}; now {fault.workaround.how}" for fault in OWN_FAULTS} <= set(reasons)


def unexpected_outcomes(groups):
    results = (result for group in groups for result in try_cases(group))
    return [result for result in results if result.outcome not in (*BUILT, REFUSED)]


@pytest.mark.rtx
@pytest.mark.slow
def test_each_node_test_builds_or_is_refused_by_name(in_rtx):  # noqa: F811
    assert in_rtx(unexpected_outcomes, in_groups(sample_of_node_tests(), 24)) == []


@pytest.mark.parametrize(
    ("release", "remains"),
    [
        (Release((8, 6)), False),
        (Release((10, 14)), False),
        (Release((10, 15)), True),
        (Release((11, 1)), True),
        (Release((1, 7), is_rtx=True), True),
    ],
    ids=str,
)
def test_a_release_that_has_the_operator_keeps_it(release, remains):
    graph = import_graph(
        one_node("RMSNormalization", {"x": noise(2, 3)}, {"g": noise(3)}, opset=23)
    )
    work_around(graph, release)
    assert any(node.op == "RMSNormalization" for node in graph.nodes()) == remains


def test_roi_align_states_the_ratio_that_the_parser_would_take_for_1():
    feeds = {"x": noise(1, 2, 8, 8), "rois": np.float32([[0, 0, 6, 7]]), "images": np.int64([0])}
    model = one_node("RoiAlign", feeds)
    patched = onnx_patch.patch(model, keep="roi_align").model
    assert attributes_of(patched, "RoiAlign") == {"sampling_ratio": 0}
    assert_close(run_onnxruntime(patched, feeds), run_onnxruntime(model, feeds))


def test_a_patched_file_gets_no_workaround_that_is_not_valid_onnx():
    model = one_node("ReduceMean", {"x": noise(2, 3)}, {"axes": [1]}, opset=18)
    result = onnx_patch.patch(model)
    check_valid(result.model)
    assert op_types(result.model) == ["ReduceMean"]
    (obstacle,) = result.report.obstacles
    assert obstacle.reason.startswith("TensorRT 8.6 silently misreads")
    assert "`trtgraft build`" in obstacle.advice


@pytest.mark.parametrize(
    ("releases", "text"),
    [
        (Releases(rtx=True), "TensorRT"),
        (Releases(last=(8, 6)), "TensorRT 8.6"),
        (Releases((10, 0), (10, 8)), "TensorRT 10.0 to 10.8"),
        (Releases((10, 1), rtx=True), "TensorRT 10.1 and later and RTX"),
        (Releases(None, rtx=True), "TensorRT-RTX"),
    ],
)
def test_reasons_name_their_versions(releases, text):
    assert str(releases) == text


def test_the_manuals_table_is_current():
    script = Path(__file__).parents[2] / "scripts" / "tensorrt-table"
    done = subprocess.run([sys.executable, script, "--check"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("op", ["MaxPool", "AveragePool"])
def test_ceil_mode_keeps_its_values_at_every_extent(op):
    torch = pytest.importorskip("torch")
    windows = itertools.product((2, 3), (2, 3), (0, 1), (0, 1)[: 1 + (op == "AveragePool")])
    for size, stride, pad, counted in windows:
        settings = {"kernel_shape": [size], "strides": [stride], "pads": [pad, pad], "ceil_mode": 1}
        settings |= {"count_include_pad": 1} if counted else {}
        model = one_node(op, {"x": noise(1, 2, 5)}, dynamic=True, opset=22, **settings)
        patched = onnx_patch.patch(model).model
        pool = getattr(torch.nn.functional, "max_pool1d" if op == "MaxPool" else "avg_pool1d")
        more = {} if op == "MaxPool" else {"count_include_pad": bool(counted)}
        for x in (noise(1, 2, extent) for extent in range(3, 9)):
            wanted = pool(torch.from_numpy(x), size, stride, pad, ceil_mode=True, **more)
            assert_close(run_onnxruntime(patched, {"x": x}), [wanted])
