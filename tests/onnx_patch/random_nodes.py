"""Random single nodes. Each recipe gives inputs and attributes, and not all are valid.

An input that is a list is a setting, and stays constant. Arrays are data, and None is left out.
"""

import numpy as np


class Draw:
    def __init__(self, seed):
        self.random = np.random.default_rng(seed)

    def int(self, low, high):
        return int(self.random.integers(low, high + 1))

    def ints(self, count, low, high):
        return [self.int(low, high) for _ in range(count)]

    def one(self, *choices):
        return choices[self.int(0, len(choices) - 1)]

    def some(self, **attributes):
        return {name: value for name, value in attributes.items() if self.int(0, 1)}

    def shape(self, low=1, high=4):
        return [self.one(1, 1, 2, 3, 4, 5) for _ in range(self.int(low, high))]

    def data(self, shape=None, dtype=np.float32):
        values = self.random.integers(-9, 10, self.shape() if shape is None else shape)
        if dtype == np.bool_:
            return np.asarray(values > 0)
        return np.asarray(values / 2 if dtype == np.float32 else values, dtype)

    def within(self, shape):
        """A shape that broadcasts to `shape`."""
        return [self.one(1, extent, extent) for extent in shape[self.int(0, len(shape)) :]]

    def axis(self, rank):
        return self.int(-rank, rank - 1)

    def axes(self, rank, fewest=0):
        chosen = self.random.permutation(rank)[: self.int(fewest, rank)]
        return [int(axis) - self.one(0, rank) for axis in chosen]


def broadcasting(count, *dtypes):
    def recipe(draw):
        shape, dtype = draw.shape(), draw.one(*dtypes)
        return [draw.data(draw.within(shape), dtype) for _ in range(count)], {}

    return recipe


def where(draw):
    shape = draw.shape()
    return [draw.data(draw.within(shape), kind) for kind in (np.bool_, np.int64, np.int64)], {}


def modulus(draw):
    (a, b), _ = broadcasting(2, np.int64)(draw)
    return [a, np.where(b == 0, 3, b)], draw.some(fmod=1)


def einsum(draw):
    extents = dict(zip("abcd", draw.shape(4, 4), strict=True))
    batch, has_batch = draw.shape(1, 2), draw.one(False, False, True)
    terms, arrays = [], []
    for _ in range(draw.int(1, 3)):
        letters = "".join(draw.random.permutation(list(extents))[: draw.int(1, 3)])
        shape = [draw.one(1, extents[letter], extents[letter]) for letter in letters]
        terms.append("..." * has_batch + letters)
        arrays.append(draw.data([draw.one(1, n) for n in batch] * has_batch + shape))
    used = sorted(set("".join(terms)) - {"."})
    kept = "".join(draw.random.permutation(used)[: draw.int(0, len(used))])
    result = draw.one("", *[f" -> {'...' * has_batch}{kept}"] * 3)
    return arrays, {"equation": ",".join(terms) + result}


def matmul(draw):
    batch, (m, k, n) = draw.shape(0, 2), draw.shape(3, 3)
    left, right = [*draw.within(batch), m, k], [*draw.within(batch), k, n]
    return [draw.data(draw.one(left, left, [k])), draw.data(draw.one(right, right, [k]))], {}


def gemm(draw):
    (m, k, n), (a, b) = draw.shape(3, 3), draw.ints(2, 0, 1)
    left, right = draw.data([k, m] if a else [m, k]), draw.data([n, k] if b else [k, n])
    return [left, right, draw.data(draw.within([m, n]))], {"transA": a, "transB": b}


def concat(draw):
    shape = draw.shape()
    axis = draw.axis(len(shape))
    arrays = []
    for _ in range(draw.int(1, 3)):
        shape[axis] = draw.int(0, 3)
        empty = [draw.one(0, extent, extent + 1) for extent in shape]
        empty[draw.axis(len(shape))] = 0
        arrays.append(draw.data(draw.one(shape, shape, empty)))
    return arrays, {"axis": axis}


def squeeze(draw):
    x = draw.data()
    ones = [axis for axis in draw.axes(x.ndim) if x.shape[axis] == 1]
    return [x, draw.one(None, [], ones, ones)], {}


