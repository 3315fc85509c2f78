import contextlib
import functools
import itertools
import random

import numpy as np
import onnx
import pytest
from onnx.helper import make_graph, make_node, make_tensor_value_info

import onnx_patch
import trtgraft
from onnx_patch.ops.correlation_lookup import pyramid
from tests.onnx_patch.test_damaged_models import damage
from tests.patterns.checks import assert_same, export, patched, plugins, spanning
from tests.support.onnx_models import noise, op_types, run_onnxruntime
from trtgraft.building.options import BuildOptions
from trtgraft.building.preparation import prepare

torch = pytest.importorskip("torch")
raft = pytest.importorskip("torchvision.models.optical_flow.raft")

from torch.nn import functional  # noqa: E402

NAME = "GraftCorrelationLookup"
DYNAMIC = {0: "n", 2: "h", 3: "w"}
LEVELS, RADIUS = 3, 2


def feeds(batch=2, height=9, width=12):
    shapes = {"first": 8, "second": 8, "flow": 2}
    return {
        name: noise(batch, channels, height, width, seed=seed) * 2
        for seed, (name, channels) in enumerate(shapes.items())
    }


def two_updates(look_up, flow):
    """As in a model, the first looks around the pixels themselves."""
    start = raft.make_coords_grid(flow.shape[0], *flow.shape[2:])
    return look_up(start), look_up(start + flow)


def torchvisions(first, second, flow):
    block = raft.CorrBlock(num_levels=LEVELS, radius=RADIUS)
    block.build_pyramid(first, second)
    return two_updates(block.index_pyramid, flow)


def sample(maps, x, y, aligned=True, **modes):
    height, width = maps.shape[2:]
    if aligned:
        x, y = 2 * x / (width - 1) - 1, y if height == 1 else 2 * y / (height - 1) - 1
    else:
        x, y = (2 * x + 1) / width - 1, (2 * y + 1) / height - 1
    return functional.grid_sample(maps, torch.cat([x, y], -1), align_corners=aligned, **modes)


def original(
    first,
    second,
    flow,
    *,
    order="ij",
    step=1,
    ratio=2,
    pool=functional.avg_pool2d,
    late=True,
    **how,
):
    """The paper's code divides the centres anew for each level. The keywords vary it."""
    batch, channels, height, width = first.shape
    volume = first.flatten(2).transpose(1, 2) @ second.flatten(2) / channels**0.5
    levels = [volume.reshape(batch * height * width, 1, height, width)]
    for _ in range(1, LEVELS):
        levels.append(pool(levels[-1], 2))
    steps = torch.linspace(-RADIUS, RADIUS, 2 * RADIUS + 1) * step
    window = torch.stack(torch.meshgrid(steps, steps, indexing=order), -1)[None]

    def look_up(centres):
        centres, parts = centres.permute(0, 2, 3, 1), []
        for index, maps in enumerate(levels):
            grid = centres.reshape(batch * height * width, 1, 1, 2) / ratio**index + window
            parts.append(
                sample(maps, *grid.split([1, 1], -1), **how).view(batch, height, width, -1)
            )
        if late:
            return torch.cat(parts, -1).permute(0, 3, 1, 2).float()
        return torch.cat([part.permute(0, 3, 1, 2) for part in parts], 1)

    return two_updates(look_up, flow)


def stereo(first, second, flow):
    batch, channels, height, width = first.shape
    volume = torch.einsum("aijk,aijh->ajkh", first, second) / channels**0.5
    levels = [volume.reshape(batch * height * width, 1, 1, width)]
    for _ in range(1, LEVELS):
        levels.append(functional.avg_pool2d(levels[-1], [1, 2]))
    steps = torch.linspace(-RADIUS, RADIUS, 2 * RADIUS + 1).view(-1, 1)

    def look_up(centres):
        columns, parts = centres[:, :1].permute(0, 2, 3, 1), []
        for index, maps in enumerate(levels):
            x = steps + columns.reshape(batch * height * width, 1, 1, 1) / 2**index
            parts.append(sample(maps, x, torch.zeros_like(x)).view(batch, height, width, -1))
        return torch.cat(parts, -1).permute(0, 3, 1, 2)

    return two_updates(look_up, flow)


@functools.cache
def exported(function, dynamo=False, dynamic=False):
    return export(function, feeds(), dynamo=dynamo, dynamic=DYNAMIC if dynamic else None)


def assert_found(model, cases):
    result = patched(model, cases, profile=spanning(cases))
    assert plugins(result) == {NAME: 2}
    assert "GridSample" not in op_types(result.model)
    lowered = onnx_patch.lower(result.model)
    assert_same(run_onnxruntime(lowered, cases[-1]), run_onnxruntime(model, cases[-1]))
    return result


