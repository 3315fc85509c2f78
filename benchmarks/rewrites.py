"""Times what is supplied for TensorRT, alone in an fp32 engine, beside PyTorch's own kernel.

    python -m benchmarks.rewrites FOLDER [build] [pytorch] [report]

The steps meet in the folder, so `pytorch` may run in another Python than the others. Both sides
replay as CUDA graphs with a warm cache.
"""

import argparse
import dataclasses
import itertools
import json
import math
import re
import statistics
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

import trtgraft

IMAGE = (1, 64, 256, 256)
PLANES = (1, 64, 256 * 256)
_REPEATS = 50


@dataclasses.dataclass(frozen=True)
class Workload:
    inputs: Mapping[str, tuple[int, ...]]
    """All are float32 noise but `i`, which holds random indices along the last axis."""
    nodes: str
    """In ONNX's text format. They write `y`, and may write int64 indices `j`."""
    pytorch: Callable[..., Any]
    """Takes the module `torch`, and then the inputs."""

    def model(self) -> onnx.ModelProto:
        inputs = [
            f"{'int64' if n == 'i' else 'float'}{list(s)} {n}" for n, s in self.inputs.items()
        ]
        outputs = "float[] y" + ", int64[] j" * ("y, j =" in self.nodes)
        header = f'<ir_version: 9, opset_import: ["": 18]> g ({", ".join(inputs)}) => ({outputs})'
        return onnx.parser.parse_model(f"{header} {{ {self.nodes} }}")

    def feeds(self) -> dict[str, NDArray[Any]]:
        random = np.random.default_rng(0)
        return {
            name: random.integers(shape[-1], size=shape)
            if name == "i"
            else random.standard_normal(shape, np.float32)
            for name, shape in self.inputs.items()
        }


def constant(name: str, values: list[Any]) -> str:
    kind = "ints" if isinstance(values[0], int) else "floats"
    return f"{name} = Constant <value_{kind} = {values}> ()\n"


