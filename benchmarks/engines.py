"""Times each operator alone in an engine: TensorRT's own layers beside the plugin.

    python -m benchmarks.engines [--match resize] [--json results.json]

Both engines have linear inputs and outputs, and replay as CUDA graphs with a warm cache. The
limit is the time of a device copy that moves as many bytes as the operator reads and writes.
"""

import argparse
import dataclasses
import json
import math
import multiprocessing
import os
import re
import statistics
import sys
import tempfile
from collections.abc import Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper

import trtgraft
from trtgraft import cuda
from trtgraft.cuda.memory import copy_on_device
from trtgraft.tensorrt import find_tensorrt

Shape = tuple[int, ...]

DTYPES: dict[str, np.dtype[Any]] = {"fp32": np.dtype(np.float32), "fp16": np.dtype(np.float16)}
ENGINES = {"tensorrt": "none", "plugin": "all"}
# A prime, so that repeating the noise makes no two rows alike.
NOISE = np.random.default_rng(0).standard_normal(1_000_003, np.float32)


@dataclasses.dataclass(frozen=True)
class Workload:
    """One node. Each input is a shape to feed, a constant, or None when it is omitted."""

    label: str
    op_type: str
    inputs: Mapping[str, Shape | NDArray[Any] | None]
    attributes: Mapping[str, Any]

    def model(self, dtype: np.dtype[Any]) -> onnx.ModelProto:
        element = helper.np_dtype_to_tensor_dtype(dtype)
        fed, constants = [], []
        for name, value in self.inputs.items():
            if isinstance(value, tuple):
                fed.append(helper.make_tensor_value_info(name, element, value))
            elif value is not None:
                typed = value.astype(dtype) if name in ("weight", "bias") else value
                constants.append(numpy_helper.from_array(typed, name))
        names = ["" if value is None else name for name, value in self.inputs.items()]
        node = helper.make_node(self.op_type, names, ["y"], "operator", **self.attributes)
        output = helper.make_tensor_value_info("y", element, None)
        graph = helper.make_graph([node], self.op_type, fed, [output], constants)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 19)], ir_version=9)

    def feeds(self, dtype: np.dtype[Any]) -> dict[str, NDArray[Any]]:
        shapes = {name: shape for name, shape in self.inputs.items() if isinstance(shape, tuple)}
        feeds = {name: np.resize(NOISE.astype(dtype), shape) for name, shape in shapes.items()}
        if "grid" in feeds:
            _, height, width, _ = shapes["grid"]
            centres = np.stack(np.meshgrid(np.arange(width), np.arange(height)), -1) + 0.5
            feeds["grid"] = ((centres + 2 * feeds["grid"]) / (width, height) * 2 - 1).astype(dtype)
        return feeds


def spelt(shape: Shape) -> str:
    return "x".join(map(str, shape))


