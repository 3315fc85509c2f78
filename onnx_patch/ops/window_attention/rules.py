"""Attention in windows, from the pad, roll and partition to their undoing.

Implementations spell the rearranging in many ways, so it is run on element numbers and compared
with what the plugin does. The linear layers act on each token alone, so they move outside it:

    x -> one MatMul for queries, keys and values -> plugin -> the projection
"""

from __future__ import annotations

import math
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from onnx_patch.errors import ModelError, Refusal
from onnx_patch.graph.dims import Shape, is_static
from onnx_patch.graph.editing import Graph
from onnx_patch.graph.expressions import Expression
from onnx_patch.graph.ir import BFLOAT16, FLOAT16, FLOAT32, Array, DType, Node, Tensor
from onnx_patch.matching.rule import Match, Rule
from onnx_patch.matching.validity import on_well_formed
from onnx_patch.matching.walking import nodes_between
from onnx_patch.ops.window_attention.block import Block, find_block
from onnx_patch.ops.window_attention.outline import Outline, find_outline
from onnx_patch.ops.window_attention.reading import Reader
from onnx_patch.ops.window_attention.sizes import find_varying_block
from onnx_patch.ops.window_attention.spec import Windows
from onnx_patch.ops.window_attention.stacks import require_small
from onnx_patch.ops.window_attention.windows import masked_pairs
from onnx_patch.plugin.form import Deferred, Plugin, deferred_constant
from onnx_patch.plugin.nodes import add_results

# The tuned kernels' limits. The generic path would be slower than TensorRT.
_MAX_DEPTH = 128
# Those of the kernels that take a whole window at once, which alone take float32.
_WHOLE_WINDOW_DEPTH = 64
_WHOLE_WINDOW_TOKENS = 256
# Plain attention with such heads is one kernel in TensorRT too.
_FUSED_DEPTHS = (16, 32, 64, 128)
# The kernels read this many channels of a head, or of a row of the bias, at once.
_PACK = 8
# The types that plugins take, each with the rounding in a sum of a bias and a mask.
_ROUNDING = {FLOAT32: 2**-22, FLOAT16: 2**-10, BFLOAT16: 2**-7}


@dataclass(frozen=True, kw_only=True)
class _AttentionMatch(Match):
    block: Block


@on_well_formed
def _check(graph: Graph, softmax: Node) -> Match | None:
    try:
        return _match(graph, softmax)
    except ModelError:
        raise
    except (ArithmeticError, LookupError, RecursionError, TypeError, ValueError) as error:
        # Inference lets nodes pass that could never run, and the arrays that stand for them clash.
        raise Refusal("the shapes or attributes of its nodes contradict one another") from error


def _match(graph: Graph, softmax: Node) -> Match | None:
    outline = find_outline(graph, softmax)
    if outline is None:
        return None
    weights = softmax.outputs[0]
    if (dtype := outline.tokens.dtype) not in _ROUNDING:
        raise Refusal(f"TensorRT plugins do not take {dtype}")
    readers = [node for node in graph.consumers(weights) if not node.is_op("Shape")]
    if len(readers) > 1 or graph.is_output(weights):
        raise Refusal("its attention weights are needed elsewhere too")
    block = _block(graph, outline)
    if block.depth > _MAX_DEPTH:
        raise Refusal(f"only heads of up to {_MAX_DEPTH} channels have a tuned kernel")
    nodes = nodes_between(graph, [block.source], block.output)
    return _AttentionMatch(_plugin(graph, block, dtype), nodes, [block.output], block=block)


def _worth(graph: Graph, match: Match) -> str:
    assert isinstance(match, _AttentionMatch)
    block, qkv = match.block, match.plugin.inputs[0]
    # There, the kernels that take a whole window have no tensor cores.
    if graph.is_before_ampere:
        raise Refusal("the plugin is tuned for the tensor cores of Ampere and later GPUs")
    is_wide = qkv.dtype == FLOAT32 and graph.precision == "fp32"
    if not _takes_whole_windows(block) and (is_wide or not graph.pinned.isdisjoint(match.nodes)):
        raise Refusal("attention of this kind has a tuned kernel only in fp16 and bf16")
    is_plain = not block.has_bias and not block.reading.relative
    if is_plain and block.partitions[0].counts == (1, 1) and block.depth in _FUSED_DEPTHS:
        raise Refusal("TensorRT has a kernel for attention with no windows and no bias")
    return f"one kernel replaces {len(match.nodes)} nodes"


def _takes_whole_windows(block: Block) -> bool:
    windows = block.partitions[0].windows
    is_plain = windows.queries == windows.keys and not windows.grid and not block.reading.relative
    is_small = math.prod(windows.window) <= _WHOLE_WINDOW_TOKENS
    return is_plain and is_small and block.depth <= _WHOLE_WINDOW_DEPTH


def _block(graph: Graph, outline: Outline) -> Block:
    channels = outline.tokens.shape[-1]
    tokens = [tensor for tensor in outline.sources if tensor.shape[-1] == channels]
    source = (tokens or outline.sources)[0]
    if is_static(source.shape):
        return find_block(Reader(graph, outline.softmax, source))
    return find_varying_block(
        graph, outline, next((t for t in tokens if len(t.shape) == 4), source)
    )


