"""Models with what TensorRT lacks, in families. A family is built as one engine for each opset.

Each case has a reference that is not ours: ONNX's stored outputs, or ONNX Runtime on the untouched
model. A third-party node's reference is its documented formula, in NumPy.
"""

import functools
import importlib
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import TensorProto, compose, helper, numpy_helper
from onnx.backend.test.case import node as registry

from onnx_patch.onnx_runtime import clamp_versions
from tests.engines.models import LARGEST, SMALLEST, USUAL, Writer, assert_close
from tests.support.onnx_models import run_onnxruntime

IMAGE = ("n", 6, "h", "w")
FAMILIES = {}
MODULES = list(pkgutil.iter_modules(registry.__path__))


@dataclass
class Case:
    model: onnx.ModelProto
    feeds: Callable
    """From the sizes n, h and w."""
    reference: Callable | None = None
    """From feeds to the list of outputs. The default is ONNX Runtime."""
    tolerance: float = 1e-5

    def expected(self, feeds):
        values = self.reference(feeds) if self.reference else run_onnxruntime(self.model, feeds)
        return {info.name: v for info, v in zip(self.model.graph.output, values, strict=True)}


def family(write):
    FAMILIES[write.__name__] = functools.cache(lambda: dict(write()))


def case(w, reference=None, tolerance=1e-5):
    return Case(w.model(), w.feeds, reference, tolerance)


def merged(cases):
    """For each opset: one model of all the cases side by side, its cases, and its shape options."""
    by_opset = {}
    for name, each in cases.items():
        by_opset.setdefault(each.model.opset_import[0].version, {})[name] = each
    for group in by_opset.values():
        whole, *parts = (compose.add_prefix(c.model, f"{name}/") for name, c in group.items())
        for part in parts:
            for field in ("node", "input", "output", "initializer"):
                getattr(whole.graph, field).extend(getattr(part.graph, field))
            whole.opset_import.extend(o for o in part.opset_import if o not in whole.opset_import)
        corners = {"min_shapes": SMALLEST, "opt_shapes": USUAL, "max_shapes": LARGEST}
        options = {
            option: {name: value.shape for name, value in joined_feeds(group, sizes).items()}
            for option, sizes in corners.items()
        }
        yield whole, group, options


def joined_feeds(cases, sizes):
    return {f"{name}/{k}": v for name, c in cases.items() for k, v in c.feeds(sizes).items()}


def check(each, feeds, actual):
    assert_close(actual, each.expected(feeds), each.tolerance)


def node_tests(op_type, fed, wanted=lambda name: True):
    """ONNX's own, with all but the first `fed` inputs constant."""
    np.random.seed(0)
    (module,) = (m.name for m in MODULES if m.name.replace("_", "") == op_type.lower())
    importlib.import_module(f"{registry.__name__}.{module}")
    for test in registry._NodeTestCases:
        if [node.op_type for node in test.model.graph.node] != [op_type] or not wanted(test.name):
            continue
        model = onnx.ModelProto()
        model.CopyFrom(test.model)
        clamp_versions(model)
        inputs, outputs = ([np.asarray(v) for v in values] for values in test.data_sets[0])
        named = [(info.name, value) for info, value in zip(model.graph.input, inputs, strict=True)]
        del model.graph.input[fed:]
        model.graph.initializer.extend(numpy_helper.from_array(v, n) for n, v in named[fed:])
        yield test.name, Case(model, _always(dict(named[:fed])), _always(outputs))


def _always(value):
    return lambda _: value


def size_of(w, x, *axes):
    return w.node("Gather", w.node("Shape", x), w.constant(axes))


def cast(w, x, dtype):
    return w.node("Cast", x, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))


