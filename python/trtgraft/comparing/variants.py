"""Builds one model again and again, with other options or with inner tensors as outputs."""

from __future__ import annotations

import time
from collections.abc import Callable, Collection
from dataclasses import dataclass

import onnx

from onnx_patch import Report
from trtgraft.building import BuildOptions, Progress
from trtgraft.building.builder import build_plan
from trtgraft.building.preparation import graft, prepare
from trtgraft.comparing.dataflow import Dataflow
from trtgraft.hosts import Host
from trtgraft.runtime import Session


@dataclass(frozen=True)
class Variant:
    """An engine that builds may still not open here. On the CPU path there is no plan."""

    open_session: Callable[[], Session]
    plan: bytes
    report: Report


class Variants:
    """Without a host, they run on the CPU path."""

    def __init__(self, model: onnx.ModelProto, host: Host | None, progress: Progress) -> None:
        self.model, self.host, self.progress = model, host, progress
        self.seconds: list[float] = []
        """What each build took, whether or not it succeeded."""

    def open(self, options: BuildOptions, watched: Collection[str] = ()) -> Variant:
        started = time.monotonic()
        try:
            self.progress("Patching the model", None)
            prepared = prepare(self.model, options, self.host, watched)
            if self.host is None:
                return Variant(lambda: Session(prepared, "cpu"), b"", prepared.report)
            plan = build_plan(prepared, self.progress)
        finally:
            self.seconds.append(time.monotonic() - started)
        return Variant(
            lambda: Session(plan, allow_host_code=options.embed_plugins), plan, prepared.report
        )

    def dataflow(self, options: BuildOptions) -> Dataflow:
        grafted = graft(self.model, options, self.host)
        return Dataflow(grafted.graph, grafted.report)
