import itertools

import numpy as np
import pytest
from onnx.helper import make_node

import onnx_patch
from tests.patterns.checks import export, patched, plugins, refusal
from tests.support.onnx_models import attributes_of, make_model, noise, op_types

torch = pytest.importorskip("torch")
functional = torch.nn.functional

EXPORTERS = pytest.mark.parametrize("dynamo", [False, True], ids=["torchscript", "dynamo"])
VARYING = {0: "batch", 2: "height", 3: "width"}


def pair(*shape):
    return {"a": noise(*shape), "b": noise(*shape, seed=1)}


def square(radius, step=1):
    return list(itertools.product(range(0, 2 * radius * step + 1, step), repeat=2))


def windows(a, b, border=1, corners=None, **padding):
    height, width = a.shape[2:]
    padded = functional.pad(b, [border] * 4, **padding)
    return [padded[:, :, y : y + height, x : x + width] for y, x in corners or square(border)]


def volume(a, b, *arguments, **padding):
    return torch.cat([(a * w).mean(1, True) for w in windows(a, b, *arguments, **padding)], 1)


def channels_last_volume(a, b):
    height, width = a.shape[1:3]
    padded = functional.pad(b, [0, 0, 1, 1, 1, 1])
    costs = [(padded[:, y : y + height, x : x + width] * a).mean(-1, True) for y, x in square(1)]
    return torch.cat(costs, -1)


@EXPORTERS
@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
def test_both_exporters(dynamo, dynamic):
    cases = [pair(2, 4, 6, 7)] + [pair(3, 4, 9, 5), pair(1, 4, 1, 2)] * dynamic
    model = export(volume, cases[0], dynamo=dynamo, dynamic=VARYING if dynamic else None)
    assert op_types(patched(model, cases).model) == ["GraftCorrelation"]


@EXPORTERS
def test_channels_last(dynamo):
    cases = [pair(2, 6, 7, 4), pair(1, 3, 9, 4)]
    axes = {0: "batch", 1: "height", 2: "width"}
    model = patched(
        export(channels_last_volume, cases[0], dynamo=dynamo, dynamic=axes), cases
    ).model
    assert op_types(model) == ["GraftCorrelation"]
    assert attributes_of(model, "GraftCorrelation")["input_layout"] == "NHWC"


