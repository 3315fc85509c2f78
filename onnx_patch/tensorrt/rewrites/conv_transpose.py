"""ConvTranspose with its padding stated. On each axis, as in ONNX Runtime:

    full = (extent - 1) * stride + (kernel - 1) * dilation + 1 + output_padding
    total padding = max(full - wanted, 0)

`output_shape` gives `wanted`, or else SAME makes it extent * stride. The larger half of the
padding goes first, except under SAME_UPPER.
"""

from __future__ import annotations

from onnx_patch.errors import ModelError, Refusal
from onnx_patch.fault import Fault, Workaround
from onnx_patch.graph.dims import is_static
from onnx_patch.graph.editing import Graph
from onnx_patch.graph.expressions import Expression
from onnx_patch.graph.ir import Node
from onnx_patch.plugin import checks
from onnx_patch.releases import EVERY
from onnx_patch.tensorrt.rewrites.writing import AUTO_PADS, ranked, replace


def _has_implied_padding(graph: Graph, node: Node) -> bool:
    is_automatic = node.attrs.get("auto_pad", "NOTSET") != "NOTSET"
    return "output_shape" in node.attrs or (
        is_automatic and any(node.attrs.get("output_padding", ()))
    )


def _state_padding(graph: Graph, node: Node) -> None:
    kernel = node.attrs.get("kernel_shape") or (node.inputs[1].shape or ())[2:]
    if not kernel or not is_static(kernel):
        raise Refusal("the size of its kernel is not fixed")
    count, auto_pad = len(kernel), checks.choice(node.attrs, "auto_pad", AUTO_PADS)
    strides = checks.integers(node.attrs, "strides", [1] * count, 1)
    dilations = checks.integers(node.attrs, "dilations", [1] * count, 1)
    extras = checks.integers(node.attrs, "output_padding", [0] * count, 0)
    # What each axis has beyond extent * stride.
    margins = [
        (size - 1) * dilation + 1 + extra - stride
        for size, dilation, extra, stride in zip(kernel, dilations, extras, strides, strict=True)
    ]
    wanted = node.attrs.get("output_shape", [])[-count:]
    extents = (node.inputs[0].shape or ())[2:]
    rounds_up = int(auto_pad != "SAME_UPPER")
    if not wanted:
        totals = margins if auto_pad.startswith("SAME") else [0] * count
    elif len(wanted) < count:
        raise ModelError(f"its output_shape is {wanted}, and its kernel has {count} axes")
    elif len(extents) == count and is_static(extents):
        totals = [
            e * s + m - w for e, s, m, w in zip(extents, strides, margins, wanted, strict=True)
        ]
        extras = [extra + max(-total, 0) for extra, total in zip(extras, totals, strict=True)]
    else:
        _crop(graph, node, strides, margins, wanted, rounds_up)
        return
    starts = [(max(total, 0) + rounds_up) // 2 for total in totals]
    ends = [max(total, 0) - start for total, start in zip(totals, starts, strict=True)]
    replace(node, _with_padding(graph, node, starts + ends, extras))


def _crop(
    graph: Graph,
    node: Node,
    strides: list[int],
    margins: list[int],
    wanted: list[int],
    rounds_up: int,
) -> None:
    """The padding follows the input's size, so it is cut from the largest result."""
    x, axes = ranked(graph, node.inputs[0]), list(range(2, 2 + len(wanted)))
    full = x.op("Shape").pick(axes) * x.ints(strides) + x.ints(margins)
    total = full - x.ints(wanted)
    starts = (total.only_where(total > 0) + rounds_up) / 2
    y = _with_padding(graph, node, [0, 0] * len(axes), [stride - 1 for stride in strides])
    replace(node, y.op("Slice", starts, starts + x.ints(wanted), x.ints(axes)))


def _with_padding(graph: Graph, node: Node, pads: list[int], extras: list[int]) -> Expression:
    kept = {k: v for k, v in node.attrs.items() if k not in ("auto_pad", "output_shape")}
    stated = kept | {"pads": pads, "output_padding": extras}
    return Expression(graph, graph.add("ConvTranspose", node.inputs, **stated))


def _pads_without_bias(graph: Graph, node: Node) -> bool:
    bias, extras = node.input(2), node.attrs.get("output_padding", ())
    ends = node.attrs.get("pads", [0] * 2 * len(extras))[len(extras) :]
    is_padded = any(extra > end for extra, end in zip(extras, ends, strict=False))
    return is_padded and bias is not None and not graph.is_constant(bias)


def _add_bias(graph: Graph, node: Node) -> None:
    spread = ranked(graph, node.inputs[2]).reshape(-1, *[1] * len(node.attrs["output_padding"]))
    y = Expression(graph, graph.add("ConvTranspose", node.inputs[:2], **node.attrs))
    replace(node, y + spread)


FAULTS = (
    Fault(
        ["ConvTranspose"],
        EVERY,
        "`output_shape`, and `output_padding` beside `auto_pad`",
        meets=_has_implied_padding,
        silent=True,
        workaround=Workaround("explicit pads, or a Slice for dynamic sizes", _state_padding),
        advice="Export it with `pads`.",
        evidence="read in 8.6 and 10.16; seen on 8.6",
    ),
    Fault(
        ["ConvTranspose"],
        EVERY,
        "a computed bias beside `output_padding`",
        meets=_pads_without_bias,
        silent=True,
        workaround=Workaround("an Add", _add_bias),
        evidence="read in 8.6 and 10.16",
    ),
)