@family
def instance_norm():
    yield from node_tests("InstanceNormalization", 1)
    # As PyTorch writes GroupNorm, on data whose mean is large beside its spread.
    for groups in (1, 3):
        w = Writer()
        x = w.input("x", IMAGE, centre=30)
        grouped = w.node("Reshape", x, w.constant([0, groups, -1]))
        y = w.node("InstanceNormalization", grouped, w.weight(groups), w.weight(groups))
        y = w.node("Mul", w.node("Reshape", y, w.node("Shape", x)), w.weight(6, 1, 1))
        yield f"{groups} groups", case(w.output(y), tolerance=1e-3)
    for shape in [("n", 6, "w"), (2, 6, 3, "h", 2), (2, 6, 2, 3, "h", 2)]:
        w = Writer()
        y = w.node("InstanceNormalization", w.input("x", shape), w.weight(6), w.weight(6))
        yield f"rank {len(shape)}", case(w.output(y), tolerance=1e-4)


@family
def conv_transpose():
    yield from node_tests("ConvTranspose", 1, lambda name: "shape" in name)
    settings = {
        "output_shape": {"output_shape": [10, 12]},
        "output_shape past the end": {"output_shape": [12, 14]},
        "output_shape, upper": {"output_shape": [10, 12], "auto_pad": "SAME_UPPER"},
        "output_shape, padded": {"output_shape": [11, 11], "output_padding": [1, 1]},
        "valid": {"auto_pad": "VALID", "output_padding": [1, 0]},
        "lower": {"auto_pad": "SAME_LOWER", "output_padding": [0, 1]},
        "upper": {"auto_pad": "SAME_UPPER", "output_padding": [1, 0]},
        "same alone": {"auto_pad": "SAME_LOWER"},
    }
    for name, attributes in settings.items():
        for shape in (("n", 6, "h", "w"), ("n", 6, 5, 6)):
            w = Writer()
            inputs = w.input("x", shape), w.weight(6, 4, 3, 3), w.weight(4)
            y = w.node("ConvTranspose", *inputs, strides=[2, 2], **attributes)
            yield f"{name}, {shape[2]}", case(w.output(y), tolerance=1e-4)
    for extents, wanted in {("h",): [10], (5,): [10], (3, "h", 4): [6, 10, 8]}.items():
        w = Writer()
        inputs = w.input("x", ("n", 6, *extents)), w.weight(6, 4, *[3] * len(wanted))
        y = w.node("ConvTranspose", *inputs, strides=[2] * len(wanted), output_shape=wanted)
        yield f"output_shape of {extents}", case(w.output(y), tolerance=1e-4)

    w = Writer()
    inputs = w.input("x", IMAGE), w.weight(6, 4, 3, 3), w.input("bias", (4,))
    y = w.node("ConvTranspose", *inputs, strides=[2, 2], output_padding=[1, 1])
    yield "computed bias", case(w.output(y), tolerance=1e-4)


def _of_onnxruntime(w, op, *inputs, **attributes):
    return w.node(op, *inputs, domain="com.microsoft", **attributes)


@family
def onnxruntime_layers():
    activations = {"Relu": [], "LeakyRelu": [0.2], "Clip": [-0.5, 1.0], "HardSigmoid": [0.3, 0.4]}
    for op, values in activations.items():
        w = Writer()
        x, more = w.input("x", IMAGE), {"activation_params": values} if values else {}
        inputs = x, w.weight(6, 3, 3, 3), *((w.weight(6), x) if values else ())
        y = _of_onnxruntime(w, "FusedConv", *inputs, pads=[1] * 4, group=2, activation=op, **more)
        yield f"FusedConv {op}", case(w.output(y), tolerance=1e-4)

    w = Writer()
    inputs = w.input("x", ("n", 6)), w.weight(4, 6), w.weight(4)
    leaky = {"activation": "LeakyRelu", "activation_alpha": 0.3}
    y = _of_onnxruntime(w, "FusedGemm", *inputs, transB=1, alpha=0.5, **leaky)
    yield "FusedGemm", case(w.output(y))
    for flags in ("", "transA", "transB", "transBatchA transBatchB transA"):
        w = Writer()
        inputs = w.input("a", (3, 3, 3, 3)), w.input("b", (3, 3, 3, 3))
        y = _of_onnxruntime(w, "FusedMatMul", *inputs, alpha=0.3, **dict.fromkeys(flags.split(), 1))
        yield f"FusedMatMul {flags}", case(w.output(y))
    for opset in (14, 20):
        for op, count in {"Gelu": 0, "BiasGelu": 1, "FastGelu": 1, "QuickGelu": 0}.items():
            w = Writer(opset=opset)
            y = _of_onnxruntime(w, op, w.input("x", ("n", "w", 8)), *[w.weight(8)] * count)
            yield f"{op} {opset}", case(w.output(y))
        for op, count in {"Skip": 3, "SkipSimplified": 2}.items():
            w = Writer(opset=opset)
            inputs = [w.input(name, ("n", "w", 8)) for name in ("x", "skip")]
            inputs += [w.weight(8) for _ in range(count)]
            y, *_, total = _of_onnxruntime(w, f"{op}LayerNormalization", *inputs, outputs=4)
            yield f"{op} {opset}", case(w.output(y, total))
        w = Writer(opset=opset)
        y = w.node(
            "SimplifiedLayerNormalization", w.input("x", ("n", 4, 8)), w.weight(4, 8), axis=1
        )
        yield f"Simplified {opset}", case(w.output(y))


