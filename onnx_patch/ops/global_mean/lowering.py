"""The mean as a GlobalAveragePool."""

from onnx_patch.ops.global_mean.spec import GLOBAL_MEAN
from onnx_patch.plugin.lowering import Lowering

LOWERINGS = {GLOBAL_MEAN: Lowering(lambda call: [call.inputs()[0].op("GlobalAveragePool")])}
