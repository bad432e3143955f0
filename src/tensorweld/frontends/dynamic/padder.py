"""Turns a graph with dynamic dimensions into a static one, as XLA's dynamic padder does.

Each dynamic axis is as long as its capacity, and what lies past its count is unspecified. An op
that could carry that into a result first masks it with a `Prefix`. One whose fill is `Undefined`
changes no value that matters, and tells the back end where work may stop.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from tensorweld.frontends.dynamic.environment import ShapeEnvironment
from tensorweld.ir import dims, ops
from tensorweld.ir.dims import Symbol, is_dynamic
from tensorweld.ir.location import located
from tensorweld.ir.node import Forward, Node, Operand, Parameter, Result, Value
from tensorweld.ir.region import Region
from tensorweld.ir.types import I64, Shape, TensorType, scalar_type
from tensorweld.ir.walk import rebuild, topological

Rule = Callable[[Any, "Padder"], Node | Sequence[Value] | None]
"""Gives the op on padded operands, or None if it needs their exact sizes."""
RULES: dict[type[Node], Rule] = {}
_R = TypeVar("_R", bound=Rule)


def pads(*kinds: type[Node]) -> Callable[[_R], _R]:
    """Registers the rule for these ops and their subclasses."""

    def register(rule: _R) -> _R:
        RULES.update(dict.fromkeys(kinds, rule))
        return rule

    return register


def resize(x: Value, shape: Sequence[int]) -> Value:
    """With more or less padding."""
    kept = ops.slice_box(x, [0] * x.rank, map(min, x.shape, shape))
    added = [new - old for new, old in zip(shape, kept.shape)]
    return ops.pad(kept, [0] * x.rank, added) if any(added) else kept


class Padder:
    """For one region. `outer` gives the value of a symbol that the region does not bind."""

    def __init__(self, environment: ShapeEnvironment, outer: Callable[[Symbol], Value]) -> None:
        self.environment, self._outer = environment, outer
        self.is_main = True
        self.padded: dict[Node, Any] = {}
        self.bindings: dict[Symbol, Value] = {}

    def capacities(self, shape: Iterable[int]) -> Shape:
        return tuple(map(self.environment.capacity, shape))

    def static_type(self, type_: TensorType) -> TensorType:
        return type_._replace(shape=self.capacities(type_.shape))

    def __call__(self, value: Value, shape: Iterable[int] | None = None) -> Value:
        """The value at its capacity, or at that of a shape that guards have found equal."""
        for node in topological([value], self.padded):
            with located(node.location):
                self.padded[node] = self._pad(node)
        return resize(self.padded[value], self.capacities(value.shape if shape is None else shape))

    def masked(
        self, value: Value, axes: Iterable[int], fill: Operand | None, shape: Shape | None = None
    ) -> Value:
        """With `fill` past the count of each of these axes. For None, any value may be there."""
        x, shape = self(value, shape), shape or value.shape
        if not isinstance(fill, Value):
            fill = (
                ops.Undefined(scalar_type(x.dtype)) if fill is None else ops.scalar(fill, x.dtype)
            )
        for axis in axes:
            if is_dynamic(shape[axis]) and not _has_mask(x, axis, self.count(shape[axis]), fill):
                x = ops.Prefix(x, axis, self.count(shape[axis]), fill)
        return x

    def share(self, value: Value, masked: Value) -> None:
        """Later uses of a computed value take its masked form, so that only that is stored."""
        if isinstance(x := self.padded[value], ops.Elementwise | Result) and x.type == masked.type:
            self.padded[value] = masked

    def bounded(self, value: Value, shape: Shape | None = None) -> Value:
        """For a use whose reads the back end cannot follow."""
        return self.masked(value, range(value.rank), None, shape)

    def to_update(self, value: Value, shape: Shape) -> Value:
        """A padded argument is never donated. A mask copies it up to its counts, and not whole."""
        is_argument = self.is_main and isinstance(self(value, shape), Parameter)
        return self.masked(value, range(value.rank) if is_argument else (), 0, shape)

    def count(self, size: int, shape: Shape = ()) -> Value:
        """A size as an i64, repeated in this shape."""
        found = dims.evaluate(dims.resolved(size), self.symbol, _FUNCTIONS)
        return ops.broadcast(_as_value(found), shape)

    def symbol(self, symbol: Symbol) -> Value:
        """It is clamped, which tells range analysis what the guards know."""
        bound = self.bindings.get(symbol)
        value = ops.convert(self._outer(symbol) if bound is None else self(bound), I64)
        high = self.environment.capacity(dims.from_atom(symbol))
        return ops.Clamp(ops.scalar(min(symbol.low, high), I64), value, ops.scalar(high, I64))

    def regions(
        self, operands: Sequence[Value], regions: Sequence[Region]
    ) -> tuple[tuple[Value, ...], list[Region]]:
        """The padded operands and regions of an op. Outer symbols become further captures."""
        scope, captured = object(), dict[Symbol, Parameter]()
        params = [Parameter(scope, at, self.static_type(x.type)) for at, x in enumerate(operands)]

        def capture(symbol: Symbol) -> Value:
            if symbol not in captured:
                captured[symbol] = Parameter(scope, len(params) + len(captured), scalar_type(I64))
            return captured[symbol]

        bodies = []
        for region in regions:
            inner = Padder(self.environment, capture)
            inner.is_main = False
            inner.padded.update(zip(region.params, params))
            binds = (node for node in region.nodes if isinstance(node, ops.BindSymbol))
            inner.bindings.update((node.symbol, node.count) for node in binds)
            bodies.append(tuple(map(inner.bounded, region.results)))
        given = *map(self.bounded, operands), *map(self.symbol, captured)
        return given, [Region((*params, *captured.values()), body) for body in bodies]

    def _pad(self, node: Node) -> Node:
        if isinstance(node, Result):
            return rebuild(node, [self.padded[node.op]])
        if not (sizes := node.dynamic_dims) and not isinstance(node, ops.BindSymbol):
            return rebuild(node, [*map(self, node.inputs)])
        rule = next((RULES[kind] for kind in type(node).__mro__ if kind in RULES), None)
        if (found := rule and rule(node, self)) is None:
            for size in sizes:
                self.environment.specialize(size, f"{type(node).__name__} needs the exact size")
            found = self._exactly(node)
        return found if isinstance(found, Node) else Forward(tuple(found))

    def _exactly(self, node: Node) -> Node:
        def exact(field: Any) -> Any:
            if isinstance(field, Value):
                return self(field)
            if isinstance(field, Region):
                return self.regions(field.params, [field])[1][0]
            if not isinstance(field, tuple):
                return dims.resolved(field)
            return getattr(field, "_make", tuple)(map(exact, field))

        return type(node)(*map(exact, node.fields))


def _has_mask(x: Value, axis: int, count: Value, fill: Value) -> bool:
    while isinstance(x, ops.Prefix) and x.fill is fill:
        if x.axis == axis and x.count is count:
            return True
        x = x.x
    return False


def _as_value(size: Value | int) -> Value:
    return size if isinstance(size, Value) else ops.scalar(size, I64)


def _floor_quotient(dividend: Value | int, divisor: Value | int) -> Value:
    dividend, divisor = _as_value(dividend), _as_value(divisor)
    return ops.where(dividend < 0, dividend - divisor + 1, dividend) / divisor


_FUNCTIONS = {"//": _floor_quotient, "min": lambda *xs: ops.Min(*map(_as_value, xs))}
