"""`compare --answers`, with no GPU and no TensorRT."""

import numpy as np
import onnx
import pytest

import trtgraft
from tests.support.cli import run_cli
from tests.support.onnx_models import noise, run_onnxruntime


def answer(path, feeds):
    model = onnx.load(path)
    names = [output.name for output in model.graph.output]
    return dict(zip(names, run_onnxruntime(model, feeds), strict=True))


@pytest.fixture
def right(model, inputs, monkeypatch):
    monkeypatch.setattr("trtgraft.tensorrt.installed.installed_kinds", list)
    return answer(model, dict(np.load(inputs)))


@pytest.fixture
def judge(model, inputs, folder):
    def run(answers, *flags):
        np.savez(folder / "out.npz", **answers)
        return run_cli(
            "compare", model, "--inputs", inputs, "--answers", folder / "out.npz", *flags
        )

    return run


def test_right_rounded_and_wrong_answers(right, judge, folder):
    rounded = {name: array * (1 + noise(*array.shape) / 150) for name, array in right.items()}
    assert judge(right, "--report", folder / "page.html").status == 0
    assert (judge(rounded, "--fp16").status, judge(rounded).status) == (0, 1)
    assert judge({name: array[..., ::-1] for name, array in right.items()}, "--fp16").status == 1
    assert judge({name: array.ravel() for name, array in right.items()}).status == 1


def test_each_set_has_its_own_answers(model, right, inputs):
    other = {"x": noise(1, 4, 12, 16, seed=5)}
    answers = [right, answer(model, other)]
    assert trtgraft.compare(model, inputs=[inputs, other], answers=answers).passed
    assert trtgraft.compare(model, inputs=[other, inputs], answers=answers).failed
    with pytest.raises(trtgraft.InputError, match="2 set"):
        trtgraft.compare(model, inputs=[other, inputs], answers=right)


def test_answers_that_cannot_be_judged(model, right, judge, folder):
    assert "lack the output" in judge({"arr_0": noise(2)}).stderr
    assert "not numbers" in judge(dict.fromkeys(right, "text")).stderr
    assert "--inputs" in run_cli("compare", model, "--answers", folder / "out.npz").stderr
    assert "overwrite" in judge(right, "--report", folder / "out.npz").stderr
