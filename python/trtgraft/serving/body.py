"""Reads a request's body, within limits of size and time."""

import asyncio
import zlib
from http import HTTPStatus

import numpy as np
from aiohttp import HttpVersion11, web
from aiohttp.http import HttpProcessingError

from trtgraft.serving.refusal import RequestError, quoted

JSON_LENGTH = "Inference-Header-Content-Length"

_ALIGNMENT = 64
# Copying is most of what the event loop does for an image. So the large pieces of a long body are
# left to a thread. Small ones are not, since a great many would take far more memory than the body.
_LONG_BODY_BYTES = 1 << 20
_LARGE_PIECE_BYTES = 1 << 14
_WINDOW_BITS = {"gzip": 16 + zlib.MAX_WBITS, "deflate": zlib.MAX_WBITS}


class Body:
    """A body that has been announced. Making one refuses it, if its headers are enough to."""

    def __init__(self, request: web.Request, limit: int) -> None:
        self._request = request
        self._limit = limit
        self._length = request.content_length
        self.header_length = _json_length(request)
        if self._length is not None and self._length > limit:
            raise self._too_large(f"has {self._length} bytes")
        self._encoding = request.headers.get("Content-Encoding", "identity").lower()
        if self._encoding != "identity" and self._encoding not in _WINDOW_BITS:
            raise RequestError(
                f"Content-Encoding {quoted(self._encoding)} is not gzip or deflate",
                HTTPStatus.UNSUPPORTED_MEDIA_TYPE,
            )

    async def read(self, seconds: float) -> memoryview:
        request = self._request
        expects = request.headers.get("Expect", "").lower() == "100-continue"
        if expects and request.version == HttpVersion11 and request.transport is not None:
            request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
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
            data = await self._receive()
        except asyncio.CancelledError:
            if not expired:
                raise
            raise RequestError(
                f"the body did not arrive within {seconds:g} s", HTTPStatus.REQUEST_TIMEOUT
            ) from None
        except (HttpProcessingError, web.RequestPayloadError) as error:
            raise RequestError(f"the body is not valid HTTP: {error}") from None
        finally:
            timer.cancel()
        if self._encoding == "identity":
            return data
        return await asyncio.to_thread(self._inflate, data)

    async def _receive(self) -> memoryview:
        if self._length is None:
            return await self._receive_chunked()
        # Or aiohttp would stop and start the socket many times in one body.
        self._request.content.set_read_chunk_size(self._length)
        buffer, filled = self._allocate(self._length), 0
        postponed: list[tuple[int, bytes]] = []
        while filled < self._length:
            # Unlike readany, this does not first join the pieces that have arrived.
            piece, _ = await self._request.content.readchunk()
            if not piece:
                raise RequestError(f"the body ends after {filled} of its {self._length} bytes")
            if self._length >= _LONG_BODY_BYTES and len(piece) >= _LARGE_PIECE_BYTES:
                postponed.append((filled, piece))
            else:
                buffer[filled : filled + len(piece)] = piece
            filled += len(piece)
        if postponed:
            await asyncio.to_thread(_fill, buffer, postponed)
        return buffer

    async def _receive_chunked(self) -> memoryview:
        buffer = bytearray()
        async for piece in self._request.content.iter_any():
            if len(buffer) + len(piece) > self._limit:
                raise self._too_large("is longer")
            buffer += piece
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
            raise RequestError(f"the body is not {self._encoding} data: {error}") from None
        if len(inflated) > self._limit:
            raise self._too_large("inflates to more")
        if not stream.eof or stream.unused_data:
            raise RequestError(f"the body is not one whole {self._encoding} stream")
        return memoryview(inflated)

    def _too_large(self, problem: str) -> RequestError:
        return RequestError(
            f"the limit is {self._limit} bytes (--max-body-mib), and the body {problem}",
            HTTPStatus.REQUEST_ENTITY_TOO_LARGE,
        )


def _fill(buffer: memoryview, pieces: list[tuple[int, bytes]]) -> None:
    """NumPy lets go of the GIL as it copies."""
    target = np.frombuffer(buffer, np.uint8)
    while pieces:
        start, piece = pieces.pop()
        target[start : start + len(piece)] = np.frombuffer(piece, np.uint8)


def _json_length(request: web.Request) -> int | None:
    value = request.headers.get(JSON_LENGTH)
    if value is None:
        return None
    if not (value.isascii() and value.strip().isdigit()) or len(value) > 20:
        raise RequestError(f"{JSON_LENGTH} must be a length, not {quoted(value)}")
    return int(value)
