"""mean[n, c, 0, ...] = the mean of x[n, c]"""

from __future__ import annotations

from onnx_patch.errors import ModelError
from onnx_patch.plugin.checks import Output
from onnx_patch.plugin.form import Plugin
from onnx_patch.plugin.spec import Port, Spec

GLOBAL_MEAN = "GraftGlobalMean"


def _outputs(plugin: Plugin) -> list[Output]:
    (x,) = plugin.inputs
    if x.shape is None:
        return [(x.dtype, None)]
    if len(x.shape) < 3:
        raise ModelError(f"its input has shape {list(x.shape)}, and no pixels")
    return [(x.dtype, (*x.shape[:2], *[1] * (len(x.shape) - 2)))]


SPECS = (Spec(GLOBAL_MEAN, [Port("x")], [Port("mean")], _outputs),)