def fold(kernel: int, stride: int, pad: int) -> Workload:
    blocks = ((256 + 2 * pad - kernel) // stride + 1) ** 2
    return Workload(
        {"x": (1, 64 * kernel**2, blocks)},
        constant("image", [256, 256])
        + constant("block", [kernel] * 2)
        + f"y = Col2Im <strides = {[stride] * 2}, pads = {[pad] * 4}> (x, image, block)",
        lambda torch, x: torch.nn.functional.fold(x, 256, kernel, 1, pad, stride),
    )


def pool(kernel: int, pad: int) -> Workload:
    window = f"kernel_shape = {[kernel] * 2}, strides = [2, 2], pads = {[pad] * 4}"
    return Workload(
        {"x": IMAGE},
        f"y, j = MaxPool <{window}> (x)",
        lambda torch, x: torch.nn.functional.max_pool2d(x, kernel, 2, pad, return_indices=True),
    )


def scatter(reduction: str, in_pytorch: str) -> Workload:
    return Workload(
        {"x": PLANES, "i": PLANES, "u": PLANES},
        f'y = ScatterElements <axis = 2, reduction = "{reduction}"> (x, i, u)',
        lambda torch, x, i, u: x.scatter_reduce(2, i, u, in_pytorch),
    )


WORKLOADS = {
    "Col2Im 3x3": fold(3, 1, 1),
    "Col2Im 8x8, stride 4": fold(8, 4, 2),
    "MaxPool 2x2 with indices": pool(2, 0),
    "MaxPool 3x3 with indices": pool(3, 1),
    "MaxPool and MaxUnpool": Workload(
        {"x": IMAGE},
        """most, where = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (x)
        y = MaxUnpool <kernel_shape = [2, 2], strides = [2, 2]> (most, where)""",
        lambda torch, x: torch.nn.functional.max_unpool2d(
            *torch.nn.functional.max_pool2d(x, 2, return_indices=True), 2
        ),
    ),
    "ScatterElements add": scatter("add", "sum"),
    "ScatterElements max": scatter("max", "amax"),
    "TopK 5,000 of 200,000": Workload(
        {"x": (1, 200_000)},
        constant("k", [5000]) + "y, j = TopK (x, k)",
        lambda torch, x: x.topk(5000),
    ),
    "rfft2": Workload(
        {"x": (*IMAGE, 1)},
        "rows = DFT <axis = 3, onesided = 1> (x)\ny = DFT <axis = 2> (rows)",
        lambda torch, x: torch.fft.rfft2(x[..., 0]),
    ),
    "irfft2": Workload(
        {"x": (1, 64, 256, 129, 2)},
        """columns = DFT <axis = 2, inverse = 1> (x)
        y = DFT <axis = 3, inverse = 1, onesided = 1> (columns)""",
        lambda torch, x: torch.fft.irfft2(torch.view_as_complex(x)),
    ),
    "GroupNorm of 32 groups": Workload(
        {"x": IMAGE},
        constant("groups", [0, 32, -1])
        + constant("image", list(IMAGE))
        + constant("ones", [1.0] * 32)
        + constant("zeros", [0.0] * 32)
        + """grouped = Reshape (x, groups)
        normal = InstanceNormalization (grouped, ones, zeros)
        y = Reshape (normal, image)""",
        lambda torch, x: torch.nn.functional.group_norm(x, 32),
    ),
}


def stored(folder: Path, label: str, suffix: str) -> Path:
    return folder / (re.sub(r"\W+", "_", label) + suffix)


def build(label: str, options: argparse.Namespace) -> None:
    path = stored(options.folder, label, ".engine")
    trtgraft.build(WORKLOADS[label].model(), path, check="off", optimization_level=options.level)


def pytorch(label: str, options: argparse.Namespace) -> None:
    import torch

    workload, graph = WORKLOADS[label], torch.cuda.CUDAGraph()
    inputs = [torch.from_numpy(values).cuda() for values in workload.feeds().values()]
    workload.pytorch(torch, *inputs)
    with torch.cuda.graph(graph):
        workload.pytorch(torch, *inputs)
    events = [torch.cuda.Event(enable_timing=True) for _ in range(_REPEATS)]  # type: ignore[no-untyped-call]
    for event in events:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    times = [start.elapsed_time(end) for start, end in itertools.pairwise(events)]
    stored(options.folder, label, ".json").write_text(json.dumps(statistics.median(times)))


def report(label: str, options: argparse.Namespace) -> None:
    with trtgraft.Session(stored(options.folder, label, ".engine")) as session:
        ours = statistics.median(session.time(WORKLOADS[label].feeds(), 0.05))
        tensors = (*session.inputs, *session.outputs)
        size = sum(math.prod(each.opt_shape or ()) * each.dtype.itemsize for each in tensors)
        memory = session.device_memory / size
    theirs = json.loads(stored(options.folder, label, ".json").read_text())
    print(f"| {label} | {ours:.3f} | {theirs:.3f} | {ours / theirs:.1f}x | {memory:.1f}x |")


STEPS = {step.__name__: step for step in (build, pytorch, report)}


def main() -> None:
    parser = argparse.ArgumentParser(description="Time the rewrites beside PyTorch.")
    parser.add_argument("folder", type=Path, help="for the engines and PyTorch's times")
    parser.add_argument("steps", nargs="*", help=f"of {', '.join(STEPS)}; the default is all")
    parser.add_argument("--match", default="", help="a regular expression for workloads' labels")
    parser.add_argument("--level", type=int, default=3, help="TensorRT's optimisation level")
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    for step in options.steps or STEPS:
        if step == "report":
            print("| Workload | Engine ms | PyTorch ms | Time | Memory over inputs and outputs |")
            print("| --- | --- | --- | --- | --- |")
        for label in WORKLOADS:
            if re.search(options.match, label, re.I):
                STEPS[step](label, options)


if __name__ == "__main__":
    main()
