"""A model that gets no engine is told all that is in its way, in words."""

import numpy as np
import onnx
import pytest
from onnx.helper import make_node

import onnx_patch
from tests.onnx_patch.helpers import one_node
from tests.runtime.test_rtx_builds import in_rtx, plan_of  # noqa: F401
from tests.support.cli import run_cli
from tests.support.onnx_models import make_model, noise
from trtgraft import BuildError, InputError
from trtgraft.building.failures import _sentence

RAW = ("Assertion", ".cpp", "&&", ": false", "Cuda", "Error Code")


def hopeless():
    nodes = [
        make_node("Dropout", ["x", "", "training"], ["a"], name="drop1"),
        make_node("Dropout", ["a", "", "training"], ["b"], name="drop2"),
        make_node("Mystery", ["b"], ["c"], name="custom", domain="com.example"),
        make_node("Det", ["c"], ["y"], name="area"),
    ]
    return make_model(nodes, {"x": [3, 3]}, constants={"training": True})


def sized_by_floats():
    nodes = [
        make_node("Cast", ["size"], ["whole"], to=onnx.TensorProto.INT64),
        make_node("Concat", ["leading", "whole"], ["sizes"], axis=0),
        make_node("Resize", ["x", "", "", "sizes"], ["y"], mode="linear", antialias=1),
    ]
    return make_model(nodes, {"x": [1, 3, 8, 8], "size": [2]}, constants={"leading": [1, 3]})


def test_patch_lists_every_node(tmp_path):
    onnx.save(hopeless(), source := tmp_path / "model.onnx")
    outcome = run_cli("patch", source, "-o", tmp_path / "out.onnx", "--json")
    assert outcome.status == 0
    listed = [each["node"] for each in outcome.json()["obstacles"]]
    assert listed == ["drop1", "drop2", "custom", "area"]
    assert "Dropout nodes 'drop1', 'drop2'" in outcome.stderr
    assert "model.eval()" in outcome.stderr


def test_patch_shows_its_mends(tmp_path):
    onnx.save(one_node("Trilu", {"x": noise(3, 3)}), source := tmp_path / "model.onnx")
    outcome = run_cli("patch", source, "-o", tmp_path / "out.onnx")
    assert "rewritten" in outcome.stdout and "Rewrote 1 " in outcome.stdout
    assert "warning" not in outcome.stderr


def test_a_float_that_decides_a_shape_is_named_as_the_input():
    (obstacle,) = onnx_patch.patch(sized_by_floats()).report.obstacles
    assert (obstacle.node, obstacle.op_type) == ("size", None)


@pytest.mark.rtx
@pytest.mark.parametrize(
    ("model", "names"),
    [(hopeless(), ["drop1", "drop2", "custom", "area"]), (sized_by_floats(), ["size"])],
    ids=["nodes", "input"],
)
def test_build_names_them_all_and_keeps_the_raw_text_apart(in_rtx, model, names):  # noqa: F811
    with pytest.raises(BuildError) as failure:
        in_rtx(plan_of, model)
    error = failure.value
    assert [obstacle.node for obstacle in error.obstacles] == names
    assert str(error).count("'") - str(error).count("'s ") == 2 * len(names)
    assert not [word for word in RAW if word in str(error)]
    assert [word for word in RAW if word in error.details]


@pytest.mark.rtx
def test_raw_text_needs_the_flag(in_rtx, tmp_path):  # noqa: F811
    onnx.save(hopeless(), source := tmp_path / "model.onnx")
    command = "build", source, "-o", tmp_path / "model.engine"
    quiet, verbose = in_rtx(run_cli, *command), in_rtx(run_cli, *command, "--verbose")
    assert quiet.status == verbose.status == 2
    assert ".cpp" not in quiet.stderr and "--verbose" in quiet.stderr
    assert ".cpp" in verbose.stderr and "Det node 'area'" in verbose.stderr


@pytest.mark.rtx
def test_a_node_that_would_be_misread_stops_the_build(in_rtx):  # noqa: F811
    weights = {"w": noise(1, 4, 3), "r": noise(1, 4, 4)}
    model = one_node("RNN", {"x": noise(2, 2, 3)}, weights, hidden_size=4, layout=1)
    with pytest.raises(BuildError, match=r"(?s)would give wrong values.*RNN node 'subject'"):
        in_rtx(plan_of, model)


@pytest.mark.rtx
def test_a_refusal_that_the_table_lacks_is_given_in_the_parsers_words(in_rtx):  # noqa: F811
    weights = {"w": noise(1, 16, 3), "r": noise(1, 16, 4)}
    model = one_node("LSTM", {"x": noise(2, 2, 3)}, weights, hidden_size=4, input_forget=1)
    with pytest.raises(BuildError, match=r"(?s)LSTM node 'subject'.*refuses it: Coupled input"):
        in_rtx(plan_of, model)


@pytest.mark.rtx
def test_every_input_that_decides_a_shape_is_named(in_rtx):  # noqa: F811
    nodes = [make_node("Reshape", ["x", "a"], ["t"]), make_node("Tile", ["t", "b"], ["y"])]
    model = make_model(nodes, {"x": [4], "a": np.int64([2, 2]), "b": np.int64([1, 2])})
    with pytest.raises(InputError, match="'a' and 'b' decide a shape"):
        in_rtx(plan_of, model)


@pytest.mark.parametrize(
    ("raw", "words"),
    [
        ('Assertion failed: rank == 2 && "It must be 2D!"', "It must be 2D"),
        ("Assertion failed: (a == b): Ranks differ.", "Ranks differ"),
        ("f: Error Code 4: API Usage Error (Bad type. In f at /src/a.cpp:12)", "Bad type"),
        ("Assertion failed: false", "it gives no reason"),
        ("Invalid Node - Add", "it gives no reason"),
    ],
)
def test_the_words_are_taken_from_tensorrts_text(raw, words):
    assert _sentence([raw]) == words
