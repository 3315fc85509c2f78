"""Runs a session on any number of pictures, and writes what it found into a folder."""

from __future__ import annotations

import json
import logging
from collections import deque
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from PIL import Image

from onnx_patch import atomic_write
from trtgraft.building.progress import Progress
from trtgraft.errors import InputError
from trtgraft.inputs.files import files_in, read_picture
from trtgraft.inputs.fitting import Colours, Fitter, channel_axes
from trtgraft.runtime import BaseSession
from trtgraft.viewing.answers import Array, read_answer
from trtgraft.viewing.drawing import draw
from trtgraft.viewing.files import write_arrays

RESULTS = "results.jsonl"
_DRAWN_AS = {".jpg": "JPEG", ".jpeg": "JPEG", ".png": "PNG"}
_QUALITY = 90

_log = logging.getLogger("trtgraft.run")


def list_pictures(sources: Sequence[Path], output: Path) -> list[Path]:
    """Refuses, before any work, what would overwrite a picture or another picture's results."""
    if missing := [source for source in sources if not source.exists()]:
        raise InputError(f"{missing[0]}: No such file or directory")
    files = [f for s in sources for f in (files_in(s, arrays=False) if s.is_dir() else [s])]
    if output.exists() and not output.is_dir():
        raise InputError(f"{output} is a file; name a folder for the results")
    folders = {path.resolve().parent for path in files} | {path.parent.resolve() for path in files}
    if output.resolve() in folders:
        raise InputError(f"{output} holds the pictures themselves; name another folder")
    owners: dict[str, Path] = {}
    for path in files:
        if (other := owners.setdefault(_drawn_name(path), path)) != path:
            raise InputError(f"{other} and {path} would share a name in {output}")
    return files


def run_folder(
    session: BaseSession,
    files: Sequence[Path],
    output: Path,
    colours: Colours,
    draws: bool,
    progress: Progress,
) -> int:
    """Returns how many pictures were answered. The others are named, each with its cause."""
    spec, *others = session.inputs
    if others or not (spec.frame or channel_axes(spec)):
        raise InputError("A folder of results needs a model whose only input takes a picture.")
    fitter, answered = Fitter(spec, colours), 0
    # Pictures that are on their way through the session, and the errors of those among them.
    queue: deque[tuple[Path, Image.Image | str]] = deque()

    def feeds() -> Iterator[Array]:
        for index, path in enumerate(files):
            progress(path.name, index / len(files))
            try:
                with path.open("rb") as stream:
                    picture = read_picture(stream, path.name, admit=spec.check_frame_size)
                ((_, batch),) = fitter.fit([(path.name, picture)])
                spec.check(batch.dtype, batch.shape)
            except (InputError, OSError) as error:
                _log.warning("%s is passed over: %s", path, error)
                queue.append((path, str(error)))
                continue
            size = batch.shape[-3:-1] if channel_axes(spec) == [-1] else batch.shape[-2:]
            # With no frame, the answers are in the pixels of the network's input.
            queue.append((path, picture if spec.frame else picture.resize(size[::-1])))
            yield batch

    output.mkdir(parents=True, exist_ok=True)
    with atomic_write(output / RESULTS) as results:

        def write(path: Path, **fields: Any) -> None:
            results.write(json.dumps({"file": str(path), **fields}).encode() + b"\n")

        for outputs in session.stream(feeds()):
            path, picture = queue.popleft()
            while isinstance(picture, str):
                write(path, error=picture)
                path, picture = queue.popleft()
            answer = read_answer(outputs, session.job, picture.width)
            if answer.arrays:
                answer.line["arrays"] = f"{_drawn_name(path)}.npz"
                write_arrays(output / answer.line["arrays"], answer.arrays)
            write(path, width=picture.width, height=picture.height, **answer.line)
            if draws:
                with atomic_write(drawn := output / _drawn_name(path)) as file:
                    kind = _DRAWN_AS[drawn.suffix.lower()]
                    draw(picture, answer).save(file, kind, quality=_QUALITY, compress_level=1)
            answered += 1
        for path, error in queue:
            write(path, error=error)
    for note in fitter.notes:
        _log.warning("%s", note)
    return answered


def _drawn_name(path: Path) -> str:
    return path.name if path.suffix.lower() in _DRAWN_AS else f"{path.name}.png"
