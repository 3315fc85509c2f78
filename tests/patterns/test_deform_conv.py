import functools

import numpy as np
import onnx
import pytest

from tests.patterns.checks import assert_same, export, patched, plugins, refusal
from tests.support.onnx_models import attributes_of, noise, op_types, run_onnxruntime

torch = pytest.importorskip("torch")
ops = pytest.importorskip("torchvision.ops")
pytest.importorskip("deform_conv2d_onnx_exporter")

from samples.networks.decomposed import decomposed_deform_conv  # noqa: E402

VARIANTS = pytest.mark.parametrize("gather_nd", [True, False], ids=["GatherND", "GatherElements"])
GEOMETRIES = {
    "usual": {"padding": 1},
    "no padding": {},
    "no mask or bias": {"padding": 1, "mask": False, "bias": False},
    "uneven": {"kernel_size": (3, 2), "stride": (2, 1), "padding": (1, 0), "dilation": (1, 2)},
    "groups": {"padding": 2, "stride": 2, "groups": 2, "offset_groups": 3},
    "a channel to a group": {"padding": 1, "offset_groups": 6},
    "pointwise": {"kernel_size": 1},
    "wide": {"kernel_size": 7, "padding": 3},
    "one row": {"kernel_size": (7, 3), "stride": 3},
}


def layer_and_feeds(kernel_size=3, offset_groups=1, mask=True, **geometry):
    torch.manual_seed(0)
    layer = ops.DeformConv2d(6, 4, kernel_size, **geometry)
    extents = torch.nn.Conv2d(6, 4, kernel_size, **geometry)(torch.zeros(2, 6, 7, 9)).shape[2:]
    taps = offset_groups * layer.weight[0, 0].numel()
    feeds = {"x": noise(2, 6, 7, 9), "offset": 3 * noise(2, 2 * taps, *extents)}
    return layer, feeds | ({"mask": noise(2, taps, *extents)} if mask else {})


def decomposed(module, feeds, gather_nd=True, openvino=False):
    with decomposed_deform_conv(gather_nd, openvino):
        return export(module, feeds)


@VARIANTS
@pytest.mark.parametrize("geometry", GEOMETRIES)
def test_geometry_is_recovered(gather_nd, geometry):
    layer, feeds = layer_and_feeds(**GEOMETRIES[geometry])
    model = decomposed(layer, feeds, gather_nd)
    expected = layer(*map(torch.from_numpy, feeds.values())).detach().numpy()
    assert_same(run_onnxruntime(model, feeds), [expected])
    assert op_types(patched(model, feeds).model) == ["GraftDeformConv"]


def test_openvino_variant():
    layer, feeds = layer_and_feeds(padding=1)
    assert op_types(patched(decomposed(layer, feeds, openvino=True), feeds).model) == [
        "GraftDeformConv"
    ]


def test_weights_that_are_inputs():
    _, feeds = layer_and_feeds(mask=False)
    feeds |= {"weight": noise(4, 6, 3, 3), "bias": noise(4)}
    result = patched(decomposed(ops.deform_conv2d, feeds), feeds)
    assert plugins(result) == {"GraftDeformConv": 1}


def test_normalisation_and_relu_join_it():
    class Block(torch.nn.Module):
        def __init__(self, layer):
            super().__init__()
            self.layer, self.norm = layer, torch.nn.BatchNorm2d(4)
            for values in (self.norm.weight, self.norm.bias, self.norm.running_mean):
                torch.nn.init.normal_(values)

        def forward(self, *inputs):
            return self.norm(self.layer(*inputs)).relu()

    layer, feeds = layer_and_feeds(padding=1)
    model = patched(decomposed(Block(layer), feeds), feeds).model
    assert op_types(model) == ["GraftDeformConv"]
    assert attributes_of(model, "GraftDeformConv")["activation"] == "relu"


@functools.cache
def usual_export(gather_nd):
    layer, feeds = layer_and_feeds(padding=1)
    return decomposed(layer, feeds, gather_nd).SerializeToString(), feeds


def mutants(serialised):
    """Every model that differs in one constant, one operator or one node's order of inputs."""
    others = {"Add": "Sub", "Sub": "Add", "Mul": "Add", "Floor": "Ceil", "Sum": "Max"}
    for index, original in enumerate(onnx.load_from_string(serialised).graph.node):
        model = onnx.load_from_string(serialised)
        node = model.graph.node[index]
        if original.op_type in ("Sub", "Concat"):
            node.input.reverse()
        elif original.op_type in others:
            node.op_type = others[original.op_type]
        elif original.op_type == "Pad":
            node.attribute[0].s = b"edge"
        elif original.op_type == "Transpose":
            order = node.attribute[0].ints
            order[-1], order[-2] = order[-2], order[-1]
        elif original.op_type == "Constant":
            values = onnx.numpy_helper.to_array(node.attribute[0].t).copy()
            values.flat[-1] -= 1
            node.attribute[0].t.CopyFrom(onnx.numpy_helper.from_array(values))
        else:
            continue
        yield model


@VARIANTS
def test_no_single_change_is_replaced_wrongly(gather_nd):
    serialised, feeds = usual_export(gather_nd)
    original = run_onnxruntime(onnx.load_from_string(serialised), feeds)[0]
    changed = 0
    for model in mutants(serialised):
        try:
            (result,) = run_onnxruntime(model, feeds)
        except Exception:  # ONNX Runtime's errors share no narrower base.
            continue
        changed += not np.array_equal(result, original)
        patched(model, feeds)
    assert changed > 25


def test_a_near_miss_is_reported():
    serialised, feeds = usual_export(True)
    model = onnx.load_from_string(serialised)
    next(node for node in model.graph.node if node.op_type == "Floor").op_type = "Round"
    assert "not rounded down" in refusal(patched(model, feeds), "decomposed_deform_conv")


def test_samples_that_are_read_elsewhere_survive():
    serialised, feeds = usual_export(True)
    model = onnx.load_from_string(serialised)
    samples = next(node for node in model.graph.node if node.op_type == "Sum").output[0]
    model.graph.output.append(onnx.helper.make_tensor_value_info(samples, 1, None))
    assert plugins(patched(model, feeds)) == {"GraftDeformConv": 1}