def unsqueeze(draw):
    x, count = draw.data(), draw.int(0, 2)
    return [x, draw.axes(x.ndim + count, count)[:count]], {}


def reshape(draw):
    x = draw.data()
    target = [int(extent) for extent in draw.random.permutation(x.shape)]
    target[draw.axis(x.ndim)] = draw.one(-1, 0)
    return [x, draw.one(target, [0, -1], [-1], [1, *target])], draw.some(allowzero=1)


def cut(draw):
    x = draw.data()
    axes = draw.axes(x.ndim, 1)
    starts, ends = (
        [draw.one(draw.int(-6, 6), draw.int(-2, 2), 2**63 - 1, -(2**63), 2**31 - 1) for _ in axes]
        for _ in range(2)
    )
    return [x, starts, ends, axes, [draw.one(1, 1, 2, 3, -1, -2) for _ in axes]], {}


def gather(draw):
    x = draw.data()
    axis = draw.axis(x.ndim)
    return [x, draw.data(draw.shape(0, 2), np.int64) % x.shape[axis] - 1], {"axis": axis}


def gather_elements(draw):
    x = draw.data()
    indices = np.zeros([draw.int(1, extent) for extent in x.shape], np.int64)
    return [x, indices], {"axis": draw.axis(x.ndim)}


def gather_nd(draw):
    x, batch = draw.data(draw.shape(2, 4)), draw.int(0, 1)
    shape = [*x.shape[:batch], *draw.shape(0, 2), draw.int(1, x.ndim - batch)]
    return [x, np.zeros(shape, np.int64)], {"batch_dims": batch}


def window(op):
    def recipe(draw):
        count, group = draw.int(1, 2), draw.int(1, 2)
        kernel, strides = draw.ints(count, 1, 4), draw.ints(count, 1, 3)
        x = draw.data([draw.int(1, 2), 2 * group, *draw.ints(count, 1, 9)])
        padding = draw.one(
            {},
            {"pads": [draw.int(0, size - 1) for size in kernel * 2]},
            {"auto_pad": draw.one("VALID", "SAME_UPPER", "SAME_LOWER")},
        )
        attributes = padding | draw.some(strides=strides, dilations=draw.ints(count, 1, 2))
        if op == "Pool":
            # A window beyond the input is an error, for which ONNX Runtime makes up an extent.
            x = draw.data([*x.shape[:2], *(2 * size + draw.int(-1, 5) for size in kernel)])
            return [x], attributes | {"kernel_shape": kernel} | draw.some(ceil_mode=1)
        if op == "Conv":
            return [x, draw.data([3 * group, 2, *kernel])], attributes | {"group": group}
        extra = [draw.int(0, stride - 1) for stride in attributes.get("strides", [1] * count)]
        attributes |= draw.some(output_padding=extra, output_shape=draw.ints(count, 1, 12))
        return [x, draw.data([2 * group, 3, *kernel])], attributes | {"group": group}

    return recipe


def reduce(draw):
    x = draw.data(dtype=draw.one(np.float32, np.int64))
    return [x, draw.one(None, draw.axes(x.ndim))], draw.some(keepdims=0, noop_with_empty_axes=1)


def along_an_axis(**more):
    def recipe(draw):
        x = draw.data()
        return [x], draw.some(axis=draw.axis(x.ndim), **more)

    return recipe


def split(draw):
    x = draw.data()
    axis = draw.axis(x.ndim)
    first = draw.int(0, x.shape[axis])
    sizes = draw.one(None, [first, x.shape[axis] - first])
    return [x, sizes], {"axis": axis} | ({} if sizes else {"num_outputs": 2})


def top_k(draw):
    x = draw.data()
    axis = draw.axis(x.ndim)
    return [x, [draw.int(0, x.shape[axis])]], {"axis": axis}


def pad(draw):
    x = draw.data()
    axes = draw.axes(x.ndim, 1)
    return [x, draw.ints(2 * len(axes), -1, 3), None, axes], draw.some(mode="edge")


