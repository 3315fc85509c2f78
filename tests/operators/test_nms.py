import math

import numpy as np
import pytest

torch = pytest.importorskip("torch")
torchvision = pytest.importorskip("torchvision")

from benchmarks.scenes import centered, crowds  # noqa: E402
from tests.support.operators import TUNED_TYPES, lay_out, run  # noqa: E402
from trtgraft import ops  # noqa: E402
from trtgraft._operator import Operator  # noqa: E402
from trtgraft.errors import InputError  # noqa: E402
from trtgraft.torch._launch import empty_outputs, view  # noqa: E402

NAME = "GraftNms"
TUNED = pytest.param("cuda", "tuned", marks=[pytest.mark.gpu, pytest.mark.sanitize])
each_path = pytest.mark.parametrize(
    ("device", "path"),
    [("cpu", "generic"), pytest.param("cuda", "generic", marks=pytest.mark.gpu), TUNED],
)
SETTINGS = [
    {"score_threshold": 0.25},
    {"score_threshold": 0.001, "iou_threshold": 0.7, "max_detections": 700},
    {"score_threshold": -1.0, "iou_threshold": 0.1, "class_agnostic": 1},
    {"score_threshold": 1e-4, "best_class": 1, "background_class": 2, "max_detections": 300},
    {"background_class": 0, "max_detections": 37},
    {"max_candidates": 777, "max_detections": 1000},
    {"max_class_candidates": 150, "max_detections": 1000},
    {"inclusive_corners": 1, "iou_threshold": 0.3},
    {"score_threshold": 1.0},
]


def scene(*shape, **options):
    return tuple(map(torch.from_numpy, crowds(*shape, **options)))


def by_torchvision(boxes, scores, settings):
    """The (box, class) pairs that one image keeps, in order. `boxes` is [B, C, 4]."""
    scores = scores.float().clone()
    if (background := settings.get("background_class", -1)) >= 0:
        scores[:, background] = -math.inf
    if settings.get("best_class"):
        others = torch.arange(scores.shape[1]) != scores.argmax(1, keepdim=True)
        scores[others] = -math.inf
    if limit := settings.get("max_class_candidates"):
        scores.scatter_(0, scores.argsort(dim=0, descending=True, stable=True)[limit:], -math.inf)
    pairs = (scores > settings.get("score_threshold", 0)).nonzero()
    pairs = pairs[scores[tuple(pairs.T)].argsort(descending=True, stable=True)]
    pairs = pairs[: settings.get("max_candidates")]
    corners = boxes[tuple(pairs.T)].float()
    corners[:, 2:] += settings.get("inclusive_corners", 0)
    groups = pairs[:, 1] * (not settings.get("class_agnostic"))
    # Ranks stand in for the scores, since torchvision states no order for ties.
    ranks = -torch.arange(len(pairs)).float()
    kept = torch.zeros(len(pairs), dtype=torch.bool)
    for group in groups.unique():
        (members,) = (groups == group).nonzero().T
        threshold = settings.get("iou_threshold", 0.5)
        kept[members[torchvision.ops.nms(corners[members], ranks[members], threshold)]] = True
    return pairs[kept][: settings.get("max_detections", 100)]


def assert_like_torchvision(outputs, boxes, scores, settings):
    counts, kept_boxes, kept_scores, classes, indices = (output.cpu() for output in outputs)
    boxes = (boxes[:, :, None] if boxes.ndim == 3 else boxes).expand(*scores.shape, 4)
    for image, count in enumerate(counts[:, 0]):
        pairs = by_torchvision(boxes[image], scores[image], settings)
        assert torch.stack([indices[image], classes[image]], 1)[:count].tolist() == pairs.tolist()
        assert torch.equal(kept_boxes[image, :count], boxes[image][tuple(pairs.T)])
        assert torch.equal(kept_scores[image, :count], scores[image][tuple(pairs.T)])
        assert not kept_boxes[image, count:].any() and not kept_scores[image, count:].any()
        assert (classes[image, count:] == -1).all() and (indices[image, count:] == -1).all()


