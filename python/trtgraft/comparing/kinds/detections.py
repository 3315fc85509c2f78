"""What follows from an NMS with results of a fixed size, judged as a set of detections.

Each row of the answer is taken for the reference's candidate that it is nearest to. Those choices
must be what NMS could keep after rounding, and the outputs what the model computes from them.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np
import onnx

import onnx_patch
from onnx_patch.graph.protos import attributes
from onnx_patch.ops.nms import spellings
from onnx_patch.ops.nms.spec import NMS
from trtgraft.comparing.adapting import producers_of
from trtgraft.comparing.checks import Array, Check, as_real, excess_of
from trtgraft.comparing.kinds.kind import Answers, Judge
from trtgraft.comparing.kinds.pixels import Pixels
from trtgraft.comparing.kinds.suppression import CLASS, INDEX, SCORE, Candidates
from trtgraft.comparing.parts import Part
from trtgraft.comparing.tolerances import Tolerance, typical_magnitude
from trtgraft.errors import InputError
from trtgraft.ops._call import call
from trtgraft.runtime.interpreter import free_names

_FIXED_SIZE = {NMS, *(op for spelling in spellings.SPELLINGS for op in spelling.readers)}
_TELLING_COLUMNS = 5


class Detections:
    """Unlike a `Kind` it reads the user's `model`, since the reference has its NMS taken apart."""

    def __init__(
        self, model: onnx.ModelProto, known: Collection[str], names: Sequence[str]
    ) -> None:
        self._pixels = Pixels(model, known, names)
        names = [name for name in names if name not in self._pixels.nodes]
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
        self.evidence = self._pixels.evidence.union(*(node.evidence for node in self._nodes))

    def judge(self, answers: Answers, rest: Judge) -> dict[str, Check]:
        checks: dict[str, Check] = {}
        for node in self._nodes:
            found, answers = node.judge(answers, rest)
            checks |= found
        checks |= self._pixels.judge(answers)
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
        rankings = [each for each in model.graph.node if each.op_type == "TopK"]
        is_ranked = any(_downstream(model.graph, each) & {*node.input} for each in rankings)
        # Rounding renumbers candidates that TopK ordered, so their indices say nothing.
        self._places = node.output[4] if is_ranked and node.output[4] in members else None

    def judge(self, answers: Answers, rest: Judge) -> tuple[dict[str, Check], Answers]:
        """No checks if the outputs do not show the detections. The answers come back renumbered."""
        if not all(name in answers.names and answers.comparable(name) for name in self._members):
            return {}, answers
        checks = self._check(answers.reference, answers)
        if not any(check.failed for check in checks.values()):
            return checks, answers
        try:
            checks, renumbered = self._judge_as_sets(answers)
            # Sets are judged with the plugins' CPU path, which must not vouch for its own faults.
            own = replace(answers, actual=answers.reference)
            if all(checks.values()) and not all(self._judge_as_sets(own)[0].values()):
                return {}, answers
        except InputError:
            return {}, answers
        if self._places and not all(checks.values()):
            # At TopK's cut, rows may have come in that are not among the candidates.
            actual = {name: x for name, x in answers.actual.items() if name != self._places}
            names = [name for name in self._members if name != self._places]
            if all((rows := rest(replace(answers, names=names, actual=actual))).values()):
                checks = rows | self._check_places(answers)
        return checks, renumbered

    def _check_places(self, answers: Answers) -> dict[str, Check]:
        """Only that the filled rows have one."""
        if not (name := self._places):
            return {}
        found = answers.actual[name]
        counts = answers.actual.get(self._results[0], (found >= 0).sum(1, keepdims=True))
        expected = np.where(np.arange(found.shape[1]) < counts, np.maximum(found, 0), -1)
        return {name: answers.check(name, expected, is_picked=True)}

    def _check(self, expected: Mapping[str, Array], answers: Answers) -> dict[str, Check]:
        return {name: answers.check(name, expected[name], is_picked=True) for name in self._members}

    def _judge_as_sets(self, answers: Answers) -> tuple[dict[str, Check], Answers]:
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
            return {}, answers
        looks = None
        if self._places:
            found[..., INDEX] = np.nan
            looks = self._looks(outputs_for, probe.shape, scores.shape[1], boxes, answers)
        chosen, used, came, went = np.empty(probe.shape), 0.0, 0, 0
        for image, rows in enumerate(found):
            pool = Candidates(
                scores[image],
                boxes[image * len(boxes) // len(scores)],
                self._settings,
                answers.tolerance,
            )
            kept = pool.numbers(right[4][image], right[3][image])
            taken = pool.identify(rows, None if looks is None else looks[image])
            chosen[image] = pool.rows(taken, len(rows))
            used = max(used, pool.doubt_needed(kept, taken))
            came, went = came + len({*taken} - {*kept}), went + len({*kept} - {*taken})
        told = f"; as sets, {went} of {right[0].sum()} detections went and {came} came"
        told += ", beyond what rounding explains" if used > 1 else ""
        expected = outputs_for(chosen)
        checks = self._check(expected, answers) | self._check_places(answers)
        checks = {
            name: replace(
                check,
                used=max(check.used, used),
                bulk=max(check.bulk, used),
                summary=check.summary + told,
            )
            for name, check in checks.items()
        }
        places = {self._places: expected[self._places]} if self._places else {}
        return checks, replace(answers, actual={**answers.actual, **places})

    def _looks(
        self,
        outputs_for: Callable[[Array], Mapping[str, Array]],
        shape: tuple[int, ...],
        count: int,
        boxes: Array,
        answers: Answers,
    ) -> Array:
        """By image, row and box: how unlike the outputs that follow from the box the row's are."""
        names = [
            name
            for name in self._members
            if name not in self._results and answers.actual[name].shape[:2] == shape[:2]
        ]
        boxes = boxes.reshape(len(boxes), count, -1, boxes.shape[-1])[:, :, 0]
        costs = np.zeros((*shape[:2], count), np.float32)
        for start in range(0, count, shape[1]):
            indices, rows = np.arange(start, start + shape[1]) % count, np.zeros(shape)
            rows[..., INDEX] = indices
            rows[..., SCORE + 1 :] = boxes[:, indices]
            outputs, cost = outputs_for(rows), np.zeros((*shape[:2], shape[1]), np.float32)
            for name in names:
                cost += _unlikeness(answers.actual[name], outputs[name], answers.tolerance)
            costs[..., indices] = cost
        return costs


def _unlikeness(found: Array, known: Array, tolerance: Tolerance) -> Array:
    """From 0 to 1, by image, row found and row known."""
    a, b = (as_real(x.reshape(*x.shape[:2], -1)[..., :_TELLING_COLUMNS]) for x in (found, known))
    allowance = (
        1 if known.dtype.kind in "iu" else tolerance.allowance(a, typical_magnitude(a))[:, :, None]
    )
    shares = excess_of(np.abs(a[:, :, None] - b[:, None]), np.asarray(allowance))
    return np.asarray(np.square(np.minimum(shares, 1)).mean(3))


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
    return rows if held[SCORE] and (held[INDEX] or held.sum() > 2) else None


def _downstream(graph: onnx.GraphProto, source: onnx.NodeProto) -> set[str]:
    later = set(source.output)
    for node in graph.node:
        if later.intersection(free_names([node])):
            later.update(filter(None, node.output))
    return later
