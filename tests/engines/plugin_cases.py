"""Every plugin, with each of its optional inputs, as a model that suits any n, h and w."""

import numpy as np

from tests.engines.models import Writer

IMAGE = ("n", 5, "h", "w")
DOUBLED = ("n", 5, "h2", "w2")
PADDED = ("n", 5, "h_plus3", "w_plus3")
BILINEAR = {"axes": [2, 3], "mode": "linear"}
DEFORM = {"pads": [1, 1, 1, 1], "offset_group": 2}

CASES = {}


def case(write):
    CASES[write.__name__] = write
    return write


def written(name, dtype=np.float32):
    writer = Writer(dtype)
    results = CASES[name](writer)
    if results is not None:
        writer.output(*([results] if isinstance(results, str) else results))
    return writer


def grid(w, shape=("n", "h2", "w", 2)):
    return w.input("grid", shape, dtype=np.float32, spread=0.6)


def warp(w):
    return w.input("warp", ("n", "h", "w", 2), dtype=np.float32, spread=3, centre=3)


@case
def barrier(w):
    return w.plugin("GraftBarrier", w.input("x", IMAGE))


@case
def nms(w):
    scores = w.input("scores", ("n", "h2", 3))
    boxes = w.input("boxes", ("n", "h2", 4), dtype=np.float32)
    settings = {"box_format": "any_corners", "iou_threshold": 0.2, "max_detections": 9}
    count, kept, best, *integers = w.plugin("GraftNms", scores, boxes, outputs=5, **settings)
    w.output(count, *integers, dtype=np.int32).output(kept, dtype=np.float32).output(best)


def placement(w):
    return w.constant([[1, 2], [10, 6], [20, 12], [12, 10]], np.float32)


@case
def frame(w):
    given = w.input("frame", ("n", "h", "w", 3), dtype=np.float32, spread=60, centre=128)
    settings = {"order": "bgr", "fit": "letterbox", "filter": "pil-bilinear", "size": [8, 7]}
    picture, placed = w.plugin("GraftFrame", w.weight(1, 3, 1, 256), given, outputs=2, **settings)
    w.output(picture).output(placed, dtype=np.float32)


def picks(w):
    """Indices [n, h] from -1 to 1."""
    return w.node("Cast", w.node("Sign", w.input("picks", ("n", "h"), dtype=np.float32)), to=6)


@case
def frame_points(w):
    values = w.input("values", ("n", 6, "w"), dtype=np.float32, spread=9)
    points = w.plugin("GraftFramePoints", values, picks(w), placement(w), kind="keypoints")
    w.output(points, dtype=np.float32)


@case
def frame_masks(w):
    x, weights = w.input("x", IMAGE), w.input("weights", ("n", 5, "w"))
    boxes = w.input("boxes", ("n", "h", 4), dtype=np.float32, spread=9, centre=9)
    inputs = (x, weights, boxes, picks(w), placement(w), w.carrier(x, times=2))
    w.output(w.plugin("GraftFrameMasks", *inputs), dtype=np.int32)


@case
def frame_map(w):
    x = w.input("x", IMAGE)
    return w.plugin("GraftFrameMap", x, placement(w), w.carrier(x, times=2))


@case
def frame_labels(w):
    x = w.input("x", IMAGE)
    w.output(w.plugin("GraftFrameLabels", x, placement(w), w.carrier(x, times=2)), dtype=np.int32)


@case
def group_norm(w):
    x, addend = (w.input(name, ("n", 6, "h", "w")) for name in ("x", "addend"))
    scale, bias = (w.constant(np.arange(6) / 4 + start, np.float32) for start in (0.5, -1))
    settings = {"groups": 2, "inner_activation": "silu", "optional_inputs": "addend"}
    return w.plugin("GraftGroupNorm", x, scale, bias, addend, **settings)


@case
def channel_norm(w):
    scale, bias = (w.constant(np.arange(5) / 4 + start, np.float32) for start in (0.5, -1))
    return w.plugin("GraftGroupNorm", w.input("x", IMAGE), scale, bias, per_pixel=1)


def depthwise(w, *more, **settings):
    shapes = (3, 3, 24), (24,), *more
    constants = (w.constant(np.sin(np.arange(np.prod(s))).reshape(s), np.float32) for s in shapes)
    x = w.input("x", ("n", 24, "h", "w"))
    return w.plugin("GraftDepthwiseConv", x, *constants, pads=[1] * 4, **settings)


@case
def depthwise_conv_with_gate_and_mean(w):
    return depthwise(w, stride=2, gate=1, mean=1, outputs=2)


@case
def depthwise_conv_with_norm(w):
    return depthwise(w, (2, 24), optional_inputs="norm", inner_activation="gelu")


