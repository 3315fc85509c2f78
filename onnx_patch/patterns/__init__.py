"""Recognisers of operators that an exporter took apart."""

from onnx_patch.patterns import cost_volume, deform_conv, transposed_resize, window_attention
from onnx_patch.rule import Rule

RULES: tuple[Rule, ...] = (
    cost_volume.RULE,
    deform_conv.RULE,
    transposed_resize.RULE,
    window_attention.RULE,
)
