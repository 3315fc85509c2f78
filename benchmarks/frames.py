"""The whole job, from a 1080p frame in pageable memory to the answers on the host.

    python -m benchmarks.frames export    YOLO11s and its segmenting twin; needs Ultralytics
    python -m benchmarks.frames build     each network alone, and with --frame and --nms auto
    python -m benchmarks.frames time      ours; needs TensorRT
    python -m benchmarks.frames peer      Ultralytics' own steps, and the table; needs PyTorch
    python -m benchmarks.frames copies    what `Session.run` spends on 19 MB, outside the engine

Ultralytics' predictor gets the outputs of the network's engine as they lie on the GPU, and is
charged only that engine's time on the device. Its masks have the network's size, ours the frame's.
"""

import argparse
import itertools
import json
import statistics
import time
import timeit
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from onnx import parser

from benchmarks.whole_models.jobs import Job, run_chains

WIDTH, HEIGHT = 1920, 1080
FRAME = f"bgr:{WIDTH}x{HEIGHT}"
ENGINES: dict[str, dict[str, Any]] = {
    "network": {"check": "off"},
    "job": {"frame": FRAME, "nms": "auto", "check": "warn", "repair_seconds": 0},
    "frame": {"frame": FRAME, "check": "off"},
}
CANDIDATES = 40
RUNS = 300
LARGE_BATCH = (32, 3, 224, 224)


def median_ms(work: Callable[[], object]) -> float:
    return 1000 * statistics.median(timeit.repeat(work, number=1, repeat=RUNS))


def export(name: str, options: argparse.Namespace) -> None:
    """The weights are random, with the scores shifted to give as many boxes as a street does."""
    import cv2
    import torch
    from ultralytics import YOLO
    from ultralytics.data.augment import LetterBox
    from ultralytics.utils import ASSETS

    from benchmarks.whole_models import weights

    torch.manual_seed(0)
    frame = cv2.resize(cv2.imread(str(ASSETS / "zidane.jpg")), (WIDTH, HEIGHT))
    pixels = LetterBox(640)(image=frame)[..., ::-1].transpose(2, 0, 1)[None] / np.float32(255)
    model, x = YOLO(f"{name}.yaml"), torch.from_numpy(pixels.copy())
    with torch.no_grad():
        weights.steady(model.model)
        weights.calibrate(model.model, [x])
        lasts = [branch[-1] for branch in model.model.model[-1].cv3]
        for last in lasts:
            last.weight.mul_(8)
        scores = model.model(x)[1]["scores"].amax(1).flatten()
        for last in lasts:
            last.bias += torch.tensor(0.25).logit() - scores.topk(CANDIDATES).values[-1]
    model.model.pt_path = str(options.folder / f"{name}.pt")
    model.export(format="onnx", opset=17, simplify=False, device="cpu")
    np.savez(options.folder / f"{name}.npz", frame=frame[None], images=x.numpy())


def build(name: str, options: argparse.Namespace) -> None:
    import trtgraft

    for kind, settings in ENGINES.items():
        if not (path := options.folder / f"{name}.{kind}.engine").exists():
            result = trtgraft.build(
                options.folder / f"{name}.onnx",
                path,
                precision="fp16",
                tune=False,
                optimization_level=options.level,
                aux_streams=options.aux_streams,
                timing_cache=options.folder / "timing.cache",
                **settings,
            )
            if result.check:
                print(f"{name}: {result.check.verdict}.", flush=True)


def time_ours(name: str, options: argparse.Namespace, kind: str) -> None:
    import trtgraft

    arrays, figures = dict(np.load(options.folder / f"{name}.npz")), {}
    with trtgraft.Session(options.folder / f"{name}.{kind}.engine") as session:
        feeds = {spec.name: arrays[spec.name] for spec in session.inputs}
        outputs = session.run(feeds)
        figures[kind] = statistics.median(session.time(feeds))
        if kind == "network":
            np.savez(options.folder / f"{name}.outputs.npz", **outputs)
        elif kind == "job":
            # A camera's frames are not in the CPU's cache.
            frames = itertools.cycle([feeds["frame"].copy() for _ in range(32)])
            figures["found"] = int(outputs["num_dets"].item())
            figures["run"] = median_ms(lambda: session.run({"frame": next(frames)}))
            ends = [time.perf_counter() for _ in session.stream(itertools.islice(frames, 1000))]
            figures["stream"] = 1000 * (ends[-1] - ends[-1 - 900]) / 900
    (options.folder / f"{name}.{kind}.json").write_text(json.dumps(figures))


