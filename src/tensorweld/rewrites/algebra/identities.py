"""Rules written as tables of identities, such as `ring(lambda x, y: (x + y) - y, lambda x, y: x)`.

The left side is run once on placeholders, and the graph that it builds is the pattern. Commutative
ops match in either order, and a variable whose name starts with `c` matches only a constant. Each
identity says on which kinds of number it is exact; on the others it needs a proof or fast numerics.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from tensorweld.dataclass import dataclass
from tensorweld.ir import ops
from tensorweld.ir.node import Node, Parameter, Value
from tensorweld.ir.numerics import Numerics
from tensorweld.ir.ops.elementwise import BITS, FLOATS, INEXACT, INTEGERS
from tensorweld.ir.types import F32, I32, DType, Kind, scalar_type
from tensorweld.ir.walk import transform
from tensorweld.rewrites.context import Context
from tensorweld.rewrites.costs import cost_delta
from tensorweld.rewrites.folding import LARGEST_NEW_CONSTANT, try_fold
from tensorweld.rewrites.rule import Rule, rule

T = TypeVar("T")
Kinds = frozenset[Kind]
Predicate = Callable[..., object]
Bindings = dict[Node, Value]
Sketch = tuple[type[Value], Any]
_SKETCHES = 1024

NONE: Kinds = frozenset()
COMPLEX: Kinds = frozenset({Kind.COMPLEX})
SIGNED: Kinds = frozenset({Kind.SIGNED})
REALS: Kinds = INTEGERS | FLOATS


@dataclass(frozen=True, eq=False)
class Identity:
    """All four functions take the same variables."""

    before: Callable[..., Value]
    after: Callable[..., Value | float]
    exact_on: Kinds
    fast_on: Kinds = NONE
    when: Predicate | None = None
    """A condition without which it does not hold at all."""
    proof: Predicate | None = None
    """A condition under which it is exact on floats too."""

    @property
    def variables(self) -> tuple[str, ...]:
        code = self.before.__code__
        return code.co_varnames[: code.co_argcount]

    def covers(self, dtype: DType) -> bool:
        # Floats of 8 bits or fewer variously lack infinities, a signed zero, or zero itself.
        is_odd_float = dtype.is_float and dtype.bits <= 8
        return dtype.kind in self.exact_on | self.fast_on and not is_odd_float

    def apply(self, op: Value, numerics: Numerics) -> Value | None:
        pattern, placeholders = _pattern(self, op.dtype)
        for bound in _matches(pattern, op, {}):
            values = [bound[placeholder] for placeholder in placeholders]
            if self._holds(op.dtype, values, numerics):
                new = self.after(*values)
                if not isinstance(new, Value):
                    return ops.splat(new, op.type)
                return transform([new], try_fold, {value: value for value in values})[0]
        return None

    def _holds(self, dtype: DType, values: Sequence[Value], numerics: Numerics) -> bool:
        if self.when and not self.when(*values):
            return False
        if dtype.kind in self.exact_on or numerics is Numerics.FAST:
            return True
        return bool(dtype.is_float and self.proof and self.proof(*values))


def _tag(exact_on: Kinds, fast_on: Kinds = NONE) -> Callable[..., Identity]:
    return functools.partial(Identity, exact_on=exact_on, fast_on=fast_on)


always = _tag(INTEGERS | INEXACT)
real = _tag(REALS, COMPLEX)
"""Exact but on complex numbers, where an infinite part meets the other part's zero."""
ring = _tag(INTEGERS, INEXACT)
"""Exact on integers, which wrap. Floats round, and have NaN, infinities and two zeros."""
floating = _tag(FLOATS, COMPLEX)
inexact = _tag(NONE, FLOATS)
integer = _tag(INTEGERS)
bitwise = _tag(BITS)


@functools.cache
def _pattern(identity: Identity, dtype: DType) -> tuple[Value, tuple[Parameter, ...]]:
    placeholders = tuple(Parameter(name, 0, scalar_type(dtype)) for name in identity.variables)
    return identity.before(*placeholders), placeholders


