"""InstanceNormalization, GroupNormalization, and the first of these between two Reshapes.

PyTorch writes GroupNorm as Reshape to [N, groups, -1], InstanceNormalization, Reshape back, Mul and
Add. The last two are left to `fusions`.
"""

from __future__ import annotations

import numpy as np

from onnx_patch.errors import Refusal
from onnx_patch.graph.dims import product
from onnx_patch.graph.editing import Graph
from onnx_patch.graph.ir import DATA_TYPES, FLOAT32, RESHAPES, Node, Tensor
from onnx_patch.limits import MAX_PLUGIN_RANK
from onnx_patch.matching.constants import constant_value
from onnx_patch.matching.rule import Match, Rule
from onnx_patch.matching.validity import on_well_formed
from onnx_patch.matching.walking import has_shape, nodes_between, views
from onnx_patch.ops.group_norm import channels as channel_norm
from onnx_patch.ops.group_norm import fusions
from onnx_patch.ops.group_norm.spec import EPSILON, GROUP_NORM
from onnx_patch.plugin.form import Input, Plugin, as_positions, deferred_constant

_PER_CHANNEL_OPSET = 21
# Between fp16 convolutions on an H200, the plugin lost 3 us to TensorRT 8.6 at 57 thousand elements
# and won 136 us at 14 million. This is three times where a line between the two crosses zero.
_LEAST_ELEMENTS = 1 << 20


@on_well_formed
def _check(graph: Graph, node: Node) -> Match | None:
    x, scale, bias = node.inputs
    if not DATA_TYPES.issuperset(tensor.dtype for tensor in node.inputs):
        raise Refusal("its inputs are not all known to be float32, float16 or bfloat16")
    if any(tensor.dtype not in DATA_TYPES for tensor in (scale, bias)):
        raise Refusal("its scale or bias is of a type that no plugin takes")
    if not _has_channels(x):
        raise Refusal("its input's rank or number of channels is unknown")
    channels = x.shape[1]
    groups = channels if node.op == "InstanceNormalization" else node.attrs.get("num_groups", 0)
    length = channels if graph.opset >= _PER_CHANNEL_OPSET else groups
    if groups < 1 or channels % groups or not all(has_shape(t, [length]) for t in (scale, bias)):
        raise Refusal("its channels, groups, scale and bias do not fit one another")

    source, result = _outermost_views(graph, x, node.outputs[0], length)
    affine = (_per_channel(graph, tensor, source.shape[1]) for tensor in (scale, bias))
    attributes = {"groups": groups, "epsilon": node.attrs.get("epsilon", EPSILON)}
    plugin = Plugin(GROUP_NORM, (source, *affine), attributes)
    return Match(plugin, nodes_between(graph, [source, scale, bias], result), [result])


def _has_channels(tensor: Tensor) -> bool:
    shape = list(tensor.shape or ())
    return 2 <= len(shape) <= MAX_PLUGIN_RANK and isinstance(shape[1], int) and shape[1] > 0


def _outermost_views(graph: Graph, x: Tensor, y: Tensor, runs: int) -> tuple[Tensor, Tensor]:
    """The input before its Reshapes, and the result once it has that shape again.

    Each image must still divide into as many `runs` of whole channels.
    """
    results = [y]
    for result in results:
        reshapes = (node for node in graph.consumers(result) if node.is_op(*RESHAPES))
        results += [node.outputs[0] for node in reshapes if node.inputs[0] is result]
    return next(
        (source, result)
        for source in reversed(views(graph, x))
        if _has_channels(source) and source.shape[0] == x.shape[0] and source.shape[1] % runs == 0
        for result in reversed(results)
        if has_shape(result, source.shape) or (source is x and result is y)
    )


def _per_channel(graph: Graph, tensor: Tensor, channels: int) -> Input:
    if (values := constant_value(graph, tensor)) is not None:
        return deferred_constant(graph, np.repeat(values.astype(FLOAT32), channels // values.size))
    if not has_shape(tensor, [channels]):
        raise Refusal("it has a scale or a bias for each group that is not constant")
    return as_positions(graph, tensor)


def _worth(graph: Graph, match: Match) -> str:
    elements = graph.usual(product(match.plugin.inputs[0].shape or ()))
    if elements is not None and elements < _LEAST_ELEMENTS:
        raise Refusal(f"its {elements} elements are too few to pay for the plugin's launches")
    return "the plugin normalises faster, in the layout of its neighbours"


PATTERNS = (
    Rule("group_norm", ("InstanceNormalization", "GroupNormalization"), _check, worth=_worth),
    channel_norm.RULE,
)
FUSIONS = fusions.RULES
