"""The benchmarked models and their inputs. Reading this needs no PyTorch."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Model:
    """`small` is the shrunken copy's input. A `largest_batch` makes the batch dynamic."""

    title: str
    shape: Shape
    small: Shape
    frames: int = 1
    largest_batch: int | None = None
    has_floor: bool = False

    def inputs(self, small: bool = False) -> dict[str, Shape]:
        return {f"x{index}": self.small if small else self.shape for index in range(self.frames)}

    def profile(self, feeds: Mapping[str, Any]) -> dict[str, dict[str, Shape]]:
        """The shape keywords of `trtgraft.build`, for a copy whose usual inputs are `feeds`."""
        if self.largest_batch is None:
            return {}
        usual = {name: array.shape for name, array in feeds.items()}
        return {
            "min_shapes": {name: (1, *shape[1:]) for name, shape in usual.items()},
            "opt_shapes": usual,
            "max_shapes": {name: (self.largest_batch, *shape[1:]) for name, shape in usual.items()},
        }


MODELS = {
    "upernet": Model("Swin-T + UPerNet", (1, 3, 512, 512), (1, 3, 256, 256)),
    "segformer": Model("SegFormer-B0", (1, 3, 512, 512), (1, 3, 128, 160)),
    "swin": Model("Swin-T", (8, 3, 224, 224), (2, 3, 112, 112)),
    "swin_dynamic": Model(
        "Swin-T, batch 1 to 16", (8, 3, 224, 224), (2, 3, 112, 112), largest_batch=16
    ),
    "swinv2": Model("SwinV2-T", (8, 3, 256, 256), (2, 3, 128, 128)),
    "swin2sr": Model("Swin2SR, 12 blocks", (1, 3, 128, 128), (1, 3, 24, 32)),
    "raft": Model("RAFT, 6 updates", (1, 3, 440, 1024), (1, 3, 136, 160), frames=2, has_floor=True),
    "rtdetr": Model("RT-DETR R18", (1, 3, 640, 640), (1, 3, 128, 160), has_floor=True),
    "dfine": Model("D-FINE", (1, 3, 640, 640), (1, 3, 128, 160), has_floor=True),
    "ddetr": Model("Deformable DETR R50", (1, 3, 800, 1088), (1, 3, 160, 192), has_floor=True),
    "mask2former": Model("Mask2Former Swin-T", (1, 3, 512, 512), (1, 3, 128, 160), has_floor=True),
    "fpn": Model("ResNet-18 + FPN", (4, 3, 800, 1088), (2, 3, 96, 128)),
    "depth": Model("Depth Anything S", (1, 3, 518, 518), (1, 3, 98, 98)),
    "deeplab": Model("DeepLabV3 MobileNet", (1, 3, 520, 520), (1, 3, 104, 136)),
    "flow": Model("PWC-Net style flow", (1, 3, 448, 1024), (1, 3, 64, 96), frames=2),
    "detector": Model(
        "CenterNet style detector", (1, 3, 512, 512), (1, 3, 160, 160), has_floor=True
    ),
    "yolo": Model("YOLO style backbone and neck", (1, 3, 640, 640), (1, 3, 160, 192)),
    "unet_int8": Model("U-Net in int8 (Q/DQ)", (1, 3, 512, 512), (1, 3, 64, 96)),
    "swinir": Model("SwinIR x4, 6 blocks", (1, 3, 256, 256), (1, 3, 16, 24)),
    "hat": Model("HAT x4, 4 blocks", (1, 3, 256, 256), (1, 3, 32, 32)),
    "sam": Model("SAM's encoder, 3 blocks", (1, 3, 1024, 1024), (1, 3, 256, 256)),
    "sam2": Model("SAM 2's encoder, tiny", (1, 3, 1024, 1024), (1, 3, 128, 128)),
    "nafnet": Model("NAFNet, 14 blocks", (1, 3, 1024, 1024), (1, 3, 24, 40)),
    "convnext": Model("ConvNeXt-T", (8, 3, 224, 224), (2, 3, 64, 96)),
    "esrgan": Model("ESRGAN x4, 6 blocks", (1, 3, 512, 512), (1, 3, 12, 16)),
    "efficientnet": Model("EfficientNet-B0", (32, 3, 224, 224), (2, 3, 96, 128)),
    "vit": Model("ViT-B/16", (32, 3, 224, 224), (2, 3, 64, 64)),
    "vae": Model("Stable Diffusion's VAE decoder", (1, 4, 64, 64), (1, 4, 8, 12)),
    "resnet50": Model("ResNet-50", (32, 3, 224, 224), (2, 3, 96, 128)),
    "yolo11": Model("YOLO11s", (16, 3, 640, 640), (2, 3, 96, 128)),
}


def stem(model: str, floor: bool = False) -> str:
    """The name of a model's files, before their suffixes."""
    return f"{model}-floor" if floor else model
