"""The catalogue's networks, untrained. A `small` one has the same operators, but few and narrow."""

from collections.abc import Callable
from typing import Any

import timm
import transformers as hf
from torch import Tensor, nn
from torchvision.models import feature_extraction, mobilenetv3, resnet, segmentation
from torchvision.models.detection import backbone_utils
from torchvision.models.optical_flow import raft as raft_parts

from benchmarks.whole_models.unet import UNet
from benchmarks.whole_models.yolo import Yolo
from samples.networks import pwc
from samples.networks.weights import randomise

# Two heads of 32 channels.
_SMALL_DETR = {
    "d_model": 64,
    "encoder_attention_heads": 2,
    "decoder_attention_heads": 2,
    "encoder_ffn_dim": 128,
    "decoder_ffn_dim": 128,
    "encoder_layers": 1,
    "decoder_layers": 2,
    "num_queries": 20,
}
_SMALL_WIDTHS = [16, 32, 48, 96]
_SMALL_HYBRID_DETR = _SMALL_DETR | {
    "encoder_hidden_dim": 64,
    "encoder_in_channels": _SMALL_WIDTHS[1:],
    "decoder_in_channels": [64] * 3,
}
_SMALL_RESNET = {"embedding_size": 16, "depths": [1] * 4, "hidden_sizes": _SMALL_WIDTHS}


class Network(nn.Module):
    """A library's model, called so that it takes and returns plain tensors."""

    def __init__(self, model: Any, call: Callable[..., Any] = nn.Module.__call__) -> None:
        super().__init__()
        self.model, self.call = model, call

    def forward(self, *inputs: Tensor) -> Any:
        return self.call(self.model, *inputs)


def _fields(*names: str) -> Callable[[Any, Tensor], tuple[Tensor, ...]]:
    def call(model: Any, image: Tensor) -> tuple[Tensor, ...]:
        result = model(pixel_values=image)
        return tuple(result[name] for name in names)

    return call


def _swin_backbone(small: bool) -> Any:
    sizes = {"embed_dim": 32, "depths": [2, 1, 1, 1], "num_heads": [1, 2, 4, 8]} if small else {}
    return hf.SwinConfig(out_features=[f"stage{stage}" for stage in (1, 2, 3, 4)], **sizes)


def upernet(small: bool) -> Network:
    config = hf.UperNetConfig(
        backbone_config=_swin_backbone(small),
        hidden_size=32 if small else 512,
        num_labels=150,
        use_auxiliary_head=False,
        pool_scales=[1, 2, 4, 8],
    )
    model = hf.UperNetForSemanticSegmentation(config)
    return Network(model, lambda model, image: model(pixel_values=image).logits.argmax(1))


def segformer(small: bool) -> Network:
    def labels(model: Any, image: Tensor) -> Tensor:
        logits = model(pixel_values=image).logits
        return nn.functional.interpolate(logits, image.shape[2:], mode="bilinear").argmax(1)

    sizes = {
        "depths": [1] * 4,
        "hidden_sizes": [32, 64, 64, 96],
        "num_attention_heads": [1, 2, 2, 3],
        "decoder_hidden_size": 64,
    }
    config = hf.SegformerConfig(num_labels=150, **(sizes if small else {}))
    return Network(hf.SegformerForSemanticSegmentation(config), labels)


def _timm_swin(name: str, small: bool, small_side: int) -> Network:
    # As at full size, the last stage's one window is the whole map.
    sizes = {"img_size": small_side, "embed_dim": 32, "depths": (2, 2, 1), "num_heads": (1, 2, 4)}
    return Network(timm.create_model(name, **(sizes if small else {})))


def swin(small: bool) -> Network:
    return _timm_swin("swin_tiny_patch4_window7_224", small, 112)


swin_dynamic = swin


def swinv2(small: bool) -> Network:
    return _timm_swin("swinv2_tiny_window8_256", small, 128)


