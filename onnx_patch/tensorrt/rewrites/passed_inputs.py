"""An input that is also an output. An engine's tensors need distinct names.

TensorRT's parser would rename the input. It keeps its name here, and the output gets a suffix,
which a Session takes off again.
"""

from __future__ import annotations

import onnx_graphsurgeon as gs

from onnx_patch.graph.editing import Graph

_SUFFIX = ":as_output"


def name_in_model(name: str) -> str:
    """Of an engine's input or output."""
    return name.removesuffix(_SUFFIX)


def copy_passed_inputs(graph: Graph) -> None:
    inputs = {tensor.name for tensor in graph.main.inputs}
    for index, tensor in enumerate(graph.main.outputs):
        if tensor.name in inputs:
            copy = gs.Variable(graph.tensor_names.fresh(tensor.name + _SUFFIX))
            copy.dtype, copy.shape = tensor.dtype, tensor.shape
            graph.work_in_main(copy.name)
            graph.add_node("Identity", [tensor], [copy], {})
            graph.main.outputs[index] = copy
            graph.output_names.add(copy.name)
