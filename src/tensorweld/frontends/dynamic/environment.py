"""The symbols of one import: their ranges, the guards on them, and their capacities."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from tensorweld.frontends.dynamic.ranges import Range, range_of
from tensorweld.frontends.terms import Term, term
from tensorweld.ir import dims
from tensorweld.ir.dims import Apply, Atom, Dim, Symbol, Undecidable, is_dynamic, key_of, terms_of
from tensorweld.ir.location import current_location


class Bucket(NamedTuple):
    """Sizes that share their code. From the first, capacities grow by a ratio, in so many steps."""

    first: int
    ratio: int
    parts: int = 1


class ShapeEnvironment:
    """A symbol is *backed* if the host can read it before the code runs, and so guard on it.

    Any other is computed by the program, and has a `bound`. One outside all loops and branches
    becomes backed, by a graph break, when a guard needs it.
    """

    def __init__(self, test: Callable[[Term], Any], is_exact: bool) -> None:
        """`test` installs a guard and gives its outcome. If it `is_exact`, no size is a symbol."""
        self._test = test
        self.is_exact = is_exact
        self.may_guess, self.has_guessed = True, False
        """That an unbacked size is neither 0 nor 1."""
        self.readers: dict[Symbol, Term] = {}
        self.bounds: dict[Symbol, int] = {}
        self._breaks: dict[Symbol, Callable[[], Term]] = {}
        self._replacements: dict[Symbol, int] = {}
        self._resolved: dict[Any, int] = {}
        self._decided: dict[Any, bool] = {}
        self._buckets: dict[Symbol, int] = {}
        self._limits: dict[Any, int] = {}
        self._totals: dict[Any, int] = {}
        self._capacities: dict[Any, int] = {}
        self.notes: list[str] = []
        """Why sizes were specialized."""

    def close(self) -> None:
        """No graph break can follow, so the nodes that they would compute are dropped."""
        self._breaks.clear()

    # Symbols

    @property
    def has_symbols(self) -> bool:
        return bool(self.readers or self.bounds)

    def backed(self, name: str, read: Term) -> int:
        """Sizes of 0 and 1 get their own code: they broadcast, and need other schedules."""
        if (
            exact := self._test(read if self.is_exact else term("unless general", read))
        ) is not None:
            return int(exact)
        self.readers[symbol := Symbol(self, name, 2, dims.MOST)] = read
        return dims.from_atom(symbol)

    def unbacked(
        self, name: str, low: int, bound: int, break_graph: Callable[[], Term] | None = None
    ) -> Symbol:
        symbol = Symbol(
            self, name, low, max(min(range_of(dims.resolved(bound))[1], dims.MOST), low)
        )
        self.bounds[symbol] = bound
        symbol.is_backed = False
        if break_graph:
            self._breaks[symbol] = break_graph
        return symbol

    def reader(self, size: int) -> Term:
        """Gives the size in a call, from that call's arrays."""

        def atom(x: Atom) -> Term:
            if isinstance(x, Symbol):
                return self.readers[x]
            sides = (self.reader(n) if isinstance(n, Dim) else n for n in (x.left, x.right))
            return term(x.function, *sides)

        summands = (
            _chain("*", [*map(atom, monomial), *[factor] * (factor != 1 or not monomial)])
            for monomial, factor in terms_of(size).items()
        )
        total = _chain("+", list(summands) or [0])
        return total if callable(total) else term("+", total, 0)

    def _back(self, size: int) -> int:
        """The size in backed symbols alone."""
        if local := [x for x in dims.symbols_in(size) if not x.is_backed and x not in self._breaks]:
            raise Undecidable(local)
        for symbol in dict.fromkeys(dims.symbols_in(size)):
            if symbol in self._breaks and symbol not in self._replacements:
                self._replace(symbol, self.backed(symbol.name, self._breaks[symbol]()))
        return dims.resolved(size)

    def _replace(self, symbol: Symbol, size: int) -> None:
        self._replacements[symbol] = size
        self._resolved.clear()
        self._capacities.clear()
        if is_dynamic(size):
            self._confine(size, symbol.low, symbol.high)

    @property
    def version(self) -> int:
        return len(self._replacements)

    def resolve(self, dim: Dim) -> int:
        if dim.key not in self._resolved:
            found: Any = dim
            if not self._replacements.keys().isdisjoint(dims.symbols_in(dim)):
                found = dims.evaluate(dim, self._replaced)
            self._resolved[dim.key] = found
        return self._resolved[dim.key]

    def _replaced(self, symbol: Symbol) -> int:
        return dims.resolved(self._replacements.get(symbol, dims.from_atom(symbol)))

    # Guards

    def is_nonnegative(self, size: int) -> bool:
        if (key := key_of(size)) not in self._decided:
            self._decided[key] = holds = self._decide(size)
            self._decided[key_of(-1 - size)] = not holds
        return self._decided[key]

    def _decide(self, size: int) -> bool:
        low, high = range_of(size)
        if low >= 0 or high < 0:
            return low >= 0
        if not dims.is_backed(size):
            if self._holds_at_extremes(size):
                return True
            if self._holds_at_extremes(-1 - size):
                return False
            return self._back(size) >= 0
        read = self.reader(size)
        holds: bool = self._test(term("at least", read, 0))
        self._narrow(size if holds else -1 - size)
        return holds

    def _holds_at_extremes(self, size: int) -> bool:
        """Whether it is nonnegative wherever its unbacked symbols lie within their bounds."""
        unbacked = {x for x in dims.symbols_in(size) if x in self.bounds}
        if not unbacked or range_of(size)[0] >= 0:
            return size >= 0
        return any(map(self._holds_at_extremes, self._weakened(size, unbacked)))

    def _weakened(self, size: int, unbacked: set[Symbol]) -> Iterator[int]:
        """Sizes that are nonnegative only if this one is, each with an unbacked atom fewer."""
        atoms = (x for monomial in terms_of(size) for x in monomial)
        varying = (x for x in atoms if not unbacked.isdisjoint(dims.symbols_in(dims.from_atom(x))))
        atom = max(varying, key=lambda x: x.key)
        terms = terms_of(size).items()
        rest = dims.from_terms({m: n for m, n in terms if atom not in m})
        others = {tuple(x for x in m if x != atom): n for m, n in terms if atom in m}
        factor = dims.from_terms(others)
        low, high = range_of(factor)
        is_linear = all(m.count(atom) <= 1 for m, _ in terms)
        if not is_linear or low < 0 < high or (isinstance(atom, Apply) and low != high):
            return
        if isinstance(atom, Symbol):
            if atom not in dims.symbols_in(rest + factor):
                yield rest + factor * (atom.low if high > 0 else self.bounds[atom])
        elif atom.function == "//" and not is_dynamic(atom.right):
            yield rest * atom.right + factor * (atom.left - (atom.right - 1) * (factor > 0))
        elif atom.function == "min":
            # A constant is on the left. The other side is likelier to cancel, with no guard.
            choices = [rest + factor * side for side in (atom.right, atom.left)]
            if factor < 0:
                yield from choices
            elif self._holds_at_extremes(choices[0]):
                yield choices[1]

    def _confine(self, size: int, low: int, high: int) -> None:
        self._narrow(size - low)
        self._narrow(high - size)

    def _narrow(self, nonnegative: int) -> None:
        self._capacities.clear()
        terms = dict(terms_of(nonnegative))
        offset = terms.pop((), 0)
        match list(terms.items()):
            case [((Symbol() as symbol,), factor)] if factor > 0:
                symbol.low = max(symbol.low, -(offset // factor))
            case [((Symbol() as symbol,), factor)]:
                symbol.high = min(symbol.high, offset // -factor)
            case [((Apply("//", left, int(right)),), factor)]:
                least, most = -(offset // factor) * right, (offset // -factor + 1) * right - 1
                self._narrow(left - least if factor > 0 else most - left)
            case [_, *_]:
                key = key_of(offset - nonnegative)
                self._limits[key] = min(self._limits.get(key, offset), offset)

    def is_zero(self, size: int) -> bool:
        """Sizes that may differ count as different if no guard can test them, and so does an
        unbacked one beside 0 or 1, which is not worth a graph break.

        That is safe: it takes an importer off a shortcut, or makes it refuse the shapes, and the
        import is then repeated on exact sizes. `dims.are_equal` is for where it would not be.
        """
        low, high = range_of(size)
        if low > 0 or high < 0 or low == high:
            return low == high == 0
        if self.may_guess and not dims.is_backed(size) and _is_shortcut(size):
            self.has_guessed = True
            return False
        try:
            size = self._back(size)
        except Undecidable:
            return False
        if not is_dynamic(size):
            return size == 0
        if (key := ("==", key_of(size))) not in self._decided:
            read = self.reader(size)
            self._decided[key] = self._test(term("equal", read, 0))
            self._decided["==", key_of(-size)] = self._decided[key]
            if self._decided[key] and (solution := _solved(size)):
                if not is_dynamic(solution[1]):
                    self._note(solution[0], "it must equal a fixed size")
                self._replace(*solution)
            elif not self._decided[key] and 0 in (low, high):
                self._narrow(size - 1 if low == 0 else -1 - size)
        return self._decided[key]

    def specialize(self, size: int, reason: str = "the op needs the exact size") -> int:
        size = dims.resolved(size)
        for symbol in dict.fromkeys(dims.symbols_in(size := self._back(size))):
            self._note(symbol, reason)
            self._replace(symbol, self._test(self.readers[symbol]))
        return dims.resolved(size)

    def _note(self, symbol: Symbol, reason: str) -> None:
        self.notes.append(f"{symbol} is specialized by {current_location.get()}: {reason}")

    # Capacities

    def lacks_capacity(self, symbol: Symbol) -> bool:
        return symbol in self.readers and symbol not in self._buckets

    def choose_bucket(self, size: int, bucket: Bucket) -> None:
        """Guards on the bucket of a backed symbol, or of a sum of them, which then all share it."""
        read = self.reader(size)
        low, high = self._test(term("bucket", read, *bucket))
        self._confine(size, low, high)
        if is_sum := len(terms_of(size)) > 1:
            self._totals[key_of(size)] = min(high, self._totals.get(key_of(size), high))
        for symbol in dims.symbols_in(size):
            most = self._buckets.get(symbol, high) if is_sum else symbol.high
            self._buckets[symbol] = min(high, most)

    def capacity(self, size: int) -> int:
        """The greatest value in any call that passes the guards. Its symbols must have buckets."""
        if not is_dynamic(size := dims.resolved(size)):
            return size
        if (key := key_of(size)) not in self._capacities:
            offset = terms_of(size).get((), 0)
            most = range_of(size, self._padded_range)[1]
            limit = self._limits.get(key_of(size - offset), most - offset) + offset
            self._capacities[key] = max(min(most, limit, self._totals.get(key, most)), 1)
        return self._capacities[key]

    def _padded_range(self, symbol: Symbol) -> Range:
        if symbol in self.bounds:
            return symbol.low, max(min(self.capacity(self.bounds[symbol]), symbol.high), symbol.low)
        return symbol.low, self._buckets[symbol]

    def backed_symbols_in(self, size: int) -> Iterator[Symbol]:
        """With those that bound its others."""
        for symbol in dims.symbols_in(dims.resolved(size)):
            yield from (
                self.backed_symbols_in(self.bounds[symbol]) if symbol in self.bounds else [symbol]
            )


def _chain(function: str, operands: list[Any]) -> Any:
    return functools.reduce(functools.partial(term, function), operands)


def _is_shortcut(zero: int) -> bool:
    """Whether it compares a product of sizes with 0 or 1."""
    terms = dict(terms_of(zero))
    return abs(terms.pop((), 0)) <= 1 and len(terms) == 1


def _solved(zero: int) -> tuple[Symbol, int] | None:
    """A symbol and what it equals. A total is replaced by its parts, and else the newest symbol."""
    terms, found = terms_of(zero), []
    for monomial, factor in terms.items():
        if len(monomial) == 1 and isinstance(symbol := monomial[0], Symbol):
            rest = dims.from_terms({m: -n for m, n in terms.items() if m != monomial})
            divides = all(n % factor == 0 for n in terms_of(rest).values())
            if divides and symbol not in dims.symbols_in(rest):
                value = rest // factor
                is_total = min(terms_of(value).values(), default=0) >= 0
                found.append(((is_total, symbol.key), symbol, value))
    return max(found, key=operator.itemgetter(0))[1:] if found else None
