"""From a photograph to what each model's own library gives for it."""

import numpy as np
import pytest
from PIL import Image

import trtgraft
from tests.engines.models import on_cpu
from tests.models.pretrained import IMAGENET, network, pretrained
from tests.support.ultralytics_models import exported, photograph
from trtgraft.viewing.answers import unpack_masks

torch = pytest.importorskip("torch")

pytestmark = pytest.mark.slow


def predictions(name, layout="auto", **export):
    """Ours and Ultralytics', from one file, for an upright photograph and a wide one."""
    ultralytics, cv2 = map(pytest.importorskip, ("ultralytics", "cv2"))
    path = exported(name, **export)
    theirs = (ultralytics.RTDETR if "detr" in name else ultralytics.YOLO)(path)
    with trtgraft.Session(path, "cpu", frame="bgr:1280x720", nms=layout) as session:
        for photo in ("bus.jpg", "zidane.jpg"):
            frame = cv2.imread(str(photograph(photo)))
            (expected,) = theirs.predict(frame, retina_masks=True, verbose=False, device="cpu")
            assert session.job.names == tuple(expected.names.values())
            yield {name: x[0] for name, x in session.run({"frame": frame[None]}).items()}, expected


@pytest.mark.parametrize(
    ("name", "export"),
    [
        *((f"yolo11n{task}", {}) for task in ("", "-seg", "-pose", "-obb")),
        *((f"yolo26n{task}", {"nms": False}) for task in ("-seg", "-obb")),
    ],
    ids=str,
)
def test_detections_are_ultralytics(name, export):
    for found, expected in predictions(name, **export):
        kept = np.arange(found["num_dets"].item())
        if "det_masks" in found:
            masks = unpack_masks(found["det_masks"][kept], expected.orig_shape[1])
            # Ultralytics drops a detection whose mask is empty.
            kept, theirs = kept[masks.any((1, 2))], expected.masks.data.numpy() > 0
            # It interpolates twice where the padding ends inside a cell, as the wide one's does.
            share = 0.05 if expected.orig_shape == (720, 1280) else 1e-4
            assert (masks[kept] != theirs).sum() < share * theirs.sum()
        rows = (expected.obb or expected.boxes).data.numpy()
        assert len(kept) == len(rows) > 3
        assert found["det_classes"][kept].tolist() == rows[:, -1].tolist()
        np.testing.assert_allclose(found["det_scores"][kept], rows[:, -2], atol=1e-3)
        np.testing.assert_allclose(found["det_boxes"][kept], rows[:, :-2], atol=0.1)
        if "pose" in name:
            np.testing.assert_allclose(
                found["det_keypoints"][kept], expected.keypoints.data, atol=0.1
            )


def test_classes_and_labels_are_ultralytics():
    for found, expected in predictions("yolo11n-cls", None):
        np.testing.assert_allclose(found["output0"], expected.probs.data, 1e-4)
    for found, expected in predictions("yolo26n-sem", None):
        labels = expected.semantic_mask.data.numpy()
        assert len(np.unique(labels)) > 3 and (found["output0"] == labels).mean() > 0.999


def test_resnet_gives_what_timm_gives():
    timm = pytest.importorskip("timm")
    photo, model = Image.open(photograph()), network("resnet18")
    settings = timm.data.resolve_model_data_config(model)
    with torch.no_grad():
        expected = model(timm.data.create_transform(**settings)(photo)[None])
    frame = f"rgb:1920x1080,fit=crop,crop={settings['crop_pct']},filter=pil-bicubic"
    found = on_cpu(
        pretrained("resnet18"), {"frame": np.array(photo)[None]}, frame=frame, **IMAGENET
    )
    np.testing.assert_allclose(found["logits"], expected, atol=1e-3)


def test_detr_gives_what_transformers_gives():
    transformers = pytest.importorskip("transformers")
    # Wide, so that every Pillow resizes it across first: one level moves DETR's weaker scores.
    photo = Image.open(photograph("zidane.jpg"))
    processor = transformers.DetrImageProcessorPil(size={"height": 480, "width": 640})
    with torch.no_grad():
        raw = network("detr")(processor(photo, return_tensors="pt")["pixel_values"])
    (expected,) = processor.post_process_object_detection(raw, 0.5, [photo.size[::-1]])
    options = {"frame": "rgb:1920x1080", "nms": "detr,score=0.5", **IMAGENET}
    found = on_cpu(pretrained("detr"), {"frame": np.array(photo)[None]}, **options)
    order = expected["scores"].argsort(descending=True)
    assert found["num_dets"].item() == len(order) > 2
    boxes = expected["boxes"][order].numpy().clip(0, photo.size * 2)
    assert found["det_classes"][0, : len(order)].tolist() == expected["labels"][order].tolist()
    np.testing.assert_allclose(found["det_boxes"][0, : len(order)], boxes, atol=0.1)
