"""Reads a request's body, within limits of size and time."""

import asyncio
import zlib
from http import HTTPStatus

import numpy as np
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope

from trtgraft.serving.connection import CONNECTION
from trtgraft.serving.refusal import RequestError, quoted

_ALIGNMENT = 64
_WINDOW_BITS = {b"gzip": 16 + zlib.MAX_WBITS, b"deflate": zlib.MAX_WBITS}


class Body:
    """A body that has been announced. Making one refuses it, if its headers are enough to."""

    def __init__(self, scope: Scope, limit: int) -> None:
        headers = dict(scope["headers"])
        self._read_rest = scope[CONNECTION].read_rest
        self._limit = limit
        self._length = _length_header(headers, "Content-Length")
        self.header_length = _length_header(headers, "Inference-Header-Content-Length")
        if self._length is not None and self._length > limit:
            raise self._too_large(f"has {self._length} bytes")
        self._encoding = headers.get(b"content-encoding", b"identity").lower()
        if self._encoding != b"identity" and self._encoding not in _WINDOW_BITS:
            raise RequestError(
                f"Content-Encoding {quoted(self._encoding.decode('latin-1'))} "
                "is not gzip or deflate",
                HTTPStatus.UNSUPPORTED_MEDIA_TYPE,
            )

    async def read(self, receive: Receive, seconds: float) -> memoryview:
        # A stalled upload holds a place in the queue. asyncio.timeout needs Python 3.11.
        loop, task = asyncio.get_running_loop(), asyncio.current_task()
        assert task is not None
        expired = False

        def expire() -> None:
            nonlocal expired
            expired = True
            task.cancel()

        timer = loop.call_later(seconds, expire)
        try:
            data = await self._receive(receive)
        except asyncio.CancelledError:
            if not expired:
                raise
            raise RequestError(
                f"the body did not arrive within {seconds:g} s", HTTPStatus.REQUEST_TIMEOUT
            ) from None
        finally:
            timer.cancel()
        if self._encoding == b"identity":
            return data
        return await asyncio.to_thread(self._inflate, data)

    async def _receive(self, receive: Receive) -> memoryview:
        if self._length is None:
            return await self._receive_chunked(receive)
        chunk, more = await _next_chunk(receive)
        if not more:
            return memoryview(chunk)
        buffer = self._allocate(self._length)
        buffer[: len(chunk)] = chunk
        await self._read_rest(buffer[len(chunk) :])
        return buffer

    async def _receive_chunked(self, receive: Receive) -> memoryview:
        buffer, more = bytearray(), True
        while more:
            chunk, more = await _next_chunk(receive)
            if len(buffer) + len(chunk) > self._limit:
                raise self._too_large("is longer")
            buffer += chunk
        return memoryview(buffer)

    def _allocate(self, length: int) -> memoryview:
        """Places the body so that the tensor after its JSON is aligned, and needs no copy."""
        block = np.empty(length + _ALIGNMENT, np.uint8)
        start = -(block.ctypes.data + (self.header_length or 0)) % _ALIGNMENT
        return block.data[start : start + length]

    def _inflate(self, data: memoryview) -> memoryview:
        stream = zlib.decompressobj(_WINDOW_BITS[self._encoding])
        try:
            inflated = stream.decompress(data, self._limit + 1)
        except zlib.error as error:
            raise RequestError(f"the body is not {self._encoding.decode()} data: {error}") from None
        if len(inflated) > self._limit:
            raise self._too_large("inflates to more")
        if not stream.eof or stream.unused_data:
            raise RequestError(f"the body is not one whole {self._encoding.decode()} stream")
        return memoryview(inflated)

    def _too_large(self, problem: str) -> RequestError:
        return RequestError(
            f"the limit is {self._limit} bytes (--max-body-mib), and the body {problem}",
            HTTPStatus.REQUEST_ENTITY_TOO_LARGE,
        )


def _length_header(headers: dict[bytes, bytes], name: str) -> int | None:
    value = headers.get(name.lower().encode())
    if value is None:
        return None
    if not value.isdigit() or len(value) > 20:
        raise RequestError(f"{name} must be a length, not {quoted(value.decode('latin-1'))}")
    return int(value)


async def _next_chunk(receive: Receive) -> tuple[bytes, bool]:
    message = await receive()
    if message["type"] != "http.request":
        raise ClientDisconnect
    return message.get("body", b""), message.get("more_body", False)
