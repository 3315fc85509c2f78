"""A copy of a model that errs at random wherever a right engine may round.

The errors are relative, so nothing overflows or vanishes: an engine in which it does is wrong.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike
from onnx import TensorProto, helper, numpy_helper

import onnx_patch
from onnx_patch.graph.protos import STANDARD_DOMAINS, attributes
from trtgraft.comparing.lineage import Lineage
from trtgraft.comparing.tolerances import sums_products
from trtgraft.runtime.element_types import element_types

# TensorRT may keep the running sum of a 16-bit product in 16 bits. Its errors on an H200 were those
# of this many roundings for each root of the number of terms, in sums of 2048 and of 4608.
_ROUNDINGS_PER_ROOT = 1 / 8
# For a shorter sum, or one of unknown length.
_FEWEST_ROUNDINGS_IN_A_SUM = 4
# ONNX Runtime and TensorRT compute a position in float32, so it is off by this share of the axis.
_POSITION_ERROR = 2**-23
# An engine may round a tensor to other levels, or not at all. This share of a step errs as much.
_DITHER = 1 / 4

_REALS = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.DOUBLE)
_SAMPLERS = ("GridSample", "Resize", "RoiAlign", "Upsample")
_ARITHMETIC = frozenset(
    {
        *("Add", "Div", "Mul", "Sub", "Sum", "AveragePool", "GlobalAveragePool", "ReduceMean"),
        *("Gelu", "HardSwish", "LogSoftmax", "Mish", "Sigmoid", "Softmax", "Tanh"),
    }
)


def with_rounding(
    model: onnx.ModelProto, lineage: Lineage, step: float, least: bool
) -> onnx.ModelProto:
    """Each run errs anew, by up to `step` of each value that a layer computes.

    Only what follows from a layer errs: masks, shapes and sampling positions are exact in engines.
    So is what follows a selection of rows, where exporters add huge offsets to the boxes.
    `least` keeps only what no engine can avoid: the operands of each product are really rounded,
    long sums and sampling positions err, and all else is as exact as in a fused kernel.
    """
    noisy = onnx.ModelProto()
    noisy.CopyFrom(model)
    graph = noisy.graph
    for index, node in enumerate(graph.node):
        node.name = f"node {index}"
    positions = onnx_patch.position_nodes(noisy)
    reals = {name: kind for name, kind in element_types(noisy).items() if kind in _REALS}
    weights = {tensor.name: tensor.dims for tensor in graph.initializer if tensor.name in reals}
    writer = Writer()
    inexact: set[str] = set()
    for node in graph.node:
        samples, is_layer = _interpolates(node), _is_layer(node)
        if samples or is_layer or inexact.intersection(node.input):
            inexact.update(name for name in node.output if name in reals)
        roundings = _roundings_in_sum(node, weights) if is_layer else 1
        name = node.output[0]
        is_exact = node.name in positions or (name in lineage.picked and not is_layer)
        is_spared = least and roundings <= _FEWEST_ROUNDINGS_IN_A_SUM
        error = 0.0 if is_exact or is_spared else step * roundings
        for index, operand in enumerate(node.input if sums_products(node) and not is_exact else ()):
            if least and reals.get(operand) == TensorProto.FLOAT:
                node.input[index] = writer.rounded(operand, step)
            elif not least and operand in weights and name in inexact:
                factors = writer.factors(operand, step)
                node.input[index] = writer.scale(operand, factors, reals[operand])
        if node.op_type == "QuantizeLinear" and node.input[0] in reals.keys() - weights:
            node.input[0] = writer.dithered(node.input[0], node.input[1], reals[node.input[0]])
        computes = is_layer or node.op_type in _ARITHMETIC or "Normalization" in node.op_type
        if name not in inexact or not (samples or (computes and error)):
            writer.graph.node.append(node)
            continue
        exact = node.output[0] = writer.fresh()
        writer.graph.node.append(node)
        factors = (
            writer.sampling_factors(exact, error, node.input[0])
            if samples
            else writer.factors(exact, error)
        )
        writer.scale(exact, factors, reals[name], name)
    del graph.node[:]
    graph.node.extend(writer.graph.node)
    return noisy


def _roundings_in_sum(node: onnx.NodeProto, weights: Mapping[str, Sequence[int]]) -> float:
    shape = next((weights[name] for name in node.input[1:2] if name in weights), ())
    by_rows = node.op_type == "Conv" or (node.op_type == "Gemm" and attributes(node).get("transB"))
    terms = math.prod(shape[1:] if by_rows else shape[:1])
    return max(_ROUNDINGS_PER_ROOT * math.sqrt(terms), _FEWEST_ROUNDINGS_IN_A_SUM)


def _interpolates(node: onnx.NodeProto) -> bool:
    default = "nearest" if node.op_type in ("Resize", "Upsample") else "linear"
    return node.op_type in _SAMPLERS and attributes(node).get("mode", default) != "nearest"


def _is_layer(node: onnx.NodeProto) -> bool:
    """What a function or a subgraph holds is taken for one layer."""
    hides_nodes = node.domain not in STANDARD_DOMAINS or node.op_type in ("Loop", "Scan")
    return sums_products(node) or hides_nodes


class Writer:
    def __init__(self) -> None:
        self.graph = onnx.GraphProto()

    def fresh(self) -> str:
        return f"trtgraft.rounding/{len(self.graph.node)}"

    def factors(self, like: str, error: float) -> str:
        return self.uniform(like, 1 - error, 1 + error)

    def sampling_factors(self, like: str, error: float, source: str) -> str:
        """A position's error, times a slope that may be as steep as the values are large."""
        extents = self.add("Cast", self.add("Shape", source), to=TensorProto.FLOAT)
        longest = self.add("ReduceMax", extents, keepdims=0)
        shift = self.add("Mul", longest, self.constant(_POSITION_ERROR))
        errors = self.add("Mul", self.uniform(like, -1.0, 1.0), shift)
        return self.add("Add", errors, self.factors(like, error))

    def dithered(self, tensor: str, steps: str, kind: int) -> str:
        step = self.add("ReduceMin", self.add("Cast", steps, to=TensorProto.FLOAT), keepdims=0)
        errors = self.add("Mul", step, self.uniform(tensor, -_DITHER, _DITHER))
        return self.add("Add", tensor, self.add("Cast", errors, to=kind))

    def rounded(self, tensor: str, step: float) -> str:
        """Veltkamp's splitting, which keeps the leading bits of a float32."""
        large = self.add("Mul", tensor, self.constant(step * 2**24 + 1))
        return self.add("Sub", large, self.add("Sub", large, tensor))

    def scale(self, tensor: str, factors: str, kind: int, output: str = "") -> str:
        return self.add("Mul", tensor, self.add("Cast", factors, to=kind), output=output)

    def uniform(self, like: str, low: float, high: float) -> str:
        seed = float(len(self.graph.node))
        return self.add(
            "RandomUniformLike", like, dtype=TensorProto.FLOAT, low=low, high=high, seed=seed
        )

    def constant(self, value: ArrayLike) -> str:
        return self.add("Constant", value=numpy_helper.from_array(np.array(value, np.float32)))

    def add(self, op_type: str, *inputs: str, output: str = "", **settings: Any) -> str:
        output = output or self.fresh()
        self.graph.node.append(helper.make_node(op_type, inputs, [output], **settings))
        return output
