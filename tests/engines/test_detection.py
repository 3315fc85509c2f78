"""NMS and RoiAlign inside real engines, against the CPU path and NVIDIA's own plugins."""

import pytest

from tests.engines.models import assert_close, engine, on_cpu
from tests.support import detection_models as models
from trtgraft.tensorrt import find_tensorrt

pytestmark = pytest.mark.engine


@pytest.mark.parametrize("name", models.ALL)
def test_every_spelling(name):
    model, feeds = models.ALL[name]
    expected = on_cpu(model, feeds)
    with engine(model) as session:
        # The repeats replay a CUDA graph.
        for _ in range(3):
            assert_close(session.run(feeds), expected)


@pytest.mark.parametrize("name", models.NVIDIA_NMS)
def test_nvidias_plugins_give_the_same(name):
    if not find_tensorrt().release.is_8_6:
        pytest.skip("newer releases have dropped some of these plugins")
    model, feeds = models.NVIDIA_NMS[name]
    with engine(model, keep=["nms"]) as session:
        assert not any(entry.replaced for entry in session.report.entries)
        assert_close(on_cpu(model, feeds), session.run(feeds))


def test_a_standard_node_follows_dynamic_shapes():
    model, feeds = models.standard_nms(dynamic=True)
    fewer = {"boxes": feeds["boxes"][:1, :30], "scores": feeds["scores"][:1, :2, :30]}
    low, high = ({name: x.shape for name, x in each.items()} for each in (fewer, feeds))
    with engine(model, min_shapes=low, opt_shapes=high, max_shapes=high) as session:
        for each in (feeds, fewer, feeds, feeds):
            assert_close(session.run(each), on_cpu(model, each))
