"""`--frame` inside real engines, against ONNX Runtime on the standard form."""

import numpy as np
import pytest

import trtgraft
from tests.engines.models import assert_close, engine, on_cpu
from tests.support.frame_models import JOBS, passing, scene
from tests.support.pictures import pixels

pytestmark = pytest.mark.engine

SIZES = [(320, 180), (97, 320), (1, 1), (320, 180)]


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("job", JOBS)
def test_answers_at_every_size(job, precision):
    model, options = JOBS[job]
    sets = [{"frame": scene(*size, seed)[None]} for seed, size in enumerate(SIZES)]
    options = options | {"optimization_level": 0, "timing_cache": None, "precision": precision}
    assert trtgraft.compare(model, inputs=sets, frame="bgr:320x180", **options).passed


@pytest.mark.parametrize("plugins", ["auto", "none"])
def test_nv12_gives_the_cpus_levels(plugins):
    options = {"frame": "nv12:320x180,fit=letterbox,matrix=bt709", "plugins": plugins}
    with engine(passing(), **options) as session:
        assert session.inputs[0].frame.matrix == "bt709"
        for width, height in ((320, 180), (2, 2), (180, 320)):
            feeds = {"frame": pixels(width, height * 3 // 2)[None, ..., 0].copy()}
            assert_close(session.run(feeds), on_cpu(passing(), feeds, **options), 1e-6)


def test_the_engine_knows_its_job(tmp_path):
    model, options = JOBS["segment"]
    settings = {"frame": "bgr:320x180", "optimization_level": 0, "timing_cache": None}
    trtgraft.build(model, tmp_path / "x.engine", precision="fp16", **settings, **options)
    with trtgraft.Session(tmp_path / "x.engine") as session:
        assert (session.job.task, session.job.names) == ("segment", ("cat", "dog", "ñandú"))
        found = session.run({"frame": scene(320, 180)[None]})
    assert np.any(found["det_masks"][0, : found["num_dets"].item()])


@pytest.mark.parametrize("make", [np.empty, trtgraft.cuda.pinned_empty])
def test_uploading_some_rows_gives_what_the_whole_frame_does(make):
    model, options = passing((2, 3, 160, 240)), {"frame": "bgr:1200x900,fit=letterbox"}
    with engine(model, **options) as session:
        assert session._runner.engine.inputs[0].fit == ("letterbox", 160, 240)
        for width, height in ((720, 405), (960, 540), (1200, 675), (333, 960), (721, 405)):
            frames = make((2, height, width, 3), np.uint8)
            frames[...] = np.random.default_rng(width).integers(0, 256, frames.shape)
            feeds = {"frame": frames}
            assert_close(session.run(feeds), on_cpu(model, feeds, **options), 1e-6)