def swin2sr(small: bool) -> Network:
    # Heads of 30 channels in both.
    sizes = {"embed_dim": 60, "depths": [2], "num_heads": [2]}
    config = hf.Swin2SRConfig(**(sizes if small else {"depths": [6, 6], "num_heads": [6, 6]}))
    model = hf.Swin2SRForImageSuperResolution(config)
    # The library's initialiser leaves little but the mean colour.
    randomise(model)
    return Network(model, _fields("reconstruction"))


def _small_raft_parts() -> dict[str, nn.Module]:
    widths = (16, 16, 24, 32, 64)
    update = raft_parts.UpdateBlock(
        motion_encoder=raft_parts.MotionEncoder(
            in_channels_corr=4 * 9 * 9, corr_layers=(64, 48), flow_layers=(32, 16), out_channels=32
        ),
        recurrent_block=raft_parts.RecurrentBlock(input_size=64, hidden_size=32),
        flow_head=raft_parts.FlowHead(in_channels=32, hidden_size=64),
    )
    return {
        "feature_encoder": raft_parts.FeatureEncoder(layers=widths, norm_layer=nn.InstanceNorm2d),
        "context_encoder": raft_parts.FeatureEncoder(layers=widths, norm_layer=nn.BatchNorm2d),
        "update_block": update,
        "mask_predictor": raft_parts.MaskPredictor(in_channels=32, hidden_size=64),
    }


def raft(small: bool) -> Network:
    model = raft_parts.raft_large(**(_small_raft_parts() if small else {}))
    updates = 2 if small else 6
    return Network(model, lambda model, *frames: model(*frames, num_flow_updates=updates)[-1])


def rtdetr(small: bool) -> Network:
    widths = [64, 128, 256, 512]
    stages = _SMALL_RESNET if small else {"depths": [2] * 4, "hidden_sizes": widths}
    config = hf.RTDetrConfig(
        backbone_config=hf.RTDetrResNetConfig(layer_type="basic", out_indices=[2, 3, 4], **stages),
        num_labels=80,
        hidden_expansion=0.5,
        **(
            _SMALL_HYBRID_DETR
            if small
            else {"encoder_in_channels": widths[1:], "decoder_layers": 3}
        ),
    )
    return Network(hf.RTDetrForObjectDetection(config), _fields("logits", "pred_boxes"))


def dfine(small: bool) -> Network:
    sizes: dict[str, Any] = {"decoder_layers": 3}
    if small:
        backbone = hf.HGNetV2Config(
            stem_channels=[3, 8, 16],
            hidden_sizes=_SMALL_WIDTHS,
            stage_in_channels=[16, *_SMALL_WIDTHS[:-1]],
            stage_mid_channels=[8, 8, 16, 16],
            stage_out_channels=_SMALL_WIDTHS,
            stage_num_blocks=[1, 1, 2, 1],
            stage_numb_of_layers=[2] * 4,
            out_indices=[2, 3, 4],
        )
        sizes = _SMALL_HYBRID_DETR | {"backbone_config": backbone, "depth_mult": 0.34}
    model = hf.DFineForObjectDetection(hf.DFineConfig(num_labels=80, **sizes))
    return Network(model, _fields("logits", "pred_boxes"))


def ddetr(small: bool) -> Network:
    config = hf.DeformableDetrConfig(
        backbone_config=hf.ResNetConfig(out_indices=[2, 3, 4], **(_SMALL_RESNET if small else {})),
        num_labels=91,
        **(_SMALL_DETR if small else {}),
    )
    return Network(hf.DeformableDetrForObjectDetection(config), _fields("logits", "pred_boxes"))


def mask2former(small: bool) -> Network:
    sizes = {
        **dict.fromkeys(("feature_size", "mask_feature_size", "hidden_dim"), 64),
        **dict.fromkeys(("encoder_feedforward_dim", "dim_feedforward"), 128),
        "num_attention_heads": 2,
        "encoder_layers": 1,
        "decoder_layers": 3,
        "num_queries": 20,
    }
    config = hf.Mask2FormerConfig(
        backbone_config=_swin_backbone(small), num_labels=150, **(sizes if small else {})
    )
    model = hf.Mask2FormerForUniversalSegmentation(config)
    return Network(model, _fields("class_queries_logits", "masks_queries_logits"))


