"""Spellings of opsets 15 to 23 that TensorRT 8.6's parser misreads or lacks."""

import numpy as np

from tests.engines.models import Writer


def written():
    """One model with an output for each, since a build costs more than a comparison."""
    w = Writer(opset=21)
    x = w.input("x", ("n", 6, "h", "w"))
    for op_type in ("ReduceMean", "ReduceMax", "ReduceL2", "ReduceSum"):
        w.output(w.node(op_type, x, w.constant([1, -1]), keepdims=0))
    w.output(w.node("ReduceMin", x, w.node("Constant", value_ints=[2])))
    w.output(w.node("ReduceSum", x, w.constant([]), noop_with_empty_axes=1))
    w.output(*w.node("Split", x, axis=3, num_outputs=2, outputs=2))
    w.output(*w.node("Split", w.input("z", (7, 2)), num_outputs=3, outputs=3))
    w.output(w.node("Gelu", x), w.node("Gelu", x, approximate="tanh"), w.node("Mish", x))
    area = w.node("ReduceProd", w.node("Shape", x, start=-2), keepdims=1)
    w.output(w.node("Div", x, w.node("CastLike", area, x)))
    rows = w.node("Concat", w.node("Shape", x, end=2), w.constant([-1]), axis=0)
    w.output(w.node("Trilu", w.node("Reshape", x, rows)))
    w.output(w.node("LayerNormalization", w.node("Transpose", x, perm=[0, 2, 3, 1]), w.weight(6)))
    w.output(w.node("GroupNormalization", x, w.weight(6), w.weight(6), num_groups=2))
    w.output(w.node("InstanceNormalization", x, w.weight(6), w.weight(6)))
    w.output(w.node("ArgMax", x, axis=1), dtype=np.int64)
    return w
