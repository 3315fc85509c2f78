"""What PyTorch's exporters write, against PyTorch."""

import io
import warnings

import numpy as np
import onnx
import pytest

import trtgraft
from tests.runtime.test_rtx_builds import in_rtx, plan_of  # noqa: F401
from tests.support.onnx_models import noise

torch = pytest.importorskip("torch")
functional = torch.nn.functional

SHAPES = {"min_shapes": "x:1x4x6x6", "opt_shapes": "x:2x4x12x10", "max_shapes": "x:3x4x16x16"}


class Lacking(torch.nn.Module):
    def __init__(self, is_for_dynamo):
        super().__init__()
        self.is_for_dynamo = is_for_dynamo

    def forward(self, x):
        size = x.shape[2:]
        cells = (x.sigmoid() * 4).long()
        results = [
            functional.group_norm(x, 2),
            *functional.max_pool2d(x, 3, 2, 1, return_indices=True),
            torch.zeros_like(x).scatter_add(3, cells, x),
            x.flatten().sort(descending=True).values,
            (x.sigmoid() * 255).to(torch.uint8).permute(0, 2, 3, 1).float(),
        ]
        # The older exporter has no FFT, and folds only to a constant size.
        if self.is_for_dynamo:
            blocks = functional.unfold(x, 3, padding=1, stride=2)
            results.append(functional.fold(blocks, size, 3, padding=1, stride=2))
            spectrum = torch.fft.rfft2(x, norm="ortho")
            filtered = torch.complex(spectrum.real.relu(), spectrum.imag.relu())
            results.append(torch.fft.irfft2(filtered, size, norm="ortho"))
        return results


@pytest.fixture(scope="module", params=["dynamo", "torchscript"])
def exported(request):
    module, example = Lacking(request.param == "dynamo").eval(), (torch.randn(2, 4, 12, 10),)
    axes, options = {0: "n", 2: "h", 3: "w"}, {"input_names": ["x"], "opset_version": 18}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if request.param == "dynamo":
            program = torch.onnx.export(module, example, dynamic_shapes=(axes,), **options)
            return module, program.model_proto
        file = io.BytesIO()
        torch.onnx.export(module, example, file, dynamo=False, dynamic_axes={"x": axes}, **options)
    return module, onnx.load_from_string(file.getvalue())


def test_the_values_are_pytorchs(exported):
    module, model = exported
    with trtgraft.Session(model, "cpu") as session:
        for x in (noise(2, 4, 12, 10), noise(3, 4, 7, 13)):
            results = session.run({"x": x}).values()
            for actual, expected in zip(results, module(torch.from_numpy(x)), strict=True):
                np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.rtx
def test_it_builds(exported, in_rtx):  # noqa: F811
    assert b"GraftScatter" in in_rtx(plan_of, exported[1], precision="fp16", **SHAPES)