def resize(draw):
    x, axes = draw.data([1, 2, *draw.ints(2, 1, 12)]), [2, 3]
    if draw.int(0, 1):
        scales = [draw.one(0.3, 0.5, 0.7, 1.0, 1.1, 1.5, 2.0, 1 / 3, 5 / 3) for _ in axes]
        return [x, None, [1.0, 1.0, *scales]], {}
    policy = draw.one("stretch", "not_larger", "not_smaller")
    return [x, None, None, draw.ints(2, 1, 9)], {"axes": axes, "keep_aspect_ratio_policy": policy}


def blocks(draw, channels, side):
    shape = [1, channels * draw.int(1, 2), *(side * extent for extent in draw.shape(2, 2))]
    return [draw.data(shape)], {"blocksize": 2}


def layer_norm(draw):
    x = draw.data()
    axis = draw.axis(x.ndim)
    return [x, draw.data(x.shape[axis:])], {"axis": axis}


def with_rank(recipe):
    def with_data(draw):
        x = draw.data()
        settings, attributes = recipe(draw, x.ndim)
        return [x, *settings], attributes

    return with_data


def count(draw):
    dtype = draw.one(np.int64, np.float32)
    return [draw.data([], dtype), draw.data([], dtype), np.array(draw.one(1, 1, 2, -3), dtype)], {}


NUMBERS = (np.float32, np.int64)
RECIPES = {
    **dict.fromkeys(("Ceil", "Floor", "Reciprocal", "Round", "Sqrt"), broadcasting(1, np.float32)),
    **dict.fromkeys(("Abs", "Identity", "Neg", "Size"), broadcasting(1, *NUMBERS)),
    **dict.fromkeys(("Add", "Mul", "Sub", "Equal", "Greater", "Less"), broadcasting(2, *NUMBERS)),
    **dict.fromkeys(("GreaterOrEqual", "LessOrEqual"), broadcasting(2, *NUMBERS)),
    **dict.fromkeys(("Pow", "PRelu"), broadcasting(2, np.float32)),
    **dict.fromkeys(("Max", "Min", "Sum"), broadcasting(3, np.float32)),
    **dict.fromkeys(("And", "Or"), broadcasting(2, np.bool_)),
    **dict.fromkeys(("AveragePool", "LpPool", "MaxPool"), window("Pool")),
    **dict.fromkeys(("ReduceMax", "ReduceMean", "ReduceMin", "ReduceProd", "ReduceSum"), reduce),
    "ArgMax": along_an_axis(keepdims=0),
    "Cast": lambda draw: ([draw.data()], {"to": draw.one(6, 7, 9, 11)}),
    "CastLike": lambda draw: ([draw.data(), draw.data(dtype=np.int64)], {}),
    "Concat": concat,
    "ConstantOfShape": lambda draw: ([draw.ints(draw.int(0, 3), 0, 3)], {}),
    "Conv": window("Conv"),
    "ConvTranspose": window("ConvTranspose"),
    "DepthToSpace": lambda draw: blocks(draw, 4, 1),
    "Div": lambda draw: (modulus(draw)[0], {}),
    "Einsum": einsum,
    "Expand": lambda draw: ([draw.data(draw.within(s := draw.shape())), draw.within(s)], {}),
    "Flatten": along_an_axis(),
    "Gather": gather,
    "GatherElements": gather_elements,
    "GatherND": gather_nd,
    "Gemm": gemm,
    "GlobalAveragePool": lambda draw: ([draw.data(draw.shape(3, 4))], {}),
    "LayerNormalization": layer_norm,
    "MatMul": matmul,
    "Mod": modulus,
    "Not": broadcasting(1, np.bool_),
    "Pad": pad,
    "Range": count,
    "Reshape": reshape,
    "Resize": resize,
    "Shape": lambda draw: ([draw.data()], draw.some(start=draw.int(-5, 5), end=draw.int(-5, 5))),
    "Slice": cut,
    "Softmax": along_an_axis(),
    "SpaceToDepth": lambda draw: blocks(draw, 1, 2),
    "Split": split,
    "Squeeze": squeeze,
    "Tile": with_rank(lambda draw, rank: ([draw.ints(rank, 0, 3)], {})),
    "TopK": top_k,
    "Transpose": with_rank(
        lambda draw, rank: ([], draw.some(perm=draw.random.permutation(rank).tolist()))
    ),
    "Unsqueeze": unsqueeze,
    "Where": where,
}
