"""Builds an ONNX file once, and keeps its engine for the next start."""

import contextlib
import fcntl
import hashlib
import json
import logging
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import onnx

import onnx_patch
import trtgraft
from trtgraft import cuda
from trtgraft.api.session import Session
from trtgraft.building.options import BuildOptions, default_timing_cache
from trtgraft.errors import InputError
from trtgraft.inputs import resolve_inputs
from trtgraft.runtime.engine import runnable_tensorrt
from trtgraft.searching.door import find_engine

_log = logging.getLogger("trtgraft.serve")


def open_cached(path: Path, keywords: dict[str, Any]) -> Session:
    model, options = onnx_patch.load(path), BuildOptions.from_keywords(keywords)
    tensorrt, gpu = runnable_tensorrt(), cuda.device_info()
    machine = f"{tensorrt}, {gpu.name} {gpu.compute_capability}, {code_digest()}"
    folder = default_timing_cache().with_name("engines")
    cached = folder / f"{cache_key(model, options, machine)}.engine"

    with _only_builder_of(cached):
        if os.access(cached, os.R_OK):
            try:
                session = Session(cached)
            except InputError as error:
                _log.warning("%s: the cached engine is unusable: %s", path.stem, error)
            else:
                _log.info("%s: using the cached engine %s", path.stem, cached)
                return session
        _log.info("%s: building an engine, which can take minutes", path.stem)
        engine = find_engine(model, resolve_inputs(model, options)).best
        for repair in engine.repairs:
            _log.warning("%s: repaired with %s: %s", path.stem, repair.flags, repair.reason)
        if problem := engine.problem or engine.unchecked:
            # It is not cached, so that every start says so.
            _log.warning("%s: %s", path.stem, problem)
            return Session(engine.plan)
        try:
            with onnx_patch.atomic_write(cached) as file:
                file.write(engine.plan)
        except OSError as error:
            _log.warning("%s: the engine was not cached: %s", path.stem, error)
    return Session(engine.plan)


def code_digest() -> str:
    """Of the code that shapes an engine. A version number stays the same from commit to commit."""
    digest = hashlib.sha256(trtgraft.library_path().read_bytes())
    for package in (trtgraft, onnx_patch):
        for source in sorted(Path(package.__path__[0]).rglob("*.py")):
            digest.update(source.read_bytes())
    return digest.hexdigest()


def cache_key(model: onnx.ModelProto, options: BuildOptions, machine: str) -> str:
    """Covers the weights wherever they were stored, and nothing of the file's name or date."""
    settings = {name: value for name, value in vars(options).items() if name != "timing_cache"}
    digest = hashlib.sha256(json.dumps([machine, settings], sort_keys=True).encode())
    for piece in _pieces(model):
        digest.update(len(piece).to_bytes(8, "little"))
        digest.update(piece)
    return digest.hexdigest()[:32]


def _pieces(message: onnx.ModelProto | onnx.GraphProto) -> Iterator[bytes]:
    """A model in parts, as one over 2 GiB cannot be serialised whole."""
    for field, value in message.ListFields():
        yield field.full_name.encode()
        if isinstance(value, onnx.GraphProto):
            yield from _pieces(value)
        elif field.message_type is None:
            yield repr(value).encode()
        else:
            yield from (item.SerializeToString(deterministic=True) for item in value)


@contextlib.contextmanager
def _only_builder_of(engine: Path) -> Iterator[None]:
    """Servers that start together wait for one build. A read-only cache goes without the lock."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            engine.parent.mkdir(parents=True, exist_ok=True)
            fcntl.flock(stack.enter_context(engine.with_suffix(".lock").open("a")), fcntl.LOCK_EX)
        yield