@case
def concat_conv(w):
    first, second = (w.input(f"x{count}", ("n", count, "h", "w")) for count in (24, 8))
    constants = w.weight(3, 3, 8, 32), w.constant(np.arange(8) / 8, np.float32)
    settings = {"optional_inputs": "addend", "scale": 0.5, "activation": "relu"}
    return w.plugin("GraftConcatConv", first, *constants, second, second, **settings)


@case
def global_mean(w):
    return w.plugin("GraftGlobalMean", w.input("x", IMAGE, centre=1))


@case
def correlation_lookup_in_stored_maps(w):
    centres = w.input("centres", ("n", 2, "h", "w"), dtype=np.float32, spread=3, centre=3)
    maps = w.node("Reshape", w.input("maps", ("n", "h", "w", 42)), w.constant([-1, 1, 6, 7]))
    return w.plugin("GraftCorrelationLookup", maps, centres, radius=1)


@case
def correlation_lookup(w):
    centres = w.input("centres", ("n", 2, "h", "w"), dtype=np.float32, spread=3, centre=3)
    fine, coarse = w.input("fine", ("n", "h2", "w2", 8)), w.input("coarse", ("n", "h", "w", 8))
    inputs = fine, centres, coarse, w.input("query", ("n", "h", "w", 8))
    return w.plugin("GraftCorrelationLookup", *inputs, radius=2, optional_inputs="query")


@case
def roi_align(w):
    rois = w.input("rois", ("w2", 5), dtype=np.float32, centre=1.5)
    inputs = w.input("fine", DOUBLED), rois, w.input("coarse", IMAGE)
    settings = {"output_size": [3, 2], "scales": [4.0, 2.0], "finest_scale": 0.5}
    return w.plugin("GraftRoiAlign", *inputs, **settings)


@case
def scatter(w):
    indices = w.input("indices", DOUBLED, dtype=np.int32, spread=2)
    inputs = w.input("data", ("n", 5, "h2", "w")), indices, w.input("updates", DOUBLED)
    return w.plugin("GraftScatter", *inputs, reduction="add", axis=3)


@case
def top_k(w):
    values, indices = w.plugin("GraftTopK", w.input("x", IMAGE), axis=2, k=4, outputs=2)
    w.output(values).output(indices, dtype=np.int32)


@case
def non_zero(w):
    x = w.node("Relu", w.input("x", ("w",)))
    w.output(*w.plugin("GraftNonZero", x, outputs=2), dtype=np.int32)


@case
def dft(w):
    return w.plugin("GraftDft", w.input("x", ("n", "h", "w", 1)), axis=2, onesided=1)


@case
def resize_by_scales(w):
    return w.plugin("GraftResize", w.input("x", IMAGE), scales=[2.0, 1.5], **BILINEAR)


@case
def resize_to_a_carrier(w):
    x = w.input("x", IMAGE)
    size = w.carrier(x, times=2, plus=1)
    return w.plugin("GraftResize", x, size, axes=[2, 3], mode="cubic", optional_inputs="size")


@case
def resize_with_antialias(w):
    return w.plugin("GraftResize", w.input("x", IMAGE), sizes=[3, 4], antialias=1, **BILINEAR)


@case
def resize_with_fed_scales(w):
    x = w.input("x", IMAGE)
    scales = w.input("scales", (2,), dtype=np.float32, spread=0, centre=2.01)
    size = w.carrier(x, times=2)
    return w.plugin("GraftResize", x, size, scales, optional_inputs="size,scales", **BILINEAR)


@case
def resize_and_add(w):
    x, addend = w.input("x", IMAGE), w.input("addend", DOUBLED)
    return w.plugin("GraftResize", x, addend, axes=[2, 3], optional_inputs="addend")


@case
def resize_and_argmax(w):
    x = w.input("x", IMAGE)
    size = w.carrier(x, times=2)
    labels = w.plugin("GraftResizeArgMax", x, size, keepdims=0, optional_inputs="size", **BILINEAR)
    w.output(labels, dtype=np.int32)


@case
def resize_and_concat(w):
    parts = w.input("a", DOUBLED), w.input("b", ("n", 8, "h", "w")), w.input("c", ("n", 3, 2, 2))
    return w.plugin("GraftResizeConcat", *parts, mode="linear")


@case
def resize_taps(w):
    base = w.input("base", ("n", 8, "h2", "w2"))
    taps = w.input("half", ("n", 72, "h", "w")), w.input("coarse", ("n", 72, 2, 3))
    return w.plugin("GraftResizeTaps", base, *taps, activation="relu")


@case
def resize_gradient(w):
    return w.plugin("GraftResizeGrad", w.input("grad", DOUBLED), w.input("x", IMAGE), **BILINEAR)


@case
def pad_by_reflection(w):
    return w.plugin(
        "GraftPad", w.input("x", IMAGE), mode="reflect", axes=[2, 3], pads=[1, 2, 3, -1]
    )


