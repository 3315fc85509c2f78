"""Time and peak memory of load, patch and save, as models grow. Needs no GPU.

python -m benchmarks.patching [--nodes 5000 50000] [--megabytes 500 2200]
"""

from __future__ import annotations

import argparse
import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

import onnx_patch

_WEIGHT_CHANNELS = 1024


def _model(nodes: list[onnx.NodeProto], channels: int, result: str) -> onnx.ModelProto:
    shape = ["n", channels, "h", "w"]
    graph = helper.make_graph(
        nodes,
        "benchmark",
        [helper.make_tensor_value_info("x0", TensorProto.FLOAT, shape)],
        [helper.make_tensor_value_info(result, TensorProto.FLOAT, shape)],
        [numpy_helper.from_array(np.array([0, 0, 1, 1] * 2), "pads")],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)])


def deep_model(count: int) -> onnx.ModelProto:
    """A chain of blocks with dynamic shapes and shared constants. A quarter become plugins."""
    nodes = []
    for i in range(count // 8):
        nodes += [
            helper.make_node("Pad", [f"x{i}", "pads"], [f"padded{i}"], mode="reflect"),
            helper.make_node("Conv", [f"padded{i}", "weight"], [f"small{i}"], strides=[2, 2]),
            helper.make_node("Relu", [f"small{i}"], [f"active{i}"]),
            helper.make_node("Shape", [f"x{i}"], [f"shape{i}"]),
            helper.make_node(
                "Resize", [f"active{i}", "", "", f"shape{i}"], [f"up{i}"], mode="linear"
            ),
            helper.make_node("Add", [f"up{i}", f"x{i}"], [f"sum{i}"]),
            helper.make_node("Sigmoid", [f"sum{i}"], [f"gate{i}"]),
            helper.make_node("Mul", [f"gate{i}", "x0"], [f"x{i + 1}"]),
        ]
    model = _model(nodes, 4, f"x{count // 8}")
    model.graph.initializer.append(numpy_helper.from_array(np.ones((4, 4, 3, 3), "f"), "weight"))
    return model


def heavy_model(megabytes: int) -> onnx.ModelProto:
    """Padded convolutions with 36 MiB of weights each."""
    weight = np.ones((_WEIGHT_CHANNELS, _WEIGHT_CHANNELS, 3, 3), np.float32)
    count = max(round(megabytes * 2**20 / weight.nbytes), 1)
    nodes = []
    for i in range(count):
        nodes.append(helper.make_node("Pad", [f"x{i}", "pads"], [f"padded{i}"], mode="reflect"))
        nodes.append(helper.make_node("Conv", [f"padded{i}", f"w{i}"], [f"x{i + 1}"]))
    model = _model(nodes, _WEIGHT_CHANNELS, f"x{count}")
    for i in range(count):
        model.graph.initializer.add().CopyFrom(numpy_helper.from_array(weight, f"w{i}"))
    return model


def _peak_megabytes() -> float:
    # getrusage would report the parent's peak, which a new process inherits.
    status = Path("/proc/self/status").read_text()
    return int(status.split("VmHWM:")[1].split()[0]) / 1024


def _measure(path: Path) -> tuple[float, float]:
    """Processor seconds, and how far the peak memory rose in MiB."""
    memory, start = _peak_megabytes(), time.process_time()
    model = onnx_patch.load(path)
    onnx_patch.save(onnx_patch.patch(model, "all").model, path.with_name("patched.onnx"))
    return time.process_time() - start, _peak_megabytes() - memory


def _report(model: onnx.ModelProto) -> None:
    with tempfile.TemporaryDirectory() as folder:
        path, count = Path(folder, "model.onnx"), len(model.graph.node)
        onnx_patch.save(model, path)
        size = sum(file.stat().st_size for file in path.parent.iterdir()) / 2**20
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            seconds, memory = pool.submit(_measure, path).result()
    print(f"| {count} | {size:.1f} | {seconds:.1f} | {memory:.0f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, nargs="*", default=[5_000, 15_000, 50_000])
    parser.add_argument("--megabytes", type=int, nargs="*", default=[500])
    arguments = parser.parse_args()
    print("| Nodes | Model, MiB | Processor time, s | Peak memory, MiB |\n|" + " ---: |" * 4)
    for count in arguments.nodes:
        _report(deep_model(count))
    for megabytes in arguments.megabytes:
        _report(heavy_model(megabytes))


if __name__ == "__main__":
    main()
