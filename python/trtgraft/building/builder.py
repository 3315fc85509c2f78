"""Driving TensorRT's parser and builder."""

from __future__ import annotations

import contextlib
import time
from pathlib import Path
from typing import Any

import onnx

from onnx_patch import PatchResult
from onnx_patch.graph.protos import all_nodes, is_plugin
from trtgraft import cuda
from trtgraft._library import library_path
from trtgraft.building import timing_cache
from trtgraft.building.failures import build_failure, suggesting_outputs
from trtgraft.building.metadata import write_metadata
from trtgraft.building.network import add_profile, parse
from trtgraft.building.options import BuildOptions, default_timing_cache
from trtgraft.building.precision import set_weak_precision
from trtgraft.building.profile import resolve_values
from trtgraft.building.progress import Monitor, Progress, silent
from trtgraft.errors import MissingError
from trtgraft.tensorrt import TensorRT, find_tensorrt, load_plugins


def building_tensorrt() -> TensorRT:
    tensorrt = find_tensorrt()
    if reason := tensorrt.can_build():
        raise MissingError(f"{tensorrt} cannot build an engine here: {reason}.")
    return tensorrt


def build_plan(
    original: onnx.ModelProto,
    prepared: PatchResult,
    options: BuildOptions,
    progress: Progress = silent,
) -> bytes:
    tensorrt = find_tensorrt()
    load_plugins()
    context = contextlib.nullcontext() if tensorrt.can_run() else cuda.current_context()
    with context, suggesting_outputs(original, prepared, options):
        progress("Parsing the model", None)
        builder = tensorrt.module.Builder(tensorrt.log.logger)
        network = parse(tensorrt, builder, prepared)
        network.name = write_metadata(prepared.model if options.changes_ends else original, options)
        config = configure(tensorrt, builder, network, prepared, options)
        add_profile(builder, network, config, prepared.profile, resolve_values(original, options))
        cache = _timing_cache_path(tensorrt, options)
        if cache:
            timing_cache.attach(config, cache)

        def work() -> Any:
            with context:
                return builder.build_serialized_network(network, config)

        started = time.monotonic()
        plan = Monitor(tensorrt, config).run(work, progress)
        if plan is None:
            raise build_failure(tensorrt, prepared, started)
        if cache:
            timing_cache.save(config, cache)
    progress("Built the engine", 1.0)
    return bytes(memoryview(plan))


def configure(
    tensorrt: TensorRT, builder: Any, network: Any, prepared: PatchResult, options: BuildOptions
) -> Any:
    trt = tensorrt.module
    config = builder.create_builder_config()
    if not options.tf32:
        config.clear_flag(trt.BuilderFlag.TF32)
    if options.optimization_level is not None:
        config.builder_optimization_level = options.optimization_level
    if options.workspace is not None:
        config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, int(options.workspace * 2**20))
    if options.aux_streams is not None:
        config.max_aux_streams = options.aux_streams
    tensorrt.choose_gpus(config)
    if not tensorrt.release.is_strongly_typed:
        set_weak_precision(tensorrt, network, config, prepared, options.floats)
    if tensorrt.release.is_8_6:
        # cuBLAS and cuDNN cost a gigabyte of memory, and nothing here needs them.
        sources = trt.TacticSource.EDGE_MASK_CONVOLUTIONS, trt.TacticSource.JIT_CONVOLUTIONS
        config.set_tactic_sources(sum(1 << int(source) for source in sources))
        config.set_preview_feature(trt.PreviewFeature.PROFILE_SHARING_0806, True)
    if options.embed_plugins and any(map(is_plugin, all_nodes(prepared.model.graph))):
        config.plugins_to_serialize = [str(library_path())]
    return config


def _timing_cache_path(tensorrt: TensorRT, options: BuildOptions) -> Path | None:
    # TensorRT-RTX times no kernels: it compiles them when the engine is opened.
    if options.timing_cache is None or tensorrt.kind == "rtx":
        return None
    path = Path(options.timing_cache)
    if path != default_timing_cache():
        return path
    # Timings hold for one version on one GPU, and a home folder may serve several.
    gpu = "-".join(cuda.device_info().name.replace("/", " ").split())
    return path.with_stem(f"{path.stem}-{tensorrt.version}-{gpu}")