def suppress(boxes, scores, settings, device, path):
    return run(NAME, [scores.to(device), boxes.to(device)], settings, path)[0]


def kept_indices(boxes, scores, settings, device, path):
    """Of one image with one class."""
    boxes, scores = torch.tensor([boxes]).float(), torch.tensor([scores]).float()[..., None]
    count, *_, indices = suppress(boxes, scores, settings, device, path)
    return indices[0, : count.item()].tolist()


@each_path
@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_values(device, path, settings):
    boxes, scores = scene(2, 603, 5)
    outputs = suppress(boxes, scores, settings, device, path)
    assert_like_torchvision(outputs, boxes, scores, settings)


@each_path
@pytest.mark.parametrize("dtype", TUNED_TYPES, ids=str)
@pytest.mark.parametrize("layout", ["linear", "classes first", "unaligned", "sliced"])
def test_types_and_layouts(device, path, dtype, layout):
    boxes, scores = scene(3, 200, 7)
    scores = scores.to(dtype)
    given = scores.to(device)
    given = {
        "linear": given,
        "classes first": given.transpose(1, 2).contiguous(),
        "unaligned": lay_out(given, "unaligned"),
        "sliced": torch.cat([given, given], 2)[..., :7],
    }[layout]
    for best_class in (0, 1):
        settings = {"best_class": best_class, "background_class": 3}
        settings["score_layout"] = "NCB" if layout == "classes first" else "NBC"
        outputs = suppress(boxes, given, settings, device, path)
        assert_like_torchvision(outputs, boxes, scores, settings)


@pytest.mark.gpu
@pytest.mark.parametrize("settings", SETTINGS[:2] + SETTINGS[3:8], ids=str)
@pytest.mark.parametrize("kind", ["crowds", "uniform", "ties"])
def test_tuned_kernels_agree_with_the_cpu_at_full_size(settings, kind):
    boxes, scores = scene(2, 8400, 80)
    noise = torch.rand(scores.shape, generator=torch.Generator().manual_seed(0))
    scores = {"crowds": scores, "uniform": noise, "ties": (noise * 3).floor() / 2}[kind].half()
    outputs = suppress(boxes, scores, settings, "cuda", "tuned")
    expected = suppress(boxes, scores, settings, "cpu", "generic")
    assert all(map(torch.equal, (output.cpu() for output in outputs), expected))


def test_the_function_gives_what_batched_nms_gives():
    boxes, scores = scene(1, 500, 4)
    best, labels = scores[0].max(1)
    expected = torchvision.ops.batched_nms(boxes[0].double(), best.double(), labels, 0.45)
    found = ops.nms(
        boxes.numpy(), scores.numpy(), iou_threshold=0.45, max_detections=500, best_class=True
    )
    assert found.indices[0, : found.counts.item()].tolist() == expected.tolist()


@each_path
def test_boxes_for_each_class_and_in_the_scores_type(device, path):
    boxes, scores = scene(2, 300, 3)
    boxes, scores = boxes.view(2, 100, 3, 4).half(), scores[:, :100].half()
    assert_like_torchvision(suppress(boxes, scores, {}, device, path), boxes, scores, {})


@each_path
def test_images_in_a_row_may_share_their_boxes(device, path):
    boxes, scores = scene(6, 100, 2)
    outputs = suppress(boxes[:2], scores, {}, device, path)
    assert_like_torchvision(outputs, boxes[:2].repeat_interleave(3, 0), scores, {})


@each_path
@pytest.mark.parametrize("threshold", [0.0, -0.5])
def test_thresholds_that_any_overlap_exceeds(device, path, threshold):
    boxes, scores = scene(1, 600, 2)
    settings = {"iou_threshold": threshold}
    assert_like_torchvision(
        suppress(boxes, scores, settings, device, path), boxes, scores, settings
    )


