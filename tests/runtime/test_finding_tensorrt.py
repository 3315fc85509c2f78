"""Finding TensorRT. Each host is opened in a process of its own."""

import os
import subprocess
import sys

import pytest

from tests.support.library import operator_names
from trtgraft import InputError
from trtgraft.tensorrt import find_tensorrt, installed_kinds

REGISTERED = """
import trtgraft, trtgraft.tensorrt
trtgraft.load_plugins()
trtgraft.load_plugins()
host = trtgraft.tensorrt.find_tensorrt()
registry = host.module.get_plugin_registry()
creators = registry.plugin_creator_list if host.release.is_8_6 else registry.all_creators
print(*(creator.name for creator in creators))
"""
DESCRIBED = """
import trtgraft, trtgraft.tensorrt
try:
    host = trtgraft.tensorrt.find_tensorrt()
    print(host, host.soname, host.release.is_strongly_typed, host.can_build())
except trtgraft.MissingError as error:
    print(error)
"""
WITHOUT_TENSORRT = """
import importlib.util
importlib.util.find_spec = lambda name: None
"""
# Only a version number, for hosts that cannot be installed side by side.
STAND_IN = "class ILogger: pass\n__version__ = {!r}\n"


def run(script, host, *paths):
    search = os.pathsep.join(map(str, (*paths, *sys.path)))
    environment = os.environ | {"TRTGRAFT_HOST": host, "PYTHONPATH": search}
    done = subprocess.run(
        [sys.executable, "-c", script], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("kind", ["tensorrt", "rtx", "lean"])
def test_every_plugin_registers_once(kind):
    if kind not in installed_kinds():
        pytest.skip(f"the {kind} host is not installed")
    ours = [name for name in run(REGISTERED, kind).split() if name.startswith("Graft")]
    assert sorted(ours) == sorted(operator_names())


def test_the_lean_runtime_says_that_it_cannot_build():
    if "lean" not in installed_kinds():
        pytest.skip("the lean runtime is not installed")
    assert "has no builder" in run(DESCRIBED, "lean")


@pytest.mark.parametrize(
    ("kind", "module", "version", "message"),
    [
        ("tensorrt", "tensorrt", "8.6.1.post1", "libnvinfer.so.8 False"),
        ("tensorrt", "tensorrt", "10.0.0b6", "libnvinfer.so.10 False"),
        ("tensorrt", "tensorrt", "11.1.0.5", "libnvinfer.so.11 True"),
        ("tensorrt", "tensorrt", "8.5.3", "TensorRT 8.5.3 is not supported"),
        ("tensorrt", "tensorrt", "12.0.0", "works with 8.6, 10 and 11"),
        ("rtx", "tensorrt_rtx", "1.5.0", "plugins need 1.7"),
    ],
)
def test_versions(tmp_path, kind, module, version, message):
    (tmp_path / f"{module}.py").write_text(STAND_IN.format(version))
    assert message in run(DESCRIBED, kind, tmp_path)


def test_a_broken_install_is_named(tmp_path):
    (tmp_path / "tensorrt.py").write_text("raise ImportError('libnvinfer.so.10: not found')")
    assert "installed but fails: libnvinfer.so.10" in run(DESCRIBED, "tensorrt", tmp_path)


@pytest.mark.parametrize("kind", ["", "tensorrt"])
def test_a_missing_tensorrt_comes_with_its_remedy(kind):
    assert "pip install 'trtgraft[tensorrt]'" in run(WITHOUT_TENSORRT + DESCRIBED, kind)


def test_an_unknown_host_name(monkeypatch):
    monkeypatch.setenv("TRTGRAFT_HOST", "trt")
    with pytest.raises(InputError, match="one of tensorrt, rtx, lean"):
        find_tensorrt()
