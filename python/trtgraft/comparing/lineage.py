"""What each tensor follows from, and at which nodes rounding can change a decision."""

from collections.abc import Sequence

import onnx
from onnx import TensorProto

from onnx_patch.graph.protos import STANDARD_DOMAINS, attributes, fed_inputs, subgraphs
from trtgraft.comparing.tolerances import sums_products
from trtgraft.runtime.element_types import element_types

RANKINGS = ("NonMaxSuppression", "TopK")
LABELLINGS = ("ArgMax", "ArgMin")
COMPARISONS = ("Greater", "GreaterOrEqual", "Less", "LessOrEqual")
_SELECTIONS = (*RANKINGS, "Compress", "NonZero")
_ROUNDINGS = ("Cast", "Ceil", "Floor", "QuantizeLinear", "Round")
_PICTURES = (TensorProto.INT8, TensorProto.UINT8)
_WHOLE = frozenset(n for name, n in TensorProto.DataType.items() if "INT" in name or name == "BOOL")


class Lineage:
    """Sets of tensors, in subgraphs too. `inexact` are the reals that an engine may round.

    The others reach as far as the next layer. `rounded` follow from inexact reals that were made
    whole, `picked` from a selection of rows, and `decided` from any of the `decisions`.
    """

    def __init__(self, model: onnx.ModelProto) -> None:
        self._types = element_types(model)
        self._steps: list[tuple[onnx.NodeProto, Sequence[str], Sequence[str]]] = []
        self._flatten(model.graph)
        inputs = [value.name for value in fed_inputs(model.graph)]
        self.inexact = {n for n in inputs if self._is_real(n) or self._types[n] in _PICTURES}
        self.rounded: set[str] = set()
        self.picked: set[str] = set()
        self.decided: set[str] = set()
        self.decisions: dict[str, onnx.NodeProto] = {}
        """By their last outputs."""
        self.peaks: dict[str, onnx.NodeProto] = {}
        """For each `x == MaxPool(x)` among the decisions, the pool."""
        self.choosers: dict[str, str] = {}
        """For what follows from a selection, the decision that its rows depend on."""
        self._follow_values()
        self._follow_decisions()

    def type_of(self, name: str) -> int:
        return self._types.get(name) or TensorProto.FLOAT

    def _flatten(self, graph: onnx.GraphProto) -> None:
        for node in graph.node:
            reads = list(node.input)
            for body in subgraphs(node):
                self._steps.append((onnx.NodeProto(), node.input, [v.name for v in body.input]))
                self._flatten(body)
                reads += [value.name for value in body.output]
            self._steps.append((node, reads, list(filter(None, node.output))))

    def _is_real(self, name: str) -> bool:
        return self._types.get(name) not in _WHOLE

    def _follow_values(self) -> None:
        for node, reads, writes in self._steps:
            op = node.op_type
            data = reads[:1] if op.startswith("Gather") else reads
            if _is_layer(node) or self.inexact.intersection(data):
                moves_bytes = [name for name in writes if self._types.get(name) in _PICTURES]
                self.inexact.update(filter(self._is_real, writes), moves_bytes)
            if _is_layer(node) or op in ("Shape", "Size", *LABELLINGS):
                continue
            rounds = op in _ROUNDINGS and reads[0] in self.inexact
            if op == "Cast":
                rounds &= attributes(node)["to"] in _WHOLE - {TensorProto.BOOL}
            if op in _SELECTIONS or self.picked.intersection(reads):
                self.picked.update(writes)
            if rounds or (op not in (*RANKINGS, "NonZero") and self.rounded.intersection(data)):
                self.rounded.update(writes)

    def _follow_decisions(self) -> None:
        selecting: set[str] = set()
        for node, reads, writes in reversed(self._steps):
            passes = not _is_layer(node) and node.op_type not in ("Shape", "Size")
            if node.op_type in _SELECTIONS or (passes and selecting.intersection(writes)):
                selecting.update(reads)
        pools = {w[0]: n for n, _, w in self._steps if n.op_type in ("MaxPool", "ReduceMax")}
        # A ranking outweighs the thresholds after it, and a later one an earlier.
        last: dict[str, tuple[bool, int, str]] = {}
        selected: set[str] = set()
        for place, (node, reads, writes) in enumerate(self._steps):
            op, found = node.op_type, [last[name] for name in reads if name in last]
            if node.domain in STANDARD_DOMAINS and self.inexact.intersection(reads[:2]):
                selects = writes[0] in selecting if writes else False
                peak = [pools[n] for n in reads if n in pools and pools[n].input[0] in reads]
                if op == "Equal" and peak:
                    self.peaks[writes[0]] = peak[0]
                if (
                    op in (*RANKINGS, *LABELLINGS)
                    or (op in COMPARISONS and (selects or writes[0] in self.picked))
                    or (op == "Floor" and selects)
                    or (op == "Equal" and peak)
                ):
                    self.decisions[writes[-1]] = node
                    self.decided.update(writes)
                    found.append((op in RANKINGS, place, writes[-1]))
            if not _is_layer(node) and self.decided.intersection(reads):
                self.decided.update(writes)
            counts = op in ("Shape", "Size") or (op == "ReduceSum" and reads[0] not in self.inexact)
            if found and not counts:
                last.update(dict.fromkeys(writes, max(found)))
                if op in _SELECTIONS or selected.intersection(reads):
                    selected.update(writes)
        self.choosers.update((name, last[name][2]) for name in selected)


def _is_layer(node: onnx.NodeProto) -> bool:
    return sums_products(node) or node.domain not in STANDARD_DOMAINS
