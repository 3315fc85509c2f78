"""The ScatterElements and ScatterND that TensorRT's own layer does not take."""

from __future__ import annotations

from onnx_patch.errors import Refusal
from onnx_patch.fault import READ_AND_SEEN, Fault, differs
from onnx_patch.graph.editing import Graph
from onnx_patch.graph.ir import INT32, Node, element_type
from onnx_patch.ops.scatter.spec import REDUCTIONS
from onnx_patch.plugin import checks
from onnx_patch.plugin.form import Deferred, Plugin
from onnx_patch.plugin.spellings import Spelling
from onnx_patch.releases import AFTER_8_6, EVERY, ONLY_8_6, ONLY_RTX


def _reduction(node: Node) -> str:
    return checks.choice(node.attrs, "reduction", REDUCTIONS)


def _has_spare_updates(node: Node) -> bool:
    data, indices = (tensor.shape or () for tensor in node.inputs[:2])
    return node.op == "ScatterElements" and any(
        isinstance(room, int) and isinstance(count, int) and count > room
        for room, count in zip(data, indices, strict=False)
    )


def _from_scatter(graph: Graph, node: Node) -> Plugin | None:
    # A mean is rewritten as two sums.
    if node.domain or node.attrs.get("reduction") == "mean":
        return None
    data, indices, updates = checks.required_inputs(node, ["data", "indices", "updates"])
    if _reduction(node) == "none" and not _has_spare_updates(node):
        return None
    narrow = Deferred(
        INT32, indices.shape, lambda: graph.add("Cast", [indices], to=element_type(INT32))
    )
    inputs = data, indices if indices.dtype == INT32 else narrow, updates
    plugin = Plugin("GraftScatter", inputs, {"reduction": _reduction(node)})
    if node.op == "ScatterND":
        return plugin.updated(attributes={"indexing": "slices"})
    shape = next((t.shape for t in (data, indices, updates) if t.shape is not None), None)
    axis = checks.integer(node.attrs, "axis", 0, -checks.INT32_MAX)
    if shape is None and axis < 0:
        raise Refusal("the rank of its input is unknown")
    axis = axis if shape is None else checks.distinct_axes([axis], len(shape))[0]
    return plugin.updated(attributes={"axis": axis})


def _admit(graph: Graph, node: Node, plugin: Plugin) -> None:
    if node.inputs[0].dtype == INT32 and _reduction(node) == "mul":
        raise Refusal("it multiplies integers, which the plugin does not")


_reduces = differs("reduction", "none")

_FAULTS = (
    Fault(
        ["ScatterElements", "ScatterND"],
        ONLY_8_6,
        "a scatter's `reduction`",
        meets=_reduces,
        silent=True,
        evidence="read in 8.6",
    ),
    Fault(
        ["ScatterND"], AFTER_8_6, "a scatter's `reduction`", meets=_reduces, evidence=READ_AND_SEEN
    ),
    Fault(
        ["ScatterElements"],
        ONLY_RTX,
        "a scatter's `reduction`",
        meets=_reduces,
        evidence="seen on RTX",
    ),
    Fault(
        ["ScatterElements"],
        EVERY,
        "more updates along the axis than the data has elements",
        meets=lambda graph, node: _has_spare_updates(node),
        evidence="seen on RTX",
    ),
)

SPELLINGS = (
    Spelling(
        "scatter",
        dict.fromkeys(("ScatterElements", "ScatterND"), _from_scatter),
        faults=_FAULTS,
        admit=_admit,
    ),
)
