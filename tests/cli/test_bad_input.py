"""Bad input gets status 2 and its cause, with no traceback, and leaves an earlier output whole."""

import pickle
import resource
import signal
import subprocess
import sys
import zipfile

import numpy as np
import onnx
import pytest
from onnx.external_data_helper import set_external_data

from tests.cli.models import DYNAMIC, PROFILE, pyramid, run_process, saved
from tests.support.cli import run_cli
from tests.support.onnx_models import noise
from trtgraft.tensorrt import installed

EARLIER = b"an earlier output"


@pytest.fixture
def output(folder):
    (folder / "output").write_bytes(EARLIER)
    return folder / "output"


@pytest.fixture
def refused(folder, output):
    def check(cause, *arguments):
        before = set(folder.iterdir())
        outcome = run_cli(*arguments)
        assert (outcome.status, outcome.stdout) == (2, "")
        assert cause in outcome.stderr
        assert "unexpected" not in outcome.stderr
        assert output.read_bytes() == EARLIER
        assert set(folder.iterdir()) == before

    return check


def with_external_data(location):
    model = pyramid()
    weight = model.graph.initializer[1]
    set_external_data(weight, location)
    weight.ClearField("raw_data")
    return model.SerializeToString()


BAD_MODELS = {
    "truncated": pyramid().SerializeToString()[:600],
    "is empty": b"",
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12\n",
    "PyTorch checkpoint": pickle.dumps({"weight": 1}, protocol=2),
    "poids.bin is missing": with_external_data("poids.bin"),
    "outside the model's folder": with_external_data("../weights.bin"),
    "No such file": None,
}


@pytest.mark.parametrize("cause", BAD_MODELS, ids=range(len(BAD_MODELS)))
@pytest.mark.parametrize("command", ["patch", "lower", "build", "run", "compare", "bench"])
def test_bad_models(command, cause, folder, inputs, output, refused):
    path = folder / "bad.onnx"
    if BAD_MODELS[cause] is not None:
        path.write_bytes(BAD_MODELS[cause])
    flags = {
        "run": ["--inputs", inputs, "-o", output],
        "compare": ["--report", output],
        "bench": [],
    }
    refused(cause, command, path, *flags.get(command, ["-o", output]))


def test_an_impossible_attribute(folder, output, refused):
    model = pyramid()
    next(each for each in model.graph.node[2].attribute if each.name == "mode").s = b"quintic"
    refused("quintic", "patch", saved(model, folder), "-o", output)


@pytest.mark.parametrize(
    ("cause", "flags"),
    [
        ("'image'", ["--opt-shapes", "image:1x4x8x8"]),
        ("Cannot read the shape", ["--opt-shapes", "x=1x4x8x8"]),
        ("declares", ["--opt-shapes", "x:1x3x8x8"]),
        ("min <= opt <= max", ["--min-shapes", "x:2x4x8x8", "--max-shapes", "x:1x4x8x8"]),
        ("--opt-shapes x:", []),
        ("one of --fp16 and --bf16", ["--fp16", "--bf16"]),
        ("leave out --plugins", ["--tune", "--plugins", "all"]),
    ],
)
def test_bad_build_flags(cause, flags, folder, output, refused):
    refused(cause, "build", saved(pyramid(DYNAMIC), folder), "-o", output, *flags)


def test_a_missing_tensorrt(model, output, refused, monkeypatch):
    monkeypatch.delenv("TRTGRAFT_HOST", raising=False)
    monkeypatch.setattr(installed, "installed_kinds", list)
    refused("pip install 'trtgraft[tensorrt]'", "build", model, "-o", output)


@pytest.mark.parametrize(
    ("cause", "arrays"),
    [
        ("'image' is not an input", {"image": noise(1, 4, 8, 9)}),
        ("must be float32, not float64", {"x": np.zeros((1, 4, 8, 9))}),
        ("must have the shape", {"x": noise(4, 8, 9)}),
        ("outside the profile", {"x": noise(3, 4, 8, 9)}),
    ],
)
@pytest.mark.parametrize("command", ["run", "compare"])
def test_bad_arrays(command, cause, arrays, folder, output, refused):
    np.savez(folder / "in.npz", **arrays)
    flags = ["--inputs", folder / "in.npz", "-o" if command == "run" else "--report", output]
    refused(cause, command, saved(pyramid(DYNAMIC), folder), *flags, *PROFILE, "--device=cpu")


