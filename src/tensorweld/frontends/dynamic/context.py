"""One import of a program: its symbols, the values that decide its shapes, and its graph breaks.

Where a shape depends on data, the program is a chain of subgraphs. Each but the last computes what
a guard tests, and also returns the live values that it computed on the way. So what precedes a graph
break is compiled once and run once, whatever the guard's outcome.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import numpy as np

from tensorweld.errors import ArgumentError
from tensorweld.frontends.declared import DYNAMIC
from tensorweld.frontends.dynamic import evaluation
from tensorweld.frontends.dynamic.arguments import Cut, padded
from tensorweld.frontends.dynamic.environment import Reader, ShapeEnvironment, geometric
from tensorweld.frontends.dynamic.padder import Padder, dims_of
from tensorweld.frontends.protocol import Guards, Imported
from tensorweld.ir import dims, ops
from tensorweld.ir.dims import Symbol, Undecidable, is_dynamic
from tensorweld.ir.location import current_location, located
from tensorweld.ir.module import Graph
from tensorweld.ir.node import Node, Parameter, Result, Value
from tensorweld.ir.region import Region, parameters
from tensorweld.ir.types import I32, I64, Array, TensorType, scalar_type
from tensorweld.ir.walk import substitute, topological

T = TypeVar("T", bound=Hashable)
_I = TypeVar("_I", bound=Imported)

_BUCKETS = geometric(64, 8), geometric(2, 2), geometric(2, 2, 8)
"""Each is tried in turn, while the largest tensor at its capacity is too large."""
_SIZES = "the call's sizes"


class NeedsValues(ArgumentError):
    """The values of these parameters decide a shape, so there is no graph without a call."""

    def __init__(self, positions: Iterable[int]) -> None:
        self.positions = sorted(positions)
        super().__init__("its shapes depend on the values of its arguments")


@dataclass(eq=False)
class Scope:
    """A loop's body or a branch, while it is imported."""

    params: frozenset[Node]
    is_speculative: bool
    counter: tuple[Value, Value] | None
    """A loop's counter, which starts at 0, and its limit. A shape that needs it makes it a symbol."""
    bindings: dict[Symbol, Value] = field(default_factory=dict)

    def caused(self, error: Undecidable) -> bool:
        return not error.symbols.isdisjoint([self, *self.params, *self.bindings])

    def bind(self, result: Value) -> Value:
        """One of its results, which keeps its symbols' counts in the region."""
        for symbol, count in self.bindings.items():
            result = ops.BindSymbol(result, count, symbol)
        return result


def import_dynamic(guards: Guards | None, build: Callable[[ImportContext], _I]) -> _I:
    """If the import fails on symbols, it is repeated on exact sizes, which name any real fault."""
    context = ImportContext(guards, is_exact=not (guards and guards.spare_bytes))
    try:
        return build(context)
    except ArgumentError:
        raise
    except Exception as error:
        if context.environment.is_exact or not context.has_symbols:
            raise
        note = f"all sizes are specialized: {error or type(error).__name__}"
    imported = build(ImportContext(guards, is_exact=True))
    return replace(imported, notes=(note,))


