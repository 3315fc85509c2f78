"""Runs a part of a model: on ONNX Runtime, but for the nodes that it gets wrong."""

import functools
import itertools
from collections.abc import Callable, Collection, Mapping, Sequence

import numpy as np
import onnx
from onnx import helper, inliner, numpy_helper

from onnx_patch.graph.protos import STANDARD_DOMAINS, attributes, opset
from onnx_patch.ops.answers.spec import MASKS
from onnx_patch.ops.dft.rules import AXIS_INPUT_OPSET
from trtgraft.comparing.checks import Array
from trtgraft.comparing.masks import packed_masks
from trtgraft.runtime.interpreter import Program, free_names

_Step = Callable[[Mapping[str, Array]], Sequence[Array]]


def needs_numpy(node: onnx.NodeProto) -> bool:
    """ONNX Runtime returns wrong values for these, or takes gigabytes."""
    if node.op_type == MASKS:
        return True
    if node.domain not in STANDARD_DOMAINS or node.op_type not in ("Col2Im", "DFT"):
        return False
    settings = attributes(node)
    if node.op_type == "DFT":
        return bool(settings.get("inverse") and settings.get("onesided") and any(node.input[1:2]))
    dilations = settings.get("dilations", [1])
    return len(dilations) != 2 and max(dilations) > 1


class Part:
    """Computes `targets` from the nearest `known` tensors, of which it `reads` some."""

    def __init__(
        self, model: onnx.ModelProto, targets: Sequence[str], known: Collection[str]
    ) -> None:
        if model.functions:
            model = inliner.inline_local_functions(model)
        weights = {tensor.name: tensor for tensor in model.graph.initializer}
        needed, nodes = set(targets), []
        for node in reversed(model.graph.node):
            if needed.intersection(node.output).difference(known):
                nodes.append(node)
                needed.update(free_names([node]))
        self.reads = needed.intersection(known) - weights.keys()
        self._targets = targets
        self._steps: list[tuple[_Step, Sequence[str]]] = []
        later, fed = set(targets), set(targets)
        for apart, run in itertools.groupby(nodes, needs_numpy):
            group = list(run)
            if apart:
                fed.update(name for node in group for name in node.input)
                self._steps += [
                    (functools.partial(_numpy, opset(model), n), n.output) for n in group
                ]
            else:
                writes = [name for node in group for name in node.output if name in later]
                outputs = [onnx.ValueInfoProto(name=name) for name in writes]
                graph = helper.make_graph(group[::-1], "part", [], outputs)
                self._steps.append((Program(graph, model, weights).run, writes))
            later.update(free_names(group))
        self._constants = {n: numpy_helper.to_array(weights[n]) for n in fed & weights.keys()}

    def run(self, given: Mapping[str, Array]) -> dict[str, Array]:
        values = {**self._constants, **given}
        for step, writes in reversed(self._steps):
            values.update(zip(writes, step(values), strict=True))
        return {name: values[name] for name in self._targets}


def _numpy(version: int, node: onnx.NodeProto, values: Mapping[str, Array]) -> list[Array]:
    if node.op_type == MASKS:
        return [packed_masks(*(values[name] for name in node.input[:-1]))]
    if node.op_type == "Col2Im":
        from onnx.reference import ReferenceEvaluator

        results = ReferenceEvaluator(node).run(None, {n: values[n] for n in node.input})
        return [np.asarray(result) for result in results]
    # The oldest ONNX that is supported has no such DFT in its reference.
    x, length, *given = (values[name] for name in node.input if name)
    default = -2 if version >= AXIS_INPUT_OPSET else attributes(node).get("axis", 1)
    axis = (given[0].item() if given else default) % x.ndim
    signal = np.fft.irfft(x[..., 0] + 1j * x[..., 1].astype(np.float64), length.item(), axis)
    return [signal[..., None].astype(x.dtype)]
