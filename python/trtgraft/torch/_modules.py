"""The operators as `torch.nn` modules."""

from typing import Any

import torch
from torch import Tensor, nn

from trtgraft.errors import InputError
from trtgraft.torch._checks import integer
from trtgraft.torch._correlation import correlation
from trtgraft.torch._deform_conv import deform_conv2d, pair

_Pair = int | tuple[int, int]


class Correlation(nn.Module):
    """`correlation` with its settings fixed. It has no parameters."""

    def __init__(
        self,
        *,
        kernel_size: int = 1,
        max_displacement: int,
        stride1: int = 1,
        stride2: int = 1,
        pad: int = 0,
        reduction: str = "mean",
    ) -> None:
        super().__init__()
        self._settings: dict[str, Any] = {
            "kernel_size": kernel_size,
            "max_displacement": max_displacement,
            "stride1": stride1,
            "stride2": stride2,
            "pad": pad,
            "reduction": reduction,
        }

    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        return correlation(a, b, **self._settings)

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in self._settings.items())


class DeformConv2d(nn.Module):
    """As `torchvision.ops.DeformConv2d`, whose state dict it loads."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: _Pair,
        stride: _Pair = 1,
        padding: _Pair = 0,
        dilation: _Pair = 1,
        groups: int = 1,
        bias: bool = True,
    ) -> None:
        super().__init__()
        self.groups = integer("groups", groups, 1)
        for name, channels in (("in_channels", in_channels), ("out_channels", out_channels)):
            if integer(name, channels, 1) % groups:
                raise InputError(f"'{name}' of {channels} does not divide into {groups} groups")
        self.in_channels, self.out_channels = in_channels, out_channels
        self.kernel_size: Any = tuple(pair("kernel_size", kernel_size, 1))
        self.stride: Any = tuple(pair("stride", stride, 1))
        self.padding: Any = tuple(pair("padding", padding, 0))
        self.dilation: Any = tuple(pair("dilation", dilation, 1))
        shape = (out_channels, in_channels // groups, *self.kernel_size)
        self.weight = nn.Parameter(torch.empty(shape))
        self.bias: nn.Parameter | None
        self.register_parameter("bias", nn.Parameter(torch.empty(out_channels)) if bias else None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draws from the distribution that `torch.nn.Conv2d` starts from."""
        bound = self.weight[0].numel() ** -0.5
        for parameter in self.parameters(recurse=False):
            nn.init.uniform_(parameter, -bound, bound)

    def forward(self, input: Tensor, offset: Tensor, mask: Tensor | None = None) -> Tensor:
        geometry = (self.stride, self.padding, self.dilation)
        return deform_conv2d(input, offset, self.weight, self.bias, *geometry, mask)

    def extra_repr(self) -> str:
        names = ("kernel_size", "stride", "padding", "dilation", "groups")
        settings = ", ".join(f"{name}={getattr(self, name)}" for name in names)
        return f"{self.in_channels}, {self.out_channels}, {settings}, bias={self.bias is not None}"
