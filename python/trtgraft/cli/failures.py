"""Turns whatever stops a command into one message and an exit status."""

import functools
import logging
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import typer

from trtgraft.cli.console import err, say_aside
from trtgraft.errors import BuildError, CheckError, TrtgraftError

COMPARISON_FAILED = 1
CANNOT_PROCEED = 2
INCONCLUSIVE = 3

TENSORRT_LOG = "trtgraft.tensorrt"

_SECONDS_TO_UNWIND = 2.0


def guarded(command: Callable[..., None]) -> Callable[..., None]:
    """Wraps a command so that it never ends in a traceback, nor in status 1 by accident."""

    @functools.wraps(command)
    def run(**arguments: Any) -> None:
        try:
            with _prompt_interrupts():
                command(**arguments)
            return
        except (typer.Exit, typer.BadParameter):
            raise
        except BrokenPipeError:
            # The reader left, as `head` does. Python would complain when it flushes at exit.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        except KeyboardInterrupt:
            _leave_at_once()
        except Exception as error:
            if os.environ.get("TRTGRAFT_TRACEBACK"):
                err.print_exception()
            say_aside(f"error: {_describe(error)}", "red")
            if isinstance(error, CheckError):
                raise typer.Exit(
                    INCONCLUSIVE if error.inconclusive else COMPARISON_FAILED
                ) from None
        raise typer.Exit(CANNOT_PROCEED)

    return run


def _leave_at_once() -> None:
    """A builder that cannot be stopped may still be running, and would crash an orderly exit."""
    err.show_cursor()
    os.write(2, b"\nerror: interrupted\n")
    os._exit(CANNOT_PROCEED)


def _describe(error: Exception) -> str:
    from onnx_patch import ModelError

    if isinstance(error, BuildError) and error.details != str(error):
        verbose = logging.getLogger(TENSORRT_LOG).isEnabledFor(logging.INFO)
        return f"{error}\n" + (error.details if verbose else "--verbose shows TensorRT's own text.")
    if isinstance(error, TrtgraftError | ModelError):
        return str(error)
    if isinstance(error, OSError):
        cause = error.strerror or str(error)
        return f"{error.filename}: {cause}" if error.filename else cause
    if isinstance(error, MemoryError):
        return "out of host memory; try smaller shapes"
    return (
        f"unexpected {type(error).__name__}: {error}\n"
        "This may be a fault in trtgraft. Set TRTGRAFT_TRACEBACK=1 to see where it arose."
    )


@contextmanager
def _prompt_interrupts() -> Iterator[None]:
    """Makes Ctrl-C work inside native calls, such as a long run of ONNX Runtime.

    Python raises KeyboardInterrupt only once such a call returns, but it writes to the wake-up
    descriptor at once. Outputs are renamed into place, so an abrupt exit spoils none.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    finished = threading.Event()

    def watch() -> None:
        while received := os.read(reader, 1):
            # A command with a handler of its own, as the server has, decides when to stop.
            unhandled = signal.getsignal(signal.SIGINT) is signal.default_int_handler
            if received[0] == signal.SIGINT and unhandled and not finished.wait(_SECONDS_TO_UNWIND):
                _leave_at_once()
        os.close(reader)

    previous = signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
    threading.Thread(target=watch, name="interrupt-watch", daemon=True).start()
    try:
        yield
    finally:
        finished.set()
        signal.set_wakeup_fd(previous)
        os.close(writer)
