"""The default check cries no wolf at trained weights, on the pictures that it makes up."""

import onnx
import pytest

import trtgraft
from tests.models.pretrained import pretrained
from trtgraft.building.options import BuildOptions
from trtgraft.inputs import resolve_inputs
from trtgraft.searching.ranges import keep_in_range

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("name", ["resnet18", "detr", "dinov2"])]


def test_fp16_passes_on_the_cpu_and_would_get_no_repair(name):
    model = onnx.load(pretrained(name))
    result = trtgraft.compare(model, device="cpu", precision="fp16")
    assert result.passed
    assert not any("proves little" in check.summary for check in result.cases[0].checks)
    assert keep_in_range(model, resolve_inputs(model, BuildOptions()).sets.values()) is None


@pytest.mark.engine
def test_an_fp16_engine_passes_with_no_repair(name, tmp_path):
    options = {"precision": "fp16", "optimization_level": 0, "repair_seconds": 0, "tune": False}
    assert trtgraft.build(pretrained(name), tmp_path / "engine", **options).check.passed
