"""Which rows of a frame an engine reads, so that a session can upload those alone.

The linear filter reads two rows for each that it writes. Where it shrinks by a whole factor, they
are the middle of every so many, and for an odd factor one of them has all the weight.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import onnx

from onnx_patch.graph.protos import all_graphs, all_nodes, attributes, declared_dtype, fed_inputs
from onnx_patch.ops.frame.spec import FRAME
from onnx_patch.plugin.spec import SPECS
from trtgraft.cuda.memory import Stripes


class LinearFit(NamedTuple):
    fit: str
    height: int
    width: int

    def stripes(self, shape: Sequence[int]) -> Stripes:
        """Of frames [N, H, W, C]."""
        _, height, width, channels = shape
        across = width / self.width if self.fit == "letterbox" else 0
        factor = math.ceil(shrinking := max(height / self.height, across))
        if factor != shrinking or factor < 3 or height % factor:
            return Stripes()
        row = width * channels
        return Stripes((factor - 1) // 2 * row, (2 - factor % 2) * row, factor * row)


def linear_fits(model: onnx.ModelProto) -> dict[str, LinearFit]:
    """For the inputs whose values nothing but that filter reads."""
    readers = defaultdict(list)
    for node in all_nodes(model.graph):
        for name in node.input if node.op_type != "Shape" else ():
            readers[name].append(node)
    outputs = {value.name for graph in all_graphs(model.graph) for value in graph.output}

    def sole_reader(name: str, op_type: str) -> onnx.NodeProto | None:
        is_sole = name not in outputs and [node.op_type for node in readers[name]] == [op_type]
        return readers[name][0] if is_sole else None

    fits = {}
    for value in fed_inputs(model.graph):
        cast = sole_reader(value.name, "Cast")
        plugin = cast and sole_reader(cast.output[0], FRAME)
        if plugin and declared_dtype(value) == np.uint8:
            given = SPECS[FRAME].defaults | attributes(plugin)
            if given["filter"] == "linear" and given["fit"] != "crop" and given["order"] != "nv12":
                fits[value.name] = LinearFit(given["fit"], *given["size"])
    return fits
