import onnx
import pytest

import onnx_patch
from tests.support.onnx_models import make_model, run_onnxruntime

torch = pytest.importorskip("torch")
swin = pytest.importorskip("torchvision.models.swin_transformer")

from benchmarks.operators.window_attention import by_unfolding  # noqa: E402
from tests.support.operators import (  # noqa: E402
    DEVICES,
    TUNED_TYPES,
    assert_close,
    lay_out,
    run,
)
from trtgraft.errors import InputError  # noqa: E402

NAME = "GraftWindowAttention"
# Batch, height and width; window; shift; heads.
SHAPES = [
    ((1, 7, 7), (7, 7), (0, 0), 1),
    ((2, 16, 23), (7, 7), (3, 3), 3),
    ((1, 16, 16), (8, 8), (4, 4), 2),
    ((3, 5, 4), (2, 3), (1, 0), 2),
    ((1, 3, 2), (1, 1), (0, 0), 1),
    ((1, 10, 19), (9, 9), (0, 0), 1),
    ((1, 25, 13), (12, 12), (6, 6), 2),
    ((1, 17, 33), (16, 16), (8, 8), 2),
    ((1, 20, 14), (13, 13), (6, 6), 1),
]
# Mask tables and rows of any length; the kernel's own mask and rows of whole packs; and cosines.
FORMS = ["tables", "mask", "cosine"]
# Batch, height and width; channels of each of two heads; the kind of bias; attributes.
UNSHIFTED = [
    ((2, 9, 11), 96, "none", {"window": (4, 4)}),
    ((1, 20, 31), 128, "none", {"window": (20, 31)}),
    ((1, 3, 2), 8, "none", {"window": (1, 2)}),
    ((1, 15, 9), 72, "table", {"window": (7, 7)}),
    ((1, 19, 30), 32, "table", {"window": (18, 17)}),
    ((2, 16, 30), 64, "relative", {"window": (14, 14)}),
    ((1, 5, 70), 80, "relative", {"window": (5, 70)}),
    ((1, 33, 8), 16, "relative", {"window": (33, 3)}),
    ((1, 9, 16), 104, "relative", {"window": (3, 8), "grid": 1}),
    ((2, 16, 24), 32, "table", {"window": (8, 8), "overlap": (2, 2)}),
    ((1, 7, 5), 40, "none", {"window": (3, 2), "overlap": (1, 5)}),
    ((2, 16, 16), 96, "none", {"window": (14, 14), "pool": (2, 2)}),
    ((2, 11, 9), 24, "table", {"window": (6, 4), "pool": (3, 2)}),
    ((2, 13, 21), 32, "table", {"window": (7, 7), "grid": 1}),
]


def mask_tables(window, shift):
    """Swin's masks: in the last row and column, tokens that wrapped round see only each other."""
    rows, columns = torch.meshgrid(*map(torch.arange, window), indexing="ij")
    below, beside = rows >= window[0] - shift[0], columns >= window[1] - shift[1]
    regions = torch.stack([0 * rows, 1 * beside, 2 * below, 2 * below + beside]).flatten(1)
    return -100.0 * (regions[:, None, :, None] != regions[:, None, None, :])


def case(shape, window, shift, heads, dtype=torch.float64, depth=32, form="tables"):
    """The plugin's inputs and attributes, and torchvision's result for the same numbers."""
    generator = torch.Generator().manual_seed(0)
    channels, tokens = heads * depth, window[0] * window[1]

    def noise(*size):
        # Eighths survive every type, and so do their sums.
        return (8 * torch.randn(size, generator=generator, dtype=torch.float64)).round() / 8

    x, fill, bias = noise(*shape, channels), noise(3 * channels), noise(1, heads, tokens, tokens)
    identity = torch.eye(channels, dtype=torch.float64)
    weight = identity[torch.randperm(3 * channels, generator=generator) % channels]
    attributes = {"window": window, "shift": shift, "scale": depth**-0.5}
    options = {"qkv_bias": fill, "training": False}
    scales = []
    if form == "cosine":
        # torchvision gives keys no bias, so those of the padding have no length.
        fill[channels : 2 * channels] = 0
        scales = [torch.linspace(2, 4, heads)]
        options["logit_scale"] = scales[0].double().log().view(-1, 1, 1)
        attributes.update(scale=1.0, cosine=1, optional_inputs="scales")
    expected = swin.shifted_window_attention(
        x, weight, identity, bias, list(window), heads, list(shift), **options
    )
    if form != "tables":
        bias = torch.nn.functional.pad(bias, (0, -tokens % 8), value=torch.nan)
        attributes["mask"] = -100.0
    elif any(shift):
        bias = bias + mask_tables(window, shift)
    inputs = [tensor.to(dtype) for tensor in (x @ weight.T + fill, bias, fill)]
    return inputs + scales, attributes, expected


