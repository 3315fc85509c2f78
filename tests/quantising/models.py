"""Small networks, and photographs to calibrate on."""

import numpy as np
from onnx.helper import make_node
from PIL import Image

from tests.support.onnx_models import make_model, noise

_PHOTOGRAPHS = ("astronaut", "chelsea", "coffee", "rocket", "hubble_deep_field", "retina")


class Network:
    """Each node's result has the node's name and `_out`."""

    def __init__(self):
        self.nodes, self.constants = [], {}

    def add(self, op, name, *inputs, **attributes):
        self.nodes.append(make_node(op, inputs, [f"{name}_out"], name, **attributes))
        return f"{name}_out"

    def conv(self, name, x, inputs=16, outputs=16, *, relu=True, group=1):
        weight = noise(outputs, inputs // group, 3, 3, seed=len(self.nodes))
        self.constants[f"{name}.w"] = weight / np.float32(np.sqrt(weight[0].size))
        self.constants[f"{name}.b"] = noise(outputs, seed=len(self.nodes)) / 10
        y = self.add("Conv", name, x, f"{name}.w", f"{name}.b", pads=[1] * 4, group=group)
        return self.add("Relu", f"{name}_relu", y) if relu else y

    def linear(self, name, x, inputs, outputs):
        weight = noise(inputs, outputs, seed=len(self.nodes))
        self.constants[f"{name}.w"] = weight / np.float32(np.sqrt(inputs))
        return self.add("MatMul", name, x, f"{name}.w")

    def model(self, last, shape=(1, 16, 8, 8), opset=17):
        nodes = [*self.nodes, make_node("Identity", [last], ["y"], "end")]
        return make_model(nodes, {"x": list(shape)}, constants=self.constants, opset=opset)


def residual(outlier=1.0, **keywords):
    """One channel between `a` and `b` is so many times the others, which changes no result."""
    net = Network()
    x = net.conv("stem", "x")
    inner = net.conv("b", net.conv("a", x), relu=False)
    net.constants["a.w"][0] *= outlier
    net.constants["a.b"][0] *= outlier
    net.constants["b.w"][:, 0] /= outlier
    x = net.add("Relu", "joined", net.add("Add", "sum", inner, x))
    return net.model(net.conv("head", net.conv("c", x), relu=False), **keywords)


def split_and_joined():
    """A block of today's detectors: SiLUs, a split, a residual sum, and all parts side by side."""
    net = Network()

    def layer(name, x, inputs, outputs):
        y = net.conv(name, x, inputs, outputs, relu=False)
        return net.add("Mul", f"{name}_silu", y, net.add("Sigmoid", f"{name}_gate", y))

    wide = layer("stem", "x", 16, 64)
    net.nodes.append(make_node("Split", [wide], ["left", "right"], "split", axis=1))
    y = net.add("Add", "sum", "right", layer("b", layer("a", "right", 32, 16), 16, 32))
    y = layer("mix", net.add("Concat", "join", "left", "right", y, axis=1), 96, 32)
    return net.model(net.conv("head", y, 32, relu=False))


def with_products():
    net = Network()
    x = net.add("Transpose", "turn", net.conv("b", net.conv("a", "x")), perm=[0, 2, 3, 1])
    x = net.linear("down", net.add("Relu", "act", net.linear("up", x, 16, 64)), 64, 16)
    return net.model(net.linear("head", x, 16, 16))


def samples(count=12, shape=(1, 16, 8, 8), seed=0):
    return [{"x": noise(*shape, seed=seed + index)} for index in range(count)]


def crops(count, seed):
    """Squares from scikit-image's photographs, as pictures of 224 pixels."""
    from skimage import data

    random = np.random.default_rng(seed)
    photographs = [getattr(data, name)() for name in _PHOTOGRAPHS]
    for _ in range(count):
        pixels = photographs[random.integers(len(photographs))]
        side = int(min(pixels.shape[:2]) * random.uniform(0.5, 1))
        top, left = (random.integers(size - side + 1) for size in pixels.shape[:2])
        yield Image.fromarray(pixels[top : top + side, left : left + side]).resize((224, 224))


def write_crops(folder, count, seed=0):
    folder.mkdir()
    for index, picture in enumerate(crops(count, seed)):
        picture.save(folder / f"{index:03}.jpg", quality=95)
    return folder
