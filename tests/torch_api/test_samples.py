import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from samples import engine_gradient


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.engine)])
def test_gradient_descent_finds_the_shift(device):
    np.testing.assert_allclose(engine_gradient.align(device), engine_gradient.TRUE_SHIFT, atol=0.02)


@pytest.mark.slow
@pytest.mark.rtx
def test_the_flow_network_learns_builds_and_agrees(tmp_path):
    for module in ("torch", "onnxscript", "skimage"):
        pytest.importorskip(module)
    arguments = ["-m", "samples.train_flow", "--device=cpu", "--small", "--output", tmp_path]
    done = subprocess.run(
        [sys.executable, *arguments],
        capture_output=True,
        text=True,
        cwd=Path(__file__).parents[2],
        env=os.environ | {"TRTGRAFT_HOST": "rtx"},
    )
    assert done.returncode == 0, done.stderr
    before, after = map(float, re.search(r"(\S+) pixels before, (\S+) after", done.stdout).groups())
    assert after < before / 2
    assert b"GraftDeformConv" in (tmp_path / "tiny_flow.engine").read_bytes()
    assert "agrees with ONNX Runtime" in done.stdout
