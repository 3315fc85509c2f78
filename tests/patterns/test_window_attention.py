import functools

import numpy as np
import pytest

import onnx_patch
from onnx_patch import pipeline
from onnx_patch.target import Options, Target
from tests.patterns.checks import assert_same, export, patched, plugins, refusal
from tests.support.onnx_models import attributes_of, noise, op_types, run_onnxruntime

torch = pytest.importorskip("torch")
swin = pytest.importorskip("torchvision.models.swin_transformer")
normalize = torch.nn.functional.normalize

EXPORTERS = pytest.mark.parametrize("dynamo", [False, True], ids=["torchscript", "dynamo"])


def randomised(module):
    torch.manual_seed(0)
    for parameter in module.parameters():
        torch.nn.init.normal_(parameter, std=0.2)
    return module


def assert_replaced(model, feeds, count=1, **options):
    """`feeds` is one set of inputs, or a list of them."""
    result = patched(model, feeds, **options)
    assert plugins(result)["GraftWindowAttention"] == count
    assert not {"Softmax", "Pad", "ScatterND"} & set(op_types(result.model))
    lowered = onnx_patch.lower(result.model)
    for case in feeds if isinstance(feeds, list) else [feeds]:
        assert_same(run_onnxruntime(lowered, case), run_onnxruntime(model, case))
    return result


def assert_kept(model, reason, **options):
    result = onnx_patch.patch(model, **options)
    assert not plugins(result)["GraftWindowAttention"]
    assert reason in refusal(result, "window_attention")


def weight_shapes(result):
    return {tuple(weight.dims) for weight in result.model.graph.initializer}


def maps(channels, *shapes):
    return [{"x": noise(*shape, channels)} for shape in shapes]


def varying(dynamo, *axes):
    return {axis: torch.export.Dim.DYNAMIC if dynamo else f"axis{axis}" for axis in axes}


