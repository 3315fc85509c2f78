"""Work that `build` takes out, held against ONNX Runtime on the untouched file."""

import numpy as np
import onnx
import pytest
from onnx.helper import make_node
from onnx.reference import ReferenceEvaluator

from onnx_patch.catalogue import import_graph
from tests.runtime.test_preparation import VERSIONS, dataflow
from tests.support.onnx_models import make_model, noise, op_types, run_onnxruntime
from trtgraft.building.options import BuildOptions
from trtgraft.building.preparation import prepare

IMAGE = {"x": noise(2, 4, 9, 12)}
SAME = {"pads": [1] * 4}


def prepared(model, feeds, host="10.8", **options):
    result = prepare(model, BuildOptions(**options), VERSIONS[host])
    if "barriers" not in options:
        outputs = (run_onnxruntime(each, feeds) for each in (result.model, model))
        for actual, expected in zip(*outputs, strict=True):
            np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4)
    return result


def branches(*convolutions, joins=None, outputs=("y",), shape=(2, 4, 9, 12)):
    """Each convolution is a kernel's size and attributes, and writes `c` with its number."""
    nodes, constants = [], {}
    for i, (kernel, attributes) in enumerate(convolutions):
        constants[f"w{i}"] = noise(4, 4 // attributes.get("group", 1), *kernel, seed=i)
        constants[f"b{i}"] = noise(4, seed=i)
        inputs = ["x", f"w{i}", f"b{i}"][: 2 + (i != 1)]
        nodes.append(make_node("Conv", inputs, [f"c{i}"], f"conv{i}", **attributes))
    joins = joins or [("Add", "c0 c1", "y")]
    nodes += [make_node(op, inputs.split(), [output], output) for op, inputs, output in joins]
    return make_model(nodes, {"x": shape}, outputs, constants)


def convolutions(model, feeds=IMAGE, **options):
    return op_types(prepared(model, feeds, **options).model).count("Conv")


MERGED = {
    "RepVGG": [((3, 3), SAME), ((1, 1), {})],
    "the smaller first": [((1, 1), {}), ((3, 3), SAME)],
    "equal kernels": [((3, 3), SAME)] * 2,
    "a row": [((3, 3), SAME), ((1, 3), {"pads": [0, 1, 0, 1]})],
    "strides": [((3, 3), {**SAME, "strides": [2, 2]}), ((1, 1), {"strides": [2, 2]})],
    "depthwise": [((7, 7), {"pads": [3] * 4, "group": 4}), ((3, 3), {**SAME, "group": 4})],
    "a dilated guest": [
        ((5, 5), {"pads": [2] * 4}),
        ((3, 3), {"pads": [2] * 4, "dilations": [2, 2]}),
    ],
    "off centre": [((3, 3), {"pads": [0, 2, 2, 0]}), ((1, 1), {})],
}
APART = {
    "a row and a column": [((3, 1), {"pads": [1, 0, 1, 0]}), ((1, 3), {"pads": [0, 1, 0, 1]})],
    "a dilated host": [((3, 3), {"pads": [2] * 4, "dilations": [2, 2]}), ((3, 3), SAME)],
    "other groups": [((3, 3), {**SAME, "group": 2}), ((1, 1), {})],
    "a result that is broadcast": [((9, 12), {}), ((1, 1), {})],
    "automatic padding": [((2, 2), {"auto_pad": "SAME_LOWER"}), ((1, 1), {})],
    "other strides": [((3, 3), {"strides": [4, 4]}), ((1, 1), {"strides": [5, 5]})],
}


@pytest.mark.parametrize("case", [*MERGED, *APART])
def test_convolutions_merge_where_one_reads_all_that_the_other_does(case):
    assert convolutions(branches(*(MERGED | APART)[case])) == (1 if case in MERGED else 2)


@pytest.mark.parametrize("case", ["RepVGG", "strides"])
def test_they_merge_at_any_size(case):
    model = branches(*MERGED[case], shape=["n", 4, "h", "w"])
    sizes = {"min": (1, 4, 2, 2), "opt": (1, 4, 8, 8), "max": (2, 4, 16, 16)}
    assert convolutions(model, **{f"{k}_shapes": {"x": v} for k, v in sizes.items()}) == 1


def test_seeded_branches_keep_their_values():
    random = np.random.default_rng(0)

    def convolution():
        kernel, dilations = random.integers(1, 4, 2), random.integers(1, 3, 2)
        before = random.integers(0, (kernel - 1) * dilations + 1)
        pads = [*before, *((kernel - 1) * dilations - before)]
        return tuple(kernel), {"pads": list(map(int, pads)), "dilations": dilations.tolist()}

    joins = [("Add", "x c0", "s"), ("Add", "c1 c2", "t"), ("Add", "s t", "y")]
    models = (branches(*(convolution() for _ in range(3)), joins=joins) for _ in range(100))
    assert set(map(convolutions, models)) == {1, 2, 3}


@pytest.mark.parametrize(
    ("joins", "outputs", "count"),
    [
        ([("Add", "x c0", "s"), ("Add", "s c1", "y")], ["y"], 1),
        ([("Add", "c0 c1", "s"), ("Add", "s s", "y")], ["y"], 1),
        ([("Add", "c0 c1", "s"), ("Add", "s x", "y")], ["y", "s"], 1),
        ([("Add", "c0 c0", "s"), ("Add", "s c1", "y")], ["y"], 2),
        ([("Add", "c0 c1", "s"), ("Add", "s c1", "y")], ["y"], 2),
        ([("Add", "c0 c1", "y")], ["y", "c1"], 2),
        ([("Add", "x c0", "s"), ("Add", "s c1", "y")], ["y", "s"], 2),
        ([("Relu", "c0", "s"), ("Add", "s c1", "y")], ["y"], 2),
        ([("Sub", "c0 c1", "y")], ["y"], 2),
    ],
)
def test_only_terms_that_nothing_else_reads_merge(joins, outputs, count):
    assert convolutions(branches(*MERGED["RepVGG"], joins=joins, outputs=outputs)) == count


@pytest.mark.parametrize(
    "options",
    [{"fuse": False}, {"plugins": "none"}, {"keep": ["conv1"]}, {"barriers": ["c0"]}],
    ids=str,
)
def test_options_hold_the_branches_apart(options):
    assert convolutions(branches(*MERGED["RepVGG"]), **options) == 2


def test_other_terms_keep_their_grouping():
    joins = [("Add", "c0 c1", "s"), ("Add", "huge minus", "zero"), ("Add", "s zero", "y")]
    joins[:0] = [("Mul", "x x", "square"), ("Exp", "square", "huge"), ("Neg", "huge", "minus")]
    feeds = {"x": np.full_like(IMAGE["x"], 5)}
    assert convolutions(branches(*MERGED["RepVGG"], joins=joins), feeds) == 1


def test_a_sum_of_weights_that_overflows_is_not_taken():
    nodes = [make_node("Conv", ["x", "w"], [name]) for name in "ab"]
    nodes.append(make_node("Add", ["a", "b"], ["y"]))
    x, w = np.full((1, 1, 2, 2), 0.25, np.float16), np.full((1, 1, 1, 1), 60000, np.float16)
    model = make_model(nodes, {"x": x}, {"y": np.float16}, {"w": w})
    result = prepare(model, BuildOptions(), VERSIONS["10.8"]).model
    assert (ReferenceEvaluator(result).run(None, {"x": x})[0] == 30000).all()


def test_fp32_follows_a_convolution_into_the_merged_one():
    model = branches(*MERGED["RepVGG"])
    for names, expected in ([], False), (["conv1"], True):
        result = prepared(model, IMAGE, precision="fp16", fp32=names)
        assert op_types(result.model) == ["Conv"] and ("y" in result.fp32_tensors) == expected


ROWS, PICKS = 20, 3
HEAD = """
    a = MatMul (x, w)  b = Add (bias, a)  gate = Sigmoid (b)  c = Mul (b, gate)
    d = MatMul (c, last)  {}
    scores = Gather <axis = 2> (x, first)  best, rows = TopK (scores, k)
    column = Unsqueeze (rows, two)  {}  y = GatherElements <axis = 1> (e, indices)
"""
TILED = "indices = Tile (column, repeats)"


def head(
    ending="e = Add (d, anchors)", indices=TILED, batch=2, outputs=("y",), picks=PICKS, opset=17
):
    text = f"g (float x) => (float y) {{ {HEAD.format(ending, indices)} }}"
    nodes = list(onnx.parser.parse_graph(text).node)
    for node in nodes:
        node.name = node.output[0]
    constants = {
        "w": noise(6, 6),
        "bias": noise(6),
        "last": noise(6, 4),
        "gain": noise(4),
        "anchors": noise(1, ROWS, 4),
        "table": noise(ROWS, 4),
        "valid": noise(ROWS, 1),
        "mixer": noise(ROWS, ROWS),
        "k": [picks],
        "first": 0,
        "two": [2],
        "repeats": [1, 1, 4],
        "narrow": [1, 1, 2],
        "zeros": np.zeros((1, picks, 4), np.int64),
        "steps": [0, 0, 0, -1],
    }
    return make_model(nodes, {"x": [batch, ROWS, 6]}, outputs, constants, opset)


def rows_multiplied(model, batch=2, **options):
    result = prepared(model, {"x": noise(batch, ROWS, 6)}, **options).model
    return {n.outputs[0].shape[1] for n in import_graph(result).nodes() if n.op == "MatMul"}


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize(
    "ending",
    [
        "e = Add (d, anchors)",
        "e = Sub (table, d)",
        "e = Mul (d, valid)",
        "e = LayerNormalization (d, gain)",
        "mean = ReduceMean <axes = [1, 2]> (x)  e = Div (d, mean)",
    ],
)
def test_a_head_runs_only_on_the_rows_that_are_picked(ending, batch):
    assert rows_multiplied(head(ending, batch=batch), batch) == {PICKS}


@pytest.mark.parametrize("indices", [TILED, "indices = Expand (column, repeats)"])
@pytest.mark.parametrize("batch", [1, 3])
def test_it_does_so_at_any_batch_size(indices, batch):
    sizes = {"min": 1, "opt": 2, "max": 4}
    shapes = {f"{key}_shapes": {"x": (size, ROWS, 6)} for key, size in sizes.items()}
    assert rows_multiplied(head(indices=indices, batch="n"), batch, **shapes) == {PICKS}


UNPICKED = {
    "a softmax over the rows": {"ending": "e = Softmax <axis = 1> (d)"},
    "a norm over the rows": {"ending": "e = LayerNormalization <axis = 1> (d, table)"},
    "a product that mixes the rows": {"ending": "e = MatMul (mixer, d)"},
    "a mean of the rows": {"ending": "m = ReduceMean <axes = [1]> (d)  e = Sub (d, m)"},
    "indices that differ along a row": {"indices": "indices = Add (column, steps)"},
    "part of each row": {"indices": "indices = Tile (column, narrow)"},
    "a result that is read whole": {"outputs": ["y", "e"]},
    "most of the rows": {"picks": ROWS - 1},
}


@pytest.mark.parametrize("case", UNPICKED)
def test_near_misses_run_on_every_row(case):
    assert rows_multiplied(head(**UNPICKED[case])) == {ROWS}


@pytest.mark.parametrize("changes", [({"outputs": ["y", "b"]}, {}), ({}, {"keep": ["a"]})], ids=str)
def test_the_pick_stops_at_what_is_read_or_kept(changes):
    assert rows_multiplied(head(**changes[0]), **changes[1]) == {ROWS, PICKS}


def test_the_indices_can_have_a_barrier():
    result = prepare(head(), BuildOptions(barriers=["indices"]), VERSIONS["10.8"])
    assert "GraftBarrier" in op_types(result.model)


@pytest.mark.parametrize(
    "model",
    [head(), branches(*MERGED["RepVGG"], joins=[("Add", "c0 c1", "s"), ("Add", "s x", "y")])],
    ids=["rows", "branches"],
)
def test_the_search_for_a_repair_can_name_all_that_it_sees(model):
    flow = dataflow(model, BuildOptions())
    reals = [name for name in flow.writes(flow.nodes) if flow.tensors[name].dtype == np.float32]
    options = BuildOptions(barriers=reals, fp32=["*", *(node.name for node in flow.nodes)])
    assert op_types(prepare(model, options, VERSIONS["8.6"]).model).count("GraftBarrier") == len(
        reals
    )


@pytest.mark.parametrize("fuse", [False, True])
def test_fp32_reaches_every_part_of_a_rewritten_node(fuse):
    model = head("e = Gelu (d)", opset=20)
    options = BuildOptions(precision="fp16", fp32=["e"], fuse=fuse)
    result = prepare(model, options, VERSIONS["8.6"])
    (erf,) = (node for node in result.model.graph.node if node.op_type == "Erf")
    assert erf.output[0] in result.fp32_tensors
