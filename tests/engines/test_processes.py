"""Saved engines in new processes: ours, PyCUDA's, and one that has never heard of trtgraft."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import trtgraft
from tests.engines.models import LARGEST, SMALLEST, USUAL, assert_close, on_cpu
from tests.engines.plugin_cases import written
from trtgraft.tensorrt import find_tensorrt

pytestmark = pytest.mark.engine
needs_pycuda = pytest.mark.skipif(not importlib.util.find_spec("pycuda"), reason="needs PyCUDA")

WRITER = written("resize_to_a_carrier")
SAMPLE = Path(__file__).parents[2] / "samples" / "pycuda_inference.py"

PLAIN = """
import sys, numpy as np, trtgraft
session = trtgraft.Session(sys.argv[1], allow_host_code=sys.argv[1].endswith("embedded.engine"))
np.savez("out.npz", *[session.run({"x": x})["plugin_0"] for x in np.load("in.npz").values()])
"""

# Leaves its session and arrays open, so that the exit handlers' order is tested too.
PYCUDA = """
import sys, numpy as np, pycuda.autoinit, pycuda.driver, trtgraft
from concurrent.futures import ThreadPoolExecutor
from pycuda import gpuarray
session, stream, results = trtgraft.Session(sys.argv[1]), pycuda.driver.Stream(), []
for x in np.load("in.npz").values():
    y = session.run({"x": gpuarray.to_gpu_async(x, stream=stream)}, stream=stream)["plugin_0"]
    assert y.context.handle == pycuda.autoinit.context.handle
    pointer = y.__cuda_array_interface__["data"][0]
    results.append(gpuarray.GPUArray(y.shape, y.dtype, gpudata=pointer, base=y).get())
    with ThreadPoolExecutor(1) as thread:
        assert (thread.submit(session.run, {"x": x}).result()["plugin_0"] == results[-1]).all()
assert pycuda.driver.Context.get_current() == pycuda.autoinit.context
np.savez("out.npz", *results)
"""

STRANGER = """
import importlib, sys, numpy as np
from cuda.bindings import driver as cu
sys.modules["trtgraft"] = None
trt = importlib.import_module(sys.argv[2])
cu.cuInit(0)
cu.cuCtxSetCurrent(cu.cuDevicePrimaryCtxRetain(cu.cuDeviceGet(0)[1])[1])
logger = trt.Logger(trt.Logger.ERROR)
runtime = trt.Runtime(logger)
runtime.engine_host_code_allowed = True
engine = runtime.deserialize_cuda_engine(open(sys.argv[1], "rb").read())
context, results = engine.create_execution_context(), []
for x in np.load("in.npz").values():
    context.set_input_shape("x", x.shape)
    y = np.empty(tuple(context.get_tensor_shape("plugin_0")), np.float32)
    source, target = (int(cu.cuMemAlloc(array.nbytes)[1]) for array in (x, y))
    cu.cuMemcpyHtoD(source, x.ctypes.data, x.nbytes)
    assert context.execute_v2([source, target])
    cu.cuMemcpyDtoH(y.ctypes.data, target, y.nbytes)
    results.append(y)
np.savez("out.npz", *results)
del context, engine, runtime
"""


def build(folder, name, **options):
    options |= {"optimization_level": 0, "timing_cache": folder / "timing.cache"}
    return trtgraft.build(WRITER.model(), folder / name, **WRITER.profile(), **options).path


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return build(tmp_path_factory.mktemp("plain"), "modèle one.engine")


@pytest.fixture(scope="module")
def embedded(tmp_path_factory):
    return build(tmp_path_factory.mktemp("embedded"), "embedded.engine", embed_plugins=True)


def python(*arguments, cwd=None):
    paths = os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path)
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=cwd,
        env=os.environ | {"PYTHONPATH": paths},
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stderr) == (0, ""), done.stdout
    return done.stdout


def check_script(script, folder, *arguments):
    inputs = [WRITER.feeds(sizes)["x"] for sizes in (USUAL, LARGEST, SMALLEST)]
    np.savez(folder / "in.npz", *inputs)
    python("-c", script, *arguments, cwd=folder)
    with np.load(folder / "out.npz") as outputs:
        for x, y in zip(inputs, outputs.values(), strict=True):
            assert_close({"plugin_0": y}, on_cpu(WRITER.model(), {"x": x}))


def test_a_dynamic_engine_runs_in_a_new_process(saved, tmp_path):
    check_script(PLAIN, tmp_path, saved)


@needs_pycuda
def test_pycuda_arrays_streams_and_context(saved, tmp_path):
    check_script(PYCUDA, tmp_path, saved)


@needs_pycuda
def test_the_pycuda_sample(saved):
    assert "plugin_0: float32 (2, 5, 19, 25)" in python(SAMPLE, saved)


def test_an_embedded_engine_needs_no_trtgraft(embedded, tmp_path):
    check_script(STRANGER, tmp_path, embedded, find_tensorrt().module.__name__)


def test_an_embedded_engine_opens_only_when_allowed(embedded, tmp_path):
    with pytest.raises(trtgraft.InputError, match="allow_host_code"):
        trtgraft.Session(embedded)
    check_script(PLAIN, tmp_path, embedded)


def test_embedded_and_plain_engines_share_a_process(saved, embedded):
    feeds = WRITER.feeds()
    for path in (embedded, saved, embedded, saved):
        with trtgraft.Session(path, allow_host_code=True) as session:
            assert_close(session.run(feeds), on_cpu(WRITER.model(), feeds))


def test_the_timing_cache_is_written_and_survives_damage(saved, tmp_path):
    if find_tensorrt().kind == "rtx":
        pytest.skip("TensorRT-RTX times no kernels")
    assert saved.with_name("timing.cache").stat().st_size > 0
    cache = tmp_path / "timing.cache"
    cache.write_bytes(b"not a timing cache" * 10)
    build(tmp_path, "again.engine")
    assert not cache.read_bytes().startswith(b"not a")
