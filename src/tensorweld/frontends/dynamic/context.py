"""One import of a program: its symbols, and the values that decide its shapes."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import field, replace
from typing import Any

import numpy as np

from tensorweld.dataclass import dataclass
from tensorweld.errors import ArgumentError
from tensorweld.frontends.declared import DYNAMIC
from tensorweld.frontends.dynamic import evaluation
from tensorweld.frontends.dynamic.environment import ShapeEnvironment
from tensorweld.frontends.dynamic.subgraphs import Subgraphs
from tensorweld.frontends.protocol import Convention, Guards, Imported, NeedsValues
from tensorweld.frontends.terms import Term, term
from tensorweld.ir import dims, ops
from tensorweld.ir.dims import Symbol, Undecidable
from tensorweld.ir.location import current_location, located
from tensorweld.ir.module import Graph
from tensorweld.ir.node import Node, Parameter, Value
from tensorweld.ir.region import parameters
from tensorweld.ir.types import Array, TensorType
from tensorweld.ir.walk import topological

_SIZES = "the call's sizes"


@dataclass(eq=False)
class Scope:
    """A loop's body or a branch, while it is imported."""

    params: frozenset[Node]
    is_speculative: bool
    counter: tuple[Value, Value] | None
    """A loop's counter and its limit. The counter is a symbol if a shape needs it."""
    start: Value | None
    """Where the counter starts, unless that is 0."""
    bindings: dict[Symbol, Value] = field(default_factory=dict)

    def caused(self, error: Undecidable) -> bool:
        return not error.symbols.isdisjoint([self, *self.params, *self.bindings])

    def bind(self, result: Value) -> Value:
        """One of its results, which keeps its symbols' counts in the region."""
        for symbol, count in self.bindings.items():
            result = ops.BindSymbol(result, count, symbol)
        return result


def import_dynamic(guards: Guards | None, build: Callable[[ImportContext], Imported]) -> Imported:
    """If the import fails on symbols, it is repeated on exact sizes, which name any real fault."""
    context = ImportContext(guards, is_exact=not (guards and guards.spare_bytes))
    try:
        return build(context)
    except ArgumentError:
        raise
    except Exception as error:
        first = context.environment
        if not first.has_guessed and (first.is_exact or not first.has_symbols):
            raise
        note = f"all sizes are specialized: {error or type(error).__name__}"
        if guards:
            guards.restart(error)
    finally:
        context.close()
    with contextlib.closing(ImportContext(guards, is_exact=True)) as context:
        context.environment.may_guess = not first.has_guessed
        imported = build(context)
        operands = imported.convention.operands  # The first try may have added to the arrays.
        operands = range(len(context._subgraphs.params)) if operands is None else operands
    return imported._replace(
        convention=replace(imported.convention, operands=operands, notes=(note,))
    )


