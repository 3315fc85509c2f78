"""The routes of the server."""

import hmac
from http import HTTPStatus
from typing import Any

from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.types import Receive, Scope, Send

import trtgraft
from trtgraft.serving.inference import infer, require_loaded, send_error
from trtgraft.serving.metadata import VERSION
from trtgraft.serving.models import Model, Models
from trtgraft.serving.refusal import RequestError, quoted

_LIVE = "/v2/health/live"
_READY = "/v2/health/ready"
_MODEL_ROOTS = ("/v2/models/{name}", "/v2/models/{name}/versions/{version}")


class App:
    """Checks the token, answers inference itself, and leaves the other routes to FastAPI."""

    def __init__(self, models: Models) -> None:
        self._models = models
        token = models.settings.token
        self._token = None if token is None else token.encode()
        self._other_routes = _other_routes(models)
        self._by_inference_path = {
            f"{root.format(name=name, version=VERSION)}/infer": model
            for name, model in models.by_name.items()
            for root in _MODEL_ROOTS
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if not self._is_authorised(scope):
            refusal = RequestError("a valid bearer token is needed", HTTPStatus.UNAUTHORIZED)
            await send_error(scope, send, refusal)
        elif scope["method"] == "POST" and (model := self._by_inference_path.get(scope["path"])):
            await infer(self._models, model, scope, receive, send)
        else:
            await self._other_routes(scope, receive, send)

    def _is_authorised(self, scope: Scope) -> bool:
        # An orchestrator's probes carry no secret.
        if self._token is None or scope["path"] in (_LIVE, _READY):
            return True
        scheme, _, given = dict(scope["headers"]).get(b"authorization", b"").partition(b" ")
        return scheme.lower() == b"bearer" and hmac.compare_digest(given.strip(), self._token)


def _health(healthy: bool) -> Response:
    # The protocol says "false" with a 4xx status and an empty body.
    return Response(status_code=HTTPStatus.OK if healthy else HTTPStatus.BAD_REQUEST)


def _find(models: Models, request: Request) -> Model:
    name, version = request.path_params["name"], request.path_params.get("version", VERSION)
    if name not in models.by_name:
        raise RequestError(
            f"unknown model {quoted(name)}; this server has {list(models.by_name)}",
            HTTPStatus.NOT_FOUND,
        )
    if version != VERSION:
        raise RequestError(
            f"model {name!r} has only version {VERSION}, not {quoted(version)}",
            HTTPStatus.NOT_FOUND,
        )
    return models.by_name[name]


def _other_routes(models: Models) -> FastAPI:
    api = FastAPI(openapi_url=None, redirect_slashes=False)

    @api.exception_handler(RequestError)
    async def refused(request: Request, error: RequestError) -> Response:
        return JSONResponse({"error": str(error)}, error.status)

    @api.exception_handler(HTTPException)
    async def unrouted(request: Request, error: HTTPException) -> Response:
        message = f"{error.detail}: {request.method} {quoted(request.scope['path'])}"
        return JSONResponse({"error": message}, error.status_code, error.headers)

    @api.get(_LIVE)
    async def live() -> Response:
        return _health(models.fatal_error is None)

    @api.get(_READY)
    async def ready() -> Response:
        return _health(all(map(models.is_ready, models.by_name.values())))

    @api.get("/v2")
    async def server_metadata() -> dict[str, Any]:
        extensions = ["binary_tensor_data", "model_configuration"]
        return {"name": "trtgraft", "version": trtgraft.__version__, "extensions": extensions}

    @api.post("/v2/repository/index")
    async def index() -> list[dict[str, str]]:
        waiting = "LOADING" if models.fatal_error is None else "UNAVAILABLE"
        return [
            {"name": name, "version": VERSION, "state": "READY" if models.is_ready(m) else waiting}
            for name, m in models.by_name.items()
        ]

    @api.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(models.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def model_ready(request: Request) -> Response:
        return _health(models.is_ready(_find(models, request)))

    async def model_metadata(request: Request) -> dict[str, Any]:
        return require_loaded(_find(models, request)).metadata

    async def model_config(request: Request) -> dict[str, Any]:
        return require_loaded(_find(models, request)).config

    async def misdirected_inference(request: Request) -> None:
        """Only a wrong name or version gets here, and ``_find`` says which."""
        _find(models, request)

    for root in _MODEL_ROOTS:
        api.get(root)(model_metadata)
        api.get(f"{root}/ready")(model_ready)
        api.get(f"{root}/config")(model_config)
        api.post(f"{root}/infer")(misdirected_inference)
    return api
