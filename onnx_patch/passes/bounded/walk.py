"""The pass: it carries every node that follows a source, and cuts where the carrying ends.

That is at the model's outputs, and before a node that cannot be carried.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Iterable, Iterator

from onnx_patch.errors import ModelError, Refusal
from onnx_patch.graph import dims
from onnx_patch.graph.editing import Graph
from onnx_patch.graph.expressions import Expression, concat
from onnx_patch.graph.inference import infer_node
from onnx_patch.graph.ir import INT32, INT64, Node, Tensor
from onnx_patch.limits import MAX_BOUNDED_ELEMENTS
from onnx_patch.matching.validity import is_well_formed
from onnx_patch.matching.walking import read_by
from onnx_patch.passes.bounded import indexing, layers, moves, reductions, sources
from onnx_patch.passes.bounded.carrier import ACROSS, Carrier, choose
from onnx_patch.plugin.form import Plugin
from onnx_patch.plugin.spellings import SPELLINGS
from onnx_patch.report import Entry
from onnx_patch.target import Target

RULE = "bounded"
_RULES = {**indexing.RULES, **layers.RULES, **moves.RULES, **reductions.RULES, **sources.RULES}
_OLDEST_OPSET = 11
_NO_FORM = "this operator has no padded form"
# What a malformed node raises. It is for TensorRT to report.
_MISFITS = (ModelError, ArithmeticError, LookupError, TypeError, ValueError)


def carry(graph: Graph, target: Target) -> Iterator[Entry]:
    if not target.for_tensorrt or target.options.plugins == "none":
        return
    if any(_holds_source(graph, node) for node in graph.nodes()):
        yield from _Walk(graph, target.options.keep).run()


def _holds_source(graph: Graph, node: Node) -> bool:
    if node.is_op("If"):
        return any(_holds_source(graph, each) for body in node.bodies for each in body.nodes)
    # The NMS plugin cuts its own result, which serves unless other nodes read it.
    if node.is_op("NonMaxSuppression") and node.scope is graph.main:
        return any(map(graph.consumers, node.outputs))
    return node.is_op(*sources.RULES)


class _Walk:
    def __init__(self, graph: Graph, keep: Collection[str]) -> None:
        self.graph, self.keep, self.carrier = graph, keep, Carrier(graph)
        self.sizes, self.twins = self.carrier.sizes, self.carrier.twins
        self._ends: dict[str, tuple[Tensor, Expression]] = {}
        """The model's own tensors that the new nodes are to write."""
        self._left: set[str] = set()
        """The tensors that have no twin, and whose sizes are for TensorRT to find."""

    def run(self) -> Iterator[Entry]:
        graph = self.graph
        for tensor in graph.main.inputs:
            self.sizes.learn(tensor)
        for node in list(graph.main.nodes):
            names = {tensor.name for tensor in read_by(node)}
            follows = _holds_source(graph, node) or any(name in self.twins for name in names)
            if not self._left.isdisjoint(names):
                self._leave(node)
            elif follows and (why := self._try(node)):
                self._leave(node)
                reason = f"its shapes depend on values, and are not bounded, since {why}"
                yield Entry(node.name, node.op, RULE, False, reason, None, ())
            elif self._ends and not follows:
                # What it reads may have a fixed size only now.
                infer_node(graph, node, fold=False)
            for tensor in node.outputs:
                if tensor.name not in self.twins and tensor.name not in self._left:
                    self.sizes.learn(tensor)
        self._cut()
        for node, (plugin, reason) in self.carrier.plugins.items():
            if node.removed:
                yield Entry(node.name, node.op, RULE, True, reason, plugin, ())

    def _try(self, node: Node) -> str | None:
        """Carry a node of the main graph, or say why not."""
        self._current, self.carrier.speculative = node, 0
        try:
            self._carry(node)
        except Refusal as refusal:
            return str(refusal)
        except _MISFITS:
            return "its inputs do not suit it"
        for tensor in (each for each in node.outputs if each.name):
            is_steady = self._is_steady(tensor)
            if is_steady or self.graph.is_output(tensor):
                self._ends[tensor.name] = tensor, self.twins[tensor.name]
            if is_steady:
                del self.twins[tensor.name]
        return None

    def _leave(self, node: Node) -> None:
        """The node stays, and so does the arithmetic on shapes that it reads."""
        graph, pending, seen = self.graph, read_by(node), set()
        while pending:
            tensor = pending.pop()
            if tensor.name in self.twins and tensor.name not in seen:
                seen.add(tensor.name)
                if graph.is_shape_derived(tensor):
                    pending += read_by(tensor.inputs[0])
                else:
                    self._ends[tensor.name] = tensor, self.twins[tensor.name]
        for tensor in (each for each in node.outputs if each.name):
            self.twins.pop(tensor.name, None)
            if tensor.shape is None or not self._is_steady(tensor):
                self._left.add(tensor.name)

    def _cut(self) -> None:
        graph, as_size = self.graph, functools.cache(self._as_size)
        for tensor, twin in self._ends.values():
            graph.work_at(tensor.inputs[0])
            # Nothing is removed yet, since a later end may need it.
            graph.detach(tensor)
            if not (axes := self.sizes.varying(tensor)):
                graph.add_node("Identity", [twin.tensor], [tensor], {})
            else:
                last = concat([as_size(tensor.shape[axis]) for axis in axes], 0)
                edges = (twin, twin.ints([0] * len(axes)), last, twin.ints(axes))
                graph.add_node("Slice", [each.tensor for each in edges], [tensor], {})
            if axes or not graph.is_shape_derived(twin.tensor):
                graph.facts.shape_derived.discard(tensor.name)
                graph.facts.symbolic.pop(tensor.name, None)
        graph.remove_unused(graph.nodes())

    def _as_size(self, dim: dims.Dim) -> Expression:
        """TensorRT takes all that leads to a size for sizes too, back to a plugin.

        TensorRT-RTX fails to build if that plugin's result is a short vector, so it is a matrix.
        """
        count = self.sizes.count(dim).cast(INT32).unsqueeze(0)
        return self.carrier.plugin(Plugin("GraftBarrier", (count.tensor,)))[0].sum(0).cast(INT64)

    def _is_steady(self, tensor: Tensor) -> bool:
        """Whether it has a fixed size, and holds no length, so that its readers need no change."""
        if (values := self.graph.integers(tensor)) is None:
            return self._are_steady(tensor.shape) and not self.graph.is_shape_derived(tensor)
        return self._are_steady(values)

    def _are_steady(self, values: Iterable[dims.Dim]) -> bool:
        return all(self.sizes.knows([dim]) and not self.sizes.varies(dim) for dim in values)

    def _carry(self, node: Node) -> None:
        graph, sizes = self.graph, self.sizes
        graph.work_at(self._current, node)
        names = [node.name, *([SPELLINGS[node.op].rule] if node.op in SPELLINGS else [])]
        if kept := next((name for name in names if name in self.keep), None):
            raise Refusal(f"asked to keep '{kept}'")
        if graph.opset < _OLDEST_OPSET:
            raise Refusal(f"that needs opset {_OLDEST_OPSET} or newer")
        if not is_well_formed(graph, node) or (node.bodies and node.op != "If"):
            raise Refusal(_NO_FORM)
        varies = [bool(sizes.varying(tensor)) for tensor in node.inputs if tensor.name]
        if node.bodies:
            results = self._branches(node)
        else:
            infer_node(graph, node, fold=False)
            values = graph.integers(node.outputs[0]) if len(node.outputs) == 1 else None
            if values is not None and sizes.knows(values):
                results = [self._holding(values, node.outputs[0])]
            elif node.op in _RULES:
                results = list(_RULES[node.op](self.carrier, node))
            elif any(varies):
                raise Refusal(_NO_FORM)
            else:
                results = self.carrier.copy(node)
        for tensor, twin in zip(node.outputs, results, strict=True):
            if tensor.name:
                self._adopt(tensor, twin)

    def _holding(self, values: dims.Shape, like: Tensor) -> Expression:
        held = self.sizes.counts(values).cast(like.dtype)
        if len(like.shape) == 1:
            return held
        return held.reshape(*like.shape) if like.shape else held.pick(0)

    def _adopt(self, tensor: Tensor, twin: Expression) -> None:
        varies = self.sizes.varying(tensor)
        bounds, found = tuple(map(self.sizes.bound, tensor.shape)), twin.tensor.shape
        if found is None or len(found) != len(bounds) or any(map(dims.differ, found, bounds)):
            raise Refusal(ACROSS)
        if any(self.sizes.may_vanish(tensor.shape[axis]) for axis in varies):
            raise Refusal("the bound of its result is 0 at the smallest input shapes")
        if varies and (size := math.prod(map(self.sizes.largest, bounds))) > MAX_BOUNDED_ELEMENTS:
            raise Refusal(
                f"its result could have {size:,} elements, and the limit is "
                f"{MAX_BOUNDED_ELEMENTS:,}"
            )
        if not self.graph.is_constant(twin.tensor):
            twin.tensor.shape = bounds
        self.twins[tensor.name] = twin

    def _branches(self, node: Node) -> list[Expression]:
        """Both are computed, so only a condition on shapes, such as emptiness, is taken."""
        carrier, sizes, (given,) = self.carrier, self.sizes, node.inputs
        bodies = [node.attrs["then_branch"], node.attrs["else_branch"]]
        if not self.graph.is_shape_derived(given):
            raise Refusal("its condition depends on values, and not on lengths alone")
        if dims.is_static(known := self.graph.integers(given)) and known:
            bodies = [bodies[not known[0]]]
        for body in bodies:
            for inner, outer in zip(body.outputs, node.outputs, strict=True):
                carrier.exits.setdefault(inner.name, []).append(outer)
        carrier.speculative += len(bodies) - 1
        for part in (each for body in bodies for each in body.nodes):
            self._carry(part)
        carrier.speculative -= len(bodies) - 1
        self.graph.work_at(self._current, node)
        condition, results = carrier.twin(given).reshape(1), []
        for output, *sides in zip(node.outputs, *(body.outputs for body in bodies), strict=True):
            shape = []
            for a, b in zip(sides[0].shape, sides[-1].shape, strict=True):
                shape.append(a if a == b else dims.opaque("either", given.name, a, b, node.name))
                if a != b:
                    count = sizes.count(a).only_where(condition, sizes.count(b))
                    sizes.declare(shape[-1], count, dims.maximum(sizes.bound(a), sizes.bound(b)))
            twins = [carrier.twin(side) for side in sides if 0 not in side.shape]
            for axis, dim in enumerate(shape):
                twins = [carrier.window(twin, axis, 0, 1, dim) for twin in twins]
            twins = twins or [carrier.twin(sides[0])]
            output.shape = tuple(shape)
            results.append(choose(condition.pick(0), *twins) if twins[1:] else twins[0])
        return results
