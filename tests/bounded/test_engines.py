"""Real engines, against ONNX Runtime on the files."""

import numpy as np
import pytest

from tests.bounded import graphs
from tests.engines.conftest import warm_builder  # noqa: F401
from tests.engines.models import engine
from tests.onnx_patch.helpers import assert_close
from tests.support import detectors
from tests.support.onnx_models import run_onnxruntime

pytestmark = pytest.mark.engine


@pytest.mark.parametrize("name", detectors.ALL)
def test_detectors(name):
    with engine(detectors.buildable(name)) as session:
        # The second round replays a CUDA graph, where the outputs have a fixed size.
        for feeds, expected in detectors.cases(name) * 2:
            assert_close(detectors.found(name, session.run(feeds).values()), expected, 1e-3)


@pytest.mark.parametrize("name", ["faster_rcnn", "yolo"])
def test_fp16_finds_the_same_objects(name):
    with engine(detectors.buildable(name), precision="fp16") as session:
        for feeds, expected in detectors.cases(name):
            actual = detectors.found(name, session.run(feeds).values())
            assert abs(detectors.count(name, actual) - detectors.count(name, expected)) <= 1
            ours, theirs = (x[0].reshape(-1, x[0].shape[-1])[:, :4] for x in (actual, expected))
            near = (np.abs(ours[:, None] - theirs) < 1).all(2).any(0)
            assert near.sum() >= len(theirs) - 2


@pytest.mark.parametrize("step", graphs.STEPS, ids=lambda step: step.__name__)
def test_each_step(step):
    writer = graphs.Random(1, steps=[step])
    with engine(writer.model()) as session:
        for feeds in list(writer.cases())[1:]:
            expected = run_onnxruntime(writer.model(), feeds)
            assert_close(list(session.run(feeds).values()), expected, 1e-3)
