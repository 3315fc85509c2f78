"""Only a lone request of shapes that have been quick runs on the event loop."""

import math
from collections.abc import Iterator

import pytest
from numpy.testing import assert_array_equal
from tritonclient.utils import InferenceServerException

from tests.serving.support import Running, image, running, upsampled
from trtgraft.errors import CudaError
from trtgraft.serving import scheduler


def runs_on_the_loop(server: Running, seed: int = 0, height: int = 3) -> bool:
    x = image(seed, height=height)
    assert_array_equal(server.infer({"x": x}).as_numpy("y"), upsampled(x))
    return server.runs.on_event_loop


@pytest.fixture
def server(monkeypatch: pytest.MonkeyPatch) -> Iterator[Running]:
    """Every run counts as quick, and the usual shape has just earned its trust."""
    monkeypatch.setattr(scheduler, "_QUICK_SECONDS", math.inf)
    with running() as endpoint:
        assert not any(runs_on_the_loop(endpoint, seed) for seed in range(8))
        yield endpoint


def test_trust_is_earned_shape_by_shape(server: Running) -> None:
    assert runs_on_the_loop(server, 8)
    assert not runs_on_the_loop(server, height=5)
    assert runs_on_the_loop(server, 9)
    assert server.metric("trtgraft_batch_requests_sum") == 11


def test_one_slow_run_ends_it(server: Running, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(scheduler, "_QUICK_SECONDS", 0)
    assert runs_on_the_loop(server)
    monkeypatch.setattr(scheduler, "_QUICK_SECONDS", math.inf)
    assert not runs_on_the_loop(server)


def test_a_request_with_company_goes_to_a_thread(server: Running) -> None:
    with server.announced(100):
        server.await_pending(1)
        assert not runs_on_the_loop(server)


def test_a_fatal_error_on_the_loop_ends_the_health(server: Running) -> None:
    server.runs.error = CudaError("an illegal memory access", fatal=True)
    with pytest.raises(InferenceServerException, match=r"\[500\].*illegal memory access"):
        server.infer({"x": image()})
    assert server.runs.on_event_loop
    assert not server.is_ready()
