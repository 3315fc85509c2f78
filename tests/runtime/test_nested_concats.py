"""Concats that extend each other, compared with ONNX Runtime on the untouched file."""

import pytest
from onnx.helper import make_node

from tests.runtime.test_savings import IMAGE, prepared
from tests.support.onnx_models import make_model


@pytest.mark.parametrize(
    ("inputs", "axis", "policy", "left"),
    [
        ("x a b", 1, "all", "inner b"),
        ("x a b", -3, "all", "inner b"),
        ("x a b", 1, "auto", "x a b"),
        ("a x b", 1, "all", "a x b"),
        ("x a b", 2, "all", "x a b"),
    ],
)
def test_a_concat_starts_from_the_one_that_it_extends(inputs, axis, policy, left):
    nodes = [
        make_node("Relu", ["x"], ["a"]),
        make_node("Concat", ["x", "a"], ["inner"], axis=1),
        make_node("Neg", ["x"], ["b"]),
        make_node("Concat", inputs.split(), ["y"], axis=axis),
    ]
    result = prepared(make_model(nodes, IMAGE, ["y", "inner"]), IMAGE, plugins=policy)
    assert [n.input for n in result.model.graph.node if n.output == ["y"]] == [left.split()]
