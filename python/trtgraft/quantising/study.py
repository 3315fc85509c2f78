"""Simulates int8 on the CPU, to learn which layers must stay in floats."""

from __future__ import annotations

import bisect
import logging
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import onnx

from onnx_patch import pipeline
from onnx_patch.errors import OptionError
from onnx_patch.graph.editing import Graph
from onnx_patch.passes.int8.layers import choose_layers, label, owners, weighted_layers, work
from onnx_patch.passes.int8.placing import find_ports
from onnx_patch.pipeline import Stage
from trtgraft.building.options import BuildOptions
from trtgraft.building.preparation import aim, prepare
from trtgraft.building.progress import Progress
from trtgraft.comparing.comparison import model_as_meant
from trtgraft.comparing.reference import Reference
from trtgraft.comparing.results import Layer
from trtgraft.errors import InputError
from trtgraft.inputs import Feeds, Inputs
from trtgraft.quantising.calibration import measure_ranges
from trtgraft.quantising.judging import Judge, Loss, worst
from trtgraft.quantising.samples import Samples

_log = logging.getLogger("trtgraft.build")

# Layers are ranked on so many samples, or on fewer if they take more multiply-adds than this.
_SAMPLES_FOR_RANKING, _WORK_FOR_RANKING = 4, 3e10
# More layers than this are first tried in runs of neighbours.
_MOST_TRIED_ALONE, _RUN = 32, 4


@dataclass(frozen=True)
class Quantisation:
    """What became of each layer that suits int8, and what that costs. docs/int8.md has more."""

    layers: tuple[Layer, ...]
    losses: tuple[Loss, ...]
    notes: tuple[str, ...]
    speedup: float | None = None
    """Over the fp16 engine, if they were timed."""

    @property
    def share(self) -> float:
        return sum(layer.share for layer in self.layers if layer.is_int8)

    @property
    def loss(self) -> float:
        return worst(self.losses)


