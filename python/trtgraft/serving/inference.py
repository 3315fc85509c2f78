"""The inference endpoint, in plain ASGI because a framework would cost more than a small model."""

import asyncio
import json
import logging
import time
from http import HTTPStatus

from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from trtgraft.errors import InputError, TrtgraftError
from trtgraft.serving.body import Body
from trtgraft.serving.connection import CONNECTION
from trtgraft.serving.models import Loaded, Model, Models
from trtgraft.serving.protocol import Response
from trtgraft.serving.refusal import RequestError
from trtgraft.serving.writer import Part

# Above these, the work leaves the event loop so that other requests keep moving.
_INLINE_JSON_BYTES = 1 << 16
_INLINE_JSON_VALUES = 1 << 12

_JSON = (b"content-type", b"application/json")
_HEADERS_BY_STATUS = {
    HTTPStatus.UNAUTHORIZED: [(b"www-authenticate", b"Bearer")],
    HTTPStatus.REQUEST_TIMEOUT: [(b"connection", b"close")],
    HTTPStatus.TOO_MANY_REQUESTS: [(b"retry-after", b"1")],
}

_log = logging.getLogger("trtgraft.serve")


async def infer(models: Models, model: Model, scope: Scope, receive: Receive, send: Send) -> None:
    started = time.perf_counter()
    try:
        response = await _answer(models, model, scope, receive)
    except ClientDisconnect:
        return
    except Exception as error:
        refusal = _as_refusal(model, error)
        model.metrics.record_failure(refusal.status.value)
        await send_error(scope, send, refusal)
    else:
        await _send_response(scope, send, response)
        model.metrics.record_success(time.perf_counter() - started)


def require_loaded(model: Model) -> Loaded:
    if model.loaded is None:
        raise RequestError(f"model {model.name!r} is still loading", HTTPStatus.SERVICE_UNAVAILABLE)
    return model.loaded


async def _answer(models: Models, model: Model, scope: Scope, receive: Receive) -> Response:
    settings, loaded = models.settings, require_loaded(model)
    if models.fatal_error is not None:
        raise RequestError(
            f"the server needs a restart after a fatal CUDA error: {models.fatal_error}",
            HTTPStatus.SERVICE_UNAVAILABLE,
        )
    body = Body(scope, settings.max_body_bytes)
    # A request takes its place before its body is read, so the queue bounds memory too.
    if model.pending >= settings.max_queue:
        raise RequestError(
            f"model {model.name!r} already holds {model.pending} requests (--max-queue)",
            HTTPStatus.TOO_MANY_REQUESTS,
        )
    model.pending += 1
    try:
        data = await body.read(receive, settings.body_seconds)
        json_bytes = len(data) if body.header_length is None else body.header_length
        if json_bytes <= _INLINE_JSON_BYTES:
            request = loaded.codec.decode(data, body.header_length)
        else:
            request = await asyncio.to_thread(loaded.codec.decode, data, body.header_length)

        results = await loaded.scheduler.submit(request.feeds, alone=scope[CONNECTION].is_alone())
        if isinstance(results, Exception):
            raise _as_refusal(model, results)

        values = sum(results[name].size for name, binary in request.outputs.items() if not binary)
        if values <= _INLINE_JSON_VALUES:
            return loaded.codec.encode(request, results)
        return await asyncio.to_thread(loaded.codec.encode, request, results)
    finally:
        model.pending -= 1


def _as_refusal(model: Model, error: Exception) -> RequestError:
    if isinstance(error, RequestError):
        return error
    if isinstance(error, InputError):
        return RequestError(str(error))
    expected = isinstance(error, TrtgraftError | MemoryError)
    _log.error("%s: %s", model.name, error, exc_info=None if expected else error)
    return RequestError(str(error) or type(error).__name__, HTTPStatus.INTERNAL_SERVER_ERROR)


async def send_error(scope: Scope, send: Send, error: RequestError) -> None:
    headers = [_JSON, *_HEADERS_BY_STATUS.get(error.status, ())]
    await _send(scope, send, error.status, headers, [json.dumps({"error": str(error)}).encode()])


async def _send_response(scope: Scope, send: Send, response: Response) -> None:
    headers = [_JSON]
    if response.binary:
        headers = [
            (b"content-type", b"application/octet-stream"),
            (b"inference-header-content-length", b"%d" % len(response.header)),
        ]
    await _send(scope, send, HTTPStatus.OK, headers, [response.header, *response.binary])


async def _send(
    scope: Scope,
    send: Send,
    status: HTTPStatus,
    headers: list[tuple[bytes, bytes]],
    parts: list[Part],
) -> None:
    length = sum(map(len, parts))
    headers.append((b"content-length", b"%d" % length))
    with scope[CONNECTION].writer.gathering():
        await send({"type": "http.response.start", "status": status.value, "headers": headers})
        for part in parts[:-1]:
            await send({"type": "http.response.body", "body": part, "more_body": True})
        await send({"type": "http.response.body", "body": parts[-1]})
