"""Attention with relative positions, pooled queries, overlapping keys, grids, or no windows."""

import pytest

import onnx_patch
from tests.patterns.checks import export, plugins, refusal
from tests.patterns.test_window_attention import (
    EXPORTERS,
    Tokens,
    assert_kept,
    assert_replaced,
    maps,
    matched,
    randomised,
    varying,
)
from tests.support.onnx_models import noise, op_types

torch = pytest.importorskip("torch")
functional = torch.nn.functional


def images(*shapes):
    return [{"image": noise(*shape)} for shape in shapes]


@pytest.mark.parametrize(("implementation", "dynamo"), [("eager", False), ("sdpa", True)])
def test_sam_at_any_batch(implementation, dynamo):
    transformers = pytest.importorskip("transformers")
    config = transformers.SamVisionConfig(
        hidden_size=24,
        num_attention_heads=2,
        num_hidden_layers=2,
        global_attn_indexes=[1],
        image_size=28,
        patch_size=4,
        window_size=3,
        mlp_dim=8,
        attn_implementation=implementation,
    )
    feeds = images((2, 3, 28, 28), (3, 3, 28, 28))
    module = Tokens(transformers.SamVisionModel(config))
    model = export(module, feeds[0], dynamo=dynamo, dynamic=varying(dynamo, 0))
    assert_replaced(model, feeds, count=2, plugins="all")
    assert plugins(matched(model, precision="bf16"))["GraftWindowAttention"] == 2


def test_sams_windows_at_other_sizes():
    block = pytest.importorskip("timm.models.vision_transformer_sam").Block
    module = randomised(block(16, 2, use_rel_pos=True, window_size=4, input_size=(6, 9)))
    feeds = maps(16, (2, 6, 9), (1, 3, 21), (3, 16, 4))
    assert_replaced(export(module, feeds[0], dynamic=varying(False, 0, 1, 2)), feeds, plugins="all")


@EXPORTERS
def test_vitdet_which_stretches_its_tables_to_the_map(dynamo):
    transformers = pytest.importorskip("transformers")
    config = transformers.VitDetConfig(
        hidden_size=16,
        num_attention_heads=2,
        num_hidden_layers=2,
        window_block_indices=[0],
        image_size=24,
        pretrain_image_size=24,
        patch_size=4,
        window_size=4,
        use_relative_position_embeddings=True,
    )
    (feeds,) = images((1, 3, 20, 36))
    model = export(Tokens(transformers.VitDetModel(config)), feeds, dynamo=dynamo)
    assert_replaced(model, feeds, count=2, plugins="all")


@EXPORTERS
def test_sam2_which_pools_its_queries(dynamo):
    block = pytest.importorskip("timm.models.hieradet_sam2").MultiScaleBlock
    layers = (
        block(72, 72, 1, window_size=4),
        block(72, 48, 2, q_stride=(2, 2), window_size=4),
        block(48, 48, 2),
    )
    feeds = maps(72, (2, 10, 12), (1, 10, 12))
    module = randomised(torch.nn.Sequential(*layers))
    model = export(module, feeds[0], dynamo=dynamo, dynamic=varying(dynamo, 0))
    assert_replaced(model, feeds, count=3, plugins="all")


def test_sam2_of_transformers_whose_sizes_come_through_an_if():
    transformers = pytest.importorskip("transformers")
    config = transformers.Sam2HieraDetConfig(
        hidden_size=8,
        embed_dim_per_stage=[8, 16],
        num_attention_heads_per_stage=[1, 2],
        blocks_per_stage=[1, 2],
        window_size_per_stage=[4, 4],
        global_attention_blocks=[2],
        num_query_pool_stages=1,
    )
    (feeds,) = images((1, 3, 32, 48))
    model = export(Tokens(transformers.Sam2HieraDetModel(config)), feeds)
    result = assert_replaced(model, feeds, count=3, plugins="all")
    assert not {"If", "Shape"} & set(op_types(result.model))


def test_plain_attention_over_a_map_is_left_to_tensorrts_own_kernel():
    block = pytest.importorskip("timm.models.hieradet_sam2").MultiScaleBlock
    usual, odd = (export(block(n, n, 1), {"x": noise(1, 4, 6, n)}) for n in (64, 96))
    assert "has a kernel" in refusal(matched(usual, precision="fp16"), "window_attention")
    assert plugins(matched(odd, precision="fp16"))["GraftWindowAttention"] == 1


def test_maxvits_grid():
    maxvit = pytest.importorskip("timm.models.maxxvit")
    config = maxvit.MaxxVitTransformerCfg(dim_head=8, window_size=(4, 3), grid_size=(4, 3))
    module = randomised(maxvit.PartitionAttentionCl(16, "grid", config))
    feeds = maps(16, (2, 8, 15), (3, 8, 15))
    assert_replaced(export(module, feeds[0], dynamic=varying(False, 0)), feeds, plugins="all")
    assert_kept(export(module, feeds[0], dynamic=varying(False, 0, 1, 2)), "varies", plugins="all")


