"""Deformable convolution beside torchvision's, and beside a plain convolution as a floor."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
import torchvision

from benchmarks.harness import Case


class Layer(NamedTuple):
    shape: tuple[int, int, int, int]
    outputs: int
    kernel: int = 3
    offset_groups: int = 1


MAIN = Layer((8, 256, 64, 64), 256)
CENTERNET = [
    Layer((1, 512, 16, 16), 256),
    Layer((1, 256, 32, 32), 128),
    Layer((1, 128, 64, 64), 64),
]
OTHERS = [
    Layer((8, 64, 128, 128), 64),
    Layer((8, 128, 64, 64), 128),
    Layer((8, 512, 32, 32), 512),
    Layer((8, 256, 64, 64), 256, kernel=1),
    Layer((1, 64, 128, 128), 256, kernel=7),
    Layer((4, 64, 180, 320), 64, offset_groups=8),
    Layer((1, 96, 120, 160), 96, offset_groups=16),
    Layer((3, 67, 45, 53), 35),
]


def cases() -> Iterator[Case]:
    for backward in (False, True):
        for channels_last in (False, True):
            yield case(MAIN, torch.float16, channels_last, backward)
            yield case(MAIN, torch.float32, channels_last, backward)
            yield case(MAIN, torch.float32, channels_last, backward, tf32=True)
        for layer in CENTERNET:
            yield case(layer, torch.float16, True, backward)
        for layer in OTHERS:
            yield case(layer, torch.float16, False, backward)
            yield case(layer, torch.float32, False, backward)


def case(
    layer: Layer, dtype: torch.dtype, channels_last: bool, backward: bool, tf32: bool = False
) -> Case:
    batch, channels, *size = layer.shape
    kernel, pad = layer.kernel, layer.kernel // 2
    slots = layer.offset_groups * kernel * kernel
    layout = torch.channels_last if channels_last else torch.contiguous_format

    def normal(*shape: int) -> torch.Tensor:
        return torch.randn(shape, device="cuda", dtype=dtype).contiguous(memory_format=layout)

    x, offset = normal(*layer.shape), normal(batch, 2 * slots, *size)
    mask = normal(batch, slots, *size).sigmoid()
    weight = normal(layer.outputs, channels, kernel, kernel) / (kernel * channels**0.5)
    bias = torch.randn(layer.outputs, device="cuda", dtype=dtype)
    grad = normal(batch, layer.outputs, *size)
    tensors = [x, weight, offset, bias, mask]

    def convolve(
        x: torch.Tensor,
        weight: torch.Tensor,
        offset: torch.Tensor,
        bias: torch.Tensor,
        mask: torch.Tensor,
    ) -> torch.Tensor:
        y: torch.Tensor = torchvision.ops.deform_conv2d(x, offset, weight, bias, 1, pad, 1, mask)
        return y

    def reference() -> torch.Tensor:
        doubles = [tensor.double().requires_grad_(backward) for tensor in tensors]
        y = convolve(*doubles)
        return torch.autograd.grad(y, doubles[0], grad.double())[0] if backward else y

    label = " ".join(
        ["DeformConv"]
        + ["backward"] * backward
        + ["x".join(map(str, layer.shape)), f"{kernel}x{kernel} to {layer.outputs}"]
        + [f"in {layer.offset_groups} offset groups"] * (layer.offset_groups > 1)
        + ["channels-last"] * channels_last
        + ["TF32"] * tf32
    )
    attributes = {"pads": [pad] * 4, "offset_group": layer.offset_groups, "tf32": int(tf32)}
    if backward:
        leaves = [tensor.detach().requires_grad_() for tensor in tensors]
        y = convolve(*leaves)
        return Case(
            label,
            "GraftDeformConvGrad",
            [x, weight, offset, grad, mask],
            {**attributes, "optional_inputs": "mask"},
            {"torchvision": lambda: torch.autograd.grad(y, leaves, grad, retain_graph=True)},
            reference,
        )
    peers = {"torchvision": lambda: convolve(*tensors)}
    # cuDNN uses TF32 for float32 unless told otherwise.
    if layer == MAIN and (tf32 or dtype != torch.float32):
        peers["plain convolution"] = lambda: torch.nn.functional.conv2d(x, weight, bias, 1, pad)
    attributes["optional_inputs"] = "bias,mask"
    return Case(label, "GraftDeformConv", tensors, attributes, peers, reference)
