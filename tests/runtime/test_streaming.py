"""`Session.stream`, and the copy on several threads."""

import numpy as np
import pytest
from onnx.helper import make_node

import trtgraft
from tests.support.onnx_models import make_model, noise
from trtgraft.runtime.copying import copy_in_pieces


@pytest.fixture
def session():
    return trtgraft.Session(make_model([make_node("Neg", ["x"], ["y"])], {"x": (2,)}), "cpu")


def test_feeds_and_bare_arrays_are_answered_in_order(session):
    items = [noise(2, seed=seed) for seed in range(5)]
    given = [{"x": x} if index % 2 else x for index, x in enumerate(items)]
    np.testing.assert_array_equal([each["y"] for each in session.stream(given)], np.negative(items))
    assert list(session.stream([])) == []


def failing_camera():
    yield from (noise(2), noise(2))
    raise OSError("unplugged")


@pytest.mark.parametrize(
    ("items", "error"),
    [([noise(2), noise(2), noise(3), noise(2)], trtgraft.InputError), (failing_camera(), OSError)],
)
def test_what_came_before_an_error_is_answered(items, error, session):
    answers = []
    with pytest.raises(error):
        answers.extend(session.stream(items))
    assert len(answers) == 2


@pytest.mark.parametrize(
    "source",
    [noise(1, 701, 901, 3), noise(1, 701, 901, 3)[..., ::-1], noise(3, 600, 600).T, noise(131073)],
    ids=["contiguous", "reversed", "transposed", "one piece"],
)
def test_each_byte_is_announced_once_and_only_when_it_is_there(source):
    target, sent = np.zeros(source.shape, np.float32), np.zeros(source.size, np.float32)

    def send(piece):
        start = (piece.ctypes.data - target.ctypes.data) // 4
        assert piece.flags.c_contiguous
        sent[start : start + piece.size] += piece.ravel()

    copy_in_pieces(target, source, send)
    np.testing.assert_array_equal(sent, source.ravel())
