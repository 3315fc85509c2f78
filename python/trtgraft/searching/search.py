"""Builds one model again and again with other options, and checks each candidate."""

from __future__ import annotations

import logging
import time
from collections.abc import Collection, Sequence
from dataclasses import replace

import onnx

from onnx_patch import ModelError, Report, pipeline
from onnx_patch.pipeline import Stage
from trtgraft.building.builder import build_plan
from trtgraft.building.precision import precision_of
from trtgraft.building.preparation import aim, prepare
from trtgraft.building.progress import Progress, silent
from trtgraft.comparing.checks import Check
from trtgraft.comparing.comparison import Expectations, model_as_meant
from trtgraft.comparing.reference import Reference
from trtgraft.comparing.results import Comparison
from trtgraft.comparing.tolerances import Tolerance, choose_tolerance
from trtgraft.errors import BuildError, CudaError, InputError, RunError
from trtgraft.inputs import Inputs
from trtgraft.quantising.judging import Judge
from trtgraft.runtime import BaseSession
from trtgraft.searching.candidate import Candidate, Change, applied
from trtgraft.searching.dataflow import Dataflow
from trtgraft.tensorrt import TensorRT

_log = logging.getLogger("trtgraft.build")


class Search:
    """What checking, repairing and tuning share. Without a TensorRT it runs the CPU path."""

    def __init__(
        self,
        model: onnx.ModelProto,
        inputs: Inputs,
        tensorrt: TensorRT | None,
        progress: Progress = silent,
        tolerance: Tolerance | None = None,
    ) -> None:
        self.model, self.inputs, self.options = model, inputs, inputs.options
        self.tensorrt, self.progress = tensorrt, progress
        self.on_gpu = tensorrt is not None and tensorrt.can_run() is None
        # ONNX Runtime has no bfloat16, so in an engine's place the same graph runs in float32.
        self._widens = bool(tensorrt) and not self.on_gpu and self.options.precision == "bf16"
        self.tolerance = tolerance or choose_tolerance(
            model,
            "fp32" if self._widens else self.options.floats,
            self.on_gpu and self.options.tf32,
        )
        self.expectations = Expectations(model, inputs)
        self.seconds: list[float] = []
        """What each build took, whether or not it succeeded."""

    def close(self) -> None:
        self.expectations.stop()

    def build(
        self,
        repairs: Sequence[Change] = (),
        choices: Sequence[Change] = (),
        marked: Collection[str] = (),
    ) -> Candidate:
        options, started = applied(self.options, [*repairs, *choices]), time.monotonic()
        try:
            self.progress("Patching the model", None)
            prepared = prepare(self.model, options, self.tensorrt, marked)
            candidate = Candidate(
                options,
                tuple(repairs),
                tuple(choices),
                prepared.report,
                prepared.profile,
                precision_of(prepared, options.floats),
            )
            if self.tensorrt is None:
                return replace(candidate, prepared=prepared)
            if options.check != "off" and options.precision != "int8":
                # ONNX Runtime works on the CPU while TensorRT builds.
                self.expectations.start()
            if not self.on_gpu and options.check != "off":
                # The last stage writes what only TensorRT's parser reads.
                wide = replace(options, precision="fp32") if self._widens else options
                stand_in = prepare(self.model, wide, self.tensorrt, marked, Stage.PRECISION)
                candidate = replace(candidate, prepared=stand_in, unchecked=self.tensorrt.can_run())
                if marked:
                    return candidate
            return replace(candidate, plan=build_plan(self.model, prepared, options, self.progress))
        finally:
            self.seconds.append(time.monotonic() - started)

    def open(self, candidate: Candidate) -> BaseSession:
        """An engine that builds may still not open here."""
        options = (
            replace(candidate.options, precision="fp32") if self._widens else candidate.options
        )
        if candidate.prepared:
            return BaseSession.on_cpu(candidate.prepared, options)
        return BaseSession.on_gpu(candidate.plan, "the new engine", options.embed_plugins)

    def check(self, candidate: Candidate) -> Candidate:
        if self.options.check == "off":
            return candidate
        with self.open(candidate) as session:
            try:
                return replace(candidate, check=self.judge(session, candidate.report))
            except RunError as error:
                problem = f"The engine builds, but fails on inputs that the model takes. {error}"
                return replace(candidate, failure=RunError(problem))

    def judge(self, session: BaseSession, report: Report) -> Comparison:
        self.progress("Checking against ONNX Runtime", None)
        subject = "The engine" if session.device == "cuda" else "The CPU path"
        if self.options.precision == "int8":
            sets = self.inputs.sets.values()
            judge = Judge(self.expectations.model, sets, self.options)
            found = judge.comparison(subject, judge.losses(session.run))
            found = replace(found, notes=self.inputs.notes)
        else:
            found = self.expectations.judge(session, self.tolerance, subject)
        if session.device == "cpu" and (floats := self.options.floats) != "fp32":
            note = (
                f"The CPU path computes much of {floats} in float32, so it can miss an engine's "
                "overflow or rounding."
            )
            found = replace(found, notes=(*found.notes, note))
        return replace(found, entries=report.entries, unmatched=report.unmatched)

    def attempt(self, repairs: Sequence[Change], choices: Sequence[Change] = ()) -> Candidate:
        """A checked candidate, or one with the reason that it does not build or run."""
        try:
            candidate = self.check(self.build(repairs, choices))
        except (BuildError, CudaError, InputError, ModelError) as error:
            if isinstance(error, CudaError) and error.fatal:
                raise
            _log.info("  That fails: %s", str(error).splitlines()[0])
            options = applied(self.options, [*repairs, *choices])
            return Candidate(options, tuple(repairs), tuple(choices), failure=error)
        if candidate.check:
            _log.info("  %s.", candidate.check.verdict)
        return candidate

    def dataflow(self, candidate: Candidate) -> Dataflow:
        aimed = aim(self.model, candidate.options, self.tensorrt)
        graph, _ = pipeline.rewrite(self.model, *aimed, Stage.OPTIMISE)
        return Dataflow(graph, candidate.report)

    def look(
        self, repairs: Sequence[Change], case: str, names: Collection[str]
    ) -> dict[str, Check]:
        """Builds with these tensors as outputs, and judges them on one set of inputs."""
        try:
            reference = Reference(model_as_meant(self.model, self.options), list(names))
            expectation = reference.expect(self.inputs.sets[case])
            with self.open(self.build(repairs, marked=set(names))) as session:
                checks = expectation.check(session, self.tolerance)
        except (CudaError, InputError, ModelError) as error:
            if isinstance(error, CudaError) and error.fatal:
                raise
            raise BuildError(f"These tensors cannot be made outputs: {error}") from error
        return {check.output: check for check in checks}
