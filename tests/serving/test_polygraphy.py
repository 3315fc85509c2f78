"""Polygraphy's own command line, with our rules and our plugins."""

import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from numpy.testing import assert_allclose

import onnx_patch
import trtgraft
from tests.serving.support import parse
from trtgraft.integrations import polygraphy_plugin_dir
from trtgraft.tensorrt import find_tensorrt

_MAIN = "import sys; from polygraphy.tools import main; sys.exit(main())"


def polygraphy(*arguments: object, **env: str) -> str:
    command = [sys.executable, "-c", _MAIN, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | env)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


def model() -> onnx.ModelProto:
    """Plugins in a chain, one of them fused, and one sized by another's result."""
    return parse(
        """(float[2, 4, h, w] x, float[2, 6, 7, 2] grid)
        => (float[2, 4, p, q] y, float[2, 4, 6, 7] z)
        <float[4] scales = {1, 1, 2, 2}, int64[8] pads = {0, 0, 1, 2, 0, 0, 2, 1}> {
            padded = Pad<mode = "reflect">(x, pads)
            large = Resize<mode = "cubic">(padded, , scales)
            size = Shape(large)
            matched = Resize<mode = "linear", antialias = 1>(x, , , size)
            y = Add(matched, large)
            z = GridSample<mode = "linear">(y, grid)
        }""",
        opset=20,
    )


def assert_computes_the_original(path: Path) -> None:
    random = np.random.default_rng(0)
    feeds = {"x": random.random((2, 4, 5, 9), "f"), "grid": random.random((2, 6, 7, 2), "f")}
    expected = onnxruntime.InferenceSession(model().SerializeToString()).run(None, feeds)
    onnx.checker.check_model(path)
    with trtgraft.Session(path, "cpu", plugins="required") as session:
        for actual, wanted in zip(session.run(feeds).values(), expected, strict=True):
            assert_allclose(actual, wanted, atol=1e-5)


def operators(patched: onnx.ModelProto) -> Counter[str]:
    return Counter(node.op_type for node in patched.graph.node)


def test_match_then_replace_all_or_some(tmp_path: Path) -> None:
    yaml = pytest.importorskip("yaml")
    source, config, replaced = (tmp_path / n for n in ("m.onnx", "config.yaml", "replaced.onnx"))
    onnx.save(model(), source)
    arguments = (source, "--plugin-dir", polygraphy_plugin_dir())

    polygraphy("plugin", "match", *arguments, TRTGRAFT_PLUGINS="all")
    assert "not all instances" not in polygraphy("plugin", "replace", *arguments)
    assert operators(onnx.load(replaced)) == operators(onnx_patch.patch(model(), "all").model)
    assert_computes_the_original(replaced)

    matches = yaml.safe_load(config.read_text())
    matches["instances"] = [
        match for match in matches["instances"] if match["attributes"]["plugin"] != "GraftPad"
    ][::-1]
    config.write_text(yaml.safe_dump(matches))
    polygraphy("plugin", "replace", *arguments)
    found = operators(onnx.load(replaced))
    assert (found["Pad"], found["GraftPad"], found["GraftGridSample"]) == (1, 0, 1)
    assert_computes_the_original(replaced)


def test_match_says_what_it_cannot_reach(tmp_path: Path) -> None:
    branch = '(float[1, 1, 2, 2] {0}) {{ {0} = GridSample<mode = "linear">(x, grid) }}'
    graph = f"""(bool c, float[1, 1, 4, 4] x, float[1, 2, 2, 2] grid) => (float[1, 1, 2, 2] y) {{
        y = If<then_branch = a () => {branch.format("s")},
               else_branch = b () => {branch.format("t")}>(c)
    }}"""
    onnx.save(parse(graph, opset=20), tmp_path / "m.onnx")
    output = polygraphy(
        "plugin", "list", tmp_path / "m.onnx", "--plugin-dir", polygraphy_plugin_dir()
    )
    assert "trtgraft patch" in output


@pytest.mark.rtx
def test_convert_builds_with_tensorrt_rtx(tmp_path: Path) -> None:
    patched, engine = tmp_path / "patched.onnx", tmp_path / "m.engine"
    onnx_patch.save(onnx_patch.patch(model(), "all").model, patched)
    flags = ["--input-shapes", "x:[2,4,5,9]", "--plugins", trtgraft.autoload_library_path()]
    polygraphy("convert", patched, "-o", engine, *flags, POLYGRAPHY_USE_TENSORRT_RTX="1")
    assert b"GraftGridSample" in engine.read_bytes()


@pytest.mark.engine
@pytest.mark.slow
def test_run_compares_the_patched_model_with_onnx_runtime(tmp_path: Path) -> None:
    source, patched = tmp_path / "m.onnx", tmp_path / "patched.onnx"
    inputs, outputs = tmp_path / "inputs.json", tmp_path / "outputs.json"
    onnx.save(model(), source)
    onnx_patch.save(onnx_patch.patch(model(), "all").model, patched)
    shapes = ("--input-shapes", "x:[2,4,5,9]")
    polygraphy(
        "run", source, "--onnxrt", *shapes, "--save-inputs", inputs, "--save-outputs", outputs
    )

    # ONNX Runtime cannot load plugin nodes, so its answers come from the original.
    flags = ["--load-inputs", inputs, "--load-outputs", outputs, "--atol", "1e-4", *shapes]
    flags += ["--plugins", trtgraft.autoload_library_path(), "--builder-optimization-level", "0"]
    if find_tensorrt().release.is_8_6:
        flags += ["--tactic-sources", "EDGE_MASK_CONVOLUTIONS", "JIT_CONVOLUTIONS"]
    assert "All outputs matched" in polygraphy("run", patched, "--trt", *flags)
