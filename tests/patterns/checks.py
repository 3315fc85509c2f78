"""Holds a patched model, on the library's CPU path, against ONNX Runtime on the original."""

import io
import warnings
from collections import Counter

import numpy as np
import onnx

import onnx_patch
import trtgraft
from tests.support.onnx_models import run_onnxruntime


def patched(model, feeds, tolerance=1e-5, **options):
    """The checked result of `patch`. `feeds` is one set of inputs, or a list of them."""
    result = onnx_patch.patch(model, **options)
    with trtgraft.Session(result.model, device="cpu") as session:
        for case in feeds if isinstance(feeds, list) else [feeds]:
            assert_same(list(session.run(case).values()), run_onnxruntime(model, case), tolerance)
    return result


def spanning(cases):
    """The profile that holds all the cases. It ties the axes that inputs have in common."""
    shapes = {name: np.array([case[name].shape for case in cases]) for name in cases[0]}
    return {
        k: tuple(tuple(c.tolist()) for c in (v.min(0), v[0], v.max(0))) for k, v in shapes.items()
    }


def assert_same(actual, expected, tolerance=1e-5):
    for got, wanted in zip(actual, expected, strict=True):
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
        bound = tolerance * np.abs(wanted).max() if wanted.dtype.kind == "f" else 0
        np.testing.assert_allclose(got, wanted, rtol=0, atol=bound, equal_nan=False)


def plugins(result):
    """How many nodes of each plugin the patched model has."""
    nodes = result.model.graph.node
    return Counter(node.op_type for node in nodes if node.domain == onnx_patch.PLUGIN_DOMAIN)


def refusal(result, rule):
    """Why `rule` kept its node."""
    (reason,) = {e.reason for e in result.report.entries if e.rule == rule and not e.replaced}
    return reason


def export(function, feeds, *, dynamo=False, dynamic=None):
    """Exports a module or a function. `dynamic` names the axes that vary in every input."""
    import torch

    class Wrapper(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.function = function

        def forward(self, *inputs):
            return self.function(*inputs)

    module, inputs = Wrapper().eval(), tuple(map(torch.from_numpy, feeds.values()))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if dynamo:
            shapes = dynamic and (tuple(dynamic for _ in feeds),)
            return torch.onnx.export(
                module, inputs, input_names=list(feeds), dynamic_shapes=shapes, verbose=False
            ).model_proto
        file = io.BytesIO()
        axes = dynamic and dict.fromkeys(feeds, dynamic)
        torch.onnx.export(
            module,
            inputs,
            file,
            input_names=list(feeds),
            dynamic_axes=axes,
            opset_version=17,
            dynamo=False,
        )
    return onnx.load_from_string(file.getvalue())
