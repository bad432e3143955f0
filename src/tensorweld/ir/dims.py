"""Dynamic dimensions: polynomials in sizes that are known only when a program is called.

A `Dim` stands in a shape where an int would, and importers compute with it as with one. A
comparison that the symbols' ranges do not decide becomes a guard. Any use as a plain int, such as
`range(n)`, specializes the code on the exact size, so an importer that knows nothing of dynamic
dimensions is still right. They exist only during import: `frontends/dynamic` then pads each to a
static capacity.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np

MOST = 2**31 - 1
"""A larger size is never a symbol."""

_SERIALS = itertools.count()


class Environment(Protocol):
    """What is known of the symbols of one import. Its methods may install guards."""

    def resolve(self, dim: Dim) -> int:
        """With the symbols replaced that guards have shown to equal something else."""

    def is_nonnegative(self, size: int) -> bool: ...

    def is_zero(self, size: int) -> bool: ...

    def specialize(self, size: int) -> int: ...


class Symbol:
    """A size from `low` to `high`."""

    def __init__(self, environment: Environment, name: str, low: int, high: int) -> None:
        self.environment, self.name, self.low, self.high = environment, name, low, high
        self.is_backed = True
        """Whether the host knows it before the code runs. If not, the program computes it."""
        self.key: tuple[Any, ...] = (0, next(_SERIALS))

    def __repr__(self) -> str:
        return self.name


class Apply(NamedTuple):
    """What no polynomial can say: `//` by a positive number, or `min`."""

    function: str
    left: int
    right: int

    @property
    def key(self) -> tuple[Any, ...]:
        return 1, self.function, _key(self.left), _key(self.right)

    def __repr__(self) -> str:
        pair = self.left, self.right
        return "(({})//({}))".format(*pair) if self.function == "//" else f"min{pair}"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Apply) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)


Atom: TypeAlias = Symbol | Apply
Monomial: TypeAlias = tuple[Atom, ...]
Terms: TypeAlias = dict[Monomial, int]


def _order(monomial: Monomial) -> tuple[Any, ...]:
    """Graded, so that it is kept by multiplication, as long division needs."""
    return len(monomial), *(atom.key for atom in monomial)


def _key(size: Any) -> tuple[Any, ...]:
    return size.key if type(size) is Dim else (((0,), size),)


def terms_of(size: Any) -> Terms:
    return size.terms if type(size) is Dim else {(): size} if size else {}


def from_terms(terms: Terms) -> int:
    terms = {monomial: factor for monomial, factor in terms.items() if factor}
    return _as_int(Dim(terms)) if any(terms) else terms.get((), 0)


def from_atom(atom: Atom) -> int:
    return from_terms({(atom,): 1})


def _as_int(size: Any) -> int:
    """To a type checker, as to an importer, a `Dim` is an int."""
    result: int = size
    return result


def resolved(size: Any) -> int:
    return size.environment.resolve(size) if type(size) is Dim else _as_int(size)


def is_dynamic(size: object) -> bool:
    return type(size) is Dim and not isinstance(size.environment.resolve(size), int)


def key_of(size: int) -> tuple[Any, ...]:
    """Equal for sizes that are the same polynomial."""
    return _key(resolved(size))


def same(first: Iterable[int], second: Iterable[int]) -> bool:
    """Whether two shapes are known to be equal. Unlike `==`, it installs no guard."""
    first, second = tuple(first), tuple(second)
    if Dim not in map(type, first + second):
        return first == second
    return list(map(key_of, first)) == list(map(key_of, second))


def symbols_in(size: Any) -> Iterator[Symbol]:
    for atom in itertools.chain.from_iterable(terms_of(size)):
        if isinstance(atom, Symbol):
            yield atom
        else:
            yield from itertools.chain(symbols_in(atom.left), symbols_in(atom.right))


def is_backed(size: int) -> bool:
    return all(symbol.is_backed for symbol in symbols_in(resolved(size)))


def dims_in(nest: Iterable[object]) -> list[Dim]:
    """Those in a shape, a type, or any other nest of tuples."""
    found = []
    for part in nest:
        if type(part) is Dim:
            found.append(part)
        elif isinstance(part, tuple):
            found += dims_in(part)
    return found


def evaluate(size: Any, value_of: Callable[[Symbol], Any], functions: Any = None) -> Any:
    """In any arithmetic. `functions` has its `//` and its `min`, if they are not Python's."""

    def atom(x: Atom) -> Any:
        if isinstance(x, Symbol):
            return value_of(x)
        operands = (evaluate(side, value_of, functions) for side in (x.left, x.right))
        return (functions or _FUNCTIONS)[x.function](*operands)

    total: Any = None
    for monomial, factor in terms_of(size).items():
        factors = [*map(atom, monomial), *[factor] * (factor != 1 or not monomial)]
        term = math.prod(factors[1:], start=factors[0])
        total = term if total is None else total + term
    return 0 if total is None else total


