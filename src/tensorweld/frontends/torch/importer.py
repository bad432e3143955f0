"""Walks an FX graph of ATen operators, and has each node imported."""

from __future__ import annotations

import itertools
import operator
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from tensorweld.errors import Error, ShapeError, UnsupportedError
from tensorweld.frontends import limits
from tensorweld.frontends.dynamic.context import ImportContext
from tensorweld.frontends.torch import ops as _registered  # noqa: F401
from tensorweld.frontends.torch.op import Op
from tensorweld.frontends.torch.sizes import SYMBOLIC, Symbols
from tensorweld.frontends.torch.table import handler_for, name_of
from tensorweld.frontends.torch.tensors import copied, element_type
from tensorweld.ir import dims, ops
from tensorweld.ir.location import Location, located
from tensorweld.ir.node import Value
from tensorweld.ir.ops.random import split_key
from tensorweld.ir.types import U64

_FRAME = re.compile(r'File "([^"]*)", line (\d+)')
_TENSOR_OPTIONS = frozenset({
    "dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking", "generator",
    "requires_grad",
})  # fmt: skip
"""The result's example says all that they do."""
_NUMBERS = "Tensor", "number", "Optional[number]", "Optional[Tensor]"
_WRAPPERS = {"run_and_save_rng_state": 0, "run_with_rng_state": 1, "with_effects": 1}
"""Where each has the operator that it applies."""


def location_of(node: Any) -> Location:
    """The innermost line that is not PyTorch's own."""
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    own = [frame for frame in frames if not frame[0].startswith(torch.__path__[0])]
    file, line = (own or frames or [("", 0)])[-1]
    return Location(file, int(line), 0, str(node.target))


def is_arithmetic_on_sizes(node: Any) -> bool:
    """Its meaning is the expression in its example, so its operator does not matter."""
    is_number = isinstance(node.meta.get("val"), (*SYMBOLIC, int, float))
    return is_number and node.op == "call_function" and not handler_for(node.target)


def needed_nodes(module: Any, results: Iterable[Any]) -> list[Any]:
    """Those that the results or the assertions depend on, in order."""
    nodes = [node for node in module.graph.nodes if node.op != "output"]
    calls = (node for node in nodes if node.op == "call_function")
    needed = {*results, *(x for x in calls if x.meta.get("val") is None and not x.users)}
    for node in reversed(nodes):
        if node in needed or node.meta.get("unbacked_bindings"):
            needed.update([node, *node.all_input_nodes])
    return [node for node in nodes if node in needed]


def _problems(module: Any, nodes: Iterable[Any]) -> Iterator[tuple[str, Any]]:
    for node in nodes:
        if node.op == "get_attr" and hasattr(inner := _attribute(module, node), "graph"):
            yield from _problems(inner, inner.graph.nodes)
        elif node.op == "call_function" and node.target is not operator.getitem:
            target = node.target
            if name_of(target) in _WRAPPERS:
                target = node.args[_WRAPPERS[name_of(target)]]
            if not handler_for(target) and not is_arithmetic_on_sizes(node):
                yield str(target), node
        example = node.meta.get("val")
        for x in example if isinstance(example, list | tuple) else [example]:
            if isinstance(x, torch.Tensor) and x.layout is not torch.strided:
                yield f"a tensor in the layout {x.layout}", node
            elif isinstance(x, torch.Tensor):
                try:
                    element_type(x.dtype)
                except UnsupportedError:
                    yield f"the element type {x.dtype}", node


def check_supported(module: Any, nodes: Iterable[Any]) -> None:
    """Names all that cannot be compiled at once, each with its first place."""
    found: dict[str, list[Any]] = defaultdict(list)
    for problem, node in _problems(module, nodes):
        found[problem].append(node)
    if found:
        places = (location_of(nodes[0])._replace(name="") for nodes in found.values())
        lines = (f"\n  {x}{f', at {at}' * bool(at.file)}" for x, at in zip(found, places))
        raise UnsupportedError(f"these are not supported:{''.join(lines)}")


def _attribute(module: Any, node: Any) -> Any:
    return operator.attrgetter(node.target)(module)