def _mask(w, x, kind):
    """Of int32, and from the data. Every row keeps a key."""
    if kind in ("ends", "ends and starts"):
        first = w.node("Gather", w.node("Gather", x, w.constant(0), axis=1), w.constant(0), axis=1)
        flags = cast(w, w.node("Greater", first, w.constant(0, np.float32)), np.int32)
        ends = w.node("Add", flags, w.constant(3, np.int32))
        return ends if kind == "ends" else w.node("Concat", ends, flags, axis=0)
    scores = w.node("MatMul", x, w.node("Transpose", x, perm=[0, 2, 1]))
    scores = scores if kind == "pairs" else w.node("Gather", scores, w.constant(0), axis=1)
    return cast(w, w.node("Greater", scores, w.constant(0, np.float32)), np.int32)


@family
def onnxruntime_attention():
    tokens = ("n", "w", 8)
    for kind in ("", "ends", "ends and starts", "keys", "pairs"):
        w = Writer()
        x = w.input("x", tokens)
        inputs = x, w.weight(8, 24), w.weight(24), kind and _mask(w, x, kind)
        y = _of_onnxruntime(
            w, "Attention", *inputs, num_heads=2, unidirectional=int(kind == "keys")
        )
        yield f"mask of {kind or 'nothing'}", case(w.output(y), tolerance=1e-4)

    w = Writer()
    inputs = w.input("x", tokens), w.weight(8, 20), w.weight(20), "", ""
    bias = w.input("bias", (1, 2, "w", "w"))
    y = _of_onnxruntime(
        w, "Attention", *inputs, bias, num_heads=2, qkv_hidden_sizes=[4, 4, 12], scale=0.3
    )
    yield "uneven widths", case(w.output(y), tolerance=1e-4)

    w = Writer()
    keys = w.input("k", tokens)
    inputs = w.input("q", ("n", "h", 8)), keys, w.input("v", ("n", "w", 12)), w.weight(28)
    y = _of_onnxruntime(w, "MultiHeadAttention", *inputs, _mask(w, keys, "keys"), num_heads=2)
    yield "across", case(w.output(y), tolerance=1e-4)

    w = Writer()
    inputs = w.input("q", tokens), *(w.input(name, ("n", 2, "h", 4)) for name in "kv")
    y = _of_onnxruntime(w, "MultiHeadAttention", *inputs, w.weight(24), num_heads=2)
    yield "split into heads", case(w.output(y), tolerance=1e-4)

    w = Writer()
    x = w.input("x", tokens)
    ids, kept = cast(w, w.node("ArgMax", x, axis=2, keepdims=0), np.int32), _mask(w, x, "keys")
    weights = *(w.weight(rows, 8) for rows in (8, 20, 2)), w.weight(8), w.weight(8)
    y, ends = _of_onnxruntime(w, "EmbedLayerNormalization", ids, kept, *weights, kept, outputs=2)
    y = _of_onnxruntime(w, "Attention", y, w.weight(8, 24), w.weight(24), ends, num_heads=2)
    yield "embedded", case(w.output(y), tolerance=1e-4)


