"""A stand-in for TensorRT 10 and later, which calls a V3 plugin through its vtables."""

import ctypes
import operator
from ctypes import (
    CFUNCTYPE,
    POINTER,
    Structure,
    addressof,
    byref,
    c_bool,
    c_char_p,
    c_float,
    c_int32,
    c_int64,
    c_size_t,
    c_void_p,
)

import ml_dtypes
import numpy as np

from trtgraft._library import library

TYPES = {0: np.float32, 1: np.float16, 3: np.int32, 7: ml_dtypes.bfloat16}
LINEAR, HWC8, HWC = 0, 2, 8
FLOAT32_FIELD, INT32_FIELD, CHAR_FIELD = 1, 5, 6
CORE, BUILD, RUNTIME = range(3)
OPERATIONS = {
    0: operator.add,
    1: operator.mul,
    2: max,
    3: min,
    4: operator.sub,
    7: operator.floordiv,
    8: lambda a, b: -(-a // b),
}


class Field(Structure):
    _fields_ = (("name", c_char_p), ("data", c_void_p), ("type", c_int32), ("length", c_int32))


class Fields(Structure):
    _fields_ = (("count", c_int32), ("fields", POINTER(Field)))


class Dims(Structure):
    _fields_ = (("rank", c_int32), ("d", c_int64 * 8))


class Desc(Structure):
    _fields_ = (("dims", Dims), ("type", c_int32), ("format", c_int32), ("scale", c_float))


class DynamicDesc(Structure):
    _fields_ = (("desc", Desc), ("min", Dims), ("max", Dims), ("opt", Dims))


def virtual(instance, slot, result, *arguments):
    vtable = ctypes.cast(instance, POINTER(POINTER(c_void_p)))[0]
    return CFUNCTYPE(result)(vtable[slot])(c_void_p(instance), *arguments)


def array(kind, items):
    return (kind * len(items))(*items)


def dims(shape):
    return Dims(len(shape), tuple(shape))


class Expressions:
    """An IExprBuilder that knows every value, but admits to it only for constants."""

    def __init__(self):
        self.values, self.memory = {}, []
        self.expression_vtable = self.vtable(
            CFUNCTYPE(c_bool, c_void_p)(lambda this: self.values[this][1]),
            CFUNCTYPE(c_int64, c_void_p)(lambda this: self.values[this][0]),
        )
        builder_vtable = self.vtable(
            CFUNCTYPE(c_void_p, c_void_p, c_int64)(lambda _, value: self.make(value, True)),
            CFUNCTYPE(c_void_p, c_void_p, c_int32, c_void_p, c_void_p)(
                lambda _, op, a, b: self.make(OPERATIONS[op](self.value(a), self.value(b)), False)
            ),
        )
        self.builder = self.forwarder(builder_vtable)[0]

    def vtable(self, *functions):
        table = array(c_void_p, [0, 0, *(ctypes.cast(each, c_void_p) for each in functions)])
        self.memory += [functions, table]
        return addressof(table)

    def forwarder(self, vtable):
        inner = c_void_p(vtable)
        outer = array(c_void_p, [0, addressof(inner)])
        self.memory += [inner, outer]
        return addressof(outer), addressof(inner)

    def make(self, value, constant):
        outer, inner = self.forwarder(self.expression_vtable)
        self.values[outer] = self.values[inner] = (value, constant)
        return outer

    def value(self, expression):
        return self.values[expression][0]


class Creator:
    def __init__(self, name):
        get_creators = CFUNCTYPE(POINTER(c_void_p), POINTER(c_int32))(("getCreators", library()))
        count = c_int32()
        creators = get_creators(count)[: count.value]
        (self.this,) = (each for each in creators if virtual(each, 6, c_char_p).decode() == name)

    def field_types(self):
        fields = virtual(self.this, 5, POINTER(Fields))[0]
        return {field.name.decode(): field.type for field in fields.fields[: fields.count]}

    def create(self, fields, phase=0):
        """`fields` holds (name, bytes, type, length). Their storage dies with the call."""
        buffers = [ctypes.create_string_buffer(data, len(data)) for _, data, _, _ in fields]
        given = [
            Field(name, addressof(buffer), kind, length)
            for (name, _, kind, length), buffer in zip(fields, buffers, strict=True)
        ]
        collection = Fields(len(given), array(Field, given))
        this = virtual(self.this, 4, c_void_p, b"node", byref(collection), phase)
        for buffer in buffers:
            ctypes.memset(buffer, 0xEE, len(buffer))
        return Plugin(this) if this else None

    def parse(self, attributes):
        """As the ONNX parser does it: only listed attributes, with 32-bit values."""
        fields = []
        for name, kind in self.field_types().items():
            if (value := attributes.get(name)) is None:
                continue
            if kind == CHAR_FIELD:
                values = np.frombuffer(value.encode() + b"\0", np.uint8)
            else:
                values = np.array(value, np.int32 if kind == INT32_FIELD else np.float32)
            fields.append((name.encode(), values.tobytes(), kind, values.size))
        return self.create(fields)


class Plugin:
    def __init__(self, this):
        self.this = this

    def call(self, capability, slot, result, *arguments):
        return virtual(virtual(self.this, 4, c_void_p, capability), slot, result, *arguments)

    def destroy(self):
        virtual(self.this, 3, None)

    def clone(self):
        return Plugin(virtual(self.this, 5, c_void_p))

    def attach_to_context(self):
        return Plugin(self.call(RUNTIME, 7, c_void_p, None))

    def identity(self):
        return [self.call(CORE, slot, c_char_p).decode() for slot in (4, 5, 6)]

    def output_count(self):
        return self.call(BUILD, 8, c_int32)

    def output_types(self, types):
        outputs = (c_int32 * self.output_count())()
        arguments = (outputs, len(outputs), array(c_int32, types), len(types))
        return None if self.call(BUILD, 5, c_int32, *arguments) else list(outputs)

    def output_shapes(self, shapes, constant):
        expressions = Expressions()
        inputs = array(
            Dims, [dims([expressions.make(n, constant or n == 0) for n in each]) for each in shapes]
        )
        outputs = (Dims * self.output_count())()
        builder = c_void_p(expressions.builder)
        if self.call(
            BUILD, 6, c_int32, inputs, len(inputs), None, 0, outputs, len(outputs), builder
        ):
            return None
        return [tuple(map(expressions.value, each.d[: each.rank])) for each in outputs]

    def combinations(self, shapes, input_count, decided=()):
        """Every list of descriptions that the plugin supports."""
        if len(decided) == len(shapes):
            yield list(decided)
            return
        for kind in TYPES:
            for layout in (LINEAR, HWC8, HWC):
                tried = (*decided, Desc(dims(shapes[len(decided)]), kind, layout))
                descs = (DynamicDesc * len(shapes))(*((desc,) for desc in tried))
                counts = (input_count, len(shapes) - input_count)
                if self.call(BUILD, 7, c_bool, len(decided), descs, *counts):
                    yield from self.combinations(shapes, input_count, tried)

    def configure(self, inputs, outputs):
        """Returns the size of the workspace. Only the maximum shapes are concrete."""
        arguments = []
        for descs in (inputs, outputs):
            unknown = [Desc(dims([-1] * d.dims.rank), d.type, d.format) for d in descs]
            dynamic = [(u, u.dims, d.dims, u.dims) for u, d in zip(unknown, descs, strict=True)]
            arguments += [array(DynamicDesc, dynamic), len(descs)]
        assert self.call(BUILD, 4, c_int32, *arguments) == 0
        return self.call(BUILD, 9, c_size_t, *arguments)

    def fields_to_serialize(self):
        fields = self.call(RUNTIME, 8, POINTER(Fields))[0]
        return [
            (field.name, ctypes.string_at(field.data, field.length), field.type, field.length)
            for field in fields.fields[: fields.count]
        ]

    def enqueue(self, inputs, outputs, pointers, workspace, stream):
        inputs, outputs = array(Desc, inputs), array(Desc, outputs)
        assert self.call(RUNTIME, 4, c_int32, 0) == 0
        assert self.call(RUNTIME, 5, c_int32, inputs, len(inputs), outputs, len(outputs)) == 0
        data = (array(c_void_p, pointers[: len(inputs)]), array(c_void_p, pointers[len(inputs) :]))
        return self.call(
            RUNTIME, 6, c_int32, inputs, outputs, *data, c_void_p(workspace), c_void_p(stream)
        )
