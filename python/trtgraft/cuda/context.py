"""CUDA contexts: the caller's when one is current, else the device's primary context."""

from __future__ import annotations

import atexit
import functools
import threading
from dataclasses import dataclass

from trtgraft.cuda.driver import check, cu, require_driver
from trtgraft.errors import CudaError

# Synchronising a whole context is illegal while any thread captures a graph in it, so whatever
# may do so holds this too.
capture_lock = threading.RLock()


class _Pushes(threading.local):
    def __init__(self) -> None:
        self.stack: list[bool] = []


_pushes = _Pushes()


@dataclass(frozen=True)
class Context:
    """A CUDA context. `with context:` makes it current on any thread, and nests."""

    handle: int
    device: int
    primary: bool = False

    def __enter__(self) -> Context:
        current = int(cu.cuCtxGetCurrent()[1] or 0)
        push = current != self.handle
        if push and not current and self.primary:
            # CUDA's runtime leaves the primary context on a bare thread too.
            check(cu.cuCtxSetCurrent(self.handle), "enter its context")
            push = False
        elif push:
            check(cu.cuCtxPushCurrent(self.handle), "enter its context")
        _pushes.stack.append(push)
        return self

    def __exit__(self, *exception: object) -> None:
        if _pushes.stack.pop():
            cu.cuCtxPopCurrent()

    def synchronize(self) -> None:
        """Wait for the work of every stream."""
        with capture_lock, self:
            check(cu.cuCtxSynchronize(), "finish its work")


@functools.cache
def primary_context(ordinal: int) -> Context:
    require_driver()
    device = check(cu.cuDeviceGet(ordinal), f"find GPU {ordinal}")
    handle = check(cu.cuDevicePrimaryCtxRetain(device), f"open GPU {ordinal}")
    return Context(int(handle), ordinal, primary=True)


def current_context() -> Context:
    """The context that is current on this thread, else the first GPU's primary context."""
    require_driver()
    handle = int(check(cu.cuCtxGetCurrent(), "find its context") or 0)
    if not handle:
        return primary_context(0)
    _stop_releasing_at_exit(handle)
    return Context(handle, int(check(cu.cuCtxGetDevice(), "find its GPU")))


class Resource:
    """Something that the driver owns, released in its own context when it is collected."""

    exiting = False
    context: Context
    _live = False

    def _release(self) -> None:
        raise NotImplementedError

    def __del__(self) -> None:
        if self._live and not self.exiting:
            try:
                with self.context:
                    self._release()
            except CudaError:
                # A failed context has nothing left to release, and a finaliser cannot report.
                return


@functools.cache
def _stop_releasing_at_exit(handle: int) -> None:
    # pycuda.autoinit destroys its context in an exit handler. Handlers run last in, first
    # out, so one registered after a context is first seen runs while that context lives.
    atexit.register(setattr, Resource, "exiting", True)


_stop_releasing_at_exit(0)
