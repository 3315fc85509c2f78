"""The way of an inference request: a place in the queue, its body, its run and its answer."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Iterator
from http import HTTPStatus

from aiohttp import web

from trtgraft.errors import InputError, TrtgraftError
from trtgraft.serving.body import JSON_LENGTH, Body
from trtgraft.serving.connections import Connections
from trtgraft.serving.models import Loaded, Model, Models
from trtgraft.serving.protocol import Codec, Request
from trtgraft.serving.refusal import RequestError
from trtgraft.serving.response import Response

# Longer JSON is parsed in a thread, so that other requests keep moving.
_SHORT_JSON_BYTES = 1 << 16
# An answer up to this size is copied together, to go out with its headers in one system call.
_SHORT_ANSWER_BYTES = 1 << 16
# nginx's status for a request whose client left. It is counted, and never sent.
_ABANDONED = 499

_log = logging.getLogger("trtgraft.serve")


def require_loaded(model: Model) -> Loaded:
    if model.loaded is None:
        raise RequestError(f"model {model.name!r} is still loading", HTTPStatus.SERVICE_UNAVAILABLE)
    return model.loaded


class Inference:
    def __init__(self, models: Models, connections: Connections) -> None:
        self._models = models
        self._connections = connections
        # Parsed JSON takes many times the memory of its text.
        self._one_long_parse = asyncio.Lock()

    async def answer(self, model: Model, http: web.Request) -> web.StreamResponse:
        """The server cancels this when the client leaves."""
        started = time.perf_counter()
        try:
            loaded = self._require_healthy(model)
            body = Body(http, self._models.settings.max_body_bytes)
            with self._place(model, http):
                reply = await self._send(http, await self._run(loaded, body))
        except asyncio.CancelledError:
            model.metrics.record_failure(_ABANDONED)
            raise
        except ConnectionError:
            model.metrics.record_failure(_ABANDONED)
            return web.Response(status=_ABANDONED)
        except Exception as error:
            refusal = _as_refusal(model, error)
            model.metrics.record_failure(refusal.status.value)
            # These hold the body, in a cycle that only a full collection would free.
            error.__traceback__ = error.__context__ = None
            raise refusal from None
        model.metrics.record_success(time.perf_counter() - started)
        return reply

    def _require_healthy(self, model: Model) -> Loaded:
        if self._models.fatal_error is not None:
            raise RequestError(
                f"the server needs a restart after a fatal CUDA error: {self._models.fatal_error}",
                HTTPStatus.SERVICE_UNAVAILABLE,
            )
        return require_loaded(model)

    @contextlib.contextmanager
    def _place(self, model: Model, http: web.Request) -> Iterator[None]:
        """Held from before the body is read until the answer has gone, so it bounds memory too."""
        if model.pending >= self._models.settings.max_queue:
            raise RequestError(
                f"model {model.name!r} already holds {model.pending} requests (--max-queue)",
                HTTPStatus.TOO_MANY_REQUESTS,
            )
        if http.transport is None or http.transport.is_closing():
            raise ConnectionResetError
        model.pending += 1
        try:
            with self._connections.busy(http.transport):
                yield
        finally:
            model.pending -= 1

    async def _run(self, loaded: Loaded, body: Body) -> Response:
        data = await body.read(self._models.settings.body_seconds)
        request = await self._decode(loaded.codec, data, body.header_length)
        if request.files:
            await asyncio.to_thread(request.decode_pictures)
        return loaded.codec.encode(request, await loaded.scheduler.run(request.feeds))

    async def _decode(self, codec: Codec, data: memoryview, json_bytes: int | None) -> Request:
        if (len(data) if json_bytes is None else json_bytes) <= _SHORT_JSON_BYTES:
            return codec.decode(data, json_bytes)
        async with self._one_long_parse:
            parse = asyncio.create_task(asyncio.to_thread(codec.decode, data, json_bytes))
            try:
                return await asyncio.shield(parse)
            finally:
                # A thread cannot be cancelled, so it keeps its place even if the client has left.
                await asyncio.wait([parse])

    async def _send(self, http: web.Request, response: Response) -> web.StreamResponse:
        # The JSON is made twice, to measure and to send, so that it is never in memory as a whole.
        json_bytes = 0
        for text in response.json():
            if json_bytes:
                await asyncio.sleep(0)
            json_bytes += len(text)
        length = json_bytes + sum(map(len, response.binary))
        headers = {"Content-Type": "application/json", "Content-Length": str(length)}
        if response.binary:
            headers |= {"Content-Type": "application/octet-stream", JSON_LENGTH: str(json_bytes)}

        pieces = response.pieces()
        reply = (
            web.Response(body=b"".join(pieces), headers=headers)
            if length <= _SHORT_ANSWER_BYTES
            else web.StreamResponse(headers=headers)
        )
        if self._connections.closing:
            reply.force_close()
        await reply.prepare(http)
        for piece in pieces:
            await asyncio.sleep(0)
            await reply.write(piece)
        await http.writer.drain()
        await reply.write_eof()
        return reply


def _as_refusal(model: Model, error: Exception) -> RequestError:
    if isinstance(error, RequestError):
        return error
    if isinstance(error, InputError):
        return RequestError(str(error))
    expected = isinstance(error, TrtgraftError | MemoryError)
    _log.error("%s: %s", model.name, error, exc_info=None if expected else error)
    return RequestError(str(error) or type(error).__name__, HTTPStatus.INTERNAL_SERVER_ERROR)