class Tokens(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = randomised(model)

    def forward(self, image):
        return self.model(image).last_hidden_state


@pytest.mark.parametrize(
    ("shape", "window", "shift", "dynamo"),
    [
        ((1, 14, 14), [7, 7], [0, 0], False),
        ((2, 9, 16), [7, 7], [3, 3], False),
        ((2, 9, 16), [7, 7], [0, 0], True),
        ((1, 10, 7), [4, 3], [1, 2], False),
        ((1, 5, 20), [7, 7], [3, 3], False),
        ((2, 7, 7), [7, 7], [3, 3], False),
        ((1, 17, 20), [16, 16], [8, 8], False),
    ],
)
def test_torchvision(shape, window, shift, dynamo):
    layer = randomised(swin.ShiftedWindowAttention(64, window, shift, num_heads=2))
    feeds = {"x": noise(*shape, 64)}
    assert_replaced(export(layer, feeds, dynamo=dynamo), feeds)


@pytest.mark.parametrize(("version", "dynamo"), [(1, False), (2, False), (2, True)])
def test_torchvision_at_other_sizes(version, dynamo):
    kind = (swin.ShiftedWindowAttention, swin.ShiftedWindowAttentionV2)[version - 1]
    layer = randomised(kind(20, [4, 3], [2, 1], num_heads=2))
    feeds = maps(20, (2, 9, 16), (1, 1, 1), (3, 4, 31), (1, 45, 6))
    model = export(layer, feeds[0], dynamo=dynamo, dynamic=varying(dynamo, 0, 1, 2))
    # One table serves every window, and heads of 10 channels have grown to 16.
    assert {(1, 2, 12, 16), (20, 96)} <= weight_shapes(assert_replaced(model, feeds))


@pytest.mark.parametrize(("version", "dynamo"), [(1, False), (2, False), (1, True)])
def test_timm_at_other_sizes(version, dynamo):
    """timm rolls before it pads, and the exporters disagree on a map smaller than the roll."""
    models = pytest.importorskip("timm.models")
    kinds = (
        models.swin_transformer.SwinTransformerBlock,
        models.swin_transformer_v2.SwinTransformerV2Block,
    )
    options = {"window_size": 7, "shift_size": 3, "dynamic_mask": True, "always_partition": True}
    block = randomised(kinds[version - 1](16, (16, 23), 2, **options))
    feeds = maps(16, (2, 16, 23), (1, 2, 5), (3, 7, 40), (1, 37, 14))
    assert_replaced(export(block, feeds[0], dynamo=dynamo, dynamic=varying(dynamo, 0, 1, 2)), feeds)


@EXPORTERS
def test_a_mask_for_one_size_serves_any_batch_but_no_other_size(dynamo):
    models = pytest.importorskip("timm.models")
    block = randomised(models.swin_transformer.SwinTransformerBlock(16, (14, 21), 2, shift_size=3))
    feeds = maps(16, (2, 14, 21), (1, 14, 21), (5, 14, 21))
    assert_replaced(export(block, feeds[0], dynamo=dynamo, dynamic=varying(dynamo, 0)), feeds)
    if not dynamo:
        assert_kept(export(block, feeds[0], dynamic=varying(dynamo, 0, 1, 2)), "not follow")


@pytest.mark.parametrize(
    ("implementation", "dynamo", "dynamic"),
    [
        ("eager", False, False),
        ("sdpa", False, True),
        ("eager", True, True),
        ("sdpa", True, False),
    ],
)
def test_transformers(implementation, dynamo, dynamic):
    transformers = pytest.importorskip("transformers")
    config = transformers.SwinConfig(
        embed_dim=32, depths=[2], num_heads=[1], attn_implementation=implementation
    )
    module = Tokens(transformers.SwinModel(config, add_pooling_layer=False))
    shapes = [(2, 3, 40, 64), (1, 3, 148, 36), (3, 3, 56, 84)][: 3 if dynamic else 1]
    feeds = [{"image": noise(*shape)} for shape in shapes]
    axes = varying(dynamo, 0, 2, 3) if dynamic else None
    assert_replaced(export(module, feeds[0], dynamo=dynamo, dynamic=axes), feeds, count=2)


def test_a_model_in_half_precision_that_widens_its_softmax():
    transformers = pytest.importorskip("transformers")
    config = transformers.SwinConfig(
        embed_dim=16, depths=[2], num_heads=[1], attn_implementation="eager"
    )
    module = Tokens(transformers.SwinModel(config, add_pooling_layer=False)).half()
    feeds = {"image": noise(1, 3, 40, 64).astype(np.float16)}
    result = patched(export(module, feeds), feeds, tolerance=5e-3)
    assert plugins(result)["GraftWindowAttention"] == 2
    assert (1, 1, 49, 56) in weight_shapes(result) and (4, 1, 49, 56) not in weight_shapes(result)


def test_swin2sr_which_takes_only_whole_windows():
    transformers = pytest.importorskip("transformers")
    config = transformers.Swin2SRConfig(embed_dim=60, depths=[2], num_heads=[2])
    feeds = [{"image": noise(*shape)} for shape in [(1, 3, 16, 24), (2, 3, 40, 8)]]
    model = export(Tokens(transformers.Swin2SRModel(config)), feeds[0], dynamic=varying(0, 0, 2, 3))
    result = patched(model, feeds)
    assert plugins(result)["GraftWindowAttention"] == 2
    assert {(1, 2, 64, 64), (60, 192), (64, 60)} <= weight_shapes(result)


def attention(depth=32, roll=(1, 1), unroll=None, mask=None, fill=0.0, reread=False, unit=None):
    """Attention in 3x3 windows of a 5x8 map, with knobs that each spoil it."""
    qkv, projection = (torch.from_numpy(noise(depth, n * depth)) / 5 for n in (3, 1))

    def forward(x):
        padded = torch.nn.functional.pad(x, [0, 0, 0, 1, 0, 1], value=fill)
        cut = padded.roll((-roll[0], -roll[1]), (1, 2)).view(2, 3, 3, 3, depth).transpose(1, 2)
        query, key, value = (cut.reshape(6, 1, 9, depth) @ qkv).chunk(3, dim=-1)
        query, key = unit(query, key) if unit else (query, key)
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
        ({"depth": 136}, "128 channels"),
        ({"roll": (-1, 1)}, "as in Swin"),
        ({"roll": (4, 1)}, "as in Swin"),
        ({"unroll": (1, 2)}, "do not return"),
        ({"mask": noise(6, 1, 9, 9)}, "mask differs"),
        ({"unit": lambda q, k: (normalize(q, dim=3), k)}, "not normalised alike"),
        ({"unit": lambda q, k: (normalize(q, dim=3), normalize(k, dim=3, eps=9))}, "alike"),
        ({"unit": lambda q, k: (normalize(q, dim=2), normalize(k, dim=2))}, "linear layers"),
        ({"unit": lambda q, k: (normalize(q, 1, 3), normalize(k, 1, 3))}, "linear layers"),
    ],
)
def test_near_miss_is_kept(fault, reason):
    assert_kept(attention(**fault)[0], reason)


