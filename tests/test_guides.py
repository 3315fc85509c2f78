"""The README's and the guides' examples run as they are written, or on the CPU with no GPU."""

import importlib.util
import json
import os
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose
from PIL import Image

import trtgraft
from tests.support.cli import run_cli
from tests.support.manual import ROOT, blocks, commands, detector
from tests.support.onnx_models import make_model, noise, op_types, run_onnxruntime
from tests.support.pictures import pixels

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.engine)]
IMAGE = noise(1, 3, 64, 64)


def enlarger(batch=1, gain=1.0):
    """A `gain` changes no value, unless it overflows."""
    node = onnx.helper.make_node
    nodes = [
        node("Resize", ["image", "", "scales"], ["large"], mode="linear"),
        node("Mul", ["large", "gain"], ["loud"]),
        node("Mul", ["loud", "gain"], ["louder"]),
        node("LeakyRelu", ["louder"], ["bent"], alpha=0.5),
        node("Div", ["bent", "gain"], ["quiet"]),
        node("Div", ["quiet", "gain"], ["scores"]),
    ]
    constants = {"scales": np.float32([1, 1, 2, 2]), "gain": np.float32(gain)}
    return make_model(nodes, {"image": [batch, 3, 64, 64]}, ["scores"], constants)


(SCORES,) = run_onnxruntime(enlarger(), {"image": IMAGE})


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    onnx.save(enlarger(), "model.onnx")
    Path("photos").mkdir()
    Image.fromarray(pixels(96, 54)).save("photos/street.jpg")


def succeeds(*arguments):
    outcome = run_cli(*arguments)
    assert outcome.status == 0, outcome.stdout + outcome.stderr
    return outcome.stdout


def run_python(page, old="", new=""):
    exec(blocks(page, "python")[0].replace(old, new), names := {})
    return names


def test_the_readme_without_a_gpu():
    for command in commands("README.md")[-3:]:
        succeeds(*command)
    assert "GraftResize" in op_types(onnx.load("patched.onnx"))
    assert "Resize" in op_types(onnx.load("standard.onnx"))


@pytest.mark.rtx
def test_the_readme_builds():
    succeeds(*commands("README.md")[2])
    assert b"GraftResize" in Path("model.engine").read_bytes()


@pytest.mark.engine
@pytest.mark.slow
def test_the_readme_on_a_gpu():
    build, compare, bench = commands("README.md")[2:5]
    succeeds(*build)
    assert "agrees" in succeeds(*compare)
    assert "TensorRT alone" in succeeds(*bench)


@pytest.mark.engine
@pytest.mark.slow
def test_the_python_example(capsys):
    assert run_python("docs/python.md")["outputs"]["scores"].shape == SCORES.shape
    assert "times TensorRT alone" in capsys.readouterr().out


@pytest.fixture
def camera():
    """The guide's commands. The picture is red at the top left, and the model finds only that."""
    onnx.save(detector(), "yolo11s.onnx")
    picture = Image.new("RGB", (128, 128))
    picture.paste("red", (0, 0, 64, 64))
    picture.save("photos/street.jpg")
    build, run, serve = commands("docs/camera.md")
    assert [build, run] == commands("README.md")[:2]
    return build, run, serve


def is_the_red_box(box):
    return np.allclose(box, [0, 0, 64, 64], atol=0.1)


def on_device(device, build, command):
    """A command for the engine, or with no GPU for the ONNX file."""
    if device == "cpu":
        return [command[0], build[1], *command[2:], *build[4:], "--device", "cpu"]
    succeeds(*build)
    return command


@pytest.mark.rtx
def test_the_cameras_engine_builds(camera):
    assert "agrees" in succeeds(*camera[0])
    assert b"GraftNms" in Path("yolo.engine").read_bytes()


@pytest.mark.parametrize("device", DEVICES)
def test_the_cameras_pictures(camera, device):
    succeeds(*on_device(device, *camera[:2]))
    (found,) = json.loads(Path("found/results.jsonl").read_text())["detections"]
    assert found["name"] == "red" and is_the_red_box(found["box"])
    assert Image.open("found/street.jpg").size == (128, 128)


@pytest.mark.parametrize("device", DEVICES)
def test_the_cameras_video(camera, device, capsys):
    cv2 = pytest.importorskip("cv2")
    video = cv2.VideoWriter("video.avi", cv2.VideoWriter.fourcc(*"MJPG"), 25, (128, 128))
    for _ in range(3):
        video.write(cv2.imread("photos/street.jpg"))
    video.release()
    source = '"yolo11s.onnx", "cpu", frame="bgr:1920x1080", nms="auto"'
    if device == "cuda":
        succeeds(*camera[0])
        source = '"yolo.engine"'
    found = run_python("docs/camera.md", '"yolo.engine"', source)["found"]
    assert [line[:3] for line in capsys.readouterr().out.splitlines()] == ["[0]"] * 3
    assert is_the_red_box(found["det_boxes"][0, 0])


