"""Export torchvision's deformable convolution through `deform_conv2d_onnx_exporter`."""

from collections.abc import Iterator
from contextlib import contextmanager

import deform_conv2d_onnx_exporter as exporter
import torch


@contextmanager
def decomposed_deform_conv(gather_nd: bool = True, openvino: bool = False) -> Iterator[None]:
    if exporter.JitScalarType is None:
        # The exporter looks for this class where it lived before PyTorch 2.9.
        from torch.onnx._internal.torchscript_exporter._type_utils import JitScalarType

        exporter.JitScalarType = JitScalarType
    exporter.register_deform_conv2d_onnx_op(gather_nd, openvino)
    try:
        yield
    finally:
        torch.onnx.unregister_custom_op_symbolic(
            "torchvision::deform_conv2d", exporter.onnx_opset_version
        )