def test_padding_that_is_not_zero_stays_outside():
    assert "Pad" in op_types(patched(*attention(fill=1.0)).model)


def test_a_mask_of_minus_infinity():
    mask = np.where(np.eye(9) + noise(9, 9).round() % 2, 0, -np.inf).astype(np.float32)
    assert_replaced(*attention(mask=mask))


def test_a_floor_that_matters():
    assert_replaced(*attention(unit=lambda *both: [normalize(x, dim=3, eps=6) for x in both]))


def test_a_mask_of_another_kind_on_the_edges():
    mask = noise(4, 1, 9, 9)[[0, 0, 1, 2, 2, 3]]
    assert (4, 1, 9, 16) in weight_shapes(assert_replaced(*attention(mask=mask)))


def test_shifted_windows_of_over_256_tokens():
    layer = randomised(swin.ShiftedWindowAttention(8, [18, 18], [9, 9], num_heads=1))
    feeds = {"x": noise(1, 20, 36, 8)}
    assert_replaced(export(layer, feeds), feeds, plugins="all")


def test_a_static_map_of_any_size():
    """It has 2^29 scores. Only the file says so: the export is of a small map."""
    layer = swin.ShiftedWindowAttention(64, [8, 8], [4, 4], num_heads=8)
    model = export(layer, {"x": noise(1, 16, 24, 64)}, dynamic=varying(False, 1, 2))
    for dim in model.graph.input[0].type.tensor_type.shape.dim[1:3]:
        dim.dim_value = 1024
    assert attributes_of(onnx_patch.patch(model).model, "GraftWindowAttention")["mask"] == -100


def test_a_mask_that_does_not_broadcast_is_declined():
    layer = swin.ShiftedWindowAttention(8, [4, 4], [2, 2], num_heads=2)
    model = export(layer, {"x": noise(2, 9, 16, 8)}, dynamic=varying(False, 0, 1, 2))
    writers = {node.output[0]: node for node in model.graph.node}
    add = writers[
        writers[next(n for n in writers.values() if n.op_type == "Softmax").input[0]].input[0]
    ]
    # The mask's axis of windows now meets the heads.
    inner = writers[writers[add.input[1]].input[0]]
    inner.input[1] = writers[add.input[1]].input[1]
    model.graph.node.remove(inner)
    model.graph.node.insert(list(model.graph.node).index(writers[add.input[1]]), inner)
    assert_kept(model, "contradict")


def matched(model, capability=None, **options):
    target = Target(Options(**options), capability=capability)
    return pipeline.run(model, target, until=pipeline.Stage.MATCH)


def test_a_plugin_is_chosen_only_where_its_kernel_is_fast():
    (narrow, _), (wide, _) = attention(), attention(depth=72)
    assert plugins(matched(narrow, (8, 6))) and plugins(matched(wide, precision="fp16"))
    assert "Ampere" in refusal(matched(narrow, (7, 5), precision="fp16"), "window_attention")
    assert "only in fp16" in refusal(matched(wide), "window_attention")
    assert plugins(matched(wide, (7, 5), plugins="all"))["GraftWindowAttention"]
    (softmax,) = (node.name for node in wide.graph.node if node.op_type == "Softmax")
    pinned = matched(wide, precision="fp16", fp32=[softmax])
    assert "only in fp16" in refusal(pinned, "window_attention")
    assert plugins(matched(narrow, precision="fp16", fp32=["*"]))


def test_ordinary_attention_is_no_candidate():
    layer = torch.nn.TransformerEncoderLayer(16, 2, 16, batch_first=True)
    result = onnx_patch.patch(export(layer, {"x": noise(2, 9, 16)}))
    assert "window_attention" not in {entry.rule for entry in result.report.entries}