def fpn(small: bool) -> Network:
    if small:
        body = resnet.ResNet(resnet.BasicBlock, [1] * 4)
        levels = {f"layer{level + 1}": str(level) for level in range(3)}
        model = backbone_utils.BackboneWithFPN(body, levels, [64, 128, 256], 32)
    else:
        model = backbone_utils.resnet_fpn_backbone(
            backbone_name="resnet18", weights=None, norm_layer=nn.BatchNorm2d
        )
    # The last map only subsamples the one before it.
    return Network(model, lambda model, image: tuple(model(image).values())[:-1])


def depth(small: bool) -> Network:
    sizes = {}
    if small:
        backbone = hf.Dinov2Config(
            image_size=98,
            hidden_size=64,
            num_attention_heads=1,
            num_hidden_layers=4,
            out_indices=[1, 2, 3, 4],
            reshape_hidden_states=False,
        )
        sizes = {
            "backbone_config": backbone,
            "reassemble_hidden_size": 64,
            "neck_hidden_sizes": _SMALL_WIDTHS,
            "fusion_hidden_size": 32,
        }
    model = hf.DepthAnythingForDepthEstimation(hf.DepthAnythingConfig(**sizes))
    # The library's initialiser leaves a depth that is the same for every image, or all zeros.
    randomise(model.neck)
    randomise(model.head)
    nn.init.constant_(model.head.conv3.bias, 1.0)
    return Network(model, _fields("predicted_depth"))


def deeplab(small: bool) -> Network:
    if small:
        blocks = [
            mobilenetv3.InvertedResidualConfig(16, 3, 32, 16, False, "RE", 2, 1, 1.0),
            mobilenetv3.InvertedResidualConfig(16, 5, 48, 16, True, "RE", 2, 1, 1.0),
            mobilenetv3.InvertedResidualConfig(16, 5, 48, 16, True, "HS", 1, 2, 1.0),
        ]
        features = mobilenetv3.MobileNetV3(blocks, last_channel=8).features
        body = feature_extraction.create_feature_extractor(features, {"4": "out"})
        model = segmentation.DeepLabV3(body, segmentation.deeplabv3.DeepLabHead(96, 21))
    else:
        model = segmentation.deeplabv3_mobilenet_v3_large(weights_backbone=None)
    return Network(model, lambda model, image: model(image)["out"])


def flow(small: bool) -> Network:
    return Network(pwc.FlowNetwork(small))


def detector(small: bool) -> Network:
    # Imported here because no other model needs deform_conv2d_onnx_exporter.
    from samples.networks import centernet

    model = centernet.Detector(pretrained=False)
    if small:
        for stage in (1, 2, 3, 4):
            del model.backbone.get_submodule(f"layer{stage}")[1]
    return Network(model)


def yolo(small: bool) -> Network:
    return Network(Yolo(width=8 if small else 32))


def unet_int8(small: bool) -> Network:
    """In floats: the exported file is what gets quantised."""
    model = UNet((16, 32, 64)) if small else UNet()
    randomise(model)
    return Network(model)


def _upscaler(kind: Any, small: bool, blocks: int, window: int) -> Network:
    # Heads of 30 channels in both.
    heads, blocks, scale = (2, 2, 2) if small else (6, blocks, 4)
    sizes = {"embed_dim": 30 * heads, "depths": [blocks], "num_heads": [heads], "mlp_ratio": 2}
    model = kind(window_size=window, upscale=scale, upsampler="pixelshuffle", **sizes)
    randomise(model)
    return Network(model)


def swinir(small: bool) -> Network:
    # spandrel and diffusers take seconds to import, and few models need them.
    from spandrel.architectures.SwinIR import SwinIR

    return _upscaler(SwinIR, small, blocks=6, window=8)


def hat(small: bool) -> Network:
    from spandrel.architectures.HAT import HAT

    return _upscaler(HAT, small, blocks=4, window=16)


