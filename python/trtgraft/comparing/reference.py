"""ONNX Runtime's answers, and Polygraphy's comparison of a session with them."""

import functools
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

import onnx
import onnxruntime
from polygraphy.comparator import Comparator, IterationResult, RunResults
from polygraphy.logger import G_LOGGER

from onnx_patch import ModelError
from onnx_patch.graph.protos import all_nodes, is_plugin
from onnx_patch.onnx_runtime import open_onnxruntime
from trtgraft.building.profile import format_shapes
from trtgraft.comparing.adapting import Adaptation, adaptations, producers_of
from trtgraft.comparing.alternatives import Alternatives, Tipped
from trtgraft.comparing.checks import Array, Check
from trtgraft.comparing.kinds import Rules
from trtgraft.comparing.kinds.detections import Detections
from trtgraft.comparing.kinds.kind import Answers
from trtgraft.comparing.lineage import Lineage
from trtgraft.comparing.parts import Part, needs_numpy
from trtgraft.comparing.rounding import with_rounding
from trtgraft.comparing.tolerances import Tolerance
from trtgraft.comparing.yardstick import Yardstick
from trtgraft.errors import InputError
from trtgraft.inputs import Feeds, shapes_of


class Runs(Protocol):
    def run(self, feeds: Feeds) -> Mapping[str, Any]: ...


class _Runner:
    """One form of the model on ONNX Runtime, with `names` and their evidence as its outputs."""

    def __init__(
        self,
        original: onnx.ModelProto,
        adaptation: Adaptation,
        tensors: Collection[str] | None,
        control: Any,
    ) -> None:
        self._control = control
        self.model, self.notes = adaptation.model, adaptation.all_notes
        outputs = [output.name for output in self.model.graph.output]
        producers = producers_of(self.model)
        self.names = outputs if tensors is None else [n for n in tensors if n in producers]
        known = [*producers, *(value.name for value in self.model.graph.input)]
        self.rules = Rules(producers, self.names, Detections(original, known, self.names))
        wanted = self.rules.evidence.union(self.names).difference(outputs)
        self.model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in sorted(wanted))
        self._sessions = {(0.0, False): _open(self.model, control)}
        self.lineage = Lineage(self.model)
        self.cut = functools.cache(functools.partial(Tipped, self.model, self.lineage))

    def run(self, feeds: Feeds, rounding: float = 0.0, least: bool = False) -> dict[str, Array]:
        if (rounding, least) not in self._sessions:
            model = with_rounding(self.model, self.lineage, rounding, least)
            self._sessions[rounding, least] = _open(model, self._control)
        return self._sessions[rounding, least](feeds)


def _open(model: onnx.ModelProto, control: Any) -> Callable[[Feeds], dict[str, Array]]:
    """Only what has no standard form is a plugin node."""
    names = [output.name for output in model.graph.output]
    if any(is_plugin(node) or needs_numpy(node) for node in all_nodes(model.graph)):
        return Part(model, names, [value.name for value in model.graph.input]).run
    session = open_onnxruntime(model)
    return lambda feeds: dict(zip(names, session.run(names, dict(feeds), control), strict=True))


@dataclass(frozen=True)
class Expectation:
    """The reference's answer to one set of inputs, against which any session can be held."""

    feeds: Feeds
    outputs: Mapping[str, Array]
    _runner: _Runner = field(repr=False)
    _results: Mapping[str, Array] = field(repr=False)
    _yardsticks: dict[Tolerance, Yardstick] = field(default_factory=dict, repr=False)

    @property
    def notes(self) -> tuple[str, ...]:
        """What was changed in the model for ONNX Runtime."""
        return self._runner.notes

    @property
    def size(self) -> int:
        """Bytes of the outputs and of the evidence for judging them."""
        return sum(getattr(array, "nbytes", 0) for array in self._results.values())

    def check(self, session: Runs, tolerance: Tolerance) -> tuple[Check, ...]:
        """The first failure costs a few more runs of the reference, with simulated rounding."""
        if tolerance not in self._yardsticks:
            self._yardsticks[tolerance] = self._yardstick(tolerance)
        yardstick = self._yardsticks[tolerance]

        def judge(expected: IterationResult, actual: IterationResult) -> dict[str, Check]:
            return yardstick.check(list(expected.keys()), dict(actual.items()))

        # Polygraphy logs to standard output, where the result goes.
        with G_LOGGER.verbosity(G_LOGGER.CRITICAL):
            results = RunResults()
            results.append(("onnxruntime", [IterationResult(self.outputs)]))
            results.append(("trtgraft", [IterationResult(session.run(self.feeds))]))
            (accuracy,) = Comparator.compare_accuracy(results, compare_func=judge)
        (verdicts,) = accuracy["onnxruntime", "trtgraft"]
        return tuple(verdicts.values())

    def _yardstick(self, tolerance: Tolerance) -> Yardstick:
        runner, lineage = self._runner, self._runner.lineage
        changeable = {
            name: values
            for name, values in self.outputs.items()
            if (name in lineage.decided or name in lineage.choosers) and hasattr(values, "nbytes")
        }
        alternatives = Alternatives(runner.cut, self.feeds, changeable, tolerance)
        right = Answers(runner.names, self._results, {}, tolerance, lineage, alternatives)
        return Yardstick(runner.rules, right, functools.partial(runner.run, self.feeds))


class Reference:
    """The model on ONNX Runtime, changed only if it must be. `tensors` replace its outputs."""

    def __init__(self, model: onnx.ModelProto, tensors: Collection[str] | None = None) -> None:
        self._model, self._forms, self._tensors = model, adaptations(model), tensors
        self._control = onnxruntime.RunOptions()
        self._runner = self._open_next("load the model", None)

    def stop(self) -> None:
        """Makes a run on another thread fail before its next node."""
        self._control.terminate = True

    def expect(self, feeds: Feeds) -> Expectation:
        while True:
            try:
                results = self._runner.run(feeds)
            except Exception as error:  # ONNX Runtime's exceptions share no narrower base.
                task = f"run the model on {format_shapes(shapes_of(feeds))}"
                self._runner = self._open_next(task, error)
            else:
                outputs = {name: results[name] for name in self._runner.names}
                return Expectation(feeds, outputs, self._runner, results)

    def _open_next(self, task: str, failure: Exception | None) -> _Runner:
        try:
            for form in () if self._control.terminate else self._forms:
                try:
                    return _Runner(self._model, form, self._tensors, self._control)
                except Exception as error:
                    failure = error
        except ModelError as error:
            failure = error
        raise InputError(f"ONNX Runtime, the reference, cannot {task}: {failure}") from failure
