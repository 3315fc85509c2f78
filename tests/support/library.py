"""The parts of the C interface that only C programs use."""

import ctypes
import itertools
import json

from trtgraft._library import check, library
from trtgraft._operator import Operator


def operator_names():
    names = map(library().trtgraft_operator_name, itertools.count())
    return [name.decode() for name in itertools.takewhile(bool, names)]


def describe(operator):
    """The ports, and the attributes with their defaults and bounds."""
    return json.loads(library().trtgraft_describe(operator._handle))


def serialize(operator):
    size = ctypes.c_size_t()
    data = library().trtgraft_serialized(operator._handle, ctypes.byref(size))
    return ctypes.string_at(data, size.value)


def deserialize(data):
    handle = ctypes.c_void_p()
    check(library().trtgraft_deserialize(data, len(data), ctypes.byref(handle)))
    operator = Operator.__new__(Operator)
    operator._adopt(handle)
    return operator
