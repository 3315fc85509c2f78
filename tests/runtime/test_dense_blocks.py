"""Dense blocks without their Concats, compared with ONNX Runtime on the untouched file."""

import pytest
from onnx.helper import make_node

from tests.patterns.checks import export
from tests.runtime.test_preparation import VERSIONS
from tests.runtime.test_savings import IMAGE, SAME, prepared
from tests.support.onnx_models import make_model, noise, op_types
from trtgraft.building.options import BuildOptions
from trtgraft.building.preparation import prepare


def dense(reads=("x", "x r0", "x r0 r1"), last=SAME, outputs=(), shape=(2, 4, 9, 12)):
    """Each convolution reads the Concat of some tensors, and writes `r` with its number."""
    nodes, constants = [], {}
    for i, parts in enumerate(map(str.split, reads)):
        constants |= {f"w{i}": noise(4, 4 * len(parts), 3, 3) / 6, f"b{i}": noise(4, seed=i)}
        if i:
            nodes.append(make_node("Concat", parts, [f"all{i}"], f"concat{i}", axis=1))
        inputs = [f"all{i}" if i else "x", f"w{i}", f"b{i}"][: 2 + (i != 1)]
        attributes = last if i == len(reads) - 1 else SAME
        nodes.append(make_node("Conv", inputs, [f"c{i}"], f"conv{i}", **attributes))
        nodes.append(make_node("LeakyRelu", [f"c{i}"], [f"r{i}"]))
    return make_model(nodes, {"x": shape}, [nodes[-1].output[0], *outputs], constants)


def rules(result):
    return {entry.rule for entry in result.report.entries if entry.replaced}


@pytest.mark.parametrize("dynamo", [False, True])
def test_esrgans_block_is_regrouped_at_any_size(dynamo):
    module = pytest.importorskip("spandrel.architectures.ESRGAN.__arch.RRDB")
    model = export(module.B.RRDB(4, gc=3), IMAGE, dynamo=dynamo, dynamic={2: "h", 3: "w"})
    sizes = {"min": (2, 4, 2, 2), "opt": (2, 4, 8, 8), "max": (2, 4, 16, 16)}
    shapes = {f"{corner}_shapes": {"x": shape} for corner, shape in sizes.items()}
    ops = op_types(prepared(model, IMAGE, plugins="all", **shapes).model)
    assert ops.count("Conv") == 15 and "Concat" not in ops


@pytest.mark.parametrize(
    ("changes", "options", "is_regrouped"),
    [
        ({}, {}, True),
        ({"outputs": ["c1"]}, {}, True),
        ({"outputs": ["all2"]}, {}, False),
        ({"reads": ("x", "x r0", "r0 x r1")}, {}, False),
        ({"reads": ("x", "x r0")}, {}, False),
        ({"last": {"pads": [2] * 4, "dilations": [2, 2]}}, {}, False),
        ({}, {"keep": ["conv1"]}, False),
        ({}, {"keep": ["concat1"]}, False),
    ],
    ids=str,
)
def test_only_like_convolutions_of_growing_inputs_are_regrouped(changes, options, is_regrouped):
    result = prepared(dense(**changes), IMAGE, plugins="all", **options)
    assert ("dense_blocks" in rules(result)) == is_regrouped


@pytest.mark.parametrize("side", [64, 1024])
def test_auto_regroups_only_large_maps(side):
    result = prepare(dense(shape=(1, 4, side, side)), BuildOptions(), VERSIONS["10.8"])
    assert ("dense_blocks" in rules(result)) == (side == 1024)
