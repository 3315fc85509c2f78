"""Seeded random graphs of thresholds, gathers and reductions. Every value is a [rows, 4] matrix."""

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from tests.engines.models import Writer

ROWS = 24
STEPS = []


def step(function):
    STEPS.append(function)
    return function


class Random(Writer):
    """A step takes the matrix `x`, and returns matrices. Those of one call have equal rows."""

    def __init__(self, seed, opset=17, rows=ROWS, steps=None):
        super().__init__(opset=opset)
        self.rng = np.random.default_rng(seed)
        self.groups = [[self.input(name, (rows, 4)) for name in "ab"]]
        self.groups.append(threshold(self, "a", self.groups[0]))
        for each in steps or self.rng.choice(STEPS, self.rng.integers(2, 7)):
            group = self.groups[-2 if not steps and self.rng.random() < 0.1 else -1]
            self.groups.append(each(self, self.choice(group), group))
        self.output(*(self.node("Identity", x) for x in self.groups[-1]))

    def choice(self, options):
        return options[self.rng.integers(len(options))]

    def real(self, values):
        return self.constant(values, np.float32)

    def ints(self, *values):
        return self.constant(values)

    def reshape(self, x, *shape):
        return self.node("Reshape", x, self.ints(*shape))

    def column(self, x):
        return self.node("Gather", x, self.constant(self.rng.integers(4)), axis=1)

    def rows(self, x):
        return self.node("Gather", self.node("Shape", x), self.ints(0))

    def mask(self, x):
        return self.node("Greater", self.column(x), self.real(self.rng.uniform(-0.7, 0.7)))

    def places(self, mask):
        return self.node("Gather", self.node("NonZero", mask), self.constant(0))

    def gather(self, group, places):
        return [self.node("Gather", x, places) for x in group]

    def reduce(self, op, x, axis, **attributes):
        if self.opset >= (13 if op == "ReduceSum" else 18):
            return self.node(op, x, self.ints(axis), **attributes)
        return self.node(op, x, axes=[axis], **attributes)

    def branch(self, write):
        outer, self.nodes = self.nodes, list(self.nodes)
        result = helper.make_tensor_value_info(write(), TensorProto.FLOAT, None)
        inner, self.nodes = self.nodes[len(outer) :], outer
        # Names are numbered by the nodes so far.
        self.nodes += [helper.make_node("Identity", ["a"], [f"{n.name}_spare"]) for n in inner]
        return helper.make_graph(inner, "branch", [], [result])

    def cases(self, **sizes):
        """Feeds of which no row passes the first threshold, few, about half and all."""
        for seed, shift in enumerate((-9, -1.3, 0, 9)):
            feeds = self.feeds({"n": 1, "h": ROWS, "w": 1} | sizes, seed)
            yield feeds | {"a": feeds["a"] + np.float32(shift)}


@step
def threshold(w, x, group):
    mask, way = w.mask(x), w.rng.integers(3)
    if way == 0:
        return [w.node("Compress", each, mask, axis=0) for each in group]
    if way == 1:
        places = w.node("Transpose", w.node("NonZero", mask))
        return [w.node("GatherND", each, places) for each in group]
    return w.gather(group, w.places(mask))


@step
def threshold_of_elements(w, x, group):
    places = w.node("NonZero", w.node("Greater", x, w.real(0.6)))
    picked = w.reshape(w.node("GatherND", x, w.node("Transpose", places)), -1, 1)
    (rows,) = w.gather([w.choice(group)], w.node("Gather", places, w.constant(0)))
    return [w.node("Add", rows, picked)]


@step
def arithmetic(w, x, group):
    y = w.node(w.choice(["Add", "Mul", "Sub", "Max"]), x, w.choice(group))
    return [x, w.node(w.choice(["Sin", "Neg", "Softsign"]), y)]


@step
def reduction(w, x, group):
    op = w.choice(["ReduceSum", "ReduceMax", "ReduceMin", "ReduceMean", "ReduceL2", "ReduceProd"])
    total = w.node("Softsign", w.reduce(op, w.node("Sin", x), 0))
    if op in ("ReduceSum", "ReduceL2", "ReduceProd"):
        w.output(total)
    return [x, w.node("Sub", w.choice(group), total)]


@step
def along_rows(w, x, group):
    if w.rng.integers(2):
        return [x, w.node("Softmax", x, axis=0)]
    return [x, w.node("CumSum", x, w.constant(0), reverse=int(w.rng.integers(2)))]


@step
def best_row(w, x, group):
    x = w.node("Concat", x, w.real([[0.1, 0.2, 0.3, 0.4]]), axis=0)
    places = w.node(w.choice(["ArgMax", "ArgMin"]), x, keepdims=0)
    place = w.node("Gather", places, w.constant(1))
    best, last = w.node("Gather", x, place), w.node("Gather", x, w.constant(-1))
    return [x, w.node("Add", w.node("Mul", x, best), last)]


@step
def top_k(w, x, group):
    k = w.node("ReduceMin", w.node("Concat", w.rows(x), w.ints(w.choice([3, 9, 99])), axis=0))
    _, places = w.node("TopK", w.column(x), k, outputs=2, largest=int(w.rng.integers(2)))
    return w.gather(group, places)


