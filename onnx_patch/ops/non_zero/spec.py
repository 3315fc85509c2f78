"""The places of a vector's elements that are not zero, in order and then -1, and their count."""

from __future__ import annotations

from onnx_patch.graph.ir import INT32
from onnx_patch.plugin import checks
from onnx_patch.plugin.checks import Output
from onnx_patch.plugin.form import Plugin
from onnx_patch.plugin.spec import Port, Role, Spec

NON_ZERO = "GraftNonZero"


def _outputs(plugin: Plugin) -> list[Output]:
    return [(INT32, checks.shape_of(plugin.inputs[0], 1, "the input")), (INT32, (1,))]


SPECS = (
    Spec(
        NON_ZERO,
        [Port("x")],
        [Port("indices", Role.INT32), Port("count", Role.INT32)],
        _outputs,
        takes_integers=True,
    ),
)