@family
def col2im():
    yield from node_tests("Col2Im", 1)
    settings = {
        "overlapping": ([3, 3], [1, 1], [1, 1], [1, 1, 1, 1]),
        "strided": ([3, 4], [2, 3], [1, 1], [1, 0, 2, 1]),
        "with gaps": ([2, 1], [3, 2], [1, 1], [0, 0, 0, 0]),
        "dilated": ([3, 2], [3, 2], [2, 4], [1, 2, 0, 1]),
    }
    for name, (kernel, strides, dilations, pads) in settings.items():
        w, placing = Writer(opset=18), {"strides": strides, "dilations": dilations, "pads": pads}
        x = w.input("x", IMAGE)
        blocks = w.node("Conv", x, w.weight(2 * np.prod(kernel), 6, *kernel), **placing)
        blocks = w.node("Reshape", blocks, w.constant([0, 0, -1]))
        y = w.node("Col2Im", blocks, size_of(w, x, 2, 3), w.constant(kernel), **placing)
        yield name, case(w.output(y))


def _first_maxima(dilation, feeds):
    """Older ONNX Runtimes give no index for a window of -inf. PyTorch gives its first element."""
    x = feeds["x"]

    def windows(values, fill):
        padded = np.pad(values, [(0, 0), (0, 0), (1, 1), (1, 1)], constant_values=fill)
        views = np.lib.stride_tricks.sliding_window_view(padded, [2 * dilation + 1] * 2, (2, 3))
        return views[..., ::dilation, ::dilation].reshape(*views.shape[:4], 9)

    first = windows(np.where(x > 1.5, x, 0), -1).argmax(-1)[..., None]
    return [np.take_along_axis(windows(np.arange(x.size).reshape(x.shape), -1), first, -1)[..., 0]]


@family
def pooling():
    yield from node_tests("MaxPool", 1, lambda name: "argmax" in name or "dilations" in name)
    # An older ONNX expects indices that ignore output_shape, as no runtime has them.
    yield from node_tests("MaxUnpool", 2, lambda n: "without" in n or onnx.__version__ >= "1.24")
    settings = {
        "overlapping": {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1, 1, 1, 1]},
        "ceil": {"kernel_shape": [2, 3], "strides": [3, 2], "pads": [1, 0, 0, 1], "ceil_mode": 1},
        "dilated": {"kernel_shape": [2, 3], "dilations": [3, 2], "storage_order": 1},
        "same": {"kernel_shape": [4, 3], "strides": [2, 2], "auto_pad": "SAME_LOWER"},
        "single": {"kernel_shape": [1, 1]},
    }
    for name, attributes in settings.items():
        w = Writer()
        # Whole numbers tie often.
        x = w.node("Round", w.input("x", IMAGE))
        y, indices = w.node("MaxPool", x, outputs=2, **attributes)
        yield name, case(w.output(y).output(indices, dtype=np.int64))
    for dilation in (1, 2):
        w = Writer()
        x = w.input("x", IMAGE)
        is_kept = w.node("Greater", x, w.constant(1.5, np.float32))
        masked = w.node("Where", is_kept, x, w.constant(-np.inf, np.float32))
        window = {"kernel_shape": [3, 3], "pads": [1] * 4, "dilations": [dilation] * 2}
        _, indices = w.node("MaxPool", masked, outputs=2, **window)
        reference = functools.partial(_first_maxima, dilation)
        yield f"masked, dilation {dilation}", case(w.output(indices, dtype=np.int64), reference)
    for shape in [("n", 3, "w"), IMAGE, ("n", 2, 4, "h", "w")]:
        w, window = Writer(), dict.fromkeys(("kernel_shape", "strides"), [2] * (len(shape) - 2))
        x = w.input("x", shape)
        y, indices = w.node("MaxPool", x, outputs=2, **window)
        y = w.node("MaxUnpool", y, indices, w.node("Shape", x), **window)
        yield f"unpool of rank {len(shape)}", case(w.output(y))
    w = Writer()
    y, _ = w.node("MaxPool", w.input("x", IMAGE), outputs=2, kernel_shape=[2, 2])
    yield "unread indices", case(w.output(y))


