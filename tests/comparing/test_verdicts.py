"""For each kind of output, no rounded answer fails and no spoilt one passes."""

import functools

import numpy as np
import pytest

import onnx_patch
from tests.comparing.outputs import SUBJECTS
from tests.comparing.support import Bench, changed
from tests.support.onnx_models import run_onnxruntime

pytestmark = pytest.mark.parametrize("name", SUBJECTS)

# Each precision's significant bits, and the errors that its layers have added up by the end.
ROUNDINGS = {"fp32": (24, 2e-6), "tf32": (24, 5e-4), "fp16": (11, 2e-3), "bf16": (8, 8e-3)}


@functools.cache
def prepared(name):
    subject = SUBJECTS[name]()
    return subject, onnx_patch.lower(subject.model), Bench(subject.model, **subject.feeds)


def rounded_answer(name, precision, rng):
    subject, lowered, bench = prepared(name)
    bits, error = ROUNDINGS[precision]
    feeds = {}
    for input_, values in subject.feeds.items():
        fractions, exponents = np.frexp(values * rng.uniform(1 - error, 1 + error, values.shape))
        feeds[input_] = np.ldexp(np.round(fractions * 2**bits), exponents - bits).astype(np.float32)
    answer = dict(zip(bench.right, run_onnxruntime(lowered, feeds), strict=True))
    if name == "unsorted ranks":
        order = rng.permutation(answer["y"].shape[1])
        return {output: values[:, order] for output, values in answer.items()}
    return answer


def spoilt_values(values, rng):
    """`values` has its rows first."""
    filled = int(np.count_nonzero(values.reshape(len(values), -1).max(1) > 0))
    largest = np.unravel_index(values.argmax(), values.shape)
    end = slice(filled * 4 // 5, filled)
    yield "zero", np.zeros_like(values)
    # Scores that all tie may come in any order.
    if values.min() < 0.9 * values.max():
        yield "shuffled", rng.permutation(values.ravel()).reshape(values.shape)
        yield "reversed", values[::-1]
        yield "the first row all over", np.broadcast_to(values[:1], values.shape)
    if values.dtype == bool:
        yield "inverted", ~values
        return
    yield "doubled", values * 2
    yield "the largest lost", changed(values, largest, 0)
    if values.dtype.kind == "f":
        yield "negated", -values
        yield "NaN", changed(values, largest, np.nan)
        yield "overflow", changed(values, largest, np.inf)
        yield "the end is rubbish", changed(values, end, -2000)
    elif values.dtype.kind == "i":
        yield "the end is rubbish", changed(values, end, np.iinfo(np.int32).min)
    if values.dtype != np.uint8 and np.array_equal(values, np.round(values)):
        yield "one more", values + 1
        yield "one more in one row", changed(values, 0, values[0] + 1)


def spoilt_answers(subject, answer, rng):
    for output, values in answer.items():
        rows = values.reshape(-1, subject.width) if subject.width else values
        axis = 0 if subject.width else subject.axis
        rows = np.moveaxis(rows, axis, 0)
        for meaning, columns in subject.columns.get(output, {"all": slice(None)}).items():
            for fault, wrong in spoilt_values(rows[..., columns], rng):
                spoilt = np.moveaxis(changed(rows, (..., columns), wrong), 0, axis)
                yield f"{output}, {meaning}: {fault}", {output: spoilt.reshape(values.shape)}
    count = max(values.shape[subject.axis] for values in answer.values())
    for fault, order in {
        "the first half twice": np.arange(count) // 2,
        "the first rows are lost": np.maximum(np.arange(count), count // 2),
        "half of the rows are cut off": np.arange(count // 2),
        "no rows": np.arange(0),
    }.items():
        tables = {n: x for n, x in answer.items() if x.shape[subject.axis] == count}
        yield fault, {n: x.take(order, subject.axis) for n, x in tables.items()}


@pytest.mark.parametrize("precision", ROUNDINGS)
def test_no_rounded_answer_fails(name, precision):
    rng, bench = np.random.default_rng(0), prepared(name)[2]
    for _ in range(8):
        checks = bench.checks(precision, **rounded_answer(name, precision, rng))
        assert [check.summary for check in checks.values() if not check] == []


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_no_spoilt_answer_passes(name, precision):
    rng, (subject, _, bench) = np.random.default_rng(1), prepared(name)
    answer = rounded_answer(name, precision, rng)
    outcomes = {
        fault: bench(precision, **answer | wrong)
        for fault, wrong in spoilt_answers(subject, answer, rng)
        if not all(np.array_equal(values, answer[output]) for output, values in wrong.items())
    }
    assert len(outcomes) >= 8
    assert [fault for fault, outcome in outcomes.items() if outcome != "failed"] == []
