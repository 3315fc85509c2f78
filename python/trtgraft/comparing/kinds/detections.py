"""What follows from an NMS with results of a fixed size, judged as a set of detections.

Each row of the answer is taken for the reference's candidate that it is nearest to. Those choices
must be what NMS could keep after rounding, and the outputs what the model computes from them.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np
import onnx

import onnx_patch
from onnx_patch.graph.protos import attributes
from onnx_patch.ops.nms import spellings
from onnx_patch.ops.nms.spec import NMS
from trtgraft.comparing.adapting import producers_of
from trtgraft.comparing.checks import Array, Check, as_real
from trtgraft.comparing.kinds.kind import Answers, Judge
from trtgraft.comparing.kinds.suppression import CLASS, INDEX, SCORE, Candidates
from trtgraft.comparing.parts import Part
from trtgraft.errors import InputError
from trtgraft.ops._call import call
from trtgraft.runtime.interpreter import free_names

_FIXED_SIZE = {NMS, *(op for spelling in spellings.SPELLINGS for op in spelling.readers)}


class Detections:
    """Unlike a `Kind` it reads the user's `model`, since the reference has its NMS taken apart."""

    def __init__(
        self, model: onnx.ModelProto, known: Collection[str], names: Sequence[str]
    ) -> None:
        self._nodes: list[_Node] = []
        if any(node.op_type in _FIXED_SIZE for node in model.graph.node):
            patched = onnx_patch.patch(model, "required").model
            # Patching and lowering give the same names to different new tensors.
            given = {*producers_of(model), *(value.name for value in model.graph.input)}
            found = [node for node in patched.graph.node if node.op_type == NMS]
            for node in found:
                later = _downstream(patched.graph, node)
                # The proposals of a first stage are only candidates for the last.
                if not any(later.intersection(other.input) for other in found):
                    members = [name for name in names if name in later]
                    self._nodes.append(
                        _Node(patched, node, members, given.intersection(known) - later)
                    )
        self.evidence = {name for node in self._nodes for name in node.evidence}

    def judge(self, answers: Answers, rest: Judge) -> dict[str, Check]:
        checks: dict[str, Check] = {}
        for node in self._nodes:
            checks |= node.judge(answers)
        return checks | rest(answers.without(checks))


class _Node:
    """The plugin, with programs for what leads to it and for the `members` that follow from it."""

    def __init__(
        self, model: onnx.ModelProto, node: onnx.NodeProto, members: list[str], known: set[str]
    ) -> None:
        self._settings, self._results, self._members = attributes(node), list(node.output), members
        self._operands = list(node.input)
        self._head = Part(model, self._operands, known)
        self._tail = Part(model, members, known.union(node.output))
        self.evidence = (self._head.reads | self._tail.reads).difference(node.output)

    def judge(self, answers: Answers) -> dict[str, Check]:
        """Nothing if the detections cannot be read from the outputs."""
        if not all(name in answers.names and answers.comparable(name) for name in self._members):
            return {}
        checks = self._check(answers.reference, answers)
        if not any(check.failed for check in checks.values()):
            return checks
        try:
            return self._judge_as_sets(answers)
        except InputError:
            return {}

    def _check(self, expected: Mapping[str, Array], answers: Answers) -> dict[str, Check]:
        return {name: answers.check(name, expected[name], is_picked=True) for name in self._members}

    def _judge_as_sets(self, answers: Answers) -> dict[str, Check]:
        given = {name: answers.reference[name] for name in self.evidence}
        scores, boxes = map(self._head.run(given).__getitem__, self._operands)
        right = call(NMS, [scores, boxes.astype(np.float32)], self._settings)
        if self._settings.get("score_layout") == "NCB":
            scores = scores.transpose(0, 2, 1)

        def outputs_for(rows: Array) -> dict[str, Array]:
            """Rows of class, index, score and box."""
            counts = (rows[..., CLASS] >= 0).sum(1, keepdims=True)
            parts = (counts, rows[..., 3:], rows[..., SCORE], rows[..., CLASS], rows[..., INDEX])
            typed = [part.astype(like.dtype) for part, like in zip(parts, right, strict=True)]
            return self._tail.run(given | dict(zip(self._results, typed, strict=True)))

        # Results made up at random show which columns of the outputs hold what.
        probe = np.random.default_rng(0).uniform(0.1, 0.9, (*right[2].shape, 3 + right[1].shape[2]))
        probe[..., :2] = np.floor(probe[..., :2] * scores.shape[:0:-1])
        found = _read_rows(probe, outputs_for(probe), answers.actual)
        if found is None:
            return {}
        chosen, used, came, went = np.empty(probe.shape), 0.0, 0, 0
        for image, rows in enumerate(found):
            pool = Candidates(
                scores[image],
                boxes[image * len(boxes) // len(scores)],
                self._settings,
                answers.tolerance,
            )
            kept = pool.numbers(right[4][image], right[3][image])
            taken = pool.identify(rows)
            chosen[image] = pool.rows(taken, len(rows))
            used = max(used, pool.doubt_needed(kept, taken))
            came, went = came + len({*taken} - {*kept}), went + len({*kept} - {*taken})
        told = f"; as sets, {went} of {right[0].sum()} detections went and {came} came"
        told += ", beyond what rounding explains" if used > 1 else ""
        return {
            name: replace(
                check,
                used=max(check.used, used),
                bulk=max(check.bulk, used),
                summary=check.summary + told,
            )
            for name, check in self._check(outputs_for(chosen), answers).items()
        }


def _read_rows(
    probe: Array, probed: Mapping[str, Array], actual: Mapping[str, Array]
) -> Array | None:
    """The actual outputs as rows like the probe's, with NaN for what no output holds."""
    rows, held = np.full(probe.shape, np.nan), np.zeros(probe.shape[2], bool)
    shape = (*probe.shape[:2], -1)
    for name, output in probed.items():
        if output.size % probe[..., 0].size or output.shape != actual[name].shape:
            continue
        columns, found = (as_real(each).reshape(shape) for each in (output, actual[name]))
        for role in np.flatnonzero(~held):
            # The output may be of 16 bits.
            same = np.isclose(columns, probe[..., role, None], rtol=2**-7, atol=0).all((0, 1))
            if same.any():
                rows[..., role], held[role] = found[..., same.argmax()], True
    return rows if held[SCORE] and held.sum() > 2 else None


def _downstream(graph: onnx.GraphProto, source: onnx.NodeProto) -> set[str]:
    later = set(source.output)
    for node in graph.node:
        if later.intersection(free_names([node])):
            later.update(filter(None, node.output))
    return later
