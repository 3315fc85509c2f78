"""The meaning of the correlation and its gradient, on whichever path the library chooses."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

torch = pytest.importorskip("torch")

from tests.operators.correlation_reference import by_loop, by_slices, gradients_by_slices  # noqa: E402
from tests.support.operators import DEVICES, LAYOUTS, TUNED_TYPES, assert_close, lay_out, run  # noqa: E402
from trtgraft import ops  # noqa: E402
from trtgraft.errors import InputError  # noqa: E402

PWC = {"max_displacement": 4, "pad": 4}


def random(*shape, dtype=torch.float64, device="cpu", seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(shape, generator=generator, dtype=torch.float64).to(device, dtype)


def pair(*shape, **options):
    return random(*shape, seed=1, **options), random(*shape, seed=2, **options)


def forward(a, b, attributes, **options):
    return run("GraftCorrelation", [a, b], attributes, **options)[0][0]


def backward(a, b, grad, attributes, **options):
    return run("GraftCorrelationGrad", [a, b, grad], attributes, **options)[0]


def assert_matches_slices(a, b, attributes, grad_layout="linear"):
    costs = forward(a, b, attributes)
    assert_close(costs, by_slices(a.double(), b.double(), **attributes))
    grad = lay_out(random(*costs.shape, dtype=a.dtype, device=a.device), grad_layout)
    expected = gradients_by_slices(a.double(), b.double(), grad.double(), **attributes)
    for actual, wanted in zip(backward(a, b, grad, attributes), expected, strict=True):
        assert_close(actual, wanted)


@st.composite
def problems(draw):
    attributes = {
        "kernel_size": draw(st.sampled_from([1, 3, 5])),
        "max_displacement": draw(st.integers(0, 4)),
        "stride1": draw(st.integers(1, 4)),
        "stride2": draw(st.integers(1, 3)),
        "pad": draw(st.integers(0, 6)),
    }
    least = max(
        1, 2 * (attributes["max_displacement"] - attributes["pad"]) + attributes["kernel_size"]
    )
    extent = st.integers(least, least + 5)
    return draw(st.tuples(st.integers(1, 2), st.integers(1, 4), extent, extent)), attributes


@pytest.mark.parametrize("device", DEVICES)
@settings(max_examples=25)
@given(problems())
def test_forward_matches_the_definition(device, problem):
    shape, attributes = problem
    a, b = pair(*shape)
    expected = torch.from_numpy(by_loop(a.numpy(), b.numpy(), **attributes))
    assert_close(forward(a.to(device), b.to(device), attributes), expected)


@pytest.mark.parametrize("device", DEVICES)
@settings(max_examples=40)
@given(problems(), st.sampled_from(LAYOUTS), st.sampled_from(LAYOUTS))
def test_matches_pytorch_and_autograd(device, problem, layout, grad_layout):
    shape, attributes = problem
    a, b = (lay_out(x, layout) for x in pair(*shape, device=device))
    assert_matches_slices(a, b, attributes, grad_layout)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", TUNED_TYPES)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_type_and_layout(device, dtype, layout):
    a, b = (lay_out(x, layout) for x in pair(2, 21, 7, 12, dtype=dtype, device=device))
    assert_matches_slices(a, b, PWC, layout)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("shape", "attributes"),
    [
        ((1, 2, 3, 3), {"max_displacement": 2, "stride1": 2, "stride2": 2, "pad": 2}),
        ((1, 32, 11, 11), {"max_displacement": 2, "kernel_size": 3, "pad": 3}),
        ((1, 32, 11, 11), PWC),
        ((1, 2, 5, 6), {"max_displacement": 11, "pad": 11}),
    ],
)
def test_cases_that_broke_others(device, shape, attributes):
    a, b = pair(*shape, dtype=torch.float32, device=device)
    assert_matches_slices(a, b, attributes)
    costs = forward(a, b, attributes)
    assert torch.equal(costs, forward(a, b, attributes))
    first, second = (backward(a, b, costs, attributes) for _ in range(2))
    assert all(map(torch.equal, first, second))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("input_layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize("output_layout", ["NCHW", "NHWC"])
def test_layout_attributes_and_the_sum(device, dtype, input_layout, output_layout):
    def arrange(tensor, layout):
        return tensor.permute(0, 2, 3, 1).contiguous() if layout == "NHWC" else tensor

    a, b = pair(2, 8, 5, 8, dtype=dtype, device=device)
    grad = random(2, 81, 5, 8, dtype=dtype, device=device)
    attributes = {"input_layout": input_layout, "output_layout": output_layout, "reduction": "sum"}
    inputs = [arrange(x, input_layout) for x in (a, b)]
    expected = 8 * by_slices(a.double(), b.double(), **PWC)
    assert_close(forward(*inputs, PWC | attributes), arrange(expected, output_layout))
    actual = backward(*inputs, arrange(grad, output_layout), PWC | attributes)
    expected = gradients_by_slices(a.double(), b.double(), 8 * grad.double(), **PWC)
    for gradient, wanted in zip(actual, expected, strict=True):
        assert_close(gradient, arrange(wanted, input_layout))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize(("activation", "slope"), [("relu", 0), ("leaky_relu", 0.25)])
def test_activation(device, dtype, activation, slope):
    a, b = pair(1, 5, 6, 8, dtype=dtype, device=device)
    expected = torch.nn.functional.leaky_relu(by_slices(a.double(), b.double(), **PWC), slope)
    assert_close(forward(a, b, {**PWC, "activation": activation, "alpha": 0.25}), expected)


@pytest.mark.parametrize("device", DEVICES)
def test_half_precision_sums_do_not_overflow(device):
    a = torch.full((1, 64, 2, 8), 200, dtype=torch.float16, device=device)
    assert (forward(a, a, {"max_displacement": 0}) == 40000).all()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("shape", [(0, 3, 4, 5), (2, 3, 0, 5)])
def test_empty_inputs(device, shape):
    a, b = pair(*shape, dtype=torch.float32, device=device)
    costs = forward(a, b, PWC)
    assert costs.shape == (shape[0], 81, *shape[2:])
    assert [gradient.shape for gradient in backward(a, b, costs, PWC)] == [shape, shape]


@pytest.mark.parametrize("device", DEVICES)
def test_a_sum_over_no_channels_is_zero(device):
    a, b = pair(1, 0, 2, 3, dtype=torch.float32, device=device)
    costs = forward(a, b, {**PWC, "reduction": "sum"})
    assert torch.equal(costs.cpu(), torch.zeros(1, 81, 2, 3))


def test_numpy_function():
    a, b = (x.numpy() for x in pair(2, 3, 9, 8))
    attributes = {"max_displacement": 3, "kernel_size": 3, "stride1": 2, "stride2": 3, "pad": 2}
    actual = ops.correlation(a[:, :, ::-1], b, **attributes)
    np.testing.assert_allclose(actual, by_loop(a[:, :, ::-1], b, **attributes), atol=1e-12)


@pytest.mark.parametrize(
    ("shapes", "attributes", "message"),
    [
        ([(1, 2, 9, 9), (1, 2, 9, 8)], PWC, "'b' must have the shape of 'a'"),
        ([(2, 9, 9)] * 2, PWC, "'a' must have 4 dimensions"),
        ([(1, 2, 8, 9)] * 2, {"max_displacement": 4}, "too small for max_displacement 4"),
        ([(1, 2, 9, 9)] * 2, {}, "'max_displacement' is required"),
        ([(1, 2, 9, 9)] * 2, {**PWC, "kernel_size": 2}, "'kernel_size' must be odd"),
        ([(1, 2, 9, 9)] * 2, {**PWC, "stride2": 0}, "'stride2' must be from 1"),
        ([(1, 2, 9, 9)] * 2, {**PWC, "pad": -1}, "'pad' must be from 0"),
        ([(1, 2, 9, 9)] * 2, {**PWC, "reduction": "max"}, "'reduction' must be one of"),
        ([(1, 2, 9, 9)] * 3, PWC, "'grad' must have the shape"),
    ],
)
def test_bad_input_is_refused_by_name(shapes, attributes, message):
    name = "GraftCorrelation" if len(shapes) == 2 else "GraftCorrelationGrad"
    with pytest.raises(InputError, match=message):
        run(name, [torch.zeros(shape) for shape in shapes], attributes)
