"""JPEG and PNG files in requests."""

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose

from tests.serving.support import INFER, inputs, running, serve_command
from tests.support.colour_finder import BLUE_BOX, FRAME, RED_BOX, finder, scene
from tests.support.pictures import encoded, png


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.engine)])
def server(request, tmp_path_factory):
    onnx.save(finder(masks=True), path := tmp_path_factory.mktemp("model") / "up.onnx")
    flags = "--device", request.param, "--frame", FRAME, "--nms", "auto", "--optimization-level", 0
    with serve_command(path, *flags) as (endpoint, _):
        yield endpoint


@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
def test_a_picture_as_the_body(server, kind):
    reply = server.request(INFER, encoded(scene(), kind))
    found = {each["name"]: each["data"] for each in reply.json()["outputs"]}
    assert (found["num_dets"], found["det_classes"][:2]) == ([2], [0, 1])
    assert_allclose(found["det_boxes"][:8], [*RED_BOX, *BLUE_BOX])


def test_bytes_from_tritonclient_give_what_the_frame_gives(server):
    with server.client() as client:
        of_file = client.infer("up", inputs({"frame": np.array([encoded(scene())], object)}))
    of_frame = server.infer({"frame": np.ascontiguousarray(scene()[None, ..., ::-1])})
    assert of_file.as_numpy("det_masks").shape == (1, 2, 128, 8)
    for name in ("num_dets", "det_boxes", "det_scores", "det_masks"):
        assert np.array_equal(of_file.as_numpy(name), of_frame.as_numpy(name))


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        # It holds no pixels, so decoding it would give another error.
        (png(9000, 9000, 8), "at most 256, not 9000x9000"),
        (png(60000, 60000, 8), "pixels"),
        (encoded(scene(), "JPEG")[:700], "Cannot read the picture"),
        (encoded(scene())[:60], "Cannot read the picture"),
        (png(2, 1, 16, bytes(13)), "more than 8 bits"),
    ],
    ids=["large", "huge", "cut JPEG", "cut PNG", "16 bits"],
)
def test_a_bad_picture_gets_400_and_the_server_goes_on(server, body, cause):
    reply = server.request(INFER, body)
    assert reply.status == 400 and cause in reply.json()["error"]
    assert server.request(INFER, encoded(scene())).status == 200


def test_a_model_with_no_frame_says_what_it_lacks():
    with running() as plain:
        reply = plain.request(INFER, encoded(scene()))
    assert reply.status == 400 and "--frame" in reply.json()["error"]