@family
def types():
    yield from node_tests("MaxPool", 1, lambda name: "uint8" in name)
    for op_type in ("Add", "Sub", "Mul", "Div", "Max", "Equal"):
        yield from node_tests(op_type, 2, lambda name: name.endswith("_uint8"))

    w = Writer()
    x = w.input("x", ("n", "h", "w", 3), dtype=np.uint8, centre=128, spread=25)
    y = w.node("Transpose", x, perm=[0, 3, 1, 2])
    y = w.node("Pad", y, w.constant([0, 0, 1, 2, 0, 0, 0, 1]), w.constant(114, np.uint8))
    y = w.node("Resize", y, "", w.constant([1, 1, 2, 2], np.float32), mode="nearest")
    wrapped = w.node("Sub", w.node("Mul", y, y), w.constant(200, np.uint8))
    w.output(wrapped, dtype=np.uint8).output(cast(w, wrapped, np.int32), dtype=np.int32)
    yield "uint8 picture", case(w.output(cast(w, y, np.float32)))

    w = Writer()
    x = w.input("x", IMAGE, dtype=np.uint8, centre=128, spread=25)
    y = w.node("Resize", x, "", w.constant([1, 1, 2, 2], np.float32), mode="linear")
    yield "uint8 resize", case(w.output(cast(w, y, np.float32)))

    w = Writer()
    x = w.input("x", IMAGE, centre=128, spread=25)
    mask = cast(w, w.node("Greater", x, w.constant(128, np.float32)), np.uint8)
    y = w.node("Where", cast(w, mask, bool), x, cast(w, cast(w, x, np.uint8), np.float32))
    yield "uint8 between casts", case(w.output(y))

    w = Writer()
    x = cast(w, w.input("x", IMAGE), np.float64)
    fill = helper.make_tensor("value", TensorProto.DOUBLE, [1], [0.3])
    y = w.node("Mul", w.node("Sin", x), w.node("ConstantOfShape", w.node("Shape", x), value=fill))
    y = w.node("Max", y, w.constant(np.finfo(np.float64).min, np.float64))
    yield "float64", case(w.output(cast(w, y, np.float32)))


@family
def quantisation():
    def is_plain(name):
        return name.rpartition("linear")[2] in ("", "_axis")

    yield from node_tests("QuantizeLinear", 1, is_plain)
    yield from node_tests("DequantizeLinear", 1, is_plain)

    def requantised(w, x, scale, zero):
        settings = w.constant(scale, np.float32), w.constant(zero, zero.dtype)
        return w.node("DequantizeLinear", w.node("QuantizeLinear", x, *settings), *settings)

    # As ONNX Runtime's quantiser writes a convolution. Powers of two keep the sums exact.
    for zero in (np.int8(0), np.int8(-7), np.uint8(131)):
        w, random = Writer(), np.random.default_rng(0)
        x = requantised(w, w.input("x", ("n", 8, "h", "w")), 1 / 64, zero)
        scales = 2.0 ** -random.integers(7, 10, 4)
        weight, bias = (
            w.node(
                "DequantizeLinear",
                w.constant(random.integers(-most, most, shape), dtype),
                w.constant(scale, np.float32),
                w.constant([0] * 4, dtype),
                axis=0,
            )
            for most, shape, dtype, scale in (
                (127, (4, 8, 3, 3), np.int8, scales),
                (9000, 4, np.int32, scales / 64),
            )
        )
        yield f"zero point {zero}", case(w.output(w.node("Conv", x, weight, bias)))


