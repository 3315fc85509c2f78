"""The model repository and the deployment files, checked without Triton itself."""

import functools
import importlib.util
import json
import re
import shlex
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import pytest
import tritonclient
from google.protobuf import json_format, text_format

import trtgraft
from tests.serving.support import parse, running
from tests.support.cli import run_cli
from trtgraft.errors import InputError
from trtgraft.integrations.triton import start_command, triton_config, write_repository
from trtgraft.runtime import TensorSpec
from trtgraft.tensorrt import find_tensorrt

DEPLOY = Path(__file__).parents[2] / "deploy"


@functools.cache
def schema() -> Any:
    """Triton's own. Importing it through its package would need gRPC."""
    path = Path(tritonclient.__path__[0], "grpc", "model_config_pb2.py")
    spec = importlib.util.spec_from_file_location("model_config_pb2", path)
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def parsed(text: str) -> Any:
    return text_format.Parse(text, schema().ModelConfig())


def tensor(name: str, dtype: Any, *shape: int | str) -> TensorSpec:
    return TensorSpec(name, np.dtype(dtype), shape)


def test_a_batching_model_in_tritons_schema() -> None:
    inputs = [tensor('in "é":0\\', np.float16, "n", 3, "h", 8), tensor("flag", bool, "n", 1)]
    config = parsed(triton_config("m", inputs, [tensor("y", "i4", "n")], max_batch=8, instances=3))
    assert (config.name, config.platform, config.max_batch_size) == ("m", "tensorrt_plan", 8)
    assert [(each.name, each.data_type, each.dims) for each in config.input] == [
        ('in "é":0\\', schema().TYPE_FP16, [3, -1, 8]),
        ("flag", schema().TYPE_BOOL, [1]),
    ]
    assert (config.output[0].dims, config.output[0].HasField("reshape")) == ([1], True)
    assert config.HasField("dynamic_batching")
    group = config.instance_group[0]
    assert (group.count, group.kind) == (3, schema().ModelInstanceGroup.KIND_GPU)


def test_without_batching_the_first_axis_is_listed() -> None:
    specs = [tensor("x", np.float32, "n", 3)]
    config = parsed(triton_config("m", specs, specs, max_batch=0, instances=1))
    assert config.input[0].dims == [-1, 3]
    assert not config.HasField("dynamic_batching")


@pytest.mark.parametrize(
    ("name", "shape", "message"), [("m", (), "scalar"), ("m", (0,), "empty"), ("a/b", (1,), "a/b")]
)
def test_what_triton_would_refuse(name: str, shape: tuple[int, ...], message: str) -> None:
    specs = [tensor("x", np.float32, *shape)]
    with pytest.raises(InputError, match=message):
        triton_config(name, specs, specs, max_batch=0, instances=1)


def test_the_servers_own_config_is_in_tritons_schema() -> None:
    with running() as server:
        body = server.request("/v2/models/up/config").body
    config = json_format.Parse(body, schema().ModelConfig())
    assert [each.name for each in config.output] == ["y", "negated"]


def test_the_repository_holds_what_the_command_names(tmp_path: Path) -> None:
    folder = tmp_path / "my models"
    for name in ("a", "b"):
        write_repository(folder, name, name.encode(), f'name: "{name}"')
    assert sorted(path.name for path in folder.iterdir() if path.is_dir()) == ["a", "b"]
    assert (folder / "b/1/model.plan").read_bytes() == b"b"
    assert parsed((folder / "a/config.pbtxt").read_text()).name == "a"
    assert (folder / "libtrtgraft.so").read_bytes() == trtgraft.library_path().read_bytes()
    words = shlex.split(start_command(folder))
    assert f"--model-repository={folder}" in words
    assert Path(words[-1].removeprefix("--backend-config=tensorrt,plugins=")).is_file()


def test_an_onnx_file_is_sent_to_build(tmp_path: Path) -> None:
    onnx.save(parse("(float[1] x) => (float[1] y) { y = Neg(x) }"), tmp_path / "m.onnx")
    outcome = run_cli("triton", tmp_path / "m.onnx", "-o", tmp_path / "repository")
    assert outcome.status == 2
    assert "trtgraft build" in outcome.stderr
    assert not (tmp_path / "repository").exists()


def test_the_image_starts_triton_as_the_command_does() -> None:
    triton, own = ((DEPLOY / name).read_text() for name in ("Dockerfile.triton", "Dockerfile"))
    entrypoint = json.loads(triton.partition("ENTRYPOINT")[2].replace("\\\n", ""))
    assert entrypoint == shlex.split(start_command(Path("/models")))
    assert re.findall("ARG RELEASE=.*", triton) == re.findall("ARG RELEASE=.*", own) != []


def test_the_manifest_refers_to_itself_consistently() -> None:
    yaml = pytest.importorskip("yaml")
    documents = yaml.safe_load_all((DEPLOY / "kubernetes.yaml").read_text())
    deployment, service, budget = (document["spec"] for document in documents)
    labels = deployment["template"]["metadata"]["labels"]
    assert deployment["replicas"] > 1
    assert deployment["selector"] == budget["selector"] == {"matchLabels": labels}
    assert service["selector"] == labels
    (container,) = deployment["template"]["spec"]["containers"]
    used = {port["targetPort"] for port in service["ports"]}
    used |= {value["httpGet"]["port"] for key, value in container.items() if "Probe" in key}
    assert used <= {port["name"] for port in container["ports"]}


@pytest.mark.engine
def test_the_command_describes_a_real_engine(tmp_path: Path) -> None:
    model = parse("""(float[n, 5, 8, 8] x) => (int64[n, 1, 16, 16] y)
        <float[4] scales = {1, 1, 2, 2}> {
            large = Resize<mode = "linear">(x, , scales)
            y = ArgMax<axis = 1>(large)
        }""")
    shapes: dict[str, Any] = {"min_shapes": {"x": (1, 5, 8, 8)}, "max_shapes": {"x": (4, 5, 8, 8)}}
    engine = trtgraft.build(model, tmp_path / "m.engine", optimization_level=0, **shapes).path
    outcome = run_cli("triton", engine, "-o", tmp_path / "repository")
    assert outcome.status == 0, outcome.stderr
    assert outcome.stdout.startswith("tritonserver ")
    assert (tmp_path / "repository/m/1/model.plan").read_bytes() == engine.read_bytes()
    config = parsed((tmp_path / "repository/m/config.pbtxt").read_text())
    assert (config.max_batch_size, config.input[0].dims) == (4, [5, 8, 8])
    stored = schema().TYPE_INT32 if find_tensorrt().release.is_8_6 else schema().TYPE_INT64
    assert (config.output[0].data_type, config.output[0].dims) == (stored, [1, 16, 16])