def unshifted_case(shape, depth, bias, attributes, dtype):
    generator = torch.Generator().manual_seed(0)
    window, pool = attributes["window"], attributes.get("pool", (1, 1))
    up, left = attributes.get("overlap", (0, 0))
    queries = window[0] // pool[0] * window[1] // pool[1]
    keys = (window[0] + 2 * up) * (window[1] + 2 * left)
    table = (queries, keys + -keys % 8) if bias == "table" else (1, 1)
    shapes = [(*shape, 6 * depth), (1, 2, *table), (6 * depth,)]
    inputs = [torch.randn(size, generator=generator).to(dtype) for size in shapes]
    inputs[1][..., keys if bias == "table" else 0 :] = torch.nan
    more = {"scale": depth**-0.5}
    if bias == "relative":
        inputs.append((torch.randn(2 * sum(window) - 2, depth, generator=generator) / 8).to(dtype))
        more["optional_inputs"] = "relative"
    return inputs, attributes | more, by_unfolding(*(t.double() for t in inputs), **attributes)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("problem", UNSHIFTED, ids=str)
def test_generic_with_no_shift(device, problem):
    inputs, attributes, expected = unshifted_case(*problem, torch.float64)
    (y,), _ = run(NAME, [tensor.to(device) for tensor in inputs], attributes, "generic")
    assert_close(y, expected, 1e-6)


