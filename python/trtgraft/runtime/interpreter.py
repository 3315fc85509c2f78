"""Runs a patched graph: plugin nodes on the library's CPU path, the rest on ONNX Runtime."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

import onnx_patch
from onnx_patch.graph.protos import (
    STANDARD_DOMAINS,
    all_nodes,
    attributes,
    is_plugin,
    subgraphs,
)
from onnx_patch.onnx_runtime import clamp_versions, open_onnxruntime
from trtgraft.errors import InputError
from trtgraft.ops._call import call
from trtgraft.runtime.control_flow import CONTROL_FLOW
from trtgraft.runtime.element_types import narrow_float64

Values = dict[str, Any]

# The first IR version whose initializers need not be listed as inputs.
_PLAIN_INITIALIZERS_IR = 4
# ONNX Runtime gives each session a pool of its own, so only the segments with most work get one.
_MOST_THREAD_POOLS = 16
_COSTLY = frozenset({"Conv", "ConvTranspose", "Einsum", "Gemm", "MatMul"})


@dataclass(frozen=True)
class _Step:
    run: Callable[[Values], Sequence[Any]]
    reads: Sequence[str]
    writes: Sequence[str]


class Program:
    """A graph cut at its plugin nodes. One program may run on several threads at once."""

    def __init__(
        self,
        graph: onnx.GraphProto,
        model: onnx.ModelProto,
        outer_weights: Mapping[str, onnx.TensorProto] | None = None,
    ) -> None:
        self._model = model
        self._inputs = [value.name for value in graph.input]
        self._outputs = [value.name for value in graph.output]
        weights = {n: t for n, t in (outer_weights or {}).items() if n not in self._inputs}
        self._weights = weights | {tensor.name: tensor for tensor in graph.initializer}
        self._known = {v.name: v for v in (*graph.value_info, *graph.input, *graph.output)}

        self._segments: list[_Segment] = []
        groups: list[list[onnx.NodeProto]] = []
        for ours, run in itertools.groupby(graph.node, _holds_plugin):
            nodes = list(run)
            groups += [[node] for node in nodes] if ours else [nodes]
        needed = set(self._outputs)
        self._steps: list[tuple[_Step, set[str]]] = []
        for group in reversed(groups):
            if any(name in needed for node in group for name in node.output):
                step = self._compile(group, needed)
                self._steps.append((step, set(step.reads) - needed))
                needed.update(step.reads)
        self._steps.reverse()
        self._segments.sort(key=lambda segment: segment.work, reverse=True)
        for place, segment in enumerate(self._segments):
            segment.threaded = place < _MOST_THREAD_POOLS
        self._constants = {
            name: numpy_helper.to_array(self._weights[name])
            for name in needed & self._weights.keys()
        }

    def run(self, feeds: Mapping[str, Any]) -> list[Any]:
        """The graph's outputs, from its inputs and the values of enclosing graphs by name."""
        values = {**feeds, **self._constants}
        for step, last_reads in self._steps:
            if missing := [name for name in step.reads if name not in values]:
                raise InputError(f"The model uses {missing[0]!r} before any node computes it.")
            values.update(zip(step.writes, step.run(values), strict=False))
            for name in last_reads:
                del values[name]
        return [values[name] for name in self._outputs]

    def _compile(self, nodes: list[onnx.NodeProto], needed: set[str]) -> _Step:
        node, reads = nodes[0], free_names(nodes)
        if is_plugin(node):
            return _Step(_plugin_call(node), reads, node.output)
        if _holds_plugin(node):
            return _Step(self._control_flow(node), reads, node.output)
        writes = [name for each in nodes for name in each.output if name in needed]
        graph = helper.make_graph(
            nodes,
            "segment",
            [],
            [onnx.ValueInfoProto(name=name) for name in writes],
            [self._weights[name] for name in reads if name in self._weights],
        )
        segment = onnx.ModelProto(ir_version=max(self._model.ir_version, _PLAIN_INITIALIZERS_IR))
        segment.graph.CopyFrom(graph)
        segment.opset_import.extend(self._model.opset_import)
        fed = [name for name in reads if name not in self._weights]
        self._segments.append(_Segment(segment, fed, self._known))
        return _Step(self._segments[-1].run, fed, writes)

    def _control_flow(self, node: onnx.NodeProto) -> Callable[[Values], Sequence[Any]]:
        if node.domain not in STANDARD_DOMAINS or node.op_type not in CONTROL_FLOW:
            raise InputError(f"Plugin nodes inside {node.op_type} {node.name!r} cannot be run.")
        settings = attributes(node)
        bodies = {
            name: Program(value, self._model, self._weights)
            for name, value in settings.items()
            if isinstance(value, onnx.GraphProto)
        }

        self._segments += [each for body in bodies.values() for each in body._segments]

        def run(values: Values) -> Sequence[Any]:
            def run_body(name: str, arguments: Sequence[Any]) -> list[Any]:
                body = bodies[name]
                return body.run(values | dict(zip(body._inputs, arguments, strict=False)))

            inputs = [values[name] if name else None for name in node.input]
            return CONTROL_FLOW[node.op_type](inputs, settings, run_body)

        return run


