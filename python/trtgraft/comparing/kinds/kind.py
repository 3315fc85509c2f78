"""What the kinds of output share."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx

from onnx_patch.graph.protos import attributes
from trtgraft.comparing.alternatives import Alternatives
from trtgraft.comparing.checks import Array, Check, as_real, measured, unjudged
from trtgraft.comparing.kinds.values import Wholeness, check_values
from trtgraft.comparing.lineage import Lineage
from trtgraft.comparing.tolerances import Tolerance

# Each tensor's node, in the order in which they run.
Producers = Mapping[str, onnx.NodeProto]

_REARRANGEMENTS = {"Cast", "Flatten", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze"}
_MOST_LABELS_IN_A_ROW = 8


@dataclass(frozen=True)
class Answers:
    """`names` are still to be judged. `reference` has the expected outputs, and the evidence."""

    names: Sequence[str]
    reference: Mapping[str, Array]
    actual: Mapping[str, Array]
    tolerance: Tolerance
    lineage: Lineage
    alternatives: Alternatives | None = None

    def comparable(self, name: str) -> bool:
        """Whether both sides have numbers of one shape under this name."""
        expected, actual = self.reference[name], self.actual.get(name)
        if actual is None or actual.shape != expected.shape:
            return False
        return expected.size > 0 and expected.dtype.kind not in "OSU"

    def check(self, name: str, expected: Array, is_picked: bool = False) -> Check:
        """Element by element. The few whole numbers of a row that was picked must be exact."""
        wholeness: Wholeness = "unknown"
        is_narrow = math.prod(expected.shape[2:]) <= _MOST_LABELS_IN_A_ROW
        if name in self.lineage.rounded:
            wholeness = "rounded"
        elif is_narrow and (is_picked or name in self.lineage.picked):
            wholeness = "exact"
        return check_values(name, expected, self.actual.get(name), self.tolerance, wholeness)

    def without(self, judged: Collection[str]) -> "Answers":
        return replace(self, names=[name for name in self.names if name not in judged])


Judge = Callable[[Answers], dict[str, Check]]
# Each element's share of its allowance, the bulk's share, and a summary.
Weight = tuple[Array, float, str]


class Kind(ABC):
    """Finds its outputs among `names`, and the inner tensors that it needs as `evidence`."""

    evidence: Iterable[str]

    @abstractmethod
    def __init__(self, producers: Producers, names: Sequence[str]) -> None: ...

    @abstractmethod
    def judge(self, answers: Answers, rest: Judge) -> dict[str, Check]:
        """A check for each of `answers.names`. `rest` judges by the other kinds."""


@dataclass(frozen=True)
class Origin:
    """The `node` that computes `tensor`, which the `steps` then rearrange into an output."""

    node: onnx.NodeProto
    tensor: str
    steps: tuple[onnx.NodeProto, ...]

    def undo(self, values: Array, reference: Mapping[str, Array]) -> Array:
        """An array like the output, arranged as `tensor` is."""
        for step in reversed(self.steps):
            if step.op_type == "Transpose":
                order = attributes(step).get("perm") or range(values.ndim)[::-1]
                values = values.transpose(np.argsort(order))
            values = values.reshape(reference[step.input[0]].shape)
        return values

    def redo(self, values: Array, reference: Mapping[str, Array]) -> Array:
        """An array like `tensor`, arranged as the output is."""
        for step in self.steps:
            if step.op_type == "Transpose":
                values = values.transpose(attributes(step).get("perm"))
            values = values.reshape(reference[step.output[0]].shape)
        return values


@dataclass(frozen=True)
class Decision:
    """A node's operands in the reference, and its result on each side, as reals."""

    node: onnx.NodeProto
    operands: list[Array]
    expected: Array
    actual: Array

    @property
    def differs(self) -> Array:
        return np.asarray(self.expected != self.actual)


class ByOrigin(Kind):
    """Judges each output that is one node's result, perhaps cast and rearranged."""

    def __init__(self, producers: Producers, names: Sequence[str]) -> None:
        self._origins = {name: origin for name in names if (origin := self._trace(producers, name))}
        self.evidence = [
            name
            for origin in self._origins.values()
            for name in (
                *self.operands(origin.node),
                origin.tensor,
                *(step.output[0] for step in origin.steps),
            )
        ]

    @abstractmethod
    def computes(self, node: onnx.NodeProto, tensor: str) -> bool:
        """Whether this result of the node is of this kind."""

    def operands(self, node: onnx.NodeProto) -> Sequence[str]:
        return [node.input[0]]

    @abstractmethod
    def weigh(self, decision: Decision, tolerance: Tolerance) -> Weight | None:
        """None leaves the output to another kind."""

    def judge(self, answers: Answers, rest: Judge) -> dict[str, Check]:
        checks = {
            name: check
            for name in answers.names
            if name in self._origins and (check := self._check(name, answers)) is not None
        }
        return checks | rest(answers.without(checks))

    def _check(self, name: str, answers: Answers) -> Check | None:
        origin, reference = self._origins[name], answers.reference
        if not answers.comparable(name):
            return None
        expected, actual = reference[name], answers.actual[name]
        operands = [reference[operand] for operand in self.operands(origin.node)]
        result = reference[origin.tensor]
        # After a cast that changes the values, as to bool, they are of this kind no more.
        if not np.array_equal(origin.undo(expected, reference), result):
            return None
        if count := sum(int(np.count_nonzero(operand != operand)) for operand in operands):
            return unjudged(name, expected, count)
        found = as_real(origin.undo(actual, reference))
        weighed = self.weigh(
            Decision(origin.node, operands, as_real(result), found), answers.tolerance
        )
        if weighed is None:
            return None
        excess, bulk, summary = weighed
        return measured(name, expected, actual, origin.redo(excess, reference), bulk, summary)

    def _trace(self, producers: Producers, name: str) -> Origin | None:
        """The earliest match: a Cast to integers may be followed by more."""
        steps: list[onnx.NodeProto] = []
        origin = None
        while (node := producers.get(name)) is not None:
            if self.computes(node, name):
                origin = Origin(node, name, tuple(reversed(steps)))
            if node.op_type not in _REARRANGEMENTS:
                break
            steps.append(node)
            name = node.input[0]
        return origin
