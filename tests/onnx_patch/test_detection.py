"""The spellings of NMS and RoiAlign: the plugins' CPU path against ONNX Runtime."""

import math

import numpy as np
import pytest

import onnx_patch
import trtgraft
from onnx_patch.catalogue import import_graph
from onnx_patch.graph.dims import is_static
from tests.onnx_patch.helpers import assert_close, one_node, only_entry, patch_all, run_lowered
from tests.support import detection_models as models
from tests.support.onnx_models import noise, op_types, run_onnxruntime
from trtgraft.runtime.interpreter import reference_model

STANDARD = models.STANDARD_NMS | models.STANDARD_ROI_ALIGN


def on_cpu(model, feeds, **options):
    with trtgraft.Session(model, device="cpu", **options) as session:
        return list(session.run(feeds).values())


@pytest.mark.parametrize("name", STANDARD)
def test_standard_nodes_keep_their_meaning(name):
    model, feeds = STANDARD[name]
    patched = patch_all(model)
    assert not {"NonMaxSuppression", "RoiAlign"} & set(op_types(patched))
    assert_close(on_cpu(patched, feeds), run_onnxruntime(model, feeds))
    assert op_types(onnx_patch.lower(model, target="tensorrt")) == op_types(model)


def test_centres_with_negative_sizes_overlap_as_in_onnx_runtime():
    boxes, scores = noise(2, 60, 4), np.abs(noise(2, 60, 2))
    model, feeds = models.standard_nms(boxes, scores, (60, 0.1), center_point_box=1)
    assert_close(on_cpu(patch_all(model), feeds), run_onnxruntime(model, feeds))


@pytest.mark.parametrize("dynamic", [False, True])
def test_many_classes_need_no_tensor_of_their_square(dynamic):
    model, feeds = models.standard_nms(noise(8, 3, 4), noise(8, 3, 1203), dynamic=dynamic)
    patched = patch_all(model)
    assert_close(on_cpu(patched, feeds), run_onnxruntime(model, feeds))
    shapes = [t.shape for node in import_graph(patched).nodes() for t in node.outputs]
    assert max(math.prod(shape) for shape in shapes if is_static(shape)) < 8 * 1203 * 300


@pytest.mark.parametrize("name", models.LOWERABLE)
def test_the_plugin_and_its_lowering_agree(name):
    model, feeds = models.LOWERABLE[name]
    assert only_entry(model, "required").replaced
    outputs = on_cpu(model, feeds)
    for each in (model, patch_all(model)):
        lowered = run_lowered(each, feeds)
        assert [a.dtype for a in outputs] == [a.dtype for a in lowered]
        assert_close(outputs, lowered, 1e-4)


@pytest.mark.parametrize(
    "case",
    [
        models.efficient(dynamic=True),
        models.mmdeploy(models.EACH_CLASS, return_index=1, topk=9, dynamic=True),
        models.standard_nms(dynamic=True),
        models.standard_nms(settings=(2**63 - 1, 0.3), dynamic=True),
    ],
    ids=["efficient", "mmdeploy", "standard", "unlimited"],
)
def test_any_number_of_images_and_boxes(case):
    model, feeds = case
    box_axis = 2 if op_types(model) == ["NonMaxSuppression"] else 1
    patched = patch_all(model)
    for images, count in ((2, 240), (1, 3)):
        fewer = {"boxes": feeds["boxes"][:images, :count]}
        fewer["scores"] = feeds["scores"][:images].take(range(count), box_axis)
        assert_close(on_cpu(patched, fewer), run_lowered(model, fewer))


@pytest.mark.parametrize(
    "attributes",
    [
        {"best_class": 1, "background_class": 1, "score_layout": "NCB"},
        {"max_candidates": 50, "max_class_candidates": 20, "max_detections": 0},
        {"class_agnostic": 1, "inclusive_corners": 1},
    ],
    ids=str,
)
def test_lowering_of_the_plugins_own_attributes(attributes):
    scores = models.SCORES.round(2)
    scores = scores.transpose(0, 2, 1).copy() if "score_layout" in attributes else scores
    feeds = {"scores": scores, "boxes": models.FLIPPED / 20}
    outputs = dict(
        zip("abcde", [np.int32, np.float32, np.float32, np.int32, np.int32], strict=True)
    )
    model = one_node("GraftNms", feeds, outputs=outputs, **attributes)
    assert_close(on_cpu(model, feeds), run_lowered(model, feeds))


