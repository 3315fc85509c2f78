"""Bodies that go round Uvicorn's parser leave the connection in step, on either event loop."""

import contextlib
import http.client
import socket
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import BinaryIO

import pytest
import tritonclient.http as triton
from numpy.testing import assert_array_equal

from tests.serving.support import (
    PATIENCE_SECONDS,
    Running,
    image,
    inputs,
    running,
    upsampled,
    wait_until,
)
from trtgraft.serving.tensors import Array

JSON_LENGTH = "Inference-Header-Content-Length"


@pytest.fixture(scope="module", params=["uvloop", "asyncio"])
def server(request: pytest.FixtureRequest) -> Iterator[Running]:
    with pytest.MonkeyPatch.context() as patch:
        if request.param == "asyncio":
            patch.setitem(sys.modules, "uvloop", None)
        with running() as endpoint:
            yield endpoint


@contextlib.contextmanager
def connected(server: Running) -> Iterator[tuple[socket.socket, BinaryIO]]:
    host, port = server.address.split(":")
    with socket.create_connection((host, int(port)), PATIENCE_SECONDS) as peer:
        peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with peer.makefile("rb") as replies:
            yield peer, replies


def message(x: Array, extra: str = "") -> tuple[bytes, bytes]:
    body, length = triton.InferenceServerClient.generate_request_body(inputs({"x": x}))
    head = f"POST /v2/models/up/infer HTTP/1.1\r\nHost: test\r\nContent-Length: {len(body)}\r\n"
    return f"{head}{JSON_LENGTH}: {length}\r\n{extra}\r\n".encode(), body


def assert_answers(replies: BinaryIO, x: Array) -> None:
    assert replies.readline().split()[1] == b"200"
    headers = http.client.parse_headers(replies)
    result = triton.InferenceServerClient.parse_response_body(
        replies.read(int(headers["Content-Length"])), header_length=headers[JSON_LENGTH]
    )
    assert_array_equal(result.as_numpy("y"), upsampled(x))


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