@pytest.mark.parametrize(
    ("function", "dynamo", "dynamic"),
    [
        *itertools.product([torchvisions, original, stereo], [False], [False, True]),
        (torchvisions, True, True),
        (stereo, True, False),
    ],
)
def test_every_spelling(function, dynamo, dynamic):
    cases = [feeds(), feeds(1, 13, 11)] if dynamic else [feeds()]
    result = assert_found(exported(function, dynamo, dynamic), cases)
    # The features are pooled, and each level is their product.
    assert op_types(result.model).count("MatMul") == (0 if function is stereo else LEVELS)


@pytest.mark.parametrize(
    "changes", [{"late": False}, {"aligned": False}, {"pool": functional.max_pool2d}]
)
def test_other_spellings_and_pyramids(changes):
    assert_found(export(functools.partial(original, **changes), feeds()), [feeds()])


@pytest.mark.parametrize("dynamic", [False, True])
def test_products_on_demand(monkeypatch, dynamic):
    monkeypatch.setattr(pyramid, "_MOST_STORED", 2 * 108**2 - 1)
    model, cases = exported(torchvisions, False, dynamic), [feeds()]
    if dynamic:
        # Only the largest shapes are too large.
        sizes = {"min_shapes": (1, 8, 8), "opt_shapes": (1, 9, 12), "max_shapes": (2, 13, 12)}
        profile = {
            key: {name: x.shape for name, x in feeds(*size).items()} for key, size in sizes.items()
        }
        model = prepare(model, BuildOptions(**profile), None).model
        cases.append(feeds(1, 13, 11))
    result = onnx_patch.patch(model)
    counts = [op_types(result.model).count(op) for op in (NAME, "MatMul", "AveragePool")]
    assert counts == [2, 0, LEVELS - 1]
    lowered = onnx_patch.lower(result.model)
    with trtgraft.Session(result.model, device="cpu") as session:
        for case in cases:
            expected = run_onnxruntime(exported(torchvisions, False, dynamic), case)
            assert_same(list(session.run(case).values()), expected)
            assert_same(run_onnxruntime(lowered, case), expected)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"order": "xy"}, "column by column"),
        ({"step": 2}, "steps of one pixel"),
        ({"ratio": 2.01}, "level 1"),
        ({"padding_mode": "border"}, "border padding"),
        ({"mode": "nearest"}, "nearest samples"),
    ],
    ids=str,
)
def test_near_misses_are_reported(changes, reason):
    result = onnx_patch.patch(export(functools.partial(original, **changes), feeds()))
    assert NAME not in plugins(result)
    entries = [entry for entry in result.report.entries if entry.rule == "correlation_lookup"]
    assert [reason in entry.reason for entry in entries] == [True, True]


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_grid_scaled_for_other_corners_is_reported(dynamic):
    model = onnx.ModelProto()
    model.CopyFrom(exported(original, False, dynamic))
    for attribute in (each for node in model.graph.node for each in node.attribute):
        if attribute.name == "align_corners":
            attribute.i = 0
    assert NAME not in plugins(onnx_patch.patch(model))


@pytest.mark.parametrize("most", [0, pyramid._MOST_STORED])
def test_a_lookup_in_a_subgraph_shares_the_pyramid_outside(monkeypatch, most):
    monkeypatch.setattr(pyramid, "_MOST_STORED", most)
    model = onnx.ModelProto()
    model.CopyFrom(exported(original))
    graph, (early, late) = model.graph, (each.name for each in model.graph.output)
    # From the sum with the flow onwards, the nodes are the second update's.
    start = next(
        i for i, node in enumerate(graph.node) if "flow" in node.input and node.op_type == "Add"
    )

    def branch(nodes, result):
        ending = make_node("Identity", [result], [f"{result}/branch"])
        output = make_tensor_value_info(ending.output[0], onnx.TensorProto.FLOAT, None)
        return make_graph([*nodes, ending], result, [], [output])

    branches = {"then_branch": branch(graph.node[start:], late), "else_branch": branch([], early)}
    del graph.node[start:]
    graph.node.append(make_node("If", ["again"], ["chosen"], **branches))
    graph.input.append(make_tensor_value_info("again", onnx.TensorProto.BOOL, []))
    graph.output[1].name = "chosen"
    case, result = feeds() | {"again": np.array(True)}, onnx_patch.patch(model, "all")
    assert [e.replaced for e in result.report.entries if e.rule == "correlation_lookup"] == [
        True
    ] * 2
    assert op_types(result.model).count("AveragePool") == LEVELS - 1
    assert_same(run_onnxruntime(onnx_patch.lower(result.model), case), run_onnxruntime(model, case))


def test_a_damaged_lookup_gives_a_model_or_a_model_error():
    chance, found = random.Random(0), 0
    for _ in range(40):
        model = onnx.ModelProto()
        model.CopyFrom(exported(original))
        damage(model, chance)
        with contextlib.suppress(onnx_patch.ModelError):
            found += NAME in plugins(onnx_patch.patch(model))
    assert found > 3
