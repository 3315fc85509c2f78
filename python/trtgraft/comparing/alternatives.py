"""Other answers that are right too, since rounding may tip a model's decisions.

The end of the model runs again and again, with random errors in what its thresholds and rankings
see and nowhere else. So every value in these answers is exact, and only the choices differ.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping

import numpy as np
import onnx
from onnx import TensorProto

from onnx_patch.graph.protos import all_graphs, attributes, opset
from trtgraft.comparing.checks import Array
from trtgraft.comparing.lineage import COMPARISONS, Lineage
from trtgraft.comparing.parts import Part
from trtgraft.comparing.rounding import Writer
from trtgraft.comparing.tolerances import Tolerance
from trtgraft.errors import InputError
from trtgraft.runtime.interpreter import free_names

# Values tie within this many of the root mean square errors that the tolerance allows.
_TIE = 3
# The size of each run's errors, in ties. A right engine's may be any of these, and the last only
# parts values that are equal.
LEVELS = (1 / 4, 1 / 16, 1, 1 / 64, 1 / 2, 1 / 8, 1 / 256, 1 / 2, 1 / 4, 1, 1 / 32, 0)
_SMALLEST_ERROR = 2**-21
# An answer is judged after so many runs, and most right ones pass after the first few.
_ROUNDS = (4, 12, 36, 96)
_MOST_BYTES = 512 << 20
# Masks of this size are left out of the runs, if there are boxes to go by.
_BYTES_OF_A_LARGE_OUTPUT = 4 << 20
# What is larger than this is a mask's value, and no score.
_LARGEST_SCORE = 1e4
_RELATIVE, _ABSOLUTE = "trtgraft.relative_error", "trtgraft.absolute_error"
_GATHER_ELEMENTS_OPSET = 11
# A box times these is its extent along each of its coordinates, for corners and for centres.
_EXTENTS = (np.kron([[-1, -1], [1, 1]], np.eye(2)), np.kron([[0, 0], [1, 1]], np.eye(2)))

Run = Mapping[str, Array]


class Tipped:
    """A model cut in two: what no decision affects, and the rest, whose decisions err."""

    def __init__(self, model: onnx.ModelProto, lineage: Lineage, targets: tuple[str, ...]) -> None:
        tipped = onnx.ModelProto()
        tipped.CopyFrom(model)
        writer = _Tipper(lineage, opset(model))
        # Inner graphs come first, since rewriting a graph copies those inside it.
        for graph in reversed(list(all_graphs(tipped.graph))):
            start = len(writer.graph.node)
            for node in graph.node:
                writer.write(node)
            del graph.node[:]
            graph.node.extend(writer.graph.node[start:])
        inputs = {value.name for value in model.graph.input}
        own = {name for node in model.graph.node for name in node.output}
        later = {_RELATIVE, _ABSOLUTE}
        for node in tipped.graph.node:
            # Nodes of constants stay with their readers, which ONNX Runtime may need.
            if later.intersection(free_names([node])) or node.op_type == "Constant":
                later.update(filter(None, node.output))
        self.tail = Part(tipped, targets, (inputs | own) - later)
        self.head = Part(model, sorted(self.tail.reads), inputs)


class Alternatives:
    """The answers to one set of inputs. Each is computed at its first use, and kept."""

    def __init__(
        self,
        cut: Callable[[tuple[str, ...]], Tipped],
        feeds: Run,
        outputs: Run,
        tolerance: Tolerance,
    ) -> None:
        self._cut, self._feeds, self._tolerance = cut, feeds, tolerance
        small = [name for name, x in outputs.items() if x.nbytes <= _BYTES_OF_A_LARGE_OUTPUT]
        self.names = tuple(small or outputs)
        self._most = _MOST_BYTES // (sum(outputs[name].nbytes for name in self.names) + 1)
        self._runs: list[Run] = []
        self.batches = {1, *(np.shape(x)[0] for x in feeds.values() if np.ndim(x))}

    def rounds(self) -> Iterator[tuple[list[Run], bool]]:
        """More and more runs, and whether they are all. One that goes astray is empty."""
        for count in sorted({min(count, self._most) for count in _ROUNDS}):
            while len(self._runs) < count:
                level = LEVELS[len(self._runs) % len(LEVELS)]
                self._runs.append({})
                with contextlib.suppress(InputError):
                    self._runs[-1] = self._run(level)
            if any(self._runs[:count]):
                yield self._runs[:count], count == min(_ROUNDS[-1], self._most)

    @functools.cached_property
    def _given(self) -> dict[str, Array]:
        return self._cut(self.names).head.run(self._feeds)

    def _run(self, level: float) -> Run:
        tolerance = self._tolerance
        share = level * min(_TIE * tolerance.spread, 1)
        errors = {
            _RELATIVE: np.array(max(share * tolerance.relative, _SMALLEST_ERROR), np.float32),
            _ABSOLUTE: np.array(share * (tolerance.absolute or 0), np.float32),
        }
        return self._cut(self.names).tail.run(self._given | errors)


class _Tipper(Writer):
    def __init__(self, lineage: Lineage, version: int) -> None:
        super().__init__()
        self._lineage, self._version = lineage, version

    def write(self, node: onnx.NodeProto) -> None:
        op, name = node.op_type, next(reversed(node.output), "")
        if name not in self._lineage.decisions:
            self.graph.node.append(node)
        elif op == "Equal":
            self._peak(name)
        elif op == "TopK":
            self._top(node)
        elif op == "Floor":
            moved = self.add("Floor", self._moved(node.input[0]))
            self.add("Cast", moved, to=self._lineage.type_of(name), output=name)
        else:
            if op == "NonMaxSuppression":
                node.input[:2] = self._moved_boxes(node), self._moved(node.input[1])
            elif op in COMPARISONS:
                node.input[:] = [
                    self._moved(x) if x in self._lineage.inexact else self._real(x)
                    for x in node.input
                ]
            else:
                node.input[0] = self._moved(node.input[0])
            self.graph.node.append(node)

    def _top(self, node: onnx.NodeProto) -> None:
        scores, (values, indices) = node.input[0], node.output
        node.input[0], node.output[0] = self._moved(scores), self.add("Identity", scores) + "/top"
        self.graph.node.append(node)
        if self._version >= _GATHER_ELEMENTS_OPSET:
            axis = attributes(node).get("axis", -1)
            self.add("GatherElements", scores, indices, axis=axis, output=values)
        else:
            self.add("Cast", node.output[0], to=self._lineage.type_of(values), output=values)

    def _peak(self, name: str) -> None:
        """Rounding may move a peak to its neighbour, or make a peak of both."""
        pool = self._lineage.peaks[name]
        moved = self._moved(pool.input[0])
        highest = self.add(pool.op_type, moved, *pool.input[1:], **attributes(pool))
        lifted = self.add("Max", moved, self._moved(moved))
        self.add("Not", self.add("Less", lifted, highest), output=name)

    def _moved(self, name: str) -> str:
        x = self._real(name)
        size = self.add("Abs", x)
        size = self.add(
            "Where", self.add("Less", size, self.constant(_LARGEST_SCORE)), size, self.constant(0)
        )
        # ONNX Runtime's ReduceMean may refuse an empty tensor.
        total, count = self.add("ReduceSum", size, keepdims=0), self._real(self.add("Size", x))
        floor = self.add("Max", size, self.add("Div", total, count))
        size = self.add("Add", self.add("Min", self.add("Abs", x), self.constant(1e30)), floor)
        return self._shifted(x, self.add("Add", self.add("Mul", size, _RELATIVE), _ABSOLUTE))

    def _moved_boxes(self, node: onnx.NodeProto) -> str:
        """By a share of their own size, since exporters shift each class's boxes far apart."""
        form = self.constant(_EXTENTS[attributes(node).get("center_point_box", 0)])
        extents = self.add("MatMul", node.input[0], form)
        return self._shifted(node.input[0], self.add("Mul", extents, _RELATIVE))

    def _shifted(self, x: str, most: str) -> str:
        return self.add("Add", x, self.add("Mul", self.uniform(x, -1.0, 1.0), most))

    def _real(self, name: str) -> str:
        return self.add("Cast", name, to=TensorProto.FLOAT)
