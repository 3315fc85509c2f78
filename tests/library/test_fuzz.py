"""Seeded damage to valid calls. Each must give an error or a result, and never a crash.

scripts/fuzz runs these for longer, under AddressSanitizer and UBSan.
"""

import contextlib
import math
import os
import random
import struct

import ml_dtypes
import numpy as np
import pytest

import trtgraft
from tests.library.cases import CASES
from tests.library.v3_host import CHAR_FIELD, INT32_FIELD, Creator
from tests.support.library import deserialize, serialize
from trtgraft._operator import DTYPES, Operator, TensorView
from trtgraft.ops._call import _call_on_cpu, _host_view

ROUNDS = int(os.environ.get("TRTGRAFT_FUZZ_ROUNDS", "150"))
INTS = [0, 0, 1, 1, 2, 3, 4, 7, -1, -2, 255, 4096, 65536, 2**30, 2**31 - 1, -(2**31)]
FLOATS = [0.0, 0.5, 1.0, 1.7, -1.0, 1e-30, 1e9, 2.0**31, 3e38, -3e38, math.inf, -math.inf, math.nan]
WORDS = """nearest linear cubic half_pixel asymmetric tf_crop_and_resize half_pixel_symmetric
pytorch_half_pixel floor ceil not_larger not_smaller constant reflect edge wrap zeros border
reflection NHWC OHWI mean relu pytorch size size,scales roi addend size,lead value mask""".split()  # noqa: SIM905
# Work grows with the product of sizes, so larger results are inferred but not computed.
MOST_ELEMENTS = 200_000

each_operator = pytest.mark.parametrize("name", CASES)


def damage_attributes(rng, name):
    attributes = dict(CASES[name].attributes)
    fields = list(Creator(name).field_types().items())
    for field, kind in rng.choices(fields, k=rng.randrange(4)):
        if kind == CHAR_FIELD:
            attributes[field] = rng.choice(WORDS)
        elif isinstance(old := attributes.get(field), list) and rng.random() < 0.7:
            attributes[field] = list(old)
            attributes[field][rng.randrange(len(old))] = rng.choice(INTS)
        else:
            pool = INTS if kind == INT32_FIELD else FLOATS
            attributes[field] = rng.choices(pool, k=rng.choice([1, 1, 2, 2, 4, 9]))
    return attributes


def damage_inputs(rng, case):
    shapes = [list(shape) for shape in case.shapes]
    if rng.random() < 0.4:
        old, new = rng.choice(rng.choice(shapes)), rng.choice([0, 1, 2, 3, 17])
        shapes = [[new if extent == old else extent for extent in shape] for shape in shapes]
    if rng.random() < 0.1:
        shapes[rng.randrange(len(shapes))] = rng.choices([0, 1, 2, 3], k=rng.randrange(9))
    if rng.random() < 0.1:
        shapes = shapes[:-1] or shapes if rng.random() < 0.5 else [*shapes, rng.choice(shapes)]
    dtype = rng.choice([np.float32, np.float32, np.float16, ml_dtypes.bfloat16, np.float64])
    inputs = [np.array(values) for values in case.inputs(dtype, shapes)]
    with np.errstate(all="ignore"):
        for values in (each for each in inputs if each.dtype != np.int32):
            for _ in range(min(values.size, rng.choice([0, 40]))):
                values.flat[rng.randrange(values.size)] = rng.choice(FLOATS)
    return [np.flip(values) if values.ndim and rng.random() < 0.1 else values for values in inputs]


def computes(operator, inputs):
    try:
        specs = operator.output_specs([_host_view(values) for values in inputs])
    except trtgraft.InputError as error:
        assert str(error).startswith("Graft")
        return False
    if any(math.prod(filter(None, spec.shape)) > MOST_ELEMENTS for spec in specs):
        return False
    with contextlib.suppress(trtgraft.InputError):
        outputs = _call_on_cpu(operator, inputs, "auto")
        assert [output.shape for output in outputs] == [spec.shape for spec in specs]
        return True
    return False


@each_operator
def test_attributes_shapes_and_values(name):
    rng, computed = random.Random(name), 0
    for _ in range(ROUNDS):
        with contextlib.suppress(trtgraft.InputError):
            operator = Operator(name, damage_attributes(rng, name))
            computed += computes(operator, damage_inputs(rng, CASES[name]))
    assert 0 < computed < ROUNDS


@each_operator
def test_huge_shapes_and_wrong_types_without_memory(name):
    rng, case, refused = random.Random(name), CASES[name], 0
    operator = Operator(name, case.attributes)
    for _ in range(ROUNDS):
        extents = sorted({extent for shape in case.shapes for extent in shape})
        changed = rng.sample(extents, min(2, len(extents)))
        wild = {old: rng.choice([*INTS, 2**47, 2**62]) for old in changed}
        dtype = rng.choice([*DTYPES, *DTYPES[:3] * 9])
        views = [
            TensorView(0, dtype, tuple(wild.get(n, n) for n in shape), (1,) * len(shape))
            for shape in case.shapes
        ]
        try:
            outputs = operator.output_specs(views)
            operator.workspace_size(views, outputs, "cuda")
            operator.launch(views, outputs, "cpu")
        except trtgraft.InputError:
            refused += 1
        else:
            assert not any(math.prod(output.shape) for output in outputs), "null pointers passed"
    assert refused


@each_operator
def test_serialised_data(name):
    rng, case, refused = random.Random(name), CASES[name], 0
    intact = serialize(Operator(name, case.attributes))
    for _ in range(ROUNDS):
        data = bytearray(intact)
        place = rng.randrange(len(data))
        patch = rng.choice([bytes([rng.randrange(256)]), struct.pack("<i", rng.choice(INTS))])
        data[place : place + rng.choice([len(patch), len(patch), 0, 8])] = patch
        try:
            operator = deserialize(bytes(data))
        except trtgraft.InputError:
            refused += 1
        else:
            computes(operator, case.inputs())
    assert refused


@each_operator
def test_plugin_fields(name):
    rng, creator, refused = random.Random(name), Creator(name), 0
    names = [*map(str.encode, creator.field_types()), b"trtgraft_state", b"", b"\xff"]
    for _ in range(ROUNDS):
        fields = [
            (rng.choice(names), rng.randbytes(72), rng.randrange(-1, 13), rng.randrange(-1, 10))
            for _ in range(rng.randrange(4))
        ]
        if plugin := creator.create(fields):
            assert creator.create(plugin.fields_to_serialize(), phase=1)
            plugin.output_shapes(CASES[name].shapes, constant=True)
            plugin.destroy()
        refused += plugin is None
    assert refused
