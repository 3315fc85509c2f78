"""RAFT in fp16 on frames whose all-pairs volume would fill the GPU: memory, time and error.

    python -m benchmarks.large_flow FOLDER [export] [build] [report]

The steps meet in the folder. `export` needs PyTorch and the others TensorRT, so they may run in
different Pythons. The error is the relative L2 error against torchvision in fp32.
"""

import argparse
import statistics
from pathlib import Path

import numpy as np

import trtgraft
from benchmarks.whole_models.engines import error

SHAPE = (1, 3, 2160, 3840)
FRAMES = ("x0", "x1")


def export(options: argparse.Namespace) -> None:
    from benchmarks.whole_models import large_raft

    large_raft.export(options.folder / "raft.onnx", FRAMES, SHAPE)


def build(options: argparse.Namespace) -> None:
    shapes = dict.fromkeys(FRAMES, SHAPE)
    # ONNX Runtime would store the whole volume, so `report` checks the values.
    trtgraft.build(
        options.folder / "raft.onnx",
        options.folder / "raft.engine",
        check="off",
        precision="fp16",
        optimization_level=options.level,
        min_shapes=shapes,
        opt_shapes=shapes,
        max_shapes=shapes,
    )


def report(options: argparse.Namespace) -> None:
    feeds = dict(np.load(options.folder / "raft.npz"))
    with trtgraft.Session(options.folder / "raft.engine") as session:
        wrong = error(session.run(feeds), np.load(options.folder / "raft.expected.npz"))
        ms = statistics.median(session.time(feeds, 0.5))
        print(f"{ms:.1f} ms, {session.device_memory / 2**20:,.0f} MiB, error {wrong:.2%}")


def main() -> None:
    steps = {step.__name__: step for step in (export, build, report)}
    parser = argparse.ArgumentParser(description="Measure RAFT on frames of 2160x3840.")
    parser.add_argument("folder", type=Path, help="for the model, its values and the engine")
    parser.add_argument("steps", nargs="*", help=f"of {', '.join(steps)}; the default is all")
    parser.add_argument("--level", type=int, default=0, help="TensorRT's optimisation level")
    options = parser.parse_args()
    for step in options.steps or steps:
        steps[step](options)


if __name__ == "__main__":
    main()
