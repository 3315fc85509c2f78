"""Resizes that write straight into their Concat."""

from __future__ import annotations

from typing import Any

from onnx_patch.errors import Refusal
from onnx_patch.graph.dims import Shape, is_static
from onnx_patch.graph.editing import Graph
from onnx_patch.graph.ir import INT64, Node, Tensor
from onnx_patch.matching.rule import Match, Rule
from onnx_patch.matching.sources import plugin_behind
from onnx_patch.matching.validity import on_well_formed
from onnx_patch.ops.resize import worth
from onnx_patch.ops.resize.spec import FILTER_SETTINGS, MAX_PARTS, RESIZE, SHIFTING_COORDINATES
from onnx_patch.plugin.form import Deferred, Input, Plugin, carrier, materialise


@on_well_formed
def _check(graph: Graph, concat: Node) -> Match | None:
    if concat.attrs.get("axis") not in (1, -3):
        return None
    if any(len(tensor.shape or ()) != 4 for tensor in concat.inputs):
        return None
    resizes = {t.name: found for t in concat.inputs if (found := _absorbable(graph, t))}
    if not resizes:
        return None
    settings = _settings(next(iter(resizes.values()))[1])
    resizes = {name: found for name, found in resizes.items() if _settings(found[1]) == settings}
    if len(concat.inputs) > MAX_PARTS:
        raise Refusal(f"it has more than the plugin's {MAX_PARTS} inputs")
    # The plugin would resize a skip connection that does not fit, where Concat reports it.
    if len({tuple(tensor.shape[2:]) for tensor in concat.inputs}) > 1:
        raise Refusal("its inputs are not known to have one size")

    inputs = [resizes[t.name][1].inputs[0] if t.name in resizes else t for t in concat.inputs]
    plugin = Plugin("GraftResizeConcat", tuple(inputs), settings)
    extents = tuple(concat.inputs[0].shape[2:])
    if is_static(extents):
        plugin = plugin.updated(attributes={"sizes": extents})
    elif concat.inputs[0].name in resizes:
        size = _size(graph, extents, inputs, [resize for _, resize in resizes.values()])
        plugin = plugin.updated(optional={"size": size})
    return Match(plugin, [*(node for node, _ in resizes.values()), concat], concat.outputs)


def _settings(resize: Plugin) -> dict[str, Any]:
    given = RESIZE.defaults | dict(resize.attributes)
    names = [*FILTER_SETTINGS, *resize.attributes.keys() & {"nearest_ties"}]
    return {name: given[name] for name in names}


def _absorbable(graph: Graph, tensor: Tensor) -> tuple[Node, Plugin] | None:
    """A Resize of height and width whose coordinates follow from its extents alone."""
    found = plugin_behind(graph, tensor, "GraftResize")
    if not found or graph.sole_consumer(tensor) is None:
        return None
    resize, attributes = found[1], RESIZE.defaults | dict(found[1].attributes)
    shape = resize.inputs[0].shape
    plain = (
        shape is not None
        and set(attributes["axes"]) <= {2, 3}
        and set(resize.optional) <= {"size"}
        and not any(isinstance(v, Deferred) and v.from_data for v in resize.optional.values())
        and not attributes["antialias"]
        and attributes["keep_aspect_ratio_policy"] == "stretch"
        and attributes["coordinate_transformation_mode"] not in SHIFTING_COORDINATES
    )
    if not plain or shape is None:
        return None
    for axis, scale in zip(attributes["axes"], attributes.get("scales", ()), strict=False):
        numerator, denominator = float(scale).as_integer_ratio()
        if shape[axis] * numerator != tensor.shape[axis] * denominator:
            return None
    return found


def _size(graph: Graph, extents: Shape, inputs: list[Input], resizes: list[Plugin]) -> Input:
    """The carrier of the output's height and width."""
    for resize in resizes:
        if "size" in resize.optional and list(resize.attributes["axes"]) == [2, 3]:
            return resize.optional["size"]
    for x in inputs:
        assert x.shape is not None
        factors = [a // b if b != 0 else 0 for a, b in zip(extents, x.shape[2:], strict=True)]
        scaled = tuple(a * b for a, b in zip(factors, x.shape[2:], strict=True))
        if is_static(factors) and scaled == extents:
            return _scaled_size(graph, extents, x, [int(f) for f in factors if isinstance(f, int)])
    raise Refusal("its size does not follow from that of any input")


def _scaled_size(graph: Graph, extents: Shape, x: Input, factors: list[int]) -> Deferred:
    def values() -> Tensor:
        shape = graph.add("Shape", [materialise(x)])
        own = graph.add("Gather", [shape, graph.add_constant([2, 3], INT64)])
        return graph.add("Mul", [own, graph.add_constant(factors, INT64)])

    return carrier(graph, extents, values)


RULE = Rule("resize_concat", ("Concat",), _check, worth=worth.with_concat)