def sam(small: bool) -> Network:
    sizes = {"image_size": 256, "hidden_size": 64, "num_attention_heads": 1, "output_channels": 32}
    blocks = 2 if small else 3
    config = hf.SamVisionConfig(
        num_hidden_layers=blocks,
        global_attn_indexes=[blocks - 1],
        initializer_range=0.02,
        **(sizes if small else {}),
    )
    return Network(hf.SamVisionModel(config), _fields("last_hidden_state"))


def sam2(small: bool) -> Network:
    sizes = {}
    if small:
        widths = [96, 192, 192]
        backbone = hf.Sam2HieraDetConfig(
            blocks_per_stage=[1, 1, 3],
            embed_dim_per_stage=widths,
            num_attention_heads_per_stage=[1, 2, 2],
            window_size_per_stage=[8, 4, 14],
            global_attention_blocks=[4],
            num_query_pool_stages=1,
            mlp_ratio=1.0,
        )
        sizes = {
            "backbone_config": backbone,
            "backbone_channel_list": widths[::-1],
            "fpn_hidden_size": 32,
            "fpn_top_down_levels": [0],
        }
    model = hf.Sam2VisionModel(hf.Sam2VisionConfig(**sizes))
    return Network(model, lambda model, image: tuple(model(pixel_values=image).fpn_hidden_states))


def nafnet(small: bool) -> Network:
    from spandrel.architectures.NAFNet import NAFNet

    width, levels, blocks = (16, 1, 1) if small else (32, 4, 2)
    model = NAFNet(
        width=width,
        enc_blk_nums=[blocks] * levels,
        middle_blk_num=blocks,
        dec_blk_nums=[1] * levels,
    )
    # The branches' scales start at zero.
    for name, weight in model.named_parameters():
        if name.endswith(("beta", "gamma")):
            nn.init.uniform_(weight, 0.5, 1.0)
    return Network(model)


def convnext(small: bool) -> Network:
    sizes = {"depths": (2, 1, 1, 1), "dims": _SMALL_WIDTHS} if small else {}
    model = timm.create_model("convnext_tiny", ls_init_value=0.3, **sizes)
    randomise(model)
    return Network(model)


def esrgan(small: bool) -> Network:
    from spandrel.architectures.ESRGAN import ESRGAN

    model = ESRGAN(num_filters=16, num_blocks=1) if small else ESRGAN(num_blocks=6)
    randomise(model)
    return Network(model)


def efficientnet(small: bool) -> Network:
    name, classes = ("tinynet_e", 16) if small else ("efficientnet_b0", 1000)
    return Network(timm.create_model(name, num_classes=classes))


def vit(small: bool) -> Network:
    sizes = {"img_size": 64, "embed_dim": 64, "depth": 2, "num_heads": 1} if small else {}
    model = timm.create_model("vit_base_patch16_224", **sizes)
    randomise(model)
    return Network(model)


def vae(small: bool) -> Network:
    from diffusers.models.autoencoders.vae import Decoder

    widths, layers = ((32, 64), 0) if small else ((128, 256, 512, 512), 2)
    return Network(Decoder(4, 3, ("UpDecoderBlock2D",) * len(widths), widths, layers))


def resnet50(small: bool) -> Network:
    sizes = {"layers": (1, 1, 1, 1), "channels": (8, 8, 16, 16)} if small else {}
    return Network(timm.create_model("resnet50", **sizes))


def yolo11(small: bool) -> Network:
    """Set up as Ultralytics' exporter does."""
    from ultralytics.nn.tasks import DetectionModel

    model = DetectionModel("yolo11n.yaml" if small else "yolo11s.yaml", verbose=False)
    model.model[-1].export, model.model[-1].format = True, "onnx"
    # The boxes would barely leave their anchors.
    for branch in model.model[-1].cv2:
        branch[-1].weight.data *= 2
    for layer in model.modules():
        layer.forward = getattr(layer, "forward_split", layer.forward)
    return Network(model)
