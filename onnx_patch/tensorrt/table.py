"""What each TensorRT refuses or misreads, and its workaround: the source of docs/tensorrt.md."""

from __future__ import annotations

from onnx_patch.catalogue import PLUGIN_FAULTS
from onnx_patch.fault import Fault
from onnx_patch.releases import EVERY
from onnx_patch.tensorrt import (
    composites,
    older_spellings,
    refusals,
    rewrites,
    sixteen_bits,
    spellings,
)

BEFORE_MATCHING = (*rewrites.FAULTS, composites.AFFINE_GRID)
"""What these workarounds write may suit a plugin. The others wait, since patterns are written for
the nodes that exporters give."""

FAULTS = (
    *BEFORE_MATCHING,
    *composites.FAULTS,
    *spellings.FAULTS,
    *older_spellings.FAULTS,
    *sixteen_bits.FAULTS,
    *PLUGIN_FAULTS,
    *refusals.FAULTS,
)

UNKNOWN_OPERATOR = Fault(
    (),
    EVERY,
    "an operator that is not ONNX's own, unless a plugin of its name is loaded",
    advice="Load the library that has the plugin, or export the operator in standard nodes.",
    evidence="seen on 8.6 and RTX",
)
