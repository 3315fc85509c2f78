"""TopK's indices: each place may go to any element that the reference scores almost alike."""

import math

import numpy as np
import onnx

from onnx_patch.graph.protos import attributes
from trtgraft.comparing.kinds.kind import ByOrigin, Decision, Weight
from trtgraft.comparing.kinds.labels import out_of_range, scores_at, weigh_choices
from trtgraft.comparing.tolerances import Tolerance


class Ranks(ByOrigin):
    def computes(self, node: onnx.NodeProto, tensor: str) -> bool:
        return node.op_type == "TopK" and tensor == node.output[1]

    def weigh(self, decision: Decision, tolerance: Tolerance) -> Weight:
        (scores,), settings = decision.operands, attributes(decision.node)
        actual, axis = decision.actual, settings.get("axis", -1)
        if problem := out_of_range(actual, scores.shape[axis], "indices name no element"):
            return problem
        if repeats := np.count_nonzero(np.diff(np.sort(actual, axis), axis=axis) == 0):
            return np.where(decision.differs, np.inf, 0), math.inf, f"{repeats} indices repeat"
        best, chosen = (scores_at(scores, indices, axis) for indices in (decision.expected, actual))
        if not settings.get("sorted", 1):
            best, chosen = np.sort(best, axis), np.sort(chosen, axis)
        return weigh_choices(best, chosen, decision.differs, tolerance, "indices")
