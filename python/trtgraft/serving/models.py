"""The models of a server: loading, warm-up and health."""

import contextlib
import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from onnx_patch import ModelError
from trtgraft.errors import CudaError, InputError
from trtgraft.runtime import BaseSession
from trtgraft.serving.batching import BatchPlan, plan_batching, without_slow_merges
from trtgraft.serving.metadata import model_config, model_metadata
from trtgraft.serving.metrics import Metrics, ModelMetrics
from trtgraft.serving.protocol import Codec
from trtgraft.serving.samples import is_guesswork, sample_request
from trtgraft.serving.scheduler import Scheduler
from trtgraft.serving.settings import Settings

Opener = Callable[[], BaseSession]

_WARMED_BATCH_SIZES = 8
_RUNS_TO_CAPTURE_A_GRAPH = 2

_log = logging.getLogger("trtgraft.serve")


@dataclass(frozen=True)
class Loaded:
    codec: Codec
    scheduler: Scheduler
    metadata: dict[str, Any]
    config: dict[str, Any]


class Model:
    def __init__(self, name: str, open_session: Opener, metrics: Metrics) -> None:
        self.name = name
        self.open_session = open_session
        self.loaded: Loaded | None = None
        self.pending = 0
        self.metrics = ModelMetrics(metrics, name, lambda: self.pending)


class Models:
    def __init__(self, openers: Mapping[str, Opener], settings: Settings) -> None:
        self.settings = settings
        self.metrics = Metrics()
        self.by_name = {name: Model(name, opener, self.metrics) for name, opener in openers.items()}
        self.fatal_error: CudaError | None = None
        self._resources = contextlib.ExitStack()

    def is_ready(self, model: Model) -> bool:
        return model.loaded is not None and self.fatal_error is None

    def load(self) -> None:
        for model in self.by_name.values():
            try:
                model.loaded = self._load(model)
            except (InputError, ModelError) as error:
                raise InputError(f"{model.name}: {error}") from error

    def close(self) -> None:
        # After a fatal error CUDA refuses even to free memory.
        with contextlib.suppress(CudaError):
            self._resources.close()

    def _load(self, model: Model) -> Loaded:
        settings = self.settings
        first = model.open_session()
        self._resources.callback(first.close)
        signature = (model.name, first.inputs, first.outputs)
        codec = Codec(*signature)
        plan = plan_batching(first, settings.batching, settings.max_batch)
        sessions = [first]
        while len(sessions) < settings.contexts:
            sessions.append(first.fork())
            self._resources.callback(sessions[-1].close)
        try:
            self._warm_up(sessions, plan)
            if settings.batching == "auto":
                plan = without_slow_merges(first, plan)
        except InputError as error:
            if not is_guesswork(first.inputs):
                raise
            _log.warning("%s: not warmed up, as it refuses random input: %s", model.name, error)
        scheduler = Scheduler(sessions, plan, model.metrics, self._fail)
        self._resources.callback(scheduler.close)
        _log.info("%s: ready, %s", model.name, plan.summary)
        return Loaded(
            codec,
            scheduler,
            model_metadata(*signature, settings.device),
            model_config(
                *signature, settings.device, max_batch=plan.max_rows, contexts=settings.contexts
            ),
        )

    def _warm_up(self, sessions: list[BaseSession], plan: BatchPlan) -> None:
        inputs = sessions[0].inputs
        if self.settings.device == "cpu":
            sessions[0].run(sample_request(inputs))
            return
        # The largest goes first, because a buffer that grows later discards the CUDA graphs.
        for rows in dict.fromkeys([*plan.sizes[-1:], None, *plan.sizes[:_WARMED_BATCH_SIZES]]):
            feeds = sample_request(inputs, rows)
            for session in sessions * _RUNS_TO_CAPTURE_A_GRAPH:
                session.run(feeds)

    def _fail(self, error: CudaError) -> None:
        # Such an error spoils the CUDA context, which all the models share.
        if self.fatal_error is None:
            self.fatal_error = error
            _log.error("fatal CUDA error; unhealthy until restarted: %s", error)