class ImportContext:
    def __init__(self, guards: Guards | None, is_exact: bool) -> None:
        self._guards = guards
        self.environment = ShapeEnvironment(self._test, is_exact)
        self.live: Callable[[], Iterable[Value]] = tuple
        """The values that the importer may yet read. One that is left out is computed again."""
        self._padder = Padder(self.environment, self._size_parameter)
        self._params: tuple[Parameter, ...] = ()
        self._scopes: list[Scope] = []
        self._sources: dict[Node, frozenset[Any]] = {}
        self._arrays: dict[Node, Any] = {}
        self._positions: dict[Node, int] = {}
        """Of each static value that is among the call's arrays."""
        self._pending: dict[Value, Callable[[list[Array]], Array]] = {}
        self._size_parameters: dict[Symbol, Value] = {}

    @property
    def has_symbols(self) -> bool:
        return bool(self.environment.readers or self.environment.bounds)

    def _test(self, test: Callable[[list[Array]], T]) -> T:
        assert self._guards, "only a call has dynamic dimensions"
        return self._guards.test(test)

    # Symbols

    def parameters(
        self,
        types: Sequence[TensorType],
        name: Callable[[int, int], str],
        exact: Iterable[int] = (),
    ) -> tuple[Parameter, ...]:
        """One for each of the call's arrays. Axes of one name are one symbol, if they are equal.

        Parameters that are `exact`, or that the caller needs exact, have no padding.
        """
        places: dict[str, list[tuple[int, int]]] = {}
        for at, type_ in enumerate(types):
            for axis in (axis for axis, n in enumerate(type_.shape) if n == DYNAMIC):
                places.setdefault(name(at, axis), []).append((at, axis))
        shared = [group for group in places.values() if len(group) > 1]
        if shared and not self._test(functools.partial(_agree, shared)):
            places = {f"{k}#{n}": [x] for k, group in places.items() for n, x in enumerate(group)}
        shapes = [list(type_.shape) for type_ in types]
        for label, group in places.items():
            size = self.environment.backed(label, functools.partial(_extent, *group[0]))
            for at, axis in group:
                shapes[at][axis] = size
        for at in {*exact, *(self._guards.exact_params if self._guards else ())}:
            for size in shapes[at]:
                self.environment.specialize(size, f"argument {at} is written or specialized")
        shaped = (type_.with_shape(map(dims.resolved, x)) for type_, x in zip(types, shapes))
        self._params = parameters(shaped)
        self._positions = {param: at for at, param in enumerate(self._params)}
        return self._params

    def size_from(self, count: Value, bound: int, low: int = 0) -> int:
        """A size that the program computes, and that is known to lie from `low` to `bound`."""
        if (known := self.constant(count)) is not None:
            return int(known)
        location = current_location.get()

        def break_graph() -> Reader:
            return functools.partial(_element, self._position_of(count), 0)

        name = f"the size of {location}"
        symbol = self.environment.unbacked(name, low, bound, None if self._scopes else break_graph)
        (self._scopes[-1] if self._scopes else self._padder).bindings[symbol] = count
        return dims.from_atom(symbol)

    @contextlib.contextmanager
    def scope(
        self,
        params: Iterable[Node] = (),
        condition: Value | None = None,
        counter: tuple[Value, Value] | None = None,
    ) -> Iterator[Scope]:
        """A branch that may not be taken guards on no data, if its condition can be guarded on."""
        is_speculative = condition is not None and not self.varying(condition)
        self._scopes.append(scope := Scope(frozenset(params), is_speculative, counter))
        try:
            yield scope
        finally:
            self._scopes.pop()

    # Values that decide shapes

    def sources(self, value: Node) -> frozenset[Any]:
        """The parameters, the seed and the symbols that a value depends on."""
        known = self._sources
        for node in topological([value], known):
            found = frozenset([node] if isinstance(node, Parameter | ops.Seed) else ())
            if self.has_symbols and (sizes := dims_of(node)):
                bound = self.environment.bounds.__contains__
                found |= {_SIZES, *(x for n in sizes for x in dims.symbols_in(n) if bound(x))}
                if node.regions:
                    found = frozenset(filter(self._is_open, found))
            for operand in node.operands:
                if not known[operand] <= found:
                    found = found | known[operand] if found else known[operand]
            known[node] = found
        return known[value]

    def _is_open(self, source: Any) -> bool:
        """Whether it is no symbol of a region that has been closed."""
        owners = self._padder, *self._scopes
        return not isinstance(source, Symbol) or any(source in x.bindings for x in owners)

    def varying(self, value: Value) -> frozenset[Any]:
        """Those of its sources that belong to a loop or a branch."""
        outer = {*self._params, ops.Seed(), _SIZES, *self._padder.bindings}
        return self.sources(value) - outer

    def is_of_sizes(self, value: Value) -> bool:
        """Whether it follows from the shapes of the call's arguments."""
        return self.sources(value) <= {_SIZES}

    def constant(self, value: Value) -> Array | None:
        """The value, if it is the same in every call."""
        if self.sources(value):
            return None
        for node in topological([value], self._arrays):
            self._arrays[node] = evaluation.evaluate(node, [self._arrays[x] for x in node.operands])
        array: Array = self._arrays[value]
        return array

    def known(self, value: Value, live: Sequence[Value] = ()) -> Array:
        """Its elements. Unless they are constant, the code is specialized on them."""
        named = self.live
        self.live = lambda: (*live, *named())
        try:
            return evaluation.exactly(self._evaluated(value), value)
        finally:
            self.live = named

    def sizes(self, value: Value) -> list[int]:
        """Its elements, of which some may be dynamic."""
        if isinstance(value, ops.Convert) and value.x.dtype.is_signed and value.dtype.bits >= 32:
            value = value.x
        return [dims.resolved(n) for n in self._evaluated(value).astype(object).flat]

    def _evaluated(self, value: Value) -> Array:
        if any(True for _ in dims.dims_in(value.shape)):
            value = ops.Reshape(value, tuple(map(int, value.shape)))
        if not value.size:
            return np.zeros(value.shape, value.dtype.numpy)
        arrays = self._arrays
        for node in topological([value], _Leaves(self)):
            assert isinstance(node, Value)
            operands = (
                [self._leaf(x) for x in node.inputs]
                if not isinstance(node, ops.Check)
                else [self._leaf(node.x)]
            )
            with located(node.location):
                arrays[node] = evaluation.evaluate_sizes(node, operands)
        return self._leaf(value)

    def _leaf(self, value: Value) -> Array:
        if value not in self._arrays and self.constant(value) is None:
            self._arrays[value] = self._observed(value)
        array: Array = self._arrays[value]
        return array

    def _observed(self, value: Value) -> Array:
        """The value in this call: as symbols if it may hold sizes, and else exactly."""
        for scope in self._scopes:
            if scope.counter and scope.counter[0] is value:
                (limit,) = self.sizes(scope.counter[1])
                symbol = self.environment.unbacked("the counter", 0, limit - 1)
                scope.bindings[symbol] = value
                return evaluation.evaluate_sizes(ops.Extent(dims.from_atom(symbol)), [])
        if varying := self.varying(value):
            raise Undecidable(varying)
        speculative = [scope for scope in self._scopes if scope.is_speculative]
        if speculative and not self.is_of_sizes(value):
            raise Undecidable(speculative[:1])
        at = self._position_of(value)
        if not evaluation.holds_sizes(value):
            data = self._test(lambda arrays: arrays[at].tobytes())
            return np.frombuffer(data, value.dtype.numpy).reshape(value.shape)
        place = f"argument {at}" if value in self._params else f"the result of {value.location}"
        sizes = np.empty(value.size, object)
        for n in range(value.size):
            label = f"element {n} of {place}" if value.size > 1 else place
            sizes[n] = self.environment.backed(label, functools.partial(_element, at, n))
        return sizes.reshape(value.shape)

    # Graph breaks

    def _position_of(self, value: Value) -> int:
        """Among the call's arrays, after a graph break if it is not there yet."""
        if not self._guards:
            raise NeedsValues(x.index for x in self.sources(value) if isinstance(x, Parameter))
        if value in self._positions:
            return self._positions[value]
        live = [x for x in self.live() if self.sources(x) and not self.varying(x)]
        static, *rest = self._padded([value, *live])
        if static not in self._positions and static not in self._pending:
            self._break_graph(static, rest)
        self._pass_pending()
        return self._positions[static]

    def _break_graph(self, value: Value, live: Sequence[Value]) -> None:
        assert self._guards
        self._pass_pending()
        computed = set(filter(self.sources, topological([value], self._positions)))

        def is_computed(node: Node) -> bool:
            producer = node.op if isinstance(node, Result) else node
            return producer in computed and node not in self._positions

        roots = [*live, ops.Seed()]  # A call has one seed: the subgraph that gets it passes it on.
        later = topological(roots, {*computed, *self._positions})
        read = (*roots, *(operand for node in later for operand in node.inputs))
        results = list(dict.fromkeys([value, *filter(is_computed, read)]))
        originals = {x: old for old, x in self._padder.padded.items() if isinstance(old, Value)}
        bounded = [self._padder.bounded(originals[x]) if x in originals else x for x in results]
        bounded = [new if new.type == x.type else x for x, new in zip(results, bounded)]
        self._pass_pending()
        first = self._guards.run(*self._subgraph((), bounded, self._positions))
        self._positions.update(zip(results, range(first, first + len(results))))

    def _subgraph(
        self,
        leading: Sequence[Value],
        results: Sequence[Value],
        positions: dict[Node, int],
        order: Sequence[Value] = (),
    ) -> tuple[Region, list[int]]:
        nodes = topological(results, positions)
        read = (*leading, *(operand for node in nodes for operand in node.inputs), *results)
        given = list(dict.fromkeys(x for x in read if x in positions))
        own = parameters(x.type for x in (*given, *order))
        region = Region(own, substitute(results, dict(zip((*given, *order), own))))
        return region, [positions[x] for x in given]

    # Padding

    def _padded(self, values: Sequence[Value]) -> list[Value]:
        """An op that specializes a size takes its padding away, so then all is padded anew."""
        if not self.has_symbols:
            return list(values)
        from tensorweld.frontends.dynamic import movement, reductions  # noqa: F401  (their rules)

        padder, earlier, version = self._padder, dict(self._padder.padded), None
        while version != self.environment.version:
            version, padder.padded = self.environment.version, dict(earlier)
            nodes = topological([*values, *padder.bindings.values()], padder.padded)
            self._choose_capacities([*nodes, *values])
            for node in nodes:
                if isinstance(node, Parameter):
                    padder.padded[node] = self._padded_parameter(node)
            results = list(map(padder, values))
        return results

    def _choose_capacities(self, nodes: Sequence[Node]) -> None:
        """A tensor that extends an argument shares its bucket, so that it can come back as one."""
        environment = self.environment
        sizes = {dims.key_of(size): dims.resolved(size) for node in nodes for size in dims_of(node)}
        found = (
            symbol for size in sizes.values() for symbol in environment.backed_symbols_in(size)
        )
        symbols = list(filter(environment.lacks_capacity, dict.fromkeys(found)))
        totals = {dims.key_of(n): n for x in nodes if (n := self._extended(x)) is not None}
        totals = {k: n for k, n in totals.items() if set(dims.symbols_in(n)) <= set(symbols)}
        in_totals = {symbol for total in totals.values() for symbol in dims.symbols_in(total)}
        roots = [*totals.values(), *(dims.from_atom(x) for x in symbols if x not in in_totals)]
        types = {
            type_ for node in nodes for type_ in node.types if any(map(is_dynamic, type_.shape))
        }
        for bucket in _BUCKETS if self._guards and roots else ():
            for size in roots:
                environment.choose_bucket(size, bucket)
            largest = max((self._padder.static_type(type_).nbytes for type_ in types), default=0)
            if self._guards and largest <= self._guards.spare_bytes:
                break

    def _extended(self, node: Node) -> int | None:
        """The new extent, if the node adds to a dynamic axis of an argument."""
        if isinstance(node, ops.Concat | ops.Pad) and node.inputs[0] in self._params:
            for old, new in zip(node.inputs[0].shape, map(dims.resolved, node.shape)):
                terms = dims.terms_of(new)
                is_sum = all(
                    len(x) <= 1 and n > 0 and all(type(a) is Symbol for a in x)
                    for x, n in terms.items()
                )
                if is_dynamic(old) and not dims.same([old], [new]) and is_sum:
                    return new
        return None

    def _padded_parameter(self, param: Parameter) -> Value:
        if param not in self._positions or not dims_of(param):
            return param
        assert self._guards
        static = Parameter(self, param.index, self._padder.static_type(param.type))
        at, shape, poisons = param.index, static.shape, self._guards.poisons_padding
        if not any(map(is_dynamic, param.shape)):
            self._positions[static] = at
        elif static not in self._positions:
            self._pending[static] = lambda arrays: padded(arrays[at], shape, poisons)
        return static

    def _size_parameter(self, symbol: Symbol) -> Value:
        if symbol not in self._size_parameters:
            read = self.environment.readers[symbol]
            param = self._size_parameters[symbol] = Parameter(symbol, 0, scalar_type(I64))
            self._pending[param] = lambda arrays: np.array(read(arrays), np.int64)
        return self._size_parameters[symbol]

    def _pass_pending(self, wanted: Sequence[Value] | None = None) -> None:
        if wanted is not None:
            read = set(topological(wanted, self._positions))
            self._pending = {x: make for x, make in self._pending.items() if x in read}
        if self._guards and self._pending:
            first = self._guards.extend(list(self._pending.values()))
            self._positions.update(zip(self._pending, range(first, first + len(self._pending))))
            self._pending.clear()

    def finish(
        self, results: Sequence[Value], order: Value | None = None, **fields: Any
    ) -> tuple[Graph, Sequence[int] | None, Sequence[Cut], Sequence[str]]:
        """The fields of an `Imported`. With effects, `order` is the first token, and the last result
        the last."""
        tokens, params = [order] if order else [], self._params
        if not self.has_symbols and len(self._positions) == len(params):
            return Graph(Region((*params, *tokens), tuple(results)), **fields), None, (), ()
        leading = self._padded([*params, *results])[: len(params)]
        static = [self._result(x) for x in results] if self.has_symbols else results
        self._pass_pending([*leading, *static])
        positions = self._positions
        if not (self._guards and self._guards.breaks_graph):
            positions = {x: at for x, at in positions.items() if isinstance(x, Parameter)}
        main, operands = self._subgraph(leading, static, positions, tokens)
        cuts = [cut for at, x in enumerate(results) if (cut := self._cut(at, x))]
        return Graph(main, **fields), operands, cuts, tuple(self.environment.notes)

    def _is_backed(self, size: int) -> bool:
        return all(x in self.environment.readers for x in dims.symbols_in(dims.resolved(size)))

    def _result(self, value: Value) -> Value:
        """A size that only the program knows is a further result."""
        with located(value.location):
            x = self._padder.bounded(value)
            for axis, size in enumerate(value.shape):
                if not self._is_backed(size):
                    x = ops.SetDimensionSize(x, ops.convert(self._padder.count(size), I32), axis)
        return x

    def _cut(self, at: int, value: Value) -> Cut | None:
        counts = [
            self.environment.reader(n) if is_dynamic(n) and self._is_backed(n) else None
            for n in map(dims.resolved, value.shape)
        ]
        while isinstance(value, ops.DynamicUpdateSlice):
            value = value.x
        return Cut(at, counts, self._extended(value) is not None) if any(counts) else None


class _Leaves:
    """The nodes at which symbolic evaluation stops."""

    def __init__(self, context: ImportContext) -> None:
        self._context = context

    def __contains__(self, node: Any) -> bool:
        context = self._context
        is_done = node in context._arrays or not context.sources(node)
        return is_done or not evaluation.is_symbolic(node)


def _agree(groups: Sequence[Sequence[tuple[int, int]]], arrays: list[Array]) -> bool:
    return all(len({arrays[at].shape[axis] for at, axis in group}) == 1 for group in groups)


def _extent(at: int, axis: int, arrays: list[Array]) -> int:
    return int(arrays[at].shape[axis])


def _element(at: int, index: int, arrays: list[Array]) -> int:
    return int(arrays[at].item(index))