@each_path
def test_centers_come_back_as_corners(device, path):
    boxes, scores = scene(1, 300, 3)
    boxes = boxes.round()
    given = torch.from_numpy(centered(boxes.numpy()))
    outputs = suppress(given, scores, {"box_format": "center"}, device, path)
    assert_like_torchvision(outputs, boxes, scores, {})


@each_path
def test_equal_scores_go_to_the_lower_box_then_the_lower_class(device, path):
    boxes, _ = scene(1, 700, 1)
    scores, settings = torch.full((1, 700, 3), 0.5), {"max_detections": 2100}
    outputs = suppress(boxes, scores, settings, device, path)
    assert_like_torchvision(outputs, boxes, scores, settings)
    assert outputs[3][0, :3].tolist() == [0, 1, 2]


@each_path
def test_special_boxes_and_scores(device, path):
    def kept(boxes, scores, **settings):
        return kept_indices(boxes, scores, settings, device, path)

    square, inverted, apart = [0, 0, 2, 2], [2, 0, 0, 2], [5, 5, 6, 6]
    assert kept([square] * 1500, [0.5] * 1499 + [0.6]) == [1499]
    assert kept([square, square, apart], [math.nan, 0.5, math.inf]) == [2, 1]
    assert kept([square, [0, math.nan, 2, 2], square], [0.9, 0.8, 0.7]) == [0, 1]
    assert kept([square, inverted], [0.9, 0.8]) == [0, 1]
    assert kept([square, inverted], [0.9, 0.8], box_format="any_corners") == [0]
    assert kept([[1, 1, 1, 1]] * 2, [0.9, 0.8]) == [0, 1]
    assert kept([square, apart], [-0.0, 0.0], score_threshold=-math.inf) == [0, 1]
    # Both thresholds are strict.
    assert kept([square, [0, 0, 2, 1], apart], [0.9, 0.8, 0.25], score_threshold=0.25) == [0, 1]
    # A box that was suppressed suppresses no other.
    chain = [[i, 0, i + 4, 1] for i in range(100)]
    assert kept(chain, [1 - i / 200 for i in range(100)]) == list(range(0, 100, 2))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("shape", [(2, 0, 3), (2, 5, 0), (0, 5, 3)])
def test_no_boxes(device, shape):
    boxes, scores = torch.zeros(*shape[:2], 4), torch.ones(shape)
    outputs = suppress(boxes, scores, {"best_class": 1}, device, "auto")
    assert outputs[0].tolist() == [[0]] * shape[0]
    assert (outputs[4] == -1).all() and not outputs[1].any()


def rotated_iou(first, second):
    """By SciPy's intersection of half-planes."""
    optimize, spatial = map(pytest.importorskip, ("scipy.optimize", "scipy.spatial"))
    planes = []
    for x, y, width, height, angle in (first, second):
        for quarter, extent in enumerate([width, height] * 2):
            normal = [f(angle + quarter * math.pi / 2) for f in (math.cos, math.sin)]
            planes.append([*normal, -np.dot(normal, (x, y)) - extent / 2])
    planes = np.array(planes)
    deepest = optimize.linprog(
        [0, 0, -1], np.c_[planes[:, :2], np.ones(8)], -planes[:, 2], bounds=(None, None)
    ).x
    if deepest[2] < 1e-6:
        return 0.0
    shared = spatial.ConvexHull(spatial.HalfspaceIntersection(planes, deepest[:2]).intersections)
    return shared.volume / (first[2] * first[3] + second[2] * second[3] - shared.volume)


@each_path
def test_rotated_overlaps(device, path):
    rng = np.random.default_rng(0)
    pairs = rng.uniform([500, 500, 2, 2, -4], [520, 520, 40, 40, 4], (40, 2, 5)).round(2).tolist()
    box = [10, 10, 8, 4, 0.3]
    pairs += [[box, other] for other in (box, [10, 10, 4, 8, 0.3 + math.pi / 2], [10, 10, 2, 1, 1])]
    pairs += [[[0, 0, 4, 4, 0], [x, 0, 4, 4, 0]] for x in (2, 4, 4.5)]
    for pair in pairs:
        iou = rotated_iou(*pair)
        for threshold, expected in ((iou + 1e-4 * (iou > 0), [0, 1]), (iou - 1e-4, [0])):
            settings = {"box_format": "rotated", "iou_threshold": threshold}
            assert kept_indices(pair, [0.9, 0.8], settings, device, path) == expected, pair