class ImportContext:
    def __init__(self, guards: Guards | None, is_exact: bool) -> None:
        self._guards = guards
        self.environment = ShapeEnvironment(self._test, is_exact)
        self.live: Callable[[], Iterable[Value]] = tuple
        """The values that the importer may yet read. One that is left out is computed again."""
        self._subgraphs = Subgraphs(self.environment, guards, self.sources)
        self._bindings = self._subgraphs.padder.bindings
        self._scopes: list[Scope] = []
        self._sources: dict[Node, frozenset[Any]] = {}
        self._foldable: dict[Node, bool] = {}
        self._arrays: dict[Node, Any] = {}
        self._counted: dict[tuple[Value, Scope | None], int] = {}

    def close(self) -> None:
        """Drops the nodes and the call's arrays. A node's symbols lead back here, and the collector
        cannot see a cycle that runs through the table of interned nodes."""
        self.environment.close()
        vars(self).clear()

    def _test(self, test: Term) -> Any:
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
        if shared and not self._test(term("agree", *map(tuple, shared))):
            places = {f"{k}#{n}": [x] for k, group in places.items() for n, x in enumerate(group)}
        shapes = [list(type_.shape) for type_ in types]
        for label, group in places.items():
            size = self.environment.backed(label, term("extent", *group[0]))
            for at, axis in group:
                shapes[at][axis] = size
        for at in {*exact, *(self._guards.exact_params if self._guards else ())}:
            for size in shapes[at]:
                self.environment.specialize(size, f"argument {at} is written or specialized")
        shaped = (type_.with_shape(map(dims.resolved, x)) for type_, x in zip(types, shapes))
        self._subgraphs.take(params := parameters(shaped))
        return params

    def host_value(self, type_: TensorType, make: Term) -> Parameter:
        """A further parameter, which the host makes from the call's arrays if the code reads it."""
        (param,) = parameters([type_])
        self._subgraphs.makers[param] = make
        return param

    def size_from(self, count: Value, bound: int, low: int = 0) -> int:
        """A size that the program computes, and that is known to lie from `low` to `bound`."""
        if (known := self.constant(count)) is not None:
            return int(known)
        location, scope = current_location.get(), self._scopes[-1] if self._scopes else None
        if (count, scope) in self._counted:
            return self._counted[count, scope]

        def break_graph() -> Term:
            return term("element", self._position_of(count), 0)

        name = f"the size of {location}"
        symbol = self.environment.unbacked(name, low, bound, None if scope else break_graph)
        (scope.bindings if scope else self._bindings)[symbol] = count
        return self._counted.setdefault((count, scope), dims.from_atom(symbol))

    @contextlib.contextmanager
    def scope(
        self,
        params: Iterable[Node] = (),
        condition: Value | None = None,
        counter: tuple[Value, Value] | None = None,
        start: Value | None = None,
    ) -> Iterator[Scope]:
        """A branch that may not be taken guards on no data, if its condition can be guarded on."""
        is_speculative = condition is not None and not self.varying(condition)
        self._scopes.append(scope := Scope(frozenset(params), is_speculative, counter, start))
        try:
            yield scope
        finally:
            self._scopes.pop()

    # Values that decide shapes

    def sources(self, value: Node) -> frozenset[Any]:
        """The parameters, the seed and the symbols that a value depends on."""
        known = self._sources
        for node in topological([value], known):
            found = frozenset[Any]([node] if isinstance(node, Parameter | ops.Seed) else ())
            if isinstance(node, ops.CustomCall | ops.Rng):  # They too may differ from call to call.
                found = frozenset([ops.Seed()])
            if self.environment.has_symbols and (sizes := node.dynamic_dims):
                bound = self.environment.bounds.__contains__
                found |= {_SIZES, *(x for n in sizes for x in dims.symbols_in(n) if bound(x))}
                if node.regions:
                    found = frozenset(filter(self.is_open, found))
            for operand in node.operands:
                if not known[operand] <= found:
                    found = found | known[operand] if found else known[operand]
            known[node] = found
        return known[value]

    def is_open(self, source: Any) -> bool:
        """Whether it is no symbol of a region that has been closed."""
        owners = self._bindings, *(scope.bindings for scope in self._scopes)
        return not isinstance(source, Symbol) or any(source in own for own in owners)

    def varying(self, value: Value) -> frozenset[Any]:
        """Those of its sources that belong to a loop or a branch."""
        given = *self._subgraphs.params, *self._subgraphs.makers
        outer = {*given, ops.Seed(), _SIZES, *self._bindings}
        return self.sources(value) - outer

    def is_of_sizes(self, value: Value) -> bool:
        """Whether it follows from the shapes of the call's arguments."""
        return self.sources(value) <= {_SIZES}

    def is_foldable(self, value: Value) -> bool:
        """Whether it follows from constants and sizes alone, by a few ops on small tensors."""
        known = self._foldable
        for node in topological([value], known):
            known[node] = all(known[x] for x in node.operands) and evaluation.is_cheap(node)
        return known[value] and evaluation.is_small(value.type, evaluation.FOLDED_SIZE)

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
        found = self.known(value) if value.dtype.is_bool else self._evaluated(value)
        return [dims.resolved(n) for n in found.astype(object).flat]

    def _evaluated(self, value: Value) -> Array:
        if dims.dims_in(value.shape):
            value = ops.Reshape(value, tuple(map(int, value.shape)))
        if not value.size:
            return np.zeros(value.shape, value.dtype.numpy)
        arrays = self._arrays
        for node in topological([value], _Leaves(self)):
            assert isinstance(node, Value)
            with located(node.location):
                if not isinstance(node, ops.Check):
                    arrays[node] = evaluation.evaluate_sizes(node, [*map(self._leaf, node.inputs)])
                elif self.varying(node) or self._leaf(node.holds).all():
                    arrays[node] = self._leaf(node.x)  # Or else it is run, and fails the call.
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
                if scope.start and self.sizes(scope.start)[0] < 0:
                    raise Undecidable([value])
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
            data = self._test(term("contents", at))
            return np.frombuffer(data, value.dtype.numpy).reshape(value.shape)
        place = (
            f"argument {at}" if isinstance(value, Parameter) else f"the result of {value.location}"
        )
        sizes = np.empty(value.size, object)
        for n in range(value.size):
            label = f"element {n} of {place}" if value.size > 1 else place
            sizes[n] = self.environment.backed(label, term("element", at, n))
        return sizes.reshape(value.shape)

    def _position_of(self, value: Value) -> int:
        if not self._guards:
            raise NeedsValues(x.index for x in self.sources(value) if isinstance(x, Parameter))
        if value in self._subgraphs.positions:
            return self._subgraphs.positions[value]
        live = [x for x in self.live() if self.sources(x) and not self.varying(x)]
        return self._subgraphs.position_of(value, live)

    def finish(
        self, results: Sequence[Value], order: Parameter | None = None, **fields: Any
    ) -> Imported:
        """With effects, `order` is the token that they start from."""
        main, operands, cuts = self._subgraphs.last(results, [order] if order else [])
        return Imported(
            Graph(main, **fields), Convention(operands, cuts, tuple(self.environment.notes))
        )


class _Leaves:
    """The nodes at which symbolic evaluation stops."""

    def __init__(self, context: ImportContext) -> None:
        self._context = context

    def __contains__(self, node: Any) -> bool:
        context = self._context
        is_done = node in context._arrays or not context.sources(node)
        if is_done or not evaluation.is_symbolic(node):
            return True
        # What is looked up by data or in data is observed itself, or that data would be guarded on.
        large = [x for x in node.inputs if dims.dims_in(x.shape) or x.size > evaluation.SMALL]
        indices = node.inputs[1:] if isinstance(node, ops.Gather | ops.DynamicSlice) else ()
        return any(map(context.sources, large)) or not all(map(context.is_of_sizes, indices))
