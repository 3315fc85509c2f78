"""Pad, with amounts that are constant or computed in the graph."""

from __future__ import annotations

import functools

import numpy as np

from onnx_patch.errors import ModelError, Refusal
from onnx_patch.fault import READ, Fault, Workaround, input_rank
from onnx_patch.graph.dims import Dim, Shape, is_static, maximum, opaque
from onnx_patch.graph.editing import Graph
from onnx_patch.graph.ir import INT32, INT64, Node, Tensor, element_type
from onnx_patch.limits import MAX_PLUGIN_RANK, MAX_RANK
from onnx_patch.ops.pad.spec import MODES
from onnx_patch.plugin import checks
from onnx_patch.plugin.form import Deferred, Plugin, carrier
from onnx_patch.plugin.spellings import Spelling, in_normal_form
from onnx_patch.releases import EVERY, ONLY_8_6, Releases


def _from_pad(graph: Graph, node: Node) -> Plugin | None:
    if node.domain:
        return None
    in_attribute = graph.opset < 11
    x, *rest = checks.required_inputs(node, ["data"] if in_attribute else ["data", "pads"], 2)
    pads = graph.add_constant(node.attrs.get("pads", [])) if in_attribute else rest[0]
    if pads.dtype is not None and pads.dtype.kind != "i":
        raise ModelError("pads must be a list of integers")
    mode = checks.choice(node.attrs, "mode", MODES)
    if node.input(3) is None and pads.shape and isinstance(pads.shape[0], int):
        graph.assume_rank(x, min(pads.shape[0] // 2, MAX_RANK))
    if not x.shape:
        raise Refusal("the rank of its input is unknown" if x.shape is None else "it pads a scalar")
    plugin = Plugin("GraftPad", (x,), {"mode": mode})
    if mode == "constant":
        plugin = _with_value(graph, plugin, node)
    return _with_amounts(graph, plugin, pads, node.input(3))


def _with_value(graph: Graph, plugin: Plugin, node: Node) -> Plugin:
    tensor = node.input(2)
    if tensor is None or tensor.shape == (0,):
        return plugin.updated(attributes={"value": checks.number(node.attrs, "value", 0) or None})
    values = graph.constant(tensor)
    if values is not None and values.size != 1:
        raise ModelError(f"constant_value has shape {list(values.shape)}, but must be a scalar")
    if values is not None and values.dtype.kind not in "cOSU":
        exact = values.item()
        with np.errstate(over="ignore"):
            single = float(np.float32(exact))
        if single == exact or exact != exact:
            return plugin.updated(
                attributes={"value": single if np.signbit(single) else single or None}
            )
    return plugin.updated(optional={"value": tensor})


def _amounts(graph: Graph, pads: Tensor, axes: Tensor | None, rank: int) -> tuple[Shape, Shape]:
    """The amounts before and after every axis."""
    listed = tuple(range(rank)) if axes is None else graph.integers(axes)
    amounts = (opaque(pads.name, "amount", i, signed=True) for i in range(2 * rank))
    if listed is None or not is_static(listed):
        unknown = [opaque(amount, axes.name, signed=True) for amount in amounts]  # type: ignore[union-attr]
        return tuple(unknown[:rank]), tuple(unknown[rank:])
    order = checks.distinct_axes(listed, rank)
    checks.expect_shape(pads, (2 * len(order),), "pads")
    values = graph.integers(pads) or tuple(amounts)[: 2 * len(order)]
    begins: list[Dim] = [0] * rank
    ends: list[Dim] = [0] * rank
    for index, axis in enumerate(order):
        begins[axis], ends[axis] = values[index], values[len(order) + index]
    return tuple(begins), tuple(ends)


def _with_amounts(graph: Graph, plugin: Plugin, pads: Tensor, listed: Tensor | None) -> Plugin:
    x = plugin.inputs[0]
    shape = tuple(x.shape or ())
    rank = len(shape)
    begins, ends = _amounts(graph, pads, listed, rank)
    axes = [axis for axis in range(rank) if (begins[axis], ends[axis]) != (0, 0)] or [rank - 1]
    amounts = [begins[axis] for axis in axes] + [ends[axis] for axis in axes]
    checks.fit_int32(amounts, "pads")
    fixed = [amount if isinstance(amount, int) else 0 for amount in amounts]
    plugin = plugin.updated(attributes={"axes": axes, "pads": fixed})
    if is_static(amounts):
        return plugin
    if len(axes) >= MAX_PLUGIN_RANK:
        raise Refusal(f"run-time amounts on {len(axes)} axes do not fit a carrier")

    @functools.cache
    def every_amount() -> Tensor:
        return pads if listed is None else _spread(graph, pads, listed, rank)

    def take(tensor: Tensor, offset: int) -> Tensor:
        return graph.add("Gather", [tensor, graph.add_constant([offset + a for a in axes], INT64)])

    @functools.cache
    def lead() -> Tensor:
        return graph.add("Add", [take(graph.add("Shape", [x]), 0), take(every_amount(), 0)])

    def carried_lead() -> Tensor:
        # No extent is negative. Cropping more than the input has leaves as little as cropping all.
        zero = graph.add_constant(0, INT64)
        if graph.opset >= 12:
            return graph.add("Max", [lead(), zero])
        return graph.add("Where", [graph.add("Less", [lead(), zero]), zero, lead()])

    def size() -> Tensor:
        return graph.add("Add", [lead(), take(every_amount(), rank)])

    from_data = not all(graph.is_shape_derived(t) for t in (pads, listed) if t is not None)
    leads = tuple(maximum(shape[axis] + begins[axis], 0) for axis in axes)
    sizes = tuple(shape[axis] + begins[axis] + ends[axis] for axis in axes)
    carriers: dict[str, Deferred] = {"size": carrier(graph, sizes, size, from_data=from_data)}
    if not is_static(amounts[: len(axes)]):
        carriers["lead"] = carrier(graph, leads, carried_lead, from_data=from_data)
    return plugin.updated(optional=carriers)


def _spread(graph: Graph, pads: Tensor, axes: Tensor, rank: int) -> Tensor:
    """Turn amounts for the listed axes into amounts for all."""
    order = graph.integers(axes)
    if order is not None and is_static(order):
        places = {axis: index for index, axis in enumerate(checks.distinct_axes(order, rank))}
        count = len(places)
        picks = [
            places[a] + side if a in places else 2 * count
            for side in (0, count)
            for a in range(rank)
        ]
        extended = graph.add("Concat", [pads, graph.add_constant([0], INT64)], axis=0)
        return graph.add("Gather", [extended, graph.add_constant(picks, INT64)])
    count_tensor = graph.add_constant(rank, INT64)
    begins = graph.add("Mod", [graph.add("Cast", [axes], to=element_type(INT64)), count_tensor])
    indices = graph.add("Concat", [begins, graph.add("Add", [begins, count_tensor])], axis=0)
    return graph.add("ScatterElements", [graph.add_constant([0] * 2 * rank, INT64), indices, pads])


def _admit(graph: Graph, node: Node, plugin: Plugin) -> None:
    x = node.inputs[0]
    if x.dtype is None:
        raise Refusal("the type of its input is unknown")
    if x.dtype == INT32 and graph.is_shape_derived(x):
        raise Refusal("it pads a shape, which TensorRT computes on the host")


def _crops(plugin: Plugin) -> bool:
    return "size" not in plugin.optional and min(plugin.attributes["pads"], default=0) < 0


def _pad_every_axis(graph: Graph, node: Node) -> None:
    if (rank := input_rank(node)) is None:
        raise Refusal("the rank of its input is unknown")
    node.inputs[1] = _spread(graph, node.inputs[1], node.inputs.pop(), rank)


_FAULTS = (
    Fault(
        ["Pad"],
        ONLY_8_6,
        "wrap padding",
        meets=lambda graph, node: node.attrs.get("mode") == "wrap",
        evidence="read in 8.6",
    ),
    Fault(
        ["Pad"],
        Releases(last=(10, 3)),
        "negative pads",
        meets=in_normal_form(_crops),
        evidence=READ,
    ),
    Fault(
        ["Pad"],
        EVERY,
        "negative pads in any mode but `constant`",
        meets=in_normal_form(lambda p: _crops(p) and p.attributes["mode"] != "constant"),
        is_doubt=True,
        evidence="read in 10.10, which pads before it crops",
    ),
    Fault(
        ["Pad"],
        ONLY_8_6,
        "a Pad with `axes`",
        meets=lambda graph, node: node.input(3) is not None,
        workaround=Workaround("amounts for every axis", _pad_every_axis),
        evidence="seen on 8.6",
    ),
    Fault(
        ["Pad"],
        Releases((10, 0), (10, 3)),
        "a Pad whose `axes` are computed",
        meets=lambda graph, node: (
            node.input(3) is not None and not graph.is_constant(node.input(3))
        ),
        evidence=READ,
    ),
)


def _worth(graph: Graph, plugin: Plugin) -> str:
    if plugin.attributes["mode"] == "constant":
        raise Refusal("TensorRT fuses constant padding into its neighbours")
    return "the plugin pads faster"


SPELLINGS = (Spelling("pad", {"Pad": _from_pad}, _worth, _FAULTS, _admit),)