@pytest.mark.parametrize("settings", [(5, 0.3), (5, 0.3, 0.1)])
def test_the_lowering_compares_nothing_with_an_infinity(settings):
    model, feeds = models.standard_nms(settings=settings)
    feeds = feeds | {"scores": np.where(feeds["scores"] > 0.999, feeds["scores"], -np.inf)}
    patched = patch_all(model)
    assert_close(run_lowered(patched, feeds), run_onnxruntime(model, feeds))
    graph = import_graph(onnx_patch.lower(patched))
    tests = (node for node in graph.nodes() if node.is_op("Greater", "NonMaxSuppression"))
    limits = [graph.constant(t) for node in tests for t in node.inputs if graph.is_constant(t)]
    assert limits and all(np.isfinite(limit).all() for limit in limits)


def test_each_spelling_has_its_own_strictness_and_padding():
    # The second box overlaps the first by exactly a half, and the third scores the threshold.
    boxes = np.float32([[[0, 0, 2, 2], [0, 0, 2, 1], [5, 5, 6, 6]]])
    feeds = {"boxes": boxes, "scores": np.float32([[[0, 0.75], [0, 0.5], [0, 0.25]]])}
    model, _ = models.efficient(**feeds, score_threshold=0.25, max_output_boxes=3)
    expected = [[[2]], [[[0, 0, 2, 2], [5, 5, 6, 6], [0] * 4]], [[0.75, 0.25, 0]], [[1, 1, 0]]]
    assert_close(on_cpu(model, feeds), expected)

    feeds["boxes"] = boxes[:, :, None]
    model, _ = models.mmdeploy(score_threshold=0.25, keep_topk=3, return_index=1, dynamic=True)
    expected = [[[[0, 0, 2, 2, 0.75], [0, 0, 2, 1, 0.5], [0] * 5]], [[1, 1, -1]], [[0, 1, -1]]]
    assert_close(on_cpu(model, feeds), expected)


def test_mmdeploy_numbers_boxes_of_their_own_class_by_class():
    model, feeds = models.MMDEPLOY_NMS["mmdeploy, each class"]
    found, labels, kept = (output[0] for output in on_cpu(model, feeds))
    by_class = feeds["boxes"][0].transpose(1, 0, 2).reshape(-1, 4)
    assert labels.max() > 0
    assert np.array_equal(by_class[kept[labels >= 0]], found[labels >= 0, :4])


@pytest.mark.parametrize("name", ["efficient", "mmdeploy"])
def test_boxes_stay_float32_in_fp16(name):
    model, feeds = models.ALL[name]
    feeds = {**feeds, "scores": feeds["scores"].astype(np.float16).astype(np.float32)}
    assert_close(on_cpu(model, feeds, precision="fp16"), on_cpu(model, feeds), 1e-7)


def test_a_file_in_fp16_keeps_its_types():
    model, feeds = models.efficient(models.BOXES.astype("f2"), models.SCORES.astype("f2"))
    outputs = on_cpu(model, feeds)
    assert [output.dtype.name for output in outputs] == ["int32", "float16", "float16", "int32"]
    assert_close(outputs, run_lowered(model, feeds))


def test_the_reference_runs_the_newest_roi_align():
    model, feeds = models.standard_roi_align(22)
    assert_close(on_cpu(model, feeds), run_onnxruntime(reference_model(model), feeds))


def test_a_threshold_that_varies_stays_and_the_report_gives_the_way_out():
    feeds = {**models.STANDARD_NMS["standard"][1], "most": np.int64([3])}
    entry = only_entry(one_node("NonMaxSuppression", feeds, outputs={"y": np.int64}))
    assert not entry.replaced
    assert "make 'most' a constant" in entry.reason and "TensorRT-RTX refuses" in entry.reason


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (models.ALL["mmdeploy, rotated"], "no standard operator"),
        (models.mmcv_roi_align(mode="max", sampling_ratio=0), "only with a sampling_ratio"),
        (models.efficient(max_output_boxes=0), "max_output_boxes is 0"),
        (models.efficient(models.BOXES[:, :9]), "the boxes has shape"),
        (models.multi_level(featmap_strides=[4.0]), "a list of 3 numbers"),
    ],
)
def test_what_cannot_be_lowered_says_why(case, message):
    with pytest.raises(onnx_patch.ModelError, match=message):
        onnx_patch.lower(case[0])
