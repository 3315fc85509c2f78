"""Every case through the graph that `patch` writes, on the CPU."""

import contextlib
import copy
import random

import pytest

import onnx_patch
import trtgraft
from tests.engines.models import LARGEST, SMALLEST, USUAL
from tests.onnx_patch.test_damaged_models import damage
from tests.rewrites.cases import FAMILIES, check
from tests.support.onnx_models import run_onnxruntime

CASES = {f"{family}: {n}": c for family, write in FAMILIES.items() for n, c in write().items()}


@pytest.mark.parametrize("name", CASES)
def test_the_patched_model_gives_the_right_values(name):
    case = CASES[name]
    with trtgraft.Session(case.model, "cpu") as session:
        for feeds in map(case.feeds, (SMALLEST, USUAL, LARGEST)):
            check(case, feeds, session.run(feeds))


@pytest.mark.parametrize("name", CASES)
def test_the_same_with_static_shapes(name):
    case = CASES[name]
    feeds = case.feeds(USUAL)
    shapes = {key: value.shape for key, value in feeds.items()}
    with trtgraft.Session(case.model, "cpu", opt_shapes=shapes) as session:
        check(case, feeds, session.run(feeds))


@pytest.mark.parametrize("name", CASES)
def test_a_patched_model_needs_no_more_mends(name):
    assert not onnx_patch.patch(onnx_patch.patch(CASES[name].model).model).report.mends


@pytest.mark.parametrize("name", FAMILIES["third_party"]())
def test_lower_writes_third_party_nodes_in_standard_onnx(name):
    case = FAMILIES["third_party"]()[name]
    feeds, lowered = case.feeds(USUAL), onnx_patch.lower(case.model)
    names = [info.name for info in lowered.graph.output]
    check(case, feeds, dict(zip(names, run_onnxruntime(lowered, feeds), strict=True)))


@pytest.mark.parametrize("family", FAMILIES)
def test_only_model_errors_escape_from_a_damaged_case(family):
    chance = random.Random(family)
    for case in chance.choices(list(FAMILIES[family]().values()), k=40):
        model = copy.deepcopy(case.model)
        damage(model, chance)
        with contextlib.suppress(onnx_patch.ModelError):
            onnx_patch.lower(onnx_patch.patch(model).model)
