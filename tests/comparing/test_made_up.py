"""What a check runs on when it is given no inputs, and its limits."""

import weakref

import numpy as np
import pytest
from onnx.helper import make_node

import trtgraft
from tests.support.onnx_models import make_model, noise
from trtgraft.building.options import BuildOptions
from trtgraft.comparing import comparison
from trtgraft.inputs import resolve_inputs, sizes


def made_up(inputs, **options):
    arrays = {name: np.zeros(shape, dtype) for name, (shape, dtype) in inputs.items()}
    model = make_model([make_node("Identity", [next(iter(inputs))], ["y"])], arrays)
    return resolve_inputs(model, BuildOptions(**options)).usual


def correlation(a, b):
    return np.corrcoef(a.ravel(), b.ravel())[0, 1]


@pytest.mark.parametrize("shape", [(2, 3, 96, 128), (1, 96, 128, 3), (1, 1, 96, 128), (3, 96, 128)])
def test_a_picture_has_regions_edges_and_grain(shape):
    x = made_up({"x": (shape, np.float32)})["x"]
    x = np.moveaxis(x, -1, 1) if shape[-1] == 3 else x
    assert x.min() >= 0 and x.max() <= 1 and x.std() > 0.15
    assert 0.6 < correlation(x[..., 1:], x[..., :-1]) < 0.97


def test_mean_and_std_apply_to_it():
    picture = {"x": ((1, 3, 32, 32), np.float32)}
    plain, scaled = made_up(picture)["x"], made_up(picture, mean=127.5, std=2)["x"]
    np.testing.assert_allclose(scaled, (plain * 255 - 127.5) / 2, atol=1e-4)


def test_a_second_picture_is_the_same_scene_moved():
    feeds = made_up(dict.fromkeys(("left", "right"), ((1, 3, 96, 128), np.float32)))
    left, right = feeds.values()
    assert correlation(left[..., 3:], right[..., :-3]) > 0.9 > correlation(left, right)


def test_masks_are_ones_and_features_stay_noise():
    feeds = made_up(
        {
            "x": ((1, 3, 32, 40), np.float32),
            "valid": ((1, 32, 40), np.int64),
            "attention_mask": ((1, 77), np.int64),
            "features": ((1, 64, 32, 40), np.float32),
            "points": ((1, 500, 3), np.float32),
        }
    )
    assert feeds["valid"].all() and feeds["attention_mask"].all()
    assert feeds["features"].min() < -2 and feeds["points"].min() < -2


def u_net(levels=2):
    """It takes only multiples of 2**levels."""
    nodes, x = [], "x"
    for level in range(levels):
        nodes.append(
            make_node("MaxPool", [x], [x := f"down{level}"], kernel_shape=[2, 2], strides=[2, 2])
        )
    nodes.append(make_node("Resize", [x, "", "scales"], ["up"]))
    nodes.append(make_node("Concat", ["x", "up"], ["y"], "join", axis=1))
    scales = {"scales": np.float32([1, 1, 2**levels, 2**levels])}
    return make_model(nodes, {"x": ("n", 3, "h", "w")}, constants=scales)


def sized(low, usual, high):
    sides = zip(("min_shapes", "opt_shapes", "max_shapes"), (low, usual, high), strict=True)
    return {name: {"x": (1, 3, *size)} for name, size in sides}


@pytest.mark.parametrize(
    ("levels", "low", "high", "flag"),
    [(2, (32, 32), (54, 96), "--max-shapes"), (5, (32, 48), (96, 96), "--min-shapes")],
)
def test_a_profile_that_the_model_cannot_take_is_refused(levels, low, high, flag):
    options = BuildOptions(check="off", **sized(low, (32, 64), high))
    with pytest.raises(
        trtgraft.InputError, match=rf"{flag} x:.*'join'.*multiples of {2**levels}\."
    ):
        resolve_inputs(u_net(levels), options)


def test_a_largest_shape_beyond_the_limits_is_replaced_and_that_is_said(monkeypatch):
    monkeypatch.setattr(sizes, "_MOST_BYTES", 64 << 20)
    result = trtgraft.compare(u_net(), device="cpu", **sized((8, 8), (32, 32), (16000, 16000)))
    (height, width) = result.cases[-1].shapes["x"][2:]
    assert result.passed and 32 < height == width < 1000 and height % 4 == 0
    assert any(f"x:1x3x{height}x{width} stands in" in note for note in result.notes)


def test_work_counts_as_well_as_memory():
    weight = {"w": noise(256, 3, 63, 63)}
    model = make_model(
        [
            make_node("Conv", ["x", "w"], ["big"], pads=[31] * 4),
            make_node("ReduceMax", ["big"], ["y"]),
        ],
        {"x": (1, 3, "h", "w")},
        constants=weight,
    )
    low, high = {"x": (1, 3, 64, 64)}, {"x": (1, 3, 1280, 1280)}
    assert sizes.within_limits(model, low, high) == {"x": (1, 3, 960, 960)}
    assert sizes.within_limits(model, high, high) is None


def test_sets_are_judged_one_at_a_time(monkeypatch):
    """Judging the labels takes the enlarged scores, which are 16 MB for each set."""
    monkeypatch.setattr(comparison, "_KEPT_BYTES", 1)
    nodes = [
        make_node("Resize", ["x", "", "scales"], ["big"], mode="linear"),
        make_node("ArgMax", ["big"], ["y"], axis=1),
    ]
    model = make_model(
        nodes, {"x": (1, 64, 32, 32)}, {"y": np.int64}, {"scales": np.float32([1, 1, 8, 8])}
    )
    alive, most = weakref.WeakValueDictionary(), []
    expect = comparison.Reference.expect

    def counted(*arguments):
        alive[len(most)] = made = expect(*arguments)
        most.append(len(alive))
        return made

    monkeypatch.setattr(comparison.Reference, "expect", counted)
    sets = [{"x": noise(1, 64, 32, 32, seed=seed)} for seed in range(8)]
    assert trtgraft.compare(model, device="cpu", inputs=sets).passed
    assert (len(most), max(most)) == (8, 2)