@case
def pad_to_carriers(w):
    x = w.input("x", IMAGE)
    optional = w.carrier(x, times=2), w.carrier(x, plus=2), w.input("value", (1,))
    return w.plugin("GraftPad", x, *optional, axes=[2, 3], optional_inputs="size,lead,value")


@case
def pad_gradient(w):
    grad, x = w.input("grad", PADDED), w.input("x", IMAGE)
    return w.plugin("GraftPadGrad", grad, x, mode="edge", axes=[2, 3], pads=[1, 2, 2, 1])


@case
def grid_sample(w):
    return w.plugin("GraftGridSample", w.input("x", IMAGE), grid(w), padding_mode="border")


@case
def grid_sample_of_a_volume(w):
    x = w.input("x", ("n", 3, 4, "h", "w"))
    return w.plugin("GraftGridSample", x, grid(w, ("n", 2, "h", "w", 3)), align_corners=1)


@case
def grid_sample_gradient(w):
    inputs = w.input("x", IMAGE), grid(w), w.input("grad", ("n", 5, "h2", "w"))
    dx, dgrid = w.plugin("GraftGridSampleGrad", *inputs, outputs=2)
    w.output(dx).output(dgrid, dtype=np.float32)


@case
def resampler(w):
    return w.plugin("GraftResampler", w.input("data", ("n", "h", "w", 5)), warp(w))


@case
def resampler_gradient(w):
    inputs = w.input("data", ("n", "h", "w", 5)), warp(w), w.input("grad", ("n", "h", "w", 5))
    ddata, dwarp = w.plugin("GraftResamplerGrad", *inputs, outputs=2)
    w.output(ddata).output(dwarp, dtype=np.float32)


@case
def correlation(w):
    a, b = w.input("a", ("n", 16, "h", "w")), w.input("b", ("n", 16, "h", "w"))
    return w.plugin("GraftCorrelation", a, b, max_displacement=4, pad=4, activation="leaky_relu")


@case
def correlation_of_nhwc(w):
    a, b = w.input("a", ("n", "h", "w", 5)), w.input("b", ("n", "h", "w", 5))
    settings = {"kernel_size": 3, "max_displacement": 2, "stride1": 2, "stride2": 2, "pad": 3}
    return w.plugin("GraftCorrelation", a, b, input_layout="NHWC", **settings)


@case
def correlation_gradient(w):
    inputs = w.input("a", IMAGE), w.input("b", IMAGE), w.input("grad", ("n", 9, "h", "w"))
    return w.plugin("GraftCorrelationGrad", *inputs, max_displacement=1, pad=1, outputs=2)


@case
def deform_conv(w):
    x, offset = w.input("x", ("n", 6, "h", "w")), w.input("offset", ("n", 36, "h", "w"))
    return w.plugin("GraftDeformConv", x, w.weight(4, 3, 3, 3), offset, group=2, **DEFORM)


@case
def deform_conv_with_mask(w):
    x, offset = w.input("x", ("n", 32, "h", "w")), w.input("offset", ("n", 36, "h", "w"))
    optional = w.weight(24), w.input("mask", ("n", 18, "h", "w"))
    settings = {"optional_inputs": "bias,mask", "weight_layout": "OHWI", "activation": "relu"}
    weight = w.weight(24, 3, 3, 32)
    return w.plugin("GraftDeformConv", x, weight, offset, *optional, **settings, **DEFORM)


@case
def deform_conv_with_mask_logits(w):
    x, both = w.input("x", ("n", 32, "h", "w")), w.input("both", ("n", 54, "h", "w"))
    return w.plugin("GraftDeformConv", x, w.weight(24, 32, 3, 3), both, mask_logits=1, **DEFORM)


@case
def deform_conv_gradient(w):
    x, offset = w.input("x", ("n", 6, "h", "w")), w.input("offset", ("n", 36, "h", "w"))
    rest = w.input("grad", ("n", 4, "h", "w")), w.input("mask", ("n", 18, "h", "w"))
    inputs = x, w.weight(4, 6, 3, 3), offset, *rest
    return w.plugin("GraftDeformConvGrad", *inputs, optional_inputs="mask", outputs=5, **DEFORM)


@case
def window_attention(w):
    inputs = w.input("qkv", ("n", "h", "w", 192)), w.weight(4, 2, 16, 16), w.weight(192)
    return w.plugin("GraftWindowAttention", *inputs, window=[4, 4], shift=[2, 2], scale=0.2)


@case
def window_attention_of_cosines(w):
    inputs = w.input("qkv", ("n", "h", "w", 96)), w.weight(1, 2, 9, 16), w.weight(96)
    scales = w.constant([2, 5], np.float32)
    options = {"window": [3, 3], "shift": [1, 1], "roll": "unpadded", "mask": -100.0, "cosine": 1}
    return w.plugin("GraftWindowAttention", *inputs, scales, optional_inputs="scales", **options)


