"""The reference's answers to all the sets of inputs, and the verdict on a session."""

import functools
from concurrent.futures import Future, ThreadPoolExecutor

import onnx

import onnx_patch
from trtgraft.building.options import BuildOptions
from trtgraft.building.preparation import with_new_ends
from trtgraft.comparing.reference import Expectation, Reference, Runs
from trtgraft.comparing.results import Case, Comparison
from trtgraft.comparing.tolerances import Tolerance
from trtgraft.errors import InputError
from trtgraft.inputs import Inputs, shapes_of

# Answers up to this size in all are kept for the next candidate. The others are computed anew.
_KEPT_BYTES = 256 << 20


class Expectations:
    """Judges any number of sessions, one set of inputs at a time."""

    def __init__(self, model: onnx.ModelProto, inputs: Inputs) -> None:
        self._original, self._inputs = model, inputs
        self._kept: dict[str, Expectation] = {}
        self._ahead: Future[None] | None = None
        self._reference: Reference | None = None
        self._is_stopped = False

    @functools.cached_property
    def model(self) -> onnx.ModelProto:
        return model_as_meant(self._original, self._inputs.options)

    def start(self) -> "Future[None]":
        """Computes the answers that will be kept, on another thread."""
        if self._ahead is None:
            pool = ThreadPoolExecutor(1, "trtgraft-reference")
            self._ahead = pool.submit(self._work_ahead)
            pool.shutdown(wait=False)
        return self._ahead

    def wait(self) -> None:
        """Raises `InputError` if there is no reference."""
        self.start().result()

    def stop(self) -> None:
        """Ends the work ahead at its next node, since Python waits for that thread at exit."""
        self._is_stopped = True
        if self._reference:
            self._reference.stop()

    def judge(self, session: Runs, tolerance: Tolerance, subject: str) -> Comparison:
        self.wait()
        cases, notes = [], dict.fromkeys(self._inputs.notes)
        for name, feeds in self._inputs.sets.items():
            expectation = self._kept.get(name) or self._expect(name)
            cases.append(Case(name, shapes_of(feeds), expectation.check(session, tolerance)))
            notes |= dict.fromkeys(expectation.notes)
            del expectation
        return Comparison(subject, tolerance, (), tuple(cases), None, tuple(notes))

    def _work_ahead(self) -> None:
        if not self._inputs.sets:
            raise InputError(" ".join(self._inputs.notes))
        self._reference = Reference(self.model)
        for name in self._inputs.sets:
            if self._is_stopped or sum(each.size for each in self._kept.values()) >= _KEPT_BYTES:
                return
            self._kept[name] = self._expect(name)

    def _expect(self, name: str) -> Expectation:
        assert self._reference is not None
        return self._reference.expect(self._inputs.sets[name])


def model_as_meant(model: onnx.ModelProto, options: BuildOptions) -> onnx.ModelProto:
    """The unpatched model, unless the options change its meaning on purpose."""
    model = with_new_ends(model, options).model
    if not options.legacy_half_pixel:
        return model
    return onnx_patch.patch(model, "required", keep=options.keep, legacy_half_pixel=True).model
