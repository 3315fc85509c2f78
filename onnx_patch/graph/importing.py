"""From an ONNX message to a `Graph`.

Graphsurgeon's importer drops what it does not know (optional types, empty lists, node
metadata), and copies every outer name for each subgraph. This one loses nothing, inlines local
functions, and never copies a weight.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx
import onnx_graphsurgeon as gs
from onnx import AttributeProto

from onnx_patch.errors import ModelError
from onnx_patch.graph.editing import Graph
from onnx_patch.graph.inference import infer_graph, infer_node
from onnx_patch.graph.ir import (
    FORMAT_KEY,
    FORMAT_VERSION,
    Node,
    Scope,
    StoredValues,
    Tensor,
    make_constant,
)
from onnx_patch.graph.messages import write_node
from onnx_patch.graph.profile import Profile, declare_inputs, told_apart
from onnx_patch.graph.sparse import Densifier
from onnx_patch.limits import MAX_NESTING, MAX_NODES

_OLDEST_OPSET = 7
_LITERAL_TYPES = {
    "value_int": np.int64,
    "value_ints": np.int64,
    "value_float": np.float32,
    "value_floats": np.float32,
}


def import_model(
    model: onnx.ModelProto,
    infer_own: Callable[[Graph, Node], bool],
    *,
    fold: bool = True,
    profile: Profile | None = None,
) -> Graph:
    """A graph with shapes inferred, constants folded and dead nodes gone. `model` is only read."""
    if not isinstance(model, onnx.ModelProto):
        raise TypeError(f"model must be an onnx.ModelProto, not {type(model).__name__}")
    check_format(model)
    graph = Graph(model, infer_node, infer_own)
    graph.profile = profile or {}
    graph.declared_inputs = declared = declare_inputs(model.graph.input, graph.profile)
    _Importer(graph).run()
    graph.remove_unused(graph.nodes())
    graph.declared_inputs = told_apart(declared)
    infer_graph(graph, fold=fold)
    graph.declared_inputs = declared
    graph.remove_unused(graph.nodes())
    return graph


def inline(graph: Graph, node: Node, function: onnx.FunctionProto) -> None:
    """Put the body of the function that defines a node in its place."""
    call = onnx.NodeProto()
    write_node(node, call)
    arguments = {a.name: a for a in (*function.attribute_proto, *call.attribute)}
    outputs, first = list(node.outputs), len(node.scope.nodes)
    graph.remove(node)
    context = _Context(node.scope, ChainMap(), arguments, f"{node.name}/", 1, node.origins)
    _Importer(graph).inline(function, node.inputs, outputs, context)
    infer_in_order(graph, node.scope.nodes[first:])


def infer_in_order(graph: Graph, nodes: Sequence[Node]) -> None:
    for node in nodes:
        for body in node.bodies:
            infer_in_order(graph, body.nodes)
        infer_node(graph, node)


def check_format(model: onnx.ModelProto) -> None:
    """Refuse what is no model, and what a later release wrote."""
    if not model.HasField("graph") or not model.graph.output:
        raise ModelError("the model has no graph, or its graph has no outputs")
    for entry in model.metadata_props:
        if entry.key == FORMAT_KEY and entry.value != str(FORMAT_VERSION):
            raise ModelError(
                f"the model was patched in format version {entry.value}, and this release reads "
                f"version {FORMAT_VERSION}: upgrade trtgraft, or patch the original model again"
            )


@dataclass(frozen=True)
class _Context:
    scope: Scope
    tensors: ChainMap[str, Tensor]
    arguments: Mapping[str, AttributeProto]
    prefix: str = ""
    depth: int = 0
    callers: frozenset[str] = frozenset()
    """The nodes that the function being inlined was called by."""


class _Importer:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.functions = {(f.domain, f.name, f.overload): f for f in graph.model.functions}
        self.sizes: dict[tuple[str, str, str], int] = {}
        self.densifier = Densifier()

    def run(self) -> None:
        graph, model = self.graph, self.graph.model
        for owner in (*model.functions, model):
            graph.opsets.update({_domain(o.domain): o.version for o in owner.opset_import})
        # A model of third-party nodes alone need not import the standard domain.
        if graph.opsets.setdefault("", 17) < _OLDEST_OPSET:
            raise ModelError(
                f"the model has opset {graph.opset}, and the oldest that is read is "
                f"{_OLDEST_OPSET}: convert it with onnx.version_converter"
            )
        if self._count(model.graph.node, 0) > MAX_NODES:
            raise ModelError(f"the model has more than {MAX_NODES} nodes, with functions inlined")
        graph.tensor_names.reserved.update(name for n in model.graph.node for name in n.output)
        graph.node_names.reserved.update(node.name for node in model.graph.node)
        self._read_graph(model.graph, _Context(graph.main, ChainMap(), {}))

    def _count(self, nodes: Sequence[onnx.NodeProto], depth: int) -> int:
        _check_depth(depth)
        total = len(nodes)
        for node in nodes:
            key = (node.domain, node.op_type, node.overload)
            if key in self.functions and key not in self.sizes:
                self.sizes[key] = self._count(self.functions[key].node, depth + 1)
            total += self.sizes.get(key, 0)
            bodies = [a.g for a in node.attribute if a.type == AttributeProto.GRAPH]
            total += sum(self._count(body.node, depth + 1) for body in bodies)
        return total

    def _define(self, name: str, context: _Context) -> Tensor:
        if name in context.tensors.maps[0]:
            raise ModelError(f"tensor '{name}' is defined twice")
        names = self.graph.tensor_names
        unique = names.fresh(context.prefix + name) if context.depth else names.claim(name)
        context.tensors[name] = gs.Variable(unique)
        return context.tensors[name]

    def _read_graph(self, proto: onnx.GraphProto, context: _Context) -> None:
        graph, scope, local = self.graph, context.scope, context.tensors.maps[0]
        for weight in proto.initializer:
            make_constant(self._define(weight.name, context), StoredValues(weight))
        for sparse in proto.sparse_initializer:
            make_constant(self._define(sparse.values.name, context), self.densifier.dense(sparse))
        weights = set(local)
        scope.inputs = [self._define(i.name, context) for i in proto.input if i.name not in weights]
        self._read_nodes(proto.node, context)
        for output in proto.output:
            tensor = self._find(output.name, context, "a graph output")
            if context.depth and (output.name not in local or isinstance(tensor, gs.Constant)):
                source, tensor = tensor, graph.add_variable("result")
                self._identity(source, tensor, scope)
            scope.outputs.append(tensor)
            graph.output_names.add(tensor.name)
            graph.facts.declared[tensor.name] = output
        inputs = proto.input if context.depth else graph.declared_inputs.values()
        for info in (*inputs, *proto.value_info):
            if info.name in local:
                graph.facts.declared.setdefault(local[info.name].name, info)

    def _read_nodes(
        self,
        nodes: Sequence[onnx.NodeProto],
        context: _Context,
        results: Mapping[str, Tensor] | None = None,
    ) -> None:
        _check_depth(context.depth)
        for name in (name for node in nodes for name in node.output if name):
            if results and name in results:
                context.tensors[name] = results[name]
            else:
                self._define(name, context)
        for node in nodes:
            self._read_node(node, context)

    def _read_node(self, proto: onnx.NodeProto, context: _Context) -> None:
        names = self.graph.node_names
        own = proto.name and not context.depth
        name = (names.claim if own else names.fresh)(context.prefix + (proto.name or proto.op_type))
        inputs = [self._find(n, context, f"an input of node '{name}'") for n in proto.input]
        outputs = [self._find(n, context, "") for n in proto.output]
        given = {
            a.name: context.arguments[a.ref_attr_name] if a.ref_attr_name else a
            for a in proto.attribute
            if not a.ref_attr_name or a.ref_attr_name in context.arguments
        }
        origins = context.callers | {name}
        self.graph.own_nodes.add(name)
        if function := self.functions.get((proto.domain, proto.op_type, proto.overload)):
            arguments = {a.name: a for a in function.attribute_proto} | given
            inner = _Context(
                context.scope, ChainMap(), arguments, f"{name}/", context.depth + 1, origins
            )
            self.inline(function, inputs, outputs, inner)
            return
        attributes = {key: self._attribute(value, context) for key, value in given.items()}
        op, domain = proto.op_type, _domain(proto.domain)
        if op == "Constant" and not domain and (value := self._literal(attributes)) is not None:
            if len(outputs) != 1 or not outputs[0].name:
                raise ModelError(f"node '{name}' (Constant) must have one output")
            # An output needs a node that writes it, so the value passes through an Identity.
            literal = gs.Variable(self.graph.tensor_names.fresh(f"{name}/value"))
            inputs = [make_constant(literal, value)]
            op, attributes = "Identity", {}
        scope = context.scope
        node = Node(op, name, attributes, inputs, outputs, domain=domain, scope=scope, source=proto)
        node.origins = origins
        scope.nodes.append(node)

    def inline(
        self,
        function: onnx.FunctionProto,
        inputs: Sequence[Tensor],
        outputs: Sequence[Tensor],
        context: _Context,
    ) -> None:
        for index, name in enumerate(function.input):
            context.tensors[name] = inputs[index] if index < len(inputs) else gs.Variable.empty()
        pairs = [pair for pair in zip(function.output, outputs, strict=False) if pair[1].name]
        self._read_nodes(function.node, context, dict(pairs))
        for name, output in pairs:
            result = self._find(name, context, f"an output of function '{function.name}'")
            if result is not output:
                self._identity(result, output, context.scope)

    def _identity(self, source: Tensor, target: Tensor, scope: Scope) -> None:
        name = self.graph.node_names.fresh("Identity")
        scope.nodes.append(Node("Identity", name, {}, [source], [target], domain="", scope=scope))

    def _find(self, name: str, context: _Context, role: str) -> Tensor:
        if not name:
            return gs.Variable.empty()
        try:
            return context.tensors[name]
        except KeyError:
            raise ModelError(f"tensor '{name}' is {role}, but nothing produces it") from None

    def _attribute(self, proto: AttributeProto, context: _Context) -> Any:
        if proto.type == AttributeProto.GRAPH:
            body = gs.Graph(name=proto.g.name or "body", doc_string=proto.g.doc_string)
            tensors = context.tensors.new_child()
            self._read_graph(
                proto.g, replace(context, scope=body, tensors=tensors, depth=context.depth + 1)
            )
            return body
        try:
            value = onnx.helper.get_attribute_value(proto)
            return value.decode() if isinstance(value, bytes) else proto if value is None else value
        except ValueError:
            return proto

    def _literal(self, attributes: Mapping[str, Any]) -> Any:
        for key, value in attributes.items():
            if key == "value" and isinstance(value, onnx.TensorProto):
                return StoredValues(value)
            if key == "sparse_value" and isinstance(value, onnx.SparseTensorProto):
                return self.densifier.dense(value)
            if key in _LITERAL_TYPES:
                return np.array(value, _LITERAL_TYPES[key])
        return None


def _check_depth(depth: int) -> None:
    if depth > MAX_NESTING:
        raise ModelError(
            f"subgraphs and local functions nest more than {MAX_NESTING} deep, "
            "or a function calls itself"
        )


def _domain(domain: str) -> str:
    return "" if domain == "ai.onnx" else domain
