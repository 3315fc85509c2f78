"""Times `build --int8` against fp16, and against TensorRT when it may run any layer in int8.

    python -m benchmarks.int8 MODEL.onnx... [--free] [--inputs FOLDER] [--max-loss SHARE]

The models have fixed shapes. With no --inputs they are calibrated on noise, which serves for
random weights and says nothing of accuracy. --free needs TensorRT 8.6 or 10.
Each model's timing cache is kept beside it.
"""

import argparse
import logging
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import onnx

import trtgraft
from trtgraft import cuda
from trtgraft.building import timing_cache
from trtgraft.building.builder import building_tensorrt, configure
from trtgraft.building.network import parse
from trtgraft.building.options import BuildOptions
from trtgraft.building.preparation import prepare
from trtgraft.runtime.specs import input_specs
from trtgraft.runtime.timing import time_in_turns

_LAYERS_SHOWN = 12


def noise(model: onnx.ModelProto, seed: int) -> dict[str, Any]:
    random = np.random.default_rng(seed)
    specs = input_specs(model, {})
    return {spec.name: random.random(spec.opt_shape or ()).astype(spec.dtype) for spec in specs}


def free_plan(model: onnx.ModelProto, level: int, cache: Path) -> bytes:
    """Every tensor gets a made-up range, so the values are wrong and only the time counts."""
    tensorrt = building_tensorrt()
    options = BuildOptions("none", "fp16", optimization_level=level)
    prepared = prepare(model, options, tensorrt)
    with cuda.current_context():
        builder = tensorrt.module.Builder(tensorrt.log.logger)
        network = parse(tensorrt, builder, prepared)
        config = configure(tensorrt, builder, network, prepared, options)
        config.set_flag(tensorrt.module.BuilderFlag.INT8)
        timing_cache.attach(config, cache)
        tensors = list(map(network.get_input, range(network.num_inputs)))
        for layer in map(network.get_layer, range(network.num_layers)):
            tensors += map(layer.get_output, range(layer.num_outputs))
        for tensor in tensors:
            if tensor.dtype == tensorrt.module.float32:
                tensor.dynamic_range = (-4.0, 4.0)
        plan = builder.build_serialized_network(network, config)
        timing_cache.save(config, cache)
    if plan is None:
        raise SystemExit("TensorRT built no engine with int8 allowed everywhere")
    return bytes(memoryview(plan))


def measure(path: Path, arguments: argparse.Namespace, folder: Path) -> None:
    model, engine, cache = onnx.load(path), folder / "engine", path.with_suffix(".cache")
    result = trtgraft.build(
        model,
        engine,
        inputs=arguments.inputs or [noise(model, seed) for seed in range(2)],
        precision="int8",
        max_loss=arguments.max_loss,
        judge={} if arguments.inputs else {output.name: "values" for output in model.graph.output},
        optimization_level=arguments.level,
        timing_cache=cache,
        repair_seconds=0,
        check="warn",
    )
    found = result.quantisation
    assert found is not None
    print(f"{path.stem}: {result.precision}, {found.share:.0%} of the work in int8")
    print(
        f"  speed-up {found.speedup or 1:.2f}x, loss {found.loss:.2%} of {arguments.max_loss:.0%}"
    )
    for trial in result.trials:
        print(f"  {trial.name}: {trial.milliseconds} ms {trial.problem or ''}")
    print("  " + ", ".join(f"{name} {seconds:.0f} s" for name, seconds in result.phases.items()))
    feeds = noise(model, 0)
    with trtgraft.Session(engine) as ours:
        for name, ms in sorted(ours.layer_times(feeds), key=lambda each: -each[1])[:_LAYERS_SHOWN]:
            print(f"    {ms:.4f} ms {name[:150]}", flush=True)
        if arguments.free:
            with trtgraft.Session(free_plan(model, arguments.level, cache)) as free:
                mine, theirs = (each.median for each in time_in_turns([ours, free], feeds, 1.0))
            print(f"  TensorRT free: {theirs:.3f} ms; we have {theirs / mine:.0%} of that speed")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--inputs")
    parser.add_argument("--max-loss", type=float, default=10.0)
    parser.add_argument("--level", type=int, default=1)
    parser.add_argument("--free", action="store_true")
    arguments = parser.parse_args()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("trtgraft.build").setLevel(logging.INFO)
    for path in arguments.models:
        with tempfile.TemporaryDirectory() as folder:
            measure(path, arguments, Path(folder))


if __name__ == "__main__":
    main()