@EXPORTERS
def test_hat(dynamo):
    hat = pytest.importorskip("spandrel.architectures.HAT")
    sizes = {"embed_dim": 20, "depths": [1], "num_heads": [2], "window_size": 4}
    module = hat.HAT(**sizes, compress_ratio=2, squeeze_factor=2, upsampler="pixelshuffle")
    (feeds,) = images((2, 3, 8, 12))
    assert_replaced(export(randomised(module), feeds, dynamo=dynamo), feeds, 2, plugins="all")


def attention(reach=(0, 0, 0, 0), border="constant", pool=None, relative=None):
    """Attention in 4x4 windows of an 8x12 map, which is cut after the linear layer."""
    qkv, projection = (torch.from_numpy(noise(8, n * 8)) / 3 for n in (3, 1))

    def cut(x, tall=4, wide=4):
        return (
            functional.unfold(x, (tall, wide), stride=4).transpose(1, 2).reshape(6, 8, tall, wide)
        )

    def forward(x):
        query, *others = (x @ qkv).permute(0, 3, 1, 2).chunk(3, dim=1)
        sides = 4 + sum(reach[2:]), 4 + sum(reach[:2])
        key, value = (cut(functional.pad(each, reach, border), *sides) for each in others)
        query = pool(cut(query)) if pool else cut(query)
        scores = query.flatten(2).transpose(1, 2) @ key.flatten(2) / 3
        if relative:
            terms = relative(*(each.permute(0, 2, 3, 1) for each in (query, key)))
            scores = (scores.view(6, 4, 4, 4, 4) + terms).view(6, 16, 16)
        y = scores.softmax(-1) @ value.flatten(2).transpose(1, 2) @ projection
        return y.view(2, 3, *query.shape[2:], 8).transpose(1, 2).reshape(1, -1, 8)

    feeds = {"x": noise(1, 8, 12, 8)}
    return export(forward, feeds), feeds


def along_axes(down, across, index=lambda i, k: i - k + 3, axes=(4, 3)):
    i = torch.arange(4)
    tables = [torch.from_numpy(noise(16, 8, seed=seed))[index(i[:, None], i)] for seed in (1, 2)]
    rows = torch.einsum("nijc,ikc->nijk", down, tables[0]).unsqueeze(axes[0])
    return rows + torch.einsum("nijc,jkc->nijk", across, tables[1]).unsqueeze(axes[1])


def halved(x):
    return functional.max_pool2d(x, 2)


@pytest.mark.parametrize(
    "kind",
    [
        {"reach": (1, 1, 2, 2)},
        {"pool": lambda q: functional.max_pool2d(q, (4, 2))},
        {"relative": lambda q, k: along_axes(q, q * 2) / 5},
    ],
    ids=lambda kind: next(iter(kind)),
)
def test_a_plain_spelling(kind):
    assert_replaced(*attention(**kind), plugins="all")


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ({"reach": (2, 0, 1, 1)}, "as in Swin"),
        ({"reach": (1, 1, 1, 1), "border": "reflect"}, "linear layers"),
        ({"pool": lambda q: functional.avg_pool2d(q, 2)}, "linear layers"),
        ({"pool": lambda q: functional.max_pool2d(q, 3, 2, 1)}, "linear layers"),
        ({"pool": lambda q: halved(q * -2)}, "linear layers"),
        ({"pool": lambda q: halved(halved(q))}, "linear layers"),
        ({"pool": lambda q: halved(q.roll(1, 2))}, "as in Swin"),
        ({"pool": halved, "reach": (1, 1, 1, 1)}, "as in Swin"),
        ({"relative": lambda q, k: along_axes(q, k)}, "by its queries"),
        ({"relative": lambda q, k: along_axes(q, q.transpose(1, 2))}, "by its queries"),
        ({"relative": lambda q, k: along_axes(q, q, lambda i, k: 4 * i + k)}, "distance"),
        ({"relative": lambda q, k: along_axes(q, q, axes=(3, 4))}, "not a product"),
        ({"relative": lambda q, k: along_axes(q, q) + along_axes(q, q * 2)}, "not a product"),
    ],
)
def test_near_miss_is_kept(fault, reason):
    assert_kept(attention(**fault)[0], reason, plugins="all")


def test_attention_along_one_axis_is_no_candidate():
    qkv = torch.from_numpy(noise(8, 24))
    model = export(
        lambda x: functional.scaled_dot_product_attention(*(x @ qkv).chunk(3, dim=-1)),
        {"x": noise(1, 4, 6, 8)},
    )
    assert "window_attention" not in {
        entry.rule for entry in onnx_patch.patch(model).report.entries
    }
