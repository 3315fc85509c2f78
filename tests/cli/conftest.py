import numpy as np
import pytest

from onnx_patch import pipeline
from tests.cli.models import pyramid, saved
from tests.support.onnx_models import noise


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """Every test works on paths with spaces and accents, and keeps its timings to itself."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path.parent / "cache"))
    path = tmp_path / "mes modèles"
    path.mkdir()
    return path


@pytest.fixture
def model(folder):
    return saved(pyramid(), folder, "réseau un.onnx")


@pytest.fixture
def inputs(folder):
    np.savez(folder / "entrées.npz", x=noise(1, 4, 12, 16))
    return folder / "entrées.npz"


@pytest.fixture
def spoil(monkeypatch):
    """Makes the rewrite give the Resize plugins a wrong attribute, as a faulty rule would."""
    export = pipeline.export_model

    def install(attribute, value):
        def faulty(graph):
            for node in graph.nodes():
                if node.op.startswith("GraftResize"):
                    node.attrs[attribute] = value
            return export(graph)

        monkeypatch.setattr(pipeline, "export_model", faulty)

    return install
