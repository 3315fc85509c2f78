"""Masks and labels at a frame's size: a pixel may differ only where the reference nearly ties."""

import math
from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np
import onnx

from onnx_patch.ops.answers.spec import LABELS, MASKS, WORD_BITS
from trtgraft.comparing.checks import Array, Check, as_real, excess_of, rms, unjudged
from trtgraft.comparing.kinds.kind import Answers
from trtgraft.comparing.masks import mask_sums, packed_masks, taps
from trtgraft.comparing.parts import Part
from trtgraft.comparing.tolerances import typical_magnitude

# Of more differing elements than this, an even sample is weighed.
_MOST_WEIGHED = 1 << 17


class Pixels:
    """It reads the user's `model`, since the reference has these plugins taken apart."""

    def __init__(
        self, model: onnx.ModelProto, known: Collection[str], names: Sequence[str]
    ) -> None:
        self.nodes = {
            node.output[0]: node
            for node in model.graph.node
            if node.op_type in (MASKS, LABELS) and node.output[0] in names
        }
        # The last input only carries the frame's size.
        operands = [name for node in self.nodes.values() for name in node.input[:-1]]
        self._operands = Part(model, operands, known) if operands else None
        self.evidence = self._operands.reads if self._operands else set()

    def judge(self, answers: Answers) -> dict[str, Check]:
        checks = {}
        if self._operands:
            operands = self._operands.run({name: answers.reference[name] for name in self.evidence})
            answers = replace(answers, reference={**answers.reference, **operands})
        for name in self.nodes.keys() & answers.names & answers.actual.keys():
            is_masks = self.nodes[name].op_type == MASKS
            given = self._with_all_places(name, answers) if is_masks else answers
            if given.comparable(name):
                checks[name] = self._check(name, given)
        return checks

    def _with_all_places(self, name: str, answers: Answers) -> Answers:
        """Only filled places have a mask, and a session may leave out the others."""
        expected, found = answers.reference[name], answers.actual[name]
        indices = self.nodes[name].input[3]
        is_given = indices in answers.actual and answers.comparable(indices)
        filled = (answers.actual if is_given else answers.reference)[indices] >= 0
        count = found.shape[1] if found.ndim == expected.ndim else 0
        if found.shape != expected[:, :count].shape or filled[:, count:].any():
            return answers
        masks = np.zeros(expected.shape, expected.dtype)
        masks[filled] = found[filled[:, :count]]
        return replace(answers, actual={**answers.actual, name: masks})

    def _check(self, name: str, answers: Answers) -> Check:
        node, expected, actual = self.nodes[name], answers.reference[name], answers.actual[name]
        operands = [as_real(answers.reference[each]) for each in node.input[:-1]]
        if count := sum(int(np.count_nonzero(np.isnan(each))) for each in operands):
            return unjudged(name, expected, count)
        if node.op_type == LABELS:
            count, gaps, values = _labels(operands, expected, actual)
        else:
            # The detections are judged on their own, and the masks must be theirs.
            for place in (2, 3):
                if node.input[place] in answers.actual and answers.comparable(node.input[place]):
                    operands[place] = answers.actual[node.input[place]]
            count, gaps, values = _masks(operands, actual)
        if not count:
            return Check(name, expected.shape, 0.0, "all pixels agree", bulk=0.0)
        allowance = answers.tolerance.allowance(np.zeros(()), typical_magnitude(values))
        excess = excess_of(gaps, allowance)
        bulk = rms(excess) / answers.tolerance.spread
        summary = f"{count} of its elements differ, at most {gaps.max():.3g} from a tie"
        return Check(name, expected.shape, max(float(excess.max()), bulk), summary, bulk=bulk)


def _differing(expected: Array, actual: Array) -> tuple[int, tuple[Array, ...]]:
    found = np.flatnonzero(expected != actual)
    return len(found), np.unravel_index(found[:: len(found) // _MOST_WEIGHED + 1], actual.shape)


def _labels(operands: list[Array], expected: Array, actual: Array) -> tuple[int, Array, Array]:
    scores, placement = operands
    count, at = _differing(expected, actual)
    if actual.min() < 0 or actual.max() >= scores.shape[1]:
        return count, np.array([math.inf]), scores
    best, chosen = (_blend(scores, placement, at[0], e[at], *at[1:]) for e in (expected, actual))
    return count, np.abs(best - chosen), scores


def _masks(operands: list[Array], actual: Array) -> tuple[int, Array, Array]:
    prototypes, weights, boxes, indices, placement = (each.astype(np.float32) for each in operands)
    indices = indices.astype(np.int32)
    expected = packed_masks(prototypes, weights, boxes, indices, placement)
    count, at = _differing(expected, actual)
    word, bit = np.nonzero((expected[at] ^ actual[at])[:, None] >> np.arange(WORD_BITS) & 1)
    image, place, y, x = *(axis[word] for axis in at[:3]), at[3][word] * WORD_BITS + bit

    sums, filled = mask_sums(prototypes, weights, indices)
    left, top, right, bottom = boxes[image, place].T
    inside = filled[image, place] & (left <= x) & (x < right) & (top <= y) & (y < bottom)
    gaps = np.where(inside, np.abs(_blend(sums, placement, image, place, y, x)), math.inf)
    return count, gaps, sums[filled]


def _blend(maps: Array, placement: Array, image: Array, plane: Array, y: Array, x: Array) -> Array:
    """The values of `maps`, [N, C, h, w], at some pixels of the frame."""
    down, across = taps(placement, 1, maps.shape[2], y), taps(placement, 0, maps.shape[3], x)
    return np.asarray(sum(maps[image, plane, i, j] * a * b for i, a in down for j, b in across))
