"""Walks a model's graphs and functions, and has each node imported."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from onnx import AttributeProto, FunctionProto, TensorProto, defs, helper

from tensorweld.errors import Error, LimitError, ShapeError, UnsupportedError
from tensorweld.frontends import limits
from tensorweld.frontends.dynamic.context import ImportContext
from tensorweld.frontends.onnx import functions, schemas, strings, table
from tensorweld.frontends.onnx.items import Item, Strings, leaves
from tensorweld.frontends.onnx.model import Model
from tensorweld.frontends.onnx.op import Op, Scope
from tensorweld.frontends.onnx.support import is_standard, unsupported_error, unsupported_reason
from tensorweld.frontends.onnx.syntax import Body, FunctionKey, Node, opsets_of
from tensorweld.ir import ops
from tensorweld.ir.location import Location, current_location
from tensorweld.ir.node import Value


class _UnsupportedNodes(UnsupportedError):
    """Nodes that cannot be compiled, each with its name."""

    def __init__(self, problems: Sequence[str]) -> None:
        self.problems = problems


class Importer:
    def __init__(self, model: Model, main: Body, context: ImportContext) -> None:
        self.model, self.context, self._main = model, context, main
        self._inner: dict[tuple[Body, str], Value] = {}
        self._outlined: dict[tuple[Value, Value], Value] = {}
        self._functions: dict[FunctionKey, Body] = {}
        self._serials = itertools.count()
        self._count = 0
        self._open: list[Scope] = []
        self.counters: list[Value] = []
        """Those of the loops around the node being imported."""

    def run_main(self, inputs: Mapping[str, Item]) -> list[Item]:
        try:
            return self._run(Scope(self, self._main, self.model.opsets, items=dict(inputs)))
        except _UnsupportedNodes as refused:
            raise unsupported_error(refused.problems) from None

    def run_graph(self, op: Op, name: str, inputs: Sequence[Item]) -> list[Item]:
        """The outputs of the graph in one of the op's attributes."""
        body = self.graph(op, name)
        op.require(len(inputs) == len(body.inputs), f"{name} must take {len(inputs)} inputs")
        items = dict(zip(body.inputs, inputs))
        depth = op.scope.depth + 1
        scope = replace(
            op.scope, body=body, parent=op.scope, depth=depth, items=items, producers={}
        )
        return self._run(scope)

    def live(self) -> list[Value]:
        """The values that this node or a later one reads."""
        return [
            value
            for scope in self._open
            for name, item in scope.items.items()
            if scope.body.last_reads.get(name, -1) >= scope.position
            for value in leaves(item)
        ]

    @property
    def vocabulary(self) -> strings.Vocabulary:
        return self.model.vocabulary

    def place(self) -> str:
        """The node being imported, after those that hold or call it, as errors name it."""
        own = (scope.body.nodes[scope.position] for scope in self._open if not scope.caller)
        return ": ".join([self.model.file, *map(str, own)])

    def graph(self, op: Op, name: str) -> Body:
        return op.node.bodies.get(name) or Body(op[name])

    def initializer(self, body: Body, name: str) -> Item:
        if (
            isinstance(tensor := body.initializers[name], TensorProto)
            and tensor.data_type == tensor.STRING
        ):
            return Strings(ops.constant(self.vocabulary.encode(strings.strings_of(tensor), {})))
        if body is self._main:
            return self.model.weight(name).value(name)
        if (body, name) not in self._inner:
            stored = self.model.read_initializer(name, tensor)
            self._inner[body, name] = stored.value(self.weight_name(name))
        return self._inner[body, name]

    def weight_name(self, name: str) -> str:
        """One that no other tensor has. Only in the main graph are a model's names unique."""
        unique = f"{name}#{next(self._serials)}"
        return self.weight_name(name) if unique in self._main.initializers else unique

    def outlined(self, x: ops.Splat, owner: Value) -> Value:
        fresh = ops.Outlined(f"number#{len(self._outlined)}", ops.Literal(x.evaluate().copy()))
        return self._outlined.setdefault((x, owner), fresh)

    def apply(
        self, scope: Scope, op_type: str, inputs: Sequence[Item], attributes: Mapping[str, Any]
    ) -> Value:
        node = Node(helper.make_node(op_type, [], ["result"], **attributes))
        newest = {"": min(schemas.NEWEST_OPSET, defs.onnx_opset_version())}
        op = Op(node, inputs, replace(scope, opsets=newest, attributes=None))
        result = self._outputs(op)[0]
        assert isinstance(result, Value)
        return result

    def expand(self, op: Op) -> list[Item]:
        assert op.schema
        described = schemas.attributes_of(op.schema)
        defaults = {name: a.default_value for name, a in described.items() if a.default_value.type}
        return self._call(op, functions.body_of(op), defaults, current_location.get().name)

    def _call(
        self, op: Op, body: Body, defaults: Mapping[str, AttributeProto], caller: str
    ) -> list[Item]:
        assert isinstance(body.proto, FunctionProto)
        op.require(len(op.items) <= len(body.inputs), f"it takes {len(body.inputs)} inputs")
        opsets = {**op.scope.opsets, **opsets_of(body.proto)}
        items = dict(itertools.zip_longest(body.inputs, op.items))
        attributes, depth = {**defaults, **op.attributes}, op.scope.depth + 1
        wanted = [name if op.wants(at) else "" for at, name in enumerate(body.outputs)]
        return self._run(Scope(self, body, opsets, None, attributes, caller, depth, items), wanted)

    def _run(self, scope: Scope, outputs: Sequence[str] | None = None) -> list[Item]:
        """Goes on past an unsupported node, to name every one that does not depend on it."""
        limits.allow_nesting(scope.depth, current_location.get())
        self._count += len(scope.body.nodes)
        limits.check_op_count(self._count, current_location.get())
        problems: list[str] = []
        lost: set[str] = set()
        outer = current_location.get()
        self._open.append(scope)
        try:
            for position, node in enumerate(scope.body.nodes):
                scope.position = position
                if lost and not lost.isdisjoint(node.reads):
                    lost.update(node.outputs)
                    continue
                current_location.set(Location(name=scope.caller or node.name))
                try:
                    self._import(node, scope)
                except UnsupportedError as error:
                    found = error.problems if isinstance(error, _UnsupportedNodes) else [str(error)]
                    problems += (f"{node}: {problem}" for problem in found)
                    lost.update(node.outputs)
                except Error as error:
                    message = str(error).removeprefix(f"{current_location.get()}: ")
                    error.args = (f"{node}: {message}",)
                    raise
        finally:
            current_location.set(outer)
            self._open.pop()
        if problems:
            raise _UnsupportedNodes(problems)
        names = scope.body.outputs if outputs is None else outputs
        return [scope.lookup(name) if name else None for name in names]

    def _import(self, node: Node, scope: Scope) -> None:
        op = Op(node, [scope.lookup(name) if name else None for name in node.inputs], scope)
        try:
            outputs = self._outputs(op)
        except (LookupError, ValueError, TypeError, ArithmeticError, AttributeError) as error:
            given = ", ".join(str(getattr(item, "type", "-")) for item in op.items)
            raise ShapeError(f"its attributes and inputs ({given}) do not fit: {error}") from error
        except MemoryError:
            raise LimitError("working out its shapes takes more memory than there is") from None
        for at, name in enumerate(node.outputs):
            if name and at >= len(outputs):
                if name in scope.body.last_reads:
                    raise op.unsupported(f"output {at} is not supported")
            elif name:
                for tensor in leaves(outputs[at]):
                    limits.check_rank(tensor.rank, current_location.get())
                scope.items[name], scope.producers[name] = outputs[at], op

    def _outputs(self, op: Op) -> list[Item]:
        node = op.node
        key = node.function
        if key in self.model.functions and not is_standard(node, op.scope.opsets):
            function = self.model.functions[key]
            if key not in self._functions:
                self._functions[key] = Body(function)
            defaults = {attribute.name: attribute for attribute in function.attribute_proto}
            return self._call(op, self._functions[key], defaults, op.scope.caller)
        is_moved = node.op_type in strings.MOVING_OPS
        if (is_moved or node.op_type in strings.COMPARING_OPS) and Strings in map(type, op.items):
            codes = [x.codes if isinstance(x, Strings) else x for x in op.items]
            made = self._outputs(Op(node, codes, op.scope))
            return [Strings(x) for x in made] if is_moved else made
        if handler := table.handler_for(node.domain, node.op_type, op.opset):
            outputs = handler(op)
            return list(outputs) if isinstance(outputs, Sequence) else [outputs]
        if problem := unsupported_reason(node, op.scope.opsets):
            raise op.unsupported(problem)
        return self.expand(op)
