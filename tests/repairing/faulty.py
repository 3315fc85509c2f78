"""A stand-in for TensorRT's faults: the CPU path, with faults planted in its graph."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from onnx.helper import make_node

from onnx_patch import pipeline
from tests.support.onnx_models import make_model, noise
from trtgraft.building.options import BuildOptions
from trtgraft.building.progress import silent
from trtgraft.inputs import resolve_inputs
from trtgraft.searching import door, search


def network(depth=6, branches=2):
    """Residual blocks, then branches that are projected, rearranged, enlarged and joined."""
    nodes, constants, x = [], {"scales": np.float32([1, 1, 2, 2]), "image": [1, 8, 4, 4]}, "x"

    def add(op, name, *inputs, **attributes):
        nodes.append(make_node(op, inputs, [f"{name}_out"], name, **attributes))
        return f"{name}_out"

    def linear(name, x):
        constants[f"{name}.w"] = noise(8, 8, seed=len(nodes)) / 3
        constants[f"{name}.b"] = noise(8, seed=len(nodes))
        return add("Add", f"{name}_bias", add("MatMul", name, x, f"{name}.w"), f"{name}.b")

    for index in range(depth):
        mixed = add("Tanh", f"act{index}", linear(f"mix{index}", x))
        x = add("Add", f"skip{index}", x, mixed)
    maps = []
    for index in range(branches):
        turned = add("Transpose", f"turn{index}", linear(f"head{index}", x), perm=[0, 2, 1])
        image = add("Reshape", f"fold{index}", turned, "image")
        maps.append(add("Resize", f"up{index}", image, "", "scales", mode="linear"))
    nodes.append(make_node("Sum", maps, ["y"], "join"))
    return make_model(nodes, {"x": [1, 16, 8]}, constants=constants)


def plant(monkeypatch, *faults):
    """Each fault changes the graph just before it is exported."""
    export = pipeline.export_model

    def faulty(graph):
        for fault in faults:
            fault(graph, {node.name: node for node in graph.nodes()})
        return export(graph)

    monkeypatch.setattr(pipeline, "export_model", faulty)


def negate(graph, node):
    graph.work_at(node)
    tensor = node.outputs[0]
    graph.add_node("Neg", [graph.detach(tensor)], [tensor], {})


def is_fused(graph, first, second):
    """Whether `second` reads `first` directly, and no one else sees the tensor between them."""
    return graph.sole_consumer(first.outputs[0]) is second


def miscompiles(first, second):
    def fault(graph, nodes):
        if is_fused(graph, nodes[first], nodes[second]):
            negate(graph, nodes[second])

    return fault


def always_wrong(name):
    return lambda graph, nodes: negate(graph, nodes[name])


def wrong_in_fp16(name):
    def fault(graph, nodes):
        if nodes[name].inputs[0].dtype == np.float16:
            negate(graph, nodes[name])

    return fault


def wrong_plugin(name):
    def fault(graph, nodes):
        if plugin := nodes.get(f"{name}/GraftResize"):
            plugin.attrs["mode"] = "nearest"

    return fault


class OnTheCpu(search.Search):
    """Its engines are the CPU path, and their plans name their barriers."""

    def __init__(self, model, inputs, tensorrt, progress):
        super().__init__(model, inputs, None, progress)
        self.on_gpu = tensorrt.can_run() is None
        OnTheCpu.latest = self

    def build(self, *arguments, **keywords):
        made = super().build(*arguments, **keywords)
        return replace(made, plan=repr(made.options.barriers).encode())


def stand_in(monkeypatch):
    """Puts the CPU path in TensorRT's place."""
    tensorrt = SimpleNamespace(can_run=lambda: None)
    monkeypatch.setattr(door, "building_tensorrt", lambda: tensorrt)
    monkeypatch.setattr(door, "runnable_tensorrt", lambda: tensorrt)
    monkeypatch.setattr(door, "Search", OnTheCpu)
    monkeypatch.setattr("trtgraft.tensorrt.find_tensorrt", lambda: "the CPU path")
    return tensorrt


def checked(model, seconds=600, inputs=None, progress=silent, **options):
    """The best candidate, and how many builds it took."""
    given = resolve_inputs(model, BuildOptions(repair_seconds=seconds, **options), inputs)
    with pytest.MonkeyPatch.context() as monkeypatch:
        stand_in(monkeypatch)
        return door.find_engine(model, given, progress).best, len(OnTheCpu.latest.seconds)


def linear_attention():
    """EfficientViT's: sums over all the pixels, which overflow float16, and then their ratio."""
    nodes = [
        make_node("Relu", ["x"], ["keys"], "keys"),
        make_node("Transpose", ["keys"], ["across"], "across", perm=[0, 2, 1]),
        make_node("MatMul", ["keys", "across"], ["summary"], "summary"),
        make_node("MatMul", ["summary", "keys"], ["mixed"], "mixed"),
        make_node("Slice", ["mixed", "first", "last", "rows"], ["values"], "values"),
        make_node("Slice", ["mixed", "last", "end", "rows"], ["total"], "total"),
        make_node("Add", ["total", "tiny"], ["divisor"], "guard"),
        make_node("Div", ["values", "divisor"], ["ratio"], "ratio"),
        make_node("Tanh", ["ratio"], ["y"], "after"),
    ]
    constants = {"first": [0], "last": [3], "end": [4], "rows": [1], "tiny": np.float32(1e-15)}
    return make_model(nodes, {"x": [1, 4, 1024]}, constants=constants), {"x": noise(1, 4, 1024) * 8}
