"""Builds an ONNX file once, and keeps its engine and the verdict on it for the next start."""

import contextlib
import fcntl
import hashlib
import itertools
import json
import logging
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import onnx

import onnx_patch
import trtgraft
from trtgraft import cuda
from trtgraft.api.session import Session
from trtgraft.building.options import BuildOptions, default_timing_cache
from trtgraft.inputs import resolve_inputs
from trtgraft.runtime.engine import runnable_tensorrt
from trtgraft.searching.candidate import Verdict
from trtgraft.searching.door import accept, find_engine

_log = logging.getLogger("trtgraft.serve")


def open_cached(path: Path, keywords: dict[str, Any]) -> Session:
    """A rejected engine is cached too, so that a restart fails at once and not after the search."""
    model, keywords = onnx_patch.load(path), dict(keywords)
    given = keywords.pop("inputs", None)
    inputs = resolve_inputs(model, BuildOptions.from_keywords(keywords), given)
    tensorrt, gpu = runnable_tensorrt(), cuda.device_info()
    machine = f"{tensorrt}, {gpu.name} {gpu.compute_capability}, {code_digest()}"
    folder = default_timing_cache().with_name("engines")
    cached = folder / f"{cache_key(model, inputs.options, machine, inputs.files)}.engine"

    with _only_builder_of(cached):
        try:
            verdict = Verdict(**json.loads(cached.with_suffix(".json").read_text()))
            session = Session(cached)
            _log.info("%s: using the cached engine %s", path.stem, cached)
        except (OSError, TypeError, ValueError) as error:
            if cached.exists():
                _log.warning("%s: the cached engine is unusable: %s", path.stem, error)
            _log.info("%s: building an engine, which can take minutes", path.stem)
            best = find_engine(model, inputs).best
            for repair in best.repairs:
                _log.warning("%s: repaired with %s: %s", path.stem, repair.flags, repair.reason)
            verdict, session = best.verdict, Session(best.plan)
            _store(cached, best.plan, verdict)
    accept(verdict, inputs.options, f"{path} is not served. Delete {cached} to build it again.")
    return session


def _store(cached: Path, plan: bytes, verdict: Verdict) -> None:
    """An engine is never beside another's verdict."""
    try:
        cached.with_suffix(".json").unlink(missing_ok=True)
        with onnx_patch.atomic_write(cached) as file:
            file.write(plan)
        with onnx_patch.atomic_write(cached.with_suffix(".json")) as file:
            file.write(json.dumps(verdict._asdict()).encode())
    except OSError as error:
        _log.warning("The engine was not cached: %s", error)


def code_digest() -> str:
    """Of the code that shapes an engine. A version number stays the same from commit to commit."""
    digest = hashlib.sha256(trtgraft.library_path().read_bytes())
    for package in (trtgraft, onnx_patch):
        for source in sorted(Path(package.__path__[0]).rglob("*.py")):
            digest.update(source.read_bytes())
    return digest.hexdigest()


def cache_key(
    model: onnx.ModelProto, options: BuildOptions, machine: str, inputs: Iterable[Path] = ()
) -> str:
    """Covers the weights wherever they were stored, and nothing of the file's name or date."""
    settings = {name: value for name, value in vars(options).items() if name != "timing_cache"}
    # The modes that check differ only in what they make of the verdict.
    settings["check"] = options.check != "off"
    digest = hashlib.sha256(json.dumps([machine, settings], sort_keys=True).encode())
    for piece in itertools.chain(_pieces(model), (file.read_bytes() for file in inputs)):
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