@pytest.mark.parametrize("problem", UNSHIFTED, ids=str)
def test_lowering(problem):
    inputs, attributes, expected = unshifted_case(*problem, torch.float32)
    feeds = {
        name: x.numpy()
        for name, x in zip(("qkv", "bias", "fill", "relative"), inputs, strict=False)
    }
    node = onnx.helper.make_node(NAME, feeds, ["y"], domain=onnx_patch.PLUGIN_DOMAIN, **attributes)
    model = make_model([node], feeds)
    (y,) = run_onnxruntime(onnx_patch.lower(model), feeds)
    assert_close(torch.from_numpy(y), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("problem", UNSHIFTED, ids=str)
@pytest.mark.sanitize
def test_tuned_with_no_shift(dtype, problem):
    inputs, attributes, expected = unshifted_case(*problem, dtype)
    (y,), kernel = run(NAME, [tensor.cuda() for tensor in inputs], attributes)
    assert kernel == "streaming" or torch.cuda.get_device_capability() < (8, 0)
    assert_close(y, expected)


@pytest.mark.gpu
@pytest.mark.parametrize("form", FORMS[1:])
@pytest.mark.parametrize(
    ("geometry", "depth"), [(((1, 25, 30), (24, 24), (12, 12), 2), 32), (SHAPES[1], 88)], ids=str
)
@pytest.mark.sanitize
def test_streaming_with_a_shift(geometry, depth, form):
    inputs, attributes, expected = case(*geometry, torch.float16, depth, form)
    (y,), kernel = run(NAME, [tensor.cuda() for tensor in inputs], attributes)
    assert kernel == "streaming"
    assert_close(y, expected)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("geometry", SHAPES, ids=str)
@pytest.mark.parametrize("form", FORMS)
def test_generic(device, geometry, form):
    inputs, attributes, expected = case(*geometry, form=form)
    (y,), _ = run(NAME, [tensor.to(device) for tensor in inputs], attributes, "generic")
    assert_close(y, expected, 1e-6)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("depth", [5, 40])
def test_other_depths_and_strides(device, depth):
    inputs, attributes, expected = case(*SHAPES[3], torch.float32, depth)
    strided = [lay_out(inputs[0].to(device), "channels_last"), *(t.to(device) for t in inputs[1:])]
    (y,), kernel = run(NAME, strided, attributes)
    assert kernel == "generic"
    assert_close(y, expected)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("shape", [(2, 9, 16), (1, 14, 5), (1, 2, 10)], ids=str)
def test_a_roll_before_the_padding(device, shape):
    timm = pytest.importorskip("timm.models.swin_transformer")
    torch.manual_seed(0)
    block = timm.SwinTransformerBlock(32, shape[1:], 2, shift_size=3, always_partition=True)
    block.attn.proj = torch.nn.Identity()
    torch.nn.init.normal_(block.attn.relative_position_bias_table)
    x = torch.randn(*shape, 32)
    with torch.no_grad():
        inputs = block.attn.qkv(x), block.attn._get_rel_pos_bias(), block.attn.qkv.bias.detach()
        expected = block._attn(x)
    attributes = {"window": (7, 7), "shift": (3, 3), "scale": 0.25, "mask": -100.0}
    (y,), _ = run(NAME, [t.to(device) for t in inputs], {**attributes, "roll": "unpadded"})
    assert_close(y, expected)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", TUNED_TYPES, ids=str)
@pytest.mark.parametrize(
    ("geometry", "depth", "form"),
    [
        *((geometry, 32, form) for geometry in SHAPES for form in FORMS),
        *((SHAPES[i], depth, "cosine") for i in (1, 6, 7) for depth in (16, 40, 64)),
    ],
    ids=str,
)
@pytest.mark.sanitize
def test_tuned(dtype, geometry, depth, form):
    inputs, attributes, expected = case(*geometry, dtype, depth, form)
    (y,), kernel = run(NAME, [tensor.cuda() for tensor in inputs], attributes)
    ampere = torch.cuda.get_device_capability() >= (8, 0)
    assert kernel == ("tensor_cores" if ampere and dtype != torch.float32 else "scalar")
    assert_close(y, expected)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("side", [7, 13, 20])
def test_masked_keys_and_stray_values(device, dtype, side):
    (qkv, bias, fill), attributes, _ = case((1, side, 2 * side), (side, side), (0, 0), 1, dtype)
    bias[..., :-1] = -torch.inf
    qkv[:, :, side:] = fill[:] = torch.nan
    (y,), _ = run(NAME, [tensor.to(device) for tensor in (qkv, bias, fill)], attributes)
    assert_close(y[0, :, :side], qkv[0, -1, side - 1, 64:].expand(side, side, 32))


@pytest.mark.gpu
def test_more_windows_than_a_grid_axis_holds():
    inputs, attributes, expected = case((1, 2, 3), (2, 2), (0, 0), 1, torch.float16)
    qkv, bias, fill = (tensor.cuda() for tensor in inputs)
    (y,), _ = run(NAME, [qkv.repeat(70_000, 1, 1, 1), bias, fill], attributes)
    assert_close(y, expected.expand(70_000, -1, -1, -1))


def test_empty():
    (qkv, bias, fill), attributes, _ = case(*SHAPES[0])
    (y,), _ = run(NAME, [qkv[:0], bias, fill], attributes)
    assert y.shape == (0, 7, 7, 32)


@pytest.mark.parametrize(
    ("shapes", "attributes", "message"),
    [
        ([(1, 4, 4, 6), (1, 1, 4, 4), (6,)], {}, "'window' is required"),
        ([(1, 4, 4, 6), (1, 1, 4, 4), (6,)], {"window": (2, 2), "shift": (2, 0)}, "'shift'"),
        ([(1, 4, 4, 6), (1, 1, 1, 1), (6,)], {"window": (2, 3), "pool": (2, 2)}, "'pool'"),
        (
            [(1, 4, 4, 6), (1, 1, 1, 1), (6,)],
            {"window": (2, 2), "shift": (1, 1), "grid": 1},
            "only one",
        ),
        ([(1, 4, 4, 6), (1, 1, 4, 4), (6,)], {"window": (2, 2), "overlap": (1, 0)}, "'bias'"),
        (
            [(1, 4, 4, 6), (1, 1, 1, 1), (6,), (5, 2)],
            {"window": (2, 2), "optional_inputs": "relative"},
            "'relative'",
        ),
        ([(4, 4, 6), (1, 1, 4, 4), (6,)], {"window": (2, 2)}, "'qkv'"),
        ([(1, 4, 4, 6), (2, 1, 4, 4), (6,)], {"window": (2, 2)}, "'bias'"),
        ([(1, 4, 4, 6), (1, 0, 4, 4), (6,)], {"window": (2, 2)}, "'bias'"),
        ([(1, 4, 4, 6), (1, 1, 4, 4), (6,)], {"window": (2, 3)}, "'bias'"),
        ([(1, 4, 4, 9), (1, 2, 4, 4), (9,)], {"window": (2, 2)}, "multiple"),
        ([(1, 4, 4, 6), (1, 1, 4, 4), (5,)], {"window": (2, 2)}, "'fill'"),
        ([(1, 4, 4, 6), (1, 1, 4, 3), (6,)], {"window": (2, 2)}, "'bias'"),
        ([(1, 4, 4, 6), (1, 1, 4, 4), (6,)], {"window": (2, 2), "epsilon": 0.0}, "'epsilon'"),
        ([(1, 4, 4, 6), (1, 1, 4, 4), (6,)], {"window": (2, 2), "mask": torch.nan}, "'mask'"),
        (
            [(1, 4, 4, 6), (1, 1, 4, 4), (6,), (2,)],
            {"window": (2, 2), "optional_inputs": "scales"},
            "'scales'",
        ),
    ],
)
def test_bad_input(shapes, attributes, message):
    with pytest.raises(InputError, match=message):
        run(NAME, [torch.zeros(shape) for shape in shapes], attributes)