def minimum(left: Any, right: Any) -> int:
    """As `min`, but symbolic where no guard can say which is less, as on a loop's ragged trip."""
    try:
        return _as_int(min(left, right))
    except Undecidable:
        return from_atom(Apply("min", *sorted((resolved(left), resolved(right)), key=_key)))


def maximum(left: Any, right: Any) -> int:
    return -minimum(-left, -right)


def are_equal(left: int, right: int) -> bool:
    """As `==`, but it never presumes a difference: it breaks the graph, or raises `Undecidable`."""
    return left == right or (not is_backed(left - right) and left >= right and left <= right)


def steps_in(start: int, stop: int, step: int) -> int:
    """`len(range(start, stop, step))`."""
    return maximum((stop - start + step - (1 if step > 0 else -1)) // step, 0)


_FUNCTIONS: dict[str, Callable[[Any, Any], Any]] = {"//": operator.floordiv, "min": minimum}


class Undecidable(Exception):
    """A size that must be known differs within one call, as from trip to trip of a loop."""

    def __init__(self, symbols: Iterable[object]) -> None:
        self.symbols = frozenset(symbols)


def _sum(left: int, right: int, sign: int = 1) -> int:
    terms = dict(terms_of(left))
    for monomial, factor in terms_of(right).items():
        terms[monomial] = terms.get(monomial, 0) + sign * factor
    return from_terms(terms)


def _product(left: int, right: int) -> int:
    terms: Terms = {}
    for (a, m), (b, n) in itertools.product(terms_of(left).items(), terms_of(right).items()):
        monomial = tuple(sorted(a + b, key=lambda atom: atom.key))
        terms[monomial] = terms.get(monomial, 0) + m * n
    return from_terms(terms)


def _exact_quotient(dividend: int, divisor: int) -> int | None:
    (lead, scale), quotient = max(terms_of(divisor).items(), key=lambda t: _order(t[0])), 0
    while terms := terms_of(dividend):
        monomial, factor = max(terms.items(), key=lambda term: _order(term[0]))
        rest = list(monomial)
        for atom in lead:
            if atom not in rest:
                return None
            rest.remove(atom)
        if factor % scale:
            return None
        part = from_terms({tuple(rest): factor // scale})
        quotient, dividend = _sum(quotient, part), _sum(dividend, _product(part, divisor), -1)
    return quotient


def _floor_quotient(dividend: int, divisor: int) -> int:
    if not divisor > 0:
        return _floor_quotient(-dividend, -divisor) if divisor else 1 // 0
    dividend, divisor = resolved(dividend), resolved(divisor)
    if is_dynamic(divisor):
        exact = _exact_quotient(dividend, divisor)
        return from_atom(Apply("//", dividend, divisor)) if exact is None else exact
    terms = terms_of(dividend)
    whole = from_terms({m: n // divisor for m, n in terms.items() if not m or n % divisor == 0})
    rest = terms_of(_sum(dividend, _product(whole, divisor), -1))
    offset = rest.get((), 0)
    varying = {monomial: factor for monomial, factor in rest.items() if monomial}
    if not varying:
        return whole
    common = math.gcd(divisor, *varying.values())
    varying = {monomial: factor // common for monomial, factor in varying.items()}
    offset, divisor = offset // common, divisor // common
    match list(varying.items()):
        case [((Apply("//", inner, int(first)),), 1)]:  # One form for a stack of strided layers.
            return _sum(whole, _floor_quotient(inner + offset * first, first * divisor))
    return _sum(whole, from_atom(Apply("//", from_terms(varying | {(): offset}), divisor)))


def _binary(symbolic: Callable[[int, int], Any], plain: Callable[[Any, Any], Any]) -> Any:
    """An operator and its reflection. Beside a number that is no int, a `Dim` is specialized."""

    def apply(left: Any, right: Any) -> Any:
        other = right if type(left) is Dim else left
        if type(other) not in (Dim, int):
            if not hasattr(other, "__float__"):
                return NotImplemented
            if np.ndim(other) or not hasattr(other, "__index__"):
                return plain(*(int(x) if type(x) is Dim else x for x in (left, right)))
        left, right = (resolved(x) if type(x) is Dim else int(x) for x in (left, right))
        return (symbolic if Dim in (type(left), type(right)) else plain)(left, right)

    return apply, lambda right, left: apply(left, right)


def _at_least(left: int, right: int) -> bool:
    gap: Any = _sum(left, right, -1)
    return bool(gap >= 0 if isinstance(gap, int) else gap.environment.is_nonnegative(gap))


def _equal(left: int, right: int) -> bool:
    if _key(left) == _key(right):
        return True
    gap: Any = _sum(left, right, -1)
    return bool(gap == 0 if isinstance(gap, int) else gap.environment.is_zero(gap))


def _exactly(plain: Callable[[Any, Any], Any]) -> Any:
    return _binary(lambda left, right: plain(int(left), int(right)), plain)


class Dim:
    """Its hash is that of its spelling, so sets and dicts may hold two that a guard finds equal."""

    __slots__ = ("_hash", "environment", "key", "terms")
    __array_ufunc__ = None

    def __init__(self, terms: Terms) -> None:
        self.terms = dict(sorted(terms.items(), key=lambda term: _order(term[0]), reverse=True))
        self.key = tuple((_order(monomial), factor) for monomial, factor in self.terms.items())
        self._hash = hash(self.key)
        self.environment: Environment = next(symbols_in(self)).environment

    def __repr__(self) -> str:
        def spelled(monomial: Monomial, factor: int) -> str:
            factors = [*[abs(factor)] * (abs(factor) != 1 or not monomial), *monomial]
            return "+-"[factor < 0] + "*".join(map(str, factors))

        terms = terms_of(resolved(self))
        return "".join(itertools.starmap(spelled, terms.items())).removeprefix("+") or "0"

    def __hash__(self) -> int:
        return self._hash

    def __index__(self) -> int:
        return self.environment.specialize(_as_int(self))

    def __float__(self) -> float:
        return float(self.__index__())

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __neg__(self) -> int:
        return _product(resolved(self), -1)

    def __abs__(self) -> int:
        return _as_int(self if self >= 0 else -self)

    def __getattr__(self, name: str) -> Any:
        """Such as `bit_length`."""
        if name.startswith("_") or not hasattr(int, name):
            raise AttributeError(name)
        return getattr(self.__index__(), name)

    __add__, __radd__ = _binary(_sum, operator.add)
    __sub__, __rsub__ = _binary(lambda left, right: _sum(left, right, -1), operator.sub)
    __mul__, __rmul__ = _binary(_product, operator.mul)
    __floordiv__, __rfloordiv__ = _binary(_floor_quotient, operator.floordiv)
    __mod__, __rmod__ = _binary(lambda left, right: left - left // right * right, operator.mod)
    __divmod__, __rdivmod__ = _binary(lambda left, right: (left // right, left % right), divmod)
    __ge__, __le__ = _binary(_at_least, operator.ge)
    __gt__, __lt__ = _binary(lambda left, right: _at_least(left, right + 1), operator.gt)
    __eq__, _ = _binary(_equal, operator.eq)
    __truediv__, __rtruediv__ = _exactly(operator.truediv)
    __pow__, __rpow__ = _exactly(operator.pow)
    __lshift__, __rlshift__ = _exactly(operator.lshift)
    __rshift__, __rrshift__ = _exactly(operator.rshift)
    __and__, __rand__ = _exactly(operator.and_)
