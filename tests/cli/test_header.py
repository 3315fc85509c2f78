"""Engine files that start with Ultralytics' header."""

import onnx
import pytest

from tests.cli.models import pyramid, saved
from tests.repairing import faulty
from tests.support.cli import run_cli
from trtgraft.runtime import is_engine_file
from trtgraft.runtime.header import split_header

METADATA = {
    "task": "detect",
    "imgsz": [640, 480],
    "stride": 32,
    "names": {0: "café", 1: 'it\'s "quoted"'},
    "args": {"nms": False},
    "version": "8.4.1",
}


@pytest.fixture
def build(folder, monkeypatch):
    faulty.stand_in(monkeypatch)

    def run(metadata, *flags):
        model = pyramid()
        onnx.helper.set_model_props(model, {key: str(value) for key, value in metadata.items()})
        target = ("-o", folder / "out", "--check", "off", "--header", "ultralytics")
        return run_cli("build", saved(model, folder), *target, *flags)

    return run


def test_ultralytics_reads_the_header_that_we_write(build, folder):
    backends = pytest.importorskip("ultralytics.nn.backends.base")
    assert build(METADATA).status == 0
    offset, metadata = backends.BaseBackend.engine_header(folder / "out")
    assert metadata == METADATA | {"names": {str(k): v for k, v in METADATA["names"].items()}}
    content = (folder / "out").read_bytes()
    assert is_engine_file(folder / "out") and split_header(content) == (metadata, content[offset:])
    assert content[offset:] == b"()"


def test_it_needs_their_metadata_and_their_outputs(build, folder):
    assert "has no 'task'" in build({}).stderr
    assert "none of --frame" in build(METADATA, "--nms", "auto").stderr
    assert not (folder / "out").exists()


@pytest.mark.parametrize(
    "content", [b"ftrt" * 9, b'\xff\0\0\0{"task": 1}', b'\3\0\0\0{"xftrt', b""]
)
def test_what_has_no_whole_header_is_left_as_it_is(content):
    assert split_header(content) == ({}, content)
