"""The life of the server's process: listen, load, serve, drain."""

import ctypes
import gc
import ipaddress
import logging
import os
import signal
import socket
import threading
from collections.abc import Mapping

import uvicorn

from trtgraft.errors import InputError
from trtgraft.serving.app import App
from trtgraft.serving.connection import Connection
from trtgraft.serving.models import Models, Opener
from trtgraft.serving.settings import Settings

_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_DRAIN_SECONDS = 60
# Longer than the 60 s for which common load balancers keep an idle connection.
_KEEP_ALIVE_SECONDS = 75
_SOCKET_BUFFER_BYTES = 4 << 20

_log = logging.getLogger("trtgraft.serve")


class Server:
    """Listens from the moment it is made, so that a taken port is reported before a long build."""

    def __init__(self, openers: Mapping[str, Opener], settings: Settings) -> None:
        self._models = Models(openers, settings)
        self._load_error: Exception | None = None
        self._loader = threading.Thread(target=self._load, name="loader", daemon=True)
        self._http = uvicorn.Server(
            uvicorn.Config(
                App(self._models),
                interface="asgi3",
                http=Connection,
                lifespan="off",
                ws="none",
                log_config=None,
                log_level="warning",
                access_log=False,
                proxy_headers=False,
                server_header=False,
                timeout_keep_alive=_KEEP_ALIVE_SECONDS,
                timeout_graceful_shutdown=_DRAIN_SECONDS,
            )
        )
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
            self._http.run([self._listener])
        if self._load_error is not None or not self._loader.is_alive():
            self._models.close()
        if self._load_error is not None:
            raise self._load_error

    def stop(self) -> None:
        self._http.should_exit = True

    def run_as_process(self) -> None:
        """``run`` for the main thread of a process that does nothing else."""
        keep_freed_memory()
        # A full collection that walks every imported module would stall all requests.
        gc.freeze()
        # Uvicorn raises the signal again once it has drained. A drained server has not failed.
        previous = {number: signal.signal(number, lambda *_: self.stop()) for number in _SIGNALS}
        try:
            self.run()
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)
        if self._loader.is_alive():
            # A build cannot be cancelled, and the interpreter cannot shut down safely under one.
            logging.shutdown()
            os._exit(0)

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