@family
def shapes():
    w = Writer()
    x = w.input("x", IMAGE)
    target = w.node("Pad", w.node("Shape", x), w.constant([1, -2]), w.constant(1))
    target = w.node("Pad", target, w.constant([0, 1]), w.constant(-1))
    yield "pad", case(w.output(w.node("Softmax", w.node("Reshape", x, target))))

    w = Writer()
    x = w.input("x", IMAGE)
    repeats = w.node("Pad", size_of(w, x, 0), w.constant([2, 1]), mode="edge")
    yield "pad by the edge", case(w.output(w.node("Tile", x, repeats)))

    # As PyTorch writes repeat_interleave.
    w = Writer()
    x = w.input("x", IMAGE)
    values = w.node("Concat", w.constant([1]), size_of(w, x, 0), axis=0)
    repeats = w.node("OneHot", w.constant([-3]), w.constant(4), values)
    y = w.node("Tile", x, w.node("Reshape", repeats, w.constant([-1])))
    yield "one-hot", case(w.output(y))

    for mode in ("constant", "reflect"):
        w = Writer()
        x = w.input("x", IMAGE, dtype=np.int64, spread=1000)
        y = w.node("Pad", x, w.constant([0, 0, -1, 2, 0, 0, 1, -2]), mode=mode)
        yield f"int64 {mode} crop", case(w.output(y, dtype=np.int64))


def _softmax(x):
    powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


@family
def third_party():
    def mmdeploy(w, op_type, *inputs, **attributes):
        return w.node(op_type, *inputs, domain="mmdeploy", **attributes)

    def standard(write):
        """The third-party node, and the same model with the standard one as its reference."""
        return case(write(True), lambda feeds: run_onnxruntime(write(False).model(), feeds), 1e-4)

    def norm(is_third_party):
        w = Writer(opset=11)
        inputs = w.input("x", ("n", 6, "w")), w.weight(6), w.weight(6)
        op_type, domain = (
            "TRT" * is_third_party + "InstanceNormalization",
            "mmdeploy" * is_third_party,
        )
        return w.output(w.node(op_type, *inputs, domain=domain, epsilon=0.1))

    def scatter(is_third_party):
        w = Writer(opset=11)
        inputs = w.input("x", (4, "w")), w.constant([[3], [1]]), w.input("updates", (2, "w"))
        return w.output(w.node("ScatterND", *inputs, domain="mmdeploy" * is_third_party))

    def volume(attributes, is_third_party):
        w = Writer(opset=11 if is_third_party else 20)
        inputs = w.input("x", ("n", 2, 4, "h", "w")), w.input("grid", ("n", 3, 4, "w", 3))
        if is_third_party:
            return w.output(w.node("GridSample3D", *inputs, align_corners=1, **attributes))
        return w.output(w.node("GridSample", *inputs, align_corners=1, padding_mode="border"))

    yield "instance norm", standard(norm)
    yield "scatter", standard(scatter)
    named, numbered = {"mode": "bilinear", "padding_mode": "border"}, {"padding_mode": 1}
    yield "named volume", standard(functools.partial(volume, named))
    yield "numbered volume", standard(functools.partial(volume, numbered))

    def best_rows(feeds):
        order = np.argsort(-feeds["scores"], 1)[:, :3]
        return [np.stack([rows[each] for rows, each in zip(feeds["x"], order, strict=True)])]

    w = Writer(opset=11)
    _, best = w.node("TopK", w.input("scores", ("n", "w")), w.constant([3]), outputs=2)
    y = mmdeploy(w, "GatherTopk", w.input("x", ("n", "w", 2, 4)), best)
    yield "gather", case(w.output(y), best_rows)

    def priors(feeds):
        places = np.ndindex(len(feeds["rows"]), len(feeds["columns"]))
        return [np.concatenate([feeds["base"] + np.float32([x * 4, y * 8] * 2) for y, x in places])]

    w = Writer(opset=11)
    inputs = w.input("base", (3, 4)), w.input("rows", ("h",)), w.input("columns", ("w",))
    y = mmdeploy(w, "GridPriorsTRT", *inputs, stride_h=8, stride_w=4)
    yield "priors", case(w.output(y), priors)

    def attended_twice(feeds):
        q, k, v, mask = feeds.values()
        first = _softmax(q @ k.transpose(0, 2, 1) / 4 + mask) @ v
        weights = _softmax(first @ k.transpose(0, 2, 1) / 4)
        return [weights @ v, weights]

    w = Writer(opset=11)
    q, k, v = (w.input(name, ("n", "h" if name == "q" else "w", 16)) for name in "qkv")
    op_type, mask = "ScaledDotProductAttentionTRT", w.input("mask", ("h", "w"))
    first, _ = mmdeploy(w, op_type, q, k, v, mask, outputs=2)
    w.output(*mmdeploy(w, op_type, first, k, v, outputs=2))
    yield "attention", case(w, attended_twice, 1e-4)