@EXPORTERS
def test_deep_in_a_dynamic_network(dynamo):
    halve = torch.nn.Conv2d(3, 3, 3, stride=2, padding=1).requires_grad_(False)

    class Network(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.pyramid = torch.nn.Sequential(halve, halve, halve)

        def forward(self, a, b):
            return volume(self.pyramid(a), self.pyramid(b))

    cases = [pair(2, 3, 32, 40), pair(1, 3, 21, 67)]
    model = export(Network(), cases[0], dynamo=dynamo, dynamic=VARYING)
    assert op_types(patched(model, cases).model) == ["Conv"] * 6 + ["GraftCorrelation"]


def test_warped_operand_in_a_dynamic_network():
    def network(a, b):
        grid = functional.interpolate(functional.avg_pool2d(a[:, :2], 2), scale_factor=2.0)
        warped = functional.grid_sample(b, grid.permute(0, 2, 3, 1), align_corners=False)
        return volume(a, warped)

    cases = [pair(1, 3, 6, 8), pair(2, 3, 10, 4)]
    result = patched(export(network, cases[0], dynamic=VARYING), cases)
    assert plugins(result)["GraftCorrelation"] == 1


@pytest.mark.parametrize(("radius", "step"), [(2, 1), (4, 1), (2, 2)])
def test_any_radius_and_step(radius, step):
    feeds = pair(1, 3, 3, 11)
    model = export(lambda a, b: volume(a, b, radius * step, square(radius, step)), feeds)
    attributes = attributes_of(patched(model, feeds).model, "GraftCorrelation")
    assert (attributes["max_displacement"], attributes["stride2"]) == (radius * step, step)


def negative_ends(a, b):
    padded = functional.pad(b, [1] * 4)
    cuts = [slice(0, -2), slice(1, -1), slice(2, None)]
    return torch.cat([(a * padded[:, :, y, x]).mean(1, True) for y in cuts for x in cuts], 1)


SPELLINGS = {
    "sum": lambda a, b: torch.cat([(w * a).sum(1, True) for w in windows(a, b)], 1),
    "stack": lambda a, b: torch.stack([(a * w).mean(1) for w in windows(a, b)], 1),
    "stack last": lambda a, b: torch.stack([(a * w).mean(1) for w in windows(a, b)], -1),
    "wider border": lambda a, b: volume(a, b, 2, [(y + 1, x + 1) for y, x in square(1)]),
    "negative ends": negative_ends,
    "leaky relu": lambda a, b: functional.leaky_relu(volume(a, b), 0.1),
    "permuted relu": lambda a, b: volume(a, b).permute(0, 2, 3, 1).relu(),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_other_spellings(spelling):
    cases = [pair(2, 4, 6, 7), pair(1, 4, 2, 9)]
    model = export(SPELLINGS[spelling], cases[0], dynamic=VARYING)
    assert op_types(patched(model, cases).model) == ["GraftCorrelation"]


def test_tensorflow_form_with_one_slice_each():
    nodes = [make_node("Pad", ["b", "pads"], ["padded"])]
    constants = {"pads": [0, 1, 1, 0] * 2}
    for i, (y, x) in enumerate(square(1)):
        constants |= {f"start{i}": [0, y, x, 0], f"end{i}": [2**31 - 1, y + 5, x + 6, 2**31 - 1]}
        nodes += [
            make_node("Slice", ["padded", f"start{i}", f"end{i}"], [f"window{i}"]),
            make_node("Mul", ["a", f"window{i}"], [f"product{i}"]),
            make_node("ReduceMean", [f"product{i}"], [f"cost{i}"], axes=[3]),
        ]
    nodes.append(make_node("Concat", [f"cost{i}" for i in range(9)], ["y"], axis=3))
    feeds = pair(2, 5, 6, 4)
    model = make_model(nodes, feeds, constants=constants, opset=13)
    assert op_types(patched(model, feeds).model) == ["GraftCorrelation"]


def one_odd_cost(a, b, odd):
    costs = [(a * window).mean(1, True) for window in windows(a, b)]
    return torch.cat([*costs[:-1], odd(windows(a, b)[-1])], 1)


def one_row(a, b):
    return torch.cat([(a * w[:, :, :1]).mean(1, True) for w in windows(a, b)], 1)


NEAR_MISSES = {
    "missing": (lambda a, b: volume(a, b, 1, square(1)[:-1]), "whole centred square"),
    "repeated": (lambda a, b: volume(a, b, 1, [*square(1)[:4], (0, 0), *square(1)[5:]]), "square"),
    "by column": (lambda a, b: volume(a, b, 1, [c[::-1] for c in square(1)]), "row by row"),
    "reversed": (lambda a, b: volume(a, b, 1, square(1)[::-1]), "row by row"),
    "off centre": (lambda a, b: volume(a, b, 2, square(1)), "centred"),
    "reflected": (lambda a, b: volume(a, b, mode="reflect"), "zeros"),
    "padded with ones": (lambda a, b: volume(a, b, value=1.0), "zeros"),
    "one sum": (lambda a, b: one_odd_cost(a, b, lambda w: (a * w).sum(1, True)), "not all"),
    "one stranger": (lambda a, b: one_odd_cost(a, b, lambda w: (b * w).mean(1, True)), "not all"),
    "broadcast row": (one_row, "own size"),
    "broadcast channel": (lambda a, b: volume(a[:, :1], b), "shapes"),
    "larger second": (lambda a, b: volume(a[:, :, :4], b), "shapes"),
}


@pytest.mark.parametrize("miss", NEAR_MISSES)
def test_near_miss_is_kept(miss):
    function, reason = NEAR_MISSES[miss]
    feeds = pair(2, 4, 6, 7)
    result = patched(export(function, feeds), feeds)
    assert "GraftCorrelation" not in plugins(result)
    assert reason in refusal(result, "cost_volume")


def test_operands_declared_with_sizes_of_their_own_are_kept():
    model = export(volume, pair(1, 2, 5, 5), dynamic=VARYING)
    model.graph.input[1].type.tensor_type.shape.dim[2].dim_param = "other_height"
    result = patched(model, {"a": noise(1, 2, 4, 5), "b": noise(1, 2, 7, 5)})
    assert "shapes" in refusal(result, "cost_volume")


def test_inner_tensors_that_are_read_elsewhere_survive():
    def network(a, b):
        costs = [(a * window).mean(1, True) for window in windows(a, b)]
        whole = torch.cat(costs, 1)
        return whole.relu(), costs[3], whole

    feeds = pair(1, 3, 4, 5)
    result = patched(export(network, feeds), feeds)
    assert op_types(result.model).count("ReduceMean") == plugins(result)["GraftCorrelation"] == 1
    assert "needed elsewhere" in refusal(result, "activation")


def test_policy_and_types():
    feeds = pair(1, 3, 4, 5)
    assert not plugins(onnx_patch.patch(export(volume, feeds), "required"))
    doubles = {name: array.astype(np.float64) for name, array in feeds.items()}
    assert "float64" in refusal(onnx_patch.patch(export(volume, doubles)), "cost_volume")
