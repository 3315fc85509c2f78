"""Judges outputs that were made elsewhere, as by a C++ program on another machine."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from trtgraft.comparing.checks import Array
from trtgraft.comparing.comparison import Expectations
from trtgraft.comparing.results import Comparison
from trtgraft.comparing.tolerances import Tolerance, choose_tolerance
from trtgraft.errors import InputError
from trtgraft.inputs import Feeds, Inputs, InputSource
from trtgraft.inputs.files import read_archive


def judge_answers(
    model: onnx.ModelProto, inputs: Inputs, answers: InputSource, tolerance: Tolerance | None
) -> Comparison:
    """`answers` has one .npz file or mapping for each set of inputs, in their order."""
    items: list[Any] = list(answers) if isinstance(answers, list | tuple) else [answers]
    if len(items) != len(inputs.sets):
        raise InputError(
            f"There are {len(inputs.sets)} set(s) of inputs, but {len(items)} of answers."
        )
    options, expectations = inputs.options, Expectations(model, inputs)
    names = [output.name for output in expectations.model.graph.output]
    tolerance = tolerance or choose_tolerance(model, options.precision, options.tf32)
    return expectations.judge(
        _Replay(_read(item, names) for item in items), tolerance, "The answer"
    )


class _Replay:
    def __init__(self, answers: Iterator[Mapping[str, Array]]) -> None:
        self._answers = answers

    def run(self, feeds: Feeds) -> Mapping[str, Array]:
        return next(self._answers)


def _read(item: Any, names: list[str]) -> dict[str, Array]:
    if not isinstance(item, str | os.PathLike | Mapping):
        raise InputError("answers takes an .npz file, arrays by output name, or a list of these.")
    given = item if isinstance(item, Mapping) else read_archive(Path(item))
    if missing := [name for name in names if name not in given]:
        raise InputError(f"The answers lack the output {missing[0]!r}. They have {list(given)}.")
    arrays = {name: np.asarray(given[name]) for name in names}
    if texts := [name for name in names if arrays[name].dtype.kind not in "biufV"]:
        raise InputError(
            f"The answer for {texts[0]!r} holds {arrays[texts[0]].dtype}, not numbers."
        )
    return arrays