def _fits(pattern: Value, kind: type[Value]) -> bool:
    """Whether a node of this class can match the pattern."""
    if isinstance(pattern, Parameter):
        return kind in (ops.Splat, ops.Constant) or not str(pattern.scope).startswith("c")
    return kind is type(pattern)


def _sketch(x: Any) -> Sketch:
    """Its class, and its bits or its operands' classes."""
    return type(x), x.bits if type(x) is ops.Splat else tuple(map(type, x.inputs))


def _may_match(pattern: Value, sketch: Sketch) -> bool:
    kind, below = sketch
    if not _fits(pattern, kind) or isinstance(pattern, Parameter):
        return _fits(pattern, kind)
    if isinstance(pattern, ops.Splat):
        return bool(below == pattern.bits)
    return any(all(map(_fits, pattern.inputs, order)) for order in _orders(pattern, below))


def _orders(op: Value, inputs: tuple[T, ...]) -> list[tuple[T, ...]]:
    swaps = isinstance(op, ops.Elementwise) and op.commutative
    return [inputs, inputs[::-1]] if swaps else [inputs]


def _matches(pattern: Value, value: Value, bound: Bindings) -> Iterator[Bindings]:
    """Each way to extend the bindings so that the pattern is the value."""
    if value.dtype is not pattern.dtype or not _fits(pattern, type(value)):
        return
    if isinstance(pattern, Parameter):
        is_weight = isinstance(value, ops.Constant) and value.size > LARGEST_NEW_CONSTANT
        is_usable = not is_weight or _fits(pattern, Value)
        if is_usable and bound.get(pattern, value) is value:
            yield bound | {pattern: value}
    elif isinstance(pattern, ops.Splat):
        if isinstance(value, ops.Splat) and value.bits == pattern.bits:
            yield bound
    else:
        for inputs in _orders(pattern, value.inputs):
            matches = [bound]
            for part, x in zip(pattern.inputs, inputs):
                matches = [longer for partial in matches for longer in _matches(part, x, partial)]
            yield from matches


TABLES: dict[str, tuple[Identity, ...]] = {}


def table(
    name: str, summary: str, *identities: Identity, aliases: Sequence[str] = (), benefit: int = 8
) -> Rule:
    """Register a rule that applies the first of these identities that holds and adds no work."""

    @functools.cache
    def candidates(kind: type[Value], dtype: DType, *inputs: type[Value]) -> list[Identity]:
        patterns = {each: _pattern(each, dtype)[0] for each in identities if each.covers(dtype)}
        return [
            identity
            for identity, pattern in patterns.items()
            if type(pattern) is kind
            and any(all(map(_fits, pattern.inputs, order)) for order in _orders(pattern, inputs))
        ]

    @functools.lru_cache(_SKETCHES)
    def closer(kind: type[Value], dtype: DType, *inputs: Sketch) -> list[Identity]:
        near = candidates(kind, dtype, *(x[0] for x in inputs))
        patterns = ((identity, _pattern(identity, dtype)[0]) for identity in near)
        return [
            identity
            for identity, pattern in patterns
            if any(all(map(_may_match, pattern.inputs, xs)) for xs in _orders(pattern, inputs))
        ]

    def apply(op: Value, context: Context) -> Value | None:
        if not candidates(type(op), op.dtype, *map(type, op.operands)):
            return None
        for identity in closer(type(op), op.dtype, *map(_sketch, op.operands)):
            new = identity.apply(op, context.numerics)
            if new and cost_delta(op, new, context).work <= 0:
                return new
        return None

    apply.__doc__ = summary
    TABLES[name] = identities
    samples = (_pattern(each, F32 if each.covers(F32) else I32) for each in identities)
    roots = dict.fromkeys(type(pattern) for pattern, _ in samples)
    is_ever_exact = any(each.exact_on or each.proof for each in identities)
    needs = Numerics.STRICT if is_ever_exact else Numerics.FAST
    return rule(*roots, name=name, aliases=aliases, benefit=benefit, needs=needs)(apply)
