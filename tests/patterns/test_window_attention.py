import numpy as np
import pytest

import onnx_patch
from tests.patterns.checks import assert_same, export, patched, plugins, refusal
from tests.support.onnx_models import noise, op_types, run_onnxruntime

torch = pytest.importorskip("torch")
swin = pytest.importorskip("torchvision.models.swin_transformer")

EXPORTERS = pytest.mark.parametrize("dynamo", [False, True], ids=["torchscript", "dynamo"])


def randomised(module):
    torch.manual_seed(0)
    for parameter in module.parameters():
        torch.nn.init.normal_(parameter, std=0.2)
    return module


def assert_replaced(model, feeds, count=1):
    result = patched(model, feeds)
    assert plugins(result)["GraftWindowAttention"] == count
    assert not {"Softmax", "Pad"} & set(op_types(result.model))
    lowered = onnx_patch.lower(result.model)
    assert_same(run_onnxruntime(lowered, feeds), run_onnxruntime(model, feeds))


@pytest.mark.parametrize(
    ("shape", "window", "shift", "dynamo"),
    [
        ((1, 14, 14), [7, 7], [0, 0], False),
        ((2, 9, 16), [7, 7], [3, 3], False),
        ((2, 9, 16), [7, 7], [3, 3], True),
        ((1, 10, 7), [4, 3], [1, 2], False),
        ((1, 5, 20), [7, 7], [3, 3], False),
    ],
)
def test_torchvision(shape, window, shift, dynamo):
    layer = randomised(swin.ShiftedWindowAttention(64, window, shift, num_heads=2))
    feeds = {"x": noise(*shape, 64)}
    assert_replaced(export(layer, feeds, dynamo=dynamo), feeds)


@EXPORTERS
@pytest.mark.parametrize("implementation", ["eager", "sdpa"])
def test_transformers(dynamo, implementation):
    transformers = pytest.importorskip("transformers")
    config = transformers.SwinConfig(
        embed_dim=32, depths=[2], num_heads=[1], attn_implementation=implementation
    )

    class Tokens(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = randomised(transformers.SwinModel(config, add_pooling_layer=False))

        def forward(self, image):
            return self.model(image).last_hidden_state

    feeds = {"image": noise(2, 3, 40, 64)}
    assert_replaced(export(Tokens(), feeds, dynamo=dynamo), feeds, count=2)


def attention(depth=32, roll=(1, 1), unroll=None, mask=None, fill=0.0, reread=False):
    """Attention in 3x3 windows of a 5x8 map, with knobs that each spoil it."""
    qkv, projection = (torch.from_numpy(noise(depth, n * depth)) / 5 for n in (3, 1))

    def forward(x):
        padded = torch.nn.functional.pad(x, [0, 0, 0, 1, 0, 1], value=fill)
        cut = padded.roll((-roll[0], -roll[1]), (1, 2)).view(2, 3, 3, 3, depth).transpose(1, 2)
        query, key, value = (cut.reshape(6, 1, 9, depth) @ qkv).chunk(3, dim=-1)
        scores = query @ key.transpose(2, 3) / 4
        weights = (scores if mask is None else scores + torch.from_numpy(mask)).softmax(-1)
        y = ((weights @ value) @ projection).view(2, 3, 3, 3, depth).transpose(1, 2)
        y = y.reshape(1, 6, 9, depth).roll(unroll or roll, (1, 2))[:, :5, :8]
        return (y, weights) if reread else y

    feeds = {"x": noise(1, 5, 8, depth)}
    return export(forward, feeds), feeds


def test_a_plain_spelling():
    assert_replaced(*attention())


def test_weights_that_are_read_elsewhere_are_kept():
    result = patched(*attention(reread=True))
    assert "elsewhere" in refusal(result, "window_attention")


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ({"depth": 16}, "32 channels"),
        ({"roll": (-1, 1)}, "as in Swin"),
        ({"roll": (4, 1)}, "as in Swin"),
        ({"unroll": (1, 2)}, "do not return"),
        ({"mask": noise(6, 1, 9, 9)}, "mask differs"),
    ],
)
def test_near_miss_is_kept(fault, reason):
    result = patched(*attention(**fault))
    assert not plugins(result)
    assert reason in refusal(result, "window_attention")


def test_padding_that_is_not_zero_stays_outside():
    assert "Pad" in op_types(patched(*attention(fill=1.0)).model)


def test_a_mask_of_minus_infinity():
    mask = np.where(np.eye(9) + noise(9, 9).round() % 2, 0, -np.inf).astype(np.float32)
    assert_replaced(*attention(mask=mask))
