"""A connection stays in step, however a request is sent."""

import http.client
import itertools
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import pytest
from numpy.testing import assert_array_equal

from tests.serving.support import (
    INFER,
    Running,
    assert_answers,
    connected,
    image,
    message,
    running,
    upsampled,
    wait_until,
)


@pytest.fixture(scope="module")
def server() -> Iterator[Running]:
    with running() as endpoint:
        yield endpoint


def test_pipelined_requests_large_and_small(server: Running) -> None:
    sides = [300, 2, 400, 400, 1, 200, 3]
    images = [image(seed, height=side, width=side) for seed, side in enumerate(sides)]
    with connected(server) as (peer, replies), ThreadPoolExecutor(1) as thread:
        sent = thread.submit(peer.sendall, b"".join(b"".join(message(x)) for x in images))
        for x in images:
            assert_answers(replies, x)
        sent.result()


@pytest.mark.parametrize("cut", [0, 1, -1])
def test_a_body_in_two_parts(server: Running, cut: int) -> None:
    with connected(server) as (peer, replies):
        for seed in range(2):
            head, body = message(image(seed))
            peer.sendall(head + body[:cut])
            server.await_pending(1)
            peer.sendall(body[cut:])
            assert_answers(replies, image(seed))


def test_a_long_body_in_large_and_small_pieces(server: Running) -> None:
    x = image(height=600, width=600)
    head, body = message(x)
    cuts = [0, 3, 100_003, 100_010, len(body) - 5, len(body)]
    with connected(server) as (peer, replies):
        peer.sendall(head)
        for start, end in itertools.pairwise(cuts):
            peer.sendall(body[start:end])
            assert server.request("/v2/health/live").status == 200
        assert_answers(replies, x)


def test_responses_too_large_for_the_socket_arrive_whole_and_in_order(server: Running) -> None:
    images = [image(height=700, width=700), image(1), image(2, height=700, width=700)]
    (head, body), earlier = message(images[-1], "Connection: close\r\n"), images[:-1]
    requests = b"".join([*(b"".join(message(x)) for x in earlier), head, body])
    with connected(server) as (peer, replies), ThreadPoolExecutor(1) as thread:
        sent = thread.submit(peer.sendall, requests)
        for x in images:
            assert_answers(replies, x)
        assert replies.read() == b""
        sent.result()


def test_a_client_that_leaves_before_its_answer_harms_no_other(server: Running) -> None:
    with server.runs.held(), connected(server) as (peer, _):
        peer.sendall(b"".join(message(image(height=301, width=301))))
        wait_until(lambda: server.runs.shapes)
    server.await_pending(0)
    assert_array_equal(server.infer({"x": image()}).as_numpy("y"), upsampled(image()))


def test_expect_continue_and_connection_close(server: Running) -> None:
    x = image(height=300, width=300)
    head, body = message(x, "Expect: 100-continue\r\nConnection: close\r\n")
    with connected(server) as (peer, replies):
        peer.sendall(head)
        assert replies.readline().split()[1] == b"100"
        replies.readline()
        peer.sendall(body)
        assert_answers(replies, x)
        assert replies.read() == b""


@pytest.mark.parametrize("side", [2, 300])
def test_an_offer_to_upgrade_is_declined_and_the_body_kept(server: Running, side: int) -> None:
    """Java's HttpClient makes this offer by default, and so does ``curl --http2``."""
    offer = "Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AAMAAABk\r\n"
    with connected(server) as (peer, replies):
        for seed in range(3):
            x = image(seed, height=side, width=side)
            peer.sendall(b"".join(message(x, offer)))
            assert_answers(replies, x)


def test_a_refused_body_is_not_invited(server: Running) -> None:
    head, _ = message(image(), "Expect: 100-continue\r\nContent-Encoding: br\r\n")
    with connected(server) as (peer, replies):
        peer.sendall(head)
        assert replies.readline().split()[1] == b"415"
        assert http.client.parse_headers(replies)["Connection"] == "close"


@pytest.mark.parametrize(
    ("path", "headers", "status"),
    [("up", {"Content-Encoding": "br"}, 415), ("absent", {}, 404)],
)
def test_an_early_refusal_reaches_a_client_that_asked_to_close(
    server: Running, path: str, headers: dict[str, str], status: int
) -> None:
    """urllib sends ``Connection: close``, and reads nothing until its body has gone."""
    headers = headers | {"Connection": "close"}
    assert server.request(f"/v2/models/{path}/infer", bytes(32 << 20), headers).status == status


@pytest.mark.parametrize(
    "sent",
    [
        b"\0 not HTTP\r\n\r\n",
        b"GET /" + b"a" * 9000,
        b"GET /v2 HTTP/1.1\r\nHost: test\r\nLong: " + b"a" * 9000,
        b"GET /v2 HTTP/1.1\r\nHost: test\r\n" + b"Many: a\r\n" * 130,
        f"POST {INFER} HTTP/1.1\r\nHost: test\r\nTransfer-Encoding: chunked\r\n\r\nz\r\n".encode(),
    ],
    ids=["not HTTP", "long path", "long header", "many headers", "bad chunk"],
)
def test_bad_or_endless_http_is_refused_and_not_logged(
    server: Running, caplog: pytest.LogCaptureFixture, sent: bytes
) -> None:
    with connected(server) as (peer, replies):
        peer.sendall(sent)
        assert replies.readline().split()[1] == b"400"
    assert server.is_ready()
    assert caplog.records == []


def test_a_client_that_leaves_a_pipeline_logs_no_error(
    server: Running, caplog: pytest.LogCaptureFixture
) -> None:
    large = b"".join(message(image(height=900, width=900)))
    with connected(server) as (peer, replies):
        peer.sendall(large + b"GET /v2 HTTP/1.1\r\nHost: test\r\n\r\n" * 3)
        assert replies.readline().split()[1] == b"200"
    assert_array_equal(server.infer({"x": image()}).as_numpy("y"), upsampled(image()))
    assert caplog.records == []
