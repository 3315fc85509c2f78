"""Times deformable attention alone in fp16 engines: decomposed, NVIDIA's plugin, and ours.

    python -m benchmarks.deform_attention [--engines FOLDER] [--only build|time]

Each engine replays as a CUDA graph with a warm cache. Errors are relative, against the CPU path in
float64. NVIDIA's plugin takes its locations in the type of its values.
"""

import argparse
import statistics
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper

import trtgraft
from trtgraft import cuda
from trtgraft.tensorrt import find_tensorrt

ENGINES: dict[str, dict[str, Any]] = {
    "decomposed": {"plugins": "none"},
    "nvidia": {"keep": ["deform_attention"]},
    "trtgraft": {},
}
NVIDIA, MMDEPLOY = "MultiscaleDeformableAttnPlugin_TRT", "MMCVMultiScaleDeformableAttention"
POINTS = 4
NOISE_PIXELS = 2


class Workload(NamedTuple):
    label: str
    levels: list[tuple[int, int]]
    batch: int
    queries: int | None
    """None for a query at each pixel."""
    heads: int = 8
    channels: int = 32

    def attributes(self) -> dict[str, Any]:
        return {"shapes": np.ravel(self.levels).tolist(), "points": [POINTS] * len(self.levels)}

    def inputs(self) -> dict[str, NDArray[Any]]:
        random = np.random.default_rng(0)
        grids = [
            (np.mgrid[:h, :w].reshape(2, -1).T[:, ::-1] + 0.5) / (w, h) for h, w in self.levels
        ]
        pixels = np.concatenate(grids)
        centres = random.random((self.batch, self.queries, 2)) if self.queries else pixels[None]
        sizes = np.repeat(self.levels, POINTS, 0)[:, ::-1]
        shape = (self.batch, centres.shape[1], self.heads, len(sizes))
        offsets = NOISE_PIXELS * random.standard_normal((*shape, 2), np.float32) / sizes
        weights = np.exp(random.standard_normal(shape, np.float32))
        value_shape = (self.batch, len(pixels), self.heads, self.channels)
        return {
            "value": random.standard_normal(value_shape, np.float32).astype(np.float16),
            "locations": (centres[:, :, None, None] + offsets).astype(np.float32),
            "weights": (weights / weights.sum(-1, keepdims=True)).astype(np.float16),
        }

    def feeds(self, engine: str) -> dict[str, NDArray[Any]]:
        """As the nodes take them, with an axis for the levels."""
        feeds = self.inputs()
        for name in ("locations", "weights"):
            shape = feeds[name].shape
            feeds[name] = feeds[name].reshape(*shape[:3], -1, POINTS, *shape[4:])
        if engine == "nvidia":
            feeds["locations"] = feeds["locations"].astype(np.float16)
        return feeds

    def model(self, engine: str) -> onnx.ModelProto:
        sizes = np.array(self.levels, np.int32)
        areas = sizes.prod(1, np.int32)
        constants = {"shapes": sizes, "starts": areas.cumsum(dtype=np.int32) - areas}
        names = ["value", *constants, "locations", "weights"]
        graph = helper.make_graph(
            [helper.make_node(NVIDIA if engine == "nvidia" else MMDEPLOY, names, ["y"])],
            self.label,
            [
                helper.make_tensor_value_info(k, helper.np_dtype_to_tensor_dtype(v.dtype), v.shape)
                for k, v in self.feeds(engine).items()
            ],
            [helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT16, None)],
            [numpy_helper.from_array(values, name) for name, values in constants.items()],
        )
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


ENCODER = Workload("encoder", [(100, 136), (50, 68), (25, 34), (13, 17)], 1, None)
DECODER = Workload("decoder", [(80, 80), (40, 40), (20, 20)], 8, 300)


def build(workload: Workload, engine: str, path: Path, level: int) -> None:
    options = {"precision": "fp16", "optimization_level": level, "check": "off", **ENGINES[engine]}
    trtgraft.build(workload.model(engine), path, **options)


def report(workload: Workload, paths: dict[str, Path]) -> None:
    value, locations, weights = (each.astype(np.float64) for each in workload.inputs().values())
    expected = trtgraft.ops.deform_attention(value, workload.levels, locations, weights).ravel()
    for engine, path in paths.items():
        feeds = workload.feeds(engine)
        with trtgraft.Session(path) as session:
            difference = session.run(feeds)["y"].ravel() - expected
            ms = statistics.median(session.time(feeds, 0.2))
        error = np.linalg.norm(difference) / np.linalg.norm(expected)
        print(f"| {workload.label} | {engine} | {ms:.4f} | {error:.1e} |", flush=True)


def main(scratch: Path) -> None:
    parser = argparse.ArgumentParser(description="Time deformable attention inside engines.")
    parser.add_argument("--engines", type=Path, default=scratch, help="keep the engines here")
    parser.add_argument("--only", choices=("build", "time"), help="do one step, with --engines")
    parser.add_argument("--level", type=int, default=3, help="TensorRT's optimisation level")
    options = parser.parse_args()
    options.engines.mkdir(parents=True, exist_ok=True)
    if options.only != "build":
        print(f"{cuda.device_info().name}, {find_tensorrt()}\n")
        print("| Workload | Engine | ms | Error |\n| --- | --- | --- | --- |")
    for workload in (ENCODER, DECODER):
        paths = {name: options.engines / f"{workload.label}_{name}.engine" for name in ENGINES}
        for engine, path in paths.items() if options.only != "time" else ():
            build(workload, engine, path, options.level)
        if options.only != "build":
            report(workload, paths)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="trtgraft-") as temporary:
        main(Path(temporary))
