"""Reals rounded to integers: each must be what a real within the tolerance rounds to."""

import numpy as np
import onnx
from onnx import helper

from onnx_patch.graph.protos import attributes
from trtgraft.comparing.checks import as_real, rms
from trtgraft.comparing.kinds.kind import ByOrigin, Decision, Weight
from trtgraft.comparing.tolerances import Tolerance

# Where the reals that round to an integer are centred, from that integer.
_CENTRES = {"Round": 0.0, "Floor": 0.5, "Ceil": -0.5}


class Roundings(ByOrigin):
    def computes(self, node: onnx.NodeProto, tensor: str) -> bool:
        if node.op_type == "Cast":
            return bool(helper.tensor_dtype_to_np_dtype(attributes(node)["to"]).kind in "iu")
        return node.op_type in _CENTRES

    def weigh(self, decision: Decision, tolerance: Tolerance) -> Weight | None:
        if decision.operands[0].dtype.kind != "f":
            return None
        reals, actual, differs = as_real(decision.operands[0]), decision.actual, decision.differs
        # Whole numbers were only stored as reals, or were rounded before a Clip.
        if np.array_equal(reals, decision.expected):
            return None
        if decision.node.op_type == "Cast":
            centres, reach = actual + np.sign(actual) / 2, np.where(actual == 0, 1, 0.5)
        else:
            centres, reach = actual + _CENTRES[decision.node.op_type], np.array(0.5)
        error = np.where(differs, np.maximum(np.abs(reals - centres) - reach, 0), 0)
        excess = np.where(actual == np.floor(actual), tolerance.excess(error, reals), np.inf)
        summary = f"{np.count_nonzero(differs)} of {differs.size} differ"
        if differs.any():
            summary += f", as if off by at most {error.max():.3g} before rounding"
        return excess, rms(excess[differs]) / tolerance.spread, summary