class _Segment:
    """Standard nodes. Their session opens on first use, when the types that enter are known."""

    def __init__(
        self, model: onnx.ModelProto, fed: list[str], known: Mapping[str, onnx.ValueInfoProto]
    ) -> None:
        self._model = model
        self._fed = fed
        self._known = known
        self._session: Any = None
        self._lock = threading.Lock()
        op_types = [node.op_type for node in all_nodes(model.graph)]
        self.work = sum(op_type in _COSTLY for op_type in op_types), len(op_types)
        self.threaded = False

    def run(self, values: Values) -> Sequence[Any]:
        feeds = {name: values[name] for name in self._fed}
        try:
            with self._lock:
                if self._session is None:
                    self._session = self._open(feeds)
            outputs: list[Any] = self._session.run(None, feeds)
        except (InputError, MemoryError):
            raise
        except Exception as error:  # ONNX Runtime's exceptions share no narrower base.
            raise InputError(f"ONNX Runtime could not run the model: {error}") from error
        return outputs

    def _open(self, feeds: Values) -> Any:
        model = self._model
        del model.graph.input[:]
        model.graph.input.extend(self._describe(name, value) for name, value in feeds.items())
        clamp_versions(model)
        try:
            session = open_onnxruntime(model, threaded=self.threaded)
        except Exception:
            # It may lack an operator that `lower` can spell out. Or its optimiser may lose a
            # shape inside a Loop, as in torchvision's Mask R-CNN.
            lowered = reference_model(model)
            session = open_onnxruntime(lowered, threaded=self.threaded, optimised=False)
        self._model = onnx.ModelProto()
        return session

    def _describe(self, name: str, value: Any) -> onnx.ValueInfoProto:
        known = self._known.get(name)
        if not isinstance(value, np.ndarray):
            if known is not None:
                return known
            element = helper.np_dtype_to_tensor_dtype(value[0].dtype)
            return helper.make_tensor_sequence_value_info(name, element, None)
        declared = () if known is None else known.type.tensor_type.shape.dim
        # Only axes that are declared and confirmed are fixed: stale declarations are common.
        shape = [
            extent if axis.HasField("dim_value") and axis.dim_value == extent else None
            for axis, extent in zip(declared, value.shape, strict=False)
        ]
        has_rank = known is not None and known.type.tensor_type.HasField("shape")
        ranked = has_rank and len(declared) == value.ndim
        element = helper.np_dtype_to_tensor_dtype(value.dtype)
        return helper.make_tensor_value_info(name, element, shape if ranked else None)


def _plugin_call(node: onnx.NodeProto) -> Callable[[Values], Sequence[Any]]:
    settings = attributes(node)

    def run(values: Values) -> Sequence[Any]:
        try:
            return call(node.op_type, [values[name] for name in node.input], settings)
        except InputError as error:
            raise InputError(f"Node {node.name or node.output[0]!r}: {error}") from error

    return run


def _holds_plugin(node: onnx.NodeProto) -> bool:
    return is_plugin(node) or any(
        is_plugin(inner) for graph in subgraphs(node) for inner in all_nodes(graph)
    )


def free_names(nodes: Iterable[onnx.NodeProto], results: Iterable[str] = ()) -> list[str]:
    """What the nodes, their subgraphs and `results` read that the nodes do not write."""
    read = dict.fromkeys(results)
    written = {""}
    for node in nodes:
        read.update(dict.fromkeys(node.input))
        written.update(node.output)
        for graph in subgraphs(node):
            local = {each.name for each in (*graph.input, *graph.initializer)}
            inner = free_names(graph.node, (value.name for value in graph.output))
            read.update((name, None) for name in inner if name not in local)
    return [name for name in read if name not in written]


def reference_model(model: onnx.ModelProto) -> onnx.ModelProto:
    """A copy that ONNX Runtime loads: what it lacks is lowered, and versions it lacks are too."""
    lowered = onnx_patch.lower(model)
    clamp_versions(lowered)
    narrow_float64(lowered)
    return lowered
