"""`trtgraft.quantize`: from a float model to a Q/DQ file, with no GPU."""

from __future__ import annotations

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx

import onnx_patch
from onnx_patch.graph.protos import all_nodes, is_plugin
from onnx_patch.pipeline import Stage
from trtgraft.building.options import BuildOptions
from trtgraft.building.preparation import ModelSource, as_model, prepare
from trtgraft.building.progress import Progress, silent
from trtgraft.comparing.page import render_page
from trtgraft.destination import check_destination
from trtgraft.errors import CheckError, InputError
from trtgraft.inputs import InputSource, resolve_inputs
from trtgraft.quantising.study import Quantisation, Study


def quantize(
    model: ModelSource,
    output: str | os.PathLike[str],
    *,
    inputs: InputSource = None,
    report: str | os.PathLike[str] | None = None,
    progress: Progress | None = None,
    **options: Any,
) -> Quantisation:
    """Calibrate a model on `inputs`, and write it with as many int8 layers as `max_loss` allows.

    `report` is an HTML file to write, and `options` are the fields of BuildOptions.
    """
    loaded, path = as_model(model), Path(output)
    asked = BuildOptions.from_keywords(options | {"precision": "int8"})
    given = resolve_inputs(loaded, asked, inputs)
    source = None if isinstance(model, onnx.ModelProto) else Path(model)
    if report is not None and Path(report).resolve() == path.resolve():
        raise InputError(f"--report and --output are both {path}")
    for destination in (path, *([] if report is None else [Path(report)])):
        check_destination(destination, source, *given.files)

    study = Study(loaded, given, progress or silent)
    if not study.chosen():
        raise InputError(
            "No layer of the model suits int8. That takes a convolution or a product with weights "
            "of 16 channels or more, before the model's last."
        )
    spared = study.spare()
    if report is not None:
        study.harms(study.chosen())
    result = study.result(spared, study.simulated(spared))
    if report is not None:
        check = study.judge.comparison("The quantised model", result.losses)
        with onnx_patch.atomic_write(report) as file:
            title = source.name if source else loaded.graph.name
            file.write(render_page(title, check, {}, harms=result.layers))
    if not study.chosen(spared):
        raise CheckError(
            f"No layer can be in int8 within a loss of {100 * asked.max_loss:g}%, so {path} "
            f"was not written. With all of them, {_described(study)}. See --max-loss and --judge."
        )
    # The samples' shapes must not narrow those of the file.
    chosen = replace(asked, ranges=study.options.ranges, no_int8=(*asked.no_int8, *spared))
    quantised = prepare(loaded, chosen, None, until=Stage.QUANTISE).model
    if _has_plugins(quantised) and not (chosen.changes_ends or _has_plugins(loaded)):
        quantised = onnx_patch.lower(quantised, target="tensorrt")
    onnx_patch.save(quantised, path)
    return result


def _described(study: Study) -> str:
    return "; ".join(f"{loss.output!r} is {loss}" for loss in study.simulated(()))


def _has_plugins(model: onnx.ModelProto) -> bool:
    return any(map(is_plugin, all_nodes(model.graph)))
