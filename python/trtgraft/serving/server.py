"""The life of the server's process: listen, load, serve, drain."""

import asyncio
import contextlib
import ctypes
import gc
import ipaddress
import logging
import os
import signal
import socket
import threading
from collections.abc import Mapping
from concurrent.futures import Future, InvalidStateError
from typing import Any

import uvloop
from aiohttp import web
from aiohttp.http import HttpProcessingError

from trtgraft.errors import InputError
from trtgraft.serving.app import application
from trtgraft.serving.connections import Connection, Connections
from trtgraft.serving.models import Models, Opener
from trtgraft.serving.settings import Settings

_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_DRAIN_SECONDS = 60
# Longer than the 60 s for which common load balancers keep an idle connection.
_KEEP_ALIVE_SECONDS = 75
_SOCKET_BUFFER_BYTES = 4 << 20
_BACKLOG = 2048
_HTTP_OPTIONS: dict[str, Any] = {
    "access_log": None,
    "auto_decompress": False,
    "handler_cancellation": True,
    "keepalive_timeout": _KEEP_ALIVE_SECONDS,
    "max_field_size": 8190,
    "max_headers": 128,
    "max_line_size": 8190,
    # By then the server has drained, or given up.
    "shutdown_timeout": 0.1,
}

_log = logging.getLogger("trtgraft.serve")
_http_log = _log.getChild("http")
# A client that sends bad HTTP is told so, and must not be able to fill the log with tracebacks.
_http_log.addFilter(
    lambda record: not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError))
)


class Server:
    """Listens from the moment it is made, so that a taken port is reported before a long build."""

    def __init__(self, openers: Mapping[str, Opener], settings: Settings) -> None:
        self._models = Models(openers, settings)
        self._load_error: Exception | None = None
        self._loader = threading.Thread(target=self._load, name="loader", daemon=True)
        self._stopped: Future[None] = Future()
        self._listener = _listen(settings.host, settings.port)
        host, port = self._listener.getsockname()[:2]
        self.address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        if settings.token is None and not ipaddress.ip_address(host).is_loopback:
            _log.warning(
                "no token is set: anyone who can reach %s can use the models", self.address
            )

    def run(self) -> None:
        """Serves until ``stop``, then finishes the requests that it has accepted."""
        self._loader.start()
        with self._listener:
            uvloop.run(self._serve())
        if self._load_error is not None or not self._loader.is_alive():
            self._models.close()
        if self._load_error is not None:
            raise self._load_error

    def stop(self) -> None:
        with contextlib.suppress(InvalidStateError):
            self._stopped.set_result(None)

    def run_as_process(self) -> None:
        """``run`` for the main thread of a process that does nothing else."""
        keep_freed_memory()
        # A full collection that walks every imported module would stall all requests.
        gc.freeze()
        previous = {number: signal.signal(number, self._on_signal) for number in _SIGNALS}
        try:
            self.run()
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)
        if self._loader.is_alive():
            # A build cannot be cancelled, and the interpreter cannot shut down safely under one.
            logging.shutdown()
            os._exit(0)

    def _on_signal(self, number: int, frame: object) -> None:
        # A second Ctrl-C does not wait for the drain.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        self.stop()

    async def _serve(self) -> None:
        connections = Connections(self._models.settings)
        app = application(self._models, connections)
        runner = web.AppRunner(app, logger=_http_log, **_HTTP_OPTIONS)
        await runner.setup()
        http = runner.server
        assert http is not None
        loop = asyncio.get_running_loop()
        accepting = await loop.create_server(
            lambda: Connection(http(), connections), sock=self._listener, backlog=_BACKLOG
        )
        await asyncio.wrap_future(self._stopped)
        accepting.close()
        # A connection that has just been accepted is announced in the loop's next turn.
        await asyncio.sleep(0)
        # aiohttp's own shutdown stops reading, which would lose a request whose body is on its way.
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(connections.close(), _DRAIN_SECONDS)
        await runner.cleanup()

    def _load(self) -> None:
        try:
            self._models.load()
        except Exception as error:
            self._load_error = error
            self.stop()


def _listen(host: str, port: int) -> socket.socket:
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"cannot listen on {host}:{port}: {cause}") from None
    # Connections inherit this. Without it a response's second write waits 40 ms for an ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    _widen_buffers(listener)
    return listener


def _widen_buffers(listener: socket.socket) -> None:
    """Lets a whole image pass in few system calls, where the system allows buffers that large."""
    for option in (socket.SO_RCVBUF, socket.SO_SNDBUF):
        # Setting a size ends the kernel's own tuning, so a capped one would do harm.
        with socket.socket(listener.family) as trial:
            trial.setsockopt(socket.SOL_SOCKET, option, _SOCKET_BUFFER_BYTES)
            if trial.getsockopt(socket.SOL_SOCKET, option) >= _SOCKET_BUFFER_BYTES:
                listener.setsockopt(socket.SOL_SOCKET, option, _SOCKET_BUFFER_BYTES)


def keep_freed_memory() -> None:
    """Stops glibc from unmapping each large tensor, whose successor would fault in every page."""
    trim_threshold, top_pad, mmap_threshold = -1, -2, -3
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None)
    if mallopt is not None:
        mallopt(mmap_threshold, 32 << 20)
        mallopt(trim_threshold, 256 << 20)
        mallopt(top_pad, 64 << 20)