@case
def window_attention_with_relative_positions(w):
    inputs = (
        w.input("qkv", ("n", "h", "w", 96)),
        w.weight(1, 2, 1, 1),
        w.weight(96),
        w.weight(14, 16),
    )
    return w.plugin(
        "GraftWindowAttention", *inputs, optional_inputs="relative", window=[5, 3], scale=0.2
    )


@case
def window_attention_of_pooled_queries(w):
    inputs = w.input("qkv", ("n", "h", "w", 96)), w.weight(1, 2, 1, 1), w.weight(96)
    return w.plugin("GraftWindowAttention", *inputs, window=[4, 4], pool=[2, 2], scale=0.2)


@case
def deform_attention(w):
    """One level has the size of an image, and the other is twice as large each way."""
    small, large = w.input("x", ("n", 16, "h", "w")), w.input("large", ("n", 16, "h2", "w2"))
    rows = [w.node("Reshape", x, w.constant([0, 2, 8, -1])) for x in (small, large)]
    value = w.node("Transpose", w.node("Concat", *rows, axis=3), perm=[0, 3, 1, 2])
    boxes = w.input("boxes", ("n", "w", 1, 1, 4), dtype=np.float32, spread=0.2, centre=0.5)
    logits, offsets = w.input("logits", ("n", "w", 2, 5)), w.input("offsets", ("n", "w", 2, 5, 2))
    scale = w.constant(np.arange(10).reshape(5, 2) / 20, np.float32)
    inputs = value, boxes, logits, w.carrier(small), w.carrier(large), offsets, scale
    settings = {"points": [3, 2], "softmax": 1, "optional_inputs": "offsets,scale"}
    return w.plugin("GraftDeformAttention", *inputs, **settings)


@case
def deform_attention_gradient(w):
    value, weights = w.input("value", ("n", 26, 2, 8)), w.input("weights", ("n", "w", 2, 5))
    locations = w.input("locations", ("n", "w", 2, 5, 2), dtype=np.float32, spread=0.3, centre=0.5)
    inputs = value, locations, weights, w.input("grad", ("n", "w", 16))
    levels = {"points": [3, 2], "shapes": [4, 5, 2, 3]}
    by_value, by_location, by_weight = w.plugin(
        "GraftDeformAttentionGrad", *inputs, outputs=3, **levels
    )
    w.output(by_value, by_weight).output(by_location, dtype=np.float32)


def dcn_inputs(w, **channels):
    return [w.input(name, ("n", "h", "w", count)) for name, count in channels.items()]


@case
def dcn(w):
    inputs = dcn_inputs(w, x=16, offset=36, mask=18)
    return w.plugin("GraftDCN", *inputs, pads=[1, 1], group=2, optional_inputs="mask")


@case
def dcn_gradient(w):
    inputs = dcn_inputs(w, x=16, offset=56, grad=16)
    return w.plugin("GraftDCNGrad", *inputs, pads=[1, 1], group=2, outputs=2)


def between_convolutions(name, channels):
    """A plugin named "plugin" after a Conv named "before", and before one named "after"."""
    w = Writer()
    x = w.conv(w.input("x", ("n", 16, "h", "w")), 16, channels, "before")
    produced = channels
    if name == "resize":
        y = w.plugin("GraftResize", x, scales=[2.0, 2.0], **BILINEAR)
    elif name == "resize_and_concat":
        small = w.conv(w.input("small", ("n", 16, 4, 4)), 16, channels)
        y, produced = w.plugin("GraftResizeConcat", x, small, mode="linear"), 2 * channels
    elif name == "pad":
        y = w.plugin("GraftPad", x, mode="reflect", axes=[2, 3], pads=[2, 2, 2, 2])
    elif name == "grid_sample":
        y = w.plugin("GraftGridSample", x, grid(w, ("n", "h", "w", 2)))
    elif name == "group_norm":
        ones = w.constant(np.ones(channels), np.float32)
        y = w.plugin("GraftGroupNorm", x, ones, ones, groups=channels, activation="relu")
    elif name == "correlation":
        other = w.conv(w.input("other", ("n", 16, "h", "w")), 16, channels)
        y, produced = w.plugin("GraftCorrelation", x, other, max_displacement=4, pad=4), 81
    else:
        offset, weight = w.conv("x", 16, 18), w.weight(channels, 3, 3, channels)
        y = w.plugin("GraftDeformConv", x, weight, offset, pads=[1] * 4, weight_layout="OHWI")
    return w.output(w.conv(y, produced, 16, "after"))


BETWEEN_CONVOLUTIONS = (
    "resize",
    "resize_and_concat",
    "pad",
    "grid_sample",
    "group_norm",
    "correlation",
    "deform_conv",
)
