"""ArgMax and ArgMin: a label may differ only where the reference scores both almost alike."""

import math

import numpy as np
import onnx

from onnx_patch.graph.protos import attributes
from trtgraft.comparing.checks import Array, as_real, distance, rms
from trtgraft.comparing.kinds.kind import ByOrigin, Decision, Weight
from trtgraft.comparing.tolerances import Tolerance


class Labels(ByOrigin):
    def computes(self, node: onnx.NodeProto, tensor: str) -> bool:
        return node.op_type in ("ArgMax", "ArgMin")

    def weigh(self, decision: Decision, tolerance: Tolerance) -> Weight:
        (scores,), axis = decision.operands, attributes(decision.node).get("axis", 0)
        if problem := out_of_range(decision.actual, scores.shape[axis], "labels name no class"):
            return problem
        shape = list(scores.shape)
        shape[axis] = 1
        best, chosen = (
            scores_at(scores, labels.reshape(shape), axis).reshape(labels.shape)
            for labels in (decision.expected, decision.actual)
        )
        return weigh_choices(best, chosen, decision.differs, tolerance, "labels")


def scores_at(scores: Array, indices: Array, axis: int) -> Array:
    return as_real(np.take_along_axis(scores, indices.astype(np.int64), axis))


def out_of_range(indices: Array, extent: int, complaint: str) -> Weight | None:
    invalid = ~((indices >= 0) & (indices < extent) & (indices == np.floor(indices)))
    if not invalid.any():
        return None
    return np.where(invalid, np.inf, 0), math.inf, f"{np.count_nonzero(invalid)} {complaint}"


def weigh_choices(
    best: Array, chosen: Array, differs: Array, tolerance: Tolerance, noun: str
) -> Weight:
    """`best` and `chosen` are the reference's scores for its own choices, and for the others."""
    gap = distance(best, chosen)
    excess = tolerance.excess(gap, best)
    if not differs.any():
        return excess, 0.0, f"all {best.size} {noun} agree"
    summary = (
        f"{np.count_nonzero(differs)} of {best.size} {noun} differ, "
        f"with scores at most {gap.max():.3g} apart"
    )
    return excess, rms(excess[differs]) / tolerance.spread, summary
