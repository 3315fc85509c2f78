"""Pad and its gradient."""

from collections.abc import Iterator
from typing import NamedTuple

import torch

from benchmarks.harness import Case

_PYTORCH_MODES = {"edge": "replicate", "wrap": "circular"}


class _Workload(NamedTuple):
    shape: tuple[int, ...]
    mode: str
    # Before and after each of the last axes, in PyTorch's order: the last axis first.
    widths: tuple[int, ...]
    channels_last: bool = False

    def label(self, name: str) -> str:
        layout = ", channels-last" if self.channels_last else ""
        return f"{name} {'x'.join(map(str, self.shape))}, {self.mode} {self.widths}{layout}"

    def attributes(self) -> dict[str, object]:
        axes = [len(self.shape) - 1 - i for i in range(len(self.widths) // 2)]
        return {"mode": self.mode, "axes": axes, "pads": self.widths[::2] + self.widths[1::2]}

    def laid_out(self, x: torch.Tensor) -> torch.Tensor:
        return (
            x.movedim(1, -1).contiguous().movedim(-1, 1) if self.channels_last else x.contiguous()
        )

    def pytorch(self, x: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.pad(x, self.widths, _PYTORCH_MODES.get(self.mode, self.mode))


_MAIN = [
    _Workload((32, 128, 128, 96), "constant", (0, 0, 0, 5, 0, 5)),
    _Workload((8, 64, 512, 512), "reflect", (3, 3, 3, 3)),
]
_OTHERS = [
    _Workload((8, 64, 256, 256), "reflect", (3, 3, 3, 3), channels_last=True),
    _Workload((1, 128, 128, 96), "constant", (0, 0, 0, 5, 0, 5)),
    _Workload((8, 67, 149, 203), "edge", (1, 2, 1, 2)),
    _Workload((8, 3, 719, 1279), "reflect", (4, 4, 4, 4), channels_last=True),
    _Workload((64, 512, 14, 14), "constant", (1, 1, 1, 1)),
    _Workload((8, 64, 256, 256), "constant", (-5, -6, -7, -8)),
    _Workload((2, 32, 64, 96, 96), "wrap", (1, 1, 1, 1, 1, 1)),
]


def cases() -> Iterator[Case]:
    for make in (_forward, _gradient):
        for workload in _MAIN + _OTHERS:
            for dtype in (torch.float32, torch.float16) if workload in _MAIN else (torch.float16,):
                x = torch.randn(workload.shape, dtype=dtype, device="cuda")
                yield make(workload, workload.laid_out(x))


def _forward(workload: _Workload, x: torch.Tensor) -> Case:
    return Case(
        workload.label("Pad"),
        "GraftPad",
        [x],
        workload.attributes(),
        {"PyTorch": lambda: workload.pytorch(x)},
        reference=lambda: workload.pytorch(x),
        compiled=workload.pytorch,
    )


def _gradient(workload: _Workload, x: torch.Tensor) -> Case:
    y = workload.pytorch(x.requires_grad_())
    grad = workload.laid_out(torch.randn_like(y))

    def backward() -> torch.Tensor:
        return torch.autograd.grad(y, x, grad, retain_graph=True)[0]

    return Case(
        workload.label("PadGrad"),
        "GraftPadGrad",
        [grad, x.detach()],
        workload.attributes(),
        {"PyTorch": backward},
        reference=backward,
        bytes_moved=grad.nbytes + x.nbytes,
    )