class Study:
    """`options` are the user's with the measured ranges. `no_int8` below adds to their own."""

    def __init__(self, model: onnx.ModelProto, inputs: Inputs, progress: Progress) -> None:
        self._model, self._progress = model, progress
        self._samples = samples = Samples(model, inputs)
        self.options = replace(inputs.options, ranges={})
        self._graph = self._restored()
        self._work = {label(n): work(self._graph, n) for n in weighted_layers(self._graph)}
        self._types = {label(node): node.op for node in weighted_layers(self._graph)}
        self._losses: dict[tuple[str, ...], tuple[Loss, ...]] = {}
        self._harms: dict[tuple[str, ...], float] = {}
        held_out = self._shown("Running the float model", samples.read(samples.held_out))
        self.judge = Judge(model_as_meant(model, self.options), held_out, self.options)
        if chosen := self.chosen():
            layers = [layer for layer in weighted_layers(self._graph) if label(layer) in chosen]
            names = {node.inputs[index].name for node, index in find_ports(self._graph, layers)[0]}
            sets = self._shown("Calibrating", samples.read(samples.calibration))
            ranges = measure_ranges(self._restored(), names, sets)
            self.options = replace(self.options, ranges=ranges)

    @property
    def notes(self) -> tuple[str, ...]:
        return tuple(self._samples.notes)

    def options_for(self, no_int8: Sequence[str]) -> BuildOptions:
        return replace(self.options, no_int8=(*self.options.no_int8, *no_int8))

    def chosen(self, no_int8: Sequence[str] = ()) -> tuple[str, ...]:
        """The layers that would be in int8."""
        target, _ = aim(self._model, self.options_for(no_int8), None)
        try:
            return tuple(map(label, choose_layers(self._graph, target)))
        except OptionError as error:
            raise InputError(str(error)) from None

    def named_in(self, text: str) -> set[str]:
        """The layers that a message names, or of whose bias or activation it names a node."""
        owner = owners(self._graph)
        return {
            label(owner[node.outputs[0].name])
            for node in self._graph.main.nodes
            if node.outputs and node.outputs[0].name in owner
            if re.search(rf"(?<![\w/.]){re.escape(node.name)}(?!\w)", text)
        }

    def share(self, no_int8: Sequence[str]) -> float:
        return sum(self._work[n] for n in self.chosen(no_int8)) / max(sum(self._work.values()), 1)

    def simulated(self, no_int8: Sequence[str]) -> tuple[Loss, ...]:
        if (chosen := self.chosen(no_int8)) not in self._losses:
            self._progress(f"Simulating {len(chosen)} layers in int8", None)
            self._losses[chosen] = losses = self._simulate(no_int8)
            _log.info(
                "With %d layers in int8, the loss is %.2f%%.", len(chosen), 100 * worst(losses)
            )
        return self._losses[chosen]

    def spare(self, no_int8: Sequence[str] = (), at_least: int = 0) -> tuple[str, ...]:
        """The most harmful of the other layers, as many as must go for the budget to hold."""

        def holds(spared: Sequence[str]) -> bool:
            names = [*no_int8, *spared]
            losses = self.simulated(names) if self.chosen(names) else ()
            return all(loss.keeps(self.options.max_loss) for loss in losses)

        if not at_least and holds(()):
            return ()
        ranked = self._ranked(self.chosen(no_int8))
        first = min(max(at_least, 1), len(ranked))
        if not holds(ranked[:first]):
            first = bisect.bisect(range(len(ranked)), False, first, key=lambda n: holds(ranked[:n]))
        return tuple(ranked[:first])

    def harms(self, names: Sequence[str]) -> dict[str, float]:
        return dict(zip(names, self._harms_of([(name,) for name in names]), strict=True))

    def result(self, no_int8: Sequence[str], losses: Sequence[Loss]) -> Quantisation:
        chosen, total = self.chosen(no_int8), max(sum(self._work.values()), 1)
        layers = (
            Layer(n, self._types[n], self._work[n] / total, n in chosen, self._harms.get((n,)))
            for n in self.chosen()
        )
        few = (
            f"Output {loss.output!r} has too few confident answers to be sure of a loss of "
            f"{100 * self.options.max_loss:g}%. Give more --inputs."
            for loss in losses
            if loss.is_too_few_for(self.options.max_loss)
        )
        return Quantisation(tuple(layers), tuple(losses), (*self.notes, *few))

    def _ranked(self, names: Sequence[str]) -> list[str]:
        """The most harmful first. Only the layers of the worst runs are tried alone."""
        size = _RUN if len(names) > _MOST_TRIED_ALONE else 1
        runs = [tuple(names[start : start + size]) for start in range(0, len(names), size)]
        found = sorted(zip(self._harms_of(runs), runs, strict=True), reverse=True)
        # Errors add up by their squares.
        harms = {name: harm / math.sqrt(len(run)) for harm, run in found for name in run}
        harms |= self.harms([name for _, run in found[: len(found) // _RUN] for name in run])
        return sorted(names, key=lambda name: -harms[name])

    def _harms_of(self, runs: Sequence[tuple[str, ...]]) -> list[float]:
        """The outputs' error with each run alone in int8."""
        batch = max(len(array) if array.ndim else 1 for array in self.judge.sets[0].values())
        affordable = _WORK_FOR_RANKING / max(sum(self._work.values()), 1)
        count = math.ceil(min(_SAMPLES_FOR_RANKING / max(batch, 1), affordable))
        every = self.chosen()
        for index, run in enumerate(runs):
            if run not in self._harms:
                self._progress("Measuring the layers' harm", index / len(runs))
                alone = self._simulate([other for other in every if other not in run], count)
                self._harms[run] = max(loss.tally.error for loss in alone)
        return [self._harms[run] for run in runs]

    def _restored(self) -> Graph:
        options = replace(self.options, ranges={})
        return pipeline.rewrite(self._model, *aim(self._model, options, None), Stage.QUANTISE)[0]

    def _simulate(self, no_int8: Sequence[str], count: int | None = None) -> tuple[Loss, ...]:
        options = self.options_for(no_int8)
        model = prepare(self._model, options, None, until=Stage.QUANTISE).model
        meaning = BuildOptions(keep=options.keep, legacy_half_pixel=options.legacy_half_pixel)
        reference = Reference(model_as_meant(model, meaning))
        return self.judge.losses(lambda feeds: reference.expect(feeds).outputs, count)

    def _shown(self, step: str, sets: Iterator[tuple[Feeds, float]]) -> Iterator[Feeds]:
        self._progress(step, 0.0)
        for feeds, done in sets:
            yield feeds
            self._progress(step, done)


def calibrated(model: onnx.ModelProto, inputs: Inputs, progress: Progress) -> Inputs:
    """For int8, the held-out inputs, with options that keep the budget on the CPU."""
    if inputs.options.precision != "int8" or inputs.options.ranges is not None:
        return inputs
    study = Study(model, inputs, progress)
    sets = {f"held out {index}": feeds for index, feeds in enumerate(study.judge.sets)}
    return replace(inputs, sets=sets, options=study.options_for(study.spare()), notes=study.notes)
