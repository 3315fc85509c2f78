"""Linear layers on an image's pixels as convolutions, compared with the untouched file."""

import pytest
from onnx.helper import make_node

import trtgraft
from tests.patterns.checks import assert_same, export
from tests.patterns.test_depthwise_conv import FEEDS, NAME, OTHER_SIZE, randomised
from tests.runtime.test_preparation import VERSIONS
from tests.support.onnx_models import attributes_of, make_model, noise, op_types, run_onnxruntime
from trtgraft.building.options import BuildOptions
from trtgraft.building.preparation import prepare

torch = pytest.importorskip("torch")
nn = torch.nn

SIZES = {"min": (1, 8, 2, 2), "opt": (2, 8, 8, 8), "max": (3, 8, 16, 16)}
PROFILE = {f"{corner}_shapes": {"x": shape} for corner, shape in SIZES.items()}


def rewritten(model, cases=(FEEDS,), **options):
    result = prepare(model, BuildOptions(**{"plugins": "all"} | options), VERSIONS["10.8"]).model
    with trtgraft.Session(result, "cpu") as session:
        for feeds in cases:
            assert_same(list(session.run(feeds).values()), run_onnxruntime(model, feeds))
    return result


def convnext_block(library):
    if library == "timm":
        return pytest.importorskip("timm.models.convnext").ConvNeXtBlock(8)
    if library == "torchvision":
        return pytest.importorskip("torchvision.models.convnext").CNBlock(8, 1.0, 0.0)
    module = pytest.importorskip("transformers.models.convnext.modeling_convnext")
    return module.ConvNextLayer(module.ConvNextConfig(), 8)


@pytest.mark.parametrize("library", ["timm", "torchvision", "transformers"])
@pytest.mark.parametrize("dynamo", [False, True])
def test_convnexts_block_keeps_its_channels_first(library, dynamo):
    block = randomised(convnext_block(library))
    model = export(block, FEEDS, dynamo=dynamo, dynamic={0: "n", 2: "h", 3: "w"})
    result = rewritten(model, [FEEDS, OTHER_SIZE], **PROFILE)
    assert op_types(result).count("Conv") == 2
    assert not {"Identity", "MatMul", "Transpose"} & set(op_types(result))
    assert attributes_of(result, NAME)["optional_inputs"] == "norm"


class Around(nn.Module):
    def __init__(self, middle, back=(0, 3, 1, 2)):
        super().__init__()
        self.convolve, self.first, self.last = nn.Conv2d(8, 8, 1), nn.Linear(8, 6), nn.Linear(6, 8)
        self.middle, self.back = middle, back

    def forward(self, x):
        return self.last(self.middle(self.first(self.convolve(x).movedim(1, 3)))).permute(self.back)


BY_COLUMN = torch.from_numpy(noise(11, 1))
BETWEEN = {
    "an activation": (Around(nn.SiLU()), True),
    "a square": (Around(lambda x: x * x), True),
    "a term for each column": (Around(lambda x: x + BY_COLUMN), True),
    "a mean of channels": (Around(lambda x: x - x.mean(-1, keepdim=True)), True),
    "a mean of rows": (Around(lambda x: x - x.mean(1, keepdim=True)), False),
    "a softmax": (Around(lambda x: x.softmax(-1)), False),
    "another way back": (Around(nn.SiLU(), (0, 3, 2, 1)), False),
}


@pytest.mark.parametrize("name", BETWEEN)
def test_only_layers_that_act_on_single_pixels_are_moved(name):
    block, is_moved = BETWEEN[name]
    assert ("MatMul" not in op_types(rewritten(export(randomised(block), FEEDS)))) == is_moved


def test_several_ways_back():
    nodes = [
        make_node("Conv", ["x", "kernel"], ["image"]),
        make_node("Transpose", ["image"], ["a"], perm=[0, 2, 3, 1]),
        make_node("MatMul", ["a", "weight"], ["b"]),
        make_node("Relu", ["b"], ["c"]),
        *(make_node("Transpose", [x], [y], perm=[0, 3, 1, 2]) for x, y in ("ap", "bq", "cr", "cs")),
    ]
    constants = {"kernel": noise(8, 8, 1, 1), "weight": noise(8, 5)}
    assert "Transpose" not in op_types(rewritten(make_model(nodes, FEEDS, "pqrs", constants)))


@pytest.mark.parametrize("options", [{"plugins": "auto"}, {"keep": ["linear_layers"]}], ids=str)
def test_small_maps_stay_and_so_does_what_is_kept(options):
    assert "MatMul" in op_types(rewritten(export(Around(nn.SiLU()), FEEDS), **options))