def resize(shape: Shape, scale: float, mode: str = "linear") -> Workload:
    sizes = np.array([*shape[:2], *(int(extent * scale) for extent in shape[2:])])
    attributes = {"mode": mode}
    if mode == "nearest":
        attributes |= {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    inputs = {"x": shape, "roi": None, "scales": None, "sizes": sizes}
    return Workload(f"Resize {spelt(shape)} {mode} x{scale}", "Resize", inputs, attributes)


def pad(shape: Shape, mode: str, begins: Shape, ends: Shape) -> Workload:
    padded = tuple(map(sum, zip(shape, begins, ends, strict=True)))
    inputs: dict[str, Any] = {"x": shape, "pads": np.array(begins + ends)}
    return Workload(f"Pad {spelt(shape)} {mode} to {spelt(padded)}", "Pad", inputs, {"mode": mode})


def grid_sample(shape: Shape) -> Workload:
    inputs = {"x": shape, "grid": (shape[0], *shape[2:], 2)}
    return Workload(f"GridSample {spelt(shape)}", "GridSample", inputs, {"mode": "bilinear"})


def correlation(shape: Shape) -> Workload:
    attributes = {"kernel_size": 1, "max_displacement": 4, "stride_1": 1, "stride_2": 1, "pad": 4}
    return Workload(
        f"Correlation {spelt(shape)} d4",
        "Addons>CorrelationCost",
        {"a": shape, "b": shape},
        {**attributes, "data_format": "NCHW"},
    )


def deform_conv(shape: Shape) -> Workload:
    batch, channels, *size = shape
    weight = np.resize(NOISE, (channels, channels, 3, 3)) / math.sqrt(9 * channels)
    offset, mask = (batch, 18, *size), (batch, 9, *size)
    inputs = {"x": shape, "weight": weight, "offset": offset, "bias": None, "mask": mask}
    return Workload(f"DeformConv {spelt(shape)} 3x3", "DeformConv", inputs, {"pads": [1] * 4})


def instance_norm(shape: Shape) -> Workload:
    weight, bias = np.resize(NOISE, (2, shape[1]))
    inputs = {"x": shape, "weight": weight, "bias": bias}
    return Workload(f"InstanceNorm {spelt(shape)}", "InstanceNormalization", inputs, {})


WORKLOADS = (
    resize((8, 512, 64, 64), 2),
    resize((8, 150, 128, 128), 4),
    resize((1, 256, 64, 64), 2),
    resize((3, 37, 101, 77), 2),
    resize((8, 64, 128, 128), 1.7),
    resize((8, 64, 256, 256), 0.5),
    resize((8, 256, 64, 64), 2, "nearest"),
    resize((1, 512, 4, 4), 4),
    pad((32, 128, 128, 96), "constant", (0, 0, 0, 0), (0, 5, 5, 0)),
    pad((8, 64, 512, 512), "reflect", (0, 0, 3, 3), (0, 0, 3, 3)),
    pad((1, 37, 101, 77), "edge", (0, 0, 1, 2), (0, 0, 2, 1)),
    pad((1, 16, 16, 768), "constant", (0, 0, 0, 0), (0, 5, 5, 0)),
    grid_sample((8, 64, 256, 256)),
    grid_sample((1, 3, 1080, 1920)),
    grid_sample((1, 37, 45, 61)),
    correlation((8, 64, 112, 256)),
    correlation((1, 37, 27, 61)),
    deform_conv((8, 256, 64, 64)),
    deform_conv((1, 64, 45, 61)),
    instance_norm((2, 64, 220, 512)),
)


def engine_path(folder: Path, workload: Workload, precision: str, engine: str) -> Path:
    return folder / f"{workload.label} {precision} {engine}.engine".replace(" ", "_")


def build_engines(workloads: Sequence[Workload], options: argparse.Namespace) -> None:
    """Builds those that the folder lacks. One that TensorRT refuses is reported and left out."""
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(options.jobs, mp_context=spawn) as pool:
        builds = {
            path: pool.submit(
                trtgraft.build,
                workload.model(DTYPES[precision]),
                path,
                check="off",
                plugins=plugins,
                precision=precision,
                optimization_level=options.level,
                timing_cache=None,
            )
            for workload in workloads
            for precision in DTYPES
            for engine, plugins in ENGINES.items()
            if not (path := engine_path(options.engines, workload, precision, engine)).exists()
        }
        for path, build in builds.items():
            if error := build.exception():
                print(f"{path.stem}: {error}", file=sys.stderr)


def copy_rate() -> float:
    """Bytes read and written per millisecond by a large device copy."""
    size, times = 1 << 30, []
    with cuda.current_context():
        source, target = cuda.DeviceMemory(size), cuda.DeviceMemory(size)
        start, end = cuda.Event(timing=True), cuda.Event(timing=True)
        for _ in range(9):
            start.record(0)
            copy_on_device(target.pointer, source.pointer, size, 0)
            end.record(0)
            end.synchronize()
            times.append(end.milliseconds_since(start))
    return 2 * size / statistics.median(times)


def measure(
    workload: Workload, precision: str, rate: float, options: argparse.Namespace
) -> dict[str, Any]:
    feeds = workload.feeds(DTYPES[precision])
    row: dict[str, Any] = {"label": workload.label, "type": precision, "limit_ms": None}
    for engine in ENGINES:
        row[f"{engine}_ms"] = None
        if (path := engine_path(options.engines, workload, precision, engine)).exists():
            with trtgraft.Session(path) as session:
                row[f"{engine}_ms"] = statistics.median(session.time(feeds, options.seconds))
                tensors = (*session.inputs, *session.outputs)
            moved = sum(math.prod(each.opt_shape or ()) * each.dtype.itemsize for each in tensors)
            row["limit_ms"] = moved / rate
    return row


def table_row(row: Mapping[str, Any]) -> str:
    theirs, ours, limit = times = row["tensorrt_ms"], row["plugin_ms"], row["limit_ms"]
    cells = [row["label"], row["type"], *(f"{ms:.4f}" if ms else "" for ms in times)]
    cells.append(f"{theirs / ours:.2f}x" if theirs and ours else "")
    cells.append(f"{limit / ours:.0%}" if ours else "")
    return f"| {' | '.join(cells)} |"


def parse_arguments(scratch: Path) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Time operators inside TensorRT engines.")
    parser.add_argument("--match", default="", help="a regular expression for workloads' labels")
    parser.add_argument("--json", type=Path, help="also write the results here")
    parser.add_argument("--engines", type=Path, default=scratch, help="keep and reuse engines here")
    parser.add_argument("--only", choices=("build", "time"), help="do one step, with --engines")
    parser.add_argument("--jobs", type=int, default=min(8, os.cpu_count() or 1))
    parser.add_argument("--level", type=int, default=3, help="TensorRT's optimisation level")
    parser.add_argument("--seconds", type=float, default=0.1, help="time spent on each engine")
    return parser.parse_args()


def main(scratch: Path) -> None:
    options = parse_arguments(scratch)
    workloads = [each for each in WORKLOADS if re.search(options.match, each.label, re.I)]
    options.engines.mkdir(parents=True, exist_ok=True)
    if options.only != "time":
        build_engines(workloads, options)
    if options.only == "build":
        return
    rate, rows = copy_rate(), []
    machine = {
        "gpu": cuda.device_info().name,
        "host": str(find_tensorrt()),
        "copy_tb_s": rate / 1e9,
    }
    print("{gpu}, {host}, device copy {copy_tb_s:.2f} TB/s\n".format_map(machine))
    print("| Workload | Type | TensorRT ms | Plugin ms | Limit ms | Speed-up | Of the limit |")
    print("| --- | --- | --- | --- | --- | --- | --- |")
    for workload in workloads:
        for precision in DTYPES:
            rows.append(measure(workload, precision, rate, options))
            print(table_row(rows[-1]), flush=True)
    if options.json:
        options.json.write_text(json.dumps({**machine, "results": rows}, indent=2))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="trtgraft-") as temporary:
        main(Path(temporary))
