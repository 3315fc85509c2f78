"""Small detectors of real libraries, exported with their own post-processing.

Their weights are random, but a black picture gives no detection, dim noise a few, and bright
noise more than the limit. Only the first export needs PyTorch.
"""

import functools
import hashlib
import warnings
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

from trtgraft.building.options import BuildOptions
from trtgraft.building.preparation import with_new_ends

TORCHVISION = ("faster_rcnn", "mask_rcnn", "retinanet", "fcos", "ssd")
ULTRALYTICS = ("yolo", "yolo_seg", "yolo_pose", "yolo_obb")
ALL = (*TORCHVISION, *ULTRALYTICS, "superpoint")
LIMIT = 12
_SIDE, _CLASSES, _CHANNELS = 128, 4, 8


def _noise(name):
    picture = np.random.default_rng(0).random((3, _SIDE, _SIDE), np.float32)
    return picture if name in TORCHVISION else picture[None]


def found(name, outputs):
    """The outputs, with zeros in Ultralytics' rows of no score, which a tie in TopK may choose."""
    first, *others = outputs
    return [first * (first[..., 4:5] > 0) if name in ULTRALYTICS else first, *others]


def count(name, outputs):
    return int((outputs[0][..., 4] > 0).sum()) if name in ULTRALYTICS else len(outputs[0])