class Importer:
    def __init__(self, context: ImportContext, seed: Value) -> None:
        self.context, self.symbols, self._seed = context, Symbols(context), seed
        self.items: dict[Any, Any] = {}
        """By node: a value, a list of them, or a graph."""
        self.checks: list[tuple[Value, Value, str]] = []
        self._draws, self._constants = itertools.count(), itertools.count()
        self._waiting: dict[Any, int] = {}

    def live(self) -> list[Value]:
        """The values that a node has yet to read."""
        found = (self.items[node] for node, count in self._waiting.items() if count)
        return [x for x in found if isinstance(x, Value)]

    def random_key(self) -> Value:
        """A new one for each draw."""
        return split_key(self._seed, ops.scalar(next(self._draws), U64))

    def with_key(self, key: Value, node: Any, target: Any, arguments: Sequence[Any]) -> Any:
        """What a random operator draws from this key."""
        outer = self._seed, self._draws
        self._seed, self._draws = key, itertools.count()
        try:
            return self.apply(node, target, arguments)
        finally:
            self._seed, self._draws = outer

    def take(self, node: Any, value: Value) -> None:
        """Makes the value that of a node, and its extents those of the node's symbols."""
        self.items[node] = value
        self._bind(node.meta.get("val"), value)

    def call(self, module: Any, inputs: Sequence[Any]) -> list[Value]:
        for node, value in zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True):
            self.items[node] = value
        outputs = module.graph.output_node().args[0]
        outputs = outputs if isinstance(outputs, list | tuple) else [outputs]
        self.run(module, needed_nodes(module, outputs))
        return [self.value(x) for x in outputs]

    def value(self, node: Any) -> Value:
        is_number = not isinstance(example := node.meta["val"], torch.Tensor)
        found: Value = self.symbols.scalar(example) if is_number else self.items[node]
        return found

    def run(self, module: Any, nodes: Sequence[Any]) -> None:
        """Goes on past an unsupported node, to name every one that does not depend on it."""
        limits.check_op_count(len(nodes), "the graph")
        problems: list[str] = []
        lost: set[Any] = set()
        for node in nodes:
            if lost and not lost.isdisjoint(node.all_input_nodes):
                lost.add(node)
            elif node.op != "placeholder" and not is_arithmetic_on_sizes(node):
                with located(location := location_of(node)):
                    try:
                        self.items[node] = self._import(module, node)
                    except UnsupportedError as error:
                        problems.append(f"{location}: {error}")
                        lost.add(node)
                    except Error as error:
                        error.args = (f"{location}: {str(error).removeprefix(f'{location}: ')}",)
                        raise
            if node in self.items:
                self._waiting[node] = len(node.users)
            for operand in filter(self._waiting.get, node.all_input_nodes):
                self._waiting[operand] -= 1
        if problems:
            raise UnsupportedError("\n".join(problems))

    def _import(self, module: Any, node: Any) -> Any:
        if node.op == "get_attr":
            found = _attribute(module, node)
            name = f"{node.target}#{next(self._constants)}"
            return ops.weight(name, copied(found)) if isinstance(found, torch.Tensor) else found
        if node.target is operator.getitem:
            return self.items[node.args[0]][node.args[1]]
        return self.apply(node, node.target, node.args)

    def apply(self, node: Any, target: Any, given: Sequence[Any]) -> Any:
        op, handler = Op(node, target, self), handler_for(target)
        assert handler
        if not hasattr(target, "_schema"):
            return handler(op, *given)
        arguments, named = [], {}
        for at, declared in enumerate(target._schema.arguments):
            x = (
                given[at]
                if at < len(given)
                else node.kwargs.get(declared.name, declared.default_value)
            )
            x = self._argument(x, str(declared.type) in _NUMBERS)
            if not declared.kwarg_only:
                arguments.append(x)
            elif declared.name not in _TENSOR_OPTIONS:
                named[declared.name] = x
        found = handler(op, *arguments, **named)
        if found is None:
            return None
        results = [
            *map(self._as_inferred, [found] if isinstance(found, Value) else found, op.examples)
        ]
        return results[0] if isinstance(found, Value) else results

    def _argument(self, x: Any, may_be_scalar: bool) -> Any:
        if isinstance(x, list | tuple):
            return [self._argument(item, False) for item in x]
        if not isinstance(x, torch.fx.Node):
            return x
        example = x.meta.get("val")
        if isinstance(example, SYMBOLIC):
            return (self.symbols.scalar if may_be_scalar else self.symbols.size)(example)
        return example if isinstance(example, int | float) else self.items[x]

    def _as_inferred(self, value: Value | None, example: Any) -> Value | None:
        if value is None or example is None:
            return None
        self._bind(example, value)
        if not isinstance(example, torch.Tensor):
            return value
        limits.check_rank(value.rank, "its result")
        pairs = zip(value.shape, example.shape)
        is_static = all(isinstance(n, int) for n in example.shape)
        if value.rank != example.ndim or (is_static and not all(dims.are_equal(*x) for x in pairs)):
            raise ShapeError(f"it gives {value.type}, but PyTorch expects {list(example.shape)}")
        return ops.convert(value, element_type(example.dtype))

    def _bind(self, example: Any, value: Value) -> None:
        if isinstance(example, torch.Tensor):
            for number, size in zip(example.shape, value.shape):
                self.symbols.bind(number, size)
        else:
            self.symbols.bind(example, value)

    def checked(self, x: Value) -> Value:
        """x, behind all the checks so far."""
        for holds, shown, message in self.checks:
            x = ops.Check(x, holds, shown, message)
        self.checks = []
        return x
