"""Each Python spec says what the library's operator says."""

import numpy as np
import pytest

from onnx_patch.catalogue import LOWERINGS, import_graph
from onnx_patch.plugin.spec import SPECS, Choice, Integer, Integers, Text
from tests.library.cases import CASES
from tests.onnx_patch.helpers import one_node
from tests.support.library import describe, operator_names
from trtgraft._operator import Operator
from trtgraft.ops._call import call

each_operator = pytest.mark.parametrize("name", operator_names())


def described(name):
    return describe(Operator(name, CASES[name].attributes))


def as_described(name, attribute):
    description = {"name": name, "kind": "reals", "default": [], "low": 0, "high": 0, "choices": []}
    if isinstance(attribute, Text):
        return description | {"kind": "text"}
    if isinstance(attribute, Choice):
        return description | {"kind": "text", "choices": list(attribute.options)}
    description["default"] = np.atleast_1d(attribute.default).tolist()
    if isinstance(attribute, Integer | Integers):
        description |= {"kind": "integers", "low": attribute.least, "high": attribute.most}
    return description


def test_every_operator_has_a_spec_and_a_lowering():
    assert sorted(SPECS) == sorted(LOWERINGS) == sorted(operator_names())


@each_operator
def test_ports(name):
    spec, library = SPECS[name], described(name)
    inputs = [(port.name, port.role.value, port.presence.value) for port in spec.inputs]
    assert inputs == [tuple(port.values()) for port in library["inputs"]]
    outputs = [(port.name, port.role.value) for port in spec.outputs]
    assert outputs == [(port["name"], port["role"]) for port in library["outputs"]]


@each_operator
def test_attributes(name):
    library = {each["name"]: each for each in described(name)["attributes"]}
    del library["optional_inputs"]
    assert {key: as_described(key, each) for key, each in SPECS[name].attributes.items()} == library


@each_operator
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_output_types_and_shapes(name, dtype):
    case = CASES[name]
    arrays = case.inputs(dtype)
    results = call(name, arrays, case.attributes)
    feeds = {f"x{index}": array for index, array in enumerate(arrays)}
    outputs = [f"y{index}" for index in range(len(results))]
    graph = import_graph(one_node(name, feeds, outputs=outputs, **case.attributes))
    inferred = [(tensor.dtype, tuple(tensor.shape)) for tensor in graph.main.outputs]
    assert inferred == [(result.dtype, result.shape) for result in results]
