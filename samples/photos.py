"""Pretrained DETR from a JPEG's pixels to labelled boxes, with no code around the network."""

import argparse

import onnx
import skimage.data
import torch
import transformers
from PIL import Image

from samples import common
from samples.networks.export import export
from trtgraft.cli import main

CHECKPOINT = "facebook/detr-resnet-50"


class Detector(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.model = transformers.AutoModelForObjectDetection.from_pretrained(CHECKPOINT)

    def forward(self, image: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        result = self.model(pixel_values=image)
        return result.logits, result.pred_boxes


def detect(arguments: argparse.Namespace) -> None:
    path, network = arguments.output / "photos.onnx", Detector()
    size = (256, 384) if arguments.small else (608, 912)
    export(network, path, {"image": (1, 3, *size)}, ["logits", "pred_boxes"])
    model = onnx.load(path)
    onnx.helper.set_model_props(model, {"names": str(network.model.config.id2label)})
    onnx.save(model, path)
    if arguments.inputs is None:
        (photos := arguments.output / "photos").mkdir(exist_ok=True)
        Image.fromarray(skimage.data.coffee()).save(photos / "coffee.jpg", quality=95)
    command = ["run", str(path), "--inputs", arguments.inputs or str(photos), "--draw"]
    command += ["-o", str(arguments.output / "found"), "--device", arguments.device]
    command += ["--frame", "rgb:1920x1080", "--nms", "detr,score=0.7", *["--fp16"] * arguments.fp16]
    command += ["--mean", ",".join(map(str, common.IMAGENET_MEAN))]
    command += ["--std", ",".join(map(str, common.IMAGENET_DEVIATION))]
    print("trtgraft", *command, flush=True)
    main(command)


if __name__ == "__main__":
    parser = common.argument_parser(__doc__)
    parser.add_argument("--inputs", help="a folder of your own photographs")
    common.launch(parser, detect)
