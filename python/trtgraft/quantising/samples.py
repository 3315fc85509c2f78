"""Splits `--inputs` into those to calibrate on and those to judge by, and reads them as needed."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx

from trtgraft.building.preparation import with_new_ends
from trtgraft.errors import InputError
from trtgraft.inputs import Feeds, Inputs, resolve_inputs
from trtgraft.inputs.files import files_in, is_archive
from trtgraft.runtime.specs import input_specs

_MOST_SAMPLES = 640
_HELD_OUT_EVERY = 4
_FEW = 32

_Row = list[Any]
"""One sample: a file for each input, or a whole set."""


class Samples:
    """`notes` gathers what was assumed."""

    def __init__(self, model: onnx.ModelProto, inputs: Inputs) -> None:
        if not inputs.given:
            raise InputError(
                "int8 is calibrated on real data, since ranges from noise are wrong. Give a folder "
                "of some hundred pictures or arrays with --inputs."
            )
        ended = with_new_ends(model, inputs.options)
        self._specs, self._options = input_specs(ended.model, ended.profile), inputs.options
        rows = _rows(inputs.given, [spec.name for spec in self._specs])
        count = min(len(rows), _MOST_SAMPLES)
        used = [rows[index * len(rows) // count] for index in range(count)]
        self.held_out = used[1::_HELD_OUT_EVERY] or used
        self.calibration = [row for i, row in enumerate(used) if i % _HELD_OUT_EVERY != 1]
        counts = f"{len(self.calibration)} calibrate and {len(self.held_out)} others judge"
        note = (
            f"Of {len(rows)} inputs, {counts}." if count > 1 else "One input calibrates and judges."
        )
        self.notes = {note + " That is few: give some hundred." * (count < _FEW): None}

    def read(self, rows: Sequence[_Row]) -> Iterator[tuple[Feeds, float]]:
        """Each set of feeds, and the share of the rows that has then been read."""
        is_whole = isinstance(rows[0][0], Mapping) or is_archive(Path(rows[0][0]))
        batch = (self._specs[0].opt_shape or (1,))[0]
        step = 1 if is_whole or len(self._specs[0].shape) < 2 else max(batch, 1)
        for start in range(0, len(rows), step):
            items = [item for row in rows[start : start + step] for item in row]
            given = resolve_inputs(self._specs, self._options, items)
            self.notes |= dict.fromkeys(given.notes)
            for feeds in given.sets.values():
                yield feeds, min((start + step) / len(rows), 1)


def _rows(items: Sequence[Any], names: Sequence[str]) -> list[_Row]:
    """As in `resolve_inputs`, the inputs' files pair up in order, and a lone one is in all."""
    whole: list[Any] = []
    columns: dict[str, list[str]] = {}
    for item in items:
        if isinstance(item, Mapping):
            whole.append(item)
            continue
        name, equals, rest = os.fspath(item).partition("=")
        is_named = bool(equals) and not Path(item).exists()
        path = Path(rest).expanduser() if is_named else Path(item)
        for file in files_in(path) if path.is_dir() else [path]:
            if is_archive(file):
                whole.append(file)
            elif is_named:
                columns.setdefault(name, []).append(f"{name}={file}")
            else:
                columns.setdefault(file.stem if file.stem in names else "", []).append(str(file))
    count = max(map(len, columns.values()), default=0)
    if any(1 < len(column) < count for column in columns.values()):
        counts = " and ".join(str(len(column)) for column in columns.values())
        raise InputError(f"The samples do not pair up: the inputs have {counts}.")
    paired = [[column[i % len(column)] for column in columns.values()] for i in range(count)]
    return [*paired, *([item] for item in whole)]
