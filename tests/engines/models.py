"""A small writer of test models, whose inputs' extents are formulas in n, h and w."""

import numpy as np
import onnx
from onnx import compose, helper, numpy_helper

import trtgraft

USUAL = {"n": 2, "h": 9, "w": 12}
SMALLEST = {"n": 1, "h": 5, "w": 6}
LARGEST = {"n": 3, "h": 16, "w": 17}

_EXTENTS = {
    "n": lambda n, h, w: n,
    "h": lambda n, h, w: h,
    "w": lambda n, h, w: w,
    "h2": lambda n, h, w: 2 * h,
    "w2": lambda n, h, w: 2 * w,
    "h_plus3": lambda n, h, w: h + 3,
    "w_plus3": lambda n, h, w: w + 3,
}


def extents(shape, sizes):
    return tuple(_EXTENTS[axis](**sizes) if isinstance(axis, str) else axis for axis in shape)


class Writer:
    def __init__(self, dtype=np.float32, opset=17):
        self.dtype = np.dtype(dtype)
        self.opset = opset
        self.nodes, self.weights, self.inputs, self.outputs = [], [], {}, {}

    def input(self, name, shape, *, dtype=None, spread=1.0, centre=0.0):
        self.inputs[name] = (shape, np.dtype(dtype or self.dtype), spread, centre)
        return name

    def constant(self, values, dtype=np.int64):
        name = f"constant{len(self.weights)}"
        self.weights.append(numpy_helper.from_array(np.asarray(values).astype(dtype), name))
        return name

    def weight(self, *shape):
        values = np.random.default_rng(len(self.weights)).standard_normal(shape)
        return self.constant(values / np.sqrt(np.prod(shape[1:])), self.dtype)

    def node(self, op_type, *inputs, outputs=1, name=None, **attributes):
        name = name or f"{op_type}{len(self.nodes)}"
        results = [f"{name}_{index}" for index in range(outputs)]
        self.nodes.append(helper.make_node(op_type, inputs, results, name, **attributes))
        return results[0] if outputs == 1 else results

    def plugin(self, op_type, *inputs, name="plugin", **attributes):
        attributes |= {"domain": "trt.plugins", "plugin_version": "1", "plugin_namespace": ""}
        return self.node(op_type, *inputs, name=name, **attributes)

    def carrier(self, like, *, times=1, plus=0):
        """An empty tensor shaped [0, H * times + plus, W * times + plus] after an NCHW one."""
        size = self.node("Gather", self.node("Shape", like), self.constant([2, 3]))
        size = self.node("Mul", size, self.constant([times]))
        size = self.node("Add", size, self.constant([plus]))
        return self.node("ConstantOfShape", self.node("Concat", self.constant([0]), size, axis=0))

    def conv(self, x, channels_in, channels_out, name=None):
        weight = self.weight(channels_out, channels_in, 3, 3)
        return self.node("Conv", x, weight, pads=[1] * 4, kernel_shape=[3, 3], name=name)

    def output(self, *names, dtype=None):
        self.outputs |= dict.fromkeys(names, np.dtype(dtype or self.dtype))
        return self

    def model(self, sizes=None):
        """With the given sizes, or else with named axes."""
        inputs = [
            _value(name, dtype, extents(shape, sizes) if sizes else shape)
            for name, (shape, dtype, _, _) in self.inputs.items()
        ]
        outputs = [_value(name, dtype, None) for name, dtype in self.outputs.items()]
        graph = helper.make_graph(self.nodes, "test", inputs, outputs, self.weights)
        domains = sorted({node.domain for node in self.nodes} - {""})
        imports = [helper.make_opsetid("", self.opset)]
        imports += [helper.make_opsetid(domain, 1) for domain in domains]
        return helper.make_model(graph, opset_imports=imports, ir_version=9)

    def feeds(self, sizes=USUAL, seed=0):
        random = np.random.default_rng(seed)
        return {
            name: np.asarray(random.normal(centre, spread, extents(shape, sizes))).astype(dtype)
            for name, (shape, dtype, spread, centre) in self.inputs.items()
        }

    def profile(self, low=SMALLEST, usual=USUAL, high=LARGEST):
        return {
            option: {name: extents(shape, sizes) for name, (shape, *_) in self.inputs.items()}
            for option, sizes in (("min_shapes", low), ("opt_shapes", usual), ("max_shapes", high))
        }


def _value(name, dtype, shape):
    return helper.make_tensor_value_info(name, onnx.helper.np_dtype_to_tensor_dtype(dtype), shape)


def engine(model, **options):
    """A session on a quickly built engine, with strict fp32 unless told otherwise."""
    defaults = {"optimization_level": 0, "timing_cache": None, "tf32": False}
    return trtgraft.Session(model, check="off", **defaults | options)


class Together:
    """Several models side by side in one engine, since a build costs more than many runs."""

    def __init__(self, models, profiles=None, **options):
        parts = [compose.add_prefix(model, f"{name}/") for name, model in models.items()]
        whole = parts[0]
        for part in parts[1:]:
            for field in ("node", "input", "output", "initializer"):
                getattr(whole.graph, field).extend(getattr(part.graph, field))
        for corner in next(iter(profiles.values())) if profiles else ():
            options[corner] = _joined({name: each[corner] for name, each in profiles.items()})
        self.session = engine(whole, **options)

    def run(self, feeds):
        """Takes and returns one dictionary for each model."""
        results = {name: {} for name in feeds}
        for key, value in self.session.run(_joined(feeds)).items():
            name, _, output = key.partition("/")
            results[name][output] = value
        return results

    def layers(self, feeds):
        return [layer for layer, _ in self.session.layer_times(_joined(feeds))]


def _joined(parts):
    return {f"{name}/{key}": value for name, part in parts.items() for key, value in part.items()}


def on_cpu(model, feeds, **options):
    with trtgraft.Session(model, "cpu", **options) as session:
        return session.run(feeds)


def assert_close(actual, expected, tolerance=1e-4):
    """Each output within `tolerance` of its own largest magnitude. NaN never passes."""
    assert list(actual) == list(expected)
    for name, wanted in expected.items():
        got = actual[name]
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype), name
        if wanted.dtype.kind in "iub":
            np.testing.assert_array_equal(got, wanted, err_msg=name)
            continue
        got, wanted = got.astype(np.float64), wanted.astype(np.float64)
        bound = tolerance * np.abs(wanted).max(initial=0)
        np.testing.assert_allclose(got, wanted, rtol=0, atol=bound, equal_nan=False, err_msg=name)
