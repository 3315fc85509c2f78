"""Times torchvision's Faster R-CNN R50-FPN in fp16, from an 800x1088 picture to its boxes.

    python -m benchmarks.detectors export FOLDER    # with PyTorch: exports it, and times it eagerly
    python -m benchmarks.detectors time FOLDER      # with TensorRT: builds and times the engines

The weights are random, and scaled so that every limit is reached: 1,000 proposals, 100 detections.
"""

import argparse
import statistics
import time
import warnings
from pathlib import Path
from typing import Any

import numpy as np

SHAPE, REPEATS = (3, 800, 1088), 50


def calibrated(image: Any) -> Any:
    """Each layer's result gets unit size, and the steps of the boxes a fifth of it."""
    import torch
    from torchvision.models.detection import fasterrcnn_resnet50_fpn

    def rescale(layer: Any, _: Any, y: Any) -> Any:
        factor = (0.2 if "bbox_pred" in layers[layer] else 1) / y.std()
        hooks.pop(layer).remove()
        for parameter in layer.parameters():
            parameter.mul_(factor)
        return y * factor

    network = fasterrcnn_resnet50_fpn(weights=None, weights_backbone=None).eval().to(image.device)
    kinds = torch.nn.Conv2d | torch.nn.Linear
    layers = {layer: name for name, layer in network.named_modules() if isinstance(layer, kinds)}
    hooks = {layer: layer.register_forward_hook(rescale) for layer in layers}
    network([image])
    return network


def eager_ms(network: Any, image: Any) -> float:
    """The layers hold fp16, and autocast keeps the boxes in fp32. The faster layout counts."""
    import torch

    torch.backends.cudnn.benchmark = True
    for layer in network.modules():
        if isinstance(layer, torch.nn.Conv2d | torch.nn.Linear):
            layer.half()
    medians = []
    for layout in (torch.contiguous_format, torch.channels_last):
        network.to(memory_format=layout)
        times = []
        for _ in range(REPEATS):
            started = time.perf_counter()
            with torch.autocast("cuda", torch.float16):
                network([image])
            torch.cuda.synchronize()
            times.append(1000 * (time.perf_counter() - started))
        medians.append(statistics.median(times))
    return min(medians)


def export(folder: Path) -> None:
    import torch

    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    coarse = torch.rand(1, 3, SHAPE[1] // 16, SHAPE[2] // 16)
    image = torch.nn.functional.interpolate(coarse, SHAPE[1:], mode="bilinear")[0].to(device)
    network = calibrated(image)
    found = {name: value.cpu().numpy() for name, value in network([image])[0].items()}
    folder.mkdir(parents=True, exist_ok=True)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            network.cpu(),
            ([image.cpu()],),
            str(folder / "model.onnx"),
            input_names=["image"],
            output_names=["boxes", "labels", "scores"],
            opset_version=17,
            dynamo=False,
        )
    ms = eager_ms(network.to(device), image) if device == "cuda" else np.nan
    np.savez(folder / "eager.npz", image=image.cpu().numpy(), ms=ms, **found)
    print(f"torchvision, eager: {ms:.2f} ms, {len(found['boxes'])} detections")


def time_engines(folder: Path, level: int) -> None:
    import onnx

    import trtgraft

    eager = np.load(folder / "eager.npz")
    feeds, model = {"image": eager["image"]}, onnx.load(folder / "model.onnx")
    maps = [node.input[0] for node in model.graph.node if node.name.startswith("/rpn/head/conv")]
    maps = [name for name in maps if name.startswith("/backbone")]
    print("| Part | ms | Speed-up | PyTorch's boxes found, within 2 pixels |")
    print(f"| --- | --- | --- | --- |\n| torchvision, eager | {eager['ms']:.2f} | | |")
    for part, outputs in (("whole", []), ("backbone", maps)):
        path = folder / f"{part}.engine"
        settings = {"precision": "fp16", "optimization_level": level, "outputs": outputs}
        trtgraft.build(model, path, check="off", timing_cache=folder / "timing.cache", **settings)
        with trtgraft.Session(path) as session:
            ms, ours = statistics.median(session.time(feeds, 1.0)), session.run(feeds)
        found = ""
        if not outputs:
            near = np.abs(ours["boxes"][:, None] - eager["boxes"]).max(2) < 2
            same = (near & (ours["labels"][:, None] == eager["labels"])).any(0)
            found = f"{same.sum()} of {len(same)}"
        print(f"| {part} | {ms:.2f} | {eager['ms'] / ms:.1f}x | {found} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("step", choices=["export", "time"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--level", type=int, default=3, help="TensorRT's optimisation level")
    options = parser.parse_args()
    if options.step == "export":
        export(options.folder)
    else:
        time_engines(options.folder, options.level)