@step
def cut(w, x, group):
    end = 2**63 - 1
    start, stop, stride = w.choice(
        [(0, 5, 1), (2, end, 1), (1, -1, 1), (-3, end, 1), (1, end, 2), (-1, -end, -1), (4, 9, 3)]
    )
    edges = [w.ints(each) for each in (start, stop, 0, stride)]
    return [w.node("Slice", each, *edges) for each in group]


@step
def join(w, x, group):
    return [w.node("Concat", w.choice(w.choice(w.groups)), x, axis=0)]


@step
def interleave(w, x, group):
    """The varying axis is not the first, so the rows that count are not together."""
    both = w.node("Concat", *(w.reshape(each, 1, -1, 4) for each in (x, group[0])), axis=0)
    return [w.reshape(both, -1, 4)]


@step
def pad_to_a_fixed_size(w, x, group):
    x = w.node("Slice", x, w.ints(0), w.ints(7), w.ints(0))
    pads = w.node("Concat", w.ints(0, 0), w.node("Sub", w.ints(7), w.rows(x)), w.ints(0), axis=0)
    w.output(w.node("Pad", x, pads, w.real(2)))
    return [x]


@step
def scatter_back(w, x, group):
    places = w.places(w.mask(x))
    updates = w.node("Neg", w.node("Gather", w.choice(group), places))
    return [x, w.node("ScatterND", x, w.reshape(places, -1, 1), updates)]


@step
def products(w, x, group):
    x, y = w.node("Sin", x), w.node("Sin", w.choice(group))
    if w.rng.integers(2):
        return [w.node("MatMul", x, w.node("MatMul", w.node("Transpose", x), y))]
    pairs = w.node("Softmax", w.node("MatMul", x, w.node("Transpose", y)), axis=1)
    return [w.node("MatMul", pairs, y)]


@step
def as_images(w, x, group):
    y = w.node("Conv", w.reshape(x, -1, 1, 2, 2), w.weight(1, 1, 3, 3), pads=[1] * 4)
    sizes = w.node("Concat", w.rows(x), w.ints(1, 4, 4), axis=0)
    amounts = [w.real([1, 1, 2, 2])] if w.rng.integers(2) else [w.real([]), sizes]
    y = w.node("Resize", y, w.real([]), *amounts, mode="linear")
    y = w.node("AveragePool", y, kernel_shape=[2, 2], strides=[2, 2])
    return [x, w.node("Flatten", y)]


@step
def spread(w, x, group):
    shape = w.node("Shape", x)
    tiled = w.node("Tile", w.reshape(w.column(x), -1, 1), w.ints(1, 4))
    half = w.node("ConstantOfShape", shape, value=numpy_helper.from_array(np.float32([0.5])))
    order = w.node("Expand", w.constant([[3, 0, 0, 1]]), shape)
    mixed = w.node("GatherElements", w.choice(group), order, axis=1)
    return [w.node("Sum", tiled, half, mixed)]


@step
def assign_where_masked(w, x, group):
    """As PyTorch writes `x[mask] = y[mask]`."""
    mask = w.node("Greater", x, w.real(0.2))
    spread = w.node("Expand", mask, w.node("Shape", x))
    read, written = (w.node("Transpose", w.node("NonZero", each)) for each in (mask, spread))
    return [w.node("ScatterND", x, written, w.node("GatherND", w.node("Cos", x), read))]


@step
def numbered(w, x, group):
    count = w.node("Gather", w.node("Shape", x), w.constant(0))
    numbers = w.node("Range", w.constant(0), count, w.constant(1))
    numbers = w.node("Cast", w.node("Sub", count, numbers), to=TensorProto.FLOAT)
    return [x, w.node("Div", x, w.reshape(numbers, -1, 1))]


@step
def unless_empty(w, x, group):
    is_empty = w.node("Equal", w.node("Size", x), w.constant(0))
    rows = w.rng.integers(3)
    then = w.branch(lambda: w.node("Identity", w.real(np.ones((rows, 4)))))
    otherwise = w.branch(lambda: w.node("Sub", x, w.reduce("ReduceMax", x, 0)))
    return [w.node("If", is_empty, then_branch=then, else_branch=otherwise)]


@step
def suppress(w, x, group):
    classes = int(w.rng.integers(1, 3))
    scores = w.node("Slice", w.node("Transpose", w.choice(group)), w.ints(0), w.ints(classes))
    settings = [w.ints(w.choice([4, 2**63 - 1])), w.real([0.15]), w.real([0.05])]
    kept = w.node(
        "NonMaxSuppression",
        w.reshape(x, 1, -1, 4),
        w.reshape(scores, 1, classes, -1),
        *settings[: w.rng.integers(2, 4)],
    )
    return w.gather(group, w.node("Gather", kept, w.constant(2), axis=1))


def no_padded_form(w, x, group):
    total = w.node("Einsum", x, x, equation="ij,ik->jk", name="stop")
    return [w.node("MatMul", x, w.node("Softsign", total))]