@each_path
def test_rotated_boxes_at_right_angles_are_upright_ones(device, path):
    boxes, scores = scene(2, 600, 2)
    turned = torch.from_numpy(centered(boxes.numpy()))[..., [0, 1, 3, 2]]
    turned = torch.cat([turned, torch.full((2, 600, 1), math.pi / 2)], 2)
    settings = {"max_detections": 600}
    found = suppress(turned, scores, {**settings, "box_format": "rotated"}, device, path)
    assert torch.equal(found[4], suppress(boxes, scores, settings, device, path)[4])
    assert torch.equal(found[1][0, 0].cpu(), turned[0, found[4][0, 0].item()])


def gaussian_overlaps(boxes):
    """One less the Hellinger distance of each pair, from the Bhattacharyya distance."""
    cos, sin = boxes[:, 4].cos(), boxes[:, 4].sin()
    turn = torch.stack([cos, -sin, sin, cos], 1).view(-1, 2, 2)
    own = turn @ torch.diag_embed(boxes[:, 2:4] ** 2 / 12) @ turn.mT
    mean, apart = (own + own[:, None]) / 2, (boxes[:, :2] - boxes[:, None, :2])[..., None]
    distance = (apart.mT @ mean.inverse() @ apart)[..., 0, 0] / 8
    distance += (mean.det() / (own.det() * own.det()[:, None]).sqrt()).log() / 2
    return 1 - (1 - (-distance).exp()).clamp(0).sqrt()


@each_path
@pytest.mark.parametrize("threshold", [0.1, 0.7])
def test_a_gaussian_box_falls_to_any_better_one(device, path, threshold):
    rng = np.random.default_rng(0)
    boxes = torch.from_numpy(rng.uniform([0, 0, 20, 20, -2], [400, 400, 60, 40, 2], (1200, 5)))
    beaten = (gaussian_overlaps(boxes).triu(1) > threshold).any(0)
    settings = {"box_format": "gaussian", "iou_threshold": threshold, "max_detections": 1200}
    found = kept_indices(boxes.tolist(), np.linspace(1, 0.1, 1200).tolist(), settings, device, path)
    assert found == (~beaten).nonzero()[:, 0].tolist()


def test_the_workspace_grows_no_faster_than_the_candidates():
    operator, sizes = Operator(NAME, {}), []
    for boxes in (8400, 84000):
        inputs = [torch.empty(1, boxes, width, device="meta") for width in (80, 4)]
        outputs = list(map(view, empty_outputs(operator, inputs)))
        sizes.append(operator.workspace_size(list(map(view, inputs)), outputs, "cuda"))
    assert sizes[1] <= 10 * sizes[0] <= 10 * 9 * 8400 * 80


@pytest.mark.parametrize(
    ("boxes", "scores", "settings", "message"),
    [
        ((1, 5, 4), (5, 3), {}, "'scores' must be"),
        ((1, 6, 4), (1, 5, 3), {}, "'boxes' must be"),
        ((2, 5, 4), (3, 5, 3), {}, "'boxes' must be"),
        ((1, 5, 2, 4), (1, 5, 3), {}, "'boxes' must be"),
        ((1, 5, 4), (1, 5, 3), {"box_format": "rotated"}, r"\[N, B, 5\]"),
        ((1, 5, 4), (1, 5, 3), {"iou_threshold": math.nan}, "NaN"),
    ],
)
def test_bad_input(boxes, scores, settings, message):
    with pytest.raises(InputError, match=message):
        ops.nms(np.zeros(boxes, np.float32), np.zeros(scores, np.float32), **settings)
