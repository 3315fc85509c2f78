"""Pretrained models from the Hugging Face Hub, exported once. Only that export needs PyTorch."""

import warnings
from pathlib import Path

FOLDER = Path(__file__).parents[2] / "build" / "pretrained"
IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
_MODELS = {
    "resnet18": ("timm/resnet18.a1_in1k", (224, 224), ["logits"]),
    "resnet50": ("timm/resnet50.a1_in1k", (224, 224), ["logits"]),
    "detr": ("facebook/detr-resnet-50", (480, 640), ["logits", "pred_boxes"]),
    "dinov2": ("facebook/dinov2-small", (224, 224), ["last_hidden_state", "pooler_output"]),
}


def network(name):
    import timm
    import transformers

    source = _MODELS[name][0]
    if source.startswith("timm/"):
        return timm.create_model(f"hf-hub:{source}", pretrained=True).eval()
    kind = transformers.AutoModelForObjectDetection if name == "detr" else transformers.AutoModel
    return kind.from_pretrained(source, attn_implementation="eager").eval()


def pretrained(name):
    """The ONNX file, whose input `image` is one picture."""
    path = FOLDER / f"{name}.onnx"
    if not path.exists():
        _export(name, path)
    return path


def _export(name, path):
    import torch

    _, size, outputs = _MODELS[name]

    class Plain(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = network(name)

        def forward(self, image):
            result = self.model(image)
            return result if torch.is_tensor(result) else tuple(result[each] for each in outputs)

    FOLDER.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(f".{id(Plain)}.tmp")
    with torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        names = {"input_names": ["image"], "output_names": outputs}
        example = (torch.zeros(1, 3, *size),)
        torch.onnx.export(Plain().eval(), example, draft, dynamo=False, opset_version=17, **names)
    draft.replace(path)