@pytest.mark.parametrize("device", DEVICES)
def test_the_cameras_server(camera, device):
    from tests.serving.support import serve_command

    ((_, file, url),) = commands("docs/camera.md", "curl")
    _, model, *flags = on_device(device, camera[0], camera[2])
    with serve_command(Path(model).rename(f"yolo{Path(model).suffix}"), *flags) as (server, _):
        form = {"Content-Type": "application/x-www-form-urlencoded"}  # as curl sends it
        reply = server.request(url.partition(":8000")[2], Path(file[1:]).read_bytes(), form)
    outputs = {each["name"]: each["data"] for each in reply.json()["outputs"]}
    assert outputs["num_dets"] == [1] and is_the_red_box(outputs["det_boxes"][:4])


@pytest.mark.rtx
def test_looking_for_a_fault_without_a_gpu():
    build, _, on_the_cpu, _ = commands("docs/repairing.md")
    assert "Repair" not in succeeds(*build)
    assert "agrees" in Path("build.html").read_text()
    assert "street.jpg" in succeeds(*on_the_cpu)


@pytest.mark.engine
@pytest.mark.slow
def test_a_wrong_engine_is_found_and_repaired():
    onnx.save(enlarger(gain=1000), "model.onnx")
    build, compare, *_ = commands("docs/repairing.md")
    succeeds(*build, "--check", "off")
    assert run_cli(*compare).status == 1
    assert "skip the search with: --fp32" in succeeds(*build)
    assert "agrees" in succeeds(*compare)


@pytest.mark.parametrize(("answer", "status"), [(SCORES, 0), (SCORES[..., ::-1], 1)])
def test_answers_from_elsewhere_are_judged(answer, status):
    np.savez("in.npz", image=IMAGE)
    np.savez("out.npz", scores=answer)
    assert run_cli(*commands("docs/repairing.md")[3]).status == status


@pytest.mark.parametrize("device", DEVICES)
def test_serving(device):
    from tests.serving.support import serve_command

    onnx.save(enlarger("n"), "model.onnx")
    ((_, *arguments),) = commands("docs/serving.md")
    with serve_command(*arguments, "--device", device) as (server, _):
        scores = run_python("docs/serving.md", "127.0.0.1:8000", server.address)["scores"]
    assert_allclose(scores, np.ones_like(SCORES), atol=1e-3)


def compile_app(source, *flags):
    Path("app.cpp").write_text(source)
    library = trtgraft.library_path()
    ours = [f"-I{ROOT}/plugins/capi", library, f"-Wl,-rpath,{library.parent}"]
    subprocess.run(["c++", "-std=c++17", "-w", "app.cpp", "-o", "app", *ours, *flags], check=True)


def linking(package, pattern):
    """The flags that link a TensorRT from pip, whose libraries have no unversioned names."""
    if not (spec := importlib.util.find_spec(package)):
        pytest.skip(f"needs {package}")
    (library,) = Path(spec.origin).parent.glob(pattern)
    return ["-Wl,--no-as-needed,--allow-shlib-undefined", library, f"-Wl,-rpath,{library.parent}"]


def test_a_cpp_program_registers_the_plugins():
    """The guide's program up to its first use of TensorRT's headers, which pip does not have."""
    lines = blocks("docs/cpp.md", "cpp")[0].partition("  std::ifstream file")[0]
    start, end = lines.index("struct Logger"), lines.index("int fail")
    source = (lines[:start] + lines[end:]).split("\n", 2)[2] + "}"
    compile_app(source, *linking("tensorrt_lean_libs", "libnvinfer_lean.so.*"))
    assert subprocess.run(["./app", "a", "b", "c"]).returncode == 0
    compile_app(source)
    alone = subprocess.run(["./app", "a", "b", "c"], capture_output=True, text=True)
    assert alone.returncode == 1 and "TensorRT" in alone.stderr


def test_a_cpp_programs_output_is_checked():
    IMAGE.tofile("x.bin")
    SCORES.tofile("y.bin")
    run_python("docs/cpp.md")
    SCORES.transpose(0, 2, 3, 1).tofile("y.bin")
    with pytest.raises(AssertionError):
        run_python("docs/cpp.md")


@pytest.mark.engine
@pytest.mark.slow
@pytest.mark.skipif("TENSORRT_INCLUDE_DIR" not in os.environ, reason="needs TENSORRT_INCLUDE_DIR")
def test_a_cpp_program_runs_an_engine():
    """The first folder of headers must be of the installed TensorRT."""
    headers = os.environ["TENSORRT_INCLUDE_DIR"].split(os.pathsep)[0]
    cuda = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"))
    succeeds(*commands("README.md")[2])
    maps = Path("/proc/self/maps").read_text().split()
    tensorrt = Path(next(path for path in maps if "/libnvinfer.so" in path))
    flags = [f"-I{headers}", f"-I{cuda}/include", f"-L{cuda}/lib64", "-lcudart_static"]
    flags += [tensorrt, f"-Wl,-rpath,{tensorrt.parent}", "-ldl", "-lrt", "-pthread"]
    compile_app(blocks("docs/cpp.md", "cpp")[0], *flags)
    IMAGE.tofile("x.bin")
    subprocess.run(["./app", "model.engine", "x.bin", "y.bin"], check=True)
    assert run_python("docs/cpp.md")["result"].passed
