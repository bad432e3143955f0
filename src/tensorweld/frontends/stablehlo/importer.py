"""Imports a function by abstract interpretation: it runs on graph values instead of numbers.

Every node infers its type from its operands, so this one walk also specializes dynamic dimensions:
the shapes that a program computes from them are constants by the time that an op needs them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from tensorweld.errors import ShapeError
from tensorweld.frontends.declared import admits, describe
from tensorweld.frontends.stablehlo.items import Bounded, Item, map_leaves
from tensorweld.frontends.stablehlo.syntax import Function, HloBlock, Operation
from tensorweld.ir import ops
from tensorweld.ir.location import Location, current_location, located
from tensorweld.ir.node import MultiOp, Node, Parameter, Result, Value
from tensorweld.ir.types import ORDER, Array, Shape, TensorType
from tensorweld.ir.walk import topological

Handler = Callable[..., Any]
"""Takes the importer, the op and its operands. Returns a value, a `MultiOp` or a tuple of items."""

_FOLDED_SIZE = 256  # elements; enough for any shape computation
_NEVER_FOLDED = (Parameter, ops.While, ops.Case, ops.CustomCall, ops.Rng, ops.RngBitGenerator)


class _Frame(NamedTuple):
    remaining: Iterator[Operation]
    values: dict[int, Item]
    block: HloBlock
    call: Operation | None
    place: Location
    """For ops that have no location of their own."""


@dataclass
class Importer:
    functions: Mapping[str, Function]
    translate: Handler
    portable: bool = False
    """Whether the graph goes to other devices, so that it must not assume that there is one."""
    has_dynamic_shapes: bool = False
    order: Value = field(default_factory=lambda: Parameter(object(), 0, ORDER))
    """The token of the latest effect."""
    values: dict[int, Item] = field(default_factory=dict)
    """What is in scope at the op being translated."""
    draws: int = 0
    """How many `rng` ops have been met."""
    _known: dict[Node, Any] = field(default_factory=dict)

    def run(
        self, block: HloBlock, arguments: Sequence[Item], captured: Mapping[int, Item] | None = None
    ) -> list[Item]:
        """The block's results. Calls use an explicit stack, since a chain of them may be long."""
        outer = self.values
        values = {**(captured or {}), **dict(zip(block.params, arguments, strict=True))}
        frames = [_Frame(iter(block.ops), values, block, None, current_location.get())]
        with located(current_location.get()):
            while True:
                frame = frames[-1]
                self.values = frame.values
                if callee := self._run_until_call(frame):
                    frames.append(callee)
                    continue
                results = [frame.values[number] for number in frames.pop().block.results]
                if frame.call is None:
                    self.values = outer
                    return results
                frames[-1].values.update(zip(frame.call.results, results))

    def _run_until_call(self, frame: _Frame) -> _Frame | None:
        values = frame.values
        for op in frame.remaining:
            place = op.location
            if not place.line:  # JAX gives only a name to the ops of a function that it reuses
                place = frame.place._replace(name=place.name or frame.place.name)
            current_location.set(place)
            made = self.translate(self, op, *[values[number] for number in op.operands])
            if isinstance(made, Call):
                arguments = dict(zip(made.block.params, made.arguments, strict=True))
                return _Frame(
                    iter(made.block.ops), arguments, made.block, op, current_location.get()
                )
            results = as_results(made)
            for number, declared, result in zip(op.results, op.types, results, strict=True):
                values[number] = result
                if isinstance(result, Value) and result.type != declared:
                    _check_declared(op, declared, result.type)
        return None

    def body_of(self, op: Operation, name: str) -> HloBlock:
        function = self.functions.get(name)
        if function is None or function.body is None:
            raise op.unsupported(f"calls @{name}, whose body is missing or is not one block")
        return function.body

    def known(self, value: Value) -> Array | None:
        """The value's elements, if it is small and follows from constants alone."""
        for node in topological([value], self._known):
            operands = [self._known[operand] for operand in node.operands]
            foldable = (
                not isinstance(node, _NEVER_FOLDED)
                and all(type_.size <= _FOLDED_SIZE and not type_.is_token for type_ in node.types)
                and all(operand is not None for operand in operands)
            )
            self._known[node] = _evaluate(node, operands) if foldable else None
        found: Array | None = self._known[value]
        return found

    def integers(self, op: Operation, value: Value, role: str) -> Shape:
        """An operand that gives a shape, or otherwise must be known now."""
        found = self.known(value)
        if found is None:
            raise op.unsupported(f"is supported only where its {role} does not depend on data")
        return tuple(int(n) for n in found.flat)

    def constant_for(self, value: Value) -> Value | None:
        """The value in a form that any region can hold, so that it need not be captured."""
        if isinstance(value, ops.Splat | ops.Constant | ops.Iota):
            return value
        if self.has_dynamic_shapes and (found := self.known(value)) is not None:
            return ops.constant(found)
        return None


class Call(NamedTuple):
    """Returned by a handler to inline this block in place of the op."""

    block: HloBlock
    arguments: Sequence[Item]


def as_results(made: Any) -> Sequence[Item]:
    if isinstance(made, Value | Bounded):
        return (made,)
    results: Sequence[Item] = made.results if isinstance(made, MultiOp) else made
    return results


def _evaluate(node: Node, operands: list[Any]) -> Any:
    assert isinstance(node, Value | MultiOp)
    with np.errstate(all="ignore"):
        result = node.evaluate(*operands)
    return np.asarray(result) if isinstance(node, Value | Result) else result


def _check_declared(op: Operation, declared: object, actual: TensorType) -> None:
    if isinstance(declared, TensorType) and not (actual.is_token or admits(declared, actual)):
        wanted = describe(declared)
        raise ShapeError(f"{op.location}: {op.name} yields {actual}, but is declared as {wanted}")


class Closure:
    """Gives an op's regions parameters: first their own, then one for each value captured."""

    def __init__(self, importer: Importer, op: Operation, scope: object) -> None:
        self._importer, self._op, self._scope = importer, op, scope
        self.params: list[Parameter] = []
        self.captures: dict[Value, Parameter] = {}

    def declare(self, type_: TensorType) -> Parameter:
        self.params.append(Parameter(self._scope, len(self.params), type_))
        return self.params[-1]

    def capture(self, value: Value) -> Value:
        if (constant := self._importer.constant_for(value)) is not None:
            return constant
        if value not in self.captures:
            self.captures[value] = self.declare(value.type)
        return self.captures[value]

    def run(
        self, block: HloBlock, arguments: Sequence[Item], order: Value
    ) -> tuple[list[Item], Value]:
        """The block's results, and the token after its effects: `order` itself if it has none."""
        importer = self._importer
        captured = {n: map_leaves(importer.values[n], self.capture) for n in self._op.captures}
        outer, importer.order = importer.order, order
        results = importer.run(block, arguments, captured)
        after, importer.order = importer.order, outer
        return results, after
