"""Imports a function by abstract interpretation: it runs on graph values instead of numbers.

Every node infers its type from its operands, so this one walk also gives each `?` its size: an int,
or a `Dim` if it differs from call to call.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import field
from typing import TYPE_CHECKING, Any, NamedTuple

from tensorweld.dataclass import dataclass
from tensorweld.errors import ShapeError
from tensorweld.frontends.declared import admits, describe
from tensorweld.frontends.stablehlo.items import Item, map_leaves
from tensorweld.frontends.stablehlo.syntax import Function, HloBlock, Operation
from tensorweld.ir import ops
from tensorweld.ir.dims import Undecidable
from tensorweld.ir.location import Location, current_location, located
from tensorweld.ir.node import MultiOp, Parameter, Value
from tensorweld.ir.types import ORDER, Shape, TensorType
from tensorweld.ir.walk import substitute

if TYPE_CHECKING:
    from tensorweld.frontends.dynamic.context import ImportContext

Handler = Callable[..., Any]
"""Takes the importer, the op and its operands. Returns a value, a `MultiOp` or a tuple of items."""


class NeedsContext(Exception):
    """The program computes shapes. Most do not, and need not load what that takes."""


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
    given_context: ImportContext | None
    portable: bool = False
    """Whether the graph goes to other devices, so that it must not assume that there is one."""
    has_dynamic_shapes: bool = False
    order: Value = field(default_factory=lambda: Parameter(object(), 0, ORDER))
    """The token of the latest effect."""
    has_platform_index: bool = False
    """Then a branch that is never taken is not read: it may hold another platform's calls."""
    values: dict[int, Item] = field(default_factory=dict)
    """What is in scope at the op being translated."""
    draws: int = 0
    """How many `rng` ops have been met."""
    captured: dict[Value, Value] = field(default_factory=dict)
    """The outer value that each capture of a loop or a branch stands for."""

    @property
    def context(self) -> ImportContext:
        if self.given_context is None:
            raise NeedsContext
        return self.given_context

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
            try:
                made = self.translate(self, op, *[values[number] for number in op.operands])
            except Undecidable:
                raise op.unsupported("needs a size that varies within a loop or a branch") from None
            if isinstance(made, Call):
                arguments = dict(zip(made.block.params, made.arguments, strict=True))
                return _Frame(
                    iter(made.block.ops), arguments, made.block, op, current_location.get()
                )
            results = as_results(made)
            for number, declared, result in zip(op.results, op.types, results, strict=True):
                values[number] = result
                if not (isinstance(declared, TensorType) and isinstance(result, Value)):
                    continue
                if declared.bounded or result.type != declared:
                    _check_declared(op, declared, result.type)
        return None

    def body_of(self, op: Operation, name: str) -> HloBlock:
        function = self.functions.get(name)
        if function is None or function.body is None:
            raise op.unsupported(f"calls @{name}, whose body is missing or is not one block")
        return function.body

    def is_known(self, value: Value) -> bool:
        """Whether it is small, and follows from constants and sizes alone."""
        return self.context.is_foldable(value)

    def integers(self, op: Operation, value: Value, role: str) -> Shape:
        """An operand that gives a shape. If data decides it, the code has a guard on it."""
        context = self.context
        if self.is_known(value):
            return tuple(context.sizes(value))
        if self.portable:
            raise op.unsupported(f"is supported only where its {role} does not depend on data")
        while not self.captured.keys().isdisjoint(context.varying(value)):
            (value,) = substitute([value], self.captured)
        try:
            return tuple(context.sizes(value))
        except Undecidable:
            problem = "does not depend on a loop's carries or on an effect"
            raise op.unsupported(f"is supported only where its {role} {problem}") from None

    def depends_on_sizes(self, constant: Value) -> bool:
        return bool(self.given_context and self.given_context.sources(constant))

    def constant_for(self, value: Value) -> Value | None:
        """The value in a form that a region can hold, so that it need not be captured."""
        if isinstance(value, ops.Splat | ops.Constant | ops.Iota):
            return value
        if not (self.has_dynamic_shapes and self.is_known(value)):
            return None
        found = self.context.constant(value)
        return value if found is None else ops.constant(found)


class Call(NamedTuple):
    """Returned by a handler to inline this block in place of the op."""

    block: HloBlock
    arguments: Sequence[Item]


def as_results(made: Any) -> Sequence[Item]:
    if isinstance(made, Value):
        return (made,)
    results: Sequence[Item] = made.results if isinstance(made, MultiOp) else made
    return results


def _check_declared(op: Operation, declared: TensorType, actual: TensorType) -> None:
    try:
        fits = actual.is_token or admits(declared, actual)
    except Undecidable:
        fits = False
    if not fits:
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
        """A body of scalars has no `scope`. It is never padded, so it can hold no size."""
        importer = self._importer
        held = importer.constant_for(value)
        if held is not None and (self._scope or not importer.depends_on_sizes(held)):
            return held
        if value not in self.captures:
            self.captures[value] = self.declare(value.type)
            if self._scope:
                importer.captured[self.captures[value]] = value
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
