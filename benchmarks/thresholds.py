"""Times a lone plugin among the layers that usually surround it, at several sizes.

    python -m benchmarks.thresholds FOLDER [build] [report]

A plugin ends whatever TensorRT would have fused around the node, so it pays only above some size.
The thresholds of `auto` come from these figures. The engines are fp16.
"""

import argparse
import re
import statistics
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx

import trtgraft
from benchmarks.rewrites import constant, stored

Shapes = Mapping[str, tuple[int, ...]]
POLICIES = ("none", "all")


@dataclass(frozen=True)
class Workload:
    label: str
    elements: int
    """In the result of the node that the plugin replaces."""
    inputs: Shapes
    weights: Shapes
    nodes: str
    """In ONNX's text format. They write `y`."""

    def model(self) -> onnx.ModelProto:
        inputs = ", ".join(f"float{list(shape)} {name}" for name, shape in self.inputs.items())
        header = f'<ir_version: 9, opset_import: ["": 18]> g ({inputs}) => (float[] y)'
        model = onnx.parser.parse_model(f"{header} {{ {self.nodes} }}")
        for name, values in _noise(self.weights).items():
            model.graph.initializer.append(onnx.numpy_helper.from_array(values / 16, name))
        return model

    def engine(self, folder: Path, policy: str) -> Path:
        return stored(folder, f"{self.label} {self.elements} {policy}", ".engine")


def _noise(shapes: Shapes) -> dict[str, np.ndarray]:
    random = np.random.default_rng(0)
    return {name: random.uniform(-1, 1, shape).astype(np.float32) for name, shape in shapes.items()}


def warp(side: int) -> Workload:
    return Workload(
        "GridSample between convolutions",
        32 * side**2,
        {"x": (1, 32, side, side), "grid": (1, side, side, 2)},
        {"w": (32, 32, 1, 1)},
        "a = Conv (x, w)  b = GridSample (a, grid)  y = Conv (b, w)",
    )


def attention(queries: int) -> Workload:
    return Workload(
        "GridSample in a transformer",
        256 * 4 * queries,
        {"x": (8, 32, 64, 64), "q": (1, queries, 256)},
        {"offsets": (256, 64), "w": (256, 256), "gain": (256,)},
        constant("points", [queries, 8, 4, 2])
        + constant("rows", [1, 256, queries])
        + constant("last", [3])
        + """a = LayerNormalization (q, gain)  b = MatMul (a, offsets)  c = Reshape (b, points)
        grid = Transpose <perm = [1, 0, 2, 3]> (c)
        d = GridSample (x, grid)  e = ReduceSum (d, last)  f = Reshape (e, rows)
        g = Transpose <perm = [0, 2, 1]> (f)  h = MatMul (g, w)  i = Add (h, a)
        y = LayerNormalization (i, gain)""",
    )


def upsample(side: int, join: str) -> Workload:
    joined, attributes = (256, "<axis = 1>") if join == "Concat" else (128, "")
    return Workload(
        f"nearest Resize and {join}",
        128 * side**2,
        {"x": (1, 128, side // 2, side // 2), "skip": (1, 8, side, side)},
        {"w": (128, 128, 1, 1), "lateral": (128, 8, 1, 1), "last": (8, joined, 1, 1)},
        constant("scales", [1.0, 1.0, 2.0, 2.0])
        + f"""a = Conv (x, w)  b = Conv (skip, lateral)
        c = Resize <coordinate_transformation_mode = "asymmetric", nearest_mode = "floor">
            (a, , scales)
        d = {join} {attributes} (c, b)  y = Conv (d, last)""",
    )


WORKLOADS = (
    *map(warp, (32, 128, 256)),
    *map(attention, (256, 2048, 8192)),
    *(upsample(side, join) for join in ("Add", "Concat") for side in (32, 128, 256)),
)


def build(workload: Workload, options: argparse.Namespace) -> None:
    for policy in POLICIES:
        trtgraft.build(
            workload.model(),
            workload.engine(options.folder, policy),
            check="off",
            plugins=policy,
            precision="fp16",
            optimization_level=options.level,
            timing_cache=options.folder / "timing.cache",
        )


def report(workload: Workload, options: argparse.Namespace) -> None:
    times = []
    for policy in POLICIES:
        with trtgraft.Session(workload.engine(options.folder, policy)) as session:
            times.append(1000 * statistics.median(session.time(_noise(workload.inputs), 0.05)))
    print(f"| {workload.label} | {workload.elements:,} | {times[0]:.1f} | {times[1]:.1f} |")


def main() -> None:
    steps = {step.__name__: step for step in (build, report)}
    parser = argparse.ArgumentParser(description="Time lone plugins among other layers.")
    parser.add_argument("folder", type=Path, help="for the engines")
    parser.add_argument("steps", nargs="*", help=f"of {', '.join(steps)}; the default is all")
    parser.add_argument("--match", default="", help="a regular expression for workloads' labels")
    parser.add_argument("--level", type=int, default=1, help="TensorRT's optimisation level")
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    for step in options.steps or steps:
        if step == "report":
            print("| Workload | Elements | TensorRT, µs | With the plugin, µs |")
            print("| --- | ---: | ---: | ---: |")
        for workload in WORKLOADS:
            if re.search(options.match, workload.label, re.I):
                steps[step](workload, options)


if __name__ == "__main__":
    main()
