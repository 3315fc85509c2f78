"""What torchvision's exporter writes around NMS and RoiAlign."""

import io
import warnings

import onnx
import pytest

torch = pytest.importorskip("torch")
torchvision = pytest.importorskip("torchvision")

from torch import nn  # noqa: E402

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
