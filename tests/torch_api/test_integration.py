"""Autograd, layouts, autocast, streams and torch.compile."""

from functools import partial

import pytest

from tests.torch_api.cases import CASES, DEVICES, F, graft, noise, torch, with_gradients

close = partial(torch.testing.assert_close, atol=3e-5, rtol=1e-4)
each_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)
each_device = pytest.mark.parametrize("device", DEVICES)
ONE_OF_EACH = ("bilinear", "reflect", "grid_sample", "resampler", "correlation", "modulated_deform")


class Recorder(torch.utils._python_dispatch.TorchDispatchMode):
    """Collects the calls that reach our operators."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        if operator.namespace == "trtgraft":
            self.calls.append((operator, arguments))
        return operator(*arguments, **(keywords or {}))


@each_case
def test_gradcheck(case):
    assert torch.autograd.gradcheck(case.ours, case.inputs(torch.float64), nondet_tol=1e-12)


@pytest.mark.parametrize("name", ["bilinear", "antialiased", "reflect", "crop"])
def test_linear_operators_have_second_derivatives(name):
    case = CASES[name]
    assert torch.autograd.gradgradcheck(case.ours, case.inputs(torch.float64), fast_mode=True)


@pytest.mark.parametrize("name", [*ONE_OF_EACH, "deform"])
def test_opcheck(name):
    with Recorder() as recorder:
        with_gradients(CASES[name].ours, CASES[name].inputs())
    (forward, arguments), (backward, gradient_arguments) = recorder.calls

    def fresh(values, requires_grad):
        return [
            value.detach().requires_grad_(requires_grad) if torch.is_tensor(value) else value
            for value in values
        ]

    torch.library.opcheck(forward, fresh(arguments, True))
    torch.library.opcheck(backward, fresh(gradient_arguments, False))


@each_case
@each_device
def test_channels_last_and_gaps_change_no_value(case, device):
    inputs = case.inputs(device=device)
    expected = with_gradients(case.ours, inputs)
    gapped = [torch.stack([x, x], -1)[..., 0] for x in inputs]
    close(with_gradients(case.ours, gapped), expected)

    formats = {4: torch.channels_last, 5: torch.channels_last_3d}
    last = [x.to(memory_format=formats.get(x.dim(), torch.preserve_format)) for x in inputs]
    for mixed in (last, last[:1] + inputs[1:], inputs[:1] + last[1:]):
        close(with_gradients(case.ours, mixed), expected)
    output = case.ours(*last)
    cotangent = noise(*output.shape, device=device).to(memory_format=formats[output.dim()])
    close(torch.autograd.grad(output, last, cotangent), expected[1:])
    assert output.stride(-1 if case is CASES["resampler"] else 1) == 1


@each_device
def test_autocast_narrows_data_and_never_positions(device):
    image, grid = noise(1, 2, 3, 3000, device=device), noise(1, 4, 50, 2, device=device).tanh()
    narrow = image.bfloat16()
    deform = CASES["modulated_deform"]
    inputs = deform.inputs(device=device)
    with torch.autocast(device, torch.bfloat16):
        sampled = graft.grid_sample(narrow, grid)
        assert graft.grid_sample(image, grid.bfloat16()).dtype == torch.float32
        assert graft.correlation(image, narrow, max_displacement=1).dtype == torch.bfloat16
        output, *gradients = with_gradients(deform.ours, inputs)
    expected = F.grid_sample(narrow.float(), grid, align_corners=False)
    torch.testing.assert_close(sampled, expected.bfloat16(), atol=2e-2, rtol=0)
    assert output.dtype == torch.bfloat16
    assert {gradient.dtype for gradient in gradients} == {torch.float32}
    assert (output - deform.theirs(*inputs)).norm() < 0.03 * output.float().norm()


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_compiles_without_a_graph_break(name):
    torch._dynamo.reset()
    case = CASES[name]
    compiled = torch.compile(lambda *x: case.ours(*x) * 2, fullgraph=True, backend="aot_eager")
    inputs = case.inputs()
    close(with_gradients(compiled, inputs), with_gradients(lambda *x: case.theirs(*x) * 2, inputs))


def chain(x, offset, weight):
    large = graft.interpolate(graft.pad(x, (1, 1, 1, 1), "reflect") + 1, None, 1.5, "bilinear")
    back = graft.interpolate(large, x.shape[2:])
    costs = graft.correlation(x, back.sin(), max_displacement=1, pad=1)
    warped = graft.grid_sample(back, costs[:, :2].permute(0, 2, 3, 1))
    return graft.deform_conv2d(warped, offset, weight, padding=1).tanh()


def check_chain(compiled, device, sizes, memory_format=torch.contiguous_format):
    for size in sizes:
        shapes = ((2, 4, *size), (2, 18, *size), (5, 4, 3, 3))
        inputs = [noise(*s, device=device).to(memory_format=memory_format) for s in shapes]
        inputs = [tensor.requires_grad_() for tensor in inputs]
        close(with_gradients(compiled, inputs), with_gradients(chain, inputs), atol=1e-3)


@pytest.mark.slow
def test_one_compiled_graph_serves_every_size():
    torch._dynamo.reset()
    compiled = torch.compile(chain, fullgraph=True, dynamic=True, backend="aot_eager")
    check_chain(compiled, "cpu", [(6, 7)])
    with torch.compiler.set_stance("fail_on_recompile"):
        check_chain(compiled, "cpu", [(9, 11)])


@pytest.mark.gpu
@pytest.mark.slow
def test_inductor_on_channels_last():
    torch._dynamo.reset()
    check_chain(torch.compile(chain, fullgraph=True), "cuda", [(6, 7)], torch.channels_last)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_all_work_is_on_the_current_stream(name):
    """A CUDA graph records only what is queued on its own stream."""
    case = CASES[name]
    inputs = [torch.zeros(shape, device="cuda") for shape in case.shapes]
    case.ours(*inputs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = case.ours(*inputs)
    for tensor, values in zip(inputs, case.inputs(device="cuda"), strict=True):
        tensor.copy_(values.detach())
    graph.replay()
    close(output, case.theirs(*inputs))
