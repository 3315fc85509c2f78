"""Times torchvision's Faster R-CNN R50-FPN in fp16, from an 800x1088 picture to its boxes.

    python -m benchmarks.detectors export FOLDER    needs PyTorch
    python -m benchmarks.detectors build FOLDER     the whole, and its backbone; needs TensorRT
    python -m benchmarks.detectors peer FOLDER      times torchvision, eagerly; needs PyTorch
    python -m benchmarks.detectors time FOLDER      times the engines, and prints the table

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
PARTS = ("whole", "backbone")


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


def seeded(device: str) -> tuple[Any, Any]:
    """The network and its picture."""
    import torch

    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    coarse = torch.rand(1, 3, SHAPE[1] // 16, SHAPE[2] // 16)
    image = torch.nn.functional.interpolate(coarse, SHAPE[1:], mode="bilinear")[0].to(device)
    return calibrated(image), image


def export(options: argparse.Namespace) -> None:
    import torch

    folder, (network, image) = options.folder, seeded("cpu")
    found = {name: value.numpy() for name, value in network([image])[0].items()}
    folder.mkdir(parents=True, exist_ok=True)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            network,
            ([image],),
            str(folder / "model.onnx"),
            input_names=["image"],
            output_names=["boxes", "labels", "scores"],
            opset_version=17,
            dynamo=False,
        )
    np.savez(folder / "expected.npz", image=image.numpy(), **found)


def build(options: argparse.Namespace) -> None:
    import onnx

    import trtgraft

    model = onnx.load(options.folder / "model.onnx")
    maps = [node.input[0] for node in model.graph.node if node.name.startswith("/rpn/head/conv")]
    maps = [name for name in maps if name.startswith("/backbone")]
    for part, outputs in zip(PARTS, ([], maps), strict=True):
        trtgraft.build(
            model,
            options.folder / f"{part}.engine",
            check="off",
            precision="fp16",
            outputs=outputs,
            optimization_level=options.level,
            timing_cache=options.folder / "timing.cache",
        )


def peer(options: argparse.Namespace) -> None:
    (options.folder / "eager.txt").write_text(str(eager_ms(*seeded("cuda"))))


def time_engines(options: argparse.Namespace) -> None:
    import trtgraft

    expected = np.load(options.folder / "expected.npz")
    feeds, eager = {"image": expected["image"]}, float((options.folder / "eager.txt").read_text())
    print("| Part | ms | Speed-up | PyTorch's boxes found, within 2 pixels |")
    print(f"| --- | --- | --- | --- |\n| torchvision, eager | {eager:.2f} | | |")
    for part in PARTS:
        with trtgraft.Session(options.folder / f"{part}.engine") as session:
            ms, ours = statistics.median(session.time(feeds, 1.0)), session.run(feeds)
        found = ""
        if "boxes" in ours:
            near = np.abs(ours["boxes"][:, None] - expected["boxes"]).max(2) < 2
            same = (near & (ours["labels"][:, None] == expected["labels"])).any(0)
            found = f"{same.sum()} of {len(same)}"
        print(f"| {part} | {ms:.2f} | {eager / ms:.1f}x | {found} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    steps = {"export": export, "build": build, "peer": peer, "time": time_engines}
    parser.add_argument("step", choices=steps)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--level", type=int, default=3, help="TensorRT's optimisation level")
    options = parser.parse_args()
    steps[options.step](options)