class Unpicklable:
    def __reduce__(self):
        return pytest.fail, ("the .npz file was unpickled",)


def test_npz_files_are_never_unpickled(model, folder, output, refused):
    np.savez(folder / "in.npz", x=np.array([Unpicklable()]))
    refused("pickled", "run", model, "--inputs", folder / "in.npz", "-o", output, "--device=cpu")


def test_damaged_npz_files(model, inputs, output, refused):
    command = ("run", model, "--inputs", inputs, "-o", output, "--device=cpu")
    inputs.write_bytes(inputs.read_bytes()[:500])
    refused("not a whole .npz file", *command)
    with zipfile.ZipFile(inputs, "w") as archive:
        archive.writestr("x.npy", "some text")
    refused("cannot read 'x.npy'", *command)


def test_an_engine_where_a_model_is_due_and_the_reverse(model, folder, inputs, output, refused):
    engine = folder / "model.engine"
    engine.write_bytes(b"ftrt" + bytes(64))
    refused("not an ONNX model", "build", engine, "-o", output)
    refused("only ONNX models", "run", engine, "--inputs", inputs, "-o", output, "--device=cpu")
    refused("not a TensorRT engine", "compare", model, "--engine", model)


def test_bad_destinations(model, folder, refused):
    refused("does not exist", "build", model, "-o", folder / "absent" / "out.engine")
    refused("is a folder", "patch", model, "-o", folder)
    refused("would overwrite an input", "build", model, "-o", model)
    onnx.load(model)


@pytest.mark.parametrize("command", ["patch", "lower", "build"])
def test_external_weights_are_never_overwritten(command, folder, refused):
    path, weights = folder / "model.onnx", folder / "poids.bin"
    onnx.save(pyramid(), path, save_as_external_data=True, location=weights.name)
    before = weights.read_bytes()
    refused("would overwrite the weights", command, path, "-o", weights)
    assert weights.read_bytes() == before


def test_an_unknown_element_type(folder, refused):
    model = pyramid()
    model.graph.input[0].type.tensor_type.elem_type = 99
    refused("'x'", "compare", saved(model, folder), "--device=cpu")


def test_a_fault_of_our_own_is_never_status_1(model, output, monkeypatch):
    monkeypatch.setattr("onnx_patch.pipeline.run", lambda *arguments, **keywords: 1 / 0)
    outcome = run_cli("patch", model, "-o", output)
    assert outcome.status == 2
    assert "ZeroDivisionError" in outcome.stderr
    assert "TRTGRAFT_TRACEBACK" in outcome.stderr


def test_a_write_that_runs_out_of_room(model, folder, output):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (500, 500))

    done = run_process("patch", model, "-o", output, preexec_fn=limit)
    assert (done.returncode, done.stderr) == (2, f"error: {output}: File too large\n")
    assert output.read_bytes() == EARLIER
    assert set(folder.iterdir()) == {model, output}


def test_a_full_disk(model, inputs, refused):
    refused("No space left", "run", model, "--inputs", inputs, "-o", "/dev/full", "--device=cpu")


# Hashing holds the main thread in native code, as ONNX Runtime and TensorRT do.
STALLED_SAVE = """
import hashlib, signal, time, onnx_patch, trtgraft.cli
def save(model, path):
    with onnx_patch.atomic_write(path) as file:
        file.write(b"half a model")
        print("stalled", flush=True)
        {stall}
onnx_patch.save = save
signal.signal(signal.SIGINT, signal.default_int_handler)
trtgraft.cli.main()
"""


@pytest.mark.parametrize(
    "stall", ["time.sleep(600)", "hashlib.pbkdf2_hmac('md5', b'', b'', 2**30)"]
)
def test_ctrl_c(stall, model, output):
    command = [sys.executable, "-c", STALLED_SAVE.format(stall=stall), "patch", model, "-o", output]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        try:
            assert process.stdout.readline() == b"stalled\n"
            process.send_signal(signal.SIGINT)
            _, errors = process.communicate(timeout=60)
        finally:
            process.kill()
    assert (process.returncode, errors.strip()) == (2, b"error: interrupted")
    assert output.read_bytes() == EARLIER
