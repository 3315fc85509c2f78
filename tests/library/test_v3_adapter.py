"""Drives each V3 plugin in the order that TensorRT's guide gives."""

import ctypes

import numpy as np
import pytest

from tests.library.cases import CASES
from tests.library.v3_host import HWC8, LINEAR, TYPES, Creator
from tests.support.library import operator_names
from trtgraft import cuda
from trtgraft._library import library
from trtgraft.ops._call import call

each_operator = pytest.mark.parametrize("name", CASES)


def combinations(name, plugin):
    shapes = CASES[name].shapes
    return list(plugin.combinations([*shapes, *plugin.output_shapes(shapes, True)], len(shapes)))


def shape_of(desc):
    return tuple(desc.dims.d[: desc.dims.rank])


def to_format(values, desc):
    if desc.format == LINEAR:
        return values
    values = np.moveaxis(values, 1, -1)
    padding = -values.shape[-1] % 8 if desc.format == HWC8 else 0
    tail = np.full((*values.shape[:-1], padding), np.nan, values.dtype)
    return np.ascontiguousarray(np.concatenate([values, tail], -1))


def from_format(memory, desc):
    if desc.format == LINEAR:
        return memory
    channels = shape_of(desc)[1]
    assert (memory[..., channels:] == 0).all()
    return np.moveaxis(memory[..., :channels], -1, 1)


def test_every_operator_has_a_case():
    assert sorted(operator_names()) == sorted(CASES)


@each_operator
@pytest.mark.parametrize("constant", [True, False])
def test_shapes_and_types_are_those_of_the_c_interface(name, constant):
    case = CASES[name]
    expected = call(name, case.inputs(), case.attributes)
    plugin = Creator(name).parse(case.attributes)
    assert plugin.identity() == [name, "1", ""]
    assert plugin.output_shapes(case.shapes, constant) == [each.shape for each in expected]
    types = plugin.output_types([3 * (i in case.int32) for i in range(len(case.shapes))])
    assert [TYPES[each] for each in types] == [each.dtype for each in expected]


@each_operator
def test_each_floating_type_has_a_linear_format_within_tensorrts_limit(name):
    found = combinations(name, Creator(name).parse(CASES[name].attributes))
    linear = {descs[0].type for descs in found if all(desc.format == LINEAR for desc in descs)}
    # In fp16, these are offered only in the layout of their tuned kernels.
    is_fussy = name in ("GraftConcatConv", "GraftDepthwiseConv")
    halves = {descs[0].type for descs in found} & {1} if is_fussy else set()
    offered = linear | halves
    assert offered >= ({0} if 0 in CASES[name].float32 else {0, 1, 7})
    assert len(found) <= 100


@each_operator
def test_stored_fields_survive_a_clone_and_the_originals_end(name):
    creator = Creator(name)
    original = creator.parse(CASES[name].attributes)
    stored = original.fields_to_serialize()
    clone = original.clone()
    original.destroy()
    assert clone.fields_to_serialize() == stored
    assert creator.create(stored, phase=1).fields_to_serialize() == stored


def test_bad_fields_and_shapes_are_refused():
    creator = Creator("GraftGridSample")
    assert creator.parse({"mode": "area"}) is None
    assert creator.create([(b"mode", b"\1\0\0\0", 5, 1)]) is None
    assert creator.create(Creator("GraftResampler").parse({}).fields_to_serialize()) is None
    plugin = creator.parse({})
    assert plugin.output_shapes([(1, 2, 3, 4), (1, 2, 3, 3)], True) is None
    assert plugin.output_types([0]) is None


def test_v2_creators_are_withheld_without_tensorrt_8():
    if any("libnvinfer.so.8" in line for line in open("/proc/self/maps")):  # noqa: PTH123, SIM115
        pytest.skip("TensorRT 8 is loaded")
    count = ctypes.c_int32(-1)
    library().getPluginCreators(ctypes.byref(count))
    assert count.value == 0


@pytest.mark.gpu
@each_operator
def test_a_restored_plugin_computes_the_cpus_values_in_every_format(name):
    case, creator = CASES[name], Creator(name)
    count = len(case.shapes)
    for descs in combinations(name, creator.parse(case.attributes)):
        built = creator.parse(case.attributes).clone()
        workspace_size = built.configure(descs[:count], descs[count:])
        running = creator.create(built.fields_to_serialize(), phase=1).attach_to_context()
        built.destroy()

        types = [TYPES[desc.type] for desc in descs]
        inputs = [(x * 4).astype(kind) for x, kind in zip(case.inputs(), types, strict=False)]
        unwritten = [np.full(shape_of(d), 77, TYPES[d.type]) for d in descs[count:]]
        arrays = [
            cuda.DeviceArray.from_numpy(to_format(values, desc))
            for values, desc in zip([*inputs, *unwritten], descs, strict=True)
        ]
        workspace = cuda.DeviceArray.empty((workspace_size,), np.dtype(np.uint8))
        pointers = [each.view.pointer for each in arrays]
        with cuda.context_of(arrays[0]):
            assert (
                running.enqueue(descs[:count], descs[count:], pointers, workspace.view.pointer, 0)
                == 0
            )
        outputs = zip(
            arrays[count:], descs[count:], call(name, inputs, case.attributes), strict=True
        )
        for memory, desc, expected in outputs:
            actual = from_format(memory.numpy(), desc).astype(np.float64)
            expected = expected.astype(np.float64)
            tolerance = {1: 2e-3, 7: 2e-2}.get(descs[0].type, 2e-5) * np.abs(expected).max()
            np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance)