def time_copies() -> None:
    import trtgraft

    shape = ", ".join(map(str, LARGE_BATCH))
    model = parser.parse_model(
        f'<ir_version: 8, opset_import: ["" : 17]> m (float[{shape}] x) => (float[32, 3, 1, 1] y) '
        "{ y = GlobalAveragePool(x) }"
    )
    pinned = trtgraft.cuda.pinned_empty(LARGE_BATCH)
    pinned[...] = pageable = np.random.default_rng(0).random(LARGE_BATCH, np.float32)
    with trtgraft.Session(model, optimization_level=0, check="off") as session:
        inside = statistics.median(session.time({"x": pageable}))
        for label, x in (("pageable", pageable), ("pinned", pinned)):
            outside = median_ms(partial(session.run, {"x": x})) - inside
            print(f"{x.nbytes / 1e6:.0f} MB, {label}: {outside:.2f} ms outside the engine")


def peer(name: str, options: argparse.Namespace) -> None:
    import torch
    from ultralytics import YOLO

    frame = np.load(options.folder / f"{name}.npz")["frame"][0]
    model = YOLO(f"{name}.yaml")
    model.predict(frame, device=options.device, rect=False, verbose=False)
    predictor, stored = model.predictor, np.load(options.folder / f"{name}.outputs.npz")
    outputs = [torch.from_numpy(stored[key]).to(predictor.device) for key in sorted(stored)]
    frames = itertools.cycle([frame.copy() for _ in range(32)])

    @torch.inference_mode()
    def steps() -> int:
        x = predictor.preprocess(given := [next(frames)])
        # Its NMS overwrites the boxes.
        fresh = [outputs[0].clone(), *outputs[1:]]
        (result,) = predictor.postprocess(fresh if len(fresh) > 1 else fresh[0], x, given)
        return len(result.cpu())

    ours = {}
    for kind in ENGINES:
        ours |= json.loads((options.folder / f"{name}.{kind}.json").read_text())
    theirs = median_ms(steps) + ours["network"]
    print(
        f"| {name} | {ours['found']} / {steps()} | {ours['network']:.3f} "
        f"| {ours['frame'] - ours['network']:+.3f} | {ours['job']:.3f} | {theirs:.2f} "
        f"| {ours['run']:.2f} | {theirs / ours['run']:.1f}x | {ours['job'] / ours['stream']:.0%} |"
    )


def main(words: list[str] | None = None) -> int:
    stages = {"export": export, "build": build, "peer": peer}
    flags = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    flags.add_argument("stage", choices=[*stages, "time", "copies"])
    flags.add_argument("--models", nargs="+", default=["yolo11s", "yolo11s-seg"])
    flags.add_argument("--folder", type=Path, default=Path("build/frames"))
    flags.add_argument("--level", type=int, choices=range(6), help="of TensorRT's builder")
    flags.add_argument("--aux-streams", type=int, help="of every engine")
    flags.add_argument("--device", default="cuda", help="of the peer")
    options = flags.parse_args(words)
    if options.stage == "copies":
        time_copies()
        return 0
    options.folder.mkdir(parents=True, exist_ok=True)
    if options.stage == "time":
        # A process for each: after a second session has run, every kernel may start more slowly.
        alone = (
            Job(f"time {name} {kind}", partial(time_ours, name, options, kind))
            for name, kind in itertools.product(options.models, ENGINES)
        )
        return 0 if all(run_chains([[job]], 1, None) for job in alone) else 1
    if options.stage == "peer":
        print(
            "| Model | Found, ours / theirs | Network | Frame | On the device | Ultralytics "
            f"| `run` | Gain | `stream`, of the device's rate |\n| --- |{' ---: |' * 8}"
        )
    jobs = [
        Job(f"{options.stage} {name}", partial(stages[options.stage], name, options))
        for name in options.models
    ]
    return 0 if run_chains([jobs], 1, None) else 1


if __name__ == "__main__":
    raise SystemExit(main())