def attention_of_any_size(rolled=None, seam=None, cropped=None, scale=None, around=None):
    """Attention in 3x3 windows. Each knob, a function of the height, spoils it at some sizes."""
    qkv, projection = (torch.from_numpy(noise(8, n * 8)) / 3 for n in (3, 1))

    def cut(x):
        n, h, w, c = x.shape
        return x.view(n, h // 3, 3, w // 3, 3, c).transpose(2, 3).reshape(-1, 9, c)

    def forward(x, shape=None):
        batch, height, width, _ = shape or x.shape
        x = torch.nn.functional.pad(x, [0, 0, 0, (3 - width % 3) % 3, 0, (3 - height % 3) % 3])
        _, tall, wide, _ = x.shape
        up = rolled(height) if rolled else 1
        x = torch.cat([x[:, up:], x[:, :up]], 1)
        rows = seam(torch.arange(tall), tall) if seam else torch.arange(tall) >= tall - 1
        regions = cut(rows.float().view(1, -1, 1, 1).expand(batch, tall, wide, 1))
        mask = (regions != regions.transpose(1, 2)).float().unsqueeze(1) * -100
        query, key, value = (cut(x).unsqueeze(1) @ qkv).split(8, dim=-1)
        scores = query @ key.transpose(2, 3) * (scale(height) if scale else 0.25)
        y = ((scores + mask).softmax(-1) @ value) @ projection
        y = y.view(batch, tall // 3, wide // 3, 3, 3, 8).transpose(2, 3).reshape(x.shape)
        y = torch.cat([y[:, tall - up :], y[:, : tall - up]], 1)
        return y[:, : cropped(height) if cropped else height, :width]

    whole = functools.partial(around, forward) if around else forward
    return export(whole, {"x": noise(2, 8, 10, 8)}, dynamic=varying(False, 0, 1, 2))


def marked(length, part):
    """1 in the last row, and in `part`."""
    rows = torch.zeros(length)
    rows[-1:] = rows[part] = 1
    return rows


def test_a_plain_spelling_of_any_size():
    assert_replaced(attention_of_any_size(), maps(8, (2, 8, 10), (1, 1, 2), (1, 400, 3)))


def test_sizes_that_are_computed_from_the_models_input():
    def two_stages(block, x):
        batch, height, width, channels = x.shape
        x = x + block(x).relu()
        x = torch.nn.functional.pad(x, [0, 0, 0, 0, 0, height % 2])[:, 1::2].relu()
        return block(x, (batch, (height + 1) // 2, width, channels))

    model, feeds = attention_of_any_size(around=two_stages), maps(8, (1, 37, 5), (2, 8, 9))
    assert plugins(patched(model, feeds))["GraftWindowAttention"] == 2


def test_sizes_that_only_look_like_the_maps_are_kept():
    def halved(block, x):
        batch, height, width, channels = x.shape
        return block(x[:, ::2].relu(), (batch, (height + 1) // 2 - height // 300, width, channels))

    assert_kept(attention_of_any_size(around=halved), "does not follow")


def test_a_mask_on_the_padding_is_kept():
    """With one amount of padding it would pass for a table of the last row."""
    heights = []

    def remembering(block, x):
        heights.append(x.shape[1])
        return block(x)

    model = attention_of_any_size(seam=lambda rows, _: rows >= heights[-1], around=remembering)
    assert_kept(model, "amount of padding")


def test_a_profile_that_fixes_the_width():
    profile = {"x": ((1, 2, 7, 8), (2, 8, 7, 8), (4, 64, 7, 8))}
    assert_replaced(attention_of_any_size(), maps(8, (2, 8, 7), (4, 61, 7)), profile=profile)


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ({"rolled": lambda h: 1 + h // 300}, "does not follow"),
        ({"cropped": lambda h: torch.minimum(h, torch.tensor(300))}, "do not return"),
        ({"cropped": lambda h: 300}, "do not return"),
        ({"seam": lambda rows, h: (rows >= h - 1) | (rows >= 300)}, "depend on the size"),
        ({"seam": lambda rows, h: (rows >= h - 1) | (rows == 300)}, "depend on the size"),
        ({"seam": lambda rows, h: (rows >= h - 1) | (rows < h - 300)}, "depend on the size"),
        ({"seam": lambda rows, h: rows // 300 + (rows >= h - 1)}, "depend on the size"),
        ({"seam": lambda rows, h: (rows >= h - 1) | (rows < 1)}, "mask differs"),
        ({"seam": lambda rows, h: marked(h, slice(300, None))}, "count of windows"),
        (
            {"seam": lambda rows, h: torch.cat([rows[: h // 3], rows[h // 3 :]]) >= h - 1},
            "further than a window",
        ),
        ({"scale": lambda h: 0.25 + (h > 300)}, "depend on the size"),
    ],
)
def test_what_differs_only_at_some_sizes_is_kept(fault, reason):
    assert_kept(attention_of_any_size(**fault), reason)