def _plugin(graph: Graph, block: Block, dtype: DType) -> Plugin:
    reading, windows = block.reading, block.partitions[0].windows
    usual = asdict(Windows(windows.window))
    attributes: dict[str, Any] = {"window": windows.window, "shift": windows.shift}
    attributes.update(item for item in asdict(windows).items() if item not in usual.items())
    if epsilon := reading.operands[0].epsilon:
        attributes.update(cosine=1, epsilon=epsilon)
    optional = {}
    if (reading.scales == reading.scales[0]).all():
        attributes["scale"] = float(reading.scales[0])
    else:
        optional["scales"] = deferred_constant(graph, reading.scales.astype(FLOAT32))
    if reading.relative:
        if block.has_bias:
            raise Refusal("it has a table or a mask besides its relative positions")
        vectors = np.pad(np.concatenate(reading.relative), [(0, 0), (0, -block.depth % _PACK)])
        optional["relative"] = deferred_constant(graph, vectors.astype(dtype))
    bias = np.zeros((1, len(reading.scales), 1, 1), dtype)
    if block.has_bias or _takes_whole_windows(block):
        tables, mask = _tables_and_mask(block, _ROUNDING[dtype])
        bias = np.pad(tables, [(0, 0)] * 3 + [(0, -tables.shape[-1] % _PACK)]).astype(dtype)
        if mask:
            attributes["mask"] = mask

    weight = np.concatenate([_whole_packs(block, o.weight) for o in reading.operands], axis=1)
    terms = [_whole_packs(block, operand.bias) for operand in reading.operands]
    pairs = zip(terms, reading.operands, strict=True)
    fill = np.concatenate([np.zeros_like(term) if o.is_padded_late else term for term, o in pairs])
    shape = (*_map_shape(block), len(fill))

    def qkv() -> Tensor:
        x = Expression(graph, block.source)
        return _reshaped(_linear(x, weight, np.concatenate(terms)), shape, x)

    inputs = (Deferred(dtype, shape, qkv), *(deferred_constant(graph, a) for a in (bias, fill)))
    return Plugin("GraftWindowAttention", inputs, attributes, optional)


def _map_shape(block: Block) -> Shape:
    given: Shape = block.source.shape
    batch, height, width = block.partitions[0].shape
    if not is_static(given[1:]):
        return given[:3]
    return batch if isinstance(given[0], int) else given[0], height, width


def _whole_packs(block: Block, values: Array) -> Array:
    """Adds zeros to each head along the last axis. They change no product and no length."""
    heads = values.reshape(*values.shape[:-1], len(block.reading.scales), -1)
    widths = [(0, 0)] * values.ndim + [(0, -heads.shape[-1] % _PACK)]
    return np.pad(heads, widths).reshape(*values.shape[:-1], -1)


def _tables_and_mask(block: Block, rounding: float) -> tuple[Array, float]:
    """One table and the value of Swin's mask, or else four tables that have their masks."""
    windows, present = block.partitions[0].windows, ~np.isnan(block.tables[:, 0, 0, 0])
    shape = (*block.tables.shape[:2], *(o.tokens.shape[1] for o in block.reading.operands[:2]))
    require_small(*shape[1:])
    every = np.broadcast_to(block.tables, shape)
    tables = every[present]
    if (tables == tables[0]).all():
        return tables[:1], 0
    if any(windows.shift) and np.isfinite(tables).all():
        masked = masked_pairs(windows.window, windows.shift)[present]
        telling = np.broadcast_to(masked[-1] != masked[0], tables.shape[1:])
        mask = float(np.median((tables[-1] - tables[0])[telling])) if telling.any() else 0
        plain = tables[:1] - mask * masked[:1]
        if (abs(plain + mask * masked - tables) <= 2 * rounding * abs(mask) * masked).all():
            return plain, mask
    return np.where(np.isnan(every), 0, every), 0


def _rewrite(graph: Graph, match: Match) -> None:
    assert isinstance(match, _AttentionMatch)
    block, (attended,) = match.block, add_results(graph, match.plugin)
    weight, bias = block.reading.projection.weight, block.reading.projection.bias
    y = Expression(graph, attended)
    projected = _linear(y, _whole_packs(block, weight.T).T, bias)
    graph.redefine(block.output, _reshaped(projected, block.output_shape, y))


def _reshaped(value: Expression, shape: Shape, like: Expression) -> Tensor:
    """`value` is a list of tokens. An extent that varies is that of the same axis of `like`."""
    if len(shape) == 3 and not is_static(shape[1:]):
        return value.tensor
    extents = [
        dim if isinstance(dim, int) else like.extent(axis) if axis else 0
        for axis, dim in enumerate(shape)
    ]
    return value.reshape(*extents).tensor


def _linear(x: Expression, weight: Array, bias: Array) -> Expression:
    """The result is [batch, tokens, channels], like the rest of a transformer block."""
    batch = x.tensor.shape[0]
    tokens = x.reshape(batch if isinstance(batch, int) else 0, -1, len(weight))
    return tokens @ x.constant(np.ascontiguousarray(weight)) + x.constant(bias)


PATTERNS = (Rule("window_attention", ("Softmax",), _check, _rewrite, _worth),)
