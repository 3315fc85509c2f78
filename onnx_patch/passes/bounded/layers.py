"""Nodes that treat each row by itself, and so serve as they are."""

from __future__ import annotations

from onnx_patch.errors import Refusal
from onnx_patch.graph import dims
from onnx_patch.graph.expressions import Expression
from onnx_patch.graph.ir import Node
from onnx_patch.limits import MAX_BOUNDED_IMAGES
from onnx_patch.passes.bounded.carrier import ACROSS, UNEQUAL, Carrier, Rule, axis_of

_ELEMENTWISE = (
    *("Abs", "Acos", "Acosh", "Add", "And", "Asin", "Asinh", "Atan", "Atanh", "Cast", "Ceil"),
    *("Celu", "Clip", "Cos", "Cosh", "Elu", "Equal", "Erf", "Exp", "Floor", "Gelu", "Greater"),
    *("GreaterOrEqual", "HardSigmoid", "HardSwish", "IsInf", "IsNaN", "LeakyRelu", "Less"),
    *("LessOrEqual", "Log", "Max", "Mean", "Min", "Mish", "Mul", "Neg", "Not", "Or", "Pow"),
    *("PRelu", "Reciprocal", "Relu", "Round", "Selu", "Sigmoid", "Sign", "Sin", "Sinh"),
    *("Softplus", "Softsign", "Sqrt", "Sub", "Sum", "Tan", "Tanh", "Where", "Xor"),
)
_OF_IMAGES = (
    *("AveragePool", "BatchNormalization", "Conv", "ConvTranspose", "DepthToSpace"),
    *("GlobalAveragePool", "GlobalMaxPool", "GroupNormalization", "InstanceNormalization"),
    *("MaxPool", "SpaceToDepth"),
)


def check_broadcast(carrier: Carrier, node: Node) -> None:
    result = node.outputs[0].shape
    for tensor in node.inputs:
        for axis in carrier.sizes.varying(tensor) if tensor.name else ():
            if result is None or result[axis - len(tensor.shape)] != tensor.shape[axis]:
                raise Refusal(UNEQUAL)


def _elementwise(carrier: Carrier, node: Node) -> list[Expression]:
    check_broadcast(carrier, node)
    return carrier.copy(node)


def _divide(carrier: Carrier, node: Node) -> list[Expression]:
    """The processor traps on an integer division by 0, and on one of the least integer by -1."""
    check_broadcast(carrier, node)
    a, b = node.inputs
    known = carrier.graph.constant(b)
    if a.dtype.kind not in "iu" or (known is not None and (known > 0).all()):
        return carrier.copy(node)
    divisor = carrier.filled(b, 1)
    divisor = divisor.only_where(divisor.op("Equal", 0).op("Not"), 1)
    return carrier.copy(node, {0: carrier.filled(a, 0), 1: divisor})


def _of_images(carrier: Carrier, node: Node) -> list[Expression]:
    carrier.only_vary(node, {0: [0]})
    if node.attrs.get("training_mode") or any(tensor.name for tensor in node.outputs[1:]):
        raise Refusal(ACROSS)
    check_images(carrier, node.inputs[0].shape[0])
    return carrier.copy(node)


def _resize(carrier: Carrier, node: Node) -> list[Expression]:
    x, graph = node.inputs[0], carrier.graph
    carrier.only_vary(node, {0: [0]})
    if not carrier.sizes.varying(x):
        return carrier.copy(node)
    scales, sizes = graph.constant(node.input(2)), graph.integers(node.input(3))
    stays = sizes[0] == x.shape[0] if sizes else scales is not None and scales.flat[0] == 1
    mode = node.attrs.get("coordinate_transformation_mode", "")
    stretches = node.attrs.get("keep_aspect_ratio_policy", "stretch") == "stretch"
    if not (stays and stretches) or mode.startswith("tf_") or "axes" in node.attrs:
        raise Refusal(ACROSS)
    check_images(carrier, x.shape[0])
    # A neighbour in the padding has a weight of 0, which would not cancel a NaN.
    inputs = {0: carrier.filled(x, 0)} | ({3: carrier.sizes.bounds(sizes)} if sizes else {})
    (result,) = carrier.copy(node, inputs)
    node.outputs[0].shape = sizes or (x.shape[0], *result.tensor.shape[1:])
    return [result]


def check_images(carrier: Carrier, dim: dims.Dim) -> None:
    if carrier.sizes.varies(dim) and (bound := carrier.sizes.largest(dim)) > MAX_BOUNDED_IMAGES:
        raise Refusal(f"it would work on {bound:,} images, and the limit is {MAX_BOUNDED_IMAGES:,}")


def _along_axis(carrier: Carrier, node: Node) -> list[Expression]:
    rank = len(node.inputs[0].shape)
    if node.op == "LayerNormalization":
        carrier.only_vary(node, {0: range(axis_of(node, -1))})
    elif node.op != "Split" or len(node.outputs) > 1:
        carrier.only_vary(node, {0: {*range(rank)} - {axis_of(node, -(node.op != "Split"))}})
    else:
        node.outputs[0].shape = node.inputs[0].shape
        return [carrier.twin(node.inputs[0])]
    return carrier.copy(node)


def _quantise(carrier: Carrier, node: Node) -> list[Expression]:
    shape, is_whole = node.inputs[0].shape, node.inputs[1].shape in ((), (1,))
    carrier.only_vary(node, {0: {*range(len(shape))} - (set() if is_whole else {axis_of(node, 1)})})
    return carrier.copy(node)


def _roi_align(carrier: Carrier, node: Node) -> list[Expression]:
    _, boxes, images = node.inputs
    carrier.only_vary(node, {1: [0], 2: [0]})
    carrier.match(boxes.shape[:1], images.shape)
    check_images(carrier, boxes.shape[0])
    return carrier.copy(node, {1: carrier.filled(boxes, 0), 2: carrier.filled(images, 0)})


def _grid_sample(carrier: Carrier, node: Node) -> list[Expression]:
    x, grid = node.inputs
    carrier.only_vary(node, {0: [0], 1: range(len(grid.shape) - 1)})
    carrier.match(x.shape[:1], grid.shape[:1])
    return carrier.copy(node, {1: carrier.filled(grid, 0)})


def _cast_like(carrier: Carrier, node: Node) -> list[Expression]:
    return [carrier.twin(node.inputs[0]).cast(node.inputs[1].dtype)]


RULES: dict[str, Rule] = {
    **dict.fromkeys(_ELEMENTWISE, _elementwise),
    **dict.fromkeys(_OF_IMAGES, _of_images),
    **dict.fromkeys(("Div", "Mod"), _divide),
    **dict.fromkeys(("LayerNormalization", "LpNormalization", "Split"), _along_axis),
    **dict.fromkeys(("DequantizeLinear", "QuantizeLinear"), _quantise),
    **dict.fromkeys(("Transpose", "Trilu"), Carrier.copy),
    "CastLike": _cast_like,
    "GridSample": _grid_sample,
    "Resize": _resize,
    "RoiAlign": _roi_align,
}
