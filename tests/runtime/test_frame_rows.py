"""The rows that a session leaves out of an upload are none that the operator reads."""

import numpy as np
import pytest
from onnx import ValueInfoProto
from onnx.helper import make_node

import trtgraft
from tests.support.frame_models import JOBS, passing
from trtgraft.building.frame_rows import LinearFit, linear_fits
from trtgraft.building.metadata import read_metadata, write_metadata
from trtgraft.building.options import BuildOptions
from trtgraft.building.preparation import prepare


def framed(model, frame, **options):
    return prepare(model, BuildOptions(frame=frame, **options), None).model


@pytest.mark.parametrize("order", ["bgr", "gray"])
@pytest.mark.parametrize("fit", ["letterbox", "stretch"])
def test_the_other_rows_change_nothing(order, fit):
    random, frame = np.random.default_rng(0), f"{order}:400x400,fit={fit},filter=linear"
    (found,) = linear_fits(framed(passing(), frame)).values()
    sides = [*random.integers(1, 400, 6), 3, 48, 96, 128, 143, 144, 160, 192, 240, 288, 336]
    savings = set()
    with trtgraft.Session(passing(), "cpu", frame=frame) as session:
        for height, width in ((height, width) for height in sides for width in sides):
            pixels = random.integers(0, 256, (1, height, width, 1 + 2 * (order == "bgr")), np.uint8)
            start, sent, pitch = found.stripes(pixels.shape)
            is_sent = (np.arange(pixels.size).reshape(pixels.shape) - start) % pitch < sent
            stale = np.where(is_sent, pixels, ~pixels)
            whole, part = (session.run({"frame": each}) for each in (pixels, stale))
            np.testing.assert_array_equal(part["y"], whole["y"])
            savings.add(pitch / sent)
    assert savings >= {1, 2, 3, 5}


def test_a_third_of_1080p_reaches_a_network_of_640():
    assert LinearFit("letterbox", 640, 640).stripes((1, 1080, 1920, 3)) == (5760, 5760, 17280)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("job", ["detect", "segment"])
def test_an_engine_stores_the_fit(job, precision):
    model, options = JOBS[job]
    patched = framed(model, "bgr:320x180", precision=precision, **options)
    stored = read_metadata(write_metadata(patched, BuildOptions()))
    assert stored.fits == {"frame": ("letterbox", 32, 48)}


@pytest.mark.parametrize(
    "frame", ["bgr:99x99", "bgr:99x99,fit=crop,filter=linear", "nv12:98x98,fit=letterbox"]
)
def test_other_filters_and_orders_get_every_row(frame):
    assert linear_fits(framed(passing(), frame)) == {}


@pytest.mark.parametrize("side", ["input", "output"])
@pytest.mark.parametrize("is_read", [False, True])
def test_so_does_a_frame_that_is_needed_elsewhere(side, is_read):
    model = framed(passing(), "bgr:99x99,fit=letterbox")
    (name,) = getattr(next(node for node in model.graph.node if node.op_type == "Cast"), side)
    assert linear_fits(model)
    if is_read:
        model.graph.node.append(make_node("ReduceMax", [name], [name := "brightest"]))
    model.graph.output.append(ValueInfoProto(name=name))
    assert linear_fits(model) == {}