@functools.cache
def cases(name):
    """Feeds with no detection, with few, and with more than the limit, and their right outputs."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    source = buildable(name).SerializeToString()
    session = onnxruntime.InferenceSession(source, options, ["CPUExecutionProvider"])
    feeds = [{"images": _noise(name) * np.float32(k)} for k in (0, *np.geomspace(0.05, 1.5, 60))]
    every = [(each, found(name, session.run(None, each))) for each in feeds]
    counts = [count(name, outputs) for _, outputs in every]
    assert counts[0] == 0 and counts[-1] == LIMIT, counts
    return [
        every[0],
        next(c for c, n in zip(every, counts, strict=True) if 1 < n < LIMIT),
        every[-1],
    ]


def buildable(name):
    """Mask R-CNN is cut before the Loop that pastes its masks."""
    model = onnx.load(exported(name))
    if name != "mask_rcnn":
        return model
    (loop,) = (node for node in model.graph.node if node.op_type == "Loop")
    outer = {name for node in model.graph.node for name in node.output}
    picked = [node.input[0] for node in loop.attribute[0].g.node if node.op_type == "Gather"]
    outputs = ["boxes", "labels", "scores", *filter(outer.__contains__, picked)]
    return with_new_ends(model, BuildOptions(outputs=outputs)).model


@functools.cache
def exported(name):
    digest = hashlib.sha256(Path(__file__).read_bytes()).hexdigest()[:12]
    path = Path(__file__).parents[2] / "build" / "detectors" / digest / f"{name}.onnx"
    if not path.exists():
        import torch

        path.parent.mkdir(parents=True, exist_ok=True)
        torch.manual_seed(0)
        with warnings.catch_warnings(), torch.no_grad():
            warnings.simplefilter("ignore")
            export = _export_ultralytics if name in ULTRALYTICS else _export_torchvision
            (_export_superpoint if name == "superpoint" else export)(name, path)
    return path


def _quieten(network, feeds):
    """With no bias, nothing stirs where the picture is black. Each layer then has unit size."""
    from torch import nn

    def rescale(layer, _, y):
        layer.weight /= y.std()
        return y / y.std()

    layers = [m for m in network.modules() if isinstance(m, nn.Conv2d | nn.Linear)]
    layers = [layer for layer in layers if layer.weight.requires_grad]
    for layer in layers:
        layer.weight.normal_()
        if layer.bias is not None:
            layer.bias.zero_()
    hooks = [layer.register_forward_hook(rescale) for layer in layers]
    network.eval()(feeds)
    for hook in hooks:
        hook.remove()


def _torchvision(name):
    from torch import nn
    from torchvision.models import detection
    from torchvision.models.detection import anchor_utils, backbone_utils, faster_rcnn, mask_rcnn
    from torchvision.ops import MultiScaleRoIAlign

    width = _CHANNELS
    stages = [nn.Conv2d(3, width, 3, 8, 1), nn.Conv2d(width, width, 3, 2, 1)]
    pyramid = backbone_utils.BackboneWithFPN(
        nn.Sequential(*stages), {"0": "0", "1": "1"}, [width] * 2, width
    )
    anchors = anchor_utils.AnchorGenerator([(24,), (48,), (96,)], [(1.0,)] * 3)
    common = {"image_mean": [0, 0, 0], "image_std": [1, 1, 1]}
    limits = {"detections_per_img": LIMIT, "topk_candidates": 40, "score_thresh": 0.3}
    if name == "ssd":
        boxes = anchor_utils.DefaultBoxGenerator([[2]] * 3)
        pyramid.out_channels = [width] * 3
        return detection.ssd.SSD(pyramid, boxes, (_SIDE, _SIDE), _CLASSES, **common, **limits)
    common |= {"min_size": _SIDE, "max_size": _SIDE}
    if name == "retinanet":
        return detection.RetinaNet(pyramid, _CLASSES, anchor_generator=anchors, **common, **limits)
    if name == "fcos":
        head = detection.fcos.FCOSHead(width, 1, _CLASSES, num_convs=0)
        return detection.FCOS(
            pyramid, _CLASSES, anchor_generator=anchors, head=head, **common, **limits
        )
    common |= {
        "rpn_anchor_generator": anchors,
        "rpn_pre_nms_top_n_test": 100,
        "rpn_post_nms_top_n_test": 60,
        "box_roi_pool": MultiScaleRoIAlign(["0", "1"], 7, 2, canonical_scale=48),
        "box_head": faster_rcnn.TwoMLPHead(width * 49, 16),
        "box_predictor": faster_rcnn.FastRCNNPredictor(16, _CLASSES),
        "box_score_thresh": 0.3,
        "box_detections_per_img": LIMIT,
    }
    if name == "faster_rcnn":
        return detection.FasterRCNN(pyramid, **common)
    return detection.MaskRCNN(
        pyramid,
        mask_roi_pool=MultiScaleRoIAlign(["0", "1"], 7, 2, canonical_scale=48),
        mask_head=mask_rcnn.MaskRCNNHeads(width, [width], 1),
        mask_predictor=mask_rcnn.MaskRCNNPredictor(width, width, _CLASSES),
        **common,
    )


def _export_torchvision(name, path):
    import torch

    network = _torchvision(name)
    images = [torch.from_numpy(_noise(name))]
    _quieten(network, images)
    for part, layer in network.named_modules():
        if part.endswith(("bbox_pred", "bbox_reg")):
            layer.weight *= 0.2
            layer.bias += 1.0 if name == "fcos" else 0.0
        elif part.endswith("cls_logits") and not part.startswith("rpn"):
            layer.bias -= 2.2
    outputs = list(network(images)[0])
    options = {"input_names": ["images"], "output_names": outputs, "opset_version": 17}
    torch.onnx.export(network, (images,), path, dynamo=False, **options)


def _export_ultralytics(name, path):
    import torch
    from ultralytics import YOLO
    from ultralytics.nn import tasks

    task = name.removeprefix("yolo").removeprefix("_")
    head, arguments = {
        "": ("Detect", []),
        "seg": ("Segment", [4, 16]),
        "pose": ("Pose", [[3, 3]]),
        "obb": ("OBB", [1]),
    }[task]
    layers = [[-1, 1, "Conv", [16, 3, stride]] for stride in (8, 2)]
    config = {"nc": _CLASSES, "backbone": layers, "head": [[[0, 1], 1, head, ["nc", *arguments]]]}
    described = path.with_suffix(".yaml")
    tasks.YAML.save(described, config | {"kpt_shape": [3, 3]})
    model = YOLO(described)
    _quieten(model.model, torch.from_numpy(_noise(name)))
    for branch in model.model.model[-1].cv3:
        branch[-1].bias -= 2.2
    model.model.pt_path = str(path.with_suffix(".pt"))
    model.export(format="onnx", nms=True, imgsz=_SIDE, max_det=LIMIT, simplify=False, opset=17)


def _export_superpoint(name, path):
    """Transformers' own SuperPoint exports a MaxPool that is not valid ONNX."""
    import torch.onnx.operators
    from torch import nn
    from torch.nn import functional

    class KeyPoints(nn.Sequential):
        def forward(self, images):
            features = self[0](images).relu()
            heat = functional.pixel_shuffle(self[1](features).softmax(1)[:, :-1], 8)
            heat = (heat * (heat == functional.max_pool2d(heat, 5, 1, 2)))[0, 0]
            points = torch.nonzero(heat > 0.2)
            scores = heat[tuple(points.t())]
            inside = ((points >= 4) & (points < _SIDE - 4)).all(1)
            points, scores = points[inside], scores[inside]
            found = torch.onnx.operators.shape_as_tensor(scores)[0]
            scores, best = scores.topk(found.minimum(torch.tensor(LIMIT)))
            points = points[best].flip(1).float()
            grid = (points / _SIDE * 2 - 1).view(1, 1, -1, 2)
            sampled = functional.grid_sample(self[2](features), grid, align_corners=True)
            return points, scores, functional.normalize(sampled[0, :, 0].t())

    network = KeyPoints(nn.Conv2d(3, 16, 8, 8), nn.Conv2d(16, 65, 1), nn.Conv2d(16, 8, 1))
    images = torch.from_numpy(_noise(name))
    _quieten(network, images)
    options = {"input_names": ["images"], "output_names": ["points", "scores", "descriptors"]}
    torch.onnx.export(network, (images,), path, dynamo=False, opset_version=17, **options)
