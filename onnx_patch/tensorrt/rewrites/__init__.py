"""Operators and types that TensorRT lacks, written in nodes that it has."""

from onnx_patch.fault import Fault
from onnx_patch.tensorrt.rewrites import (
    col2im,
    conv_transpose,
    float64,
    instance_norm,
    loops,
    mmdeploy,
    ort_operators,
    pooling,
    quantisation,
    quantised_operators,
    scatter_mean,
    sequences,
    shape_arithmetic,
    uint8,
    unreplaced,
)

# Types come first, since the others decide by them.
FAULTS: tuple[Fault, ...] = (
    *float64.FAULTS,
    *quantised_operators.FAULTS,
    *quantisation.FAULTS,
    *uint8.FAULTS,
    *mmdeploy.FAULTS,
    *ort_operators.FAULTS,
    *loops.FAULTS,
    *sequences.FAULTS,
    *col2im.FAULTS,
    *conv_transpose.FAULTS,
    *instance_norm.FAULTS,
    *pooling.FAULTS,
    *scatter_mean.FAULTS,
    *shape_arithmetic.FAULTS,
    *unreplaced.FAULTS,
)
