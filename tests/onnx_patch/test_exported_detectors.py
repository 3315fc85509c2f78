"""What torchvision's exporter writes around NMS and RoiAlign."""

import io
import warnings

import numpy as np
import onnx
import pytest

torch = pytest.importorskip("torch")
torchvision = pytest.importorskip("torchvision")

from torch import nn  # noqa: E402
from torchvision.models.detection import backbone_utils, faster_rcnn  # noqa: E402

import onnx_patch  # noqa: E402
import trtgraft  # noqa: E402
from benchmarks.scenes import crowds  # noqa: E402
from onnx_patch.catalogue import import_graph  # noqa: E402
from onnx_patch.releases import Release  # noqa: E402
from tests.support.workarounds import work_around  # noqa: E402

RELEASES = {"8.6": Release((8, 6)), "rtx": Release((1, 7), is_rtx=True)}


class Suppress(nn.Module):
    def forward(self, boxes, scores):
        return boxes[torchvision.ops.batched_nms(boxes, *scores.max(1), 0.5)]


def exported(network, arguments, names):
    file = io.BytesIO()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        options = {"input_names": names, "opset_version": 17, "dynamo": False}
        torch.onnx.export(network.eval(), arguments, file, **options)
    return onnx.load_from_string(file.getvalue())


def obstacles(model, release):
    found = work_around(import_graph(onnx_patch.patch(model).model), RELEASES[release])
    return {each.op_type for each in found}


def test_batched_nms_of_a_fixed_number_of_boxes():
    feeds = dict(zip(("boxes", "scores"), (each[0] for each in crowds(1, 300, 3)), strict=True))
    model = exported(Suppress(), tuple(map(torch.from_numpy, feeds.values())), list(feeds))
    assert trtgraft.compare(model, inputs=feeds, device="cpu").passed
    assert not any(obstacles(model, release) for release in RELEASES)


def test_faster_rcnn_is_right_on_the_cpu_and_its_obstacles_are_named():
    torch.manual_seed(0)
    stages = nn.Sequential(nn.Conv2d(3, 8, 3, 8, 1), nn.Conv2d(8, 8, 3, 2, 1))
    network = faster_rcnn.FasterRCNN(
        backbone_utils.BackboneWithFPN(stages, {"0": "0", "1": "1"}, [8, 8], 8),
        rpn_anchor_generator=faster_rcnn.AnchorGenerator([(32,), (64,), (128,)], [(1.0,)] * 3),
        box_head=faster_rcnn.TwoMLPHead(8 * 49, 16),
        box_predictor=faster_rcnn.FastRCNNPredictor(16, 4),
        min_size=128,
        max_size=128,
    )
    image = np.random.default_rng(0).random((3, 128, 128), np.float32)
    model = exported(network, ([torch.from_numpy(image)],), ["image"])
    result = trtgraft.compare(model, inputs={"image": image}, device="cpu")
    assert result.passed and result.cases[0].checks[0].shape[0] > 0
    assert {"GraftNms", "GraftRoiAlign"} <= {entry.plugin for entry in result.entries}
    assert {release: obstacles(model, release) for release in RELEASES} == {
        "8.6": {"If"},
        "rtx": {"NonZero"},
    }
