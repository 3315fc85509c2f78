"""Layer norms over an image's channels, and global means, in their spellings, and near misses."""

import pytest
from onnx.helper import make_node

import onnx_patch
from tests.patterns.checks import assert_same, export, patched, plugins, refusal
from tests.patterns.test_depthwise_conv import FEEDS, OTHER_SIZE, randomised
from tests.support.onnx_models import make_model, noise, op_types, run_onnxruntime

torch = pytest.importorskip("torch")
nn = torch.nn

NORM, MEAN = "GraftGroupNorm", "GraftGlobalMean"


def over_tokens(x):
    tokens = nn.functional.layer_norm(x.flatten(2).transpose(1, 2), [8])
    return tokens.transpose(1, 2).reshape(x.shape)


@pytest.mark.parametrize("dynamo", [False, True])
@pytest.mark.parametrize("dynamic", [None, {0: "n", 2: "h", 3: "w"}])
def test_the_libraries_channel_norms(dynamo, dynamic):
    from spandrel.architectures.NAFNet.__arch.arch_util import LayerNorm2d
    from timm.layers import norm
    from torchvision.models import convnext
    from transformers.models.sam.modeling_sam import SamLayerNorm

    layers = [
        LayerNorm2d(8),
        norm.LayerNorm2d(8),
        norm.LayerNormExp2d(8),
        convnext.LayerNorm2d(8),
        SamLayerNorm(8, data_format="channels_first"),
    ]
    block = randomised(nn.Sequential(*(nn.Sequential(layer, nn.Tanh()) for layer in layers)))
    model = export(block, FEEDS, dynamo=dynamo, dynamic=dynamic)
    result = patched(model, [FEEDS, OTHER_SIZE] if dynamic else FEEDS, plugins="all")
    assert op_types(result.model) == [NORM, "Tanh"] * len(layers)
    lowered = onnx_patch.lower(result.model)
    assert_same(run_onnxruntime(lowered, FEEDS), run_onnxruntime(model, FEEDS))


def by_hand(x, mean_axis=1, variance_axis=1, power=2, root=0.5):
    centred = x - x.mean(mean_axis, keepdim=True)
    return centred / (centred.pow(power).mean(variance_axis, keepdim=True) + 1e-3).pow(root)


def of_squares(x, count=8):
    mean = x.sum(1, keepdim=True) / count
    return (x - mean) * ((x * x).mean(1, keepdim=True) - mean * mean + 1).rsqrt()


BY_CHANNEL, BY_COLUMN = torch.from_numpy(noise(8, 1, 1)), torch.from_numpy(noise(11))
SPELLINGS = {
    "by hand": (by_hand, [NORM]),
    "of squares": (of_squares, [NORM]),
    "over tokens": (over_tokens, [NORM]),
    "with a scale and a residual": (lambda x: x + by_hand(x) * BY_CHANNEL, [NORM]),
    "with a scale for each column": (lambda x: by_hand(x) * BY_COLUMN, [NORM, "Mul"]),
}
NEAR_MISSES = {
    "the mean of rows": lambda x: by_hand(x, mean_axis=2),
    "the variance of rows": lambda x: by_hand(x, variance_axis=2),
    "both of rows": lambda x: by_hand(x, 3, 3),
    "a fourth power": lambda x: by_hand(x, power=4),
    "another root": lambda x: by_hand(x, root=0.25),
    "another count": lambda x: of_squares(x, 9),
    "unbiased": lambda x: (x - x.mean(1, True)) / (x.var(1, keepdim=True) + 1e-3).sqrt(),
    "epsilon outside": lambda x: (x - x.mean(1, True)) / (x.std(1, False, True) + 1e-3),
    "not centred": lambda x: x / (x.pow(2).mean(1, True) + 1e-3).sqrt(),
    "put back transposed": lambda x: nn.functional.layer_norm(x.movedim(1, 3), [8]).transpose(1, 3),
    "two axes": lambda x: nn.functional.layer_norm(x.movedim(1, 3), [11, 8]).movedim(3, 1),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_other_spellings(name):
    function, left = SPELLINGS[name]
    assert op_types(patched(export(function, FEEDS), FEEDS, plugins="all").model) == left


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_near_misses_stay(name):
    assert not plugins(patched(export(NEAR_MISSES[name], FEEDS), FEEDS, plugins="all"))


def test_auto_takes_a_large_channel_norm_beside_a_convolution():
    def result(side, convolve):
        convolution = nn.Conv2d(8, 8, 1).requires_grad_(False) if convolve else nn.Identity()
        feeds = {"x": noise(1, 8, side, side)}
        return onnx_patch.patch(export(lambda x: convolution(by_hand(x)), feeds))

    assert plugins(result(200, True)) == {NORM: 1}
    assert "too few" in refusal(result(20, True), "channel_norm")
    assert "not beside a convolution" in refusal(result(200, False), "channel_norm")


@pytest.mark.parametrize(
    ("axes", "keepdims", "left"),
    [
        ([2, 3], 1, [MEAN]),
        ([-1, -2], 0, [MEAN, "Flatten"]),
        ([1, 2, 3], 1, ["ReduceMean"]),
        ([0, 2, 3], 0, ["ReduceMean"]),
        ([3], 1, ["ReduceMean"]),
    ],
)
@pytest.mark.parametrize("opset", [17, 18])
def test_only_a_mean_over_all_pixels_is_global(axes, keepdims, left, opset):
    inputs, attributes = (["x"], {"axes": axes}) if opset < 18 else (["x", "axes"], {})
    node = make_node("ReduceMean", inputs, ["y"], keepdims=keepdims, **attributes)
    model = make_model([node], {"x": ("n", 8, "h", "w")}, constants={"axes": axes}, opset=opset)
    assert op_types(patched(model, [FEEDS, OTHER_SIZE], plugins="all").model) == left


def test_auto_takes_only_the_mean_of_a_large_map():
    def result(*shape):
        node = make_node("GlobalAveragePool", ["x"], ["y"])
        return onnx_patch.patch(make_model([node], {"x": shape}))

    assert plugins(result(1, 32, 512, 512)) == {MEAN: 1}
    assert "too small" in refusal(result(32, 2048, 7, 7), "global_mean")
    assert "unknown" in refusal(result(1, 32, "h", "w"), "global_mean")
