import numpy as np
import pytest

from tests.engines.models import Writer
from trtgraft import InputError
from trtgraft.building.metadata import read_metadata, write_metadata
from trtgraft.building.options import BuildOptions
from trtgraft.building.profile import parse_shapes, resolve_profile, resolve_values


@pytest.mark.parametrize(
    ("text", "shapes"),
    [
        ("a:1x3x8x8", {"a": (1, 3, 8, 8)}),
        ("a:1x3,b:2", {"a": (1, 3), "b": (2,)}),
        ("a:1,3,8,8", {"a": (1, 3, 8, 8)}),
        ("a:1,3,b:4,5", {"a": (1, 3), "b": (4, 5)}),
        ("a:1x3,0:4x5", {"a": (1, 3), "0": (4, 5)}),
        ("a:[1, 3] b:[4]", {"a": (1, 3), "b": (4,)}),
        ("'in:0':1x3,'in:1':2", {"in:0": (1, 3), "in:1": (2,)}),
        ("in:0:1x3,in:1:[2]", {"in:0": (1, 3), "in:1": (2,)}),
        ("onnx::Conv_0:1x3", {"onnx::Conv_0": (1, 3)}),
        ("left image:1x3", {"left image": (1, 3)}),
        ("a:scalar,b:[]", {"a": (), "b": ()}),
        ("", {}),
    ],
)
def test_spellings_of_shapes(text, shapes):
    assert parse_shapes(text) == shapes


@pytest.mark.parametrize(
    "text", ["1x3x8x8", "a", "a:", "a:1x", "a:-1x3", "a:1.5", "a:[1,3", "a:1xNx3,b:2", "a:1,a:2"]
)
def test_malformed_shapes_are_refused(text):
    with pytest.raises(InputError, match="shape"):
        parse_shapes(text)


def model(**shapes):
    writer = Writer()
    for name, shape in shapes.items():
        writer.output(writer.node("Relu", writer.input(name, shape)))
    return writer.model()


def profile(of, **options):
    return resolve_profile(of, BuildOptions(**options))


def test_fixed_shapes_and_a_free_batch_need_no_flags():
    assert profile(model(a=(2, 3), b=("n", 4))) == {"a": ((2, 3),) * 3, "b": ((1, 4),) * 3}


@pytest.mark.parametrize(
    ("given", "batches"),
    [
        ({"opt": 2}, (2, 2, 2)),
        ({"max": 8}, (8, 8, 8)),
        ({"min": 1, "max": 8}, (1, 8, 8)),
        ({"min": 1, "opt": 2}, (1, 2, 2)),
        ({"min": 1, "opt": 2, "max": 8}, (1, 2, 8)),
    ],
)
def test_missing_corners_and_named_axes_are_filled_in(given, batches):
    options = {f"{corner}_shapes": {"a": (n, 5)} for corner, n in given.items()}
    resolved = profile(model(a=("n", "w"), b=("n", 3, "w")), **options)
    assert resolved["a"] == tuple((n, 5) for n in batches)
    assert resolved["b"] == tuple((n, 3, 5) for n in batches)


def test_a_wildcard_yields_to_a_name():
    resolved = profile(model(a1=(None,), a2=(None,)), opt_shapes={"a2": (7,), "a*": (4,)})
    assert (resolved["a1"][1], resolved["a2"][1]) == ((4,), (7,))


def test_the_shape_of_an_integer_list_gives_its_values():
    writer = Writer(np.int64)
    sized = writer.output(writer.input("size", (2,))).model()
    options = BuildOptions(min_shapes={"size": (4, 4)}, max_shapes={"size": (9, 8)})
    assert resolve_values(sized, options) == {"size": ((4, 4), (9, 8), (9, 8))}
    assert resolve_profile(sized, options) == {"size": ((2,),) * 3}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "'a' has the shape nx3xw.*--opt-shapes a:1x3x256"),
        ({"opt_shapes": {"b": (1, 3, 4)}}, "names 'b', but the model's inputs are: 'a'"),
        ({"opt_shapes": {"a": (1, 4, 4)}}, "the model declares nx3xw"),
        ({"opt_shapes": {"a": (1, 3)}}, "the model declares nx3xw"),
        ({"opt_shapes": {"a": (1, 3, 4.5)}}, "must be integers"),
        ({"opt_shapes": {"a": (1, 3, 2**31)}}, "impossible extent"),
        ({"min_shapes": {"a": (2, 3, 4)}, "max_shapes": {"a": (1, 3, 4)}}, "min <= opt <= max"),
        ({"opt_shapes": (1, 3, 4)}, "maps input names to shapes"),
        ({"precision": "fp8"}, "precision must be one of"),
        ({"keep": "resize"}, "list of names"),
    ],
)
def test_impossible_options_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        profile(model(a=("n", 3, "w")), **options)


def test_the_metadata_keeps_names_and_wide_types():
    writer = Writer(np.int64)
    source = writer.output(writer.node("Neg", writer.input("ids", ("batch", 7)))).model()
    metadata = read_metadata(write_metadata(source, BuildOptions(precision="fp16")))
    assert metadata.shapes == {"ids": ("batch", 7)}
    assert metadata.dtypes == {"ids": np.int64, "Neg0_0": np.int64}
    assert metadata.options["precision"] == "fp16"


def test_the_metadata_fits_in_an_engine_name():
    many = model(**{f"input_number_{index}": ("batch", 3) for index in range(500)})
    name = write_metadata(many, BuildOptions())
    assert len(name) < 4096 and read_metadata(name).options["plugins"] == "auto"


def test_a_long_keep_list_leaves_the_metadata_first():
    options = BuildOptions(precision="fp16", keep=[f"/node/{index}" for index in range(500)])
    metadata = read_metadata(write_metadata(model(a=("batch", 3)), options))
    assert metadata.options["precision"] == "fp16" and metadata.shapes == {"a": ("batch", 3)}


@pytest.mark.parametrize("name", ["Unnamed Network 0", "trtgraft [", "trtgraft 3"])
def test_another_name_is_no_metadata(name):
    assert read_metadata(name).options is None


def test_the_suggested_shape_suits_a_picture_with_no_batch():
    w = Writer()
    model = w.output(w.node("Relu", w.input("a", (3, "h", "w")))).model()
    with pytest.raises(InputError, match="--opt-shapes a:3x256x256"):
        resolve_profile(model, BuildOptions())
