"""What TensorRT cannot be given in any spelling that is cheap. The user is told what to do."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Callable

from onnx_patch.fault import READ, READ_AND_SEEN, Fault, Test, differs, input_rank
from onnx_patch.graph.dims import is_static
from onnx_patch.graph.editing import Graph
from onnx_patch.graph.ir import FLOAT32, FLOAT64, INT32, INT64, Node, element_type
from onnx_patch.releases import AFTER_8_6, EVERY, ONLY_8_6, ONLY_RTX, Releases
from onnx_patch.tensorrt.rewrites.loops import CUT_BEFORE
from onnx_patch.tensorrt.spellings import REDUCTIONS, is_dilated

_QUANTISERS = ("DequantizeLinear", "QuantizeLinear")
_ARITHMETIC = (
    *("Add", "Div", "Max", "Min", "Mul", "Sub"),
    *("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"),
)
_COMMON_TYPES = frozenset(
    {"bool", "uint8", "int8", "int32", "int64", "float16", "float32", "float64"}
)
_NEWER_TYPES = frozenset({"bfloat16", "float8_e4m3fn", "int4", "float4_e2m1fn"})
_OUTSIDE = "Cut the model there, and do this step outside the engine."
_EVALUATION = "Call `model.eval()` before exporting."


def _has_type(is_wanted: Callable[[str], bool]) -> Test:
    # NumPy is slow to name a type, and every node is asked.
    wanted = functools.cache(lambda dtype: dtype is not None and is_wanted(dtype.name))
    return lambda graph, node: any(wanted(t.dtype) for t in (*node.inputs, *node.outputs))


def drops_out(graph: Graph, node: Node) -> bool:
    training = graph.constant(node.input(2))
    return node.input(2) is not None and (training is None or bool(training.any()))


def _is_awkward_in_four_bits(graph: Graph, node: Node) -> bool:
    if not _has_type(("int4", "float4_e2m1fn").__contains__)(graph, node):
        return False
    shape, zero_point = node.inputs[0].shape, graph.constant(node.input(2))
    is_odd = is_static(shape) and math.prod(shape) % 2 == 1
    return is_odd or (zero_point is not None and bool(zero_point.astype(FLOAT32).any()))


def _is_empty_in_one_branch(graph: Graph, node: Node) -> bool:
    results = zip(*(body.outputs for body in node.bodies), strict=False)
    return not graph.is_constant(node.input(0)) and any(
        len({0 in tensor.shape for tensor in pair if tensor.shape is not None}) > 1
        for pair in results
    )


_is_not_wide_integer = _has_type(lambda name: name not in ("int32", "int64"))

FAULTS = (
    Fault(
        None,
        EVERY,
        "strings, complex numbers, int16, unsigned types but uint8, and most tiny types",
        meets=_has_type(lambda name: name not in _COMMON_TYPES and name not in _NEWER_TYPES),
        advice="Export it in int32, int64 or a float type.",
        evidence=READ_AND_SEEN,
    ),
    Fault(
        None,
        ONLY_8_6,
        "bfloat16, 8-bit floats and 4-bit types",
        meets=_has_type(_NEWER_TYPES.__contains__),
        advice="Use TensorRT 10 or newer, or export it in float32.",
        evidence="read in 8.6",
    ),
    Fault(
        ["Cast", "CastLike"],
        EVERY,
        "a cast to or from an 8-bit float or a 4-bit type",
        meets=_has_type(lambda name: name in _NEWER_TYPES and name != "bfloat16"),
        advice="Use QuantizeLinear and DequantizeLinear.",
        evidence="seen on RTX",
    ),
    Fault(
        [
            *("BitShift", "BitwiseAnd", "BitwiseNot", "BitwiseOr", "BitwiseXor", "Compress", "Det"),
            *("Bernoulli", "ImageDecoder", "MaxRoiPool", "MelWeightMatrix", "Multinomial"),
            *("RegexFullMatch", "StringConcat", "StringNormalizer", "StringSplit"),
            *("TfIdfVectorizer", "Unique"),
        ],
        EVERY,
        "this operator",
        advice=_OUTSIDE,
        evidence=READ_AND_SEEN,
    ),
    Fault(
        [
            *(
                "BitCast",
                "CumProd",
                "DequantizePacked",
                "Expm1",
                "LinearAttention",
                "Log1p",
                "LogCumSumExp",
            ),
            *("Pack", "Unpack"),
        ],
        EVERY,
        "this operator, which is newer than opset 24",
        advice="Export at opset 24 or older.",
        evidence="seen on RTX",
    ),
    Fault(
        [
            *("Optional", "OptionalGetElement", "OptionalHasElement", "SequenceConstruct"),
            *("SequenceEmpty", "SequenceErase", "SequenceInsert", "SequenceMap", "SplitToSequence"),
        ],
        EVERY,
        "sequences of tensors and optional values",
        advice=CUT_BEFORE,
        evidence=READ_AND_SEEN,
    ),
    Fault(
        _QUANTISERS,
        AFTER_8_6,
        "4-bit quantisation with a zero point, or of an odd number of elements",
        meets=_is_awkward_in_four_bits,
        advice="Leave that tensor unquantised.",
        evidence="seen on RTX",
    ),
    Fault(
        _QUANTISERS,
        ONLY_8_6,
        "quantisation in blocks",
        meets=differs("block_size", 0),
        silent=True,
        advice="Use TensorRT 10 or newer.",
        evidence="read in 8.6",
    ),
    Fault(
        ["NonZero"],
        ONLY_RTX,
        "this operator",
        advice="Use TensorRT itself, or keep the shape fixed with a mask or a TopK.",
        evidence="seen on RTX",
    ),
    Fault(
        ["If"],
        ONLY_8_6,
        "an If with a result that is empty in one branch only, as in torchvision's batched_nms",
        meets=_is_empty_in_one_branch,
        advice="Export the model without it. For a detector, --nms then adds the NMS.",
        evidence="seen on 8.6",
    ),
    Fault(
        ["STFT"],
        Releases(last=(10, 4)),
        "this operator",
        advice="Use TensorRT 10.5 or newer.",
        evidence=READ,
    ),
    Fault(
        ["TensorScatter"],
        Releases(last=(10, 14)),
        "this operator",
        advice="Export at opset 23 or older.",
        evidence=f"{READ}; in the operator list of 10.15",
    ),
    Fault(
        ["TensorScatter"],
        Releases(first=(10, 15), rtx=True),
        "a TensorScatter that is circular, not 4-D, or along any axis but the third",
        meets=lambda graph, node: (
            node.attrs.get("mode") == "circular"
            or input_rank(node) not in (4, None)
            or node.attrs.get("axis", 2) not in (2, -2)
        ),
        advice="Export at opset 23 or older.",
        evidence="read in 10.16; seen on RTX",
    ),
    Fault(
        REDUCTIONS,
        AFTER_8_6,
        "a reduction whose axes are computed",
        meets=lambda graph, node: (
            node.input(1) is not None and not graph.is_constant(node.input(1))
        ),
        advice="Make the axes constant.",
        evidence="read in 10.10",
    ),
    Fault(
        ["AveragePool", "LpPool"],
        EVERY,
        "dilated pooling",
        meets=is_dilated,
        advice="Write it as a depthwise convolution.",
        evidence=READ_AND_SEEN,
    ),
    Fault(
        ["LpNormalization", "LpPool"],
        EVERY,
        "a norm with `p` other than 1 or 2",
        meets=lambda graph, node: node.attrs.get("p", 2) not in (1, 2),
        advice="Write it with Pow.",
        evidence=READ_AND_SEEN,
    ),
    Fault(
        ["LpPool"],
        ONLY_8_6,
        "the `ceil_mode` of LpPool",
        meets=differs("ceil_mode", 0),
        silent=True,
        advice="Write it with AveragePool and Pow.",
        evidence="read in 8.6",
    ),
    Fault(
        ["GRU", "LSTM", "RNN"],
        EVERY,
        "a recurrent layer with `layout=1`",
        meets=differs("layout", 0),
        silent=True,
        advice="Export it with the time axis first, as PyTorch does.",
        evidence=READ,
    ),
    Fault(
        ["BatchNormalization"],
        EVERY,
        "BatchNormalization in training mode",
        meets=differs("training_mode", 0),
        advice=_EVALUATION,
        evidence=READ_AND_SEEN,
    ),
    Fault(
        ["Dropout"],
        EVERY,
        "Dropout in training mode",
        meets=drops_out,
        advice=_EVALUATION,
        evidence=READ_AND_SEEN,
    ),
    Fault(
        ["Mod"],
        EVERY,
        "a Mod of floats or int8 with `fmod=0`",
        meets=lambda graph, node: not node.attrs.get("fmod") and _is_not_wide_integer(graph, node),
        advice="Write it as `x - floor(x / y) * y`.",
        evidence=READ_AND_SEEN,
    ),
    Fault(
        ["Clip"],
        AFTER_8_6,
        "a Clip of int8 with no minimum",
        meets=lambda graph, node: node.inputs[0].dtype == "int8" and node.input(1) is None,
        advice="Export it in int32.",
        evidence="seen on RTX",
    ),
    Fault(
        [*_ARITHMETIC, "Where"],
        AFTER_8_6,
        "arithmetic on an int8 constant",
        meets=lambda graph, node: any(
            graph.is_constant(t) and t.dtype == "int8" for t in node.inputs
        ),
        advice="Export it in int32.",
        evidence="seen on RTX",
    ),
    Fault(
        ["ConstantOfShape", "If", "Loop"],
        EVERY,
        "uint8 out of this operator",
        meets=lambda graph, node: any(tensor.dtype == "uint8" for tensor in node.outputs),
        advice="Export it in int32.",
        evidence="seen on RTX",
    ),
    Fault(
        ["RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"],
        EVERY,
        "random numbers in float64",
        meets=lambda graph, node: node.attrs.get("dtype") == element_type(FLOAT64),
        advice="Draw them in float32.",
        evidence="seen on RTX",
    ),
    Fault(
        [*_ARITHMETIC, "Clip"],
        ONLY_8_6,
        "arithmetic on int8",
        meets=lambda graph, node: node.inputs[0].dtype == "int8",
        advice="Export it in int32.",
        evidence="seen on 8.6",
    ),
    Fault(
        ["Einsum"],
        Releases(last=(10, 11)),
        "an Einsum that takes a diagonal",
        meets=lambda graph, node: re.search(r"(\w)[\w.]*\1", node.attrs.get("equation", "")),
        advice="Write it with a Gather.",
        evidence="in the operator list of 8.6 and the changelog of 10.12",
    ),
    Fault(
        ["Attention"],
        ONLY_8_6,
        "Attention with `nonpad_kv_seqlen`, even written out",
        meets=lambda graph, node: node.input(6) is not None,
        silent=True,
        advice="Give the padding in `attn_mask`, or use TensorRT 10 or newer.",
        evidence="seen on 8.6, with one query",
    ),
    Fault(
        ["Einsum", "Gemm", "MatMul", "PRelu"],
        EVERY,
        "this operator on integers",
        meets=lambda graph, node: node.inputs[0].dtype in (INT32, INT64),
        advice="Cast its inputs to float32.",
        evidence="read in 10.16; seen on RTX",
    ),
    Fault(
        ["Range"],
        EVERY,
        "a Range of 16-bit floats",
        meets=_has_type(("float16", "bfloat16").__contains__),
        advice="Make it in float32, and cast that.",
        evidence=READ_AND_SEEN,
    ),
)
