"""Plugin data that released engines hold. Never change these files: add new ones."""

import json
import struct
from pathlib import Path

import numpy as np
import pytest

import trtgraft
from tests.library.cases import CASES
from tests.support.library import deserialize
from trtgraft.ops._call import _call_on_cpu

STORED = json.loads((Path(__file__).parents[1] / "fixtures/v1/plugin_data.json").read_text())


def fingerprint(output):
    """A sum that depends on every value and on its place."""
    return float(output.ravel().astype(np.float64) @ (2 + np.cos(np.arange(output.size))))


def test_every_operator_has_stored_data():
    assert sorted(STORED) == sorted(CASES)


@pytest.mark.parametrize("name", STORED)
def test_stored_data_gives_the_values_that_it_gave(name):
    stored = STORED[name]
    operator = deserialize(bytes.fromhex(stored["data"]))
    outputs = _call_on_cpu(operator, CASES[name].inputs(np.float64, stored["inputs"]), "auto")
    assert [list(output.shape) for output in outputs] == stored["outputs"]
    assert list(map(fingerprint, outputs)) == pytest.approx(stored["fingerprints"], abs=1e-3)


def test_a_newer_format_is_refused_by_name():
    data = bytes.fromhex(STORED["GraftPad"]["data"])
    with pytest.raises(trtgraft.InputError, match="format version 2"):
        deserialize(data[:4] + struct.pack("<I", 2) + data[8:])


def test_truncated_or_extended_data_is_refused():
    data = bytes.fromhex(STORED["GraftDeformConv"]["data"])
    for damaged in [*(data[:length] for length in range(len(data))), data + b"\0"]:
        with pytest.raises(trtgraft.InputError, match="plugin data"):
            deserialize(damaged)
