"""DFT, of which PyTorch writes one for each axis of an `fft`, `rfft` or their inverses."""

from __future__ import annotations

from onnx_patch.errors import ModelError, Refusal
from onnx_patch.fault import READ_AND_SEEN, Fault
from onnx_patch.graph.dims import is_static, opaque
from onnx_patch.graph.editing import Graph
from onnx_patch.graph.expressions import Expression
from onnx_patch.graph.ir import INT64, Node
from onnx_patch.plugin import checks
from onnx_patch.plugin.form import Plugin, carrier
from onnx_patch.plugin.spellings import Spelling
from onnx_patch.releases import Releases

AXIS_INPUT_OPSET = 20


def _from_dft(graph: Graph, node: Node) -> Plugin | None:
    if node.domain:
        return None
    (x,) = checks.required_inputs(node, ["input"], optional=2)
    default = -2 if graph.opset >= AXIS_INPUT_OPSET else node.attrs.get("axis", 1)
    axes = (default,) if node.input(2) is None else graph.integers(node.inputs[2])
    if axes is None or (node.input(2) is not None and not is_static(axes)):
        raise Refusal("its axis is not constant")
    if x.shape is None:
        raise Refusal("the rank of its input is unknown")
    flags = {
        name: int(bool(checks.integer(node.attrs, name, 0))) for name in ("inverse", "onesided")
    }
    axis = checks.distinct_axes([axes[0] if len(axes) == 1 else axes], len(x.shape))[0]
    plugin = Plugin("GraftDft", (x,), {"axis": axis, **flags})
    if (given := node.input(1)) is None:
        return plugin
    length, *others = graph.integers(given) or [opaque(given.name, "value")]
    if others or (isinstance(length, int) and length < 1):
        raise ModelError("dft_length must be one positive integer")
    if isinstance(length, int):
        return plugin.updated(attributes={"length": length})
    size = carrier(
        graph,
        (length,),
        lambda: Expression(graph, given).cast(INT64).reshape(1).tensor,
        from_data=not graph.is_shape_derived(given),
    )
    return plugin.updated(optional={"size": size})


_FAULTS = (
    Fault(["DFT"], Releases(last=(11, 1), rtx=True), "this operator", evidence=READ_AND_SEEN),
    Fault(
        ["DFT"],
        Releases(first=(11, 2)),
        "this operator, which is new in it",
        is_doubt=True,
        evidence="in the release notes of 11.2; not run",
    ),
)

SPELLINGS = (Spelling("dft", {"DFT": _from_dft}, faults=_FAULTS),)
