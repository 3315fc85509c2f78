"""Export to ONNX at an opset that every supported TensorRT parses."""

import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch

OPSET = 17


def export(
    network: torch.nn.Module,
    path: Path,
    shapes: Mapping[str, Sequence[int]],
    outputs: Sequence[str],
    dynamic_axes: Mapping[str, Mapping[int, str]] | None = None,
) -> None:
    """Trace `network` on float32 inputs of the given names and shapes."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with torch.no_grad(), warnings.catch_warnings():
        # Tracing warns at each Python branch on a shape, and there are hundreds.
        warnings.simplefilter("ignore")
        torch.onnx.export(
            network.eval(),
            tuple(torch.zeros(tuple(shape)) for shape in shapes.values()),
            str(path),
            input_names=list(shapes),
            output_names=list(outputs),
            dynamic_axes=dynamic_axes,
            opset_version=OPSET,
            dynamo=False,
        )
