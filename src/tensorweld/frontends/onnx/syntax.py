"""Graphs and functions as plain Python data, which is quicker to walk than their messages."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from onnx import (
    AttributeProto,
    FunctionProto,
    GraphProto,
    ModelProto,
    NodeProto,
    SparseTensorProto,
    TensorProto,
)

from tensorweld.errors import ParseError

FunctionKey = tuple[str, str, str]
"""A function's domain, name and overload."""


def domain_of(written: str) -> str:
    return "" if written == "ai.onnx" else written


def opsets_of(owner: ModelProto | FunctionProto) -> dict[str, int]:
    return {domain_of(entry.domain): entry.version for entry in owner.opset_import}


def initializers_of(graph: GraphProto) -> dict[str, TensorProto | SparseTensorProto]:
    sparse = {tensor.values.name: tensor for tensor in graph.sparse_initializer}
    return {**{tensor.name: tensor for tensor in graph.initializer}, **sparse}


class Node:
    """An empty name among the inputs or the outputs is one that is left out."""

    def __init__(self, proto: NodeProto) -> None:
        self.proto, self.op_type, self.domain = proto, proto.op_type, domain_of(proto.domain)
        self.function: FunctionKey = self.domain, self.op_type, proto.overload
        self.inputs: list[str] = list(proto.input)
        self.outputs: list[str] = list(proto.output)
        self.name: str = proto.name or next(filter(None, self.outputs), "")
        """A node without a name is known by its result."""
        self.attributes: dict[str, AttributeProto] = {a.name: a for a in proto.attribute}
        texts = *self.function, self.name, *self.inputs, *self.outputs, *self.attributes
        if bytes in map(type, texts):
            raise ParseError(f"a name in node {self.name!r} is not UTF-8")
        self.bodies = {name: Body(a.g) for name, a in self.attributes.items() if a.HasField("g")}
        captured = (name for body in self.bodies.values() for name in body.free)
        self.reads = [*filter(None, self.inputs), *captured]

    def __str__(self) -> str:
        return f"node {self.name!r} ({self.domain}{'.' * bool(self.domain)}{self.op_type})"


class Body:
    """A graph or a function. `nodes` are those that the outputs need, producers first."""

    def __init__(self, proto: GraphProto | FunctionProto) -> None:
        self.proto = proto
        self.inputs: list[str] = [getattr(given, "name", given) for given in proto.input]
        self.outputs: list[str] = [getattr(given, "name", given) for given in proto.output]
        self.initializers = initializers_of(proto) if isinstance(proto, GraphProto) else {}
        self.nodes = _topological([Node(node) for node in proto.node], self.outputs)
        reads = {name: at for at, node in enumerate(self.nodes) for name in node.reads}
        self.last_reads = reads | dict.fromkeys(self.outputs, len(self.nodes))
        """For each name that is read, the position of the last node to do so."""
        own = {*self.inputs, *self.initializers, *(name for n in self.nodes for name in n.outputs)}
        self.free: list[str] = [name for name in self.last_reads if name not in own]
        """The names that it takes from the graphs around it."""

    def walk(self) -> Iterator[Node]:
        """Its nodes, and those of the graphs in them."""
        for node in self.nodes:
            yield node
            for body in node.bodies.values():
                yield from body.walk()


def _topological(nodes: Sequence[Node], outputs: Sequence[str]) -> list[Node]:
    """Files ought to list producers first, but ONNX Runtime takes any order, so some do not."""
    producers: dict[str, Node] = {}
    for node in nodes:
        for name in filter(None, node.outputs):
            if producers.setdefault(name, node) is not node:
                raise ParseError(f"{name!r} is the output of {producers[name]} and of {node}")
    order: list[Node] = []
    is_done: dict[Node, bool] = {}
    path: list[Node] = []
    unvisited = [iter(outputs)]
    while unvisited:
        for name in unvisited[-1]:
            producer = producers.get(name)
            if producer and producer not in is_done:
                is_done[producer] = False
                path.append(producer)
                unvisited.append(iter(producer.reads))
                break
            if producer and not is_done[producer]:
                raise ParseError(f"{producer} depends on its own result")
        else:
            unvisited.pop()
            if path:
                is_done[path[-1]] = True
                order.append(path.pop())
    return order
