"""However a model is damaged, the answer is a model or a `ModelError`, never another exception."""

import contextlib
import functools
import random

import numpy as np
import onnx
import pytest

import onnx_patch
from tests.onnx_patch.samples import NAMES, sample
from tests.onnx_patch.test_stored_models import FOLDER, PLUGINS

ROUNDS = 15
_VALUES = (0, -1, 7, 2**40, 0.5, float("nan"), "odd", [0], [-3, 9], [1, 1, 1], [0.5, 0.0], ["a"])
_ACTIONS = (
    functools.partial(onnx_patch.patch, plugins="all"),
    onnx_patch.patch,
    functools.partial(onnx_patch.lower, target="tensorrt"),
    functools.partial(onnx_patch.convert_precision, precision="fp16"),
    onnx_patch.position_nodes,
)


def damage(model: onnx.ModelProto, chance: random.Random) -> None:
    graph = model.graph
    node, tensor = chance.choice(graph.node), chance.choice(graph.input).type.tensor_type
    kind = chance.randrange(10)
    if kind < 2 and node.attribute:
        attribute = chance.choice(node.attribute)
        attribute.CopyFrom(onnx.helper.make_attribute(attribute.name, chance.choice(_VALUES)))
    elif kind == 2:
        field = chance.choice([node.attribute, node.input, node.output, tensor.shape.dim])
        del field[-1:]
    elif kind == 3 and node.input:
        node.input[chance.randrange(len(node.input))] = chance.choice(["", graph.input[0].name])
    elif kind == 4 and tensor.shape.dim:
        chance.choice(tensor.shape.dim).dim_value = chance.choice([0, 1, -1, 2**40])
    elif kind == 5 and tensor.shape.dim:
        chance.choice(tensor.shape.dim).dim_param = "n"
    elif kind == 6:
        tensor.ClearField("shape")
    elif kind == 7:
        tensor.elem_type = chance.choice([0, 2, 7, 8, 10, 11, 16, 999])
    elif kind == 8 and graph.initializer:
        weight = chance.choice(graph.initializer)
        values = np.array(chance.choice(_VALUES))
        values = np.resize(values, weight.dims) if chance.random() < 0.5 else values
        weight.CopyFrom(onnx.numpy_helper.from_array(values, weight.name))
    else:
        model.opset_import[0].version = chance.choice([7, 10, 11, 13, 18, 99])


@pytest.mark.parametrize("name", [*NAMES, *PLUGINS])
def test_only_model_errors_escape(name):
    chance = random.Random(name)
    for _ in range(ROUNDS):
        model = sample(name)[0] if name in NAMES else onnx.load(FOLDER / f"{name}.onnx")
        for _ in range(chance.randint(1, 2)):
            damage(model, chance)
        with contextlib.suppress(onnx_patch.ModelError):
            chance.choice(_ACTIONS)(model)
