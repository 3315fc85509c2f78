"""The examples in the manual, and a model to run them on."""

import re
import shlex
import textwrap
from pathlib import Path

import onnx

ROOT = Path(__file__).parents[2]


def blocks(page: str, language: str) -> list[str]:
    found = re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    return list(map(textwrap.dedent, found))


def commands(page: str, program: str = "trtgraft") -> list[list[str]]:
    """The arguments of each line that starts the program."""
    lines = "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines()
    words = (shlex.split(line, comments=True) for line in lines)
    return [each[1:] for each in words if each[:1] == [program]]


def detector() -> onnx.ModelProto:
    """A head and metadata like YOLO11's, with one box in each quarter of a 64x64 input.

    A quarter's scores are its redness and its blueness.
    """
    model = onnx.parser.parse_model("""<ir_version: 8, opset_import: ["" : 17]>
    yolo (float[1, 3, 64, 64] images) => (float[1, 6, 4] output0) <
        float[2, 3, 1, 1] weight = {8, 0, 0, 0, 0, 8}, float[2] bias = {-3, -3},
        float[1, 4, 4] boxes = {16, 48, 16, 48, 16, 16, 48, 48, 32, 32, 32, 32, 32, 32, 32, 32},
        int64[3] rows = {1, 2, 4}
    > {
        means = AveragePool<kernel_shape = [32, 32], strides = [32, 32]>(images)
        grid = Conv(means, weight, bias)
        logits = Reshape(grid, rows)
        scores = Sigmoid(logits)
        output0 = Concat<axis = 1>(boxes, scores)
    }""")
    metadata = {"task": "detect", "imgsz": "[64, 64]", "names": "{0: 'red', 1: 'blue'}"}
    onnx.helper.set_model_props(model, metadata | {"author": "Ultralytics", "stride": "32"})
    return model
