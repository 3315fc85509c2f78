"""ONNX's If, Loop and Scan, for bodies that ONNX Runtime cannot run because they hold plugins."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx

from onnx_patch.graph.protos import declared_dtype, declared_shape

# Runs the subgraph in the named attribute on the given arguments.
RunBody = Callable[[str, Sequence[Any]], list[Any]]


def _run_if(inputs: list[Any], settings: Mapping[str, Any], run_body: RunBody) -> list[Any]:
    return run_body("then_branch" if inputs[0].item() else "else_branch", ())


def _run_loop(inputs: list[Any], settings: Mapping[str, Any], run_body: RunBody) -> list[Any]:
    trips, condition, *state = inputs
    limit = math.inf if trips is None else trips.item()
    going = np.array(True) if condition is None else condition
    rows: list[list[Any]] = []
    while len(rows) < limit and going.item():
        going, *results = run_body("body", [np.array(len(rows), np.int64), going, *state])
        state = results[: len(state)]
        rows.append(results[len(state) :])
    return state + _stack(rows, settings["body"].output[1 + len(state) :])


def _run_scan(inputs: list[Any], settings: Mapping[str, Any], run_body: RunBody) -> list[Any]:
    def per_tensor(name: str, tensors: Sequence[Any]) -> list[tuple[Any, int, int]]:
        axes = settings.get(f"scan_{name}_axes") or [0] * len(tensors)
        backwards = settings.get(f"scan_{name}_directions") or [0] * len(tensors)
        return list(zip(tensors, axes, [-1 if each else 1 for each in backwards], strict=True))

    count = len(inputs) - settings["num_scan_inputs"]
    state = inputs[:count]
    scanned = [
        np.moveaxis(x, axis, 0)[::step] for x, axis, step in per_tensor("input", inputs[count:])
    ]
    rows = []
    for index in range(len(scanned[0])):
        results = run_body("body", [*state, *(np.array(x[index], order="C") for x in scanned)])
        state = results[:count]
        rows.append(results[count:])
    stacks = per_tensor("output", _stack(rows, settings["body"].output[count:]))
    return state + [np.moveaxis(y[::step], 0, axis).copy() for y, axis, step in stacks]


def _stack(rows: list[list[Any]], declared: Sequence[onnx.ValueInfoProto]) -> list[Any]:
    if rows:
        return [np.stack(column) for column in zip(*rows, strict=True)]
    shapes = [[a if isinstance(a, int) else 0 for a in declared_shape(v) or ()] for v in declared]
    return [np.empty((0, *s), declared_dtype(v)) for s, v in zip(shapes, declared, strict=True)]


CONTROL_FLOW = {"If": _run_if, "Loop": _run_loop, "Scan": _run_scan}