@family
def scatter():
    def is_reduced(name):
        return not name.endswith(("_axis", "_integer", "_negative_indices", "scatternd"))

    yield from node_tests("ScatterElements", 3, is_reduced)
    yield from node_tests("ScatterND", 3, is_reduced)
    for reduction in ("add", "mul", "max", "min"):
        w = Writer(opset=18)
        x, updates = w.input("x", IMAGE), w.input("updates", ("n", 4, "h2", "w"))
        indices = w.input("indices", ("n", 4, "h2", "w"), dtype=np.int64)
        y = w.node("ScatterElements", x, indices, updates, axis=-2, reduction=reduction)
        yield f"{reduction} of elements", case(w.output(y))

        w = Writer(opset=18)
        x, updates = w.input("x", (7, 8, "w")), w.input("updates", ("n", "h", "w"))
        indices = w.input("indices", ("n", "h", 2), dtype=np.int64)
        y = w.node("ScatterND", x, indices, updates, reduction=reduction)
        yield f"{reduction} of slices", case(w.output(y))

    w = Writer(opset=18)
    indices = w.input("indices", ("h2",), dtype=np.int64)
    counts = w.input("counts", ("h2",), dtype=np.int32, spread=1e8)
    y = w.node("ScatterElements", w.constant([0] * 5, np.int32), indices, counts, reduction="add")
    yield "integers", case(w.output(y, dtype=np.int32))

    w = Writer(opset=18)
    indices = w.input("indices", (2, 30), dtype=np.int64)
    y = w.node("ScatterElements", w.input("x", (2, 5)), indices, w.input("u", (2, 30)), axis=1)
    yield "more updates than elements", case(w.output(y))


@family
def top_k():
    def written(shape, k, **attributes):
        w = Writer()
        # Whole numbers tie often.
        x = w.node("Round", w.input("x", shape, spread=300))
        values, indices = w.node("TopK", *k(w, x), outputs=2, **attributes)
        return case(w.output(values).output(indices, dtype=np.int64))

    def at_most(w, x):
        """As a detector limits its proposals."""
        x = w.node("Flatten", x)
        return x, w.node("Min", size_of(w, x, 1), w.constant([5000]))

    yield "largest", written(("n", 8400), lambda w, x: (x, w.constant([5000])))
    yield "smallest", written((4100, "n"), lambda w, x: (x, w.constant([3841])), axis=0, largest=0)
    yield "at most", written(("n", 50, "h", "w"), at_most)
    yield "sort", written((2, 4500), lambda w, x: (x, size_of(w, x, 1)))


@family
def dft():
    yield from node_tests("DFT", 1)

    def filtered(feeds):
        x = feeds["x"]
        spectrum = np.fft.rfft2(x)
        positive = np.maximum(spectrum.real, 0) + 1j * np.maximum(spectrum.imag, 0)
        return [np.fft.irfft2(positive, x.shape[2:]).astype(x.dtype)[..., None]]

    # As PyTorch writes rfft2 and irfft2, with a Relu for a network between them.
    for opset in (18, 20):
        w = Writer(opset=opset)

        def transform(x, length, axis, w=w, **flags):
            if w.opset < 20:
                return w.node("DFT", x, length, axis=axis, **flags)
            return w.node("DFT", x, length, w.constant(axis), **flags)

        x = w.node("Unsqueeze", w.input("x", IMAGE), w.constant([-1]))
        height, width = (w.node("Gather", w.node("Shape", x), w.constant(a)) for a in (2, 3))
        y = w.node("Relu", transform(transform(x, width, 3, onesided=1), height, 2))
        y = transform(transform(y, "", 2, inverse=1), width, 3, inverse=1, onesided=1)
        yield f"filter of opset {opset}", case(w.output(y), filtered)
