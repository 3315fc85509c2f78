"""Runs one operator on PyTorch tensors, in every layout that a host can hand it."""

import pytest
import torch

from trtgraft._operator import Operator
from trtgraft.torch._launch import empty_outputs, view

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
TUNED_TYPES = [torch.float32, torch.float16, torch.bfloat16]
# "padded" is TensorRT's HWC8: channels-last, with the channels rounded up to 8.
LAYOUTS = ["linear", "channels_last", "padded"]
# One rounding of the result, with room for sums in float32.
TOLERANCE = {torch.float64: 1e-10, torch.float32: 2e-5, torch.float16: 1e-3, torch.bfloat16: 8e-3}

_GUARD = 64


def lay_out(tensor, layout):
    """A copy in one of LAYOUTS, or "unaligned": linear, one element past a 16-byte boundary."""
    if layout == "linear":
        return tensor.contiguous()
    if layout == "unaligned":
        return tensor.new_empty(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)
    padding = -tensor.shape[1] % 8 if layout == "padded" else 0
    last = tensor.movedim(1, -1)
    memory = _poison(tensor.new_empty(*last.shape[:-1], last.shape[-1] + padding))
    result = memory[..., : last.shape[-1]].copy_(last).movedim(-1, 1)
    result.channel_padding = padding
    return result


def run(name, inputs, attributes, path="auto", output_layout=None):
    """Returns the outputs and the kernel's name.

    Outputs and workspace start poisoned, and guard elements around each output must survive.
    An output that follows a "padded" first input is padded too, and its padding must be zero.
    """
    operator = Operator(name, attributes)
    views = [
        view(tensor)._replace(channel_padding=getattr(tensor, "channel_padding", 0))
        for tensor in inputs
    ]
    if output_layout is None and views[0].channel_padding:
        output_layout = "padded"
    outputs = [
        _GuardedOutput(like, output_layout if like.ndim == inputs[0].ndim > 2 else None)
        for like in empty_outputs(operator, inputs)
    ]
    device = inputs[0].device
    output_views = [output.view for output in outputs]
    size = operator.workspace_size(views, output_views, device.type)
    workspace = torch.full((size + 512,), 0xFF, dtype=torch.uint8, device=device)
    start = -workspace.data_ptr() % 256
    kernel = operator.launch(
        views,
        output_views,
        device.type,
        stream=torch.cuda.current_stream().cuda_stream if device.type == "cuda" else 0,
        workspace=workspace.data_ptr() + start,
        workspace_size=size,
        path=path,
    )
    assert (workspace[start + size :] == 0xFF).all(), f"{kernel} wrote past its workspace"
    return [output.checked(kernel) for output in outputs], kernel


def assert_close(actual, expected, tolerance=None):
    """Within `tolerance` of the largest expected value. NaN never passes."""
    assert actual.shape == expected.shape
    if expected.numel():
        tolerance = tolerance or TOLERANCE[actual.dtype]
        expected = expected.detach().to(actual.device, torch.float64)
        error = (actual.detach().double() - expected).abs().max().item()
        bound = tolerance * expected.abs().max().item()
        assert error <= bound, f"off by {error:.3g}, and the bound is {bound:.3g}"


def _poison(tensor):
    # All bits set is NaN in every floating type.
    tensor.view(-1).view(torch.uint8).fill_(0xFF)
    return tensor


class _GuardedOutput:
    def __init__(self, like, layout):
        template = like if layout is None else lay_out(like, layout)
        self.padding = getattr(template, "channel_padding", 0) if like.numel() else 0
        span = like.numel() + (like.numel() // like.shape[1] * self.padding if self.padding else 0)
        self.start = _GUARD + (layout == "unaligned")
        self.memory = _poison(like.new_empty(self.start + span + _GUARD))
        self.tensor = self.memory.as_strided(like.shape, template.stride(), self.start)
        self.view = view(self.tensor)._replace(channel_padding=self.padding)

    def checked(self, kernel):
        guards = torch.cat([self.memory[: self.start], self.memory[-_GUARD:]])
        assert (guards.view(torch.uint8) == 0xFF).all(), f"{kernel} wrote outside its output"
        if self.padding:
            pixels = self.memory[self.start : -_GUARD].view(-1, self.tensor.shape[1] + self.padding)
            assert (pixels[:, -self.padding :] == 0).all(), f"{kernel} left padding unwritten"
        return self.tensor
